"""The registry of the layers that have kernels.

Each entry is the layer's forward pass, written with `call.through(kernel, ...)` wherever it passes messages. All else
that it does is recorded like any other code. An entry returns None for settings that its kernel does not cover, and
the layer's own code is then recorded instead. That code gets a kernel too wherever it only takes the sum, the mean or
the maximum of weighted rows, as GraphConv's does: see `replayed_layers.py`.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol, cast

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.attention_layer import DotProductAttention, Gat, GatV2
from scalegnn.algorithms.linear_layers import Gcn, Hop, Sage
from scalegnn.algorithms.modules import SIGN
from scalegnn.algorithms.nonlinear_layers import Gine
from scalegnn.algorithms.recording.calls import Kind, Value
from scalegnn.algorithms.row_steps import has_hooks, is_plain_linear
from scalegnn.algorithms.stage import LayerKernel

_LINEAR_PARTS = ("lin", "lin_l", "lin_r", "lin_edge", "res")
_BEHAVIOUR = ("forward", "message", "aggregate", "update", "edge_update")


class Tape(Protocol):
    """What is watching the forward pass."""

    def value_of(self, tensor: object) -> Value | None: ...

    def fuse(
        self,
        kernel: Callable[..., object],
        module: nn.Module,
        *tensors: Tensor,
        width: int,
        weighted: bool = False,
        of_targets: int = 0,
        **settings: Hashable,
    ) -> Tensor: ...


@dataclass(frozen=True)
class LayerCall:
    """A layer has been called with rows `x`, the graph's own edge_index, and either its own weights or none."""

    layer: nn.Module
    x: Tensor
    others: dict[str, object]  # the arguments that are not None, but for those three
    edge_index: Tensor
    edge_weight: Tensor | None
    tape: Tape

    @property
    def weighted(self) -> bool:
        return self.edge_weight is not None

    def through(
        self,
        kernel: Callable[..., LayerKernel],
        *rows: Tensor,
        width: int | None = None,
        weighted: bool | None = None,
        of_targets: int = 0,
        **settings: Hashable,
    ) -> Tensor:
        """One hop, by `kernel(layer, context, **settings)`. Unless it is `weighted`, it sees no edge weights.

        It gets `rows` for a block's sources, but the last `of_targets` of them only for the targets.
        """
        weighted, width = self.weighted if weighted is None else weighted, width or rows[0].shape[1]
        return self.tape.fuse(
            kernel, self.layer, *rows, width=width, weighted=weighted, of_targets=of_targets, **settings
        )

    def normalised(self, x: Tensor, *, loops: bool, normalize: bool = True) -> Tensor:
        """D^-1/2 A D^-1/2 x, with or without added self-loops."""
        return self.through(Hop.normalised, x, normalize=normalize, fill=1.0 if loops else None)

    def is_weights(self, name: str) -> bool:
        """Whether that argument is the graph's weights, in any shape."""
        value = self.tape.value_of(self.others.get(name))
        return value is not None and value.name == "edge_weight"

    @property
    def sums(self) -> bool:
        return type(self.layer.aggr_module) is pyg.SumAggregation


def _sage(conv: pyg.SAGEConv, call: LayerCall) -> Tensor | None:
    if conv.project or type(conv.aggr_module) not in (pyg.MeanAggregation, pyg.SumAggregation):
        return None
    return call.through(Sage, call.x, width=conv.out_channels, weighted=True)  # a coarse graph's weights count edges


def _gcn(conv: pyg.GCNConv, call: LayerCall) -> Tensor | None:
    if not call.sums:
        return None
    # On an edge_index, PyG applies `improved` only if there are edge weights.
    fill = (2.0 if conv.improved and call.weighted else 1.0) if conv.add_self_loops else None
    return call.through(Gcn, call.x, width=conv.out_channels, normalize=conv.normalize, fill=fill)


def _gin(conv: pyg.GINConv, call: LayerCall) -> Tensor | None:
    return conv.nn(call.through(Hop.with_own_row, call.x, weighted=True)) if call.sums else None


def _gine(conv: pyg.GINEConv, call: LayerCall) -> Tensor | None:
    maps, edges = [] if conv.lin is None else [conv.lin], call.tape.value_of(call.others.get("edge_attr"))
    while edges is not None and edges.call is not None and is_plain_linear(encoder := edges.call.module):
        if not edges.call.has_gradient:
            return None
        maps, (edges,) = [encoder, *maps], edges.call.reads
    if not (call.sums and maps) or edges is None or edges.name != "edge_attr" or edges.sample.dim() != 2:
        return None
    return conv.nn(call.through(Gine, call.x, maps=tuple(maps)))


def _transformer(conv: pyg.TransformerConv, call: LayerCall) -> Tensor | None:
    if not call.sums or "edge_attr" in call.others:
        return None
    rows = conv.lin_key(call.x), conv.lin_value(call.x), conv.lin_query(call.x)
    out = call.through(DotProductAttention, *rows, of_targets=1)
    out = out if conv.concat else out.view(-1, conv.heads, conv.out_channels).mean(1)
    if not conv.root_weight:
        return out
    own = conv.lin_skip(call.x)
    if conv.lin_beta is None:
        return out + own
    gate = conv.lin_beta(torch.cat([out, own, out - own], dim=1)).sigmoid()
    return out + gate * (own - out)


def _attention_width(conv: pyg.GATConv | pyg.GATv2Conv) -> int:
    return conv.heads * conv.out_channels if conv.concat else conv.out_channels


def _gat(conv: pyg.GATConv, call: LayerCall) -> Tensor | None:
    weighted = "edge_attr" in call.others and conv.lin_edge is not None
    fills_loops = isinstance(conv.fill_value, int | float) or conv.fill_value == "mean"
    if not call.sums or conv.lin is None or (weighted and not (call.is_weights("edge_attr") and fills_loops)):
        return None
    return call.through(Gat, call.x, width=_attention_width(conv), weighted=weighted)


def _gat_v2(conv: pyg.GATv2Conv, call: LayerCall) -> Tensor | None:
    if not call.sums or "edge_attr" in call.others:
        return None
    return call.through(GatV2, call.x, width=_attention_width(conv))


def _appnp(conv: pyg.APPNP, call: LayerCall) -> Tensor | None:
    if not call.sums or (conv.dropout > 0 and conv.training):
        return None
    x, teleport = call.x, conv.alpha * call.x
    for _ in range(conv.K):
        x = teleport.add(call.normalised(x, loops=conv.add_self_loops, normalize=conv.normalize), alpha=1 - conv.alpha)
    return x


def _sg(conv: pyg.SGConv, call: LayerCall) -> Tensor | None:
    if not call.sums:
        return None
    x = call.x
    for _ in range(conv.K):
        x = call.normalised(x, loops=conv.add_self_loops)
    return conv.lin(x)


def _tag(conv: pyg.TAGConv, call: LayerCall) -> Tensor | None:
    if not call.sums:
        return None
    x, out = call.x, conv.lins[0](call.x)
    for linear in conv.lins[1:]:
        x = call.normalised(x, loops=False, normalize=conv.normalize)
        out = out + linear(x)
    return out if conv.bias is None else out + conv.bias


def _chebyshev(conv: pyg.ChebConv, call: LayerCall) -> Tensor | None:
    """PyG's own code takes the largest entry of the whole Laplacian, which is 1 once that is normalised."""
    if not call.sums or conv.normalization is None or call.others:
        return None
    (senders, receivers), x = call.edge_index, call.x
    weights = (senders != receivers).float() * (1 if call.edge_weight is None else call.edge_weight)
    scale = x.new_zeros(len(x)).scatter_add(0, senders, weights).pow(-0.5 if conv.normalization == "sym" else -1)
    scale = scale.nan_to_num(posinf=0)
    norm = -weights * scale[senders] * (scale[receivers] if conv.normalization == "sym" else 1)
    terms = [x]
    for _ in conv.lins[1:]:
        hop = conv.propagate(call.edge_index, x=terms[-1], norm=norm)
        terms.append(hop if len(terms) == 1 else 2 * hop - terms[-2])
    out = conv.lins[0](x)
    for linear, term in zip(conv.lins[1:], terms[1:], strict=True):
        out = out + linear(term)
    return out if conv.bias is None else out + conv.bias


def _gcn2(conv: pyg.GCN2Conv, call: LayerCall) -> Tensor | None:
    if not call.sums or not isinstance(first := call.others["x_0"], Tensor):
        return None
    x = (1 - conv.alpha) * call.normalised(call.x, loops=conv.add_self_loops, normalize=conv.normalize)
    shares = {"beta": 1 - conv.beta, "alpha": conv.beta}
    if conv.weight2 is None:
        x = x.add(first, alpha=conv.alpha)
        return torch.addmm(x, x, conv.weight1, **shares)
    first = conv.alpha * first
    return torch.addmm(x, x, conv.weight1, **shares) + torch.addmm(first, first, conv.weight2, **shares)


def _light(conv: pyg.LGConv, call: LayerCall) -> Tensor | None:
    return call.normalised(call.x, loops=False, normalize=conv.normalize) if call.sums else None


def _sign(model: SIGN, call: LayerCall) -> Tensor:
    xs = [call.x]
    for _ in range(model.hops):
        xs.append(call.normalised(xs[-1], loops=False))
    return model.classify(xs)


KERNELS: dict[type, Callable[..., Tensor | None]] = {
    pyg.SAGEConv: _sage,
    pyg.GCNConv: _gcn,
    pyg.GINConv: _gin,
    pyg.GINEConv: _gine,
    pyg.TransformerConv: _transformer,
    pyg.GATConv: _gat,
    pyg.GATv2Conv: _gat_v2,
    pyg.APPNP: _appnp,
    pyg.SGConv: _sg,
    pyg.TAGConv: _tag,
    pyg.ChebConv: _chebyshev,
    pyg.GCN2Conv: _gcn2,
    pyg.LGConv: _light,
    SIGN: _sign,
}


def _registered_class(kind: type) -> type | None:
    """A subclass counts as its parent while it overrides nothing that passes messages."""
    for parent in kind.__mro__:
        if parent in KERNELS:
            return parent
        if any(name in vars(parent) for name in _BEHAVIOUR):
            break
    return None


@cache
def _parameter_names(kind: type[nn.Module]) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def _is_as_shipped(layer: nn.Module) -> bool:
    if not isinstance(layer, pyg.MessagePassing):
        return "forward" not in vars(layer)
    linears = [part for name in _LINEAR_PARTS if (part := getattr(layer, name, None)) is not None]
    is_plain = all(map(is_plain_linear, linears)) and not has_hooks(layer.aggr_module) and "forward" not in vars(layer)
    return is_plain and layer.flow == "source_to_target" and not layer.explain


def through_kernels(layer: nn.Module, tape: Tape, args: Sequence[object], kwargs: dict[str, object]) -> Tensor | None:
    """The layer's result, or None if no kernel covers this call of it."""
    if (kind := _registered_class(type(layer))) is None or not _is_as_shipped(layer):
        return None
    given = dict(zip(_parameter_names(kind), args, strict=False)) | kwargs
    others = {name: argument for name, argument in given.items() if argument is not None}
    x = others.pop("x", None)
    if isinstance(x, tuple) and len(x) == 2 and x[0] is x[1]:
        x = x[0]
    edge_index, edge_weight = others.pop("edge_index", None), others.pop("edge_weight", None)
    rows, edges, weights = map(tape.value_of, (x, edge_index, edge_weight))
    if rows is None or rows.kind is not Kind.ROWS or not rows.is_matrix or edges is None or edges.name != "edge_index":
        return None
    if (edge_weight is not None) != (weights is not None and weights.name == "edge_weight"):
        return None
    if "return_attention_weights" in others or rows.sample.dtype != torch.float32:
        return None
    x, edge_index, edge_weight = cast(tuple[Tensor, Tensor, Tensor | None], (x, edge_index, edge_weight))
    return KERNELS[kind](layer, LayerCall(layer, x, others, edge_index, edge_weight, tape))
