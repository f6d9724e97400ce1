"""The reference workload, and the stored graph as plain arrays, for any environment."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

HIDDEN, LAYERS, DROPOUT, LR = 256, 3, 0.5, 0.003
HEADS = 4
FANOUT, BATCH_SIZE, EPOCHS = [15, 10, 5], 1024, 20
WARM_UP_STEPS, TIMED_STEPS = 4, 16
# The link step: the same encoder without dropout, and one uniform negative for each of so many links.
LINKS = 512
# ClusterGCN's recipe on the ogbn-products leaderboard.
PARTS, PARTS_PER_BATCH, CLUSTER_LR = 15_000, 32, 0.001
# The comparison of samplers' scores: a small GraphSAGE, and the same number of steps for all.
SMALL_HIDDEN, SMALL_LAYERS, SMALL_STEPS = 128, 2, 300
# The typed reference workload, on synthetic:mag.
TYPED_HIDDEN, TYPED_FANOUT, EMBEDDING_WIDTH = 64, [25, 20], 128


def read_graph(folder: str) -> dict[str, Any]:
    """The arrays in memory, which is where the peers are fastest."""
    manifest = json.loads((Path(folder) / "manifest.json").read_text())
    nodes, edges = manifest["node_sets"]["nodes"], manifest["edge_sets"]["edges"]
    entries = {"indptr": edges["indptr"], "indices": edges["indices"], "x": (features := nodes["features"])}  # fp32
    if is_sparse := "indptr" in features:
        del entries["x"]
        entries |= {f"x_{name}": features[name] for name in ("indptr", "indices", "values")}
    entries |= {"y": nodes["labels"]["values"], **nodes["splits"][0]}
    arrays = {k: np.fromfile(Path(folder) / e["file"], e["dtype"]).reshape(e["shape"]) for k, e in entries.items()}
    return arrays | {"classes": nodes["labels"]["width"], "features": features["shape"][1], "is_sparse": is_sparse}


def read_links(folder: str) -> dict[str, Any]:
    """A stored link graph's features, and its training links as [links, 2]."""
    manifest = json.loads((Path(folder) / "manifest.json").read_text())
    links = manifest["edge_sets"]["edges"]["sections"]["links"]["arrays"]["train_ends"]
    entries = {"x": manifest["node_sets"]["nodes"]["features"], "links": links}
    return {k: np.fromfile(Path(folder) / e["file"], e["dtype"]).reshape(e["shape"]) for k, e in entries.items()}


def time_steps(steps: Iterable[object], warm_up: int = WARM_UP_STEPS, timed: int = TIMED_STEPS) -> list[float]:
    """The seconds that each item took to come, after the warm-up."""
    marks = [time.perf_counter()]
    for _ in steps:
        marks.append(time.perf_counter())
        if len(marks) > warm_up + timed:
            break
    return np.diff(marks)[warm_up:].tolist()


def serve(*jobs: Callable[..., dict[str, Any]]) -> None:
    """Run the job that the command line names, and print its result as the last line."""
    name, *arguments = sys.argv[1:]
    print(json.dumps({job.__name__: job for job in jobs}[name](*arguments)))
