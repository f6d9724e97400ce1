"""Aggregations that are no matrix product, without a row for each edge: the maximum, and GINE's rectified sum.

Only the matrices' patterns are read, and not their values.
"""

import numpy as np

from scalegnn.kernels.jit import inline, kernel
from scalegnn.kernels.ledger import record_reads
from scalegnn.kernels.products import lookahead, request_row
from scalegnn.kernels.threads import run_parallel

Pattern = tuple[np.ndarray, np.ndarray]  # indptr and indices
# GINE's message on edge e is relu(x[source] + features[e] @ weight + bias).
EdgeTerm = tuple[np.ndarray, np.ndarray, np.ndarray]  # features, weight and bias
# The gradients of weight and bias are summed in so many groups of rows, so that rounding does not depend on threads.
_GROUPS = 64


def _run(function: object, count: int, pattern: Pattern, read: np.ndarray, *arguments: object) -> None:
    record_reads("sparse", len(pattern[1]), read.shape)
    run_parallel(function, count, pattern, read, *arguments, work=len(pattern[1]) * read.shape[1])  # type: ignore[arg-type]


@kernel
def _largest(start: int, stop: int, pattern: Pattern, x: np.ndarray, out: np.ndarray) -> None:
    indptr, indices = pattern
    ahead, last = lookahead(x), indptr[stop] - 1
    for i in range(start, stop):
        row = out[i]
        row[:] = -np.inf if indptr[i] < indptr[i + 1] else 0
        for e in range(indptr[i], indptr[i + 1]):
            request_row(x, indices[min(e + ahead, last)])
            sent = x[indices[e]]
            for c in range(len(row)):
                row[c] = sent[c] if sent[c] > row[c] or sent[c] != sent[c] else row[c]


def largest(pattern: Pattern, x: np.ndarray, out: np.ndarray) -> None:
    """Each column's maximum over a row's entries, and 0 for a row that has none."""
    _run(_largest, len(out), pattern, x, out)


@kernel
def _sum_of_equal(
    start: int, stop: int, pattern: Pattern, theirs: np.ndarray, own: np.ndarray, terms: np.ndarray, out: np.ndarray
) -> None:
    indptr, indices = pattern
    for i in range(start, stop):
        row = out[i]
        row[:] = 0
        for e in range(indptr[i], indptr[i + 1]):
            j = indices[e]
            term = terms[j if len(terms) > 1 else 0]
            for c in range(len(row)):
                row[c] += term[c] if theirs[j, c] == own[i, c] else np.float32(0)


def largest_backward(
    pattern: Pattern, transposed: Pattern, x: np.ndarray, result: np.ndarray, grad: np.ndarray, out: np.ndarray
) -> None:
    """Write the gradient for `x`. Equal entries share it evenly, as in torch."""
    shares = np.empty_like(result)
    _run(_sum_of_equal, len(result), pattern, x, result, np.ones((1, x.shape[1]), np.float32), shares)
    np.divide(grad, np.maximum(shares, 1, out=shares), out=shares)
    _run(_sum_of_equal, len(x), transposed, result, x, shares, out)


@inline
def _message(sent: np.ndarray, term: EdgeTerm, edge: int, out: np.ndarray) -> None:
    """Before its ReLU."""
    features, weight, bias = term
    for c in range(len(out)):
        out[c] = sent[c] + bias[c]
    for k in range(len(weight)):
        feature = features[edge, k]
        for c in range(len(out)):
            out[c] += feature * weight[k, c]


@kernel
def _rectified_sum(start: int, stop: int, pattern: Pattern, x: np.ndarray, term: EdgeTerm, out: np.ndarray) -> None:
    indptr, indices = pattern
    ahead, last, message = lookahead(x), indptr[stop] - 1, np.empty(x.shape[1], np.float32)
    for i in range(start, stop):
        row = out[i]
        row[:] = 0
        for e in range(indptr[i], indptr[i + 1]):
            request_row(x, indices[min(e + ahead, last)])
            _message(x[indices[e]], term, e, message)
            for c in range(len(row)):
                row[c] += np.float32(0) if message[c] < 0 else message[c]


def rectified_sum(pattern: Pattern, x: np.ndarray, term: EdgeTerm, out: np.ndarray) -> None:
    _run(_rectified_sum, len(out), pattern, x, term, out)


@kernel
def _rectified_slopes(
    start: int,
    stop: int,
    transposed: Pattern,
    grad: np.ndarray,
    x: np.ndarray,
    term: EdgeTerm,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    indptr, indices = transposed
    features, message = term[0], np.empty(x.shape[1], np.float32)
    for group in range(start, stop):
        for j in range(group * len(x) // len(sums), (group + 1) * len(x) // len(sums)):
            row = out[j]
            row[:] = 0
            for e in range(indptr[j], indptr[j + 1]):
                _message(x[j], term, e, message)
                for c in range(len(row)):
                    message[c] = grad[indices[e], c] if message[c] > 0 else np.float32(0)
                    row[c] += message[c]
                for k in range(features.shape[1]):
                    for c in range(len(row)):
                        sums[group, k, c] += features[e, k] * message[c]


def rectified_sum_backward(
    transposed: Pattern, x: np.ndarray, term: EdgeTerm, grad: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Write the gradient for `x`, and return that for the weight. The features are in the transpose's order."""
    sums = np.zeros((_GROUPS, *term[1].shape), np.float32)
    _run(_rectified_slopes, _GROUPS, transposed, grad, x, term, out, sums)
    return sums.sum(0)
