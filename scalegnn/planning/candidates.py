"""The configurations that a plan compares."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from scalegnn.algorithms.inputs import StoredFeatures
from scalegnn.errors import OptionError
from scalegnn.options import default_fanout
from scalegnn.planning import memory
from scalegnn.planning.choices import fit_to
from scalegnn.planning.machines import Machine
from scalegnn.planning.timing import epoch_seconds, mapped_bytes
from scalegnn.planning.work import Work
from scalegnn.sampling import Cluster, Full, Labor, Neighbor, Saint
from scalegnn.sampling.named import name_of
from scalegnn.sampling.protocol import Sampler


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One configuration's figures. Private memory is that of all processes, and an epoch leaves out validation."""

    name: str
    fits: bool
    config: dict[str, Any]  # the choices that a Trainer would make or be given
    peak_private_bytes: int
    peak_device_bytes: int
    least_private_bytes: int  # the smallest `memory` that it accepts, with these micro-batches
    epoch_seconds: float
    steps: int  # in an epoch
    bottleneck: str
    problem: str | None  # why it does not fit

    @property
    def is_sound(self) -> bool:
        """It fits, and not by micro-batches that each compute much of the whole graph again."""
        return self.fits and (self.config["accumulate"] == 1 or self.config["sampler"] != "full")


@dataclass(frozen=True)
class Option:
    work: Work
    name: str = "as asked"
    changes: dict[str, str | bool] = field(default_factory=dict)  # as flags
    reasons: tuple[str, ...] = ()
    same_steps: bool = True  # so that its epoch compares with the one asked for

    def then(self, work: Work, reason: str, **changes: str | bool) -> "Option":
        changes = self.changes | changes
        name = ", ".join(_named(option, value) for option, value in changes.items())
        return replace(self, work=work, name=name, changes=changes, reasons=(*self.reasons, reason))


def _named(option: str, value: str | bool) -> str:
    if option == "feature_format":
        return f"{value} features"
    return value if isinstance(value, str) else option


def judge(option: Option, machine: Machine, held: int, *, evaluates: bool) -> Candidate:
    work = option.work
    fitted = fit_to(work, machine, held)
    setup = fitted.setup
    private = memory.peak_host_bytes(work, machine, setup, held, evaluates=evaluates)
    seconds, bottleneck = epoch_seconds(work, machine, setup, fitted.least_host_bytes)
    config = {"device": machine.kind, "sampler": name_of(work.run.sampler), **vars(setup)}
    return Candidate(
        name=option.name,
        fits=fitted.problem is None,
        config=config | {"preaggregate": work.run.options.preaggregate} | option.changes,
        peak_private_bytes=machine.processes * private,
        peak_device_bytes=memory.peak_device_bytes(work, machine, setup, evaluates=evaluates),
        least_private_bytes=machine.processes * fitted.least_host_bytes,
        epoch_seconds=seconds,
        steps=work.batches(setup.accumulate * machine.processes).steps if work.run.program.trains else 0,
        bottleneck="memory" if fitted.problem else bottleneck,
        problem=fitted.problem,
    )


def _samplers(asked: Option) -> Iterator[Option]:
    work = asked.work
    sampler, depth = work.run.sampler, work.run.program.depth
    if work.run.program.blocks == 0:
        return
    if isinstance(sampler, Neighbor) and not sampler.weighted:
        labor = work.variant(Labor(sampler.fanout, batch_size=sampler.batch_size))
        yield asked.then(labor, "LABOR has the same fan-outs, and reads fewer nodes.", sampler="labor")
    others: dict[str, Sampler] = {}
    if not isinstance(sampler, Neighbor | Labor):
        others["Neighbour sampling bounds a step's size, whatever the graph's."] = Neighbor(default_fanout(depth))
    if not work.buffer_bytes:
        if work.run.graph.links is None:
            others["ClusterGCN's steps are the cheapest."] = Cluster()
            others["GraphSAINT's steps do not grow with the model's depth."] = Saint()
        others["The whole graph fits, so nothing needs sampling."] = Full()
    for reason, other in others.items():
        if type(other) is not type(sampler):
            variant = work.variant(other, draws=isinstance(other, Neighbor | Full))
            yield replace(asked.then(variant, reason, sampler=name_of(other)), same_steps=False)


def alternatives(asked: Option) -> Iterator[Option]:
    """Other samplers; and each that keeps the steps, with the input layer aggregated once where that is exact."""
    options = [asked, *_samplers(asked)]
    yield from options[1:]
    if asked.work.run.options.exclude_edges:
        return
    if asked.work.run.program.blocks and not asked.work.run.program.is_preaggregated and not asked.work.buffer_bytes:
        reason = "Aggregating the input layer once is exact, and takes a hop out of every batch."
        with suppress(OptionError):
            for option in options:
                if option.same_steps or isinstance(option.work.run.sampler, Neighbor):
                    yield option.then(option.work.variant(preaggregate=True), reason, preaggregate=True)


def lower_precision(option: Option, machine: Machine, found: Candidate) -> Iterator[Option]:
    work = option.work
    if work.run.program.trains and (best := machine.precisions[-1]) != found.config["precision"]:
        reason = f"The device has {best} arithmetic. Weights and evaluation stay in fp32."
        yield option.then(work.variant(precision=best), reason, precision=best)


def narrower_features(option: Option, machine: Machine, found: Candidate) -> Iterator[Option]:
    work = option.work
    cramped = found.config["placement"] == "cached" or mapped_bytes(work) > machine.cache_bytes
    if (
        cramped
        and not work.buffer_bytes
        and work.counts.feature_bytes == 4 * work.counts.nodes * work.run.graph.num_features
        and any(isinstance(table, StoredFeatures) for table in work.run.program.input)
    ):
        work = work.variant()
        work.counts = replace(
            work.counts, feature_bytes=work.counts.feature_bytes // 2, row_bytes=work.counts.row_bytes // 2
        )
        yield option.then(work, "In fp16, twice as many feature rows stay in memory.", feature_format="fp16")
