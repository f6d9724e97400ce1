"""Importing users' tables."""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks.inputs import real_data
from benchmarks.processes import GIB, Measurement, command, in_turn, target, worker
from scalegnn.files import atomic_file, cache_folder, spill_folder

_EDGES, _EDGES_A_NODE = 60_000_000, 25


def _names(numbers: np.ndarray) -> pa.Array:
    return pc.utf8_replace_slice(pa.array(numbers * 7919 % 99_999_989).cast(pa.string()), 0, 0, "u")


def _edge_file(count: int) -> Path:
    """Random edges in random order, with skewed degrees and ids such as u48213377."""
    path, random = cache_folder() / "benchmarks" / f"edges-{count}.csv", np.random.default_rng(0)
    if not path.exists():
        with atomic_file(path) as partial, open(partial, "wb") as file:
            file.write(b"source,target\n")
            for start in range(0, count, 1 << 21):
                ends = (random.random((2, min(1 << 21, count - start))) ** 2 * (count // _EDGES_A_NODE)).astype(
                    np.int64
                )
                options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
                pyarrow.csv.write_csv(pa.table(list(map(_names, ends)), ["a", "b"]), file, options)
    return path


def tables(scale: float, rounds: int) -> list[bool]:
    """60 million undirected edges with text ids, from CSV; and a tenth of them."""
    large, small = (_edge_file(round(_EDGES * scale / divisor)) for divisor in (1, 10))
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        ours, tenth = (
            Measurement(
                name, command("import", "--edges", path, "--to", Path(scratch, "graph"), "--overwrite", "--json")
            )
            for name, path in (("scalegnn import, whole command", large), ("the same on a tenth", small))
        )
        peer = Measurement("pandas and SciPy", worker("peer_pandas", "read", large))
        in_turn([tenth, ours, peer], rounds)
    return [
        target("times as fast as pandas", peer.median / ours.median, least=2),
        target("private GiB", ours.private / GIB, most=2),
        target("time over that of a tenth", ours.median / tenth.median, most=12),
        target("difference in edges", abs(ours.printed["edges"] - peer.printed["edges"]), most=0),
    ]


def exported(scale: float, rounds: int) -> list[bool]:
    """Amazon Computers from its .npz, and from shuffled CSV tables with text ids. Every flag is at its default."""
    import scalegnn as sg

    folder, random = real_data() / "amazon-computers", np.random.default_rng(0)
    source = [folder / "graph.npz", "--split", folder / "split.npz"]
    data = sg.load(source[0], split=source[2]).to_pyg()
    parts = np.where(data.train_mask, "train", np.where(data.val_mask, "valid", "test"))
    nodes = {"id": _names(np.arange(data.num_nodes)), "kind": [f"class {y}" for y in data.y.tolist()], "split": parts}
    nodes |= {f"word {k}": column for k, column in enumerate(data.x.numpy().T.copy())}
    edges = dict(zip(("source", "target"), map(_names, data.edge_index.numpy()), strict=True))
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        for name, table in {"nodes": pa.table(nodes), "edges": pa.table(edges)}.items():
            pyarrow.csv.write_csv(table.take(random.permutation(len(table))), f"{scratch}/{name}.csv")
        files = ["--edges", f"{scratch}/edges.csv", "--nodes", f"{scratch}/nodes.csv", "--label", "kind"]
        made = Measurement("the import", command("import", *files, "--to", f"{scratch}/graph")).run()
        scores = {
            name: [
                100 * Measurement(name, command("train", *graph, "--seed", seed, "--json")).run().printed["test"]
                for seed in range(rounds)
            ]
            for name, graph in {".npz": source, "tables": [f"{scratch}/graph"]}.items()
        }
    print(f"\nThe import took {made.median:.1f} s. Test accuracy by seed: {scores}\n")
    return [target("points apart", abs(statistics.mean(scores[".npz"]) - statistics.mean(scores["tables"])), most=1)]
