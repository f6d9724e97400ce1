"""Making recorded calls again, on other rows and edges."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from scalegnn.algorithms.recording.calls import (
    Attribute,
    Call,
    EdgeCount,
    Fused,
    Given,
    Kind,
    NodeCount,
    Unopened,
    Value,
    leaves,
    mapped,
    result_tensors,
)

_JOINS = ("cat", "concat", "concatenate", "hstack")


class Replay:
    """The calls that make `outputs` from the nearest rows and from the model's arguments.

    For `out = (x @ self.weight.t()).relu()` that is the `relu` alone. For `x @ self.weight.t()` it is both calls.
    """

    def __init__(self, outputs: Sequence[Value]) -> None:
        self.outputs = outputs
        calls: dict[Call, None] = {}
        needed = {value for value in outputs if value.call is None}
        waiting = [value.call for value in outputs if value.call is not None]
        while waiting:
            if (call := waiting.pop()) not in calls:
                calls[call] = None
                for value in call.reads:
                    if value.call is None or value.kind is Kind.ROWS:
                        needed.add(value)
                    else:
                        waiting.append(value.call)
        self.calls = sorted(calls, key=lambda call: call.results[0].number)
        self.rows = sorted((value for value in needed if value.kind is Kind.ROWS), key=lambda value: value.number)
        self.edges = [value for value in needed if value.kind is Kind.EDGES]
        self._last_reader = {value: call for call in self.calls for value in call.reads if value not in outputs}

    @property
    def relation(self) -> int | None:
        """The one relation whose edges it reads. None in a plain graph, and if it reads several."""
        relations = {value.relation for value in self.edges}
        return relations.pop() if len(relations) == 1 else None

    @property
    def values(self) -> list[Value]:
        return [value for call in self.calls for value in call.results]

    @property
    def parameters(self) -> int:
        """How many numbers of the model's it uses."""
        found: set[Tensor] = set()
        for call in self.calls:
            if isinstance(call.function, Unopened):
                found.update(call.function.module.parameters())
            found.update(getattr(one.module, one.name) for one in leaves(call.arguments) if isinstance(one, Attribute))
        return sum(tensor.numel() for tensor in found if isinstance(tensor, nn.Parameter))

    def __call__(
        self, given: Mapping[Value, Tensor], nodes: Mapping[str, int], device: torch.device, targets: int | None = None
    ) -> list[Tensor]:
        """`given` holds `edges`, and `rows` for so many `nodes` a type. Only `targets` nodes get self-loops."""
        known = dict(given)
        for call in self.calls:
            known.update(zip(call.results, repeat_call(call, known, nodes, device, targets), strict=True))
            for value in call.reads:
                if self._last_reader.get(value) is call:
                    known.pop(value, None)
        return [known[value] for value in self.outputs]


def repeat_call(
    call: Call,
    known: Mapping[Value, Tensor],
    nodes: Mapping[str, int],
    device: torch.device,
    targets: int | None = None,
) -> list[Tensor]:
    """The call's results. What it changes in place is copied first."""
    changed = None
    # Self-loops are added by joining a tensor of the edges with one that has an entry for each node.
    loop_axis = call.results[0].edge_axis if targets is not None and call.name in _JOINS else None

    def actual(leaf: object) -> object:
        nonlocal changed
        if isinstance(leaf, Value):
            # Under autocast a tensor may be narrower than it was, and the buffers that edges are added into are not.
            tensor = known[leaf].to(leaf.sample.dtype) if call.reads_edges or call.changes else known[leaf]
            if loop_axis is not None and leaf.node_axis == loop_axis:
                return tensor.narrow(loop_axis, 0, targets or 0)
            if leaf is call.changes:
                tensor = changed = tensor.clone() if changed is None else changed
            return tensor
        if isinstance(leaf, Attribute):
            return getattr(leaf.module, leaf.name)
        if isinstance(leaf, EdgeCount):
            return known[leaf.value].shape[leaf.value.edge_axis or 0]
        if isinstance(leaf, NodeCount):
            return nodes[leaf.node_type]
        return device if leaf is Given.DEVICE else leaf

    assert not isinstance(call.function, Fused)
    args = [mapped(actual, argument) for argument in call.arguments[0]]
    kwargs = {name: mapped(actual, argument) for name, argument in call.arguments[1].items()}
    with nullcontext() if call.has_gradient else torch.no_grad():
        function = call.function.again if isinstance(call.function, Unopened) else call.function
        return result_tensors(function(*args, **kwargs), changed)
