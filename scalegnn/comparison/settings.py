"""The baseline's settings in words, for the reader of a report."""

from torch import nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import LabelPropagation

from scalegnn.algorithms.models import options_taken_by
from scalegnn.comparison.variants import Settings, sampler_name
from scalegnn.files import JsonObject
from scalegnn.graph.data import GraphData
from scalegnn.options import FitOptions, SamplerOptions, TrainerOptions, changed, take
from scalegnn.sampling.protocol import Sampler
from scalegnn.training.result import jsonable


def described(value: object) -> object:
    """An option's value as JSON."""
    if isinstance(value, SamplerOptions):
        return sampler_name(value)
    return repr(value) if isinstance(value, Sampler) else jsonable(value)


def listed(options: JsonObject) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())


def _those_set(options: JsonObject) -> JsonObject:
    """Zero counts as set; None, False and an empty list do not."""
    return {name: described(value) for name, value in options.items() if value or type(value) in (int, float)}


def _model(model: nn.Module, config: JsonObject | None) -> str:
    known = (config and config["model"]["options"]) or {}
    taken = _those_set({name: known[name] for name in options_taken_by(known["model"])}) if known else {}
    weights = sum(one.numel() for one in model.parameters() if not is_lazy(one))
    return f"{type(model).__name__}{f' ({listed(taken)})' if taken else ''} with {weights:,} weights"


def settings_in_words(graph: GraphData, settings: Settings, config: JsonObject | None) -> dict[str, str]:
    """`config` is that of the baseline's run, with the defaults that it chose. It is None if that did not end."""
    rest = dict(settings)
    model, sampler = rest.pop("model"), described(rest.pop("sampler", None) or "the default")
    training, fitting = TrainerOptions(**take(rest, TrainerOptions)), FitOptions(**take(rest, FitOptions))
    if config is not None:
        used = {name: value for name, value in config["sampler"].items() if name not in ("class", "facts", "shuffle")}
        sampler = config["sampler"]["class"] + (f" ({listed(_those_set(used))})" if _those_set(used) else "")
    words = {"graph": f"{graph.num_nodes:,} nodes, {graph.num_edges:,} edges", "model": _model(model, config)}
    if isinstance(model, LabelPropagation):
        return words
    options = {"optimizer": training.optimizer, "lr": training.lr} | changed(training)
    options = {name: described(value) for name, value in options.items() if name not in ("seed", "quiet")}
    words |= {"sampler": str(sampler), "training": listed(options | _those_set(rest))}
    return words | {"length": listed(changed(fitting))}
