"""Typed graphs: the typed reference step, a memory budget, and accuracy with the defaults."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.inputs import real_data
from benchmarks.processes import DGL, GIB, Measurement, command, in_turn, target, worker
from scalegnn.files import atomic_folder, cache_folder

_ACM = """
nodes:
  paper: {{table: "{0}/papers.csv", id: paper, label: area, split: split, features: "{0}/paper-words.npz"}}
edges:
  - {{table: "{0}/written_by.csv", src: paper, dst: author}}
  - {{table: "{0}/about.csv", src: paper, dst: subject}}
"""


def _as_arrays(source: str) -> Path:
    """For a peer, in an environment without scalegnn."""
    if not (path := cache_folder() / "benchmarks" / source.replace(":", "-")).exists():
        import scalegnn as sg

        data = sg.load(source).to_pyg()
        arrays = {" ".join(relation): edges.numpy() for relation, edges in data.edge_index_dict.items()}
        arrays |= {name: np.array(data[name].num_nodes) for name in data.node_types}
        with atomic_folder(path, owned=lambda _: set()) as folder:
            np.savez(folder / "graph.npz", **arrays)
            np.savez(folder / "papers.npz", **{key: data["paper"][key].numpy() for key in ("x", "y", "train_mask")})
    return path


def typed_step(scale: float, rounds: int) -> list[bool]:
    """The typed reference step on synthetic:mag, with learned embeddings for the three types without features."""
    source = f"synthetic:mag:{scale:g}"
    peer = Measurement("DGL, allocator warm", worker("peer_dgl_typed", "step", _as_arrays(source), peer="dgl"), DGL)
    ours = Measurement("scalegnn", worker("ours_typed", "step", source))
    in_turn([ours, peer], rounds)
    beyond = (ours.private - ours.printed["embedding_bytes"]) / GIB
    return [
        target("times as fast as DGL", peer.median / ours.median, least=2.5),
        target("private GiB beyond the embeddings and their state", beyond, most=1),
    ]


def typed_budget(scale: float, rounds: int) -> list[bool]:
    """100 of those steps, a validation, and exact logits for every paper, with memory=1.5GiB."""
    ours = Measurement("scalegnn", worker("ours_typed", "bounded", f"synthetic:mag:{scale:g}", "1.5GiB"))
    in_turn([ours], 1)
    print(f"- the embeddings and their state take {ours.printed['embedding_bytes'] / GIB:.2f} GiB")
    return [target("private GiB", ours.private / GIB, most=1.5)]


def acm(scale: float, rounds: int) -> list[bool]:
    """ACM's papers from tables, with the command line's defaults: the mean test accuracy of 5 seeds."""
    with tempfile.TemporaryDirectory() as scratch:
        (described := Path(scratch, "acm.yaml")).write_text(_ACM.format(real_data() / "acm"))
        Measurement("the import", command("import", described, "--to", graph := Path(scratch, "acm"))).run()
        runs = [
            Measurement(f"seed {seed}", command("train", graph, "--seed", seed, "--json")).run() for seed in range(5)
        ]
    scores = [run.printed["test"] for run in runs]
    print(f"\n- deviation {statistics.stdev(scores):.4f}, {statistics.mean(run.median for run in runs):.0f} s a run")
    return [target("mean test accuracy", statistics.mean(scores), least=0.89)]
