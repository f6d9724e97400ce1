"""Trying a model on a tiny graph, to learn what it takes and how it behaves."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from scalegnn.algorithms.whole_model import call_model, edges_for
from scalegnn.errors import OptionError, ScaleGNNError
from scalegnn.graph.data import GraphData
from scalegnn.graph.edges import build_topology
from scalegnn.kernels.csr import NO_VALUES, row_sums
from scalegnn.kernels.priority import repeated_entries

_NODES = 8


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def probe(
    model: nn.Module,
    num_features: int,
    *,
    weighted: bool,
    loops: bool = True,
    repeats: bool = True,
    extra_nodes: int = 0,
    representation: str = "coo",
) -> Tensor:
    """The model's output on a small fixed graph, beside `extra_nodes` that are not connected to it."""
    generator = torch.Generator().manual_seed(0)
    edges = np.unique(torch.randint(_NODES, (2, 3 * _NODES), generator=generator).numpy(), axis=1)
    edges = edges[:, edges[0] != edges[1]]
    edges = np.concatenate([edges, np.tile(np.arange(3), (2, 1))], axis=1) if loops else edges
    edges = np.concatenate([edges, edges[:, ::-3]], axis=1) if repeats else edges
    weights = torch.rand(edges.shape[1], generator=generator).numpy() if weighted else None
    x = torch.randn(_NODES, num_features, generator=generator)
    x = torch.cat([x, 3 + torch.randn(extra_nodes, num_features, generator=generator)])
    with evaluating(model):
        topology = build_topology(edges, weights, len(x), "keep", "probe")
        device = next((parameter.device for parameter in model.parameters()), x.device)
        arguments = [one.to(device) for one in (x, *edges_for(topology, representation)) if one is not None]
        return call_model(model, *arguments)[:_NODES].cpu()


def agree(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=0, atol=1e-4 * float(one.nan_to_num().abs().max()))


def checked_probe(model: nn.Module, graph: GraphData, representation: str = "coo", **quirks: bool) -> Tensor:
    weighted = graph.topology.weights is not None
    try:
        return probe(model, graph.num_features, weighted=weighted, representation=representation, **quirks)
    except ScaleGNNError:
        raise
    except Exception as error:
        second = "edge_index" if representation == "coo" else f"a {representation} matrix"
        raise OptionError(
            f"The model fails as model(x, {second}) on a small graph with {graph.num_features} features: "
            f"{type(error).__name__}: {error}"
        ) from error


def probe_matrix(model: nn.Module, graph: GraphData, representation: str) -> Tensor:
    """The output of a user's module that is given a matrix, which must not change its result on such a graph."""
    graph.verify(f"The {representation} representation for a module of your own")
    indptr, indices = graph.topology.indptr, graph.topology.indices
    quirks = {
        "repeats": bool(repeated_entries(indptr, indices).any()),
        "loops": bool(row_sums(indptr, indices, NO_VALUES, 0.0)[1].any()),
    }
    out = checked_probe(model, graph, representation, **quirks)
    try:
        same = agree(checked_probe(model, graph, "coo", **quirks), out)
    except OptionError:  # it takes only matrices, so there is nothing to compare with
        same = not quirks["repeats"] or representation == "sparse-tensor"
    if not same:
        names = {"repeated edges": quirks["repeats"], "self-loops": quirks["loops"]}
        found = [name for name, has in (names | {"edge weights": graph.topology.weights is not None}).items() if has]
        raise OptionError(
            f"The {representation} representation would change this model's result on {graph.name}"
            f"{', which has ' + ' and '.join(found) if found else ''}. A matrix holds the sum of a repeated edge's "
            "weights, and PyG's layers treat its diagonal and values unlike an edge_index's. Use coo."
        )
    return out
