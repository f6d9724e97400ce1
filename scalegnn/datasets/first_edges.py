"""The first few edges of an import, so that the user can see how they were understood."""

from typing import TypedDict

import numpy as np

from scalegnn.graph.data import GraphData

EDGES_SHOWN = 3


class EdgeSummary(TypedDict):
    source: str
    target: str
    weight: float | None


def as_typed(weight: np.floating) -> float:
    """A float32 weight of 0.1 as 0.1, and not as 0.10000000149."""
    return float(str(weight))


def edges_in_words(edges: list[EdgeSummary], *, directed: bool) -> str:
    """Ids are quoted, so that a stray bracket or blank in one shows."""
    arrow = "->" if directed else "--"
    shown = []
    for edge in edges:
        weight = "" if edge["weight"] is None else f" (weight {edge['weight']:g})"
        shown.append(f"{edge['source']!r:.80} {arrow} {edge['target']!r:.80}{weight}")
    return "; ".join(shown) or "none"


def first_stored_edges(graph: GraphData) -> list[EdgeSummary] | None:
    """For a source that is no table. Edges are stored by target. None if the graph is streamed or typed."""
    if graph.why_streamed or graph.schema is not None:
        return None
    topology, count = graph.topology, min(EDGES_SHOWN, graph.num_edges)
    targets = np.searchsorted(topology.indptr, np.arange(count, dtype=topology.indptr.dtype), "right") - 1
    ids = graph.to_ids(np.concatenate([topology.indices[:count], targets]))
    names = list(map(str, ids)) if graph.names is None else graph.names.texts().take(ids).to_pylist()
    weights = [None] * count if topology.weights is None else list(map(as_typed, topology.weights[:count]))
    return [{"source": names[k], "target": names[count + k], "weight": weights[k]} for k in range(count)]
