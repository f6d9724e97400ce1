"""GATv2's scores, att . leaky_relu(left[j] + right[i]), without a row for each edge.

The matrix is that of `attention.repeat_for_heads`: row i belongs to head i % heads.
"""

import numpy as np

from scalegnn.kernels.csr import Csr
from scalegnn.kernels.jit import kernel
from scalegnn.kernels.ledger import record_reads
from scalegnn.kernels.products import lookahead, request_row
from scalegnn.kernels.threads import run_parallel

# The gradient of `att` is summed in groups of a fixed size, so that rounding does not depend on the threads.
_GROUP_ROWS = 1024


@kernel
def _scores(
    start: int, stop: int, matrix: Csr, left: np.ndarray, right: np.ndarray, att: np.ndarray, slope: np.float32
) -> None:
    indptr, indices, out = matrix
    ahead, last = lookahead(left), indptr[stop] - 1
    for i in range(start, stop):
        head = i % len(att)
        for e in range(indptr[i], indptr[i + 1]):
            request_row(left, indices[min(e + ahead, last)])
            j, total = indices[e], np.float32(0)
            for c in range(left.shape[1]):
                z = left[j, c] + right[i, c]
                total += att[head, c] * z * (np.float32(1) if z > 0 else slope)
            out[e] = total


def scores(matrix: Csr, left: np.ndarray, right: np.ndarray, att: np.ndarray, slope: float) -> None:
    """Write each entry's score to the matrix's values."""
    entries = len(matrix[1])
    record_reads("sparse", entries, left.shape)
    run_parallel(_scores, len(right), matrix, left, right, att, np.float32(slope), work=entries * left.shape[1])


@kernel
def _slopes(
    start: int,
    stop: int,
    matrix: Csr,
    columns: np.ndarray,
    rows: np.ndarray,
    att: np.ndarray,
    slope: np.float32,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    indptr, indices, grad = matrix
    ahead, last = lookahead(columns), len(indices) - 1
    for group in range(start, stop):
        for i in range(group * _GROUP_ROWS, min((group + 1) * _GROUP_ROWS, len(rows))):
            head, row = i % len(att), out[i]
            row[:] = 0
            for e in range(indptr[i], indptr[i + 1]):
                request_row(columns, indices[min(e + ahead, last)])
                j, high, low = indices[e], grad[e], grad[e] * slope
                for c in range(len(row)):
                    row[c] += high if columns[j, c] + rows[i, c] > 0 else low
            for c in range(len(row)):
                sums[group, head, c] += row[c] * rows[i, c]
                row[c] *= att[head, c]


def scores_backward(
    matrix: Csr, columns: np.ndarray, rows: np.ndarray, att: np.ndarray, slope: float, out: np.ndarray
) -> np.ndarray:
    """Write the gradient for `rows`, and return that side's share of the gradient for `att`.

    The matrix's values are the scores' gradients. The two sides are alike, so the other is this call on the transpose.
    """
    sums = np.zeros((-(-len(rows) // _GROUP_ROWS), *att.shape), np.float32)
    work = len(matrix[1]) * rows.shape[1]
    record_reads("sparse", len(matrix[1]), columns.shape)
    run_parallel(_slopes, len(sums), matrix, columns, rows, att, np.float32(slope), out, sums, work=work)
    return sums.sum(0)
