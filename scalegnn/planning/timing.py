"""The time of an epoch: counted work over measured or published rates."""

from collections import Counter

from torch_geometric.nn import LabelPropagation

from scalegnn.algorithms.inputs import StoredFeatures
from scalegnn.engine.setup import Setup
from scalegnn.planning.machines import Machine
from scalegnn.planning.memory import REUSED_BYTES
from scalegnn.planning.tracing import flops
from scalegnn.planning.work import Work

MATMUL, MEMORY, SAMPLING, OVERHEAD = "matrix products", "memory traffic", "sampling", "Python and kernel launches"
COPIES, DISK = "copies to the device", "reading from disk"

# Each kind of work on the host: what it is part of, and how many times the calibrated time it takes.
# The factors were fitted on the configurations that benchmarks/planner.py marks so.
_HOST = {
    "dense": (MATMUL, 0.54),
    "library": (MATMUL, 1.7),
    "near": (MEMORY, 0.62),
    "far": (MEMORY, 0.76),
    "scattered": (MEMORY, 12.0),
    "pooled": (MEMORY, 2.5),
    "reused": (MEMORY, 2.2),
    "fresh": (MEMORY, 1.3),
    "entries": (MEMORY, 0.0031),
    "sampled": (SAMPLING, 0.018),
    "scanned": (SAMPLING, 0.00076),
    "operations": (OVERHEAD, 27.0),
    "weights": (OVERHEAD, 34.0),
}
# Assumed, and not measured: the time of a launch, those that sampling and building matrices add to each layer,
# the bytes moved for an edge that a GPU samples, and an NVMe disk's random reads a second.
_LAUNCH_SECONDS, _LAUNCHES_A_LAYER, _SAMPLED_BYTES, _DISK_READS = 1e-5, 60, 400, 2e5


def _on_host(work: Work, machine: Machine, setup: Setup) -> dict[str, float]:
    """The seconds that each part of a step takes."""
    shares, rates = setup.accumulate * machine.processes, machine.host_rates()
    batches, autocast = work.batches(shares), machine.kind == "cpu" and setup.precision == "bf16"
    ledger = work.ledger(batches.size, autocast=autocast)
    counts = Counter({kind: setup.accumulate * count for kind, count in ledger.counts.items()})
    # The embeddings' update reads their gradient, and reads and writes their values and both moments.
    updated = 4 * work.learned_bytes(1)
    large = setup.accumulate * sum(c.size for c in ledger.changes if c.size > REUSED_BYTES and not c.pooled)
    at_calibrated_rates = {
        "dense": 2 * counts["dense"] / rates.matmul / (rates.bf16_gain if autocast else 1),
        "library": 2 * counts["library"] / rates.library["bf16" if autocast else "fp32"],
        "near": 4 * (counts["sparse"] + counts["gathered"] - counts["far"]) / rates.gather,
        "far": (4 * counts["far"] + updated) / rates.gather,
        "scattered": 4 * counts["scattered"] / rates.gather,
        "pooled": counts["pooled_bytes"] / rates.copy,
        "reused": (counts["fresh_bytes"] - large) / rates.copy,
        "fresh": large / rates.fresh,
        "entries": counts["entries"] * (0.2 if batches.size.is_whole else 1) / rates.calls,  # built once
        "sampled": batches.sampled / machine.processes / rates.calls,
        "scanned": batches.scanned / machine.processes / rates.calls,
        "operations": counts["operations"] / rates.calls,
        "weights": work.parameter_bytes / rates.copy,
    }
    seconds = dict.fromkeys((MATMUL, MEMORY, SAMPLING, OVERHEAD), 0.0)
    for kind, amount in at_calibrated_rates.items():
        seconds[_HOST[kind][0]] += _HOST[kind][1] * amount
    return seconds


def _on_device(work: Work, machine: Machine, setup: Setup) -> dict[str, float]:
    micro_batches, rates = setup.accumulate, machine.device_rates()
    batches = work.batches(micro_batches * machine.processes)
    ledger, sampler = work.ledger(batches.size, on_gpu=True), work.run.sampler
    counts, narrower = ledger.counts, 0.6 if setup.precision in ("bf16", "fp16") else 1
    moved = 4 * (counts["sparse"] + counts["gathered"]) + 2 * (counts["pooled_bytes"] + counts["fresh_bytes"])
    seconds = {
        MATMUL: micro_batches * flops(ledger) / rates.matmul[setup.precision],
        MEMORY: micro_batches * narrower * moved / rates.gather,
        OVERHEAD: micro_batches
        * _LAUNCH_SECONDS
        * (counts["operations"] / 2 + _LAUNCHES_A_LAYER * len(batches.size.blocks)),
        SAMPLING: _on_host(work, machine, setup)[SAMPLING] / max(1, machine.threads / 2) ** 0.5,
        COPIES: micro_batches * sum(8 * edges for *_, edges in batches.size.blocks) / rates.upload,
    }
    if setup.placement == "device" and sampler.runs_on_device and work.run.program.blocks:
        seconds[SAMPLING] = _SAMPLED_BYTES * (batches.sampled + batches.scanned) / machine.processes / rates.gather
        seconds[COPIES] = 0
    if setup.placement == "cached":
        missed = micro_batches * batches.size.blocks[0].sources * (1 - work.counts.share_of_edges(setup.cached_rows))
        seconds[COPIES] += missed * work.node_bytes * (1 / rates.upload + 2 / machine.host_rates().gather)
    return seconds


def mapped_bytes(work: Work) -> int:
    """The files that training reads."""
    tables = sum(
        work.counts.feature_bytes if isinstance(table, StoredFeatures) else 4 * work.counts.nodes * table.width
        for table in work.run.program.input
    )
    return tables if work.run.program.blocks == 0 else tables + work.counts.edge_bytes


def epoch_seconds(work: Work, machine: Machine, setup: Setup, private: int) -> tuple[float, str]:
    """The time, and what most of it goes to. Label propagation's one pass counts as its epoch."""
    if isinstance(work.run.model, LabelPropagation):
        read = 4 * work.counts.edges * work.run.program.outputs * work.run.model.num_layers
        return float(read / machine.host_rates().gather), MEMORY
    batches = work.batches(setup.accumulate * machine.processes)
    if machine.kind == "cpu":
        seconds = _on_host(work, machine, setup)
        seconds[SAMPLING] *= min(1, 2 / machine.threads)  # with more cores, it runs beside the step
        step = max(sum(seconds.values()), seconds[SAMPLING] * machine.threads / 2)
    else:
        seconds = _on_device(work, machine, setup)
        step = max(seconds[MATMUL] + seconds[MEMORY], seconds[OVERHEAD], seconds[SAMPLING] + seconds[COPIES])
    if setup.placement != "device" and not batches.size.is_whole:
        files = mapped_bytes(work) + (3 * work.embedding_bytes * machine.processes if setup.mapped_embeddings else 0)
        cached = max(0, machine.cache_bytes - machine.processes * private) / max(1, files)
        if cached < 1:
            rows = setup.accumulate * machine.processes * batches.size.blocks[0].sources
            missed = max(0, 1 - work.counts.share_of_edges(round(cached * work.counts.nodes)))
            seconds[DISK] = rows * missed / _DISK_READS
    return batches.steps * (step + seconds.get(DISK, 0)), max(seconds, key=seconds.__getitem__)
