"""Any module with `forward(x, edge_index)`, run as it is on a subgraph."""

import inspect

import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn.models.basic_gnn import BasicGNN
from torch_geometric.typing import Adj

from scalegnn.algorithms.stage import GATHER_COST, widest
from scalegnn.errors import OptionError
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.topology import Topology
from scalegnn.hardware.features import RowSource
from scalegnn.sparse.conversion import from_topology
from scalegnn.sparse.inputs import read_rows
from scalegnn.sparse.representations import Representation


def _unwrapped(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)  # what torch.compile was given


def weight_arguments(model: nn.Module) -> list[str]:
    """The parameters of the model's `forward` that take one number an edge."""
    parameters = inspect.signature(_unwrapped(model).forward).parameters
    names = ["edge_weight"]
    if any(getattr(part, "edge_dim", None) == 1 for part in model.modules()):
        names.append("edge_attr")
    return [name for name in names if name in parameters]


def takes_no_edges(model: nn.Module) -> bool:
    return isinstance(model, pyg.MLP) and type(model).forward is pyg.MLP.forward


def call_model(model: nn.Module, x: Tensor, edge_index: Adj, weights: Tensor | None = None) -> Tensor:
    """The model's own forward pass, with edge weights if it takes them."""
    if takes_no_edges(model):
        return model(x)
    extra = {}
    if weights is not None:
        extra = {name: weights if name == "edge_weight" else weights[:, None] for name in weight_arguments(model)}
    # With cached=True a layer keeps the first graph that it sees, and each batch is another graph.
    caching = [
        part for part in model.modules() if isinstance(part, pyg.MessagePassing) and getattr(part, "cached", False)
    ]
    for part in caching:
        part.cached = False
        for name in vars(part):
            if name.startswith("_cached"):
                setattr(part, name, None)
    try:
        out = model(x, edge_index, **extra)
    finally:
        for part in caching:
            part.cached = True
    if isinstance(out, Tensor) and out.dim() == 3 and len(out) == 1:  # PyG's dense layers add a batch dimension
        out = out[0]
    if not isinstance(out, Tensor) or out.dim() not in (1, 2) or len(out) != len(x):
        found = f"shape {list(out.shape)}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
        raise OptionError(f"The model must return one row for each of its {len(x)} nodes, and returned {found}.")
    return out.view(len(x), -1)


def edges_for(topology: Topology, representation: str) -> tuple[Adj, Tensor | None]:
    """The model's second argument, and its edge weights. A matrix holds them itself."""
    if representation == "coo":
        return from_topology(topology, "coo")
    Representation(representation).check([(topology.num_nodes, topology.num_nodes, topology.num_edges, 0)])
    return from_topology(topology, representation), None


class WholeModel:
    """The one operation of a model whose insides we do not know. It takes a subgraph, and not a block a layer."""

    def __init__(self, model: nn.Module, representation: Representation) -> None:
        self._model, self.representation, self.width = model, representation, widest(model)
        inner = _unwrapped(model)
        self.known_hops: int | None = inner.num_layers if isinstance(inner, BasicGNN) else None
        # Only a guess, for the default fan-outs: a layer may run twice, or not at all.
        guess = sum(getattr(part, "K", 1) for part in model.modules() if isinstance(part, pyg.MessagePassing))
        self.guessed_hops: int = self.known_hops or max(guess, 1)

    def work(self, size: Size) -> float:
        parameters = sum(parameter.numel() for parameter in self._model.parameters())
        return size.targets * parameters + GATHER_COST * size.edges * self.width * self.guessed_hops

    def peak_bytes(self, nodes: int, edges: int) -> int:
        """A generous estimate for evaluation: a few copies of the messages and of the rows."""
        matrix = self.representation.step_bytes([(nodes, nodes, edges, 0)])
        return matrix + (edges + nodes) * (44 + 3 * 4 * self.width) + nodes * 4 * 4 * self.width

    def arguments(self, block: Block, features: RowSource) -> tuple[Tensor, ...]:
        """The rows and the edges of a square block, and their weights if those go apart."""
        x, indptr = read_rows(features, block.targets), block.indptr
        if len(x) == 1:  # batch norm cannot train on one row, so a lone seed gets an unconnected twin
            x, indptr = x.repeat(2, 1), indptr[[0, 1, 1]]
        edges, weights = edges_for(Topology(indptr, block.indices, block.weights), self.representation.name)
        return (x, edges) if weights is None else (x, edges, weights)

    def __call__(self, *arguments: Adj) -> Tensor:
        return call_model(self._model, *arguments)
