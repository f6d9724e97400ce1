"""Timing a few real steps, on a copy of the model. Counted work alone can be off by half for one configuration."""

import copy
import itertools
import time
from collections.abc import Generator
from contextlib import closing

import torch

from scalegnn.graph.features import ArrayFeatures
from scalegnn.hardware.precision import Precision
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.planning.candidates import Candidate
from scalegnn.planning.workload import Workload
from scalegnn.threads import prefetched

_SECONDS, _LONGEST_STEP = 2.0, 3.0
_WARM_UP_STEPS, _LEAST_STEPS = 2, 2


def _steps(work: Workload, parts: int, precision: Precision) -> Generator[tuple[int, bool], None, None]:
    """Take steps without end. Yield each one's seeds, and whether it ends an epoch."""
    schedule, labels = work.schedule, work.graph.labels
    assert labels is not None
    executor = work.execution.again(copy.deepcopy(work.model).cpu(), work.graph).train()
    optimizer = torch.optim.Adam(executor.parameters(), lr=0)
    sources = [work.graph.features] * len(work.table_hops)  # they stand in for tables that are not made yet
    for epoch in itertools.count():
        with closing(
            prefetched(schedule.epoch(epoch, parts=parts), work.options.prefetch * schedule.threadsafe)
        ) as steps:
            for number, samples in enumerate(steps, 1):
                optimizer.zero_grad()
                pieces = samples if schedule.divisible else (samples[0].part(k, parts) for k in range(parts))
                for piece in (piece for piece in pieces if len(piece.seeds)):
                    labels.read(piece.seeds)
                    with precision.forward():
                        out = executor(executor.fetch(piece, sources), Stopwatch())
                    out.float().log_softmax(1)[:, 0].mean().backward()
                optimizer.step()
                yield sum(len(sample.seeds) for sample in samples), number == len(schedule)


def rehearsed_epoch(work: Workload, found: Candidate) -> float | None:
    """An epoch's seconds on this CPU. None if a step does not fit, takes long, or cannot be stood in for."""
    if not (found.fits and found.steps and found.config["placement"] == "host") or work.graph.traffic:
        return None
    if found.epoch_seconds > _LONGEST_STEP * found.steps:
        return None
    if any(work.table_hops) and not isinstance(work.graph.features, ArrayFeatures):
        return None
    precision = Precision(found.config["precision"], torch.device("cpu"))
    whole = found.epoch_seconds < _SECONDS / 2 or found.steps <= _WARM_UP_STEPS + _LEAST_STEPS  # time whole epochs
    steps = _steps(work, found.config["accumulate"], precision)
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), closing(steps):
        next(k for k, (_, last) in enumerate(steps, 1) if k >= _WARM_UP_STEPS and (last or not whole))
        start, count, seeds, seconds = time.perf_counter(), 0, 0, 0.0
        for taken, last in steps:
            count, seeds, seconds = count + 1, seeds + taken, time.perf_counter() - start
            if count >= _LEAST_STEPS and seconds > _SECONDS and (last or not whole):
                break
    by_seeds = work.schedule.divisible and not whole and seeds  # an epoch's last batch is short
    return seconds * (len(work.seeds("train")) / seeds if by_seeds else found.steps / count)
