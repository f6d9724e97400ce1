"""The matrix that each kind of layer multiplies by, so that one kernel serves them all."""

from dataclasses import dataclass, field

import numpy as np
import torch

from scalegnn.errors import DataError
from scalegnn.graph.blocks import Block
from scalegnn.graph.data import GraphData
from scalegnn.kernels import csr, tensor_indices
from scalegnn.kernels.index_ops import Array, cast, full, is_tensor, lengths, like, repeat, rows_of, where
from scalegnn.kernels.sample import offsets_of, take
from scalegnn.sparse.matrix import Matrix


def _coefficients(block: Block, mean: bool) -> tuple[np.ndarray, np.ndarray]:
    """A factor for each edge (or none), and one for each target, that make a mean or a sum."""
    counts = cast(lengths(block.indptr).clip(min=1), np.float32)
    if mean and block.counted and block.weights is not None:
        shares = abs(block.weights if block.probabilities is None else block.weights / block.probabilities)
        rows = rows_of(block.indptr, len(shares))
        totals = (0 * counts).index_add_(0, rows, shares) if is_tensor(rows) else np.bincount(rows, shares, len(counts))
        return shares, 1 / cast(totals, np.float32).clip(min=1e-30)
    if mean and block.unbiased_mean:
        assert block.probabilities is not None
        assert block.scale is not None
        return 1 / block.probabilities, 1 / (counts * block.scale).clip(min=1)
    return csr.NO_VALUES, 1 / counts if mean else full(len(counts), 1, counts)


def _for_edges(values: Array, block: Block) -> Array:
    return repeat(values, lengths(block.indptr), len(block.indices))


def neighbours(block: Block, *, mean: bool) -> Matrix:
    """The mean or sum over each target's neighbours."""
    of_edges, scale = _coefficients(block, mean)
    values = _for_edges(scale, block)
    return Matrix(block.indptr, block.indices, values * of_edges if len(of_edges) else values, block.num_sources)


def _has_equal_edges_on_a_device(block: Block) -> bool:
    return is_tensor(block.indptr) and not block.unbiased_mean and not (block.counted and block.weights is not None)


def _in_one_launch(
    block: Block, *, mean: bool = False, paired: bool = False, beside: bool = False, drops_loops: bool = False
) -> Matrix:
    columns = 2 * block.num_sources if paired else block.num_sources
    arrays = block.indptr, block.indices, block.target_rows, torch.int32 if columns < 2**31 else torch.int64
    indptr, indices, values = tensor_indices.with_own_rows(*arrays, mean, paired, beside, drops_loops)
    return Matrix(indptr, indices, values, columns, values == 0 if drops_loops else None)


def neighbours_plus_self(block: Block, *, mean: bool = False, paired: bool = False) -> Matrix:
    """The mean or sum over each target's neighbours, plus its own row.

    With `paired`, each source has two input rows: the one that it sends, then the one that it keeps.
    """
    if _has_equal_edges_on_a_device(block):
        return _in_one_launch(block, mean=mean, paired=paired)
    indices, rows, columns = block.indices, block.target_rows, block.num_sources
    if paired:
        columns *= 2
        indices, rows = 2 * cast(indices, csr.index_dtype(columns)), 2 * cast(rows, np.int64) + 1
    values, scale = _coefficients(block, mean)
    indptr, indices, values = csr.append_to_rows(block.indptr, indices, values, scale, rows, full(len(rows), 1, rows))
    return Matrix(indptr, indices, values, columns)


def neighbours_beside_self(block: Block, *, mean: bool) -> Matrix:
    """Two rows a target: its neighbours' mean or sum, then itself.

    Viewed as [targets, 2 * width] the product is [neighbours | self], ready for a single matmul.
    """
    if _has_equal_edges_on_a_device(block):
        return _in_one_launch(block, mean=mean, beside=True)
    joined = neighbours_plus_self(block, mean=mean)
    indptr = repeat(joined.indptr, 2, 2 * len(joined.indptr))[1:]
    indptr[1::2] -= 1
    return Matrix(indptr, joined.indices, joined.values, joined.num_columns)


def weighted(block: Block) -> Matrix:
    """The edges and their weights, as they are."""
    values = full(len(block.indices), 1, block.indices) if block.weights is None else block.weights
    return Matrix(block.indptr, block.indices, values, block.num_sources)


def weighted_neighbours(block: Block, *, mean: bool) -> Matrix:
    """The mean or sum of the neighbours' rows, each times its edge's weight."""
    values = weighted(block).values
    if mean:
        values = values / _for_edges(cast(lengths(block.indptr).clip(min=1), np.float32), block)
    return Matrix(block.indptr, block.indices, values, block.num_sources)


def _is_loop(block: Block) -> Array:
    return block.indices == _for_edges(cast(block.target_rows, block.indices.dtype), block)


def with_one_loop(block: Block, loop_weight: float | None) -> Matrix:
    """The edges and their weights, with each target's self-loops replaced by exactly one, as GATConv does.

    Its weight is `loop_weight`; None means the mean of the target's other edges.
    """
    if is_tensor(block.indptr):
        return _with_loops_ignored(block, loop_weight)
    indptr, indices, counts = block.indptr, block.indices, np.diff(block.indptr)
    weights = csr.NO_VALUES if block.weights is None else block.weights
    if len(loops := np.flatnonzero(_is_loop(block))):
        counts = counts - np.bincount(np.searchsorted(indptr, loops, "right") - 1, minlength=len(counts))
        indptr, indices = offsets_of(counts), np.delete(indices, loops)
        weights = np.delete(weights, loops) if len(weights) else weights
    if loop_weight is None:
        loop = csr.row_sums(indptr, indices, weights, None)[0] / np.maximum(counts, 1)
    else:
        loop = np.full(len(counts), loop_weight)
    indptr, indices, values = csr.append_to_rows(
        indptr, indices, weights, np.ones(len(counts)), block.target_rows, loop
    )
    return Matrix(indptr, indices, values, block.num_sources)


def _with_loops_ignored(block: Block, loop_weight: float | None) -> Matrix:
    """Removing the self-loops would make the host wait for the device to count them."""
    if block.weights is None and loop_weight == 1:
        return _in_one_launch(block, drops_loops=True)
    loops, weights = _is_loop(block).float(), weighted(block).values
    ones = full(len(block.target_rows), 1, block.target_rows)
    if loop_weight is None:
        rows = rows_of(block.indptr, len(loops))
        total, count = ((0 * ones).index_add_(0, rows, (1 - loops) * each) for each in (weights, 1))
        loop = total / count.clip(min=1)
    else:
        loop = loop_weight * ones
    indptr, indices, values = csr.append_to_rows(block.indptr, block.indices, weights, ones, block.target_rows, loop)
    ignored = csr.append_to_rows(block.indptr, block.indices, loops, ones, block.target_rows, 0 * ones)[2] > 0
    return Matrix(indptr, indices, values, block.num_sources, ignored)


@dataclass(frozen=True, eq=False)
class Normalisation:
    """GCN's factors, taken from the whole graph so that a node's do not depend on its batch."""

    factor: np.ndarray  # degree ** -0.5
    loop: np.ndarray | None  # the weight of each node's one self-loop; None: loops are ordinary edges
    fill: float | None  # that weight, for a node that had none
    _copies: dict[object, tuple[Array, Array]] = field(default_factory=dict, repr=False)

    def beside(self, array: Array) -> tuple[Array, Array]:
        """`factor` and `loop`, where `array` is."""
        if not is_tensor(array):
            return self.factor, self.loop
        if array.device not in self._copies:
            self._copies[array.device] = like(self.factor, array), None if self.loop is None else like(self.loop, array)
        return self._copies[array.device]

    @classmethod
    def of(cls, graph: GraphData, fill: float | None) -> "Normalisation":
        """As in PyG, a node's own last self-loop, if it has any, takes the place of the added one."""
        degree, loop = graph.topology.row_sums(fill)
        if (degree < 0).any():
            (node,) = graph.to_ids(degree.argmin(0, keepdims=True))
            raise DataError(
                f"Normalising divides by the square root of a node's summed edge weights, and node {node} has "
                f"{degree.min():g}. Make the weights positive, or use a GCN with normalize=False."
            )
        factor = np.divide(1, np.sqrt(degree), out=np.zeros_like(degree), where=degree > 0)
        return cls(factor, None if fill is None else loop, fill)


def _without(factor: Array, nodes: Array, lost: Array) -> Array:
    """The factors once `nodes` have lost so much of their degrees. What rounding leaves of a degree is none."""
    before = take(factor, nodes)
    share_left = 1 - lost * before**2
    factor = factor + 0
    factor[nodes] = where(share_left > 1e-5, before * share_left.clip(min=1e-5) ** -0.5, 0)
    return factor


def gcn(block: Block, normalisation: Normalisation | None) -> Matrix:
    """The rows of D^-1/2 (A + I) D^-1/2, or of A. Sampled rows are scaled up, which keeps them unbiased."""
    values = weighted(block).values
    scale = full(len(block.targets), 1, values) if block.scale is None else block.scale
    if block.probabilities is not None:
        values, scale = values / block.probabilities, full(len(scale), 1, scale)
    if normalisation is not None:
        factor, loops = normalisation.beside(values)
        if (left_out := block.left_out) is not None:
            factor = _without(factor, left_out.targets, left_out.counts if block.weights is None else left_out.weights)
        of_targets = take(factor, block.targets)
        nodes = block.indices if block.sources is None else take(block.sources, block.indices)
        values, scale = values * take(factor, nodes), scale * of_targets
        if loops is not None:
            values = where(~_is_loop(block), values, 0)
            loop = take(loops, block.targets) * of_targets**2
            indptr, indices, values = csr.append_to_rows(
                block.indptr, block.indices, values, scale, block.target_rows, loop
            )
            return Matrix(indptr, indices, values, block.num_sources)
    return Matrix(block.indptr, block.indices, values * _for_edges(scale, block), block.num_sources)
