"""Settling what the user left open: from the checkpoint, or from the planner on rank 0."""

from dataclasses import replace

from scalegnn import ranks
from scalegnn.algorithms.fitting import STOCK_CLASSES
from scalegnn.distributed.world import World
from scalegnn.engine.run import Run
from scalegnn.options import SamplerOptions
from scalegnn.planning.choices import automatic, checked, fit_to
from scalegnn.planning.machines import Machine, this_machine
from scalegnn.planning.work import Work
from scalegnn.sampling import Neighbor
from scalegnn.sampling.named import build_sampler, name_of
from scalegnn.training.identity import RUNS_WHOLE, choices_of
from scalegnn.training.serialization import State


def _machine(run: Run, world: World) -> Machine:
    return this_machine(run.device, world.size, ranks.local_size())


def _with_choices(run: Run, chosen: State, world: World) -> Run:
    """Placement and micro-batches carry over only to the same kind of machine."""
    options, sampler = run.options, None
    if options.auto and run.sampler_is_free and chosen["sampler"] != name_of(run.sampler):
        assert isinstance(run.sampler, Neighbor)
        asked = SamplerOptions(sampler=chosen["sampler"])
        if asked.sampler != "full":
            asked = replace(asked, fanout=tuple(run.sampler.fanout), batch_size=run.sampler.batch_size)
        sampler = build_sampler(asked, run.program.depth)
    options = replace(options, precision=options.precision or chosen["precision"])
    if (chosen["device"], chosen["ranks"]) == (run.device.type, world.size):
        if not (options.placement or options.memory or options.device_memory):  # a new budget is free to change it
            options = replace(options, placement=chosen["placement"])
        run = replace(run, setup=replace(run.setup, accumulate=chosen["accumulate"]))
    return run.variant(sampler, options)


def must_resume_whole(run: Run, saved: State | None) -> bool:
    """Samples and degrees differ when a model runs whole, so a run that began so goes on so.

    A checkpoint that does not say was written when only the stock classes ran block by block.
    """
    if saved is None or run.program.whole_model or not run.program.trains:
        return False
    return saved["identity"]["model"].get(RUNS_WHOLE, type(run.model) not in STOCK_CLASSES)


def with_sampler_and_precision(run: Run, world: World, saved: State | None) -> Run:
    if saved:
        return _with_choices(run, saved["choices"], world)
    if not run.options.auto:
        return run
    picked = automatic(Work(run), _machine(run, world)).run if world.rank == 0 else run
    chosen = world.first(choices_of(picked, 1, 0))
    return picked if world.rank == 0 else _with_choices(run, chosen, world)


def fitted_to_machine(run: Run, world: World) -> tuple[Run, int | None]:
    """With its placement and micro-batches; and the bytes that this rank's budget has to spare, if there is one."""
    fitted, budget = fit_to(Work(run), _machine(run, world)), run.options.memory
    return replace(run, setup=checked(fitted)), budget and budget // ranks.local_size() - fitted.least_host_bytes
