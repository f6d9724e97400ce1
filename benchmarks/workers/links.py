"""scalegnn on links."""

import sys
import time
from typing import Any

import numpy as np
import torch
from torch_geometric.nn import GraphSAGE

import scalegnn as sg
from benchmarks.workers import workload as w
from benchmarks.workers.ours import VERSIONS


def _trainer(folder: str, **options: Any) -> sg.Trainer:
    graph, sampler = sg.load(folder), sg.sampling.Neighbor(w.FANOUT, batch_size=w.LINKS)
    torch.manual_seed(0)
    model = GraphSAGE(graph.num_features, w.HIDDEN, w.LAYERS)
    return sg.Trainer(model, graph, sampler=sampler, decoder="dot", negatives=1, lr=w.LR, quiet=True, **options)


def step(folder: str) -> dict[str, Any]:
    marks = []

    class Clock(sg.Callback):
        def on_step_end(self, trainer: sg.Trainer, step: int, loss: float) -> None:
            marks.append(time.perf_counter())

    _trainer(folder, callbacks=[Clock()]).fit(max_steps=w.WARM_UP_STEPS + w.TIMED_STEPS, eval=False)
    return {"seconds": np.diff(marks)[w.WARM_UP_STEPS - 1 :].tolist(), "versions": VERSIONS}


def recommend(folder: str, count: str, memory: str) -> dict[str, Any]:
    trainer = _trainer(folder, memory=memory)
    nodes = torch.randperm(trainer.graph.num_nodes)[: int(count)]
    start = time.perf_counter()
    targets, _ = trainer.recommend(nodes, k=20)
    return {"seconds": [time.perf_counter() - start], "found": int((targets >= 0).sum()), "versions": VERSIONS}


def by_ogb(run: str) -> dict[str, Any]:
    """A saved ogbl-ddi run's test score, as ogb's Evaluator gives it."""
    sys.modules["outdated"] = None  # or importing ogb would look for updates online
    from ogb.linkproppred import Evaluator

    trainer = sg.load_run(run)
    pairs, labels = trainer.graph.pairs("test")
    scores = trainer.predict(pairs)
    return Evaluator("ogbl-ddi").eval({"y_pred_pos": scores[labels == 1], "y_pred_neg": scores[labels == 0]})


if __name__ == "__main__":
    w.serve(step, recommend, by_ogb)
