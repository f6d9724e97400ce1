"""`scalegnn.plan`."""

import dataclasses
import shlex
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn

from scalegnn.algorithms.models import build_model, describe_model, inputs_of, outputs_of
from scalegnn.checks import whole_number
from scalegnn.datasets.sources import load_data
from scalegnn.display import html_lines, html_table, text_table
from scalegnn.embeddings.features import with_embeddings
from scalegnn.engine.run import build_run, check_trainable
from scalegnn.engine.setup import Setup
from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.hardware.devices import choose_device
from scalegnn.hardware.limits import limit_threads
from scalegnn.hardware.memory import release_idle
from scalegnn.options import (
    CountOptions,
    ModelOptions,
    SourceOptions,
    TrainerOptions,
    as_flags,
    changed,
    documented,
    from_keywords,
)
from scalegnn.planning import memory
from scalegnn.planning.advice import advice, smallest_hardware
from scalegnn.planning.candidates import Candidate, Option, alternatives, judge, lower_precision, narrower_features
from scalegnn.planning.choices import WORTH_IT, automatic
from scalegnn.planning.counts import imagined
from scalegnn.planning.machines import Machine, named_machine, shared, this_machine
from scalegnn.planning.rehearsal import rehearsed_epoch
from scalegnn.planning.work import Work
from scalegnn.progress import format_bytes
from scalegnn.sampling.estimates import Counts
from scalegnn.sampling.named import flags_of


@dataclass(frozen=True, kw_only=True)
class Recommendation(Candidate):
    reasons: tuple[str, ...]
    command: str | None  # None if the command line cannot build the model or sampler


@dataclass(frozen=True, kw_only=True)
class Plan(Candidate):
    """What `scalegnn.plan` returns. It prints as a table, and `to_dict()` gives it as JSON values.

    Attributes:
        fits: whether the run fits as you asked for it.
        problem: why it does not fit, or None.
        config: the choices that the Trainer would make or be given.
        peak_private_bytes: the peak of private memory, for all processes together.
        peak_device_bytes: the peak of memory on a GPU.
        least_private_bytes: the smallest `memory` that the run accepts with these micro-batches.
        epoch_seconds: the time of an epoch, without validation.
        steps: the steps in an epoch.
        bottleneck: what takes most of that time.
        hardware: the machine that the plan is for.
        estimated: True unless the plan is for a real graph on this machine's CPU.
        candidates: other ways to run it, each with a `name` and the fields from `fits` to `bottleneck`.
        recommended: the fastest candidate that takes the same steps, with its `reasons` and its `command`. It is None
            if nothing fits.
        advice: sentences that say when more memory, more GPUs, remote storage or coarsening would help.
        smallest_hardware: the smallest machine that would do.
    """

    hardware: str
    estimated: bool
    candidates: tuple[Candidate, ...]
    recommended: Recommendation | None
    advice: tuple[str, ...]
    smallest_hardware: str

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _table(self) -> list[tuple[str, ...]]:
        epoch = "epoch (estimate)" if self.estimated else "epoch"
        rows: list[tuple[str, ...]] = [(f"On {self.hardware}", "fits", "host", "device", epoch, "steps", "bottleneck")]
        for one in self.candidates:
            fits = "yes" if one.fits else "no"
            if one.fits and one.config["accumulate"] > 1:
                fits = f"in {one.config['accumulate']} micro-batches"
            host, device = format_bytes(one.peak_private_bytes), "-"
            if one.peak_device_bytes:
                device = f"{format_bytes(one.peak_device_bytes)} ({one.config['placement']})"
            seconds = f"{one.epoch_seconds:,.0f} s" if one.epoch_seconds >= 100 else f"{one.epoch_seconds:.2g} s"
            rows.append((one.name, fits, host, device, seconds, f"{one.steps:,}", one.bottleneck))
        return rows

    def __repr__(self) -> str:
        return "\n".join([text_table(self._table()), "", *self._lines()])

    def _repr_html_(self) -> str:
        return html_table(self._table()) + html_lines(self._lines())

    def _lines(self) -> list[str]:
        lines = [] if self.fits else [f"As asked: {self.problem}"]
        if best := self.recommended:
            lines += [f"Recommended: {best.name}", *(f"  {line}" for line in (*best.reasons, best.command) if line)]
        return [*lines, *self.advice, f"Smallest hardware: {self.smallest_hardware}."]


def plan(
    graph: object = None,
    model: nn.Module | None = None,
    *,
    sampler: object = None,
    hardware: str | None = None,
    nprocs: int | None = None,
    eval: bool = True,
    **options: Any,
) -> Plan:
    """Estimate a run's memory and time without training it, and say what would be better.

    On a real graph and this machine's CPU, it times about two seconds of steps on a copy of the model. Your model
    does not change.

    Args:
        graph: anything that `scalegnn.load` takes. Without one, give its counts, which are listed below.
        model: a module, as for the Trainer. By default it is the command line's GraphSAGE.
        sampler: as for the Trainer.
        hardware: T4, L4, A10, A100, A100-80GB or H100, or several as in "4xA100". By default it is this machine.
        nprocs: the number of processes on this machine.
        eval: whether the peak of memory includes validation and testing.

    It also takes the options of the Trainer and of `scalegnn.load`, and these counts:"""
    if isinstance(graph, nn.Module):
        raise OptionError("`plan` takes the graph first: plan(graph, model), or plan(model=model, nodes=...).")
    given = CountOptions(**{field.name: options.pop(field.name, None) for field in fields(CountOptions)})
    loading = SourceOptions(**{one.name: options.pop(one.name) for one in fields(SourceOptions) if one.name in options})
    chosen = from_keywords(TrainerOptions, options)
    found, counts = graph_or_counts(graph, given, loading, coarsens=chosen.coarsen is not None)
    if model is None:
        check_trainable(inputs := with_embeddings(found, chosen.node_embeddings), needs_features=True)
        model = build_model(ModelOptions(), inputs_of(ModelOptions(), inputs), outputs_of(ModelOptions(), found))
    return make_plan(Work(build_run(model, found, chosen, sampler), counts), hardware, nprocs, evaluates=eval)


plan.__doc__ = (plan.__doc__ or "") + documented(CountOptions)


def _is_default(name: str, value: object) -> bool:
    default = getattr(SourceOptions, name)
    return value is default or (isinstance(value, float) and value == default)  # a split may be an array


def graph_or_counts(
    source: object, given: CountOptions, options: SourceOptions, *, coarsens: bool
) -> tuple[GraphData, Counts | None]:
    loading = {name: value for name, value in vars(options).items() if not _is_default(name, value)}
    if source is not None and changed(given):
        raise OptionError(f"Give a graph or its counts, not both. Leave out `{next(iter(changed(given)))}`.")
    if source is not None:
        return load_data(source, **loading), None
    if coarsens:
        raise OptionError("`coarsen` makes another graph to train on, which does not go with counts.")
    if others := loading.keys() - {"feature_format"}:
        raise OptionError(f"`{others.pop()}` is for loading a graph, and there are only counts. Leave it out.")
    graph, counts = imagined(given, loading.get("feature_format"))
    graph.origin = {"source": "SOURCE", **loading}
    return graph, counts


def make_plan(
    work: Work, hardware: str | None, nprocs: int | None, *, evaluates: bool, flags: dict[str, object] | None = None
) -> Plan:
    """`flags` are passed on to the recommended command. They hold `model` if that is the user's own."""
    limit_threads()
    if hardware is None:
        machine = this_machine(choose_device(work.run.options.device, work.run.model))
        machine = shared(machine, 1 if nprocs is None else whole_number("nprocs", nprocs, 1))
    elif work.run.options.device == "auto" and nprocs is None:
        machine = named_machine(hardware)
    else:
        raise OptionError("`device` and `nprocs` are for this machine, and `hardware` names another, as in 4xA100.")
    work = automatic(work, machine) if work.run.options.auto else work
    if work.run.program.trains:
        work.batches(1)
        torch.optim.Adam([torch.zeros(1)])  # it imports a large part of torch, which a run will hold too
    release_idle()
    held = memory.held_bytes(machine)
    options = [Option(work), *alternatives(Option(work))]
    found = [judge(option, machine, held, evaluates=evaluates) for option in options]
    best = _best(options, found)
    for refine in (lower_precision, narrower_features):
        for option in refine(options[best], machine, found[best]) if best is not None else ():
            options.append(option)
            found.append(judge(option, machine, held, evaluates=evaluates))
        best = _best(options, found)
    is_checked = machine.is_here and machine.kind == "cpu" and work.is_real
    setup = Setup(**{one.name: found[0].config[one.name] for one in fields(Setup)})
    if is_checked and machine.processes == 1 and (seconds := rehearsed_epoch(work.run, found[0], setup)):
        gain = seconds / found[0].epoch_seconds
        found = [dataclasses.replace(one, epoch_seconds=gain * one.epoch_seconds) for one in found]
        release_idle()
    recommended = None
    if best is not None:
        reasons = options[best].reasons or ("It fits, and no other choice with the same steps is clearly faster.",)
        recommended = Recommendation(
            **vars(found[best]), reasons=reasons, command=_command(options[best], machine, flags or {})
        )
    work, cpu = options[best or 0].work, this_machine(torch.device("cpu"))
    return Plan(
        **vars(found[0]),
        hardware=machine.name,
        estimated=not is_checked,
        candidates=tuple(found),
        recommended=recommended,
        advice=tuple(advice(work, machine, found[0], found[best or 0])),
        smallest_hardware=smallest_hardware(work, held - memory.held_bytes(machine) + memory.held_bytes(cpu), cpu),
    )


def _best(options: list[Option], found: list[Candidate]) -> int | None:
    """Epochs of different steps do not compare, so another kind of sampler wins only if ours cannot fit."""
    fitting = [k for k, one in enumerate(found) if one.is_sound] or [k for k, one in enumerate(found) if one.fits]
    from_seeds = [k for k in fitting if found[k].config["sampler"] == "neighbor"]
    pool = [k for k in fitting if options[k].same_steps] or from_seeds or fitting
    return min(pool, key=lambda k: found[k].epoch_seconds / WORTH_IT ** len(options[k].changes), default=None)


def _command(option: Option, machine: Machine, flags: dict[str, object]) -> str | None:
    work = option.work
    model = ModelOptions() if "model" in flags else describe_model(work.run.model, work.run.graph.num_features)
    sampler = flags_of(work.run.sampler)
    if model is None or sampler is None:
        return None
    origin, settings = dict(work.run.given.origin or {"source": "SOURCE"}), changed(work.run.options)
    if not all(isinstance(settings.get(name, ""), str) for name in ("optimizer", "scheduler", "coarsen", "decoder")):
        return None
    if smoothing := settings.pop("correct_and_smooth", None):
        settings |= {"correct_and_smooth": True, **smoothing}
    if work.run.program.needs_no_edges:
        sampler.pop("fanout", None)
    launch = {"nprocs": machine.processes} if machine.processes > 1 else {}
    network = changed(model)
    if work.run.given.links is not None:  # if no model is named, a link task chooses its own
        network = {"model": model.model} | network
    words = as_flags(network | sampler | settings | flags | launch | origin | option.changes | {"source": None})
    return shlex.join(["scalegnn", "train", origin["source"], *words])
