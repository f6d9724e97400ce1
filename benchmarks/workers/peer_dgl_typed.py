"""DGL on the typed reference workload."""

from collections.abc import Iterator
from typing import Any

import dgl
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.workers import workload as w
from benchmarks.workers.peer_dgl import VERSIONS


def step(folder: str) -> dict[str, Any]:
    arrays, papers = (
        {key: torch.from_numpy(one) for key, one in np.load(f"{folder}/{name}.npz").items()}
        for name in ("graph", "papers")
    )
    counts = {name: int(arrays.pop(name)) for name in list(arrays) if " " not in name}
    graph = dgl.heterograph({tuple(key.split()): tuple(arrays.pop(key)) for key in list(arrays)}, counts).formats("csc")
    graph.create_formats_()
    x, y = papers["x"], papers["y"]
    tables = {
        name: torch.nn.Embedding(count, w.EMBEDDING_WIDTH, sparse=True)
        for name, count in counts.items()
        if name != "paper"
    }
    layers = torch.nn.ModuleList(
        dgl.nn.HeteroGraphConv({relation: dgl.nn.SAGEConv(*widths, "mean") for relation in graph.canonical_etypes})
        for widths in ((x.shape[1], w.TYPED_HIDDEN), (w.TYPED_HIDDEN, int(y.max()) + 1))
    )
    optimizers = [
        torch.optim.Adam(layers.parameters(), lr=w.LR),
        torch.optim.SparseAdam([table.weight for table in tables.values()], lr=w.LR),
    ]
    sampler, train = dgl.dataloading.NeighborSampler(w.TYPED_FANOUT[::-1]), papers["train_mask"].nonzero()[:, 0]
    loader = dgl.dataloading.DataLoader(graph, {"paper": train}, sampler, batch_size=w.BATCH_SIZE, shuffle=True)

    def steps() -> Iterator[float]:
        while True:
            for inputs, seeds, blocks in loader:
                h = {name: x[ids] if name == "paper" else tables[name](ids) for name, ids in inputs.items()}
                h = {name: rows.relu_() for name, rows in layers[0](blocks[0], h).items()}
                loss = F.cross_entropy(layers[1](blocks[1], h)["paper"], y[seeds["paper"]])
                for optimizer in optimizers:
                    optimizer.zero_grad()
                loss.backward()
                for optimizer in optimizers:
                    optimizer.step()
                yield loss.item()

    return {"seconds": w.time_steps(steps()), "versions": VERSIONS}


if __name__ == "__main__":
    w.serve(step)
