"""The registry's entries for layers that join two node types, or many relations. See `layers.py`."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from scalegnn.algorithms.attention_layer import AdditiveAttention, PairAttention, PartOfAttention
from scalegnn.algorithms.layer_calls import LayerCall
from scalegnn.algorithms.norms import ColumnMeans
from scalegnn.algorithms.stage import LayerContext, Stage
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.schema import Relation
from scalegnn.kernels.index_ops import is_tensor, rows_of
from scalegnn.kernels.sample import offsets_of
from scalegnn.sparse.matrix import Matrix, Rows
from scalegnn.sparse.tensors import to_tensor

_COLUMN_MEANS = ColumnMeans()


def _of_targets(call: LayerCall) -> Tensor:
    return call.x if call.x_of_targets is None else call.x_of_targets


def _scores(rows: Tensor, vectors: Tensor) -> Tensor:
    """[nodes, heads], from [nodes, heads * width] and [1, heads, width]."""
    return (rows.unflatten(1, vectors.shape[1:]) * vectors).sum(-1)


def _after_attention(conv: pyg.GATConv | pyg.GATv2Conv, out: Tensor, call: LayerCall) -> Tensor:
    out = out if conv.concat else out.view(-1, conv.heads, conv.out_channels).mean(1)
    out = out if conv.res is None else out + conv.res(_of_targets(call))
    return out if conv.bias is None else out + conv.bias


def gat_of_pair(conv: pyg.GATConv, call: LayerCall) -> Tensor:
    left, right = (conv.lin_src, conv.lin_dst) if conv.lin is None else (conv.lin, conv.lin)
    rows = left(call.x)
    scores = _scores(rows, conv.att_src), _scores(right(_of_targets(call)), conv.att_dst)
    return _after_attention(conv, call.through(AdditiveAttention, rows, *scores, weighted=False, of_targets=1), call)


def gat_v2_of_pair(conv: pyg.GATv2Conv, call: LayerCall) -> Tensor:
    rows = conv.lin_l(call.x), conv.lin_r(_of_targets(call))
    return _after_attention(conv, call.through(PairAttention, *rows, weighted=False, of_targets=1), call)


def han(
    conv: pyg.HANConv, x_dict: Mapping[str, Tensor], calls: Mapping[Relation, LayerCall]
) -> dict[str, Tensor | None]:
    """Its weights of the relations are means over all nodes of a type, so they count as a norm across nodes."""
    rows, arriving = {name: conv.proj[name](x) for name, x in x_dict.items()}, defaultdict(list)
    for relation, call in calls.items():
        (source, _, target), key = relation, "__".join(relation)
        scores = _scores(rows[source], conv.lin_src[key]), _scores(rows[target], conv.lin_dst[key])
        arriving[target].append(call.through(AdditiveAttention, rows[source], *scores, of_targets=1).relu())
    out: dict[str, Tensor | None] = dict.fromkeys(x_dict)
    for node_type, parts in arriving.items():
        out[node_type] = parts[0]
        if len(parts) > 1:
            merits = torch.cat([F.linear(conv.k_lin(part).tanh(), conv.q) for part in parts], dim=1)
            shares = next(iter(calls.values())).tape.across_nodes(_COLUMN_MEANS, merits).softmax(1)
            out[node_type] = (torch.stack(parts, dim=1) * shares.unsqueeze(2)).sum(1)
    return out


def hgt(conv: pyg.HGTConv, x_dict: Mapping[str, Tensor], calls: Mapping[Relation, LayerCall]) -> dict[str, Tensor]:
    """A relation's map of the keys is applied to the queries, and that of the values after the sum: to fewer rows."""
    heads, width = conv.heads, conv.out_channels // conv.heads
    rows, arriving = (
        {name: x.split(conv.out_channels, dim=1) for name, x in conv.kqv_lin(x_dict).items()},
        defaultdict(list),
    )
    for relation, call in calls.items():
        (keys, _, values), number = rows[relation[0]], conv.edge_types_map[relation]
        of_keys, of_values = (maps.weight[number :: len(conv.edge_types)] for maps in (conv.k_rel, conv.v_rel))
        of_keys = of_keys * (conv.p_rel["__".join(relation)].view(heads, 1, 1) / width**0.5)
        queries = torch.einsum("nho,hio->nhi", rows[relation[2]][1].unflatten(1, (heads, width)), of_keys).flatten(1)
        part = call.through(PartOfAttention, keys, values, queries, width=heads * (width + 1), of_targets=1)
        part = part.unflatten(1, (heads, width + 1))
        arriving[relation[2]].append((torch.einsum("nhi,hio->nho", part[:, :, :width], of_values), part[:, :, width:]))
    out = {}
    for node_type in (name for name in rows if name in conv.dst_node_types):
        if parts := arriving[node_type]:
            sums, logarithms = (torch.stack(each, dim=1) for each in zip(*parts, strict=True))
            out[node_type] = F.gelu((sums * logarithms.softmax(1)).sum(1).flatten(1))
        else:
            out[node_type] = 0 * rows[node_type][1]
    out = conv.out_lin(out)
    for node_type, x in x_dict.items():
        if node_type in out and x.shape[1] == conv.out_channels:
            out[node_type] = x.float().lerp(out[node_type].float(), conv.skip[node_type].sigmoid())
    return out


def rgcn(conv: pyg.RGCNConv, call: LayerCall) -> Tensor | None:
    types = call.tape.value_of(call.others.get("edge_type"))
    if types is None or types.name != "edge_type" or conv.aggr not in ("mean", "add", "sum"):
        return None
    out = call.through(Relational, call.x, width=conv.out_channels, weighted=False)
    out = out if conv.root is None else out + call.x @ conv.root
    return out if conv.bias is None else out + conv.bias


class Relational:
    """RGCNConv's sum over relations. It aggregates a row for each target and relation that have an edge here."""

    fused, complexity = True, ("L (m H + p H^2), for p <= m pairs of a target and a relation", "L (m + p H)")

    def __init__(self, conv: pyg.RGCNConv, context: LayerContext) -> None:
        self._conv, self._representation = conv, context.representation

    def projects(self, size: Size) -> bool:
        return False

    def _pairs(self, block: Block) -> tuple[Matrix, Tensor, list[int]]:
        """A row for each pair, one relation after another; each pair's target; and each relation's number of pairs."""
        assert block.edge_types is not None
        targets, relations = len(block.targets), self._conv.num_relations
        keys = to_tensor(block.edge_types).long() * targets + to_tensor(rows_of(block.indptr, len(block.indices)))
        keys, order = keys.sort(stable=True)
        pairs, counts = keys.unique_consecutive(return_counts=True)
        values = (1 / counts if self._conv.aggr == "mean" else torch.ones_like(counts)).float()
        arrays = [
            offsets_of(counts),
            to_tensor(block.indices)[order],
            values.repeat_interleave(counts, output_size=len(keys)),
        ]
        matrix = Matrix(*(arrays if is_tensor(block.indptr) else [one.numpy() for one in arrays]), block.num_sources)  # type: ignore[call-arg]
        starts = torch.searchsorted(pairs, targets * torch.arange(relations + 1, device=pairs.device)).tolist()
        return (
            matrix,
            pairs[: starts[-1]] % targets,
            [stop - start for start, stop in pairwise(starts)],
        )

    def stage(self, size: Size) -> Stage:
        conv, weights = self._conv, self._conv.weight
        if conv.num_bases is not None:
            weights = torch.einsum("rb,bio->rio", conv.comp, weights)

        def mapped(rows: Tensor, weight: Tensor) -> Tensor:
            if conv.num_blocks is None:
                return rows @ weight
            return torch.einsum("nbi,bio->nbo", rows.unflatten(1, weight.shape[:2]), weight).flatten(1)

        def propagate(z: tuple[Rows, ...], block: Block) -> Tensor:
            matrix, targets, counts = block.derived(
                (Relational, conv.aggr, conv.num_relations), lambda: self._pairs(block)
            )
            # As in PyG, an edge of a relation that the layer does not have sends nothing.
            parts = self._representation.multiply(matrix, z[0])[: len(targets)].split(counts)
            messages = torch.cat([mapped(*pair) for pair in zip(parts, weights, strict=True)]).float()
            return messages.new_zeros(len(block.targets), conv.out_channels).index_add(0, targets, messages)

        return Stage(propagate=propagate, edge_width=12 + conv.in_channels_l + 2 * conv.out_channels)
