"""scalegnn."""

import os
import time
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch_geometric.nn import GAT, GCN, GraphSAGE

import scalegnn as sg
from benchmarks.workers import workload as w
from benchmarks.workers.own_models import Net
from scalegnn.partitioning.partition import compute_partition, edges_inside
from scalegnn.public_graph import data_of

VERSIONS = f"scalegnn {sg.__version__}, torch {torch.__version__}"


def _trainer(folder: Any, sampler: Any = None, lr: float = w.LR, kind: str = "sage", **options: Any) -> sg.Trainer:
    graph = sg.load(folder)
    torch.manual_seed(0)
    if kind.startswith("own "):
        model = Net(kind.removeprefix("own "), graph.num_features, graph.num_classes)
    else:
        network = {"sage": GraphSAGE, "gcn": GCN, "gat": partial(GAT, heads=w.HEADS)}[kind]
        model = network(graph.num_features, w.HIDDEN, w.LAYERS, graph.num_classes, dropout=w.DROPOUT)
    sampler = sampler or sg.sampling.Neighbor(w.FANOUT, batch_size=w.BATCH_SIZE)
    return sg.Trainer(model, graph, sampler=sampler, lr=lr, quiet=True, **options)


def _timed(graph: Any, sampler: Any, **options: Any) -> dict[str, Any]:
    marks = []

    class Clock(sg.Callback):
        def on_step_end(self, trainer: sg.Trainer, step: int, loss: float) -> None:
            marks.append(time.perf_counter())

    trainer = _trainer(graph, sampler, callbacks=[Clock()], **options)
    result = trainer.fit(max_steps=w.WARM_UP_STEPS + w.TIMED_STEPS, eval=False)
    samples = [batch._work.sample for batch in islice(trainer.batches(), 5)]
    return {
        "seconds": np.diff(marks)[w.WARM_UP_STEPS - 1 :].tolist(),
        "inputs": np.mean([len(sample.blocks[0].local()[1]) for sample in samples]),
        "hidden_rows": np.mean([len(sample.blocks[0].targets) for sample in samples]),
        "private": result.peak_private_bytes,
        "loss": result.loss,
        "storage": result.epochs[0].storage,
        "versions": VERSIONS,
    }


def step(
    folder: str, sampler: str = "Neighbor", cache_size: str = "", kind: str = "sage", precision: str = "fp32"
) -> dict[str, Any]:
    graph, chosen = sg.load(folder, cache_size=cache_size or None), getattr(sg.sampling, sampler)
    return _timed(graph, chosen(w.FANOUT, batch_size=w.BATCH_SIZE), kind=kind, precision=precision)


def pinned_step(folder: str, seeds: str, core: str) -> dict[str, Any]:
    os.sched_setaffinity(0, {int(core)})
    return _timed(folder, sg.sampling.Neighbor(w.FANOUT, batch_size=int(seeds)))


def curve(folder: str, seed: str, hidden: str, epochs: str) -> dict[str, Any]:
    """The reference recipe's scores after each epoch. The clock runs from the loaded graph on, except for scoring."""
    graph, points, scoring = sg.load(folder), [], 0.0

    class Scores(sg.Callback):
        def on_epoch_end(self, trainer: sg.Trainer, epoch: Any) -> None:
            nonlocal scoring
            now = time.perf_counter()
            scores = {part: trainer.evaluate(part)["accuracy"] for part in ("valid", "test")}
            points.append({"epoch": epoch.epoch, "seconds": now - start - scoring, **scores})
            scoring += time.perf_counter() - now

    start = time.perf_counter()
    torch.manual_seed(int(seed))
    model = GraphSAGE(graph.num_features, int(hidden), w.LAYERS, graph.num_classes, dropout=w.DROPOUT)
    sampler = sg.sampling.Neighbor(w.FANOUT, batch_size=w.BATCH_SIZE)
    trainer = sg.Trainer(model, graph, sampler=sampler, lr=w.LR, seed=int(seed), quiet=True, callbacks=[Scores()])
    trainer.fit(int(epochs), eval=False)
    return {"curve": points, "versions": VERSIONS}


def products(folder: str) -> dict[str, Any]:
    """The reference step's dense products alone, forward and backward, by torch into reused buffers."""
    trainer = _trainer(folder)
    rows = [len(block.targets) for block in next(trainer.batches())._work.sample.blocks]
    widths = [trainer.graph.num_features, *[w.HIDDEN] * (w.LAYERS - 1), trainer.graph.num_classes]
    shapes = [((n, 2 * a), (2 * a, b), (n, b)) for n, (a, b) in zip(rows, pairwise(widths), strict=True)]
    layers = [[torch.randn(shape) for shape in (*three, *three)] for three in shapes]

    def steps() -> Iterator[None]:
        while True:
            for number, (x, weight, grad, grad_x, grad_weight, out) in enumerate(layers):
                torch.mm(x, weight, out=out)
                torch.mm(x.T, grad, out=grad_weight)
                if number:
                    torch.mm(grad, weight.T, out=grad_x)
            yield

    return {"seconds": w.time_steps(steps()), "versions": VERSIONS}


def rank_step(folder: str) -> dict[str, Any]:
    found = step(folder)
    if sg.distributed.rank():
        raise SystemExit
    return found


def inference(folder: str, memory: str | None = None, kind: str = "sage") -> dict[str, Any]:
    warnings.filterwarnings("error", ".*not exact")
    trainer = _trainer(folder, kind=kind, memory=memory)
    start = time.perf_counter()
    trainer.predict()
    return {"seconds": [time.perf_counter() - start], "versions": VERSIONS}


def loader(folder: str) -> dict[str, Any]:
    data = sg.load(folder).to_pyg()
    batches = sg.sampling.NeighborLoader(data, w.FANOUT, data.train_mask, batch_size=w.BATCH_SIZE, shuffle=True)
    return {"seconds": w.time_steps(batches), "versions": VERSIONS}


def partition(folder: str, parts: str, method: str, keep: str | None = None) -> dict[str, Any]:
    """Uncached, and timed from the stored graph, so with the work that makes the input safe."""
    graph = sg.load(folder)
    data_of(graph).verify()
    compute_partition(data_of(sg.load("synthetic:products:0.001")).topology, 10, method)  # loads the compiled code
    start = time.perf_counter()
    part_of = compute_partition(data_of(graph).topology, int(parts), method)
    seconds = time.perf_counter() - start
    if keep:
        np.save(keep, part_of)
    imbalance = np.bincount(part_of).max() * int(parts) / len(part_of) - 1
    kept = edges_inside(data_of(graph).topology, part_of)
    return {"seconds": [seconds], "kept": kept, "imbalance": imbalance, "versions": VERSIONS}


def cluster_epoch(folder: str, parts: str) -> dict[str, Any]:
    trainer = _trainer(folder, sg.sampling.Cluster(int(parts), parts_per_batch=w.PARTS_PER_BATCH), w.CLUSTER_LR)
    trainer.fit(max_steps=w.WARM_UP_STEPS, eval=False)
    return {"seconds": [trainer.fit(1, eval=False).epochs[0].seconds], "versions": VERSIONS}


def score(folder: str, name: str, seeds: str) -> dict[str, Any]:
    """A sampler at its defaults. For `weighted`, an edge weighs its source's degree ** -0.5."""
    graph, runs = sg.load(folder), []
    sampler = sg.sampling.Saint(name.removeprefix("saint-")) if name.startswith("saint-") else name
    if name == "weighted":
        data, sampler = graph.to_pyg(), sg.sampling.Neighbor(w.FANOUT[: w.SMALL_LAYERS], weighted=True)
        data.edge_weight = data.edge_index[0].bincount()[data.edge_index[0]] ** -0.5
        graph = sg.load(data)
    for seed in range(int(seeds)):
        torch.manual_seed(seed)
        model = GraphSAGE(graph.num_features, w.SMALL_HIDDEN, w.SMALL_LAYERS, graph.num_classes, dropout=w.DROPOUT)
        trainer = sg.Trainer(model, graph, sampler=sampler, lr=w.LR, seed=seed, quiet=True)
        result = trainer.fit(max_steps=w.SMALL_STEPS)
        runs.append({"valid": result.valid, "test": trainer.evaluate("test")["accuracy"]})
    return {"runs": runs, "parts": result.config["sampler"]["facts"].get("parts")}


if __name__ == "__main__":
    w.serve(step, pinned_step, curve, products, rank_step, inference, loader, partition, cluster_epoch, score)
