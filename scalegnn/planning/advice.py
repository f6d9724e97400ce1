"""What a plan says beyond its figures: when another technique or another machine is the answer."""

from collections.abc import Iterator

from scalegnn.planning import memory
from scalegnn.planning.candidates import Candidate
from scalegnn.planning.choices import fit_to
from scalegnn.planning.machines import CARDS, Machine, named_machine
from scalegnn.planning.timing import DISK, OVERHEAD, mapped_bytes
from scalegnn.planning.work import Work
from scalegnn.progress import format_bytes

_USUAL_DISK = 1 << 40
_SLOW_EPOCH, _VERY_SLOW_EPOCH = 30, 600


def advice(work: Work, machine: Machine, asked: Candidate, best: Candidate) -> Iterator[str]:
    files, seconds = mapped_bytes(work), best.epoch_seconds if best.fits and work.run.program.trains else 0
    unwritten = files - work.counts.edge_bytes - work.counts.feature_bytes if work.is_real else files
    if unwritten > (disk := _USUAL_DISK if machine.disk_bytes is None else machine.disk_bytes):
        yield (
            f"Remote storage: training reads {format_bytes(files)} of files, and a disk has {format_bytes(disk)} "
            "free. Put the graph in an object store (`scalegnn import --to s3://...`), and train from there."
        )
    if files + best.least_private_bytes > machine.cache_bytes and best.fits and not work.buffer_bytes:
        yield (
            f"More memory: training reads {format_bytes(files)} of files, and not all stay in memory. With "
            "--cache-size below that, it reads them once an epoch, in long runs."
        )
    if seconds > _SLOW_EPOCH and machine.kind == "cpu":
        yield "A GPU: an epoch here is long. Plan for one with --hardware T4."
    elif seconds > _SLOW_EPOCH and best.bottleneck == OVERHEAD:
        yield "Larger batches: the GPU waits for Python, so more GPUs would not help until batch_size grows."
    elif seconds > _SLOW_EPOCH and best.bottleneck != DISK:
        yield f"More GPUs: they divide the work, so {2 * machine.processes} would nearly halve the epoch."
    if asked.config["sampler"] == "full" and not asked.is_sound:
        yield "Coarsening: to train on a whole graph here, make it smaller first, as with --coarsen 0.1."
    elif seconds > _VERY_SLOW_EPOCH:
        yield "Coarsening: an epoch is long even so, and --coarsen 0.01 would shorten it greatly."


def smallest_hardware(work: Work, held: int, here: Machine) -> str:
    """The least host memory for the CPU alone, and the first cards that run it and that hold it whole."""
    free = work.variant(memory=None, device_memory=None, placement=None, accumulate=None, precision=None)
    least = fit_to(free.variant(memory=1), here, held).least_host_bytes
    ample = format_bytes(least + mapped_bytes(work))
    text = f"a CPU with {format_bytes(least)} of memory, or {ample} to hold the graph's files in memory too"
    runs = None
    for name in CARDS if work.run.program.trains else ():
        fitted = fit_to(free, card := named_machine(name), memory.held_bytes(card))
        runs = runs or (None if fitted.problem else name)
        if not fitted.problem and fitted.setup.placement == "device":
            cached = f", and one {runs} runs it with a cache" if runs != name else ""
            return f"{text}; one {name} holds the graph{cached}"
    return f"{text}; one {runs} runs it with a cache, and no listed GPU holds the graph" if runs else text
