"""PyG with pyg-lib and torch-sparse."""

import time
from typing import Any

import torch
import torch_geometric
from torch_geometric.nn import GraphSAGE
from torch_sparse import SparseTensor

from benchmarks.workers import workload as w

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


if __name__ == "__main__":
    w.serve(inference)
