"""One relation's edges, grouped by target, and the ways that a drop-in loader draws from them."""

import numpy as np

from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import group, index_dtype
from scalegnn.kernels.priority import sample_by_weight
from scalegnn.kernels.sample import offsets_of, sample_rows, take
from scalegnn.kernels.search import first_above


class SortedEdges:
    """With `times`, each target's edges lie oldest first. `ids` has the place that each edge had when it was given."""

    def __init__(
        self,
        sources: np.ndarray,
        targets: np.ndarray,
        sizes: tuple[int, int],
        *,
        times: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        replace: bool = False,
        latest: bool = False,
    ) -> None:
        if times is None:
            indptr, self.ids = group(np.ascontiguousarray(targets), sizes[1])
        else:
            by_time = np.argsort(times, kind="stable")
            indptr, order = group(targets[by_time], sizes[1])
            self.ids = by_time[order].astype(order.dtype)
        indices = take(sources.astype(index_dtype(sizes[0])), self.ids)
        self.topology = Topology(indptr, indices, None if weights is None else weights[self.ids])
        self._times = None if times is None else times[self.ids]
        self._replacing, self._latest, self._weight_sums = replace, latest, None
        if replace and self.topology.weights is not None:
            self._weight_sums = np.concatenate([[0], self.topology.weights.cumsum(dtype=np.float64)])

    def choose(
        self, targets: np.ndarray, fanout: int, key: int, until: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each target's offsets, and the positions of its chosen edges. None is later than the target's `until`.

        Two places of one node in `targets` draw independently.
        """
        indptr, rows, weights = self.topology.indptr, targets, self.topology.weights
        if self._times is not None and until is not None:
            firsts, ends = indptr[targets], first_above(indptr, self._times, targets, until)
            if self._latest and fanout >= 0:
                firsts = np.maximum(firsts, ends - fanout)
            # Row 2i of these offsets is the run of edges that target i may use.
            indptr, rows = np.stack([firsts, ends], axis=1).ravel(), 2 * np.arange(len(targets))
        if self._replacing and fanout >= 0:
            return self._with_replacement(indptr[rows], indptr[rows + 1], fanout, np.random.default_rng(key))
        if weights is not None:
            return sample_by_weight(indptr, weights, rows, fanout, key, independent=True)[:2]
        return sample_rows(indptr, rows, fanout, key, np.arange(len(rows)))[:2]

    def _with_replacement(
        self, firsts: np.ndarray, ends: np.ndarray, fanout: int, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        if (sums := self._weight_sums) is None:
            counts = np.where(ends > firsts, fanout, 0)
            return offsets_of(counts), np.repeat(firsts, counts) + random.integers(np.repeat(ends - firsts, counts))
        counts = np.where(sums[ends] > sums[firsts], fanout, 0)
        return offsets_of(counts), draw_between(sums, np.repeat(firsts, counts), np.repeat(ends, counts), random)


def draw_between(sums: np.ndarray, firsts: np.ndarray, ends: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One position from each range `first .. end`, by weight. `sums[i]` is the sum of the weights before position i."""
    low, high = sums[firsts], sums[ends]
    points = np.minimum(random.uniform(low, high), np.nextafter(high, 0))  # rounding must not reach the next range
    return np.searchsorted(sums, points, side="right") - 1
