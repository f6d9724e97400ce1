"""The pairs that a split is scored on. If it has no negatives, it gets some, which no run's seed changes."""

import numpy as np

from scalegnn.graph.data import GraphData
from scalegnn.graph.link_edges import LinkEdges, is_among
from scalegnn.graph.links import Pairs
from scalegnn.graph.splits import PARTS
from scalegnn.kernels.draws import uniforms
from scalegnn.kernels.random import derive_key

# With fewer negatives than K, Hits@K is 1 for any model.
_LEAST_NEGATIVES = 1000
_ATTEMPTS = 16
_CHUNK_PAIRS = 1 << 19


def given_or_drawn_negatives(graph: GraphData, split: str) -> np.ndarray:
    """The ends [N, 2] of the negatives that all links of a split are ranked against.

    One is drawn for each link, with its source and a uniform target that this split and the earlier ones do not link
    it to. A source that has such a link to nearly every target may get none.
    """
    assert graph.links is not None
    links, edges, pairs = graph.links, LinkEdges.of(graph), graph.links.splits[split]
    if pairs.has_negatives:
        return pairs.ends[pairs.values == 0]
    held_out = [links.true_ends(part) for part in PARTS[1 : PARTS.index(split) + 1]]
    known = np.sort(np.concatenate([np.empty(0, np.int64), *(edges.keys(*ends.T) for ends in held_out)]))
    count, found = max(len(pairs), _LEAST_NEGATIVES) if len(pairs) else 0, [pairs.ends[:0]]
    for start in range(0, count, _CHUNK_PAIRS):
        open_places = np.arange(start, min(start + _CHUNK_PAIRS, count))
        for attempt in range(_ATTEMPTS):
            sources, draws = pairs.ends[open_places % len(pairs), 0], uniforms(derive_key(split, attempt), open_places)
            targets = (draws[:, 0] * len(edges.targets)).astype(sources.dtype)
            is_link = edges.has(sources, targets) | is_among(edges.keys(sources, targets), known)
            if not edges.is_bipartite:
                is_link |= sources == targets
            found.append(np.stack([sources, targets], axis=1)[~is_link])
            if not len(open_places := open_places[is_link]):
                break
    return np.concatenate(found)


def scored_pairs(graph: GraphData, split: str) -> Pairs:
    """The links, with the value 1, and then their negatives, with 0; or the pairs with their ratings."""
    assert graph.links is not None
    pairs = graph.links.splits[split]
    if graph.links.is_rated:
        return Pairs(pairs.ends, np.empty(0, np.float32) if pairs.values is None else pairs.values)
    ends = graph.links.true_ends(split)
    if pairs.negatives is None:
        negatives = given_or_drawn_negatives(graph, split)
    else:
        negatives = np.stack([ends[:, 0].repeat(pairs.negatives.shape[1]), pairs.negatives.reshape(-1)], axis=1)
    return Pairs(np.concatenate([ends, negatives]), np.array([1, 0], np.float32).repeat([len(ends), len(negatives)]))
