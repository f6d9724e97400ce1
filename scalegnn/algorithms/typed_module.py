"""The command line's model for a typed graph. It is built of PyG's layers, so it also runs without scalegnn."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn.resolver import activation_resolver

from scalegnn.errors import OptionError
from scalegnn.graph.schema import Relation
from scalegnn.options import ModelOptions

_NORMS: dict[str | None, type[nn.Module]] = {None: nn.Identity, "batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


class TypedInputs(NamedTuple):
    widths: Mapping[str, int]  # of each node type's features
    relations: Sequence[Relation]


class _Relations(nn.Module):
    """Each type's own rows through a linear map, plus a term for each relation that ends at it.

    Types and relations go by their numbers, since a module's name cannot hold every character.
    """

    def __init__(self, options: ModelOptions, inputs: TypedInputs, outputs: int, *, is_last: bool) -> None:
        super().__init__()
        self.inputs = inputs
        self.own = nn.ModuleList(pyg.Linear(width, outputs) for width in inputs.widths.values())
        self.convs = nn.ModuleList()
        for source, _, target in inputs.relations if options.model != "mlp" else ():
            widths = inputs.widths[source], inputs.widths[target]
            if options.model in ("sage", "rgcn"):
                self.convs.append(pyg.SAGEConv(widths, outputs, root_weight=False, bias=False))
            else:
                kind = pyg.GATConv if options.model == "gat" else pyg.GATv2Conv
                width = outputs if is_last else outputs // options.heads
                self.convs.append(kind(widths, width, options.heads, not is_last, add_self_loops=False, bias=False))

    def forward(self, x_dict: Mapping[str, Tensor], edge_index_dict: Mapping[Relation, Tensor]) -> dict[str, Tensor]:
        out = {}
        for name, linear in zip(self.inputs.widths, self.own, strict=True):
            arriving = [pair for pair in zip(self.inputs.relations, self.convs, strict=False) if pair[0][2] == name]
            x = linear(x_dict[name])
            for relation, conv in arriving:
                x = x + conv((x_dict[relation[0]], x_dict[name]), edge_index_dict[relation])
            out[name] = x
        return out


class _Hgt(nn.Module):
    """HGTConv, with numbers for names."""

    def __init__(self, inputs: TypedInputs, width: int, heads: int) -> None:
        super().__init__()
        self.types = {name: str(number) for number, name in enumerate(inputs.widths)}
        self.relations = {
            one: (self.types[one[0]], str(k), self.types[one[2]]) for k, one in enumerate(inputs.relations)
        }
        self.conv = pyg.HGTConv(width, width, (list(self.types.values()), list(self.relations.values())), heads)

    def forward(self, x_dict: Mapping[str, Tensor], edge_index_dict: Mapping[Relation, Tensor]) -> dict[str, Tensor]:
        """A type that no relation ends in keeps its rows."""
        edges = {numbered: edge_index_dict[relation] for relation, numbered in self.relations.items()}
        out = self.conv({number: x_dict[name] for name, number in self.types.items()}, edges)
        return {name: out.get(number, x_dict[name]) for name, number in self.types.items()}


class TypedGNN(nn.Module):
    """Under "rgcn" a relation's term is a linear map of its neighbours' mean (Schlichtkrull et al. 2018).

    "sage" adds a layer norm, which did best on ACM's validation papers. "gat" and "gatv2" attend within each relation.
    "hgt" is HGTConv (Hu et al. 2020) between two linear maps for each type.
    """

    def __init__(self, options: ModelOptions, inputs: TypedInputs, outputs: int) -> None:
        super().__init__()
        self.options, self.inputs, self.act = options, inputs, activation_resolver(options.act)
        hidden = inputs._replace(widths=dict.fromkeys(inputs.widths, options.hidden))
        if options.model in ("gat", "gatv2", "hgt") and options.hidden % options.heads:
            raise OptionError(f"The heads share the width, so --hidden {options.hidden} must be a multiple of --heads.")
        if options.model == "hgt":
            linear = ModelOptions(model="mlp")
            layers = [
                _Relations(linear, inputs, options.hidden, is_last=False),
                *(_Hgt(inputs, options.hidden, options.heads) for _ in range(options.layers)),
                _Relations(linear, hidden, outputs, is_last=True),
            ]
        else:
            layers = [
                _Relations(options, hidden if k else inputs, options.hidden, is_last=False)
                for k in range(options.layers - 1)
            ]
            layers.append(_Relations(options, hidden if layers else inputs, outputs, is_last=True))
        self.layers, norm = nn.ModuleList(layers), options.norm or ("layer" if options.model == "sage" else None)
        self.norms = nn.ModuleList(
            nn.ModuleList(_NORMS[norm](options.hidden) for _ in inputs.widths) for _ in layers[1:]
        )

    def forward(self, x_dict: Mapping[str, Tensor], edge_index_dict: Mapping[Relation, Tensor]) -> dict[str, Tensor]:
        for layer, norms in zip(self.layers, self.norms, strict=False):
            out = layer(x_dict, edge_index_dict)
            x_dict = {
                name: F.dropout(self.act(norm(out[name])), self.options.dropout, self.training)
                for name, norm in zip(self.inputs.widths, norms, strict=True)  # type: ignore[call-overload]
            }
        return self.layers[-1](x_dict, edge_index_dict)
