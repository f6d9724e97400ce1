"""A step's work on embeddings alone: `ours SCALE` or `torch SCALE`."""

import json
import sys
import time

import numpy as np
import torch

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
        ids, pending = random.permutation(nodes)[:count], [torch.from_numpy(buffers.empty(count, _WIDTH)).fill_(0.01)]
        start, cpu_start = time.perf_counter(), time.process_time()
        x = features.lookup(ids) if whose == "ours" else table(torch.from_numpy(ids))
        x.register_hook(lambda _, pending=pending: pending.pop())  # as from a layer, which does not keep it
        x.backward(torch.zeros(()).expand_as(x))
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
    return {"seconds": seconds[_WARM_UP:], "cpu_seconds": np.median(cpu_seconds[_WARM_UP:])}


if __name__ == "__main__":
    print(json.dumps(rows(*sys.argv[1:])))
