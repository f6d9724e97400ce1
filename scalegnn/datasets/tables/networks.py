"""A NetworkX graph as tables."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:
    import networkx


def is_network(source: object) -> TypeGuard["networkx.Graph"]:
    return any(kind.__module__.startswith("networkx.") for kind in type(source).__mro__)


def _column(values: list[object]) -> pa.Array:
    try:
        return pa.array([one.tolist() if hasattr(one, "tolist") else one for one in values], from_pandas=True)
    except (OverflowError, pa.ArrowException):
        return pa.array([None if one is None else str(one) for one in values])


def _attributes(items: list[Mapping[Hashable, object]], taken: tuple[str, ...]) -> dict[str, pa.Array]:
    keys = dict.fromkeys(key for item in items for key in item)
    return {f"{key}_" if key in taken else str(key): _column([item.get(key) for item in items]) for key in keys}


def tables_of(network: "networkx.Graph") -> tuple[pa.Table, pa.Table]:
    """The edges, under source, target and their attributes; and the nodes, under id and theirs."""
    nodes, edges = list(network.nodes(data=True)), list(network.edges(data=True))
    are_integers = all(isinstance(node, int | np.integer) and abs(int(node)) < 2**63 for node, _ in nodes)
    kind, written = (pa.int64(), int) if are_integers else (pa.large_string(), str)
    ends = {name: pa.array([written(edge[k]) for edge in edges], kind) for k, name in enumerate(("source", "target"))}
    ends |= _attributes([data for _, _, data in edges], ("source", "target"))
    ids = {"id": pa.array([written(node) for node, _ in nodes], kind)}
    return pa.table(ends), pa.table(ids | _attributes([data for _, data in nodes], ("id",)))
