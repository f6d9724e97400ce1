"""DGL at its best on a CPU: CSC only, the fused sampler, no worker processes."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, pairwise
from typing import Any

import dgl
import torch
import torch.nn.functional as F

from benchmarks.workers import workload as w

VERSIONS = f"DGL {dgl.__version__}, torch {torch.__version__}"


class _Gat(dgl.nn.GATConv):
    """As PyG's GAT has it: the heads side by side, or averaged in the last layer, and dropout on the attention."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.is_last = outputs != w.HIDDEN
        width = outputs if self.is_last else outputs // w.HEADS
        super().__init__(inputs, width, w.HEADS, attn_drop=w.DROPOUT, allow_zero_in_degree=True)

    def forward(self, block: Any, h: torch.Tensor) -> torch.Tensor:
        out = super().forward(block, h)
        return out.mean(1) if self.is_last else out.flatten(1)


# DGL's GCN and GAT layers add no self-loops, so they do a little less than ours.
_LAYERS = {
    "sage": partial(dgl.nn.SAGEConv, aggregator_type="mean"),
    "gcn": partial(dgl.nn.GraphConv, allow_zero_in_degree=True),
    "gat": _Gat,
}


def _graphbolt(indptr: torch.Tensor, indices: torch.Tensor, train: torch.Tensor) -> Iterator[tuple[Any, Any, Any]]:
    import dgl.graphbolt as gb

    graph = gb.fused_csc_sampling_graph(indptr, indices)
    pipe = gb.ItemSampler(gb.ItemSet(train, names="seeds"), w.BATCH_SIZE, shuffle=True).sample_neighbor(
        graph, w.FANOUT[::-1]
    )
    return ((batch.input_nodes, batch.seeds, batch.blocks) for batch in gb.DataLoader(pipe))


def _reference(
    arrays: dict[str, Any], kind: str, model: str = "sage"
) -> tuple[Iterator[float], int, Callable[[], float]]:
    """The reference recipe's endless steps, how many make an epoch, and its exact validation accuracy."""
    x, y, train, indptr = (torch.from_numpy(arrays[key]) for key in ("x", "y", "train", "indptr"))
    indices = torch.from_numpy(arrays.pop("indices")).long()
    graph = dgl.graph(("csc", (indptr, indices, torch.empty(0, dtype=torch.int64))), num_nodes=len(x)).formats("csc")
    widths = [x.shape[1], *[w.HIDDEN] * (w.LAYERS - 1), arrays["classes"]]
    layers = torch.nn.ModuleList(_LAYERS[model](a, b) for a, b in pairwise(widths))
    optimizer = torch.optim.Adam(layers.parameters(), lr=w.LR)
    # DGL lists the input layer's fan-out first. Its LABOR shares its draws between layers only if asked; ours does.
    settings = {"layer_dependency": True} if kind == "Labor" else {}
    sampler = getattr(dgl.dataloading, "LaborSampler" if kind == "Labor" else "NeighborSampler")(
        w.FANOUT[::-1], **settings
    )
    loader = dgl.dataloading.DataLoader(graph, train, sampler, batch_size=w.BATCH_SIZE, shuffle=True)

    def steps() -> Iterator[float]:
        while True:
            for inputs, seeds, blocks in _graphbolt(indptr, indices, train) if kind == "GraphBolt" else loader:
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

    @torch.no_grad()
    def validate() -> float:
        h, valid = x, arrays["valid"]
        for layer in layers:
            h = layer(graph, h) if layer is layers[-1] else layer(graph, h).relu_()
        return (h[valid].argmax(1) == y[valid]).float().mean().item()

    return steps(), len(loader), validate


def step(folder: str, kind: str = "Neighbor", model: str = "sage") -> dict[str, Any]:
    return {"seconds": w.time_steps(_reference(w.read_graph(folder), kind, model)[0]), "versions": VERSIONS}


def curve(folder: str, seed: str) -> dict[str, Any]:
    """(seconds of training, validation accuracy) after each epoch of the reference recipe."""
    torch.manual_seed(int(seed))
    dgl.seed(int(seed))
    steps, per_epoch, validate = _reference(w.read_graph(folder), "Neighbor")
    points, seconds = [], 0.0
    for _ in range(w.EPOCHS):
        start = time.perf_counter()
        list(islice(steps, per_epoch))
        seconds += time.perf_counter() - start
        points.append((seconds, validate()))
    return {"curve": points, "versions": VERSIONS}


if __name__ == "__main__":
    w.serve(step, curve)
