"""The peak memory of a run, on the host and on the device."""

import math
from itertools import accumulate

import torch

from scalegnn.algorithms.fetching import in_place, input_size
from scalegnn.algorithms.recording.probes import device_of, evaluating
from scalegnn.algorithms.stage import widest
from scalegnn.algorithms.sweeps import held_matrices, plan_bytes
from scalegnn.engine.setup import Setup
from scalegnn.graph.blocks import Size
from scalegnn.hardware.memory import resident_bytes
from scalegnn.hardware.workspace import Limits, least_room
from scalegnn.inference.hubs import Hub
from scalegnn.kernels import buffers
from scalegnn.kernels.ledger import Ledger
from scalegnn.planning.machines import Machine
from scalegnn.planning.work import Work
from scalegnn.sampling.estimates import StepSize

MIB = 2**20
# glibc maps a larger block anew each time.
REUSED_BYTES = 32 * MIB
# These were fitted on the configurations that benchmarks/planner.py marks so.
_NOT_YET_LOADED = 15 * MIB  # compiled kernels, and threads' heaps
_MALLOC_SLACK = 1.0  # what glibc keeps of the blocks that it reuses, over their peak
_SAMPLE_EDGE_BYTES, _SCANNED_BYTES = 16, 1
_CHUNK_COPIES, _ROW_ID_BYTES = 1.35, 48
# A sample that reaches a hub, with the sampler's temporaries; and what cross-entropy makes of labels that are rows.
_HUB_SAMPLE_COPIES, _LOSS_COPIES = 8, 3
# These two are assumed: they have not been measured on a GPU.
_CUDA_HOST_BYTES = 1200 * MIB  # half for the driver, and half for cuBLAS and Triton, which load later
_CUDA_SLACK = 1.4  # rounding in torch's allocator, and blocks that wait for another stream
_UPDATE_COPIES = 5  # of the embeddings' rows, in their update on a device


def held_bytes(machine: Machine) -> int:
    """The process before its first step: this one, on any machine."""
    driver = 0
    if machine.kind == "cuda":
        driver = _CUDA_HOST_BYTES // 2 if torch.cuda.is_initialized() else _CUDA_HOST_BYTES
    return resident_bytes()[0] + _NOT_YET_LOADED + driver


def budget(work: Work, machine: Machine) -> int | None:
    return work.run.options.memory and max(1, work.run.options.memory // machine.neighbours)


def _on_host(ledger: Ledger) -> float:
    sizes = [change.size for change in ledger.changes if not change.pooled]
    fresh, reused = (max(accumulate(part), default=0) for part in (sizes, [s for s in sizes if abs(s) <= REUSED_BYTES]))
    return buffers.footprint([change for change in ledger.changes if change.pooled]) + fresh + _MALLOC_SLACK * reused


def _samples(work: Work, shares: int) -> float:
    """Those made ahead, the one in use, and the sampler's temporaries."""
    batches = work.batches(shares)
    each, largest = (
        sum(4 * edges + 28 * targets for _, targets, edges in size.blocks)
        for size in (batches.size, work.largest(shares))
    )
    if not batches.sampled:  # the whole graph, which is not copied
        return 0 if batches.size.is_whole else 3 * each
    temporary = (_SAMPLE_EDGE_BYTES * batches.sampled + _SCANNED_BYTES * batches.scanned) / shares
    held = shares * each * (min(work.run.options.prefetch, batches.steps - 1) + 1)
    return held + temporary + _HUB_SAMPLE_COPIES * (largest - each)


def _label_distributions(work: Work, shares: int) -> float:
    """A coarse node's label is as wide as the output. Those of the steps made ahead, and the loss's copies."""
    if work.run.graph.coarsening is None:
        return 0
    batches = work.batches(shares)
    copies = shares * (min(work.run.options.prefetch, batches.steps - 1) + 2) + _LOSS_COPIES
    return 4 * batches.size.seeds * work.run.graph.num_classes * copies


def embeddings_on_host(work: Work, machine: Machine, setup: Setup) -> int:
    """The private memory of learned embeddings and Adam's moments. Those of a GPU are first drawn on the host."""
    if setup.mapped_embeddings:
        return 0
    return work.embedding_bytes * (1 if setup.placement == "device" and machine.kind == "cuda" else 3)


def _row_gradients(work: Work, shares: int) -> int:
    """The embeddings' gradient is summed over the shares of a step, and is copied whenever it gains rows."""
    return 0 if shares == 1 else 2 * work.learned_bytes(1)


def training_bytes(work: Work, machine: Machine, setup: Setup) -> tuple[int, int]:
    """What a step adds on the host, and what the run holds on the device. Weights come with Adam's and the best."""
    if not work.run.program.trains:
        return 0, 0
    shares, prefetch = setup.accumulate * machine.processes, work.run.options.prefetch
    size = work.largest(shares)
    ledger = work.ledger(
        size, autocast=machine.kind == "cpu" and setup.precision == "bf16", on_gpu=machine.kind != "cpu"
    )
    samples = (_samples(work, shares) + _label_distributions(work, shares)) / machine.processes
    samples += work.run.task.loss_bytes(math.ceil(work.counts.splits["train"] / work.batches(shares).steps / shares))
    if machine.neighbours == 1:
        samples += work.buffer_bytes / 2  # one of a streamed graph's two windows is held already
    if setup.placement == "host":
        return round(4 * work.parameter_bytes + samples + _on_host(ledger) + _row_gradients(work, shares)), 0
    host = samples
    device = 5 * work.parameter_bytes + _CUDA_SLACK * (samples + ledger.peak_bytes) + _resident(work, setup)
    device += _CUDA_SLACK * _row_gradients(work, shares)
    if setup.placement == "device":
        device += _UPDATE_COPIES * work.learned_bytes(1)
    if setup.placement == "cached":
        host += work.learned_bytes(1)  # their gradient
        # The input rows of the steps that are on their way, as stored.
        fetched = size.blocks[0].sources * work.node_bytes * (prefetch + 2 if shares == 1 else 1)
        widened = 4 * sum(table.width for table in work.run.program.input) / max(1, work.node_bytes)
        host += 2 * fetched + 4 * work.counts.nodes  # pinned buffers come in powers of two
        device += _CUDA_SLACK * fetched * (1 + widened)
        if size.is_whole:
            device += work.counts.edge_bytes * (prefetch + 1)
    return round(host if machine.kind == "cuda" else host + device), round(device)


def _layer_inputs(work: Work, split: str) -> tuple[dict[int, int], set[int]]:
    """The floats that inference keeps for each layer that projects its sources; and those that need nothing kept."""
    program, sizes = work.evaluated, work.inference(split)
    projected, unkept = {}, set()
    with evaluating(program.model):
        for layer in program.layers:
            takes_table, size = program.takes_table(layer), program.size_of(layer, sizes)
            features = program.graph.node_sets[layer.source_type].features
            stage = layer.prepare(input_size(size, features) if takes_table else size)[0]
            if stage.project is not None:
                row = torch.zeros(1, layer.in_width, device=device_of(program.model))
                projected[layer.makes] = sum(x.shape[1] for x in stage.project(row))
            elif takes_table and in_place(program, features) is not None:
                unkept.add(layer.makes)
    return projected, unkept


def _matrices(work: Work, split: str) -> list[list[int]]:
    """The bytes of the matrices that exist together, at each stage of inference, the oldest first."""
    program, counts = work.evaluated, work.counts
    scores = 4 * counts.nodes * program.outputs
    if not program.trains:
        return [[scores] * 2]
    out = 4 * counts.splits.get(split, counts.nodes) * program.outputs
    stages = [[out]]
    if not program.whole_model:
        stages = held_matrices(program, work.inference(split), *_layer_inputs(work, split), out)
    return [*stages, [scores] * 3] if split == "all" else stages


def evaluation_bytes(work: Work, machine: Machine, split: str, held: int, idle: int = 0, device_room: int = -1) -> int:
    """The host's peak while a split is scored, in a process that holds so much. What does not fit spills.

    Chunks mostly reuse the `idle` bytes of that. Activations stay on a GPU that has the room.
    """
    counts, program = work.counts, work.evaluated
    if not counts.splits.get(split, 1):
        return held
    split = "all" if work.run.options.correct_and_smooth else split
    limits = Limits(budget(work, machine), counts.nodes, held, max(0, machine.host_bytes - held))
    peak = 0
    for stage in _matrices(work, split):
        if program.trains and sum(stage) <= device_room:
            stage = [
                4 * counts.splits.get(split, counts.nodes) * work.run.program.outputs * (3 if split == "all" else 1)
            ]
        private = 0
        for size in stage:
            private += size if held + private + size <= limits.ceiling else 0
        peak = max(peak, private)
    everything = Size(counts.nodes, counts.nodes, counts.edges)
    if program.whole_model and machine.kind == "cuda":
        return held + peak
    if program.whole_model:
        if held + program.whole_model.peak_bytes(counts.nodes, counts.edges) > limits.ceiling:
            return round(held + peak + _on_host(work.ledger(work.batches(1).size, train=False)))
        ledger = work.ledger(StepSize((everything,), counts.nodes, counts.nodes), train=False)
        return round(held + peak + _on_host(ledger) + 24 * counts.edges)
    sizes = work.inference(split) if program.trains else [everything]
    rows, edges = max(size.targets for size in sizes), max(size.edges for size in sizes)
    width = max(work.run.graph.num_features, widest(program.model))
    chunk = min(limits.chunk_bytes, 8 * rows * width + 12 * edges) * _CHUNK_COPIES
    return round(held + peak + max(chunk - idle / 2, chunk / 2) + _ROW_ID_BYTES * rows)


def peak_host_bytes(work: Work, machine: Machine, setup: Setup, held: int, *, evaluates: bool = True) -> int:
    held += embeddings_on_host(work, machine, setup)
    training = held + training_bytes(work, machine, setup)[0]
    if not evaluates or (scored := work.scored) is None:
        return training
    kept = plan_bytes(scored.run.program, scored.counts.nodes)
    held, training = held + kept, training + kept
    # Without a budget, the step's idle buffers stay through validation.
    room = _device_room(work, machine, setup)
    idle = held if work.run.options.memory else training
    return max(
        training,
        evaluation_bytes(scored, machine, "valid", idle, idle - held, room),
        evaluation_bytes(scored, machine, "test", held, 0, room),
    )


def _device_room(work: Work, machine: Machine, setup: Setup) -> int:
    """What a GPU has left for inference's activations."""
    if machine.kind != "cuda":
        return -1
    return (device_limit(work, machine) - _resident(work, setup)) // 2


def _resident(work: Work, setup: Setup) -> int:
    if setup.placement == "device":
        return work.counts.nodes * work.node_bytes + work.counts.edge_bytes + 2 * work.embedding_bytes
    return setup.cached_rows * work.node_bytes


def device_limit(work: Work, machine: Machine) -> int:
    return min(machine.device_bytes, work.run.options.device_memory or machine.device_bytes)


def peak_device_bytes(work: Work, machine: Machine, setup: Setup, *, evaluates: bool = True) -> int:
    training, room = training_bytes(work, machine, setup)[1], _device_room(work, machine, setup)
    splits = [split for split in ("valid", "test") if evaluates and training and work.counts.splits[split]]
    kept = [sum(stage) for split in splits for stage in _matrices(work, split) if sum(stage) <= room]
    return max(training, _resident(work, setup) + max(kept, default=0))


def with_margin(held: int, estimated: int) -> float:
    return 1.05 * held + 1.15 * estimated


def evaluation_hub(work: Work, machine: Machine) -> Hub | None:
    """The node that exact validation or testing needs most memory for, if that is more than a chunk's."""
    if not (work.is_real and work.run.options.memory) or work.run.options.eval_fanout or machine.kind != "cpu":
        return None
    return work.hub


def least_host_bytes(work: Work, machine: Machine, setup: Setup, held: int) -> int:
    """The smallest budget to allow, with a margin for the estimate's error."""
    evaluation = least_room(max(work.counts.nodes, work.run.given.num_nodes)) + 4 * work.parameter_bytes
    held += embeddings_on_host(work, machine, setup)
    if hub := evaluation_hub(work, machine):
        evaluation += hub.bytes
    return math.ceil(with_margin(held, max(training_bytes(work, machine, setup)[0], evaluation)))
