"""Choosing what the user left open."""

import math
from dataclasses import dataclass, replace

from scalegnn.algorithms.stage import widest
from scalegnn.engine.setup import MOST_MICRO_BATCHES, Setup
from scalegnn.errors import BudgetError, OptionError
from scalegnn.hardware.precision import check_precision
from scalegnn.hardware.workspace import least_room
from scalegnn.planning import memory
from scalegnn.planning.machines import Machine
from scalegnn.planning.memory import device_limit
from scalegnn.planning.timing import epoch_seconds
from scalegnn.planning.work import Work
from scalegnn.progress import format_bytes
from scalegnn.sampling import Full, Labor, Neighbor
from scalegnn.sampling.hubs import varies_with_hubs
from scalegnn.sampling.neighbor import FromItems

# The share of the device that training leaves free, for inference's chunks and for error.
_DEVICE_RESERVE = 0.15
# Another choice must promise this share of the time or less, since times are not exact.
WORTH_IT = 0.9


@dataclass(frozen=True)
class Fitted:
    setup: Setup
    problem: str | None = None  # why it does not fit
    least_host_bytes: int = 0


def _placed(work: Work, machine: Machine, setup: Setup) -> tuple[Setup, int]:
    """The best placement for these micro-batches, and the device memory that it cannot do without."""
    asked = work.run.options.placement or ("host" if machine.kind == "cpu" else None)
    if asked == "host" or not work.run.program.trains:
        return setup, 0
    room = (1 - _DEVICE_RESERVE) * device_limit(work, machine)
    possible = ["cached"] if work.buffer_bytes else ["device", "cached"]
    for placement in [asked] if asked else possible:
        setup = replace(setup, placement=placement)
        if (needed := memory.training_bytes(work, machine, setup)[1]) <= room:
            break
    if setup.placement == "cached" and not work.buffer_bytes:
        rows = int(max(0, room - needed) // max(1, work.node_bytes))
        setup = replace(setup, cached_rows=min(work.counts.nodes, rows))
    return setup, math.ceil(needed / (1 - _DEVICE_RESERVE))


def _surely_fits(work: Work, free: int) -> bool:
    """Whether a few messages for every edge, at every layer, are small beside what is free."""
    graph, width = work.run.graph, max(widest(work.run.model), work.run.graph.num_features)
    most = 64 * (graph.num_nodes + graph.num_edges) * width * work.run.program.depth
    if work.run.options.representation == "dense":
        most += 16 * graph.num_nodes**2
    return work.is_real and not work.buffer_bytes and 4 * most + 3 * work.embedding_bytes < free


def fit_to(work: Work, machine: Machine, held: int | None = None) -> Fitted:
    """The fewest micro-batches, and then the best placement, that stay within memory."""
    options = work.run.options
    setup = Setup(
        accumulate=min(options.accumulate or work.run.setup.accumulate, work.counts.splits["train"]),
        precision=options.precision or "fp32",
    )
    check_precision(setup.precision, machine.precisions, f"The {machine.kind.upper()} device of {machine.name}")
    if options.placement == "host" and machine.kind != "cpu":
        raise OptionError("A GPU computes on rows that lie on it. Use placement='cached', or device='cpu'.")
    if options.device_memory and (options.placement or machine.kind) in ("host", "cpu"):
        raise OptionError("`device_memory` is for a GPU, and this run is on the CPU. Use `memory`.")
    if options.placement == "device":
        work.run.graph.verify("placement='device'")
    if work.buffer_bytes:
        len(work.run.schedule)  # it loads the first window
    held = memory.held_bytes(machine) if held is None else held
    limit, room = (
        min(memory.budget(work, machine) or machine.host_bytes, machine.host_bytes),
        device_limit(work, machine),
    )
    if options.placement != "cached" and not options.memory and _surely_fits(work, min(limit - held, room)):
        on_device = work.run.program.trains and (options.placement == "device" or machine.kind != "cpu")
        return Fitted(
            replace(setup, placement="device" if on_device else "host"), None, held + least_room(work.counts.nodes)
        )

    tried = []
    while True:
        placed, device = _placed(work, machine, setup)
        host = memory.least_host_bytes(work, machine, placed, held)
        if host > limit and work.embedding_bytes:
            placed = replace(placed, mapped_embeddings=True)
            host = memory.least_host_bytes(work, machine, placed, held)
        if host <= limit and device <= room:
            return Fitted(placed, None, host)
        tried.append((host, device, placed))
        shares = setup.accumulate * machine.processes
        if options.accumulate or not work.run.program.trains or shares >= MOST_MICRO_BATCHES:
            break
        if work.batches(shares).size.seeds < 2:
            break
        if len(tried) > 1 and sum(tried[-1][:2]) - held > 0.99 * (sum(tried[-2][:2]) - held):
            break
        setup = replace(setup, accumulate=2 * setup.accumulate)
    host, device, placed = min(tried, key=lambda one: one[0] + one[1])
    is_the_step = device > room or memory.with_margin(held, least_room(work.counts.nodes)) < limit
    problem = _problem(work, machine, host, device, limit, is_the_step)
    return Fitted(placed, problem + _about_hubs(work, machine, placed, limit - held), host)


def _about_hubs(work: Work, machine: Machine, setup: Setup, spare: int) -> str:
    """Smaller batches do not help with one node's edges, so a refusal says what does."""
    if (hub := memory.evaluation_hub(work, machine)) and 2 * hub.bytes > spare:
        return f" {hub.describe()}: `eval_fanout` samples them instead."
    sampler = work.run.sampler
    if work.run.program.blocks != 0 and isinstance(sampler, FromItems) and varies_with_hubs(sampler.fanout):
        edges = max(block.edges for block in work.largest(setup.accumulate * machine.processes).blocks)
        return f" Smaller fan-outs would help too: with {list(sampler.fanout)}, a layer has up to {edges:,} edges."
    return ""


def _problem(work: Work, machine: Machine, host: int, device: int, limit: int, is_the_step: bool) -> str:
    options, on_host = work.run.options, host > limit
    name, budget = ("memory", options.memory) if on_host else ("device_memory", options.device_memory)
    needed, has = (
        (host * machine.neighbours, limit * machine.neighbours) if on_host else (device, device_limit(work, machine))
    )
    budget_binds = budget is not None and 0 <= budget - has < machine.neighbours
    # A little more than is needed now, so that the figure still holds for the next process.
    least = (
        f"{math.ceil(1.02 * needed / 2**24) * 16}MiB" if needed < 2**34 else f"{math.ceil(1.02 * needed / 2**30)}GiB"
    )
    is_full = isinstance(work.run.sampler, Full)
    helps = {
        f"raise `{name}`": budget_binds,
        "leave out `accumulate`": bool(options.accumulate),
        "leave out `placement`": options.placement == "device",
        "use the csr representation": options.representation not in (None, "csr"),
        "use neighbour sampling" if is_full else "make the batches or the model smaller": is_the_step,
        "use fewer processes": on_host and machine.neighbours > 1,
        "use a larger machine": not budget_binds,
    }
    where = "private memory" if on_host else "device memory"
    found = f"the budget of {format_bytes(has)} is too small" if budget_binds else f"{format_bytes(has)} is free"
    changes = ", or ".join(change for change, does in helps.items() if does)
    return f"This run needs at least {least} of {where}, and {found}. To go on, {changes}."


def checked(fitted: Fitted) -> Setup:
    if fitted.problem:
        raise BudgetError(fitted.problem)
    return fitted.setup


def _seconds(work: Work, machine: Machine) -> float:
    fitted = fit_to(work, machine)
    return math.inf if fitted.problem else epoch_seconds(work, machine, fitted.setup, fitted.least_host_bytes)[0]


def automatic(work: Work, machine: Machine) -> Work:
    """`auto=True`. Only samplers that take the same steps on the same seeds compete, so `epochs` keeps its meaning."""
    if not work.run.program.trains:
        return work
    if work.run.sampler_is_free and isinstance(sampler := work.run.sampler, Neighbor) and work.run.program.blocks != 0:
        others = [work.variant(Labor(sampler.fanout, batch_size=sampler.batch_size))]
        if work.counts.splits["train"] <= sampler.batch_size and not (work.buffer_bytes or work.run.graph.links):
            others.append(work.variant(Full()))
        best = min(others, key=lambda one: _seconds(one, machine))
        work = best if _seconds(best, machine) < WORTH_IT * _seconds(work, machine) else work
    if work.run.options.precision:
        return work
    # A GPU's best precision is assumed to be no slower. A CPU's bf16 must beat our own fp32 kernels.
    lower = work.variant(precision=machine.precisions[-1])
    if machine.kind == "cpu" and _seconds(lower, machine) > WORTH_IT * _seconds(work, machine):
        return work
    return lower
