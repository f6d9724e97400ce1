"""Models built of PyG's layers. Their `forward` is plain PyG, so they also run without scalegnn."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.resolver import activation_resolver

from scalegnn.checks import unknown, whole_number
from scalegnn.errors import OptionError
from scalegnn.options import MESSAGE_PASSING, ModelOptions


def _activation(act: str) -> nn.Module:
    try:
        return activation_resolver(act)
    except ValueError as error:
        raise OptionError(f"Unknown activation {act!r}. Use a name from torch.nn, such as relu or elu.") from error


def _convolution(kind: str, inputs: int, outputs: int, heads: int) -> pyg.MessagePassing:
    if kind == "gin":
        return pyg.GINConv(pyg.MLP([inputs, outputs, outputs], norm=None))
    if kind in ("gat", "gatv2"):
        if outputs % heads:
            raise OptionError(f"{heads} heads cannot share a hidden width of {outputs}. Make it a multiple of {heads}.")
        return (pyg.GATConv if kind == "gat" else pyg.GATv2Conv)(inputs, outputs // heads, heads)
    return (pyg.SAGEConv if kind == "sage" else pyg.GCNConv)(inputs, outputs)


class LightGCN(nn.Module):
    """An encoder for recommendation, with no weights of its own (He et al. 2020).

    It averages its input over each node's neighbours, again and again, and returns the mean of the input and all those
    results. Only the input is learned, so train it with the Trainer's `node_embeddings`. It maps float32 [nodes, width]
    to the same shape, and each layer's time grows as edges * width.

    Args:
        num_layers: the number of hops.
    """

    def __init__(self, num_layers: int = 3) -> None:
        super().__init__()
        self.num_layers = whole_number("num_layers", num_layers, 1)
        self.convs = nn.ModuleList(pyg.LGConv() for _ in range(num_layers))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        total = x
        for conv in self.convs:
            x = conv(x, edge_index, edge_weight)
            total = total + x
        return total / (self.num_layers + 1)


class ResidualGNN(nn.Module):
    """A GNN with a skip connection in each layer, and a linear layer at the end (after Luo, Shi and Wu 2024).

    Each layer is `dropout(act(norm(conv(x) + linear(x))))`. The model maps float32 [nodes, in_channels] to [nodes,
    out_channels]. A layer of width H takes time in proportion to edges * H + nodes * H * H.

    Args:
        in_channels: the width of the features.
        hidden_channels: the width of every layer.
        num_layers: the number of message-passing layers.
        out_channels: the number of outputs.
        conv: "sage", "gcn", "gat", "gatv2" or "gin". Only "gcn" uses edge weights.
        dropout: the dropout rate after each layer.
        norm: "layer", which normalises each node by itself; "batch"; or None.
        act: the name of an activation in torch.nn.
        heads: the number of attention heads, which share the hidden width.
    """

    act_first, jk_mode = False, "last"  # as in PyG's BasicGNN

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        *,
        conv: str = "sage",
        dropout: float = 0.5,
        norm: str | None = "layer",
        act: str = "relu",
        heads: int = 4,
    ) -> None:
        super().__init__()
        if conv not in MESSAGE_PASSING:
            raise unknown("conv", conv, MESSAGE_PASSING)
        ModelOptions(hidden=hidden_channels, layers=num_layers, dropout=dropout, norm=norm, heads=heads)
        self.in_channels, self.hidden_channels, self.out_channels = in_channels, hidden_channels, out_channels
        self.num_layers, self.conv = num_layers, conv
        widths = list(pairwise([in_channels, *[hidden_channels] * num_layers]))
        norms: dict[str | None, Callable[[int], nn.Module]] = {
            "layer": nn.LayerNorm,
            "batch": pyg.BatchNorm,
            None: nn.Identity,
        }
        self.convs = nn.ModuleList(_convolution(conv, *pair, heads) for pair in widths)
        self.skips = nn.ModuleList(pyg.Linear(*pair) for pair in widths)
        self.norms = nn.ModuleList(norms[norm](hidden_channels) for _ in widths)
        self.act, self.dropout = _activation(act), nn.Dropout(dropout)
        self.lin = pyg.Linear(hidden_channels, out_channels)

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        weights = [edge_weight] if self.conv == "gcn" else []
        for conv, skip, norm in zip(self.convs, self.skips, self.norms, strict=True):
            x = self.dropout(self.act(norm(conv(x, edge_index, *weights) + skip(x))))
        return self.lin(x)


class SIGN(nn.Module):
    """MLPs on features that are propagated beforehand (Frasca et al. 2020).

    It has one MLP for each of X, PX, ..., P^hops X, and another for their joined outputs. P is D^-1/2 A D^-1/2, as in
    PyG's SIGN transform. The model maps float32 [nodes, in_channels] to [nodes, out_channels].

    The Trainer computes the propagated features once, and keeps them on disk at 4 * hops * nodes * in_channels bytes. A
    step then costs the same on any graph.

    Args:
        in_channels: the width of the features.
        hidden_channels: the width of the MLPs' layers.
        out_channels: the number of outputs.
        hops: how many times the features are propagated.
        num_layers: the depth of each MLP.
        dropout: the dropout rate within the MLPs.
        input_dropout: the dropout rate on their inputs.
        act: the name of an activation in torch.nn.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        hops: int = 3,
        num_layers: int = 2,
        dropout: float = 0.5,
        input_dropout: float = 0.0,
        act: str = "relu",
    ) -> None:
        super().__init__()
        ModelOptions(hidden=hidden_channels, layers=num_layers, dropout=dropout, input_dropout=input_dropout)
        self.in_channels, self.hidden_channels, self.out_channels = in_channels, hidden_channels, out_channels
        self.hops, self.num_layers, self.input_dropout = whole_number("hops", hops, 1), num_layers, input_dropout
        _activation(act)  # each MLP makes its own, since it may have weights
        hidden, settings = [hidden_channels] * num_layers, {"dropout": float(dropout), "act": act, "norm": None}
        self.branches = nn.ModuleList(
            pyg.MLP([in_channels, *hidden], plain_last=False, **settings) for _ in range(hops + 1)
        )
        self.joined = pyg.MLP([(hops + 1) * hidden_channels, *hidden[1:], out_channels], **settings)

    def classify(self, xs: Sequence[Tensor]) -> Tensor:
        """The logits [nodes, out_channels], from `hops + 1` matrices of features, each [nodes, in_channels]."""
        rows = (F.dropout(x, self.input_dropout, self.training) for x in xs)
        return self.joined(torch.cat([branch(x) for branch, x in zip(self.branches, rows, strict=True)], dim=1))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        (sources, targets), weights = gcn_norm(edge_index, edge_weight, len(x), add_self_loops=False, dtype=x.dtype)
        xs = [x]
        for _ in range(self.hops):
            xs.append(torch.zeros_like(x).index_add_(0, targets, weights[:, None] * xs[-1][sources]))
        return self.classify(xs)
