"""Checking that a recording still says what the model does, on the real graph and after any change to the model.

The forward pass runs again, but computes nothing: each call is compared with the recorded one, and gets the recorded
result. A question for a number of nodes or edges gets the real graph's. So a branch on those, a random choice, and
anything that a callback has changed all show as a call that differs.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from scalegnn.algorithms.recording.calling import Convention, Outputs
from scalegnn.algorithms.recording.calls import (
    Attribute,
    Call,
    EdgeCount,
    Fused,
    Given,
    Kind,
    NodeCount,
    ObstacleError,
    Place,
    Recording,
    Value,
    leaves,
    name_of,
)
from scalegnn.algorithms.recording.probes import Attributes
from scalegnn.algorithms.recording.watching import FORM_QUERIES, Function, Watcher
from scalegnn.graph.data import GraphData
from scalegnn.graph.sets import NODES
from scalegnn.graph.typed import edge_counts

_DIFFERS = "does something else on the real graph than on a small one, or from one pass to the next"


class RealSizes:
    """The graph that the model is meant for."""

    def __init__(self, graph: GraphData) -> None:
        self._graph, self.nodes = graph, {name: len(graph.rows_of_type(name)) for name in graph.node_sets}
        self.edges = edge_counts(graph)

    @cached_property
    def ends_with_edges(self) -> bool:
        """Whether its edges tell its number of nodes."""
        graph, topology, last = self._graph, self._graph.topology, self._graph.num_nodes - 1
        if graph.why_streamed or graph.layout or graph.schema or not topology.num_edges:
            return False
        return bool(topology.indptr[last] < topology.num_edges and topology.indices.max() == last)


def departure(
    model: nn.Module, recording: Recording, convention: Convention, outputs: Outputs, real: RealSizes
) -> ObstacleError | None:
    """Where the model first departs from the recording, if it does. Settings such as a dropout rate are taken over."""
    attributes, follower = Attributes(model), _Follower(model, recording, real)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            ends = follower.run(convention, outputs, list(recording.results))
        found = None
        if ends != recording.results or follower.next_call is not None:
            found = ObstacleError(_DIFFERS, recording.calls[-1].place if recording.calls else follower.place())
    except ObstacleError as obstacle:
        found = obstacle
    except Exception as error:
        reason = f"fails when it is told the real graph's size ({type(error).__name__}: {error})"
        found = ObstacleError(reason, Place(modules=follower.failed_in))
    if (changed := attributes.first_changed()) is not None:
        attributes.restore()
        return found or ObstacleError(f"sets `{changed[1]}` of {type(changed[0]).__name__} in its forward pass")
    return found


class _Follower(Watcher):
    def __init__(self, model: nn.Module, recording: Recording, real: RealSizes) -> None:
        super().__init__(model, recording)
        self._real, self._remaining = real, iter(recording.calls)
        self.next_call, self._edges = next(self._remaining, None), edge_counts(recording.graph)
        self._real_nodes = {count: real.nodes[name] for name, count in self._counts.items()}

    def is_plain_message(self, layer: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> bool:
        return layer in self.recording.plain_messages

    def _edge_count(self, value: Value) -> int:
        """What a value would hold on the real graph, or near enough."""
        count, edges = value.sample.shape[value.edge_axis or 0], self._edges[value.relation]
        node_type = self.recording.graph.target
        if self.schema is not None and value.relation is not None:
            node_type = self.schema.relations[value.relation][2]
        loops = self._real.nodes[node_type] - self._counts[node_type] if count > edges else 0
        return max(1, count + self._real.edges[value.relation] - edges + loops)

    def _answer(self, function: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        value, name = self.value_of(args[0]), name_of(function)
        if value is None or name not in ("size", "shape", "__len__", "numel", "nelement"):
            return function(*args, **kwargs)
        shape = [self._real_nodes.get(length, length) for length in value.sample.shape]
        if value.edge_axis is not None:
            shape[value.edge_axis] = self._edge_count(value)
        if name in ("numel", "nelement"):
            return torch.Size(shape).numel()
        axis = 0 if name == "__len__" else next(iter([*args[1:], *kwargs.values()]), None)
        return shape[axis] if isinstance(axis, int) else torch.Size(shape)

    def on_call(self, function: Function | Fused, args: Sequence[object], kwargs: dict[str, object]) -> object:
        call = self.next_call
        if name_of(function) in FORM_QUERIES and not isinstance(function, Fused):
            return self._answer(function, args, kwargs)
        if call is not None and call.function == function and call.has_gradient == torch.is_grad_enabled():
            return self._repeated(call, args, kwargs)
        if not isinstance(function, Fused) and not any(map(self.value_of, leaves((args, kwargs)))):
            returned = function(*args, **kwargs)
            if not any(isinstance(leaf, Tensor) for leaf in leaves(returned)):
                return returned
        raise ObstacleError(_DIFFERS, self.place())

    def _repeated(self, call: Call, args: Sequence[object], kwargs: dict[str, object]) -> object:
        may_vary = all(value.kind is Kind.ROWS for value in call.results) and not call.reads_edges
        call.arguments = self._matched(call.arguments, (tuple(args), kwargs), may_vary)  # type: ignore[assignment]
        self.next_call = next(self._remaining, None)
        self.values.update(zip(map(id, call.tensors), call.results, strict=True))
        if call.results:
            return call.returned
        if isinstance(call.returned, Tensor):
            return args[0]
        if not self._real.ends_with_edges:
            reason = (
                "counts the nodes by the edges' largest id, and this graph's last node lacks edges. Give `num_nodes`"
            )
            raise ObstacleError(reason, self.place())
        return self._real.nodes[NODES] - 1

    def _matched(self, recorded: object, given: object, may_vary: bool) -> object:
        """The recorded arguments, if they stand for the given ones. Plain floats `may_vary`."""
        if isinstance(recorded, dict) and isinstance(given, dict) and recorded.keys() == given.keys():
            return {key: self._matched(item, given[key], may_vary) for key, item in recorded.items()}
        if isinstance(recorded, slice) and isinstance(given, slice):
            ends = [(one.start, one.stop, one.step) for one in (recorded, given)]
            return slice(*(self._matched(old, new, False) for old, new in zip(*ends, strict=True)))
        if type(recorded) in (list, tuple) and isinstance(given, list | tuple):
            assert isinstance(recorded, list | tuple)
            if len(recorded) == len(given):
                return type(recorded)(self._matched(*pair, may_vary) for pair in zip(recorded, given, strict=True))
        elif may_vary and isinstance(recorded, float) and isinstance(given, float):
            return given
        elif self._stands_for(recorded, given):
            return recorded
        raise ObstacleError(_DIFFERS, self.place())

    def _stands_for(self, recorded: object, given: object) -> bool:
        if isinstance(recorded, Value):
            return self.value_of(given) is recorded
        if isinstance(recorded, Attribute):
            return getattr(recorded.module, recorded.name, None) is given
        if isinstance(recorded, Tensor):
            return recorded is given or (isinstance(given, Tensor) and torch.equal(recorded, given))
        if recorded is Given.DEVICE:
            return isinstance(given, torch.device)
        if isinstance(recorded, NodeCount):
            return type(given) is int and given == self._real.nodes[recorded.node_type]
        if isinstance(recorded, EdgeCount):
            return type(given) is int and given == self._edge_count(recorded.value)
        return recorded is given or (type(recorded) is type(given) and (recorded == given) is True)
