"""Each source's best targets among all, without ever holding all scores."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from scalegnn.graph.link_edges import LinkEdges
from scalegnn.graph.links import Links
from scalegnn.kernels.top import RunningTop
from scalegnn.tasks.scorers import Scorer

# Each pass over the targets serves so many sources, and each pass over the edges finds about so many known links.
_SOURCES_AT_ONCE, _KNOWN_AT_ONCE = 2048, 1 << 20
_CHUNK_PAIRS, _KEPT_AT_ONCE = 1 << 20, 1 << 19


def _known_ends(links: Links, edges: LinkEdges, splits: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In chunks. The edges that carry messages count as training's."""
    if "train" in splits:
        yield from ((sources, targets) for _, sources, targets in edges.chunks())
    for ends in map(links.true_ends, splits):
        for start in range(0, len(ends), _CHUNK_PAIRS):
            sources, targets = ends[start : start + _CHUNK_PAIRS].T
            yield sources, targets
            if links.is_symmetric:
                yield targets, sources


def _known_targets(links: Links, edges: LinkEdges, sources: np.ndarray, splits: Sequence[str]) -> np.ndarray:
    """For each target that one of the distinct `sources` must not get: its place << 32 | the target. Sorted."""
    is_asked, place = np.zeros(len(edges.sources), bool), np.empty(len(edges.sources), np.int64)
    is_asked[sources], place[sources] = True, np.arange(len(sources))
    keys = [np.empty(0, np.int64) if edges.is_bipartite else np.arange(len(sources)) << 32 | sources]
    for ones, others in _known_ends(links, edges, splits):
        found = np.flatnonzero(is_asked[ones])
        keys.append(place[ones[found]] << 32 | others[found])
    return np.sort(np.concatenate(keys))


def _top(scorer: Scorer, sources: np.ndarray, num_targets: int, k: int, known: np.ndarray) -> RunningTop:
    order = np.argsort(known & 0xFFFFFFFF)
    places, targets = known[order] >> 32, known[order] & 0xFFFFFFFF
    top, rows = RunningTop(len(sources), k), scorer.source_rows(sources)
    step = max(1, min(_SOURCES_AT_ONCE, scorer.pairs_at_once // len(sources)))
    for first in range(0, num_targets, step):
        scores = scorer.all_pairs(rows, range(first, min(first + step, num_targets)))
        here = slice(*np.searchsorted(targets, [first, first + step]))
        barred = places[here] * scores.shape[1] + targets[here] - first
        if scores.is_cpu:
            (chunk := scores.contiguous().numpy()).reshape(-1)[barred] = -np.inf
            top.offer(chunk, first)
        else:  # only the chunk's best go to the host
            scores = scores.reshape(-1).index_fill(0, torch.from_numpy(barred).to(scores.device), -math.inf)
            best = scores.view(len(sources), -1).topk(min(k, num_targets - first, step))
            top.offer(best.values.cpu().numpy(), first, best.indices.cpu().numpy())
    return top


def best_targets(
    scorer: Scorer, links: Links, edges: LinkEdges, sources: np.ndarray, k: int, without: Sequence[str]
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """For each run of the distinct `sources`: its places, and its k best targets with their scores, best first.

    The links of the splits `without` are passed over, and so is the source itself. A source that has fewer than k
    targets left gets -1 and minus infinity for the rest.
    """
    mean_degree = 1 + (edges.graph.num_edges + len(links.splits["train"])) // max(1, len(edges.sources))
    block = max(1, min(_SOURCES_AT_ONCE, math.isqrt(2 * scorer.pairs_at_once), _KEPT_AT_ONCE // k))
    group = block * max(1, _KNOWN_AT_ONCE // mean_degree // block)
    for begin in range(0, len(sources), group):
        some = sources[begin : begin + group]
        known = _known_targets(links, edges, some, without)
        for start in range(0, len(some), block):
            own = known[slice(*np.searchsorted(known, [start << 32, (start + block) << 32]))] - (start << 32)
            targets, scores = _top(scorer, some[start : start + block], len(edges.targets), k, own).best()
            yield slice(begin + start, begin + start + len(targets)), targets, scores
