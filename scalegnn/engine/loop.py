"""The training loop. It is the same for one process and for many, for the Trainer and for the planner's rehearsal."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from scalegnn.algorithms.explaining import cost_of_running_whole
from scalegnn.algorithms.fetching import placed_tables
from scalegnn.distributed.replica import Replica
from scalegnn.distributed.world import World
from scalegnn.engine.capture import Capture
from scalegnn.engine.feed import Feed, MicroBatch, placed_inputs
from scalegnn.engine.optimization import Optimization
from scalegnn.engine.rewind import Rewind
from scalegnn.engine.run import Run
from scalegnn.engine.setup import MOST_MICRO_BATCHES
from scalegnn.errors import OptionError, TrainingError
from scalegnn.graph.blocks import bare
from scalegnn.hardware.devices import generator_of, is_out_of_memory, out_of_memory, release_all
from scalegnn.hardware.placement import Placement, passing_placement
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.kernels.random import derive_key
from scalegnn.progress import warn
from scalegnn.sampling.fixed_shapes import DeferredSample


@dataclass(frozen=True)
class Step:
    """What a step came to, over all ranks. Reading either tensor may wait for the device."""

    loss_sum: Tensor  # its mean loss times its total weight
    counts: Tensor  # float64: its total weight, and its items


def check_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise TrainingError(
            f"The loss became {loss} at step {step}. Lower the learning rate, clip the gradient, or scale the "
            "features and targets down. In fp16, sums over many neighbours can overflow too: use bf16 or fp32."
        )


class Loop:
    """Takes a run's optimiser steps. One that runs out of memory is taken again in more `micro_batches`.

    With `capture`, a step is not certain until `settle` has been called. Call that before anything looks at the model.
    """

    def __init__(
        self, run: Run, placement: Placement, world: World, optimization: Optimization, *, capture: bool = False
    ) -> None:
        self.run, self.world, self.optimization, self._placement = run, world, optimization, placement
        self.feed, self.micro_batches = Feed(run, placement), run.setup.accumulate
        self.replica = Replica(run.trained, world, run.embeddings) if world.size > 1 else None
        # Dividing by a step's usual weight keeps the gradient at the size of a mean's, as fp16 needs.
        self._usual_weight = max(1.0, len(run.task.items("train")) / len(run.schedule) / world.size)
        self._rewind = Rewind(run.trained, optimization, run.device) if capture else None
        self._capture = Capture(run, self.feed, self._rewind.outgrown) if self._rewind else None

    def steps(self, epoch: int, start: int, done: int, watch: Stopwatch) -> Generator[Step, None, None]:
        """Take an epoch's steps from `start` on, after `done` earlier ones. Each is taken when it is asked for."""
        index = start
        while True:
            try:
                self.follow()
                deferred = self._capture.schedule() if self._capture else None
                feed = self.feed.steps(
                    epoch, self.world.share, start=index, micro_batches=self.micro_batches, deferred=deferred
                )
                with closing(feed):
                    while index < len(self.run.schedule):
                        self.run.graph.check_unchanged()
                        with watch.section("sample"):
                            batches = next(feed)
                        # A rank that has no captured step of its own goes back with the others.
                        if self._rewind and (deferred is not None or (self.replica and self.run.device.type == "cuda")):
                            self._rewind.before_step(epoch, index, done + index - start)
                        self._seed_dropout(epoch, index)
                        step = self._gradients(batches, watch)
                        self.run.graph.check_unchanged()  # before any weight changes
                        index += 1
                        yield self._apply(step, done + index - start)
                        is_steady = self._capture is not None and self._capture.is_steady
                        if index < len(self.run.schedule) and not is_steady and self.follow():
                            break  # the batches that were made ahead are for another program
                if index >= len(self.run.schedule):
                    return
                continue
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                reason = str(error)
            self._split(reason)  # out here, where the failed step's tensors are no longer held by its traceback

    def settle(self, latest: list[Step], watch: Stopwatch) -> list[Step]:
        """The steps since the last call, taken again if a captured one outgrew its blocks. It waits for the device."""
        if self._capture is None or (place := self.undo_if_outgrown()) is None:
            return latest
        with self._capture.making_room(), closing(self.steps(*place, watch)) as again:
            return self.settle(list(islice(again, len(latest))), watch)

    def undo_if_outgrown(self) -> tuple[int, int, int] | None:
        """In place of `settle`, when no more steps can be taken. Returns where to go on from, if it undid them."""
        if self._capture:
            self._capture.may_have_changed = True
        return self._rewind.go_back_if_outgrown() if self._rewind else None

    def follow(self) -> bool:
        """From now on, run the model as it is now. Returns whether that is another program."""
        if (program := self.run.program.current()) is self.run.program:
            return False
        if program.whole_model and not self.run.program.whole_model:
            warn(f"The model has changed. {cost_of_running_whole(program.whole_model)}")
        self.run = self.run.following(program)
        if not self._placement.holds(topology := program.edges.graph.topology):
            self._placement = passing_placement(topology, self.run.device)
        self.feed = Feed(self.run, self._placement)
        if self._capture:
            self._capture.follow(self.run, self.feed)
        return True

    def forward(self, batch: MicroBatch, watch: Stopwatch) -> Tensor:
        if self._capture and isinstance(batch.sample, DeferredSample):
            return self._capture.forward(batch.sample, watch)
        with watch.section("fetch"):
            inputs = self.feed.inputs(batch)
        return self.run.forward(inputs, watch)

    def forward_as_it_is(self, batch: MicroBatch) -> Tensor:
        """The prediction, for a loop of the user's own: it may have changed the model, or its mode, since the batch."""
        program, made_for = self.run.program.current(), self.run.program
        if program is made_for:
            return program.returns.prediction(self.forward(batch, Stopwatch()))
        sample, (ours, theirs) = batch.sample, (program.blocks, made_for.blocks)
        if theirs is None:  # a subgraph serves any mode of a model that was run whole
            return made_for.returns.prediction(self.forward(batch, Stopwatch()))
        is_covered = ours is not None and ours <= theirs and program.edges is made_for.edges
        if not (is_covered and made_for.covers(program)):
            raise OptionError("The model has changed, and needs other batches than this one. Call `batches()` again.")
        blocks = sample.blocks[-ours:] if ours else (bare(sample.blocks[-1].targets),)
        tables = placed_tables(program, self._placement)
        inputs = placed_inputs(program, replace(sample, blocks=blocks), tables, self._placement)
        with self.run.precision.forward():
            return program.returns.prediction(program.forward(inputs, Stopwatch()).float())

    def _seed_dropout(self, epoch: int, step: int) -> None:
        rank = [self.world.rank] if self.world.rank else []  # rank 0 draws what a single process does
        for generator in (torch.default_generator, generator_of(self.run.device)):
            generator.manual_seed(derive_key(self.run.options.seed, "dropout", epoch, step, *rank))

    @property
    def _is_whole(self) -> bool:
        return self.micro_batches == self.world.size == 1

    def _gradients(self, batches: Iterator[MicroBatch], watch: Stopwatch) -> Step:
        self.optimization.optimizer.zero_grad()
        loss_sum, total_weight, items = torch.zeros((), device=self.run.device), 0.0, 0
        with self.run.precision.step():
            for batch in batches:
                loss = self.run.task.loss(self.forward(batch, watch), batch.targets, self.run.program.returns)
                weight = batch.targets.total_weight
                self.optimization.backward(loss if self._is_whole else loss * (weight / self._usual_weight))
                loss_sum = loss_sum.add(loss.detach().reshape(()), alpha=weight)
                total_weight, items = total_weight + weight, items + len(batch.items)
        return Step(loss_sum, torch.tensor([total_weight, items], dtype=torch.float64))

    def _over_all_ranks(self, step: Step, replica: Replica) -> Step:
        """Add up the counts, and average the gradients. Both travel on the device, so the host goes on."""
        total_weight, items = step.counts.tolist()
        outgrown = self._rewind.outgrown if self._rewind else 0
        sums = step.loss_sum.new_empty(4, dtype=torch.float64)
        for place, value in enumerate((step.loss_sum, total_weight, items, outgrown)):
            sums[place].fill_(value)
        self.world.add_up(sums, sums.device)
        if self._rewind:
            self._rewind.outgrown.copy_(sums[3].sign())
        # The user's own loss might read any parameter.
        idle = frozenset() if self.run.has_own_loss else self.run.program.idle_parameters
        replica.average_gradients(has_items=items > 0, idle=idle)
        return Step(sums[0].float(), sums[1:3])

    def _apply(self, step: Step, number: int) -> Step:
        """Each rank's gradient is a sum over its items, so their mean over the total weight is the whole batch's."""
        try:
            step = self._over_all_ranks(step, self.replica) if self.replica else step
            if step.loss_sum.is_cpu:
                check_finite(float(step.loss_sum), number)
            self.optimization.step(None if self._is_whole else step.counts[0] / self._usual_weight / self.world.size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # Some weights may have changed, so the step cannot be taken again.
            raise out_of_memory(self.run.device, "The optimiser", str(error), "Use a smaller model.") from error
        return step

    def _split(self, reason: str) -> None:
        run, count = self.run, self.micro_batches
        self.optimization.optimizer.zero_grad()
        if self._capture:
            self._capture.forget()
        release_all(run.device)
        can_be_cut = run.schedule.divisible or run.program.blocks is not None
        if not can_be_cut or count >= min(MOST_MICRO_BATCHES, self._usual_weight):
            changes = "Use neighbour sampling, smaller fan-outs or a narrower model"
            changes += "." if run.device.type == "cpu" else ", or set placement='cached' and lower `device_memory`."
            what = "A step" if count == 1 else f"A step, even in {count} micro-batches,"
            raise out_of_memory(run.device, what, reason, changes)
        self.micro_batches *= 2
        warn(f"A step ran out of memory. From now on each is taken in {2 * count} micro-batches.", any_rank=True)
