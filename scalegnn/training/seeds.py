"""What it takes to repeat a run with other seeds, and to sum up its scores."""

import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from scalegnn.algorithms.fitting import fit_of
from scalegnn.algorithms.models import build_model, inputs_of, outputs_of
from scalegnn.algorithms.neighbour_means import with_neighbour_means
from scalegnn.algorithms.recording.probes import copy_on_cpu
from scalegnn.embeddings.features import with_embeddings
from scalegnn.engine.run import check_trainable
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject, PathLike
from scalegnn.graph.data import GraphData
from scalegnn.options import ModelOptions, TrainerOptions
from scalegnn.public_graph import Graph
from scalegnn.training.own_model import Builder, checked_builder
from scalegnn.training.weights import lazy_weights

SAME_WEIGHTS = (
    "Every seed starts from the weights of the module that was given, so the spread leaves out that of the initial "
    "weights. To include it, give a function of the graph that builds the model."
)


def folder_of_seed(place: PathLike, seed: int) -> str:
    return f"{str(place).rstrip('/')}/seed-{seed}"


def options_of_seed(options: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """The Trainer's keywords, such that this seed's run shares no weights and no folder with another's."""
    own: JsonObject = {**options, "seed": seed}
    own |= {name: folder_of_seed(own[name], seed) for name in ("checkpoint", "tensorboard") if own.get(name)}
    if isinstance(own.get("decoder"), nn.Module):
        own["decoder"] = copy_on_cpu(own["decoder"])
    return own


def shares_weights(model: object) -> bool:
    """Whether all seeds would start from the same weights."""
    return isinstance(model, nn.Module) and len(lazy_weights(model)) < len(model.state_dict(keep_vars=True))


def check_model(model: object) -> None:
    if not callable(model):
        kind = type(model).__name__
        raise OptionError(f"The model must be a torch.nn.Module, or a function of the graph, not a {kind}.")
    if not isinstance(model, nn.Module):
        _builder(model)


def _builder(model: object) -> Builder:
    return checked_builder(model, getattr(model, "__name__", "`model`"))


def model_of_seed(model: nn.Module | Builder | None, graph: GraphData, options: Mapping[str, Any]) -> nn.Module:
    """A new model for a run with these options: a copy, what a function builds, or by default a GraphSAGE."""
    chosen = TrainerOptions(seed=options["seed"], node_embeddings=options.get("node_embeddings"))
    seed, inputs = chosen.seed, with_embeddings(graph, chosen.node_embeddings)
    check_trainable(inputs, needs_features=model is None)
    if model is None:
        return build_model(ModelOptions(), inputs_of(ModelOptions(), inputs), outputs_of(ModelOptions(), graph), seed)
    check_model(model)
    with _seeded(seed):
        made = copy_on_cpu(model) if isinstance(model, nn.Module) else _builder(model)(Graph(inputs))
        if lazy_weights(made):  # make them now, so that they depend on the seed alone
            with suppress(OptionError):
                fit_of(made, with_neighbour_means(inputs, quiet=True) if inputs.schema else inputs)
    return made


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The user's generators are left as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def spread_of(runs: Sequence[JsonObject]) -> JsonObject:
    """The mean and the sample standard deviation of `valid` and `test`. One run has no deviation."""
    found = {}
    for split in ("valid", "test"):
        scores = [run[split] for run in runs]
        is_known = None not in scores
        found[f"{split}_mean"] = statistics.fmean(scores) if is_known else None
        found[f"{split}_std"] = statistics.stdev(scores) if is_known and len(scores) > 1 else None
    return found


def format_score(mean: float | None, std: float | None = None) -> str:
    if mean is None:
        return "-"
    return f"{mean:.4f}" if std is None else f"{mean:.4f} ± {std:.4f}"


def format_spread(spread: JsonObject, split: str) -> str:
    return format_score(spread[f"{split}_mean"], spread[f"{split}_std"])
