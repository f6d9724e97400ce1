"""The parts that time scalegnn. On the stand-in they take a few steps, which checks that they run."""

import math
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

import scalegnn as sg
from benchmarks.gpu import internals, models
from benchmarks.gpu.run import Run, require
from benchmarks.workers import workload

_WARM_UP_STEPS = 10
# Three whole epochs are timed if they fit in these seconds, and otherwise as many steps as do.
_SECONDS = 5
_H100_TARGET_SECONDS, _H100_CAPTURED_TARGET_SECONDS = 0.5, 0.25


def load_graph(run: Run) -> sg.Graph:
    return sg.load(f"synthetic:products:{run.settings.scale:g}")


def steps_per_epoch(graph: sg.Graph) -> int:
    return math.ceil(len(graph.splits["train"]) / workload.BATCH_SIZE)


def make_trainer(run: Run, name: str = "sage", **options: Any) -> sg.Trainer:
    graph, options = load_graph(run), {"placement": "device", "sampler": "neighbor"} | options
    return sg.Trainer(models.build(name, graph), graph, lr=workload.LR, device=run.device, quiet=True, **options)


def wall_seconds(run: Run, work: Callable[[], object]) -> float:
    """Until the device has done it too."""
    if run.is_cuda:
        torch.cuda.synchronize(run.device)
    start = time.perf_counter()
    work()
    if run.is_cuda:
        torch.cuda.synchronize(run.device)
    return time.perf_counter() - start


def _step_seconds(result: sg.Result) -> float:
    return sum(epoch.seconds for epoch in result.epochs) / result.steps


def _time_epoch(run: Run, trainer: sg.Trainer, title: str, contender: str) -> float:
    steps = steps_per_epoch(trainer.graph)
    for _ in range(2):  # the first compiles, and the second tells roughly how long a step takes
        trial = trainer.fit(max_steps=1 if run.simulated else _WARM_UP_STEPS, eval=False)
    affordable = 1 if run.simulated else max(_WARM_UP_STEPS, int(_SECONDS / _step_seconds(trial)))
    if affordable >= steps:
        result = trainer.fit(min(3, affordable // steps), eval=False)
        epochs = [epoch.seconds for epoch in result.epochs]
        seconds, basis = statistics.median(epochs), {"epoch_seconds": epochs}
    else:
        result = trainer.fit(max_steps=affordable, eval=False)
        seconds, basis = steps * _step_seconds(result), {"from_steps": affordable}
    run.timing(title, contender, seconds, loss=result.loss, device_bytes=result.peak_device_bytes, **basis)
    return seconds


def _epoch(run: Run, name: str, *, capture: bool = False, **options: str) -> float | None:
    """LABOR does other work than PyG's sampler, so it is a workload of its own."""
    title = f"{name} epoch with LABOR" if options.get("sampler") == "labor" else f"{name} epoch"
    settings = ", ".join([*options.values(), *(["captured"] if capture else [])])
    with run.check(f"an epoch of {name}, {settings}"), run.on_device(), internals.without_falling_back():
        return _time_epoch(run, make_trainer(run, name, capture=capture, **options), title, f"scalegnn, {settings}")
    return None


def _check_target(run: Run, what: str, seconds: float, target: float) -> None:
    if run.is_real_gpu and "H100" in torch.cuda.get_device_name(run.device) and run.settings.scale == 1:
        with run.check(f"{what} takes at most {target} s on an H100"):
            require(seconds <= target, f"It took {seconds:.3g} s.")


def precisions(run: Run) -> tuple[str, ...]:
    with run.on_device():
        return internals.precisions(run.device)


def plain_and_best(run: Run) -> list[str]:
    return list(dict.fromkeys(["fp32", precisions(run)[-1]]))


def reference(run: Run) -> None:
    """The reference epoch, and then validation with the weights that it leaves."""
    name = torch.cuda.get_device_name(run.device) if run.is_real_gpu else run.device
    packages = {"torch": "torch", "PyG": "torch_geometric", "Numba": "numba", "Triton": "triton"}
    versions = [f"{title} {import_module(one).__version__}" for title, one in packages.items() if find_spec(one)]
    if not run.simulated:
        run.record("machine", description=", ".join([name, *versions, f"{torch.get_num_threads()} threads"]))
    with run.on_device():
        seconds = None
        with run.check("the reference epoch"):
            trainer = make_trainer(run)
            seconds = _time_epoch(run, trainer, "sage epoch", "scalegnn, fp32")
        if seconds is None:
            return
        _check_target(run, "the reference epoch", seconds, _H100_TARGET_SECONDS)
        with run.check("a second validation gives the scores of the first"):
            scores = []
            for turn in ("first", "second"):
                seconds = wall_seconds(run, lambda: scores.append(trainer.evaluate("valid")))
                run.timing(f"sage, {turn} validation", "scalegnn, fp32", seconds)
            require(math.isclose(scores[0]["loss"], scores[1]["loss"], rel_tol=1e-4), f"They are {scores}.")


def captured(run: Run) -> None:
    """The reference epoch with `capture=True`, in each precision."""
    if run.can_capture:
        times = [_epoch(run, "sage", capture=True, precision=precision) for precision in precisions(run)]
        if fastest := min(filter(None, times), default=None):
            _check_target(run, "the fastest captured reference epoch", fastest, _H100_CAPTURED_TARGET_SECONDS)


def _with_and_without_capture(run: Run, name: str, **options: str) -> None:
    for precision in plain_and_best(run):
        _epoch(run, name, precision=precision, **options)
    if run.can_capture:
        _epoch(run, name, capture=True, precision=precisions(run)[-1], **options)


def sage(run: Run) -> None:
    for precision in precisions(run)[1:]:
        _epoch(run, "sage", precision=precision)
    _epoch(run, "sage", precision=precisions(run)[-1], placement="cached", device_memory="2500MiB")


def model(run: Run, name: str) -> None:
    _with_and_without_capture(run, name)


def labor(run: Run) -> None:
    _with_and_without_capture(run, "sage", sampler="labor")
