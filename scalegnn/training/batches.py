"""Batches for a training loop of the user's own, and the forward pass on one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from scalegnn.engine.feed import MicroBatch
from scalegnn.engine.loop import Loop
from scalegnn.errors import OptionError
from scalegnn.progress import warn
from scalegnn.tasks.links import LinkTask
from scalegnn.tasks.pair_items import DrawnPairs


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's work, which `Trainer.forward` turns into outputs.

    Attributes:
        seeds: the nodes to predict, int64 [n], on the CPU. In a link task, the distinct nodes of `pairs`.
        y: their labels, on the Trainer's device: int64 [n] for classes, and otherwise float32 [n, targets], with NaN
            for a missing target. In a link task it is float32 [P]: 1 for a link, 0 for a negative, or a rating.
        weight: None, or float32 [n] on the Trainer's device. Multiply each seed's loss by it before taking the mean.
        pairs: in a link task, the step's links and then their negatives, int64 [2, P], on the CPU.
    """

    seeds: Tensor
    y: Tensor
    weight: Tensor | None
    _work: MicroBatch = field(repr=False)
    _maker: object = field(repr=False)  # its ids are checked against that one's graph only
    _share: float = field(repr=False)  # its total weight over the mean of all ranks'
    pairs: Tensor | None = None

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> "Batch":
        """The same batch with `y` and `weight` on `device`. The model still runs on the Trainer's device."""
        weight = None if self.weight is None else self.weight.to(device, non_blocking=non_blocking)
        return replace(self, y=self.y.to(device, non_blocking=non_blocking), weight=weight)


@dataclass(frozen=True, eq=False)
class BatchLoader:
    """Like a DataLoader, it gives a new epoch each time that it is iterated, and its length is an epoch's steps."""

    _next_epoch: Callable[[], Iterator[Batch]]
    _steps: int

    def __iter__(self) -> Iterator[Batch]:
        yield from self._next_epoch()  # an iterator that is never read, as Lightning makes, uses up no epoch

    def __len__(self) -> int:
        return self._steps


def batches_of(loop: Loop, epoch: int) -> Iterator[Batch]:
    """This rank's share of each step of an epoch."""
    run, world, updates = loop.run, loop.world, loop.optimization.embeddings
    for step in loop.feed.steps(epoch, world.share):
        work = next(step, None) or loop.feed.empty_batch()
        with world.together("batches", steady=False):
            total_weight, items = world.sum([work.targets.total_weight, len(work.items)])
        if items:
            rows = work.items.seeds if isinstance(work.items, DrawnPairs) else np.asarray(work.items)
            seeds = torch.tensor(run.graph.to_ids(rows), dtype=torch.int64)
            share = world.size * work.targets.total_weight / (total_weight or 1)
            batch = Batch(seeds, work.targets.y, work.targets.weights, work, run.schedule, share)
            if isinstance(run.task, LinkTask):
                pairs = torch.from_numpy(run.task.listed_pairs(work.items))
                batch = replace(batch, y=run.task.listed_labels(work.targets), pairs=pairs)
            yield batch
    if not updates.steps and any(parameter.grad is not None for parameter in updates.parameters):
        warn("The node embeddings have not been updated. Only `trainer.optimizer.step()` does that.")


def forward_on(loop: Loop, batch: Batch) -> Tensor:
    run = loop.run
    if not isinstance(batch, Batch) or batch._maker is not run.schedule:
        raise OptionError("`forward` takes a batch from this trainer's `batches()`.")

    def compute() -> Tensor:
        with run.precision.step():
            out = torch.zeros(0, run.program.outputs, device=run.device)
            if len(batch.seeds):
                out = loop.forward_as_it_is(batch._work)
            if isinstance(run.task, LinkTask):
                run.task.decoder.train(run.model.training)
                return run.task.listed_scores(out, batch._work.targets)
        return run.target_scale.to_user_units(out) if run.target_scale else out

    return loop.replica.forward(compute, batch._share) if loop.replica and torch.is_grad_enabled() else compute()
