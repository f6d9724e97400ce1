"""Writing down a forward pass, and telling for each tensor whether it holds rows, edges or neither."""

import random
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from scalegnn.algorithms.norms import needs_moments
from scalegnn.algorithms.recording.blind_spots import REDUCES_EDGES, blind_spot, mask_of, reduces_edges
from scalegnn.algorithms.recording.calling import Convention, Outputs
from scalegnn.algorithms.recording.calls import (
    Attribute,
    Call,
    EdgeCount,
    Fused,
    Given,
    Head,
    Kind,
    NodeCount,
    ObstacleError,
    Recording,
    Unopened,
    Value,
    leaves,
    mapped,
    name_of,
    result_tensors,
)
from scalegnn.algorithms.recording.probe_graphs import arguments_of
from scalegnn.algorithms.recording.probes import DROPOUTS, agree, device_of, in_mode, steady, tensors_of, untouched
from scalegnn.algorithms.recording.replay import repeat_call
from scalegnn.algorithms.recording.watching import FORM_QUERIES, SCALAR_QUERIES, Function, Watcher
from scalegnn.graph.data import GraphData
from scalegnn.graph.sets import NODES
from scalegnn.hardware.devices import generator_of

RESHAPES = ("view", "reshape", "unsqueeze", "squeeze", "__getitem__")
PRODUCTS = ("mul", "__mul__", "__rmul__")
_CONVERSIONS = ("to", "contiguous", "long", "float", "cpu", "cuda")
_LINEAR_MAPS = ("linear", "matmul", "__matmul__", "mm", "addmm")
# Random functions that draw each element, or each row, by itself.
_NOISE = (
    *("rand", "randn", "rand_like", "randn_like", "normal", "normal_", "uniform_", "bernoulli", "bernoulli_"),
    *("exponential_", "rrelu", "gumbel_softmax"),
)


def record(
    model: nn.Module,
    probe: GraphData,
    convention: Convention,
    outputs: Outputs,
    node_types: Sequence[str],
    closed: frozenset[nn.Module],
) -> Recording:
    """In the model's current mode. It raises an ObstacleError if the output depends on something opaque."""
    arguments = arguments_of(probe, device_of(model), integers=convention.integers)
    recording = Recording(graph=probe, arguments=arguments, closed=closed)
    for number, (name, key, tensor) in enumerate(arguments.tensors()):
        recording.inputs.append(value := Value(number=number, kind=Kind.EDGES, sample=tensor.clone(), name=name))
        if name == "x":
            value.kind, value.node_type, value.node_axis, value.is_structural = Kind.ROWS, key or NODES, 0, False
        else:
            value.edge_axis, value.holds_ids = (1, True) if name == "edge_index" else (0, False)
            value.relation = None if probe.schema is None else probe.schema.relations.index(key)
    with untouched(model), steady():
        recorder = _Recorder(model, recording)
        results = recorder.run(convention, outputs, node_types)
        recorder.check_generators()
    recording.results = {}
    for node_type, (prediction, result) in results.items():
        if prediction is None or result is None:
            raise ObstacleError("makes its output where that cannot be seen, as TorchScript and NumPy do")
        if result.obstacle is not None:
            raise result.obstacle
        recorder.check_unchanged(result)
        recording.results[node_type] = prediction, result
    return recording


def _drawn() -> object:
    """Changes whenever Python's or NumPy's own generator is used."""
    state = np.random.get_state(legacy=False)["state"]
    return random.getstate(), state["pos"], state["key"][0]


def _memory_of(tensor: Tensor) -> int:
    """The same for a tensor and all its views. 0 if it has none of its own."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def _varied(value: Value) -> Tensor:
    """Its sample. But equal rows, such as those of a threshold that the probe never reaches, would hide any mixing."""
    sample = value.sample
    if value.node_axis is None or not sample.is_floating_point() or sample.layout is not torch.strided:
        return sample
    if (sample != sample.narrow(value.node_axis, 0, 1)).any():
        return sample
    return (0.5 + 0.4 * torch.arange(sample.numel(), device=sample.device).sin()).view(sample.shape).to(sample.dtype)


class _InsideMessage(TorchFunctionMode):
    def __init__(self, edges: set[int]) -> None:
        super().__init__()
        self.names, self._edges, self.reduces_edges = set[str](), edges, False

    def __torch_function__(
        self, function: Function, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        self.names.add(name := name_of(function))
        returned = function(*args, **kwargs or {})
        if args and isinstance(args[0], Tensor) and args[0].dtype != torch.int64:  # PyG counts nodes by the largest id
            self.reduces_edges |= any(reduces_edges(name, args[0], returned, edges) for edges in self._edges)
        return returned


class _Recorder(Watcher):
    def __init__(self, model: nn.Module, recording: Recording) -> None:
        super().__init__(model, recording)
        self._device, self._count, self._drawn = recording.inputs[0].sample.device, len(recording.inputs), _drawn()
        self._types = {count: name for name, count in self._counts.items()}  # a probe's types differ in their counts
        # Each number of edges that the model has asked for, and the first value of the set of edges that it last meant.
        self._asked = {one.sample.shape[1]: one for one in recording.inputs if one.name == "edge_index"}
        self._sizes = {*self._types, *self._asked}
        self._first_of_set = {one: self._asked[len(one.sample)] for one in recording.inputs if one.edge_axis == 0}
        self._first_picked: dict[Value, Value] = {}  # by each mask
        self._tensors = [tensor for _, _, tensor in recording.arguments.tensors()]
        self._changed_by: dict[Value, Call] = {}  # values whose memory a call has changed through another tensor

    def check_unchanged(self, value: Value) -> None:
        if (call := self._changed_by.get(value)) is not None:
            raise ObstacleError("changes a tensor in place through a view of it", call.place)

    def check_generators(self) -> None:
        if _drawn() != self._drawn:
            raise ObstacleError("follows a random choice of Python's or NumPy's", self.place())

    def is_plain_message(self, layer: pyg.MessagePassing, args: Sequence[object], kwargs: dict[str, object]) -> bool:
        values = filter(None, map(self.value_of, leaves((args, kwargs))))
        edges = {value.sample.shape[value.edge_axis] for value in values if value.edge_axis is not None}
        with torch.no_grad(), _InsideMessage(edges) as inside:
            layer.message(*args, **kwargs)
        if inside.reduces_edges:
            raise ObstacleError(f"has a `message` that {REDUCES_EDGES}", self.place())
        if inside.names <= {*RESHAPES, *PRODUCTS, *FORM_QUERIES}:
            self.recording.plain_messages.add(layer)
        return layer in self.recording.plain_messages

    def on_call(self, function: Function | Fused, args: Sequence[object], kwargs: dict[str, object]) -> object:
        name = name_of(function)
        if name in FORM_QUERIES and not isinstance(function, Fused):
            if (value := self.value_of(args[0])) and value.edge_axis is not None:
                self._asked[value.sample.shape[value.edge_axis]] = self._first_of_set.get(value, value)
            return function(*args, **kwargs)
        self.check_generators()
        encoded = mapped(self._encoded, (args, kwargs))
        reads = [leaf.value if isinstance(leaf, EdgeCount) else leaf for leaf in leaves(encoded)]
        call = Call(
            function=function,
            arguments=encoded,  # type: ignore[arg-type]
            reads=list(dict.fromkeys(leaf for leaf in reads if isinstance(leaf, Value))),
            place=self.place(),
            has_gradient=torch.is_grad_enabled(),
            head=self.head,
        )
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not tensors and name == "_set_grad_enabled":
            torch.set_grad_enabled(bool(args[0]))
            return None
        versions, state = [tensor._version for tensor in tensors], generator_of(self._device).get_state()
        with torch.no_grad():
            if isinstance(function, Fused):  # later calls need only some rows to be tried on
                call.returned = torch.randn(self._targets_of(function), function.width, device=self._device)
            else:
                call.returned = function(*args, **kwargs)
                call.is_noisy = not torch.equal(state, generator_of(self._device).get_state())
        changed = next((one for one, old in zip(tensors, versions, strict=True) if one._version != old), None)
        views = []
        if changed is not None:
            views = self._note_change(call, changed)
        elif any(call.returned is tensor for tensor in tensors):
            if name in _CONVERSIONS and not self._may_widen(call):
                self.recording.calls.append(call)
                return call.returned
            call.returned = call.returned.detach()  # type: ignore[attr-defined]
        elif isinstance(call.returned, Tensor) and isinstance(call.returned._base, nn.Parameter):
            call.returned = call.returned.clone()  # a view would hold on to the parameter when the model moves
        call.tensors = result_tensors(call.returned, changed)
        if call.tensors:
            self._classify(call)
            self._tensors += call.tensors
            self._changed_by = dict.fromkeys(views, call) | self._changed_by
        elif not call.reads:  # such as the `item` of a parameter, which is asked again on every pass
            return call.returned
        elif not self._is_last_node(call):
            raise ObstacleError("reads a tensor's values into Python, as a branch on them does", call.place)
        self.recording.calls.append(call)
        return call.returned

    def _note_change(self, call: Call, changed: Tensor) -> list[Value]:
        """Returns the other values that lie in the same memory."""
        value, memory = self.value_of(changed), _memory_of(changed)
        if value is None or (memory and any(_memory_of(one) == memory for _, _, one in tensors_of(self.model))):
            raise ObstacleError("changes one of the model's own tensors", call.place)
        call.changes, earlier = value, self._changed_by.get(value)
        if call.name == "__setitem__" and earlier is not None and earlier.results[0] in call.reads:
            del self._changed_by[value]  # `x[:, :4] *= 2` changes a view, and then writes that back
        sharing = [one for one in self._tensors if memory and one is not changed and _memory_of(one) == memory]
        return [self.values[id(one)] for one in sharing]

    def _may_widen(self, call: Call) -> bool:
        """`float()` does nothing on the probe. But under autocast, the rows that a model computes can be narrower."""
        computed = (one.kind is Kind.ROWS and one.call is not None and not one.is_structural for one in call.reads)
        return call.name == "float" and any(computed)

    def _targets_of(self, fused: Fused) -> int:
        schema = self.schema
        return self._counts[NODES if schema is None or fused.relation is None else schema.relations[fused.relation][2]]

    def _is_last_node(self, call: Call) -> bool:
        """`int(edge_index.max())` is how PyG counts the nodes when it is not told."""
        source = call.reads[0].call
        is_largest_id = source is not None and source.name == "max" and source.reads[0].is_structural
        return call.name in SCALAR_QUERIES and is_largest_id and call.returned in [count - 1 for count in self._types]

    def _encoded(self, leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return self.value_of(leaf) or self.attributes.get(id(leaf), leaf)
        if type(leaf) is int and leaf in self._types:
            return NodeCount(self._types[leaf])
        if type(leaf) is int and leaf in self._asked:
            return EdgeCount(self._asked[leaf])
        return Given.DEVICE if isinstance(leaf, torch.device) and leaf == self._device else leaf

    def _classify(self, call: Call) -> None:
        # What is not looked into may hold statistics, dropout, or a setting that a callback changes.
        may_change = isinstance(call.function, Unopened) and (
            not isinstance(call.module, pyg.Aggregation) or next(call.module.parameters(), None) is not None
        )
        from_ids = call.name == "arange" or any(
            isinstance(leaf, Value) and leaf.holds_ids for leaf in leaves(call.arguments[0][:1])
        )
        is_learned = may_change or any(isinstance(leaf, Attribute) for leaf in leaves(call.arguments))
        used = call.reads[:1] if call.name == "expand_as" else call.reads  # of the other, it takes only the shape
        is_random = call.is_noisy or self._drops(call) or any(one.is_random for one in used if one.kind != Kind.ROWS)
        is_structural = not (is_learned or is_random or isinstance(call.function, Fused))
        for tensor in call.tensors:
            self._count += 1
            value = Value(
                number=self._count,
                kind=Kind.CONSTANT,
                sample=tensor.detach().clone(),
                call=call,
                is_structural=is_structural and all(one.is_structural for one in call.reads),
                is_random=is_random,
            )
            if len(axes := [axis for axis, length in enumerate(tensor.shape) if length in self._types]) == 1:
                value.node_axis, value.node_type = axes[0], self._types[tensor.shape[axes[0]]]
            if len(relations := {one.relation for one in call.reads if one.kind is Kind.EDGES} - {None}) == 1:
                value.relation = relations.pop()
            call.results.append(value)
            self.values[id(tensor)] = value
        for value in call.results:
            try:
                value.kind = self._kind(value, call)
                value.holds_ids = from_ids and value.kind is Kind.EDGES and value.sample.dtype == torch.int64
            except ObstacleError as obstacle:
                value.kind, value.obstacle = Kind.OPAQUE, obstacle
        rows = [value for value in call.reads if value.kind is Kind.ROWS]
        if call.head is None and call.name in _LINEAR_MAPS and len(rows) == 1 and not call.reads_edges:
            call.head = Head((rows[0],), is_graph_layer=False)

    def _drops(self, call: Call) -> bool:
        """Whether it is a dropout that would drop something, if the recording let it."""
        if isinstance(call.module, nn.Dropout):
            return call.module.training and call.module.p > 0
        settings = call.arguments[1]
        return call.name in DROPOUTS and bool(settings.get("training", True) and settings.get("p", 1))

    def _kind(self, value: Value, call: Call) -> Kind:
        for read in call.reads:
            if read.obstacle is not None:
                raise read.obstacle
            self.check_unchanged(read)
        if reason := blind_spot(call, min(self._types)):
            raise ObstacleError(reason, call.place)
        if any(isinstance(leaf, Tensor) and self._sizes & set(leaf.shape) for leaf in leaves(call.arguments)):
            raise ObstacleError("uses a tensor whose making cannot be seen, as that of NumPy cannot", call.place)
        if isinstance(call.function, Fused):
            return Kind.ROWS
        if call.reads_edges or (call.name == "arange" and value.node_axis is not None):
            return self._edge_kind(value, call)
        has_rows = any(read.kind is Kind.ROWS for read in call.reads)
        if not has_rows and self._types.keys().isdisjoint(value.sample.shape):
            counts = any(isinstance(leaf, NodeCount) for leaf in leaves(call.arguments))
            if counts or any(read.node_axis is not None for read in call.reads):
                raise ObstacleError("computes with the number of nodes", call.place)
            return Kind.CONSTANT
        if value.node_axis is None or not self._keeps_to_its_row(value, call):
            raise ObstacleError("combines the rows of different nodes, and not along edges", call.place)
        return Kind.ROWS if has_rows or value.is_random else Kind.CONSTANT

    def _edge_kind(self, value: Value, call: Call) -> Kind:
        """Rows, if this call gathers edges into nodes. Node ids, such as those of added self-loops, count as edges."""
        edges = [read for read in call.reads if read.kind is Kind.EDGES]
        if value.is_random and not value.sample.is_floating_point():
            raise ObstacleError("changes the edges at random", call.place)
        if value.node_axis is not None:
            are_ids = all(read.node_axis is not None for read in edges) and not value.sample.is_floating_point()
            return Kind.EDGES if are_ids else Kind.ROWS
        shape = list(value.sample.shape)
        if not self._types.keys().isdisjoint(shape):  # an adjacency matrix
            return Kind.EDGES
        # A length that no argument has is a new number of edges, as after a mask or added self-loops.
        tensors = [read for read in call.reads if read.sample.dim()]
        counts = {read.sample.shape[read.edge_axis] for read in tensors if read.edge_axis is not None}
        widths = {length for read in tensors for length in read.sample.shape} - counts
        new = [length for length in shape if length not in widths and length > 2]
        if (count := next((length for length in shape if length in counts), max(new, default=None))) is not None:
            value.edge_axis = shape.index(count)
            as_long = [one for one in tensors if one.edge_axis is not None and one.sample.shape[one.edge_axis] == count]
            if (mask := mask_of(call)) is not None:
                self._first_of_set[value] = self._first_picked.setdefault(mask, value)
            elif as_long:
                self._first_of_set[value] = self._first_of_set.get(as_long[0], as_long[0])
        if call.name in RESHAPES and len(call.reads) == 1 and edges[0].name == "edge_weight":
            is_same = torch.equal(value.sample.flatten(), edges[0].sample.flatten())
            value.name = "edge_weight" if is_same else ""
        return Kind.EDGES

    def _keeps_to_its_row(self, value: Value, call: Call) -> bool:
        """Whether the call gives some of the nodes, in another order, what it gives them among all."""
        module, count = call.module, self._counts[value.node_type]
        if any(read.node_axis is not None and read.node_type != value.node_type for read in call.reads):
            return False
        if module is not None and needs_moments(module):
            return len(call.reads) == 1 and call.reads[0].is_matrix
        if call.is_noisy and module is None:
            return call.name in _NOISE
        place, samples = call.results.index(value), {read: _varied(read) for read in call.reads}

        def result_for(nodes: Tensor) -> Tensor:
            given = {
                read: sample if read.node_axis is None else sample.index_select(read.node_axis, nodes)
                for read, sample in samples.items()
            }
            return repeat_call(call, given, {value.node_type: len(nodes)}, self._device)[place]

        # Fewer nodes are tried last: on a GPU, an index that is out of range would end the process.
        every = torch.arange(count, device=self._device)
        try:
            with torch.no_grad(), in_mode(module, training=False) if module else nullcontext():
                of_all = result_for(every)
                return call.name == "empty" or all(
                    agree(of_all.index_select(value.node_axis or 0, nodes), result_for(nodes))
                    for nodes in (every * 7 % count, every.flip(0)[1::3])
                )
        except (RuntimeError, LookupError, ValueError):
            return False
