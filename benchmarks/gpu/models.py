"""The models that are checked and timed."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GAT, GCN, GIN, GraphSAGE, SAGEConv

import scalegnn as sg
from benchmarks.workers import workload
from scalegnn.algorithms.models import build_model, inputs_of
from scalegnn.options import ModelOptions
from scalegnn.public_graph import data_of


class OwnModule(nn.Module):
    """GraphSAGE as a user would write it."""

    def __init__(self, inputs: int, hidden: int, layers: int, outputs: int, dropout: float) -> None:
        super().__init__()
        widths = [inputs, *[hidden] * (layers - 1), outputs]
        self.convs, self.dropout = nn.ModuleList(SAGEConv(*pair) for pair in pairwise(widths)), dropout

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv in self.convs[:-1]:
            x = F.dropout(conv(x, edge_index).relu(), self.dropout, self.training)
        return self.convs[-1](x, edge_index)


def _sign(inputs: int, hidden: int, layers: int, outputs: int, dropout: float) -> nn.Module:
    return sg.algorithms.SIGN(inputs, hidden, outputs, dropout=dropout)


MODELS: dict[str, Callable[..., nn.Module]] = {
    "sage": GraphSAGE,
    "gcn": GCN,
    "gat": partial(GAT, heads=workload.HEADS),
    "gatv2": partial(GAT, heads=workload.HEADS, v2=True),
    "gin": partial(GIN, norm="layer_norm"),
    "sign": _sign,
    "own module": OwnModule,
}
TYPED = {"typed sage": "sage", "hgt": "hgt"}  # on synthetic:mag, as the command line builds them


def build(
    name: str,
    graph: sg.Graph,
    hidden: int = workload.HIDDEN,
    layers: int = workload.LAYERS,
    dropout: float = workload.DROPOUT,
) -> nn.Module:
    """With the same weights every time, and by default of the reference model's size."""
    if name in TYPED:
        options = ModelOptions(model=TYPED[name], hidden=hidden, layers=layers, dropout=dropout)
        return build_model(options, inputs_of(options, data_of(graph)), graph.num_classes)
    torch.manual_seed(0)
    return MODELS[name](graph.num_features, hidden, layers, graph.num_classes or hidden, dropout=dropout)
