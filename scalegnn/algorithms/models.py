"""The models of the command line, and the way back from a model to the options that build it."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import nn

from scalegnn.algorithms.executors import probe
from scalegnn.errors import OptionError
from scalegnn.options import ModelOptions

_CLASSES = {"sage": pyg.GraphSAGE, "gcn": pyg.GCN, "gat": pyg.GAT, "gin": pyg.GIN}
# PyG's layer norm spans the whole graph unless it is told otherwise.
_NORMS: dict[str | None, dict[str, Any]] = {
    None: {},
    "batch": {"norm": "batch_norm"},
    "layer": {"norm": "layer_norm", "norm_kwargs": {"mode": "node"}},
}


def build_model(options: ModelOptions, inputs: int, outputs: int, seed: int = 0) -> nn.Module:
    extra = {"heads": options.heads} if options.model == "gat" else {}
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return _CLASSES[options.model](
                inputs,
                options.hidden,
                num_layers=options.layers,
                out_channels=outputs,
                dropout=options.dropout,
                act=options.act,
                jk=options.jk,
                **_NORMS[options.norm],
                **extra,
            )
    except (TypeError, ValueError) as error:
        raise OptionError(f"PyG cannot build this {options.model} model: {error}") from error


def describe_model(model: Any, inputs: int) -> ModelOptions | None:
    """Options that rebuild `model`, proven by loading its weights and comparing outputs; None if none do."""
    name = next((name for name, kind in _CLASSES.items() if type(model) is kind), None)
    if name is None:
        return None
    norms = {pyg.BatchNorm: "batch", pyg.LayerNorm: "layer"}
    try:
        options = ModelOptions(
            model=name,
            hidden=model.hidden_channels,
            layers=model.num_layers,
            dropout=model.dropout.p,
            norm=next((norms[type(part)] for part in model.modules() if type(part) in norms), None),
            jk=model.jk_mode,
            act=getattr(model.act, "__name__", type(model.act).__name__).lower(),
            **({"heads": model.convs[0].heads} if name == "gat" else {}),
        )
        twin = build_model(options, inputs, model.out_channels)
        twin.load_state_dict(model.state_dict())
    except (OptionError, RuntimeError):
        return None
    ours, theirs = (probe(one, inputs, weighted=True) for one in (twin, model))
    return options if torch.allclose(ours, theirs, atol=1e-6, equal_nan=True) else None
