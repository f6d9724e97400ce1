"""The peak memory of a run, on the host and on the device."""

import math
from itertools import accumulate

import torch

from scalegnn.algorithms.layerwise import LayerwiseExecutor
from scalegnn.algorithms.probes import evaluating
from scalegnn.algorithms.subgraph import SubgraphExecutor
from scalegnn.algorithms.tracing import StepSize
from scalegnn.hardware.memory import resident_bytes
from scalegnn.hardware.workspace import Limits, least_room
from scalegnn.kernels import buffers
from scalegnn.kernels.ledger import Ledger
from scalegnn.planning.machines import Machine
from scalegnn.planning.setup import Setup
from scalegnn.planning.workload import Workload

MIB = 2**20
# glibc maps a larger block anew each time.
REUSED_BYTES = 32 * MIB
# These were fitted on the configurations that benchmarks/planner.py marks so.
_NOT_YET_LOADED = 15 * MIB  # compiled kernels, and threads' heaps
_MALLOC_SLACK = 1.0  # what glibc keeps of the blocks that it reuses, over their peak
_SAMPLE_EDGE_BYTES, _SCANNED_BYTES = 16, 1
_CHUNK_COPIES, _ROW_ID_BYTES = 1.35, 48
# These two are assumed: they have not been measured on a GPU.
_CUDA_HOST_BYTES = 1200 * MIB  # half for the driver, and half for cuBLAS and Triton, which load later
_CUDA_SLACK = 1.4  # rounding in torch's allocator, and blocks that wait for another stream


def held_bytes(machine: Machine) -> int:
    """The process before its first step: this one, on any machine."""
    driver = _CUDA_HOST_BYTES // (1 + torch.cuda.is_initialized()) if machine.kind == "cuda" else 0
    return resident_bytes()[0] + _NOT_YET_LOADED + driver


def budget(work: Workload, machine: Machine) -> int | None:
    return work.options.memory and max(1, work.options.memory // machine.neighbours)


def table_row_bytes(work: Workload) -> int:
    """One node's rows of all that the input layer reads, on a device."""
    return sum(4 * work.graph.num_features if hop else work.counts.row_bytes for hop in work.table_hops)


def _on_host(ledger: Ledger) -> float:
    sizes = [change.size for change in ledger.changes if not change.pooled]
    fresh, reused = (max(accumulate(part), default=0) for part in (sizes, [s for s in sizes if abs(s) <= REUSED_BYTES]))
    return buffers.footprint([change for change in ledger.changes if change.pooled]) + fresh + _MALLOC_SLACK * reused


def _samples(work: Workload, parts: int) -> float:
    """Those made ahead, the one in use, and the sampler's temporaries."""
    batches = work.batches(parts)
    kept = parts * sum(4 * edges + 28 * targets for _, targets, edges in batches.size.blocks)
    if not batches.sampled:  # the whole graph, which is not copied
        return 0 if batches.size.is_whole else 3 * kept / parts
    temporary = (_SAMPLE_EDGE_BYTES * batches.sampled + _SCANNED_BYTES * batches.scanned) / parts
    return kept * (min(work.options.prefetch, batches.steps - 1) + 1) + temporary


def _fetched(work: Workload, parts: int) -> int:
    """The input rows of the steps that are on their way, as stored."""
    return (
        work.batches(parts).size.blocks[0][0] * table_row_bytes(work) * (work.options.prefetch + 2 if parts == 1 else 1)
    )


def training_bytes(work: Workload, machine: Machine, setup: Setup) -> tuple[int, int]:
    """What a step adds on the host, and what the run holds on the device. Weights come with Adam's and the best."""
    if not work.executor.trains:
        return 0, 0
    parts = setup.accumulate * machine.processes  # one of a buffer's two windows is held already
    ledger = work.ledger(work.batches(parts).size, halves=machine.kind == "cpu" and setup.precision == "bf16")
    samples = _samples(work, parts) / machine.processes + work.buffer_bytes * (machine.neighbours == 1) / 2
    if setup.placement == "host":
        return round(4 * work.parameter_bytes + samples + _on_host(ledger)), 0
    step = 5 * work.parameter_bytes + _CUDA_SLACK * (samples + ledger.peak_bytes)
    if setup.placement == "device":
        host, device = samples, step + work.counts.edge_bytes + work.counts.nodes * table_row_bytes(work)
    else:
        fetched = _fetched(work, parts)
        widened = 4 * work.graph.num_features * len(work.table_hops) / max(1, table_row_bytes(work))
        step += work.counts.edge_bytes * (work.options.prefetch + 1) * work.batches(parts).size.is_whole
        host = samples + 2 * fetched + 4 * work.counts.nodes  # pinned buffers come in powers of two
        device = step + _CUDA_SLACK * fetched * (1 + widened) + setup.cached_rows * table_row_bytes(work)
    return round(host + device * (machine.kind != "cuda")), round(device)


def _kept_widths(work: Workload, executor: LayerwiseExecutor, part: str) -> list[int]:
    """The floats that inference keeps of each source of each layer."""
    features, widths = work.graph.features, []
    with evaluating(executor):
        for number, size in enumerate(work.inference(part)):
            width = executor.model.hidden_channels if number else work.graph.num_features
            stage = executor.stage(number, size if number else executor.input_size(size, features))[0]
            if number == 0 and (executor.tables or (stage.project is None and executor.reads_in_place(features))):
                width = 0
            elif stage.project is not None:
                device = next(executor.parameters()).device
                width = sum(x.shape[1] for x in stage.project(torch.zeros(1, width, device=device)))
            widths.append(width)
    return widths


def _matrices(work: Workload, part: str) -> list[list[int]]:
    """The bytes of the matrices that exist together, at each stage of inference, the oldest first."""
    executor, counts = work.executor, work.counts
    scores = [4 * counts.nodes * work.outputs]
    if not executor.trains:
        return [scores * 2]
    smoothing = [scores * 3] if part == "all" else []
    out = 4 * counts.splits.get(part, counts.nodes) * work.outputs
    if not isinstance(executor, LayerwiseExecutor):
        return [[out], *smoothing]
    sizes = work.inference(part)
    kept = [4 * size[0] * width for size, width in zip(sizes, _kept_widths(work, executor, part), strict=True)]
    last = 4 * sizes[-1][1] * executor.model.hidden_channels if executor.has_head else out
    stages = [[kept[k], (*kept[1:], last)[k]] for k in range(len(kept))]
    if executor.jumps:
        stages = [[k * last, *stage, stage[1]] for k, stage in enumerate(stages)]
    return [*stages, [last * executor.has_head, out], *smoothing]


def evaluation_bytes(
    work: Workload, machine: Machine, part: str, held: int, idle: int = 0, device_room: int = -1
) -> int:
    """The host's peak while a split is scored, in a process that holds so much. What does not fit spills.

    Chunks mostly reuse the `idle` bytes of that. Activations stay on a GPU that has the room.
    """
    counts, executor = work.counts, work.executor
    if not counts.splits.get(part, 1):
        return held
    part = "all" if work.options.correct_and_smooth else part
    limits = Limits(budget(work, machine), counts.nodes, held, max(0, machine.host_bytes - held))
    peak = 0
    for stage in _matrices(work, part):
        if executor.trains and sum(stage) <= device_room:
            stage = [4 * counts.splits.get(part, counts.nodes) * work.outputs * (3 if part == "all" else 1)]
        private = 0
        for size in stage:
            private += size if held + private + size <= limits.ceiling else 0
        peak = max(peak, private)
    if isinstance(executor, SubgraphExecutor):
        whole = StepSize(((counts.nodes, counts.nodes, counts.edges),), counts.nodes, counts.nodes)
        fits = held + executor.peak_bytes(counts.nodes, counts.edges) <= limits.ceiling
        ledger = work.ledger(whole if fits else work.batches(1).size, train=False)
        return round(held + peak + (_on_host(ledger) + 24 * counts.edges * fits) * (machine.kind != "cuda"))
    sizes = work.inference(part) if executor.trains else [(counts.nodes, counts.nodes, counts.edges)]
    rows, edges = (max(size[k] for size in sizes) for k in (1, 2))
    width = max([work.graph.num_features, *(max(p.shape, default=1) for p in work.model.parameters())])
    chunk = min(limits.chunk_bytes, 8 * rows * width + 12 * edges) * _CHUNK_COPIES
    return round(held + peak + max(chunk - idle / 2, chunk / 2) + _ROW_ID_BYTES * rows)


def validation_plan_bytes(work: Workload) -> int:
    """What one validation keeps for the next, at most: each layer's nodes, and every node's row among them."""
    return 12 * work.counts.nodes * work.executor.depth


def peak_host_bytes(work: Workload, machine: Machine, setup: Setup, held: int, *, evaluates: bool = True) -> int:
    training = held + training_bytes(work, machine, setup)[0]
    if not evaluates or (scored := work.original) is None:
        return training
    held, training = held + validation_plan_bytes(scored), training + validation_plan_bytes(scored)
    # Without a budget, the step's idle buffers stay through validation.
    room = _device_room(work, machine, setup)
    idle = held if work.options.memory else training
    return max(
        training,
        evaluation_bytes(scored, machine, "valid", idle, idle - held, room),
        evaluation_bytes(scored, machine, "test", held, 0, room),
    )


def _device_room(work: Workload, machine: Machine, setup: Setup) -> int:
    """What a GPU has left for inference's activations."""
    if machine.kind != "cuda":
        return -1
    return (device_limit(work, machine) - _resident(work, setup)) // 2


def _resident(work: Workload, setup: Setup) -> int:
    rows = work.counts.nodes if setup.placement == "device" else setup.cached_rows
    return rows * table_row_bytes(work) + work.counts.edge_bytes * (setup.placement == "device")


def device_limit(work: Workload, machine: Machine) -> int:
    return min(machine.device_bytes, work.options.device_memory or machine.device_bytes)


def peak_device_bytes(work: Workload, machine: Machine, setup: Setup, *, evaluates: bool = True) -> int:
    training, room = training_bytes(work, machine, setup)[1], _device_room(work, machine, setup)
    parts = [part for part in ("valid", "test") if evaluates and training and work.counts.splits[part]]
    kept = [sum(stage) for part in parts for stage in _matrices(work, part) if sum(stage) <= room]
    return max(training, _resident(work, setup) + max(kept, default=0))


def with_margin(held: int, estimated: int) -> float:
    return 1.05 * held + 1.15 * estimated


def least_host_bytes(work: Workload, machine: Machine, setup: Setup, held: int) -> int:
    """The smallest budget to allow, with a margin for the estimate's error."""
    evaluation = least_room(max(work.counts.nodes, work.given.num_nodes)) + 4 * work.parameter_bytes
    return math.ceil(with_margin(held, max(training_bytes(work, machine, setup)[0], evaluation)))
