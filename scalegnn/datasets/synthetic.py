"""`synthetic:products`: a generated co-purchase graph with the counts and shape of ogbn-products.

It is a degree-corrected block model. Nodes lie in communities, each with a topic class. An edge stays in
its community, or goes to a node of the same class, or goes anywhere. Most nodes have their community's topic
as their label. The rest are outvoted by their neighbours, which is why a GNN beats a vote. Features are a noisy
view of label and community.

The output is frozen, because benchmarks are compared across versions: change no constant and no draw.
RandomState is used because NumPy guarantees its stream.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from scalegnn.errors import OptionError
from scalegnn.graph.arrays import scratch_array
from scalegnn.graph.edges import EdgeSorter
from scalegnn.graph.labels import Labels, make_labels
from scalegnn.graph.splits import PARTS, Split
from scalegnn.graph.stored import GraphWriter
from scalegnn.kernels.csr import index_dtype
from scalegnn.kernels.sample import offsets_of
from scalegnn.progress import Progress

_NODES, _EDGES, _TRAIN, _VALID = 2_449_029, 61_859_140, 196_615, 39_323
_FEATURES, _CLASSES = 100, 47
_LEAST_SCALES = {"products": 0.0001, "mag": 0.0001}

_DEGREE_SPREAD = 1.19  # of log degree: a median of 26 under a mean of 50.5
_RANK_CORRELATION = 0.575  # of "sales rank" with log degree: training nodes get a mean degree of 140
_COMMUNITY_SIZE, _LEAST_COMMUNITIES = 1100, 200
_IN_COMMUNITY, _IN_CLASS = 0.86, 0.12  # shares of the edges; the rest go anywhere
_PURITY = 0.85  # nodes whose label is their community's topic
_CLASS_SIGNAL, _COMMUNITY_SIGNAL = 0.21, 0.15  # a feature's spread by class and community; noise is 1

_DEGREE_PER_STUB = 4
_CHUNK_STUBS = 1 << 20
_CHUNK_ROWS = 1 << 15


def parse(source: str) -> tuple[str, float]:
    """The name and the scale of synthetic:NAME[:SCALE]."""
    _, name, *rest = source.split(":")
    try:
        scale = float(rest[0]) if rest else 1.0
    except ValueError:
        scale = 0.0
    if name not in _LEAST_SCALES or len(rest) > 1 or not _LEAST_SCALES[name] <= scale < np.inf:
        meant = name if name in _LEAST_SCALES else "products"
        raise OptionError(
            f"Cannot read {source!r}. Write synthetic:products or synthetic:mag, or add a scale of at least "
            f"{_LEAST_SCALES[meant]}, as in synthetic:{meant}:0.1."
        )
    return name, scale


class _Stubs:
    """Each node repeated in proportion to its expected degree, in groups, to draw endpoints from."""

    def __init__(self, counts: np.ndarray, groups: np.ndarray) -> None:
        order = np.argsort(groups, kind="stable")
        self.nodes, filled = scratch_array(int(counts.sum()), index_dtype(len(order))), 0
        for some in np.array_split(order, 1 + len(order) // _CHUNK_STUBS):
            repeated = np.repeat(some, counts[some])
            self.nodes[filled : (filled := filled + len(repeated))] = repeated
        self.starts = offsets_of(np.bincount(groups, counts).astype(np.int64))
        self._groups = groups

    def between(
        self, low: int | np.ndarray, high: int | np.ndarray, count: int, random: np.random.RandomState
    ) -> np.ndarray:
        return self.nodes[low + (random.random_sample(count) * (high - low)).astype(np.int64)].astype(np.int64)

    def beside(self, nodes: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """For each of `nodes`, one of the same group."""
        group = self._groups[nodes]
        return self.between(self.starts[group], self.starts[group + 1], len(nodes), random)


def write_products(writer: GraphWriter, scale: float) -> tuple[Labels, list[Split]]:
    random = np.random.RandomState(2449029)
    num_nodes, num_edges = round(_NODES * scale), round(_EDGES * scale)
    class_shares = 1 / (np.arange(_CLASSES) + 2.0) ** 1.3
    class_shares /= class_shares.sum()

    count = max(min(_LEAST_COMMUNITIES, num_nodes // 25), num_nodes // _COMMUNITY_SIZE)
    topics = random.choice(_CLASSES, count, p=class_shares)
    sizes = np.exp(0.8 * random.standard_normal(count))
    community = random.choice(count, num_nodes, p=sizes / sizes.sum())  # so ids carry no locality
    strays = random.choice(_CLASSES, num_nodes, p=class_shares)
    labels = np.where(random.random_sample(num_nodes) < _PURITY, topics[community], strays)

    popularity = random.standard_normal(num_nodes)
    rank = _RANK_CORRELATION * popularity + (1 - _RANK_CORRELATION**2) ** 0.5 * random.standard_normal(num_nodes)
    parts = np.split(np.argsort(-rank, kind="stable"), np.cumsum([round(_TRAIN * scale), round(_VALID * scale)]))
    split = {part: np.sort(ids) for part, ids in zip(PARTS, parts, strict=True)}

    degrees = np.exp(_DEGREE_SPREAD * popularity)
    stubs = np.maximum(1, np.rint(degrees * (2 * _EDGES / _NODES / _DEGREE_PER_STUB) / degrees.mean())).astype(int)
    del strays, popularity, rank, parts, degrees
    with (
        Progress("Generating", 2 * num_edges + _FEATURES * num_nodes, unit="value") as progress,
        writer.edges(num_nodes, "mirror") as sorter,
    ):
        _add_edges(sorter, _Stubs(stubs, community), _Stubs(stubs, labels), num_edges, random, progress)
        writer.features(_features(labels, community, count, random, progress))
    return make_labels(labels, num_nodes, "synthetic:products", task="multiclass", least_classes=_CLASSES), [split]


def _add_edges(
    sorter: EdgeSorter,
    communities: _Stubs,
    classes: _Stubs,
    num_edges: int,
    random: np.random.RandomState,
    progress: Progress,
) -> None:
    starts, total = communities.starts, len(communities.nodes)
    # A chunk holds whole communities, so that it sees all repeats of an edge inside one.
    cuts = np.unique(np.append(starts[np.searchsorted(starts, np.arange(0, total, _CHUNK_STUBS))], total))
    for low, high in pairwise(cuts.tolist()):
        quota = num_edges * high // total - num_edges * low // total
        one = communities.between(low, high, round(quota * _IN_COMMUNITY), random)
        other = communities.beside(one, random)
        pairs = np.sort((np.minimum(one, other) * sorter.num_nodes + np.maximum(one, other))[one != other])
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        sorter.add(*np.divmod(pairs, sorter.num_nodes), None, "synthetic:products")

        # The edges that repeats took from a community go to the class. Rarely, these repeat an edge too.
        one = communities.between(low, high, quota - len(pairs), random)
        other = classes.beside(one, random)
        anywhere = min(len(one), round(quota * (1 - _IN_COMMUNITY - _IN_CLASS)))
        other[:anywhere] = communities.between(0, total, anywhere, random)
        sorter.add(one, other, None, "synthetic:products")
        progress.advance(2 * quota)


def _features(
    labels: np.ndarray,
    community: np.ndarray,
    communities: int,
    random: np.random.RandomState,
    progress: Progress,
) -> Iterator[np.ndarray]:
    of_class = _CLASS_SIGNAL * random.standard_normal((_CLASSES, _FEATURES))
    of_community = _COMMUNITY_SIGNAL * random.standard_normal((communities, _FEATURES))
    for start in range(0, len(labels), _CHUNK_ROWS):
        part = slice(start, start + _CHUNK_ROWS)
        rows = of_class[labels[part]] + of_community[community[part]]
        rows += random.standard_normal(rows.shape)
        progress.advance(rows.size)
        yield rows.astype(np.float32)
