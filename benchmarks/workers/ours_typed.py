"""scalegnn on the typed reference workload."""

import time
import warnings
from typing import Any

import numpy as np
import torch
from torch_geometric.nn import GraphSAGE, to_hetero

import scalegnn as sg
from benchmarks.workers import workload as w
from benchmarks.workers.ours import VERSIONS


def _trainer(source: str, **options: Any) -> sg.Trainer:
    graph = sg.load(source)
    torch.manual_seed(0)
    model = to_hetero(
        GraphSAGE(graph.num_features, w.TYPED_HIDDEN, len(w.TYPED_FANOUT), graph.num_classes), graph.metadata()
    )
    sampler = sg.sampling.Neighbor(w.TYPED_FANOUT, batch_size=w.BATCH_SIZE)
    return sg.Trainer(model, graph, sampler=sampler, lr=w.LR, node_embeddings=w.EMBEDDING_WIDTH, quiet=True, **options)


def _facts(trainer: sg.Trainer) -> dict[str, Any]:
    """Adam keeps two more numbers for each that it trains."""
    return {"embedding_bytes": 3 * sum(one.nbytes for one in trainer.node_embeddings.values()), "versions": VERSIONS}


def step(source: str) -> dict[str, Any]:
    marks = []

    class Clock(sg.Callback):
        def on_step_end(self, trainer: sg.Trainer, step: int, loss: float) -> None:
            marks.append(time.perf_counter())

    trainer = _trainer(source, callbacks=[Clock()])
    trainer.fit(max_steps=w.WARM_UP_STEPS + w.TIMED_STEPS, eval=False)
    return {"seconds": np.diff(marks)[w.WARM_UP_STEPS - 1 :].tolist()} | _facts(trainer)


def bounded(source: str, memory: str) -> dict[str, Any]:
    warnings.filterwarnings("error", ".*not exact")
    trainer = _trainer(source, memory=memory)
    valid = trainer.fit(max_steps=100).valid
    trainer.predict()
    return {"valid": valid} | _facts(trainer)


if __name__ == "__main__":
    w.serve(step, bounded)
