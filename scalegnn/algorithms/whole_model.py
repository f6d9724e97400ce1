"""A model that cannot be taken apart runs as it is, on a subgraph."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from scalegnn.algorithms.recording.calling import Arguments, Convention, Outputs, results_of
from scalegnn.algorithms.stage import GATHER_COST, widest
from scalegnn.errors import OptionError
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.schema import Relation
from scalegnn.graph.sets import NODES
from scalegnn.graph.topology import Topology
from scalegnn.graph.typed_blocks import TypedBlock
from scalegnn.hardware.features import RowSource
from scalegnn.kernels.index_ops import joined
from scalegnn.sparse.conversion import from_topology
from scalegnn.sparse.inputs import read_rows
from scalegnn.sparse.representations import Representation
from scalegnn.sparse.tensors import to_tensor

_LayerCall = tuple[nn.Module, int]  # a layer, and which of its calls in a forward pass


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeModel:
    model: nn.Module
    convention: Convention
    returns: Outputs
    representation: Representation
    obstacle: str  # why, as a clause
    needs_whole_graph: bool = False  # it has a parameter for each node or edge
    edge_order: np.ndarray | None = None  # then, where each of the user's edges lies in the topology
    relations: tuple[Relation, ...] = ()  # a typed graph's
    relation_orders: Mapping[Relation, np.ndarray] = field(default_factory=dict)  # `edge_order` for each of those
    embeds: bool = False  # its result is what its last linear map or graph layer takes
    hidden_calls: Mapping[str, _LayerCall | None] = field(default_factory=dict)  # which that is, for each node type

    @cached_property
    def width(self) -> int:
        return widest(self.model, per_item=self.needs_whole_graph)

    @cached_property
    def guessed_hops(self) -> int:
        """Only a guess, for the default fan-outs: a layer may run twice, or not at all."""
        layers = [part for part in self.model.modules() if isinstance(part, pyg.MessagePassing)]
        return max(1, sum(getattr(layer, "K", 1) for layer in layers))

    def work(self, size: Size) -> float:
        parameters = sum(one.numel() for one in self.model.parameters() if not is_lazy(one))
        return size.targets * parameters + GATHER_COST * size.edges * self.width * self.guessed_hops

    def peak_bytes(self, nodes: int, edges: int) -> int:
        """A generous estimate for evaluation: a few copies of the messages and of the rows."""
        matrix = self.representation.step_bytes([(nodes, nodes, edges, 0)])
        return matrix + (edges + nodes) * (44 + 3 * 4 * self.width) + nodes * 4 * 4 * self.width

    def arguments(self, block: Block | TypedBlock, features: Mapping[str, RowSource]) -> Arguments:
        """Those for a square block. A matrix holds the edges' weights itself."""
        if isinstance(block, TypedBlock):
            return self._typed_arguments(block, features)
        x, indptr, name = read_rows(features[NODES], block.targets), block.indptr, self.representation.name
        if len(x) == 1:  # batch norm cannot train on one row, so a lone seed gets an unconnected twin
            x, indptr = x.repeat(2, 1), indptr[[0, 1, 1]]
        if name != "coo":
            self.representation.check([(len(x), len(x), len(block.indices), 0)])
        edges = from_topology(Topology(indptr, block.indices, block.weights), name)
        edge_attr = None if block.edge_features is None else to_tensor(block.edge_features).clone()
        edge_type = None if block.edge_types is None else to_tensor(block.edge_types).long()
        of_edges = [*(edges if name == "coo" else (edges, None)), edge_attr, edge_type]
        if (order := self.edge_order) is not None:
            of_edges = [edges[0][:, order], *(None if one is None else one[order] for one in of_edges[1:])]
        return Arguments(x, *of_edges)

    def _typed_arguments(self, block: TypedBlock, features: Mapping[str, RowSource]) -> Arguments:
        arguments = Arguments(
            {name: read_rows(rows, block.nodes[name].targets) for name, rows in features.items()}, {}, {}, {}
        )
        for number, edges in block.relations.items():
            relation = self.relations[number]
            arguments.edge_index[relation], weights = from_topology(
                Topology(edges.indptr, edges.indices, edges.weights), "coo"
            )
            if weights is not None:
                arguments.edge_weight[relation] = weights
            if edges.edge_features is not None:
                arguments.edge_attr[relation] = to_tensor(edges.edge_features).clone()
        for relation, order in self.relation_orders.items():
            arguments.edge_index[relation] = arguments.edge_index[relation][:, order]
            for of_edges in (one for one in (arguments.edge_weight, arguments.edge_attr) if relation in one):
                of_edges[relation] = of_edges[relation][order]
        return arguments

    def __call__(self, arguments: Arguments, node_types: Sequence[str]) -> Tensor:
        """The rows of all nodes of these types, one type after another."""
        if self.embeds:
            return joined([self._embeddings(arguments, node_type) for node_type in node_types])
        results = results_of(self.convention(self.model, arguments), arguments.counts, node_types, self.returns)
        return joined([result for _, result in results.values()])

    def _watch(self, arguments: Arguments, node_type: str, see: Callable[[_LayerCall, Tensor], None]) -> None:
        """Run the model, and `see` the matrix that each call of a layer with weights takes."""
        calls = Counter[nn.Module]()

        def before(layer: nn.Module, args: tuple[object, ...]) -> None:
            calls[layer] += 1
            x = args[0] if args else None
            if isinstance(x, Mapping | tuple) and isinstance(arguments.x, dict):  # a pair ends with the targets
                x = x.get(node_type) if isinstance(x, Mapping) else x[-1]
            if isinstance(x, Tensor) and x.dim() == 2:
                see((layer, calls[layer]), x)

        hooks = [layer.register_forward_pre_hook(before) for layer in _weighted_layers(self.model)]
        try:
            self.convention(self.model, arguments)
        finally:
            for hook in hooks:
                hook.remove()

    def hidden_call(self, arguments: Arguments, node_type: str) -> _LayerCall | None:
        """The last call that takes a type's rows. They are known by their number, which in a batch is not enough."""
        counts, lengths = arguments.counts, dict[_LayerCall, int]()
        self._watch(arguments, node_type, lambda call, x: lengths.update({call: len(x)}))
        own, of_all = counts[node_type], sum(counts.values())
        last = next((call for call in reversed(lengths) if lengths[call] in (own, of_all)), None)
        if last and (lengths[last] != own or list(counts.values()).count(own) > 1):
            raise OptionError(
                f"There are no embeddings of this model, since its hidden rows of {node_type!r} cannot be told from "
                "those of other types. Call the model's layers yourself, on `graph.to_pyg()`."
            )
        return last

    def _embeddings(self, arguments: Arguments, node_type: str) -> Tensor:
        taken: list[Tensor] = []

        def keep(call: _LayerCall, x: Tensor) -> None:
            if self.hidden_calls.get(node_type, call) == call and len(x) == arguments.counts[node_type]:
                taken[:] = [x.float()]

        self._watch(arguments, node_type, keep)
        if not taken:
            raise OptionError("There are no embeddings of this model, since it calls no linear or graph layer on rows.")
        return taken[0]


def _weighted_layers(model: nn.Module) -> list[nn.Module]:
    """Linear maps and graph layers with parameters, but for those inside another."""
    found = []
    for part in model.children():
        if isinstance(part, nn.Linear | pyg.Linear | pyg.MessagePassing):
            found += [part] if next(part.parameters(), None) is not None else []
        else:
            found += _weighted_layers(part)
    return found
