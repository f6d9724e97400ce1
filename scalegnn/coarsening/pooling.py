"""From a mapping of nodes to the edges, features and labels of the coarse graph, a chunk at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from scalegnn.graph.arrays import scratch_array
from scalegnn.graph.edge_features import RowSource
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.graph.labels import Labels
from scalegnn.graph.merged_edges import merged_rows, positions_in
from scalegnn.graph.topology import Topology
from scalegnn.kernels import products
from scalegnn.kernels.csr import group, index_dtype, row_of_entries
from scalegnn.kernels.merging import contract
from scalegnn.kernels.sample import offsets_of, sample_rows, take

_EDGES_AT_ONCE, _VALUES_AT_ONCE = 1 << 22, 1 << 23
_LABELS_AT_ONCE = 1 << 20


class Groups:
    """`mapping` has each row's group, of `count`, or -1."""

    def __init__(self, mapping: np.ndarray, count: int) -> None:
        self.mapping, self.count = mapping.astype(index_dtype(count)), count
        starts, order = group(self.mapping + 1, count + 1)
        self.starts, self.members = starts[1:] - starts[1], order[starts[1] :].astype(np.int64)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    def _chunks(self, costs: np.ndarray, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The offsets and members of runs of groups. `costs` has one for each member."""
        before = offsets_of(costs)[self.starts]
        cuts = np.union1d(np.searchsorted(before, np.arange(most, before[-1], most)), [0, self.count])
        for first, stop in pairwise(cuts):
            starts = self.starts[first : stop + 1]
            yield starts - starts[0], self.members[starts[0] : starts[-1]]

    def edges(self, topology: Topology) -> Iterator[Topology]:
        """Chunks of the coarse graph's edges. Weights add up, and the edges inside a group become its self-loop."""
        for starts, members in self._chunks(topology.degrees(self.members), _EDGES_AT_ONCE):
            degrees, sources, weights = contract(
                topology.indptr, topology.indices, topology.weights, self.mapping, self.count, starts, members
            )
            yield Topology(offsets_of(degrees), sources, weights)

    def edge_features(self, topology: Topology, features: RowSource, coarse: Topology) -> Iterator[np.ndarray]:
        """Chunks of the features of the edges of `coarse`, each made of those of the edges that it stands for."""
        first, costs = 0, topology.degrees(self.members) * (8 + features.shape[1])
        for starts, members in self._chunks(costs, _VALUES_AT_ONCE):
            merged = coarse.rows(np.arange(first, first := first + len(starts) - 1))
            indptr, positions, _ = sample_rows(topology.indptr, members, -1, 0)
            sources, weights = topology.at(positions)
            sources, targets = take(self.mapping, sources), row_of_entries(indptr[starts])
            places = positions_in(merged, sources, targets, self.count)
            kept = (sources >= 0) & (places >= 0)  # some methods leave nodes or light edges out
            weights = None if weights is None else weights[kept]
            yield merged_rows(features.read(positions[kept]), places[kept], merged.num_edges, weights)

    def representatives(self, topology: Topology) -> np.ndarray:
        """The member of each group that has the most incoming edges. For a group without members, any node."""
        order = np.lexsort((-topology.degrees(self.members), self.mapping[self.members]))
        return self.members[order[self.starts[:-1].clip(max=len(order) - 1)]]

    def means(self, features: FeatureSource) -> Iterator[np.ndarray]:
        width = features.shape[1]
        for starts, members in self._chunks(np.full(len(self.members), max(1, width)), _VALUES_AT_ONCE):
            shares = np.repeat(1 / np.diff(starts).clip(min=1), np.diff(starts)).astype(np.float32)
            if isinstance(features, ArrayFeatures):
                rows = features
            else:
                rows, members = ArrayFeatures(features.read(members)), np.arange(len(members))
            out = np.empty((len(starts) - 1, width), np.float32)
            products.spmm(starts, members, shares, rows.array, out, rows.affine)
            yield out

    def spread(self, features: FeatureSource, random: np.random.Generator) -> np.ndarray:
        """Each column's standard deviation inside a group, from random pairs of members."""
        sizes = self.sizes.repeat(self.sizes)
        places = np.flatnonzero(sizes > 1)
        most = 16 + _VALUES_AT_ONCE // 8 // max(1, features.shape[1])
        places = np.sort(random.choice(places, min(len(places), most), replace=False))
        firsts = self.starts[self.mapping[self.members[places]]]
        others = firsts + (places - firsts + random.integers(1, sizes[places])) % sizes[places]
        gaps = features.read(self.members[places]).astype(np.float64) - features.read(self.members[others])
        return np.sqrt((gaps**2).sum(0) / max(1, 2 * len(places))).astype(np.float32)


def _mean_labels(labels: Labels, labelled: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """[count, classes or targets], with NaN where none of a group's nodes has a label."""
    y, shape = labels.read(labelled), (count, labels.width)
    sums = np.zeros(shape, np.float32 if labels.has_classes else np.float64)
    if labels.has_classes:
        seen = np.bincount(owners, minlength=count)[:, None]
        np.add.at(sums, (owners, y), 1)
    else:
        seen = np.zeros(shape, np.int32)
        np.add.at(sums, owners, np.nan_to_num(y))
        np.add.at(seen, owners, ~np.isnan(y))
    return np.divide(sums, seen, out=np.full(shape, np.nan, np.float32), where=seen > 0, casting="unsafe")


def pooled_labels(labels: Labels, labelled: np.ndarray, groups: Groups) -> tuple[Labels, np.ndarray, np.ndarray]:
    """From the labels of `labelled` alone: each group's most likely ones, how many there are, and their mean."""
    labelled = labelled[take(groups.mapping, labelled) >= 0]
    starts, order = group(groups.mapping[labelled], groups.count)
    labelled, counts, step = labelled[order], np.diff(starts).astype(np.int64), max(1, _LABELS_AT_ONCE // labels.width)
    mean = scratch_array(groups.count * labels.width, np.float32).reshape(groups.count, -1)
    if labels.has_classes:
        values = np.empty(groups.count, np.int64)
    else:
        values = scratch_array(mean.size, np.float32).reshape(mean.shape)
    for first, stop in pairwise([*range(0, groups.count, step), groups.count]):
        some, rows = labelled[starts[first] : starts[stop]], slice(first, stop)
        mean[rows] = _mean_labels(labels, some, groups.mapping[some].astype(np.int64) - first, stop - first)
        if labels.has_classes:
            values[rows] = np.where(counts[rows] > 0, mean[rows].argmax(1), -1)
        else:
            values[rows] = mean[rows] if labels.task == "regression" else mean[rows].round()
    return replace(labels, values=values.reshape(-1, *labels.values.shape[1:])), counts, mean
