"""Calls that do nothing on a probe because it is small, and so must be known by their form.

`x[:1000] += bias` reaches every row of a probe, `edge_index[0] < 1000` holds for all its edges, and its few messages
never reach a limit on their norm.
"""

import torch
from torch import Tensor

from scalegnn.algorithms.recording.calls import Attribute, Call, Kind, Value, leaves

REDUCES_EDGES = "takes a statistic over all edges"
_REDUCTIONS = frozenset(
    (
        *("sum", "nansum", "mean", "nanmean", "median", "nanmedian", "quantile", "prod", "logsumexp", "count_nonzero"),
        *("max", "min", "amax", "amin", "aminmax", "any", "all", "std", "var", "std_mean", "var_mean"),
        *("norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm"),
    )
)
_TESTS_OF_SIZE = frozenset(
    (
        *("lt", "le", "gt", "ge", "eq", "ne", "less", "less_equal", "greater", "greater_equal", "not_equal"),
        *("remainder", "fmod", "mod", "div", "floor_divide", "floordiv", "clamp", "clamp_max", "clip"),
    )
)


def blind_spot(call: Call, probe_nodes: int) -> str | None:
    """What the call does that a probe cannot show, if anything."""
    first = next(iter(call.arguments[0]), None)
    if isinstance(first, Value) and _cuts_beyond_the_probe(call, first):
        return "picks nodes or edges by their position"
    if (mask := mask_of(call)) is not None and mask.kind is Kind.ROWS:
        return "picks out some nodes by a mask"
    if any(read.holds_ids and read.edge_axis is not None for read in call.reads):
        numbers = [leaf for leaf in leaves(call.arguments) if type(leaf) is int]
        if call.name.strip("_") in _TESTS_OF_SIZE and max(numbers, default=0) >= probe_nodes:
            return "tells nodes apart by their ids"
        is_table = isinstance(first, Attribute | Tensor) or (
            isinstance(first, Value) and first.kind is Kind.CONSTANT and first.node_axis is None
        )
        if is_table and call.name in ("__getitem__", "index_select", "gather", "take"):
            return "looks up node ids in a table"
    if isinstance(first, Value) and first.edge_axis is not None and not first.holds_ids:
        edges = first.sample.shape[first.edge_axis]
        return REDUCES_EDGES if reduces_edges(call.name, first.sample, call.tensors, edges) else None
    return None


def mask_of(call: Call) -> Value | None:
    """The mask that it picks entries by, if any. On a probe that may keep them all, or as many as another mask does."""
    if call.name not in ("__getitem__", "masked_select", "nonzero"):
        return None
    given = leaves(call.arguments if call.name == "nonzero" else call.arguments[0][1:])
    return next((one for one in given if isinstance(one, Value) and one.sample.dtype == torch.bool), None)


def reduces_edges(name: str, given: Tensor, returned: object, edges: int) -> bool:
    results = [leaf for leaf in leaves(returned) if isinstance(leaf, Tensor)]
    return name in _REDUCTIONS and edges in given.shape and any(edges not in one.shape for one in results)


def _cuts_beyond_the_probe(call: Call, value: Value) -> bool:
    (args, kwargs), shape = call.arguments, value.sample.shape
    bounds: dict[int, list[object]] = {}
    if call.name == "split" and len(args) > 1:
        axis = kwargs.get("dim", args[2] if len(args) > 2 else 0)
        bounds = {axis % len(shape): [args[1]]} if isinstance(axis, int) else {}
    elif call.name in ("__getitem__", "__setitem__"):
        parts = [part for part in (args[1] if isinstance(args[1], tuple) else [args[1]]) if part is not None]
        is_after_ellipsis = False
        for place, part in enumerate(parts):
            is_after_ellipsis = is_after_ellipsis or part is Ellipsis
            if isinstance(part, slice):
                bounds[len(shape) - len(parts) + place if is_after_ellipsis else place] = [part.start, part.stop]
    return any(
        type(bound) is int and abs(bound) >= shape[axis]
        for axis in (value.node_axis, value.edge_axis)
        if axis is not None
        for bound in bounds.get(axis, ())
    )
