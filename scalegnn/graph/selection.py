"""The nodes that a user asks for: by their numbers, or by the ids in the user's tables."""

import re
from collections.abc import Iterable

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.ids import as_array, select_nodes
from scalegnn.graph.names import NodeNames
from scalegnn.progress import warn

_MOST_LOOKED_AT = 1000


def _as_text(name: object) -> str:
    name = name.item() if hasattr(name, "item") and not isinstance(name, np.datetime64) else name
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def nodes_called(wanted: object, names: NodeNames | None, num_nodes: int, graph: str) -> np.ndarray:
    """The int64 number of each node in `wanted`. In a graph without `names`, a node's id is its number."""
    import pyarrow as pa

    if names is None and hasattr(wanted, "shape"):
        return select_nodes(wanted, num_nodes, "ids")
    if hasattr(wanted, "to_pylist"):
        wanted = wanted.to_pylist()
    elif hasattr(wanted, "tolist"):
        wanted = wanted.tolist()
    listed = list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes) else [wanted]
    if names is None:
        return select_nodes(listed, num_nodes, "ids")
    texts = [_as_text(name) for name in listed]
    nodes = names.find(pa.array(texts, pa.string()))
    # pandas turns whole numbers into floats wherever a column has a gap.
    if floats := [k for k in np.flatnonzero(nodes < 0) if not isinstance(listed[k], str) and texts[k].endswith(".0")]:
        nodes[floats] = names.find(pa.array([texts[k].removesuffix(".0") for k in floats], pa.string()))
    if (nodes < 0).any():
        raise DataError(f"{graph} has no node {texts[nodes.argmin()]!r}.")
    return nodes


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?\d+", text) is not None


def nodes_numbered(wanted: object, names: NodeNames | None, num_nodes: int, where: str) -> np.ndarray:
    """For numbers or a mask. If the graph's ids are other numbers, the user may have meant those.

    A tensor raises no such doubt: that is what `Graph.splits` and `Graph.index_of` give.
    """
    if names is None or not num_nodes:
        return select_nodes(wanted, num_nodes, where)
    try:
        nodes = select_nodes(wanted, num_nodes, where)
    except DataError as error:
        if not _is_number(names.text_of(0)):
            raise
        raise DataError(f"{error} To ask by the ids in your tables, pass them as `ids=`.") from None
    if hasattr(wanted, "detach") or as_array(wanted).dtype == bool:
        return nodes
    for node in nodes[:_MOST_LOOKED_AT].tolist():
        if _is_number(name := names.text_of(node)) and name != str(node):
            warn(
                f"{where} takes {node} for a row, and that is the node with the id {name}. To ask by id, pass "
                f"`ids=[{node}]`. To ask for rows without this warning, pass them as a tensor."
            )
            break
    return nodes
