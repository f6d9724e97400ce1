"""What is compared: a baseline, and one technique at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch_geometric.nn import LabelPropagation

from scalegnn.algorithms.models import build_model, outputs_of
from scalegnn.checks import unknown
from scalegnn.embeddings.features import with_embeddings
from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.hardware.devices import choose_device
from scalegnn.hardware.limits import allowed_cores
from scalegnn.options import COMPARED_EPOCHS, ModelOptions, SamplerOptions, TrainerOptions
from scalegnn.planning.machines import this_machine
from scalegnn.sampling.named import name_of
from scalegnn.sampling.protocol import Sampler
from scalegnn.training.baselines import BASELINES, LABEL_PROPAGATION, baseline_model, baseline_options

# A smaller graph is a few chunks, and streaming it shows nothing.
_LEAST_STREAMED_BYTES = 16 << 20
_COARSE_RATIO = 0.1
_COARSE_EPOCHS = 5  # for each of the baseline's
_COUNTS = ("epochs", "max_steps")
_LENGTHS = (*_COUNTS, "max_seconds")
_SCORING = ("task", "metrics", "monitor", "minimize")
_FOR_EDGES = ("representation", "preaggregate", "eval_fanout")
_NOT_FOR_LINKS = {
    **dict.fromkeys(("cluster", "saint", "streamed"), "A link's negatives would not be among the nodes at hand."),
    "coarsened": "A coarse graph's edges are no links between the original's nodes.",
}
# Arguments of `load`, the Trainer and `fit`, and perhaps `model` and `nprocs`.
Settings = dict[str, Any]


@dataclass(frozen=True)
class Variant:
    name: str
    technique: str | None = None
    changes: Settings = field(default_factory=dict)
    obstacle: str | None = None  # why it does not apply here
    remark: str = ""  # what its name does not say
    drops: tuple[str, ...] = ()  # of the baseline's settings

    def settings(self, baseline: Settings) -> Settings:
        if isinstance(self.changes.get("model"), LabelPropagation):
            baseline = baseline_options(LABEL_PROPAGATION, baseline)
        dropped = (*self.drops, *(_COUNTS if self.changes.keys() & _LENGTHS else ()))
        merged = {name: value for name, value in baseline.items() if name not in dropped} | self.changes
        if isinstance(merged["model"], LabelPropagation) or any(merged.get(name) is not None for name in _LENGTHS):
            return merged
        return merged | {"epochs": COMPARED_EPOCHS}


def simple_variants(graph: GraphData, baseline: Settings) -> Iterator[Variant]:
    """For `baselines=True`. They take as long as the other variants, and none of the baseline's techniques."""
    for name in BASELINES:
        drops = baseline.keys() - {*baseline_options(name, baseline), *_LENGTHS}
        try:
            yield Variant(name, "reference", {"model": baseline_model(name, graph, baseline["seed"])}, drops=(*drops,))
        except OptionError as error:
            yield Variant(name, "reference", obstacle=str(error))


def chosen_variants(wanted: object, graph: GraphData, baseline: Settings) -> list[Variant]:
    """For the `variants` of `compare`."""
    if isinstance(wanted, Mapping):
        return [_custom(str(name), changes) for name, changes in wanted.items()]
    wanted = [name.strip() for name in wanted.split(",")] if isinstance(wanted, str) else wanted
    if wanted is not None and not (isinstance(wanted, Sequence) and all(isinstance(name, str) for name in wanted)):
        raise OptionError(f"`variants` is a list of names, or a dict of names and their options, not {wanted!r}.")
    usual = list(_usual(graph, baseline))
    if graph.links is not None:
        usual = [replace(one, obstacle=_NOT_FOR_LINKS.get(one.name, one.obstacle)) for one in usual]
    known = dict.fromkeys(name for one in usual for name in (one.name, one.technique) if name)
    for name in set(wanted or ()) - set(known):
        raise unknown("variant", name, known)
    return [
        replace(one, obstacle="The baseline has this already.") if _is_in(baseline, one, graph) else one
        for one in usual
        if wanted is None or one.name in wanted or one.technique in wanted
    ]


def _custom(name: str, changes: object) -> Variant:
    if not isinstance(changes, Mapping):
        raise OptionError(f"The variant {name!r} must be a dict of options, such as {{'lr': 0.01}}, not {changes!r}.")
    if name == "baseline":
        raise OptionError("The first row is called 'baseline'. Give the variant another name.")
    for option in changes.keys() & _SCORING:
        raise OptionError(f"All rows share one score, so give `{option}` to `compare`, and not to {name!r}.")
    return Variant(name, "your own", dict(changes))


def sampler_name(sampler: Sampler | SamplerOptions | str | None) -> str:
    name = sampler.sampler if isinstance(sampler, SamplerOptions) else sampler
    return name if isinstance(name, str) else "neighbor" if name is None else name_of(name)


def _is_in(baseline: Settings, variant: Variant, graph: GraphData) -> bool:
    if variant.technique == "sampling":
        given = baseline.get("sampler")
        is_open = graph.links is not None and getattr(given, "sampler", given) is None
        return not is_open and sampler_name(given) == variant.name
    held = baseline | {"feature_format": graph.features.format}
    return not variant.obstacle and all(held.get(name) == value for name, value in variant.changes.items())


def _usual(graph: GraphData, baseline: Settings) -> Iterator[Variant]:
    machine = this_machine(choose_device(baseline.get("device", "auto"), baseline["model"]))
    best = machine.precisions[-1]
    lacking = "This device has only fp32." if best == "fp32" else None
    yield Variant("precision", "hardware", {"precision": best}, lacking, f"It trained in {best}.")
    yield Variant("coo", "representation", {"representation": "coo"})
    yield Variant("fp16-features", "representation", {"feature_format": "fp16"})
    yield Variant("preaggregate", "algorithm", {"preaggregate": True})
    given = baseline.get("sampler")
    batch_size = getattr(given, "batch_size", None)
    inputs = with_embeddings(graph, TrainerOptions(node_embeddings=baseline.get("node_embeddings")).node_embeddings)
    # A deeper SIGN needs more steps than a comparison takes.
    for kind in (ModelOptions(model="sgc"), ModelOptions(model="sign", layers=1)):
        if graph.schema is not None:
            yield Variant(kind.model, "algorithm", {}, "Features of several types cannot be propagated as one matrix.")
            continue
        other = build_model(kind, inputs.num_features, outputs_of(kind, graph), baseline.get("seed", 0))
        changes = {"model": other, "sampler": SamplerOptions(batch_size=batch_size)}
        yield Variant(kind.model, "algorithm", changes, drops=_FOR_EDGES)
    fanout = getattr(given, "fanout", None) if sampler_name(given) == "neighbor" else None
    labor = SamplerOptions(sampler="labor", fanout=fanout or None, batch_size=batch_size)
    if graph.links is not None:  # the baseline may be the whole graph
        yield Variant("neighbor", "sampling", {"sampler": replace(labor, sampler="neighbor")})
    yield Variant("labor", "sampling", {"sampler": labor})
    for name in ("cluster", "saint", "full"):
        yield Variant(name, "sampling", {"sampler": name})
    ranks = torch.cuda.device_count() if machine.kind == "cuda" else min(2, allowed_cores())
    yield Variant("ranks", "distributed", {"nprocs": ranks}, "There is only one device or core." if ranks < 2 else None)
    small = "The graph is too small to stream." if graph.nbytes < _LEAST_STREAMED_BYTES else None
    yield Variant("streamed", "storage", {"cache_size": graph.nbytes // 3}, small)
    coarse, remark = {"coarsen": _COARSE_RATIO}, ""
    if not baseline.get("max_steps") and (baseline.get("epochs") or baseline.get("max_seconds") is None):
        coarse["epochs"] = _COARSE_EPOCHS * (baseline.get("epochs") or COMPARED_EPOCHS)
        remark = f"It was given {coarse['epochs']} epochs, on {_COARSE_RATIO:.0%} of the nodes."
    yield Variant("coarsened", "coarsening", coarse, remark=remark)
