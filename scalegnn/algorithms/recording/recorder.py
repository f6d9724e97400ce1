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
from scalegnn.algorithms.recording.calling import Convention, Outputs
from scalegnn.algorithms.recording.calls import (
    Attribute,
    Call,
    EdgeCount,
    Fused,
    Given,
    Head,
    Kind,
    ObstacleError,
    Recording,
    Unopened,
    Value,
    leaves,
    mapped,
    name_of,
    result_tensors,
)
from scalegnn.algorithms.recording.probes import DROPOUTS, agree, arguments_of, device_of, in_mode, steady, untouched
from scalegnn.algorithms.recording.replay import repeat_call
from scalegnn.algorithms.recording.watching import FORM_QUERIES, SCALAR_QUERIES, Function, Watcher
from scalegnn.graph.data import GraphData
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
    model: nn.Module, probe: GraphData, convention: Convention, outputs: Outputs, closed: frozenset[nn.Module]
) -> Recording:
    """In the model's current mode. It raises an ObstacleError if the output depends on something opaque."""
    arguments = arguments_of(probe, device_of(model), integers=convention.integers)
    recording = Recording(graph=probe, arguments=arguments, closed=closed)
    for number, (name, tensor) in enumerate(arguments._asdict().items()):
        if tensor is not None:
            value = recording.inputs[name] = Value(number=number, kind=Kind.EDGES, sample=tensor.clone(), name=name)
            if name == "x":
                value.kind, value.node_axis, value.is_structural = Kind.ROWS, 0, False
            else:
                value.edge_axis = 1 if name == "edge_index" else 0
    with untouched(model), steady():
        recorder = _Recorder(model, recording)
        prediction, result = recorder.run(convention, outputs)
        recorder.check_generators()
    if prediction is None or result is None:
        raise ObstacleError("makes its output where that cannot be seen, as TorchScript and NumPy do")
    if result.obstacle is not None:
        raise result.obstacle
    recording.prediction, recording.result = prediction, result
    return recording


def _drawn() -> object:
    """Changes whenever Python's or NumPy's own generator is used."""
    state = np.random.get_state(legacy=False)["state"]
    return random.getstate(), state["pos"], state["key"][0]


class _Names(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_function__(
        self, function: Function, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        self.seen.add(name_of(function))
        return function(*args, **kwargs or {})


class _Recorder(Watcher):
    def __init__(self, model: nn.Module, recording: Recording) -> None:
        super().__init__(model, recording)
        self._nodes, self._device = recording.graph.num_nodes, recording.arguments.x.device
        self._count, self._drawn = len(recording.arguments), _drawn()
        # For each number of edges, the first value that had it; and the numbers that the model has asked for.
        self._edge_counts = {recording.graph.num_edges: recording.inputs["edge_index"]}
        self._asked = {recording.graph.num_edges}

    def check_generators(self) -> None:
        if _drawn() != self._drawn:
            raise ObstacleError("follows a random choice of Python's or NumPy's", self.place())

    def is_plain_message(self, layer: pyg.MessagePassing, args: Sequence[object], kwargs: dict[str, object]) -> bool:
        with torch.no_grad(), _Names() as names:
            layer.message(*args, **kwargs)
        if names.seen <= {*RESHAPES, *PRODUCTS, *FORM_QUERIES}:
            self.recording.plain_messages.add(layer)
        return layer in self.recording.plain_messages

    def on_call(self, function: Function | Fused, args: Sequence[object], kwargs: dict[str, object]) -> object:
        name = name_of(function)
        if name in FORM_QUERIES and not isinstance(function, Fused):
            if (value := self.value_of(args[0])) and value.edge_axis is not None:
                self._asked.add(value.sample.shape[value.edge_axis])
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
                call.returned = torch.randn(self._nodes, function.width, device=self._device)
            else:
                call.returned = function(*args, **kwargs)
                call.is_noisy = not torch.equal(state, generator_of(self._device).get_state())
        changed = next((one for one, old in zip(tensors, versions, strict=True) if one._version != old), None)
        if changed is not None:
            if (value := self.value_of(changed)) is None:
                raise ObstacleError("changes one of the model's own tensors", call.place)
            call.changes = value
        elif any(call.returned is tensor for tensor in tensors):
            if name in _CONVERSIONS:
                self.recording.calls.append(call)
                return call.returned
            call.returned = call.returned.detach()  # type: ignore[attr-defined]
        call.tensors = result_tensors(call.returned, changed)
        if call.tensors:
            self._classify(call)
        elif not call.reads:  # such as the `item` of a parameter, which is asked again on every pass
            return call.returned
        elif not self._is_last_node(call):
            raise ObstacleError("reads a tensor's values into Python, as a branch on them does", call.place)
        self.recording.calls.append(call)
        return call.returned

    def _is_last_node(self, call: Call) -> bool:
        """`int(edge_index.max())` is how PyG counts the nodes when it is not told."""
        source = call.reads[0].call
        is_largest_id = source is not None and source.name == "max" and source.reads[0].is_structural
        return call.name in SCALAR_QUERIES and is_largest_id and call.returned == self._nodes - 1

    def _encoded(self, leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return self.value_of(leaf) or self.attributes.get(id(leaf), leaf)
        if type(leaf) is int and leaf == self._nodes:
            return Given.NODES
        if type(leaf) is int and leaf in self._asked:
            return EdgeCount(self._edge_counts[leaf])
        return Given.DEVICE if isinstance(leaf, torch.device) and leaf == self._device else leaf

    def _classify(self, call: Call) -> None:
        parameters = isinstance(call.function, Unopened) and any(True for _ in call.function.module.parameters())
        is_learned = parameters or any(isinstance(leaf, Attribute) for leaf in leaves(call.arguments))
        is_random = (
            call.is_noisy or self._drops(call) or any(one.is_random for one in call.reads if one.kind != Kind.ROWS)
        )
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
            if list(tensor.shape).count(self._nodes) == 1:
                value.node_axis = tensor.shape.index(self._nodes)
            call.results.append(value)
            self.values[id(tensor)] = value
        for value in call.results:
            try:
                value.kind = self._kind(value, call)
            except ObstacleError as obstacle:
                value.kind, value.obstacle = Kind.OPAQUE, obstacle
        rows = [value for value in call.reads if value.kind is Kind.ROWS]
        if call.head is None and call.name in _LINEAR_MAPS and len(rows) == 1 and not call.reads_edges:
            call.head = Head(rows[0], is_graph_layer=False)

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
        sizes = {self._nodes, self.recording.graph.num_edges}
        if any(isinstance(leaf, Tensor) and sizes & set(leaf.shape) for leaf in leaves(call.arguments)):
            raise ObstacleError("uses a tensor whose making cannot be seen, as that of NumPy cannot", call.place)
        if isinstance(call.function, Fused):
            return Kind.ROWS
        if call.reads_edges or (call.name == "arange" and value.node_axis is not None):
            return self._edge_kind(value, call)
        has_rows = any(read.kind is Kind.ROWS for read in call.reads)
        if not has_rows and self._nodes not in value.sample.shape:
            if Given.NODES in leaves(call.arguments) or any(read.node_axis is not None for read in call.reads):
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
        if self._nodes in shape:  # an adjacency matrix
            return Kind.EDGES
        # A length that no argument has is a new number of edges, as after a mask or added self-loops.
        tensors = [read for read in call.reads if read.sample.dim()]
        counts = {read.sample.shape[read.edge_axis] for read in tensors if read.edge_axis is not None}
        widths = {length for read in tensors for length in read.sample.shape} - counts
        new = [length for length in shape if length not in widths and length > 2]
        if (count := next((length for length in shape if length in counts), max(new, default=None))) is not None:
            value.edge_axis = shape.index(count)
            self._edge_counts.setdefault(count, value)
        if call.name in RESHAPES and len(call.reads) == 1 and edges[0].name == "edge_weight":
            is_same = torch.equal(value.sample.flatten(), edges[0].sample.flatten())
            value.name = "edge_weight" if is_same else ""
        return Kind.EDGES

    def _keeps_to_its_row(self, value: Value, call: Call) -> bool:
        """Whether the call gives some of the nodes, in another order, what it gives them among all."""
        module = call.module
        if module is not None and needs_moments(module):
            return len(call.reads) == 1 and call.reads[0].is_matrix
        if call.is_noisy and module is None:
            return call.name in _NOISE
        place = call.results.index(value)

        def result_for(nodes: Tensor) -> Tensor:
            given = {
                read: read.sample if read.node_axis is None else read.sample.index_select(read.node_axis, nodes)
                for read in call.reads
            }
            return repeat_call(call, given, len(nodes), self._device)[place]

        # Fewer nodes are tried last: on a GPU, an index that is out of range would end the process.
        every = torch.arange(self._nodes, device=self._device)
        try:
            with torch.no_grad(), in_mode(module, training=False) if module else nullcontext():
                of_all = result_for(every)
                return call.name == "empty" or all(
                    agree(of_all.index_select(value.node_axis or 0, nodes), result_for(nodes))
                    for nodes in (every * 7 % self._nodes, every.flip(0)[1::3])
                )
        except (RuntimeError, IndexError, ValueError):
            return False
