"""`scalegnn.compare`."""

import copy
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from scalegnn import ranks
from scalegnn.algorithms.models import build_model
from scalegnn.comparison.results import Comparison, Row
from scalegnn.comparison.variants import Variant, usual_variants
from scalegnn.datasets.sources import load
from scalegnn.errors import OptionError
from scalegnn.files import spill_folder
from scalegnn.graph.graph import Graph
from scalegnn.hardware.devices import choose_device
from scalegnn.hardware.limits import allowed_cores
from scalegnn.options import FitOptions, ModelOptions, SourceOptions, TrainerOptions, fields, from_keywords, unknown
from scalegnn.planning.workload import check_trainable
from scalegnn.progress import say

_EPOCHS = 10
_OBJECTS = ("model", "sampler", "loss", "metrics", "nprocs")
_ONE_RUN_ONLY = ("checkpoint", "resume", "overwrite", "tensorboard")


def _check(settings: Mapping[str, Any]) -> None:
    """Now, and not after the variants before it have run."""
    groups = {group: [one.name for one in fields(group)] for group in (SourceOptions, TrainerOptions, FitOptions)}
    known = [*_OBJECTS, *(name for names in groups.values() for name in names)]
    for name, value in settings.items():
        if name not in known:
            raise unknown("option", name, known)
        if (name in _ONE_RUN_ONLY and value) or (name == "eval" and not value):
            raise OptionError(f"A comparison scores several runs and keeps none, so `{name}` does not apply.")
    for group, names in groups.items():
        from_keywords(group, {name: settings[name] for name in names if name in settings})


def _run(graph: Graph, variant: Variant, settings: dict[str, Any]) -> tuple[Row, str | None]:
    """Its row, and the name of its metric."""
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        answer, job = Path(scratch, "outcome.json"), pickle.dumps(sys.path) + cloudpickle.dumps((graph, settings))
        done = subprocess.run(
            [sys.executable, "-m", "scalegnn.comparison.worker", answer],
            input=job,
            capture_output=True,
            env=os.environ | {"SCALEGNN_HOME": scratch, "SCALEGNN_SPILL": scratch},
        )
        if answer.exists():
            outcome = json.loads(answer.read_text())
        elif done.returncode == -getattr(signal, "SIGKILL", 9):
            outcome = {
                "status": "out of memory",
                "note": "The process was killed, as the system does when memory runs out.",
            }
        else:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            outcome = {"status": "failed", "note": last or f"The process ended with {done.returncode}."}
    if outcome["status"] != "ok":
        return Row(name=variant.name, technique=variant.technique, **outcome), None
    return Row._of(variant.name, variant.technique, outcome["result"]), outcome["result"]["metric"]


def compare(
    graph: Any,
    model: nn.Module | None = None,
    *,
    variants: Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> Comparison:
    """Train a baseline and each variant of it, one after another, each in a process of its own.

    A variant that runs out of memory, or does not apply, is a row that says so. The model does not change.

    Args:
        graph: anything that `scalegnn.load` takes.
        model: by default, the command line's GraphSAGE. Every run starts from its weights.
        variants: by default all: precision, coo, fp16, preaggregate, sgc, sign, labor, cluster, saint, full, ranks,
            streamed and coarsened. Or some of those, or of their techniques. Or your own, as a dict of names and
            the options that each changes, which may include `model` and `nprocs`.
        options: the baseline's: those of `load`, the Trainer and `fit`. Without a length, it takes 10 epochs.
    """
    if ranks.world_size() > 1:
        raise OptionError("`compare` starts its own processes. Run it without torchrun.")
    _check(options)
    graph = load(graph, **{one.name: options.pop(one.name) for one in fields(SourceOptions) if one.name in options})
    check_trainable(graph, needs_features=model is None)
    if not isinstance(model, nn.Module | None):
        raise OptionError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    model = build_model(ModelOptions(), graph.num_features, graph.num_classes) if model is None else model
    length = {} if options.get("epochs") or options.get("max_steps") else {"epochs": _EPOCHS}
    settings, device = options | length | {"model": copy.deepcopy(model).cpu()}, options.get("device", "auto")
    if isinstance(variants, Mapping):
        chosen = [Variant(str(name), "your own", dict(changes)) for name, changes in variants.items()]
    else:
        chosen = list(usual_variants(graph, model, device, settings))
        wanted = variants.split(",") if isinstance(variants, str) else variants
        known = dict.fromkeys(name for one in chosen for name in (one.name, one.technique))
        for name in set(wanted or ()) - set(known):
            raise unknown("variant", name, known)
        chosen = [one for one in chosen if wanted is None or one.name in wanted or one.technique in wanted]
    for one in chosen:
        _check(one.changes)
    rows, metrics = [], []
    for number, one in enumerate([Variant("baseline", "-"), *chosen], 1):
        if one.obstacle:
            rows.append(Row(name=one.name, technique=one.technique, status="skipped", note=one.obstacle))
            continue
        if not options.get("quiet"):
            say(f"Running {one.name} ({number} of {len(chosen) + 1})")
        row, metric = _run(graph, one, settings | one.changes)
        if number == 1 and row.status == "refused":
            raise OptionError(row.note)
        rows.append(row)
        metrics += [metric] if metric else []
    used = choose_device(device, model)
    hardware = (
        torch.cuda.get_device_name(used) if used.type == "cuda" else f"{used.type.upper()}, {allowed_cores()} cores"
    )
    return Comparison(graph=graph.name, hardware=hardware, metric=(*metrics, "score")[0], rows=tuple(rows))
