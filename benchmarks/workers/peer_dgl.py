"""DGL at its best on a CPU: CSC only, the fused sampler, no worker processes."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import dgl
import torch
import torch.nn.functional as F

from benchmarks.workers import workload as w


def step(folder: str, kind: str = "Neighbor") -> dict[str, Any]:
    arrays = w.read_graph(folder)
    x, y, train, indptr = (torch.from_numpy(arrays[key]) for key in ("x", "y", "train", "indptr"))
    indices = torch.from_numpy(arrays.pop("indices")).long()
    graph = dgl.graph(("csc", (indptr, indices, torch.empty(0, dtype=torch.int64))), num_nodes=len(x)).formats("csc")
    widths = [x.shape[1], *[w.HIDDEN] * (w.LAYERS - 1), arrays["classes"]]
    layers = torch.nn.ModuleList(dgl.nn.SAGEConv(a, b, "mean") for a, b in pairwise(widths))
    optimizer = torch.optim.Adam(layers.parameters(), lr=w.LR)
    # DGL lists the input layer's fan-out first. Its LABOR shares its draws between layers only if asked; ours does.
    settings = {"layer_dependency": True} if kind == "Labor" else {}
    sampler = getattr(dgl.dataloading, f"{kind}Sampler")(w.FANOUT[::-1], **settings)
    loader = dgl.dataloading.DataLoader(graph, train, sampler, batch_size=w.BATCH_SIZE, shuffle=True)

    def steps() -> Iterator[float]:
        while True:
            for inputs, seeds, blocks in loader:
                h = x.index_select(0, inputs)
                for layer, block in zip(layers, blocks, strict=True):
                    h = layer(block, h)
                    if layer is not layers[-1]:
                        h = F.dropout(h.relu_(), w.DROPOUT)
                loss = F.cross_entropy(h, y[seeds])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                yield loss.item()

    return {"seconds": w.time_steps(steps()), "versions": f"DGL {dgl.__version__}, torch {torch.__version__}"}


if __name__ == "__main__":
    w.serve(step)
