"""The models of the command line, and the way back from a model to the options that build it."""

from typing import Any

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.nn.models.basic_gnn import BasicGNN

from scalegnn.algorithms.fitting import Fit
from scalegnn.algorithms.modules import SIGN, LightGCN, ResidualGNN
from scalegnn.algorithms.neighbour_means import with_neighbour_means
from scalegnn.algorithms.recording.calling import conventions
from scalegnn.algorithms.recording.probe_graphs import probe_graph
from scalegnn.algorithms.recording.probes import copy_on_cpu
from scalegnn.algorithms.typed_module import TypedGNN, TypedInputs
from scalegnn.checks import unknown
from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures
from scalegnn.graph.topology import Topology
from scalegnn.options import TYPED_MODELS, ModelOptions, changed, flag

_CLASSES = {
    "sage": pyg.GraphSAGE,
    "gcn": pyg.GCN,
    "gat": pyg.GAT,
    "gatv2": pyg.GAT,
    "gin": pyg.GIN,
    "mlp": pyg.MLP,
    "sgc": pyg.SGConv,
    "sign": SIGN,
    "label-propagation": pyg.LabelPropagation,
}
_LAYERED = ("hidden", "layers", "dropout", "act")
_TAKES = {
    **dict.fromkeys(("sage", "gcn", "gin"), (*_LAYERED, "norm", "jk", "residual")),
    **dict.fromkeys(("gat", "gatv2"), (*_LAYERED, "norm", "jk", "residual", "heads")),
    **dict.fromkeys(("mlp", "rgcn"), (*_LAYERED, "norm")),
    "hgt": (*_LAYERED, "norm", "heads"),
    "sgc": ("hops",),
    "lightgcn": ("layers",),
    "sign": (*_LAYERED, "hops", "input_dropout"),
    "label-propagation": ("hops", "alpha"),
}
# On a typed graph these become a TypedGNN. The others run on it without its types.
_WITH_TYPES = ("sage", "gat", "gatv2", "mlp", *TYPED_MODELS)
_PROBE_NODES = 23
_HOPS = {"sgc": 2, "sign": 3, "label-propagation": 50}
# PyG's layer norm spans the whole graph unless it is told otherwise.
_NORMS: dict[str | None, dict[str, object]] = {
    None: {"norm": None},
    "batch": {"norm": "batch_norm"},
    "layer": {"norm": "layer_norm", "norm_kwargs": {"mode": "node"}},
}


def options_taken_by(model: str) -> tuple[str, ...]:
    return _TAKES[model]


def check_flags(options: ModelOptions) -> None:
    if options.is_own:
        for name in changed(options).keys() - {"model"}:
            raise OptionError(f"{flag(name)} is for the built-in models, and {options.model} builds its own.")
        return
    takes = _TAKES[options.model]
    for name in changed(options).keys() - {"model", *takes}:
        raise OptionError(
            f"The {options.model} model does not take {flag(name)}. Its flags are: {', '.join(map(flag, takes))}."
        )
    if options.residual and options.jk:
        raise OptionError("--residual ends with a linear layer of its own. Leave out --jk.")


def inputs_of(options: ModelOptions, graph: GraphData) -> int | TypedInputs:
    """What `build_model` needs to know of a graph, which has any learned embeddings among its features."""
    if graph.schema is None:
        if options.model in TYPED_MODELS:
            raise OptionError(f"The {options.model} model is for typed graphs, and {graph.name} has one type of node.")
        return graph.num_features
    widths = {
        name: nodes.features.shape[1] for name, nodes in with_neighbour_means(graph, quiet=True).node_sets.items()
    }
    if options.model in _WITH_TYPES:
        return TypedInputs(widths, graph.schema.relations)
    if len(set(widths.values())) > 1:
        raise OptionError(
            f"The {options.model} model knows no types, so on a typed graph all need features of one width. They have "
            f"{widths}. Choose among {', '.join(_WITH_TYPES)}."
        )
    return widths[graph.target]


def outputs_of(options: ModelOptions, graph: GraphData) -> int:
    """An encoder for links ends as wide as its hidden layers."""
    if options.model == "lightgcn" and graph.links is None:
        raise OptionError("The lightgcn model predicts links. Add --task link.")
    return graph.num_classes if graph.links is None else options.hidden


def _construct(options: ModelOptions, inputs: int | TypedInputs, outputs: int) -> nn.Module:
    if isinstance(inputs, TypedInputs):
        if options.jk or options.residual:
            raise OptionError("On a typed graph each layer has a linear skip already. Leave out --jk and --residual.")
        return TypedGNN(options, inputs, outputs)
    name, hidden, layers = options.model, options.hidden, options.layers
    hops = options.hops or _HOPS.get(name, 1)
    shared: dict[str, Any] = {"dropout": options.dropout, "act": options.act}
    if name == "label-propagation":
        return pyg.LabelPropagation(hops, options.alpha)
    if name == "lightgcn":
        return LightGCN(layers)
    if name == "sgc":
        return pyg.SGConv(inputs, outputs, hops)
    if name == "sign":
        return SIGN(
            inputs, hidden, outputs, hops=hops, num_layers=layers, input_dropout=options.input_dropout, **shared
        )
    if name == "mlp":
        return pyg.MLP([inputs, *[hidden] * (layers - 1), outputs], **shared, **_NORMS[options.norm])
    if options.residual:
        return ResidualGNN(inputs, hidden, layers, outputs, conv=name, norm=options.norm, heads=options.heads, **shared)
    if name in ("gat", "gatv2"):
        shared |= {"heads": options.heads, "v2": name == "gatv2"}
    return _CLASSES[name](inputs, hidden, layers, outputs, jk=options.jk, **shared, **_NORMS[options.norm])


def build_model(options: ModelOptions, inputs: int | TypedInputs, outputs: int, seed: int = 0) -> nn.Module:
    """Only a built-in one, since `options` may come from a run's files."""
    if options.is_own:
        raise unknown("model", options.model, _CLASSES)
    check_flags(options)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return _construct(options, inputs, outputs)
    except OptionError:
        raise
    except (TypeError, ValueError) as error:
        raise OptionError(f"PyG cannot build this {options.model} model: {error}") from error


def _guess(model: BasicGNN) -> dict[str, Any] | None:
    name = next((name for name, kind in _CLASSES.items() if type(model) is kind), None)
    if name == "label-propagation":
        return {"model": name, "hops": model.num_layers, "alpha": model.alpha}
    if name == "sgc":
        return {"model": name, "hops": model.K}
    if name is None and type(model) is not ResidualGNN:
        return None
    norms = {pyg.BatchNorm: "batch", pyg.LayerNorm: "layer", nn.LayerNorm: "layer"}
    inner = model.branches[0] if name == "sign" else model
    found = {
        "model": name or model.conv,
        "layers": model.num_layers,
        "act": getattr(inner.act, "__name__", type(inner.act).__name__).lower(),
        "norm": next((norms[type(part)] for part in model.modules() if type(part) in norms), None),
    }
    if name in ("mlp", "sign"):
        found |= {"hidden": inner.channel_list[1], "dropout": inner.dropout[0]}
        return found | ({"hops": model.hops, "input_dropout": model.input_dropout} if name == "sign" else {})
    found |= {"hidden": model.hidden_channels, "dropout": model.dropout.p}
    if hasattr(first := model.convs[0], "heads"):
        found |= {"heads": first.heads, "model": "gatv2" if type(first) is pyg.GATv2Conv else "gat"}
    return found | ({"jk": model.jk_mode} if name else {"residual": True})


def describe_model(model: BasicGNN, inputs: int) -> ModelOptions | None:
    """Options that rebuild `model`, proven by loading its weights and comparing outputs; None if none do."""
    if type(model) is TypedGNN:  # only `build_model` makes one
        return model.options
    if type(model) is LightGCN:
        return ModelOptions(model="lightgcn", layers=model.num_layers)
    if (guess := _guess(model)) is None:
        return None
    try:
        options = ModelOptions(**guess)
        if options.model == "label-propagation":
            return options
        twin = build_model(options, inputs, model.out_channels)
        twin.load_state_dict(model.state_dict())
    except (OptionError, RuntimeError):
        return None
    if not all(parameter.is_cpu for parameter in model.parameters()):  # a device rounds in its own way
        model = copy_on_cpu(model)
    no_edges = Topology(np.zeros(2, np.int64), np.empty(0, np.int32), np.empty(0, np.float32))
    probe = probe_graph(
        GraphData.of(no_edges, ArrayFeatures(np.zeros((1, inputs), np.float32)), name=""), [_PROBE_NODES]
    )
    ours, theirs = (Fit(next(conventions(one, probe)), probe).prediction(one) for one in (twin, model))
    return options if torch.allclose(ours, theirs, atol=1e-6, equal_nan=True) else None
