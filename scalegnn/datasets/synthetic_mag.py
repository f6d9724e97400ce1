"""`synthetic:mag`: a generated academic graph with the types and counts of ogbn-mag.

Each paper has a venue, which is its label, and neighbouring venues form areas. The nodes of each type lie along a line,
and each takes a length in proportion to its expected degree. The venues divide the same line. An edge picks a point in
its paper's venue, or in that venue's area, or anywhere, and ends at the node that lies there. So a small author writes
for one venue, and a large field spans many. A paper's features tell its area well and its venue badly. The venue shows
in the mean over the papers that it cites, or shares an author or a field with.

Benchmarks are compared across versions, so change no constant and no draw. RandomState is used because NumPy guarantees
its stream.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from scalegnn.graph.labels import Labels, make_labels
from scalegnn.graph.relations import reverse_of
from scalegnn.graph.schema import Schema
from scalegnn.graph.splits import PARTS, Split
from scalegnn.graph.stored import GraphWriter
from scalegnn.progress import Progress

_NODES = {"author": 1_134_649, "field_of_study": 59_965, "institution": 8_740, "paper": 736_389}
_TRAIN, _VALID, _FEATURES, _VENUES, _AREAS = 629_571, 64_879, 128, 349, 24
_LEAST_NODES = 50  # of a type, so that a small graph has room for its edges
_AREA_SIGNAL, _VENUE_SIGNAL = 0.2, 0.11  # a feature's spread by area and by venue; noise is 1
_CHUNK_EDGES, _CHUNK_ROWS = 1 << 20, 1 << 15


@dataclass(frozen=True)
class _Edges:
    """One relation. The `near` type's nodes each pick nodes of the other type. A spread is that of log degree."""

    count: int
    near: str
    near_spread: float
    far_spread: float
    in_venue: float  # shares of the picks; the rest go anywhere
    in_area: float


_RELATIONS = {
    ("author", "affiliated_with", "institution"): _Edges(1_043_998, "author", 0.4, 2.0, 0.3, 0.3),
    ("author", "writes", "paper"): _Edges(7_145_660, "paper", 1.0, 1.2, 0.45, 0.4),
    ("paper", "cites", "paper"): _Edges(5_416_271, "paper", 0.9, 1.4, 0.35, 0.45),
    ("paper", "has_topic", "field_of_study"): _Edges(7_505_078, "paper", 0.1, 2.4, 0.25, 0.45),
}


class _Line:
    """The nodes of one type along a line. Venue v has the stretch from `cuts[v]` to `cuts[v + 1]`.

    If the nodes' `venues` are not given, they are those in whose stretch the nodes happen to lie.
    """

    def __init__(
        self, lengths: np.ndarray, shares: np.ndarray, venues: np.ndarray | None, random: np.random.RandomState
    ) -> None:
        self._order = random.permutation(len(lengths)) if venues is None else np.argsort(venues, kind="stable")
        self._ends = np.cumsum(lengths[self._order])
        stretches = shares * self._ends[-1] if venues is None else np.bincount(venues, lengths, _VENUES)
        self.cuts = np.append(0, np.cumsum(stretches))
        if venues is None:
            venues = np.empty(len(lengths), np.int64)
            venues[self._order] = np.searchsorted(self.cuts[1:-1], self._ends - lengths[self._order] / 2)
        self.venues = venues

    def pick(self, first: np.ndarray, stop: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """A node from the stretch of each run of venues."""
        points = self.cuts[first] + random.random_sample(len(first)) * (self.cuts[stop] - self.cuts[first])
        return self._order[np.searchsorted(self._ends[:-1], points, "right")]


def write_mag(writer: GraphWriter, scale: float) -> tuple[Labels, list[Split]]:
    random = np.random.RandomState(736389)
    counts = {name: max(_LEAST_NODES, round(count * scale)) for name, count in _NODES.items()}
    shares = random.permutation(1 / (np.arange(_VENUES) + 5.0))
    shares /= shares.sum()
    venues = {"paper": random.choice(_VENUES, counts["paper"], p=shares)}
    parts = np.split(random.permutation(counts["paper"]), np.cumsum([round(_TRAIN * scale), round(_VALID * scale)]))
    split = {part: np.sort(ids) for part, ids in zip(PARTS, parts, strict=True)}

    schema = Schema(counts=counts, relations=(*_RELATIONS, *map(reverse_of, _RELATIONS)), target="paper")
    quotas = {relation: round(edges.count * scale) for relation, edges in _RELATIONS.items()}
    with Progress("Generating", 20 * sum(quotas.values()) + _FEATURES * counts["paper"], unit="value") as progress:
        with writer.relations(schema) as relations:
            # Authors get their venues from what they write, before they pick institutions.
            for relation, edges in sorted(_RELATIONS.items(), key=lambda item: item[1].near != "paper"):
                is_forward = relation[0] == edges.near
                far = relation[2] if is_forward else relation[0]
                line = _Line(
                    np.exp(edges.far_spread * random.standard_normal(counts[far])), shares, venues.get(far), random
                )
                venues[far] = line.venues
                with relations.edges(relation, with_reverse=True) as sorter:
                    for ends in _pairs(edges, quotas[relation], venues[edges.near], line, far == edges.near, random):
                        sources, targets = ends if is_forward else ends[::-1]
                        sorter.add(sources, targets, None, "synthetic:mag")
                        progress.advance(20 * len(sources))
        writer.features(_features(venues["paper"], random, progress))
    labels = make_labels(venues["paper"], counts["paper"], "synthetic:mag", task="multiclass", least_classes=_VENUES)
    return labels, [split]


def _area_of(venues: np.ndarray) -> np.ndarray:
    return venues * _AREAS // _VENUES


def _pairs(
    edges: _Edges, count: int, venues: np.ndarray, line: _Line, is_one_type: bool, random: np.random.RandomState
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Exactly `count` distinct edges, as near and far ends. A chunk has all edges of its near nodes."""
    area_starts = np.searchsorted(_area_of(np.arange(_VENUES)), np.arange(_AREAS + 1))
    weights, far_count = np.exp(edges.near_spread * random.standard_normal(len(venues))), len(line.venues)
    before = np.append(0, np.rint(np.cumsum(weights) * (count / weights.sum())).astype(np.int64))
    cuts = np.union1d(np.searchsorted(before, np.arange(0, count, _CHUNK_EDGES)), [len(venues)])
    for start, stop in pairwise(cuts.tolist()):
        near = np.repeat(np.arange(start, stop), np.diff(before[start : stop + 1]))
        pickers, pairs = near, np.empty(0, np.int64)
        while len(near):
            reach, first = random.random_sample(len(near)), venues[near]
            choices = [reach < edges.in_venue, reach < edges.in_venue + edges.in_area]
            low = np.select(choices, [first, area_starts[_area_of(first)]], 0)
            far = line.pick(low, np.select(choices, [first + 1, area_starts[_area_of(first) + 1]], _VENUES), random)
            new = (near * far_count + far)[near != far] if is_one_type else near * far_count + far
            pairs = np.sort(np.concatenate([pairs, np.sort(new)]), kind="stable")  # merges the two sorted runs
            pairs = pairs[np.diff(pairs, prepend=-1) > 0]
            near = pickers[random.randint(len(pickers), size=len(pickers) - len(pairs))]  # in place of the repeats
        yield np.divmod(pairs, far_count)


def _features(venues: np.ndarray, random: np.random.RandomState, progress: Progress) -> Iterator[np.ndarray]:
    means = _VENUE_SIGNAL * random.standard_normal((_VENUES, _FEATURES))
    means += _AREA_SIGNAL * random.standard_normal((_AREAS, _FEATURES))[_area_of(np.arange(_VENUES))]
    for start in range(0, len(venues), _CHUNK_ROWS):
        rows = means[venues[start : start + _CHUNK_ROWS]]
        rows += random.standard_normal(rows.shape)
        progress.advance(rows.size)
        yield rows.astype(np.float32)
