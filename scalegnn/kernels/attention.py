"""GAT's attention coefficients. Several heads are one larger matrix, so the kernels know only one."""

import numpy as np

from scalegnn.kernels.csr import Csr, index_dtype
from scalegnn.kernels.index_ops import or_on_device
from scalegnn.kernels.jit import apart, kernel, prefetch
from scalegnn.kernels.ledger import record
from scalegnn.kernels.sample import offsets_of
from scalegnn.kernels.threads import run_parallel

# The terms of a logit: one for each source, one for each target, and one for each entry or none.
Scores = tuple[np.ndarray, ...]
_TILE_ROWS = 256
_AHEAD = 128  # entries


@kernel
def _repeat(start: int, stop: int, indptr: np.ndarray, indices: np.ndarray, heads: int, out: np.ndarray) -> None:
    for i in range(start, stop):
        slot = indptr[i] * heads
        for head in range(heads):
            for e in range(indptr[i], indptr[i + 1]):
                out[slot] = indices[e] * heads + head
                slot += 1


@or_on_device
def repeat_for_heads(indptr: np.ndarray, indices: np.ndarray, heads: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Entry (i, j) becomes (i * heads + h, j * heads + h) for each head h; `limit` bounds j."""
    out = np.empty(len(indices) * heads, index_dtype(limit * heads))
    run_parallel(_repeat, len(indptr) - 1, indptr, indices, heads, out, work=len(out))
    return offsets_of(np.repeat(np.diff(indptr), heads)), out


@apart
def _logits(start: int, stop: int, matrix: Csr, scores: Scores, out: np.ndarray) -> None:
    """source[j] + target[i] + entry[e] for the entries of some rows, from the start of `out` on."""
    (indptr, indices, _), (source, target, entry) = matrix, scores
    first, last = indptr[start], len(indices) - 1
    for i in range(start, stop):
        for e in range(indptr[i], indptr[i + 1]):
            prefetch(source, 4 * indices[min(e + _AHEAD, last)])
            out[e - first] = source[indices[e]] + target[i] + (entry[e] if len(entry) else np.float32(0))


@kernel
def _forward(start: int, stop: int, matrix: Csr, scores: Scores, slope: np.float32) -> None:
    """Whatever concerns single entries runs over many rows at once, in vectors and without a branch."""
    indptr, _, alpha = matrix
    for top in range(start, stop, _TILE_ROWS):
        end, first = min(top + _TILE_ROWS, stop), indptr[top]
        out = alpha[first : indptr[end]]
        _logits(top, end, matrix, scores, out)
        for e in range(len(out)):
            out[e] *= np.float32(1) if out[e] > 0 else slope
        for i in range(top, end):
            largest = np.float32(-np.inf)
            for e in range(indptr[i], indptr[i + 1]):
                largest = max(largest, alpha[e])
            for e in range(indptr[i], indptr[i + 1]):
                alpha[e] -= largest
        for e in range(len(out)):
            out[e] = np.exp(out[e])
        for i in range(top, end):
            total = np.float32(0)
            for e in range(indptr[i], indptr[i + 1]):
                total += alpha[e]
            for e in range(indptr[i], indptr[i + 1]):
                alpha[e] /= total


def softmax(matrix: Csr, scores: Scores, slope: float) -> None:
    """Write each row's softmax of leaky_relu(source[j] + target[i] + entry[e]) to the matrix's values."""
    record("entries", 2, entries := len(matrix[1]))
    run_parallel(_forward, len(matrix[0]) - 1, matrix, scores, np.float32(slope), work=8 * entries)


@kernel
def _backward(
    start: int, stop: int, matrix: Csr, scores: Scores, slope: np.float32, grad: np.ndarray, out: Scores
) -> None:
    (indptr, _, alpha), (_, grad_target, grad_entry) = matrix, out
    for top in range(start, stop, _TILE_ROWS):
        end = min(top + _TILE_ROWS, stop)
        gains = grad_entry[indptr[top] : indptr[end]]
        _logits(top, end, matrix, scores, gains)
        for e in range(len(gains)):
            gains[e] = np.float32(1) if gains[e] > 0 else slope
        for i in range(top, end):
            mean = total = np.float32(0)
            for e in range(indptr[i], indptr[i + 1]):
                mean += alpha[e] * grad[e]
            for e in range(indptr[i], indptr[i + 1]):
                grad_entry[e] *= alpha[e] * (grad[e] - mean)
                total += grad_entry[e]
            grad_target[i] = total


@kernel
def _scatter(indices: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for e in range(len(indices)):
        prefetch(out, 4 * indices[min(e + _AHEAD, len(indices) - 1)])
        out[indices[e]] += values[e]


def softmax_backward(matrix: Csr, scores: Scores, slope: float, grad: np.ndarray) -> Scores:
    """The gradients for the scores, given the matrix that `softmax` filled."""
    source, target, entry = out = np.zeros_like(scores[0]), np.empty_like(scores[1]), np.empty_like(grad)
    run_parallel(_backward, len(target), matrix, scores, np.float32(slope), grad, out, work=4 * len(grad))
    _scatter(matrix[1], entry, source)
    return out
