"""scalegnn, through its public interface."""

import time
from typing import Any

import numpy as np
import torch
from torch_geometric.nn import GraphSAGE

import scalegnn as sg
from benchmarks.workers import workload as w

VERSIONS = f"scalegnn {sg.__version__}, torch {torch.__version__}"


def _trainer(folder: str, **options: Any) -> sg.Trainer:
    graph = sg.load(folder)
    torch.manual_seed(0)
    model = GraphSAGE(graph.num_features, w.HIDDEN, w.LAYERS, graph.num_classes, dropout=w.DROPOUT)
    sampler = sg.sampling.Neighbor(w.FANOUT, batch_size=w.BATCH_SIZE)
    return sg.Trainer(model, graph, sampler=sampler, lr=w.LR, quiet=True, **options)


def step(folder: str) -> dict[str, Any]:
    marks = []

    class Clock(sg.Callback):
        def on_step_end(self, trainer: sg.Trainer, step: int, loss: float) -> None:
            marks.append(time.perf_counter())

    _trainer(folder, callbacks=[Clock()]).fit(max_steps=w.WARM_UP_STEPS + w.TIMED_STEPS, eval=False)
    return {"seconds": np.diff(marks)[w.WARM_UP_STEPS - 1 :].tolist(), "versions": VERSIONS}


def inference(folder: str, memory: str | None = None) -> dict[str, Any]:
    trainer = _trainer(folder, memory=memory)
    start = time.perf_counter()
    trainer.predict()
    return {"seconds": [time.perf_counter() - start], "versions": VERSIONS}


if __name__ == "__main__":
    w.serve(step, inference)
