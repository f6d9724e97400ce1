"""Models as a user would write them, with the reference model's widths. They need only PyG."""

from collections.abc import Callable
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GCNConv, MessagePassing, SAGEConv

from benchmarks.workers import workload as w


class GatedConv(MessagePassing):
    """Each edge has a gate that depends on both of its ends, so no kernel of scalegnn's covers it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(aggr="mean")
        self.neighbours, self.own, self.gates = (
            nn.Linear(inputs, outputs),
            nn.Linear(inputs, outputs),
            nn.Linear(inputs, 2),
        )

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        gates = self.gates(x)
        return self.neighbours(self.propagate(edge_index, x=x, out=gates[:, :1], into=gates[:, 1:])) + self.own(x)

    def message(self, x_j: Tensor, out_j: Tensor, into_i: Tensor) -> Tensor:
        return (out_j + into_i).sigmoid() * x_j


def _gat(inputs: int, outputs: int) -> GATConv:
    is_last = outputs != w.HIDDEN
    return GATConv(inputs, outputs if is_last else outputs // w.HEADS, w.HEADS, concat=not is_last, dropout=w.DROPOUT)


LAYERS: dict[str, Callable[[int, int], nn.Module]] = {"sage": SAGEConv, "gcn": GCNConv, "gat": _gat, "gated": GatedConv}


class Net(nn.Module):
    def __init__(self, layer: str, inputs: int, outputs: int) -> None:
        super().__init__()
        widths = [inputs, *[w.HIDDEN] * (w.LAYERS - 1), outputs]
        self.convs = nn.ModuleList(LAYERS[layer](*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv in self.convs[:-1]:
            x = F.dropout(conv(x, edge_index).relu(), w.DROPOUT, self.training)
        return self.convs[-1](x, edge_index)
