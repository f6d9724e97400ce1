"""Any module with `forward(x, edge_index)`, run as it is on a subgraph."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn.models.basic_gnn import BasicGNN

from scalegnn.algorithms.layers import widest
from scalegnn.algorithms.stage import GATHER_COST, Size
from scalegnn.errors import OptionError
from scalegnn.graph.batch import Inputs, Sample
from scalegnn.graph.features import FeatureSource
from scalegnn.graph.topology import Topology
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.options import DEFAULT_FANOUT
from scalegnn.sparse.conversion import from_topology
from scalegnn.sparse.inputs import read_rows
from scalegnn.sparse.representations import Representation
from scalegnn.sparse.tensors import to_tensor


def _unwrapped(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)  # what torch.compile was given


def weight_arguments(model: nn.Module) -> list[str]:
    """The parameters of the model's `forward` that take one number an edge."""
    parameters = inspect.signature(_unwrapped(model).forward).parameters
    one_attribute = any(getattr(part, "edge_dim", None) == 1 for part in model.modules())
    return [name for name in ("edge_weight", "edge_attr")[: 1 + one_attribute] if name in parameters]


def takes_no_edges(model: nn.Module) -> bool:
    return isinstance(model, pyg.MLP) and type(model).forward is pyg.MLP.forward


def call_model(model: nn.Module, x: Tensor, edge_index: Any, weights: Tensor | None) -> Tensor:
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


def edges_for(topology: Topology, representation: str) -> tuple[Any, Tensor | None]:
    """The model's second argument, and its edge weights. A matrix holds them itself."""
    if representation == "coo":
        return from_topology(topology, "coo")
    Representation(representation).check([(topology.num_nodes, topology.num_nodes, topology.num_edges, 0)])
    return from_topology(topology, representation), None


class SubgraphExecutor(nn.Module):
    """Owns a model whose insides it does not know."""

    path = "the model's own forward pass on subgraphs"
    complexity = "L (m H + n H^2), if its layers are like PyG's", "L (m + n) H"
    trains = True
    blocks = tables = None

    def __init__(self, model: nn.Module, representation: Representation) -> None:
        super().__init__()
        self.model, self.representation = model, representation
        inner: Any = _unwrapped(model)
        self.hops: int | None = inner.num_layers if isinstance(inner, BasicGNN) else None
        # Otherwise only a guess, for the default fan-outs: a layer may run twice, or not at all.
        guess = sum(getattr(part, "K", 1) for part in model.modules() if isinstance(part, pyg.MessagePassing))
        self._hops = self.hops or max(guess, 1)
        self.depth: int = self.hops or min(self._hops, len(DEFAULT_FANOUT))
        self._width = widest(model)

    def work(self, sizes: Sequence[Size]) -> float:
        _, nodes, edges = sizes[0]
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        return nodes * parameters + GATHER_COST * edges * self._width * self._hops

    def peak_bytes(self, nodes: int, edges: int) -> int:
        """A generous estimate for evaluation: a few copies of the messages and of the rows."""
        matrix = self.representation.step_bytes([(nodes, nodes, edges, 0)])
        return matrix + (edges + nodes) * (44 + 3 * 4 * self._width) + nodes * 4 * 4 * self._width

    def check_representation(self, sizes: Sequence[Size], budget: int | None) -> None:
        _, nodes, edges = sizes[0]
        self.representation.check([(nodes, nodes, edges, self._width)], budget)

    def fetch(self, sample: Sample, sources: Sequence[FeatureSource]) -> Inputs:
        block = sample.blocks[0]
        x, indptr = read_rows(sources[0], block.targets), block.indptr
        if len(x) == 1:  # batch norm cannot train on one row, so a lone seed gets an unconnected twin
            x, indptr = x.repeat(2, 1), indptr[[0, 1, 1]]
        edges = edges_for(Topology(indptr, block.indices, block.weights), self.representation.name)
        return Inputs(blocks=(), x=(x, *edges), size=block.size, rows=sample.rows)

    def forward(self, inputs: Inputs, watch: Stopwatch) -> Tensor:
        out = call_model(self.model, *inputs.x)[: inputs.size[1]]
        return out if inputs.rows is None else out[to_tensor(inputs.rows)]
