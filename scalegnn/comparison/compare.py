"""`scalegnn.compare`."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scalegnn import ranks
from scalegnn.checks import whole_number
from scalegnn.comparison.results import Comparison
from scalegnn.comparison.rows import Row, measured
from scalegnn.comparison.settings import described, settings_in_words
from scalegnn.comparison.variants import Settings, Variant, chosen_variants, simple_variants
from scalegnn.datasets.sources import load_data
from scalegnn.distributed.pickling import dumps
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject, spill_folder
from scalegnn.graph.data import GraphData
from scalegnn.hardware.devices import choose_device
from scalegnn.hardware.limits import limit_threads
from scalegnn.options import (
    NOT_COMPARED,
    ExperimentOptions,
    FitOptions,
    SourceOptions,
    TrainerOptions,
    from_keywords,
    take,
    unknown_option,
)
from scalegnn.progress import say, warn
from scalegnn.training.own_model import Builder
from scalegnn.training.seeds import SAME_WEIGHTS, check_model, model_of_seed, shares_weights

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
    if "model" in settings:
        check_model(settings["model"])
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


def _run(graph: GraphData, variant: Variant, baseline: Settings) -> JsonObject:
    settings = variant.settings(baseline)
    if not isinstance(settings["model"], nn.Module):
        settings["model"] = model_of_seed(settings["model"], graph, settings)
    job = pickle.dumps(sys.path) + dumps((graph, settings))
    outcome = _outcome(job)
    if outcome["status"] == "ok" and outcome["result"]["compiling_share"] > _MOST_COMPILING:
        outcome = _outcome(job)
    return outcome


def _row(
    graph: GraphData, seeds: Sequence[tuple[Variant, Settings]], first: Row | None
) -> tuple[Row, JsonObject | None]:
    """From a variant and the baseline as they are for each seed. It also returns the first seed's result."""
    variant = seeds[0][0]
    changes = {name: described(value) for name, value in variant.changes.items()}
    row = Row(name=variant.name, technique=variant.technique, changes=changes, status="skipped")
    if variant.obstacle:
        return replace(row, note=variant.obstacle), None
    results: list[JsonObject] = []
    for one, baseline in seeds:
        if (outcome := _run(graph, one, baseline))["status"] != "ok":
            when = f"With seed {baseline['seed']}: " if results else ""
            return replace(row, status=outcome["status"], note=when + outcome["note"]), None
        results.append(outcome["result"])
    return measured(row, results, variant.remark, first), results[0]


def compare(
    graph: object,
    model: nn.Module | Builder | None = None,
    *,
    variants: Sequence[str] | Mapping[str, Mapping[str, object]] | None = None,
    seeds: int = 1,
    baselines: bool = False,
    **options: Any,
) -> Comparison:
    """Train a baseline and each variant of it, one after another, each run in a process of its own.

    A variant that runs out of memory, or does not apply, is a row that says so. The model does not change.
    After Ctrl-C the finished rows are printed, and the KeyboardInterrupt has them as its `comparison`.

    Args:
        graph: anything that `scalegnn.load` takes.
        model: a module, from whose weights every run starts; or a function that takes the Graph and returns one,
            which is called for each seed. By default, the command line's GraphSAGE.
        variants: by default all: precision, coo, fp16-features, preaggregate, sgc, sign, labor, cluster, saint,
            full, ranks, streamed and coarsened. Or some of those, or of their techniques. Or your own, as a dict of
            names and the options that each changes, which may include `model` and `nprocs`.
        seeds: how often to run each variant. It takes several to call one better than the baseline.
        baselines: add rows for an MLP on the features alone, and for label propagation.
        **options: the baseline's: those of `load`, the Trainer and `fit`, and `nprocs`. By default each variant takes
            10 epochs. With `max_seconds`, each gets that much time instead, its preprocessing included.
    """
    if isinstance(graph, nn.Module):
        raise OptionError("`compare` takes the graph first: compare(graph, model).")
    repeats = ExperimentOptions(seeds=seeds, baselines=baselines)
    _check(options | ({} if model is None else {"model": model}))
    data = load_data(graph, **take(options, SourceOptions))
    if seeds != 1 and shares_weights(model):
        warn(SAME_WEIGHTS)
    try:
        return run_comparison(data, partial(model_of_seed, model, data), variants, options, repeats)
    except Interrupted as stop:
        say(str(stop.comparison))
        raise


def run_comparison(
    graph: GraphData,
    model_for: Callable[[Settings], nn.Module],
    variants: Sequence[str] | Mapping[str, Mapping[str, object]] | None,
    options: Settings,
    repeats: ExperimentOptions,
) -> Comparison:
    """`compare`, for a caller that shows the rows of an interrupted comparison in its own way.

    `model_for` makes the baseline's model from the options of one seed.
    """
    if ranks.world_size() > 1:
        raise OptionError("`compare` starts its own processes. Run it without torchrun.")
    seeds, by_seed = repeats.seeds_from(options.get("seed", TrainerOptions.seed)), []
    for seed in seeds:
        baseline: Settings = {**options, "seed": seed}
        baseline["model"] = model_for(baseline)
        chosen = [Variant("baseline"), *chosen_variants(variants, graph, baseline)]
        chosen += simple_variants(graph, baseline) if repeats.baselines else ()
        by_seed.append([(one, baseline) for one in chosen])
    for one in chosen:
        _check(one.changes)
        if "seed" in one.changes and len(seeds) > 1:
            raise OptionError(f"All rows share their seeds, so give `seed` to `compare`, and not to {one.name!r}.")
    hardware = _hardware(choose_device(options.get("device", "auto"), baseline["model"]))
    found = Comparison(graph=graph.name, hardware=hardware, metric=None, seeds=tuple(seeds), settings={}, rows=())
    try:
        for number, (one, *each_seed) in enumerate(zip(chosen, *by_seed, strict=True), 1):
            if not one.obstacle and not options.get("quiet"):
                say(f"Running {one.name} ({number} of {len(chosen)})")
            row, result = _row(graph, each_seed, found.rows[0] if found.rows else None)
            if number == 1:
                if row.status == "refused":
                    raise OptionError(row.note)
                config = result["config"] if result else None
                found = replace(found, settings=settings_in_words(graph, one.settings(baseline), config))
            found = replace(found, metric=result["metric"] if result else found.metric, rows=(*found.rows, row))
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
