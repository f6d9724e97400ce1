"""Finding out how a model wants to be called, by trying."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn.models.basic_gnn import BasicGNN

from scalegnn.algorithms.modules import SIGN, ResidualGNN
from scalegnn.algorithms.recording.calling import (
    Arguments,
    Convention,
    Outputs,
    conventions,
    of_type,
    outputs_of,
    prediction_of,
)
from scalegnn.algorithms.recording.probe_graphs import arguments_of, probe_graph, probe_sizes
from scalegnn.algorithms.recording.probes import agree, device_of, in_mode, steady, untouched
from scalegnn.embeddings.features import LearnedFeatures
from scalegnn.errors import OptionError, ScaleGNNError
from scalegnn.graph.data import GraphData
from scalegnn.graph.typed import edge_counts
from scalegnn.graph.untyped import untyped
from scalegnn.kernels.csr import NO_VALUES, row_sums
from scalegnn.kernels.priority import repeated_entries

STOCK_CLASSES = (pyg.GraphSAGE, pyg.GCN, pyg.GAT, pyg.GIN, ResidualGNN, pyg.MLP, pyg.SGConv, SIGN)


@dataclass(frozen=True)
class Fit:
    """A way of calling the model, and a graph on which that works."""

    convention: Convention
    graph: GraphData  # a probe; or the real one, if the model has a parameter for each node or edge
    tame: bool = False
    representation: str = "coo"
    node_type: str | None = None  # whose outputs are wanted; None: the graph's target type

    def arguments(self, model: nn.Module) -> Arguments:
        integers, name = self.convention.integers, self.representation
        return arguments_of(self.graph, device_of(model), integers=integers, representation=name)

    def returned(self, model: nn.Module) -> object:
        with untouched(model), steady():
            return self.convention(model, self.arguments(model))

    def prediction(self, model: nn.Module) -> torch.Tensor:
        with in_mode(model, training=False):
            return prediction_of(*self._of_type(model)).detach().cpu()

    def outputs(self, model: nn.Module, *, keeps_all: bool) -> Outputs:
        """In the model's present mode."""
        return outputs_of(*self._of_type(model), self.graph.num_edges, keeps_all=keeps_all)

    def _of_type(self, model: nn.Module) -> tuple[object, int]:
        counts, node_type = (
            {name: len(nodes) for name, nodes in self.graph.node_sets.items()},
            self.node_type or self.graph.target,
        )
        return of_type(self.returned(model), node_type, counts), counts[node_type]


def check_model(model: nn.Module, graph: GraphData) -> None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if parameter.dtype != torch.float32:
            raise OptionError(f"The model's {name} is {parameter.dtype}. Call model.float(), and set `precision`.")
    inputs = getattr(model, "in_channels", None)
    if (
        isinstance(model, STOCK_CLASSES)
        and not graph.schema
        and isinstance(inputs, int)
        and inputs not in (-1, graph.num_features)
    ):
        learned = " with its `node_embeddings`" if isinstance(graph.features, LearnedFeatures) else ""
        raise OptionError(f"The model takes {inputs} features, and the graph has {graph.num_features}{learned}.")


def layers_by_class(model: nn.Module) -> int | None:
    return model.num_layers if isinstance(model, BasicGNN | ResidualGNN) else None


def per_item_tensor(model: nn.Module, graph: GraphData) -> str | None:
    """The name of a tensor that has one entry for each node or edge, and is no layer's weight."""
    sizes = {*map(len, graph.node_sets.values()), *edge_counts(graph).values()}
    for prefix, part in model.named_modules():
        if isinstance(part, nn.Embedding | nn.ParameterDict) or not type(part).__module__.startswith(
            ("torch.", "torch_geometric.")
        ):
            for name, tensor in (part._parameters | part._buffers | vars(part)).items():
                shape = tensor.shape if isinstance(tensor, torch.Tensor) and not is_lazy(tensor) else ()
                if sizes & {*shape[:1], *shape[-1:]}:
                    return f"{prefix}.{name}".lstrip(".")
    return None


def fit_of(
    model: nn.Module, graph: GraphData, representation: str = "coo", node_type: str | None = None, **quirks: bool
) -> Fit:
    """The first way that works, on the hardest probe on which it does. Lazy parameters are made here."""
    sizes, errors, not_finite = probe_sizes(model, graph), list[Exception](), None
    probes = dict[bool, GraphData]()
    for convention in conventions(model, graph):
        for tame in (False, True):
            if tame not in probes:
                probes[tame] = probe_graph(graph, sizes, tame=tame, **quirks)
            fit = Fit(convention, probes[tame], tame, representation, node_type)
            try:
                if fit.prediction(model).isfinite().all():
                    return fit
                not_finite = not_finite or fit
            except Exception as error:
                errors.append(error)
        if not_finite and isinstance(model, STOCK_CLASSES):
            raise OptionError("The model's output is not finite, as after a run that diverged. Reset its parameters.")
        if not_finite:
            return not_finite
    if per_item_tensor(model, graph):
        graph.verify("A model with a parameter for each node or edge")
        for number, convention in enumerate(conventions(model, graph)):
            try:
                (fit := Fit(convention, graph, True, representation, node_type)).prediction(model)
                return fit
            except Exception as error:
                errors.insert(number, error)
    # A complaint about the shape of the output says more than one about integers.
    cause = next((one for one in errors if isinstance(one, ScaleGNNError)), errors[-1 if graph.integer_features else 0])
    if isinstance(cause, ScaleGNNError):
        raise cause
    form = next(conventions(model, graph)).form
    second = "edge_index" if representation == "coo" else f"a {representation} matrix"
    call = {"graph": f"model(x, {second})", "data": "model(data)", "rows": "model(x)"}[form]
    features = f"{graph.num_features} features"
    if graph.schema is not None:
        call = call.replace("x", "x_dict")
        features = "the features " + ", ".join(
            f"{name}: {one.features.shape[1]}" for name, one in graph.node_sets.items()
        )
    raise OptionError(
        f"The model fails as {call} on a small graph with {features}: {type(cause).__name__}: {cause}"
    ) from cause


def as_the_model_takes(model: nn.Module, graph: GraphData, node_types: Sequence[str]) -> GraphData:
    """A typed graph as it is; or without its types, for a model that takes only tensors."""
    try:
        fit_of(model, graph, "coo", next(iter(node_types), None))
    except OptionError as error:
        if (plain := untyped(graph)) is not None:
            with suppress(OptionError):
                fit_of(model, plain)
                return plain
        if plain is not None or not str(error).startswith("The model fails"):
            raise
        advice = "If it knows no types, make it typed with `to_hetero(model, graph.metadata())`."
        if isinstance(error.__cause__, AttributeError) and str(error.__cause__).endswith(("'node_id'", "'n_id'")):
            advice = "To learn a row for each node, use `node_embeddings`, or make the ids that type's `x`."
        raise OptionError(f"{str(error).rstrip('.')}. {advice}") from error
    return graph


def fit_with_matrix(model: nn.Module, graph: GraphData, representation: str) -> Fit:
    """For a whole model that is given a matrix, which must not change its result on such a graph."""
    graph.verify(f"The {representation} representation for a module of your own")
    indptr, indices = graph.topology.indptr, graph.topology.indices
    quirks = {
        "repeats": bool(repeated_entries(indptr, indices).any()),
        "loops": bool(row_sums(indptr, indices, NO_VALUES, 0.0)[1].any()),
    }
    fit = fit_of(model, graph, representation, None, **quirks)
    try:
        same = agree(Fit(fit.convention, fit.graph).prediction(model), fit.prediction(model))
    except Exception:  # it takes only matrices, so there is nothing to compare with
        same = not quirks["repeats"] or representation == "sparse-tensor"
    if not same:
        names = {"repeated edges": quirks["repeats"], "self-loops": quirks["loops"]}
        found = [name for name, has in (names | {"edge weights": graph.topology.weights is not None}).items() if has]
        raise OptionError(
            f"The {representation} representation would change this model's result on {graph.name}"
            f"{', which has ' + ' and '.join(found) if found else ''}. A matrix holds the sum of a repeated edge's "
            "weights, and PyG's layers treat its diagonal and values unlike an edge_index's. Use coo."
        )
    return fit
