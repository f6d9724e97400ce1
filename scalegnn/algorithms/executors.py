"""Choosing how a model runs."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch import nn

from scalegnn.algorithms.label_spreading import LabelExecutor
from scalegnn.algorithms.layers import make_layers
from scalegnn.algorithms.layerwise import LayerwiseExecutor
from scalegnn.algorithms.linear_layers import Gcn, Sage
from scalegnn.algorithms.modules import SIGN, ResidualGNN
from scalegnn.algorithms.norms import needs_moments
from scalegnn.algorithms.probes import agree, checked_probe, evaluating, probe, probe_matrix
from scalegnn.algorithms.residual_layer import Residual
from scalegnn.algorithms.rowwise import rowwise_executor
from scalegnn.algorithms.steps import has_hooks, is_plain_linear
from scalegnn.algorithms.subgraph import SubgraphExecutor, weight_arguments
from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import FeatureSource
from scalegnn.progress import warn
from scalegnn.sampling.protocol import Request
from scalegnn.sparse.representations import Representation

Executor = LayerwiseExecutor | SubgraphExecutor | LabelExecutor

_LAYERWISE = (pyg.GraphSAGE, pyg.GCN, pyg.GAT, pyg.GIN, ResidualGNN)
_KNOWN = (*_LAYERWISE, pyg.MLP, pyg.SGConv, SIGN)


@dataclass(frozen=True)
class Execution:
    """The options that change how a model runs."""

    representation: str | None = None
    preaggregate: bool = False

    def again(self, model: nn.Module, graph: GraphData) -> Executor:
        """Another executor for a model that has had its checks and warnings."""
        if not isinstance(model, (*_KNOWN, pyg.LabelPropagation)) and not self.preaggregate:
            return SubgraphExecutor(model, Representation(self.representation or "coo"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return make_executor(model, graph, self)[0]


def make_executor(model: nn.Module, graph: GraphData, execution: Execution) -> tuple[Executor, int]:
    """The executor for `model`, and the width of its output. Lazy parameters are made here."""
    representation, preaggregate = execution.representation, execution.preaggregate
    _check_model(model, graph)
    executor: Executor | None = None
    if type(model) is pyg.LabelPropagation:
        executor, outputs = LabelExecutor(model), graph.num_classes
    elif isinstance(model, _KNOWN):
        out = checked_probe(model, graph)
        if not out.isfinite().all():
            raise OptionError("The model's output is not finite, as after a run that diverged. Reset its parameters.")
        executor, outputs = (
            _by_layers(model, graph, Representation(representation or "csr"), preaggregate),
            out.shape[1],
        )
    if executor is None:
        executor, outputs = _by_subgraphs(model, graph, Representation(representation or "coo"))
    if executor.tables is not None and max(executor.tables.hops):
        graph.verify("Propagating features once")
    edgeless = executor.hops is None and executor.blocks == 0
    if edgeless and representation not in (None, "csr"):
        raise OptionError(f"{type(model).__name__} has no edges in its steps, so `representation` does not apply.")
    if preaggregate and (edgeless or executor.tables is None):
        raise OptionError(
            f"`preaggregate` needs a GraphSAGE or GCN whose input layer runs on fused kernels and has no skip "
            f"connection, and this {type(model).__name__} is not one. Leave it out."
        )
    return executor, outputs


def _check_model(model: nn.Module, graph: GraphData) -> None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if parameter.dtype != torch.float32:
            raise OptionError(f"The model's {name} is {parameter.dtype}. Call model.float(), and set `precision`.")
    inputs = getattr(model, "in_channels", None)
    if isinstance(model, _KNOWN) and isinstance(inputs, int) and inputs not in (-1, graph.num_features):
        raise OptionError(f"The model takes {inputs} features, and the graph has {graph.num_features}.")


def _by_layers(
    model: Any, graph: GraphData, representation: Representation, preaggregate: bool
) -> LayerwiseExecutor | None:
    executor: LayerwiseExecutor | None = rowwise_executor(model, graph)
    if executor is None:
        if type(model) not in _LAYERWISE or has_hooks(model, recurse=False):
            return None
        layers, tables = make_layers(model.convs, graph, representation), None
        if layers is None:
            return None
        if representation.name not in ("csr", "coo") and not all(layer.fused for layer in layers):
            raise OptionError(
                f"The {representation.name} representation multiplies by summed weights, and one of this model's "
                "layers needs each edge's own message. Use coo, or leave `representation` out."
            )
        if type(model) is ResidualGNN:
            if not all(map(is_plain_linear, model.skips)):
                return None
            layers = [Residual(layer, skip) for layer, skip in zip(layers, model.skips, strict=True)]
        if preaggregate and isinstance(layers[0], Sage | Gcn):
            layers[0], tables = layers[0].preaggregated(graph)
        executor = LayerwiseExecutor(model, layers, representation, tables=tables)
    return executor if _stays_in_its_rows(executor, graph.num_features) else None


def _by_subgraphs(model: nn.Module, graph: GraphData, representation: Representation) -> tuple[SubgraphExecutor, int]:
    if representation.name != "coo":
        return SubgraphExecutor(model, representation), probe_matrix(model, graph, representation.name).shape[1]
    outputs = checked_probe(model, graph).shape[1]
    if graph.topology.weights is not None and not weight_arguments(model):
        warn("The graph's edge weights are not used: the model's `forward` has no parameter named `edge_weight`.")
    return SubgraphExecutor(model, representation), outputs


def sources_of(executor: Executor, graph: GraphData) -> tuple[FeatureSource, ...]:
    """What the input layer reads. The first call propagates, if the model needs that."""
    return (graph.features,) if executor.tables is None else executor.tables.sources


def request_for(executor: Executor, graph: GraphData, seeds: np.ndarray, seed: int) -> Request:
    """What a sampler must know of the model."""
    preaggregated = executor.tables is not None and executor.hops is not None
    return Request(
        graph=graph, seeds=seeds, layers=executor.blocks, hops=executor.hops, seed=seed, preaggregated=preaggregated
    )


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
        return agree(*(probe(executor.model, num_features, weighted=False, extra_nodes=n) for n in (0, 5)))
    finally:
        for bypass in bypasses:
            bypass.remove()
