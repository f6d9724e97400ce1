"""Timing a few real steps, on a copy of the model. Counted work alone can be off by half for one configuration."""

import itertools
import time
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace

import torch

from scalegnn.algorithms.inputs import StoredFeatures
from scalegnn.algorithms.recording.calling import Outputs
from scalegnn.algorithms.recording.probes import copy_on_cpu
from scalegnn.distributed.world import ALONE
from scalegnn.engine.loop import Loop
from scalegnn.engine.optimization import Optimization
from scalegnn.engine.run import Run
from scalegnn.engine.setup import Setup
from scalegnn.errors import OptionError, TrainingError
from scalegnn.graph.features import ArrayFeatures
from scalegnn.hardware.placement import Placement
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.options import TrainerOptions
from scalegnn.planning.candidates import Candidate
from scalegnn.tasks.links import LinkTask
from scalegnn.tasks.nodes import NodeTask
from scalegnn.tasks.protocol import Task

_SECONDS, _LONGEST_STEP = 2.0, 3.0
_WARM_UP_STEPS, _LEAST_STEPS = 2, 2


def _steps(run: Run, setup: Setup) -> Generator[tuple[float, bool], None, None]:
    """Take steps without end. Yield each one's items, and whether it ends an epoch."""
    program = run.program.again(copy_on_cpu(run.model).train(), run.graph, run.options, True)
    # The features stand in for tables that are not made yet, and this loss suits outputs of any width.
    tables = tuple(StoredFeatures(run.graph.features) if table.hops else table for table in program.input)
    program = replace(program, input=tables, returns=Outputs.plain(program.width), current=lambda: program)
    task: Task
    if isinstance(run.task, LinkTask):
        task = run.task.with_copy_of_decoder()
    else:
        task = NodeTask(run.graph, program.outputs, loss=lambda out, y: out.log_softmax(1)[:, 0].mean())
    run = replace(run, program=program, task=task, setup=setup, device=torch.device("cpu"))
    run.map_embeddings()
    optimization = Optimization(run.trained, TrainerOptions(lr=0), run.precision, run.embeddings)
    loop = Loop(run, Placement(program.edges.graph.topology), ALONE, optimization)
    for epoch in itertools.count():
        with closing(loop.steps(epoch, 0, 0, Stopwatch())) as steps:
            for number, step in enumerate(steps, 1):
                yield float(step.counts[1]), number == len(run.schedule)


def rehearsed_epoch(run: Run, found: Candidate, setup: Setup) -> float | None:
    """An epoch's seconds on this CPU. None if a step does not fit, takes long, fails, or cannot be stood in for."""
    if not (found.fits and found.steps and setup.placement == "host") or run.graph.traffic:
        return None
    if found.epoch_seconds > _LONGEST_STEP * found.steps:
        return None
    if run.program.propagated_hops and not isinstance(run.graph.features, ArrayFeatures):
        return None
    whole = found.epoch_seconds < _SECONDS / 2 or found.steps <= _WARM_UP_STEPS + _LEAST_STEPS  # time whole epochs
    steps = _steps(run, setup)
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), closing(steps), suppress(OptionError, TrainingError):
        next(k for k, (_, last) in enumerate(steps, 1) if k >= _WARM_UP_STEPS and (last or not whole))
        start, count, items, seconds = time.perf_counter(), 0, 0.0, 0.0
        for taken, last in steps:
            count, items, seconds = count + 1, items + taken, time.perf_counter() - start
            if count >= _LEAST_STEPS and seconds > _SECONDS and (last or not whole):
                break
        if run.schedule.divisible and not whole and items:  # an epoch's last batch is short
            return seconds * len(run.task.items("train")) / items
        return seconds * found.steps / count
    return None
