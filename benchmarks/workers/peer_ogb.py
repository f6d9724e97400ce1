"""ogb's reader of CSV folders."""

import sys
import time
from typing import Any

from benchmarks.workers import workload as w


def read(folder: str) -> dict[str, Any]:
    sys.modules["outdated"] = None  # type: ignore[assignment]  # or ogb checks for updates online
    import ogb
    import pandas
    from ogb.io.read_graph_raw import read_csv_graph_raw

    start = time.perf_counter()
    read_csv_graph_raw(f"{folder}/raw", add_inverse_edge=True)
    pandas.read_csv(f"{folder}/raw/node-label.csv.gz", header=None)
    return {"seconds": [time.perf_counter() - start], "versions": f"ogb {ogb.__version__}, pandas {pandas.__version__}"}


if __name__ == "__main__":
    w.serve(read)
