"""From a model to its Input and Program."""

import warnings
from dataclasses import replace

import torch
import torch_geometric.nn as pyg
from torch import nn

from scalegnn.algorithms.inputs import Input, StoredFeatures
from scalegnn.algorithms.probes import agree, checked_probe, probe, probe_matrix
from scalegnn.algorithms.program import Program
from scalegnn.algorithms.reach import graph_wide_norms
from scalegnn.algorithms.stock import STOCK_CLASSES, stock_program
from scalegnn.algorithms.whole_model import WholeModel, weight_arguments
from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.options import DEFAULT_FANOUT, TrainerOptions
from scalegnn.progress import warn
from scalegnn.sparse.representations import Representation


def compile_model(model: nn.Module, graph: GraphData, options: TrainerOptions) -> tuple[Input, Program]:
    """Of the options, `representation` and `preaggregate` decide. Lazy parameters are made here."""
    _check_model(model, graph)
    features, program = _of_stock_model(model, graph, options) or _of_any_module(model, graph, options)
    if max(features.hops):
        graph.verify("Propagating features once")
    if program.hops is None and program.blocks == 0 and options.representation not in (None, "csr"):
        raise OptionError(f"{type(model).__name__} has no edges in its steps, so `representation` does not apply.")
    if options.preaggregate and not program.is_preaggregated:
        raise OptionError(
            f"`preaggregate` needs a GraphSAGE or GCN whose input layer runs on fused kernels and has no skip "
            f"connection, and this {type(model).__name__} is not one. Leave it out."
        )
    return features, program


def compile_again(
    program: Program, model: nn.Module, graph: GraphData, options: TrainerOptions
) -> tuple[Input, Program]:
    """For the model of `program`, or a copy of it, which has had its checks and warnings."""
    if program.whole_model and not options.preaggregate:
        whole = WholeModel(model, program.representation)
        return StoredFeatures((graph.features,)), replace(program, model=model, operations=(whole,))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile_model(model, graph, options)


def _check_model(model: nn.Module, graph: GraphData) -> None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if parameter.dtype != torch.float32:
            raise OptionError(f"The model's {name} is {parameter.dtype}. Call model.float(), and set `precision`.")
    inputs = getattr(model, "in_channels", None)
    if isinstance(model, STOCK_CLASSES) and isinstance(inputs, int) and inputs not in (-1, graph.num_features):
        raise OptionError(f"The model takes {inputs} features, and the graph has {graph.num_features}.")


def _of_stock_model(model: nn.Module, graph: GraphData, options: TrainerOptions) -> tuple[Input, Program] | None:
    if type(model) is pyg.LabelPropagation:
        return StoredFeatures((graph.features,)), Program(
            model=model,
            operations=(),
            outputs=graph.num_classes,
            depth=1,
            hops=None,
            path="label propagation",
            complexity=("K E C, once", "2 N C"),
        )
    if not isinstance(model, STOCK_CLASSES):
        return None
    if not (out := checked_probe(model, graph)).isfinite().all():
        raise OptionError("The model's output is not finite, as after a run that diverged. Reset its parameters.")
    compiled = stock_program(model, graph, options, out.shape[1])
    return compiled if compiled and _stays_in_its_rows(compiled[1], graph.num_features) else None


def _of_any_module(model: nn.Module, graph: GraphData, options: TrainerOptions) -> tuple[Input, Program]:
    whole = WholeModel(model, Representation(options.representation or "coo"))
    if whole.representation.name != "coo":
        out = probe_matrix(model, graph, whole.representation.name)
    else:
        out = checked_probe(model, graph)
        if graph.topology.weights is not None and not weight_arguments(model):
            warn("The graph's edge weights are not used: the model's `forward` has no parameter named `edge_weight`.")
    return StoredFeatures((graph.features,)), Program(
        model=model,
        operations=(whole,),
        outputs=out.shape[1],
        depth=whole.known_hops or min(whole.guessed_hops, len(DEFAULT_FANOUT)),
        hops=whole.known_hops,
        representation=whole.representation,
        path="the model's own forward pass on subgraphs",
        complexity=("L (m H + n H^2), if its layers are like PyG's", "L (m + n) H"),
    )


def _stays_in_its_rows(program: Program, num_features: int) -> bool:
    """Whether only the norms that inference knows about look across nodes. A custom one may do so too."""
    known = {norm for norms in graph_wide_norms(program) for norm in norms}
    bypasses = [norm.register_forward_hook(lambda _norm, inputs, _out: inputs[0]) for norm in known]
    try:
        return agree(*(probe(program.model, num_features, weighted=False, extra_nodes=n) for n in (0, 5)))
    finally:
        for bypass in bypasses:
            bypass.remove()
