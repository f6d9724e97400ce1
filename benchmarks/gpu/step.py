"""The part that counts the launches and waits of a reference step, and saves a profiler trace of some."""

import gzip
import json
import tempfile
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

import scalegnn as sg
from benchmarks.gpu import internals
from benchmarks.gpu.run import Run, require
from benchmarks.gpu.timings import load_graph, make_trainer
from benchmarks.workers import workload

_FEW, _MORE = 2, 10


def _trace(run: Run, trainer: sg.Trainer, steps: int) -> bytes:
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if run.is_cuda else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        trainer.fit(max_steps=steps, eval=False)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        return Path(folder, "trace.json").read_bytes()


def count_in_trace(trace: bytes) -> tuple[int, int]:
    """The kernels and copies that ran on the GPU, and the calls in which the host waited for it."""
    events = json.loads(trace)["traceEvents"]
    launches = [one for one in events if one.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    calls = [one["name"] for one in events if one.get("cat") in ("cuda_runtime", "cuda_driver")]
    return len(launches), sum("Synchronize" in name or name == "cudaMemcpy" for name in calls)


def _count(run: Run, gpu: Any, trainer: sg.Trainer, steps: int) -> tuple[int, int]:
    if gpu is None:
        return count_in_trace(_trace(run, trainer, steps))
    before = _count_so_far(gpu)
    trainer.fit(max_steps=steps, eval=False)
    launches, waits = (now - earlier for now, earlier in zip(_count_so_far(gpu), before, strict=True))
    return launches, waits


def _count_so_far(gpu: Any) -> tuple[int, int]:
    """As in a trace, a replay counts as all the launches in its graph."""
    return len(gpu.launches) + sum(one.replays * (len(one.launches) - 1) for one in gpu.graphs), len(gpu.waits)


def _count_step(run: Run, kind: str, **options: Any) -> None:
    with (
        run.check(f"the launches and waits of a {kind} are counted"),
        run.on_device() as gpu,
        internals.without_falling_back(),
    ):
        # With no batch made ahead, a longer fit differs from a shorter one by whole steps and nothing else.
        trainer = make_trainer(run, prefetch=0, **options)
        trainer.fit(max_steps=_MORE, eval=False)
        few, more = (_count(run, gpu, trainer, steps) for steps in (_FEW, _MORE))
        launches, waits = (round((b - a) / (_MORE - _FEW)) for a, b in zip(few, more, strict=True))
        require(launches > 0, "No launch was seen. The profiler may lack access to the GPU.")
        run.record(kind, launches=launches, host_waits=waits)


def _save_trace(run: Run, name: str, **options: Any) -> None:
    with run.check(f"a trace of {_MORE} reference steps is saved as {name}"), internals.without_falling_back():
        trainer = make_trainer(run, **options)
        trainer.fit(max_steps=_MORE, eval=False)
        run.settings.file(name).write_bytes(gzip.compress(_trace(run, trainer, _MORE)))


def step(run: Run) -> None:
    # A small graph gets smaller batches, so that all of these steps lie in one epoch.
    batch_size = min(workload.BATCH_SIZE, max(1, len(load_graph(run).splits["train"]) // (2 * _MORE)))
    sampler = sg.sampling.Neighbor(workload.FANOUT, batch_size=batch_size)
    if not run.simulated:
        _save_trace(run, "trace.json.gz", sampler=sampler)
    if run.is_cuda:
        _count_step(run, "step", sampler=sampler)
    if run.can_capture:
        if not run.simulated:
            _save_trace(run, "captured-trace.json.gz", sampler=sampler, capture=True)
        _count_step(run, "captured step", sampler=sampler, capture=True)
