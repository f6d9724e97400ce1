"""The items of a link task, and the negatives that a step draws for them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from scalegnn.graph.link_edges import LinkEdges
from scalegnn.graph.links import Links, Pairs
from scalegnn.graph.topology import Topology
from scalegnn.kernels.draws import Shuffled, uniforms
from scalegnn.kernels.random import derive_key
from scalegnn.kernels.sample import relabel
from scalegnn.tasks.link_settings import Negatives

# A negative that is a training edge is drawn again, so many times at most.
_ATTEMPTS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class DrawnPairs:
    """Some items with their negatives. Each node is given as its place among the seeds."""

    seeds: np.ndarray
    sources: np.ndarray  # [n]
    targets: np.ndarray  # [n]
    values: np.ndarray  # float32 [n]: labels or ratings
    negatives: np.ndarray | None = None  # other targets: [n, K], or [K] if they are shared
    negative_sources: np.ndarray | None = None  # [n, K], unless the negatives are shared
    is_void: np.ndarray | None = None  # [n, K]: where every attempt drew a link, which then counts for nothing

    def __len__(self) -> int:
        return len(self.sources)


class PairItems:
    """Item i is a split's pair i. What is drawn for it depends only on i and the step, whichever share has it."""

    def __init__(self, links: Links, edges: LinkEdges, split: str, negatives: Negatives | None, *, hides: bool) -> None:
        self._links, self._edges, self._negatives, self._hides = links, edges, negatives, hides
        self._pairs = links.splits[split] if negatives is None else Pairs(links.true_ends(split))
        self._training_ends = self._pairs.ends if split == "train" else links.true_ends("train")

    @property
    def nodes(self) -> np.ndarray:
        return self._edges.rows

    def __len__(self) -> int:
        return len(self._pairs)

    def in_order(self, random: np.random.Generator | None) -> Shuffled:
        return Shuffled(len(self), None if random is None else int(random.integers(1 << 63)))

    def nodes_of(self, items: np.ndarray) -> np.ndarray:
        sources, targets = self._pairs.ends[items].T
        return np.unique(np.r_[self._edges.source_rows(sources), self._edges.target_rows(targets)])

    def edges_to_hide(self, items: np.ndarray, topology: Topology) -> np.ndarray | None:
        if not self._hides:
            return None
        pairs = self._pairs.only(items)
        ends = pairs.ends if pairs.values is None or self._links.is_rated else pairs.ends[pairs.values > 0]
        return self._edges.positions_between(ends[:, 0], ends[:, 1], topology)

    def draw(self, items: np.ndarray, key: int) -> tuple[np.ndarray, DrawnPairs]:
        edges, pairs = self._edges, self._pairs.only(items)
        sources, targets = pairs.ends.T
        if self._links.is_symmetric:  # either end may be the one that negatives replace
            is_turned = uniforms(derive_key(key, "turn"), items)[:, 0] < 0.5
            sources, targets = np.where(is_turned, targets, sources), np.where(is_turned, sources, targets)
        negative_sources, negatives, is_void = self._draw_negatives(items, sources, key)
        ends = [(sources, edges.source_rows), (targets, edges.target_rows)]
        ends += [(negatives, edges.target_rows), (negative_sources, edges.source_rows)]
        rows = [to_rows(ids.reshape(-1)) if ids is not None else np.empty(0, np.int64) for ids, to_rows in ends]
        seeds, places = relabel(rows[0][:0], np.concatenate(rows), edges.graph.num_nodes)
        of_sources, of_targets, of_negatives, of_theirs, _ = np.split(places, np.cumsum(list(map(len, rows))))
        return seeds, DrawnPairs(
            seeds=seeds,
            sources=of_sources,
            targets=of_targets,
            values=np.ones(len(items), np.float32) if pairs.values is None else pairs.values,
            negatives=None if negatives is None else of_negatives.reshape(negatives.shape),
            negative_sources=None if negative_sources is None else of_theirs.reshape(negative_sources.shape),
            is_void=is_void,
        )

    def _draw_negatives(
        self, items: np.ndarray, sources: np.ndarray, key: int
    ) -> tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]:
        """Their sources, their targets, and which of them are void."""
        if self._negatives is None:
            return None, None, None
        count = self._negatives.count
        if self._negatives.are_shared:
            return None, self._targets(uniforms(derive_key(key, "shared"), np.zeros(1, np.int64), count)[0]), None
        names = (items[:, None] * count + np.arange(count)).reshape(-1)
        sources, targets, open_places = sources.repeat(count), np.empty(len(names), np.int64), np.arange(len(names))
        for attempt in range(_ATTEMPTS):
            targets[open_places] = self._targets(uniforms(derive_key(key, attempt), names[open_places])[:, 0])
            if self._negatives.replace_both_ends:
                draws = uniforms(derive_key(key, "source", attempt), names[open_places])[:, 0]
                sources[open_places] = self._sources(draws)
            is_link = self._edges.has(sources[open_places], targets[open_places])
            if not self._edges.is_bipartite:
                is_link |= sources[open_places] == targets[open_places]
            if not len(open_places := open_places[is_link]):
                break
        is_void = np.zeros((len(items), count), bool)
        is_void.flat[open_places] = True
        return sources.reshape(-1, count), targets.reshape(-1, count), is_void if len(open_places) else None

    def _sources(self, draws: np.ndarray) -> np.ndarray:
        if not self._edges.is_bipartite:
            return self._targets(draws)
        return self._trained_sources[(draws * len(self._trained_sources)).astype(np.int64)]

    @cached_property
    def _trained_sources(self) -> np.ndarray:
        """Drawing a source that only held-out links name would let those links change training."""
        return np.flatnonzero(np.bincount(self._training_ends[:, 0]))

    def _targets(self, draws: np.ndarray) -> np.ndarray:
        """From numbers in [0, 1). The end of a random link is a node drawn in proportion to its degree."""
        assert self._negatives is not None
        if not self._negatives.by_degree:
            return (draws * (self._links.trained_targets or len(self._edges.targets))).astype(np.int64)
        links, sides = np.divmod((draws * 2 * len(self._training_ends)).astype(np.int64), 2)
        return self._training_ends[links, sides if self._links.is_symmetric else 1].astype(np.int64)
