"""`rows ours|torch SCALE` times a step's work on embeddings alone. `mag SCALE [MEMORY]` trains and predicts."""

import json
import sys
import time

import numpy as np
import torch
from torch_geometric.nn import GraphSAGE, to_hetero

import scalegnn as sg
from scalegnn.embeddings.features import LearnedFeatures
from scalegnn.embeddings.table import EmbeddingTable
from scalegnn.embeddings.updates import SparseUpdates
from scalegnn.kernels import buffers

# ogbn-mag's nodes without features, and about as many as a reference step reads.
_NODES, _READ, _WIDTH = 1_203_354, 200_000, 128
_WARM_UP, _STEPS = 10, 20


def rows(whose: str, scale: str) -> dict[str, object]:
    nodes, count, random = round(_NODES * float(scale)), round(_READ * float(scale)), np.random.default_rng(0)
    if whose == "ours":
        features = LearnedFeatures(None, EmbeddingTable(nodes, _WIDTH, 0))
        updates = SparseUpdates({"nodes": features.table}, torch.device("cpu"))
        updates.join(optimizer := torch.optim.Adam(updates.parameters))
    else:
        table = torch.nn.Embedding(nodes, _WIDTH, sparse=True)
        optimizer = torch.optim.SparseAdam(table.parameters())
    seconds, cpu_seconds = [], []
    for _ in range(_WARM_UP + _STEPS):
        ids, gradient = random.permutation(nodes)[:count], torch.from_numpy(buffers.empty(count, _WIDTH)).fill_(0.01)
        pending = [gradient]
        del gradient
        start, cpu_start = time.perf_counter(), time.process_time()
        x = features.lookup(ids) if whose == "ours" else table(torch.from_numpy(ids))
        x.register_hook(lambda _, pending=pending: pending.pop())  # as from a layer, which does not keep it
        x.backward(torch.zeros(()).expand_as(x))
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
    return {"seconds": seconds[_WARM_UP:], "cpu_seconds": np.median(cpu_seconds[_WARM_UP:])}


class _Clock(sg.Callback):
    def __init__(self) -> None:
        self.times: list[tuple[float, float]] = []

    def on_step_end(self, trainer: sg.Trainer, step: int, loss: float) -> None:
        self.times.append((time.perf_counter(), time.process_time()))


def mag(scale: str, memory: str | None = None) -> dict[str, object]:
    graph, clock = sg.load(f"synthetic:mag:{scale}"), _Clock()
    torch.manual_seed(0)
    model = to_hetero(GraphSAGE(_WIDTH, 64, 2, graph.num_classes), graph.metadata())
    options = {"node_embeddings": _WIDTH, "memory": memory, "device": "cpu", "quiet": True}
    trainer = sg.Trainer(model, graph, sampler=sg.sampling.Neighbor([25, 20]), callbacks=[clock], **options)
    result = trainer.fit(max_steps=_WARM_UP + _STEPS, eval_every=_WARM_UP + _STEPS)
    test = trainer.evaluate("test")
    seconds, cpu_seconds = np.diff(clock.times[_WARM_UP - 1 :], axis=0).T
    found = {"loss": result.loss, "test": test["accuracy"], "mapped": result.config["setup"]["mapped_embeddings"]}
    return found | {"seconds": seconds.tolist(), "cpu_seconds": np.median(cpu_seconds)}


if __name__ == "__main__":
    print(json.dumps({"rows": rows, "mag": mag}[sys.argv[1]](*sys.argv[2:])))
