"""PyG with pyg-lib and torch-sparse."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import ClusterData, ClusterLoader, NeighborLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import index_to_mask
from torch_sparse import SparseTensor

from benchmarks.workers import workload as w
from benchmarks.workers.own_models import Net

VERSIONS = f"PyG {torch_geometric.__version__}, torch {torch.__version__}"


def inference(folder: str, layout: str) -> dict[str, Any]:
    """The whole graph in one forward pass, on a CSR matrix of torch's or of torch-sparse's."""
    arrays = w.read_graph(folder)
    x, indptr, indices = (torch.from_numpy(arrays.pop(key)) for key in ("x", "indptr", "indices"))
    size = len(x), len(x)
    if layout == "torch":
        adjacency = torch.sparse_csr_tensor(indptr.int(), indices, torch.ones(len(indices)), size)
    else:
        adjacency = SparseTensor(rowptr=indptr, col=indices.long(), sparse_sizes=size, is_sorted=True, trust_data=True)
    model = GraphSAGE(x.shape[1], w.HIDDEN, w.LAYERS, arrays["classes"], dropout=w.DROPOUT).eval()
    start = time.perf_counter()
    with torch.inference_mode():
        model(x, adjacency)
    return {"seconds": [time.perf_counter() - start], "versions": VERSIONS}


def _data(arrays: dict[str, Any]) -> Data:
    size = len(arrays["x"])
    targets = np.repeat(np.arange(size), np.diff(arrays["indptr"]))
    data = Data(x=torch.from_numpy(arrays["x"]), y=torch.from_numpy(arrays["y"]))
    data.edge_index = torch.from_numpy(np.stack([arrays.pop("indices"), targets]))
    for key, part in {"train_mask": "train", "val_mask": "valid", "test_mask": "test"}.items():
        data[key] = index_to_mask(torch.from_numpy(arrays[part]), size)
    return data


def loader(folder: str, workers: str) -> dict[str, Any]:
    assert torch_geometric.typing.WITH_PYG_LIB
    data = _data(w.read_graph(folder))
    settings = {"batch_size": w.BATCH_SIZE, "shuffle": True, "num_workers": int(workers), "is_sorted": True}
    return {"seconds": w.time_steps(NeighborLoader(data, w.FANOUT, data.train_mask, **settings)), "versions": VERSIONS}


def step(folder: str, layer: str) -> dict[str, Any]:
    """The loop of PyG's examples. A step takes many seconds, so only a few are timed."""
    arrays = w.read_graph(folder)
    data, model = _data(arrays), Net(layer, arrays["x"].shape[1], arrays["classes"])
    batches = NeighborLoader(data, w.FANOUT, data.train_mask, batch_size=w.BATCH_SIZE, shuffle=True, is_sorted=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=w.LR)

    def steps() -> Iterator[None]:
        for batch in batches:
            optimizer.zero_grad()
            F.cross_entropy(
                model(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]
            ).backward()
            optimizer.step()
            yield

    return {"seconds": w.time_steps(steps(), warm_up=2, timed=3), "versions": VERSIONS}


def _adjacency(data: Data) -> SparseTensor:
    """For edges ordered by target. It makes a step faster than `edge_index` does."""
    sources, targets = data.edge_index
    return SparseTensor(row=targets, col=sources, sparse_sizes=(data.num_nodes,) * 2, is_sorted=True, trust_data=True)


def _cluster_steps(model: GraphSAGE, batches: Iterable[Data], optimizer: torch.optim.Optimizer) -> int:
    model.train()
    steps = 0
    for batch in batches:
        if batch.train_mask.any():
            optimizer.zero_grad()
            out = model(batch.x, _adjacency(batch))
            F.cross_entropy(out[batch.train_mask], batch.y[batch.train_mask]).backward()
            optimizer.step()
        steps += 1
    return steps


def cluster_epoch(folder: str, partition: str) -> dict[str, Any]:
    """On the partition that scalegnn trains on, so that both do the same work."""
    arrays, part_of = w.read_graph(folder), torch.from_numpy(np.load(partition)).long()

    class Given(ClusterData):
        def _metis(self, *graph: object) -> torch.Tensor:
            return part_of

    clusters = Given(_data(arrays), int(part_of.max()) + 1, sparse_format="csc")
    batches = ClusterLoader(clusters, batch_size=w.PARTS_PER_BATCH, shuffle=True)
    model = GraphSAGE(arrays["x"].shape[1], w.HIDDEN, w.LAYERS, arrays["classes"], dropout=w.DROPOUT)
    optimizer = torch.optim.Adam(model.parameters(), lr=w.CLUSTER_LR)
    _cluster_steps(model, islice(batches, w.WARM_UP_STEPS), optimizer)
    start = time.perf_counter()
    _cluster_steps(model, batches, optimizer)
    return {"seconds": [time.perf_counter() - start], "versions": VERSIONS}


def cluster_score(folder: str, parts: str, seeds: str) -> dict[str, Any]:
    arrays, runs = w.read_graph(folder), []
    data = _data(arrays)
    batches = ClusterLoader(
        ClusterData(data, int(parts), sparse_format="csc"), batch_size=w.PARTS_PER_BATCH, shuffle=True
    )
    for seed in range(int(seeds)):
        torch.manual_seed(seed)
        model = GraphSAGE(data.num_features, w.SMALL_HIDDEN, w.SMALL_LAYERS, arrays["classes"], dropout=w.DROPOUT)
        optimizer, steps, scores = torch.optim.Adam(model.parameters(), lr=w.LR), 0, []
        while steps < w.SMALL_STEPS:
            steps += _cluster_steps(model, islice(batches, w.SMALL_STEPS - steps), optimizer)
            with torch.no_grad():
                right = (model.eval()(data.x, _adjacency(data)).argmax(1) == data.y).float()
            scores.append({"valid": right[data.val_mask].mean().item(), "test": right[data.test_mask].mean().item()})
        runs.append(max(scores, key=lambda score: score["valid"]))
    return {"runs": runs}


if __name__ == "__main__":
    w.serve(step, inference, loader, cluster_epoch, cluster_score)
