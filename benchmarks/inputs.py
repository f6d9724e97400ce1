"""The benchmarks' data, made once in scalegnn's cache."""

import gzip
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.processes import Measurement, command
from benchmarks.workers.workload import read_graph
from scalegnn.files import atomic_folder, cache_folder


def real_data() -> Path:
    if "SCALEGNN_TEST_DATA" not in os.environ:
        raise SystemExit("Set SCALEGNN_TEST_DATA to the folder of real graphs; docs/benchmarks.md describes it.")
    return Path(os.environ["SCALEGNN_TEST_DATA"]).resolve()


def _imported(name: str, *arguments: object) -> Path:
    path = cache_folder() / "benchmarks" / name
    if not path.exists():
        Measurement(f"the import of {name}", command("import", *arguments, "--to", path)).run()
    return path


def amazon_computers() -> Path:
    folder = real_data() / "amazon-computers"
    return _imported(folder.name, folder / "graph.npz", "--split", folder / "split.npz", "--feature-format", "fp32")


def wordnet_graph() -> Path:
    """With TF-IDF of its words and definitions as features."""
    folder = real_data() / "wordnet"
    tables = "--edges", folder / "relations.csv.gz", "--nodes", folder / "synsets.csv.gz"
    return _imported(folder.name, *tables, "--label", "category", "--text", "words,gloss")


def dblp() -> Path:
    ids = np.loadtxt(real_data() / "com-dblp/dblp.csv.gz", np.int64)
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(path := Path(scratch, "dblp.npz"), edges=np.unique(ids, return_inverse=True)[1].reshape(-1, 2))
        return _imported("com-dblp", path)


def stored_graph(scale: float) -> Path:
    return _imported(f"products-{scale:g}", f"synthetic:products:{scale}")


def link_graph(scale: float) -> Path:
    return _imported(f"products-{scale:g}-links", f"synthetic:products:{scale}", "--task", "link")


def _write(path: Path, chunks: Iterable[np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wb", compresslevel=1) as file:
        for chunk in chunks:
            table = pa.table({str(k): column for k, column in enumerate(chunk.reshape(len(chunk), -1).T.copy())})
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))


def ogb_folder(scale: float) -> Path:
    """The synthetic graph as OGB ships ogbn-products: gzipped CSV, each edge once."""
    path = cache_folder() / "benchmarks" / f"products-{scale:g}-csv"
    if path.exists():
        return path
    graph = read_graph(str(stored_graph(scale)))
    sources, targets = graph["indices"], np.repeat(np.arange(len(graph["x"]), dtype=np.int32), np.diff(graph["indptr"]))
    once = sources < targets
    once[np.flatnonzero(sources == targets)[::2]] = True
    edges = np.stack([targets[once], sources[once]], axis=1)
    tables = {
        "raw/edge": edges,
        "raw/node-feat": graph["x"],
        "raw/node-label": graph["y"],
        "raw/num-node-list": np.array([len(graph["x"])]),
        "raw/num-edge-list": np.array([len(edges)]),
        **{f"split/sales_ranking/{part}": graph[part] for part in ("train", "valid", "test")},
    }
    with atomic_folder(path, owned=lambda _: set()) as folder:
        for name, table in tables.items():
            _write(folder / f"{name}.csv.gz", np.array_split(table, 1 + table.size // 2**22))
    return path
