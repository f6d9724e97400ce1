"""pandas at its fastest: Arrow's reader and strings, one factorisation, and SciPy's CSR."""

import time
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from benchmarks.workers import workload as w


def read(path: str) -> dict[str, Any]:
    start = time.perf_counter()
    frame = pd.read_csv(path, engine="pyarrow", dtype_backend="pyarrow")
    codes, ids = pd.factorize(pd.concat([frame["source"], frame["target"]], ignore_index=True))
    del frame
    ends = codes.astype(np.int32).reshape(2, -1)
    matrix = scipy.sparse.csr_matrix((np.ones(ends.shape[1], bool), tuple(ends)), shape=(len(ids),) * 2)
    matrix = matrix + matrix.T
    return {"seconds": [time.perf_counter() - start], "edges": matrix.nnz, "versions": f"pandas {pd.__version__}"}


if __name__ == "__main__":
    w.serve(read)
