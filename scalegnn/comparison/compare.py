"""`scalegnn.compare`."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scalegnn import ranks
from scalegnn.algorithms.fitting import fit_of
from scalegnn.algorithms.models import build_model, inputs_of, outputs_of
from scalegnn.algorithms.recording.probes import copy_on_cpu
from scalegnn.checks import whole_number
from scalegnn.comparison.results import Comparison, Row
from scalegnn.comparison.variants import Settings, Variant, chosen_variants, sampler_name
from scalegnn.datasets.sources import load_data
from scalegnn.distributed.pickling import dumps
from scalegnn.embeddings.features import with_embeddings
from scalegnn.engine.run import check_trainable
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject, spill_folder
from scalegnn.graph.data import GraphData
from scalegnn.hardware.devices import choose_device
from scalegnn.hardware.limits import limit_threads
from scalegnn.options import (
    NOT_COMPARED,
    FitOptions,
    ModelOptions,
    SamplerOptions,
    SourceOptions,
    TrainerOptions,
    from_keywords,
    unknown_option,
)
from scalegnn.progress import say
from scalegnn.sampling.protocol import Sampler
from scalegnn.training.result import jsonable
from scalegnn.training.weights import lazy_weights

_OBJECTS = ("model", "sampler", "loss", "metrics", "nprocs")
# A run that spent more of its time on compiling kernels is made again, now that they are cached.
_MOST_COMPILING = 0.05


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a comparison. `comparison` has the rows that were finished."""

    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        self.comparison = comparison


def _check(settings: Mapping[str, object]) -> None:
    """Now, and not after the variants before it have run."""
    groups = {group: [one.name for one in fields(group)] for group in (SourceOptions, TrainerOptions, FitOptions)}
    known = [*_OBJECTS, *(name for names in groups.values() for name in names)]
    for name in settings.keys() - known:
        raise unknown_option(name, known)
    for group, names in groups.items():
        chosen = from_keywords(group, {name: settings[name] for name in names if name in settings})
        for name in (name for name in NOT_COMPARED if name in names and getattr(chosen, name) != getattr(group, name)):
            raise OptionError(f"A comparison scores several runs and keeps none, so `{name}` does not apply.")
    if "model" in settings and not isinstance(settings["model"], nn.Module):
        raise OptionError(f"The model must be a torch.nn.Module, not a {type(settings['model']).__name__}.")
    if settings.get("nprocs") is not None:
        whole_number("nprocs", settings["nprocs"], 1)


def _outcome(job: bytes) -> JsonObject:
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        answer = Path(scratch, "outcome.json")
        done = subprocess.run(
            [sys.executable, "-m", "scalegnn.comparison.worker", answer],
            input=job,
            capture_output=True,
            env=os.environ | {"SCALEGNN_HOME": scratch, "SCALEGNN_SPILL": scratch},
        )
        if answer.exists():
            return dict(json.loads(answer.read_text()))
    if done.returncode == -getattr(signal, "SIGKILL", 9):
        return {"status": "out of memory", "note": "The process was killed, as the system does when memory runs out."}
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return {"status": "failed", "note": last or f"The process ended with {done.returncode}."}


def _described(value: object) -> object:
    if isinstance(value, SamplerOptions):
        return sampler_name(value)
    return repr(value) if isinstance(value, Sampler) else jsonable(value)


def _run(graph: GraphData, variant: Variant, baseline: Settings) -> tuple[Row, str | None]:
    """Its row, and the name of its metric."""
    changes = {name: _described(value) for name, value in variant.changes.items()}
    row = Row(name=variant.name, technique=variant.technique, changes=changes, status="skipped")
    if variant.obstacle:
        return replace(row, note=variant.obstacle), None
    job = pickle.dumps(sys.path) + dumps((graph, variant.settings(baseline)))
    outcome = _outcome(job)
    if outcome["status"] == "ok" and outcome["result"]["compiling_share"] > _MOST_COMPILING:
        outcome = _outcome(job)
    if outcome["status"] != "ok":
        return replace(row, **outcome), None
    return row._measured(outcome["result"], variant.remark), outcome["result"]["metric"]


def compare(
    graph: object,
    model: nn.Module | None = None,
    *,
    variants: Sequence[str] | Mapping[str, Mapping[str, object]] | None = None,
    **options: Any,
) -> Comparison:
    """Train a baseline and each variant of it, one after another, each in a process of its own.

    A variant that runs out of memory, or does not apply, is a row that says so. The model does not change.
    After Ctrl-C the finished rows are printed, and the KeyboardInterrupt has them as its `comparison`.

    Args:
        graph: anything that `scalegnn.load` takes.
        model: by default, the command line's GraphSAGE. Every run starts from its weights.
        variants: by default all: precision, coo, fp16-features, preaggregate, sgc, sign, labor, cluster, saint,
            full, ranks, streamed and coarsened. Or some of those, or of their techniques. Or your own, as a dict of
            names and the options that each changes, which may include `model` and `nprocs`.
        options: the baseline's: those of `load`, the Trainer and `fit`, and `nprocs`. By default it takes 10 epochs.
    """
    try:
        return run_comparison(graph, model, variants, options)
    except Interrupted as stop:
        say(str(stop.comparison))
        raise


def run_comparison(
    graph: Any,
    model: nn.Module | None,
    variants: Sequence[str] | Mapping[str, Mapping[str, object]] | None,
    options: JsonObject,
) -> Comparison:
    """`compare`, for a caller that shows the rows of an interrupted comparison in its own way."""
    if ranks.world_size() > 1:
        raise OptionError("`compare` starts its own processes. Run it without torchrun.")
    if isinstance(graph, nn.Module):
        raise OptionError("`compare` takes the graph first: compare(graph, model).")
    _check(options | ({} if model is None else {"model": model}))
    graph = load_data(
        graph, **{one.name: options.pop(one.name) for one in fields(SourceOptions) if one.name in options}
    )
    inputs = with_embeddings(graph, TrainerOptions(node_embeddings=options.get("node_embeddings")).node_embeddings)
    check_trainable(inputs, needs_features=model is None)
    if model is None:
        model = build_model(
            ModelOptions(), inputs_of(ModelOptions(), inputs), outputs_of(ModelOptions(), graph), options.get("seed", 0)
        )
    baseline = options | {"model": copy_on_cpu(model)}
    if lazy_weights(model):  # make them now, or each run would start from others
        with torch.random.fork_rng(devices=[]), suppress(OptionError):
            torch.default_generator.manual_seed(options.get("seed", 0))
            fit_of(baseline["model"], inputs)
    chosen = [Variant("baseline"), *chosen_variants(variants, graph, baseline)]
    for one in chosen:
        _check(one.changes)
    device = choose_device(options.get("device", "auto"), model)
    found = Comparison(graph=graph.name, hardware=_hardware(device), metric=None, rows=())
    try:
        for number, one in enumerate(chosen, 1):
            if not one.obstacle and not options.get("quiet"):
                say(f"Running {one.name} ({number} of {len(chosen)})")
            row, metric = _run(graph, one, baseline)
            if number == 1 and row.status == "refused":
                raise OptionError(row.note)
            found = replace(found, metric=found.metric or metric, rows=(*found.rows, row))
    except KeyboardInterrupt:
        if not found.rows:
            raise
        say(f"Stopped after {len(found.rows)} of {len(chosen)} variants.")
        raise Interrupted(found) from None
    return found


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    limit_threads()
    threads = torch.get_num_threads()
    return f"{device.type.upper()}, {threads} {'thread' if threads == 1 else 'threads'}"
