"""DGL at its best on a CPU: CSC only, the fused sampler, no worker processes."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, pairwise
from typing import Any

import dgl
import scipy.sparse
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


class _SparseSage(dgl.nn.SAGEConv):
    """For sparse features, which DGL's own layer would need dense. It takes the nodes' ids in place of their rows."""

    def __init__(self, arrays: dict[str, Any], outputs: int) -> None:
        super().__init__(arrays["features"], outputs, "mean")
        self.features = scipy.sparse.csr_array((arrays["x_values"], arrays["x_indices"], arrays["x_indptr"]))
        for linear in (self.fc_self, self.fc_neigh):  # stored a row a feature, so that no step has to transpose them
            linear.weight.data = linear.weight.data.t().contiguous().t()

    def _projected(self, linear: torch.nn.Linear, nodes: torch.Tensor) -> torch.Tensor:
        rows = self.features[nodes.numpy()]
        words, starts = (torch.from_numpy(one).long() for one in (rows.indices, rows.indptr[:-1]))
        weights = torch.from_numpy(rows.data)
        return F.embedding_bag(words, linear.weight.t(), starts, mode="sum", per_sample_weights=weights)

    def forward(self, block: Any, nodes: torch.Tensor) -> torch.Tensor:
        own = self._projected(self.fc_self, nodes[: block.num_dst_nodes()]) + self.fc_self.bias
        return own + dgl.ops.copy_u_mean(block, self._projected(self.fc_neigh, nodes))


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
    arrays: dict[str, Any], kind: str, model: str = "sage", hidden: int = w.HIDDEN
) -> tuple[Iterator[float], int, Callable[[], dict[str, float]]]:
    """The reference recipe's endless steps, how many make an epoch, and its exact scores."""
    y, train, indptr = (torch.from_numpy(arrays[key]) for key in ("y", "train", "indptr"))
    x = torch.arange(len(y)) if arrays["is_sparse"] else torch.from_numpy(arrays["x"])
    indices = torch.from_numpy(arrays.pop("indices")).long()
    graph = dgl.graph(("csc", (indptr, indices, torch.empty(0, dtype=torch.int64))), num_nodes=len(x)).formats("csc")
    widths = [arrays["features"], *[hidden] * (w.LAYERS - 1), arrays["classes"]]
    layers = torch.nn.ModuleList(_LAYERS[model](a, b) for a, b in pairwise(widths))
    if arrays["is_sparse"]:
        layers[0] = _SparseSage(arrays, hidden)
    for module in layers.modules():
        if model == "sage" and isinstance(module, torch.nn.Linear):
            module.reset_parameters()  # PyG's layers start as torch's do, and DGL's with larger weights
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
    def scores() -> dict[str, float]:
        h = x
        for layer in layers:
            h = layer(graph, h) if layer is layers[-1] else layer(graph, h).relu_()
        return {part: (h.argmax(1) == y)[arrays[part]].float().mean().item() for part in ("valid", "test")}

    return steps(), len(loader), scores


def step(folder: str, kind: str = "Neighbor", model: str = "sage") -> dict[str, Any]:
    return {"seconds": w.time_steps(_reference(w.read_graph(folder), kind, model)[0]), "versions": VERSIONS}


def curve(folder: str, seed: str, hidden: str = str(w.HIDDEN), epochs: str = str(w.EPOCHS)) -> dict[str, Any]:
    """The reference recipe's scores after each epoch. The clock runs from the loaded arrays on, except for scoring."""
    torch.manual_seed(int(seed))
    dgl.seed(int(seed))
    arrays, points, seconds = w.read_graph(folder), [], 0.0
    start = time.perf_counter()
    steps, per_epoch, scores = _reference(arrays, "Neighbor", hidden=int(hidden))
    for epoch in range(1, int(epochs) + 1):
        list(islice(steps, per_epoch))
        seconds += time.perf_counter() - start
        points.append({"epoch": epoch, "seconds": seconds, **scores()})
        start = time.perf_counter()
    return {"curve": points, "versions": VERSIONS}


if __name__ == "__main__":
    w.serve(step, curve)
