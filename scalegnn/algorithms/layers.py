"""The registry of the layers that have kernels.

Each entry is the layer's forward pass, written with `call.through(kernel, ...)` wherever it passes messages. All else
that it does is recorded like any other code. An entry returns None for settings that its kernel does not cover, and
the layer's own code is then recorded instead. That code gets a kernel too wherever it only takes the sum, the mean or
the maximum of weighted rows, as GraphConv's does: see `replayed_layers.py`.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.attention_layer import DotProductAttention, Gat, GatV2
from scalegnn.algorithms.layer_calls import LayerCall, Tape
from scalegnn.algorithms.linear_layers import Gcn, Hop, Sage
from scalegnn.algorithms.modules import SIGN
from scalegnn.algorithms.nonlinear_layers import Gine
from scalegnn.algorithms.recording.calls import Kind
from scalegnn.algorithms.row_steps import has_hooks, is_plain_linear
from scalegnn.algorithms.typed_layers import gat_of_pair, gat_v2_of_pair, han, hgt, rgcn
from scalegnn.graph.sets import NODES

_LINEAR_PARTS = ("lin", "lin_l", "lin_r", "lin_edge", "res")
_BEHAVIOUR = ("forward", "message", "aggregate", "update", "edge_update")


def _sage(conv: pyg.SAGEConv, call: LayerCall) -> Tensor | None:
    if conv.project or type(conv.aggr_module) not in (pyg.MeanAggregation, pyg.SumAggregation):
        return None
    if call.x_of_targets is not None:
        out = conv.lin_l(call.through(Hop.plain, call.x, mean=not call.sums))
        out = out + conv.lin_r(call.x_of_targets) if conv.root_weight else out
        return F.normalize(out, dim=-1) if conv.normalize else out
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
    x = call.x if call.x_of_targets is None else call.x_of_targets
    rows = conv.lin_key(call.x), conv.lin_value(call.x), conv.lin_query(x)
    out = call.through(DotProductAttention, *rows, of_targets=1)
    out = out if conv.concat else out.view(-1, conv.heads, conv.out_channels).mean(1)
    if not conv.root_weight:
        return out
    own = conv.lin_skip(x)
    if conv.lin_beta is None:
        return out + own
    gate = conv.lin_beta(torch.cat([out, own, out - own], dim=1)).sigmoid()
    return out + gate * (own - out)


def _attention_width(conv: pyg.GATConv | pyg.GATv2Conv) -> int:
    return conv.heads * conv.out_channels if conv.concat else conv.out_channels


def _gat(conv: pyg.GATConv, call: LayerCall) -> Tensor | None:
    weighted = "edge_attr" in call.others and conv.lin_edge is not None
    fills_loops = isinstance(conv.fill_value, int | float) or conv.fill_value == "mean"
    if call.x_of_targets is not None or conv.lin is None:
        return gat_of_pair(conv, call) if call.sums and not conv.add_self_loops and not weighted else None
    if not call.sums or (weighted and not (call.is_weights("edge_attr") and fills_loops)):
        return None
    return call.through(Gat, call.x, width=_attention_width(conv), weighted=weighted)


def _gat_v2(conv: pyg.GATv2Conv, call: LayerCall) -> Tensor | None:
    if not call.sums or "edge_attr" in call.others:
        return None
    if call.x_of_targets is not None:
        return None if conv.add_self_loops else gat_v2_of_pair(conv, call)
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


KERNELS: dict[type, Callable[..., object]] = {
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
    pyg.RGCNConv: rgcn,
    pyg.FastRGCNConv: rgcn,
    pyg.HGTConv: hgt,
    pyg.HANConv: han,
}
# These entries take a pair of rows, for sources and targets. The second ones take a dict of rows and a dict of edges.
_TAKE_PAIRS, _TAKE_DICTS = (pyg.SAGEConv, pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv), (pyg.HGTConv, pyg.HANConv)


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


def through_kernels(layer: nn.Module, tape: Tape, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """The layer's result, or None if no kernel covers this call of it."""
    if (kind := _registered_class(type(layer))) is None or not _is_as_shipped(layer):
        return None
    given = dict(zip(_parameter_names(kind), args, strict=False)) | kwargs
    others = {name: argument for name, argument in given.items() if argument is not None}
    if kind in _TAKE_DICTS:
        x_dict, edges_by_relation = (
            cast(dict[Any, Tensor], others.pop(name)) for name in ("x_dict", "edge_index_dict")
        )
        calls = {
            key: _layer_call(layer, tape, {"x": (x_dict.get(key[0]), x_dict.get(key[2])), "edge_index": edges})
            for key, edges in edges_by_relation.items()
        }
        return KERNELS[kind](layer, x_dict, calls) if all(calls.values()) and not any(others.values()) else None
    call = _layer_call(layer, tape, others)
    if call is None or (call.x_of_targets is not None and kind not in _TAKE_PAIRS):
        return None
    return KERNELS[kind](layer, call)


def _layer_call(layer: nn.Module, tape: Tape, others: dict[str, Any]) -> LayerCall | None:
    """None unless the layer has got plain rows, the graph's own edges, and their own weights or none."""
    x, edge_index, edge_weight = (others.pop(name, None) for name in ("x", "edge_index", "edge_weight"))
    pair = x if isinstance(x, tuple) and len(x) == 2 else (x, x)
    edges, weights = tape.value_of(edge_index), tape.value_of(edge_weight)
    if edges is None or edges.name != "edge_index" or "return_attention_weights" in others:
        return None
    ends = (
        (NODES, NODES) if tape.schema is None or edges.relation is None else tape.schema.relations[edges.relation][::2]
    )
    for rows, node_type in zip(map(tape.value_of, pair), ends, strict=True):
        if rows is None or rows.kind is not Kind.ROWS or not rows.is_matrix or rows.node_type != node_type:
            return None
        if rows.sample.dtype != torch.float32:
            return None
    are_its_own = weights is not None and weights.name == "edge_weight" and weights.relation == edges.relation
    if (edge_weight is not None) != are_its_own:
        return None
    of_targets = None if pair[0] is pair[1] else pair[1]
    return LayerCall(layer, pair[0], others, edge_index, edge_weight, tape, of_targets, edges.relation)
