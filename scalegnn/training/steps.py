"""Optimiser steps. One that runs out of memory is taken again in micro-batches."""

import math
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from scalegnn.distributed.replica import Replica
from scalegnn.errors import TrainingError
from scalegnn.graph.batch import Batch
from scalegnn.hardware.devices import generator_of, is_out_of_memory, out_of_memory, release_all
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.kernels.random import derive_key
from scalegnn.planning.choices import MOST_PARTS
from scalegnn.progress import warn

if TYPE_CHECKING:
    from scalegnn.training.assembly import Assembly


@dataclass(frozen=True)
class Step:
    """Reading either tensor may wait for the device."""

    total: Tensor  # its mean loss times its mass
    counts: Tensor  # float64: its mass, and its seeds


def check_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise TrainingError(
            f"The loss became {loss} at step {step}. Lower the learning rate, clip the gradient, or scale the "
            "features and targets down. In fp16, sums over many neighbours can overflow too: use bf16 or fp32."
        )


class Stepper:
    def __init__(self, trainer: "Assembly", parts: int) -> None:
        self._trainer, self.parts = weakref.proxy(trainer), parts  # so that a dropped Trainer frees its device at once
        # A step's usual mass keeps the gradient at the size of a mean's, as fp16 needs.
        self._usual = max(1.0, len(trainer._task.training_seeds) / len(trainer._schedule) / trainer._world.size)

    def epoch(self, number: int, start: int, done: int, watch: Stopwatch) -> Generator[Step, None, None]:
        """Take the steps from `start` on, after `done` earlier ones. Each is taken when it is asked for."""
        trainer, index, rank = self._trainer, start, self._trainer._world.rank
        while True:
            try:
                with closing(
                    trainer._feed.steps(number, start=index, share=trainer._world.share, parts=self.parts)
                ) as steps:
                    while index < len(trainer._schedule):
                        with watch.section("sample"):
                            batches = next(steps)
                        key = derive_key(trainer._options.seed, "dropout", number, index, *[rank] * bool(rank))
                        for generator in (torch.default_generator, generator_of(trainer.device)):
                            generator.manual_seed(key)
                        step = self._gradients(batches, watch)
                        index += 1
                        yield self._apply(step, done + index - start)
                return
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                reason = str(error)
            self._split(reason)  # out here, where the failed step's tensors are no longer held by its traceback

    @property
    def _is_whole(self) -> bool:
        return self.parts == self._trainer._world.size == 1

    def _gradients(self, batches: Iterator[Batch], watch: Stopwatch) -> Step:
        trainer = self._trainer
        trainer.optimizer.zero_grad()
        total, mass, seeds = torch.zeros((), device=trainer.device), 0.0, 0
        with trainer._precision.step():
            for batch in batches:
                y = batch.y if batch._soft is None else batch._soft
                loss = trainer._task.loss(trainer._forward(batch, watch), y, batch.weight, batch._mass)
                trainer._optimization.backward(loss if self._is_whole else loss * (batch._mass / self._usual))
                total = total.add(loss.detach().reshape(()), alpha=batch._mass)
                mass, seeds = mass + batch._mass, seeds + len(batch.seeds)
        return Step(total, torch.tensor([mass, seeds], dtype=torch.float64))

    def _over_all_ranks(self, step: Step, replica: Replica) -> Step:
        """Add up the counts, and average the gradients. Both travel on the device, so the host goes on."""
        world, (mass, seeds) = self._trainer._world, step.counts.tolist()
        sums = step.total.new_empty(3, dtype=torch.float64)
        for place, value in enumerate((step.total, mass, seeds)):
            sums[place].fill_(value)
        world.add_up(sums, sums.device)
        lacks = bool(replica.unused())
        ranks_that = world.start_sum([lacks, seeds > 0])
        # A rank that has every gradient knows the answers: not all ranks lack one, and some rank has seeds.
        lacking, with_seeds = ranks_that() if lacks else (0, 1)
        if with_seeds:
            replica.average_gradients(some_unused=lacking == world.size)
        return Step(sums[0].float(), sums[1:])

    def _apply(self, step: Step, number: int) -> Step:
        """Each rank's gradient is a sum over its seeds, so their mean over the mass of all is the whole batch's."""
        trainer = self._trainer
        try:
            step = self._over_all_ranks(step, trainer._replica) if trainer._replica else step
            if step.total.is_cpu:
                check_finite(float(step.total), number)
            divisor = None if self._is_whole else step.counts[0] / self._usual / trainer._world.size
            trainer._optimization.step(divisor)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # Some weights may have changed, so the step cannot be taken again.
            raise out_of_memory(trainer.device, "The optimiser", str(error), "Use a smaller model.") from error
        return step

    def _split(self, reason: str) -> None:
        trainer = self._trainer
        trainer.optimizer.zero_grad()
        release_all(trainer.device)
        cuts = trainer._schedule.divisible or trainer._executor.blocks is not None
        if not cuts or self.parts >= min(MOST_PARTS, self._usual):
            changes = "Use neighbour sampling, smaller fan-outs or a narrower model"
            changes += "." if trainer.device.type == "cpu" else ", or set placement='cached' and lower `device_memory`."
            what = "A step" if self.parts == 1 else f"A step, even in {self.parts} micro-batches,"
            raise out_of_memory(trainer.device, what, reason, changes)
        self.parts *= 2
        warn(f"A step ran out of memory. From now on each is taken in {self.parts} micro-batches.", any_rank=True)
