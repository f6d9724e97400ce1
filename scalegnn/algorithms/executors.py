"""Choosing how a model runs, after trying it on a tiny graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.layers import make_layers
from scalegnn.algorithms.layerwise import LayerwiseExecutor
from scalegnn.algorithms.norms import needs_moments
from scalegnn.algorithms.steps import has_hooks
from scalegnn.algorithms.subgraph import SubgraphExecutor, call_model, weight_arguments
from scalegnn.errors import OptionError, ScaleGNNError
from scalegnn.graph.graph import Graph
from scalegnn.progress import warn

Executor = LayerwiseExecutor | SubgraphExecutor

_LAYERWISE = (pyg.GraphSAGE, pyg.GCN, pyg.GAT, pyg.GIN)
_PROBE_NODES = 8


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def probe(model: nn.Module, num_features: int, *, weighted: bool, extra_nodes: int = 0) -> Tensor:
    """The model's output on a small fixed graph, beside `extra_nodes` that are not connected to it."""
    generator = torch.Generator().manual_seed(0)
    edge_index = torch.randint(_PROBE_NODES, (2, 3 * _PROBE_NODES), generator=generator)
    edge_index = edge_index[:, edge_index[1].argsort(stable=True)]  # LSTM aggregation needs this order
    weights = torch.rand(edge_index.shape[1], generator=generator) if weighted else None
    x = torch.randn(_PROBE_NODES, num_features, generator=generator)
    x = torch.cat([x, 3 + torch.randn(extra_nodes, num_features, generator=generator)])
    with evaluating(model):
        return call_model(model, x, edge_index, weights)[:_PROBE_NODES]


def make_executor(model: nn.Module, graph: Graph) -> tuple[Executor, int]:
    """The executor for `model`, and the width of its output. Lazy parameters are made here."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if parameter.device.type != "cpu" or parameter.dtype != torch.float32:
            raise OptionError(
                f"The model's {name} is {parameter.dtype} on {parameter.device}. Call model.float().cpu() first."
            )
    inputs = getattr(model, "in_channels", None)
    if isinstance(model, _LAYERWISE) and isinstance(inputs, int) and inputs not in (-1, graph.num_features):
        raise OptionError(f"The model takes {inputs} features, and the graph has {graph.num_features}.")
    try:
        out = probe(model, graph.num_features, weighted=graph._topology.weights is not None)
    except ScaleGNNError:
        raise
    except Exception as error:
        raise OptionError(
            f"The model fails as model(x, edge_index) on a small graph with {graph.num_features} features: "
            f"{type(error).__name__}: {error}"
        ) from error
    if isinstance(model, _LAYERWISE) and not out.isfinite().all():
        raise OptionError("The model's output is not finite, as after a run that diverged. Reset its parameters.")
    if type(model) in _LAYERWISE and not has_hooks(model, recurse=False):
        layers = make_layers(model.convs, graph)  # type: ignore[arg-type]
        if layers is not None:
            executor = LayerwiseExecutor(model, layers)
            if _stays_in_its_rows(executor, graph.num_features):
                return executor, out.shape[1]
    if graph._topology.weights is not None and not weight_arguments(model):
        warn("The graph's edge weights are not used: the model's `forward` has no parameter named `edge_weight`.")
    return SubgraphExecutor(model), out.shape[1]


def sums_neighbours(model: nn.Module) -> bool:
    """Whether a layer takes a plain sum over its neighbours, so that sampling shrinks its output."""
    plain = (pyg.GINConv, pyg.SAGEConv, pyg.GraphConv)
    return any(isinstance(part, plain) and type(part.aggr_module) is pyg.SumAggregation for part in model.modules())


def _stays_in_its_rows(executor: LayerwiseExecutor, num_features: int) -> bool:
    """Whether only the norms that inference knows about look across nodes. A custom one may do so too."""
    with evaluating(executor):
        steps = [step for number in range(executor.depth) for step in executor.stage(number, (1, 1, 1))[1]]
    known = {step for step in steps if isinstance(step, nn.Module) and needs_moments(step)}
    bypasses = [norm.register_forward_hook(lambda _norm, inputs, _out: inputs[0]) for norm in known]
    try:
        alone, among_others = (probe(executor.model, num_features, weighted=False, extra_nodes=n) for n in (0, 5))
    finally:
        for bypass in bypasses:
            bypass.remove()
    return torch.allclose(alone, among_others, rtol=0, atol=1e-4 * float(alone.nan_to_num().abs().max()))
