"""One call of `fit`: epochs of the loop's steps, with validation, callbacks and checkpoints between them."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Generic, NamedTuple

import torch

from scalegnn.engine.loop import Loop, Step, check_finite
from scalegnn.errors import DataError, StorageError
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.inference.evaluation import Evaluation
from scalegnn.options import MAX_EPOCHS, FitOptions
from scalegnn.progress import Progress, say, warn
from scalegnn.training.callbacks import Callback, TrainerT, needs_each_step
from scalegnn.training.checkpoints import Checkpoints
from scalegnn.training.checks import sums_sampled_neighbours
from scalegnn.training.limits import choose_limits
from scalegnn.training.result import Epoch, traffic_of_all
from scalegnn.training.serialization import State
from scalegnn.training.signals import Signals, stop_for
from scalegnn.training.state import History, OpenEpoch, Position, ReadArray, capture, restore

# On a GPU, losses are read this many steps at a time, so that the host does not wait for each.
_MOST_PENDING = 128


class _News(NamedTuple):
    """What any rank has to tell the others."""

    stop: bool = False  # a callback asks for it, or the time is up
    checkpoint: bool = False  # it is time for one
    signal: int = 0


class Fit(Generic[TrainerT]):
    """Making one refuses what cannot work. `position` is how far it has come, even after an error."""

    def __init__(
        self,
        loop: Loop,
        evaluation: Evaluation,
        history: History,
        checkpoints: Checkpoints | None,
        options: FitOptions,
        callbacks: Sequence[Callback[TrainerT]],
        owner: TrainerT,
    ) -> None:
        self._loop, self._evaluation, self._history, self._checkpoints = loop, evaluation, history, checkpoints
        self._options, self._callbacks, self._owner = options, callbacks, owner
        self._run, self._world, self._signals = loop.run, loop.world, Signals()
        self.position = Position(options=vars(options))
        self.resumed_seconds = 0.0  # those before the checkpoint that it goes on from
        self._is_out_of_time = False  # as all ranks have heard
        limits = self._limits = choose_limits(loop.run, evaluation, options)
        loop.optimization.begin(
            None if limits.open_ended else limits.steps,
            limits.usual_patience // (limits.eval_every or 1),
            minimize=evaluation.minimize,
            validates=limits.eval_every is not None,
        )
        if checkpoints:
            checkpoints.check(capture(loop, history, self.position))
        if limits.open_ended:
            self._say(f"Training until {limits.patience} epochs bring no better score, {MAX_EPOCHS} at most.")
        if (limits.eval_every or 1) > 1 and not options.eval_every:
            self._say(f"Validation costs more than an epoch here, so it runs every {limits.eval_every} epochs.")

    def _say(self, message: str) -> None:
        if not self._run.options.quiet:
            say(message)

    @property
    def _seconds(self) -> float:
        return time.perf_counter() - self._start + self.resumed_seconds

    def train(self, start: float) -> str:
        """Go on from the checkpoint, if there is one. Returns why it ended."""
        self._start, limits, optimization = start, self._limits, self._loop.optimization
        if self._checkpoints and self._checkpoints.saved:
            self._resume(self._checkpoints.saved, self._checkpoints.read_array)
        elif self._history.latest is not None and limits.eval_every:
            self._offer(self._validate(self._run.options.eval_fanout), 0, 0.0)
        at, total = self.position, None if limits.open_ended else limits.steps
        with (
            self._signals.held() if self._checkpoints else nullcontext(),
            Progress("Training", total, unit="step", show=not self._run.options.quiet, delay=0) as progress,
        ):
            progress.advance(at.steps)
            while at.ended is None:
                at.open = at.open or OpenEpoch(sampler_epoch=self._history.next_epoch(), lr=optimization.lr)
                with self._surviving_outage():
                    self._take_steps(at.open, progress)
                epoch = self._close(at.open)
                progress.report(str(epoch))
                optimization.end_epoch(epoch.valid)
                for callback in self._callbacks:
                    callback.on_epoch_end(self._owner, epoch)
                try:
                    news = self._confer()()
                except RuntimeError:  # another rank has left, as when a signal reaches it in validation
                    self._checkpoint()
                    raise
                at.ended = "callback" if self._history.stop_requested else self._reason_to_end()
                if at.ended or news.signal:
                    self._checkpoint(news.signal)
        return at.ended

    @contextmanager
    def _surviving_outage(self) -> Iterator[None]:
        """A store that fails ends a step before any weight changes, so the run can go on from there."""
        try:
            yield
        except (StorageError, DataError, RuntimeError) as error:
            if self._run.given.traffic is None or (isinstance(error, RuntimeError) and self._world.size == 1):
                raise
            if self._world.rank or not self.position.steps:
                raise
            checkpoints = self._checkpoints or Checkpoints.for_rescue(self._run.options)
            self._write(checkpoints)
            if isinstance(error, RuntimeError):  # another rank has met the failure, and left
                raise
            how = "`resume`" if self._checkpoints else "that as `checkpoint`, and `resume`,"
            where = f"Step {self.position.steps:,} has a checkpoint in {checkpoints.folder}."
            raise type(error)(f"{error} {where} Set {how} to go on from it.") from None

    def _resume(self, saved: State, read: ReadArray) -> None:
        at = self.position = restore(self._loop, self._history, saved, read)
        self.resumed_seconds = at.seconds
        # A run that has ended may be given more to do. An older checkpoint lacks the newer options.
        if at.ended is None or vars(FitOptions()) | at.options != vars(self._options):
            at.options, at.ended = vars(self._options), None if at.open else self._reason_to_end()
        self._say(f"The checkpointed run {'had ended after' if at.ended else 'goes on from'} step {at.steps:,}.")

    def _reason_to_end(self) -> str | None:
        limits, at, last = self._limits, self.position, self.position.epochs[-1]
        if at.steps >= limits.steps:
            return "max_steps" if limits.steps == self._options.max_steps else "epochs"
        if self._is_out_of_time:
            return "max_seconds"
        stalled = last.valid is not None and limits.patience and last.epoch - at.best.last_gain >= limits.patience
        return "patience" if stalled else None

    def _take_steps(self, epoch: OpenEpoch, progress: Progress) -> None:
        at, watch, traffic = self.position, Stopwatch(), self._run.given.traffic
        watch.seconds.update(epoch.seconds)
        self._run.model.train()
        eager = any(self._world.sum([self._run.device.type == "cpu" or any(map(needs_each_step, self._callbacks))]))
        # Several GPUs hear of a signal one step late, so that no step waits for a reduction on the host.
        hears_late, unheard = not eager and self._world.size > 1, None
        pending: list[Step] = []
        before = traffic.counts() if traffic else {}
        steps = self._loop.steps(epoch.sampler_epoch, epoch.steps, at.steps, watch)
        with closing(steps), ExitStack() as ending:
            ending.callback(self._count_after_failure, pending, epoch, watch)
            while epoch.steps < self._limits.steps_per_epoch and at.steps < self._limits.steps:
                with watch.section("step"):
                    pending.append(next(steps))
                at.steps, epoch.steps = at.steps + 1, epoch.steps + 1
                progress.advance()
                if eager or len(pending) == _MOST_PENDING:
                    self._count(pending, epoch, watch)
                hear: Callable[[], _News] | None = self._confer()
                if hears_late:
                    hear, unheard = unheard, hear
                news = hear() if hear else _News()
                if news.stop:
                    break
                if news.signal or news.checkpoint or (self._checkpoints and self._checkpoints.is_step(at.steps)):
                    self._count(pending, epoch, watch)
                    self._checkpoint(news.signal)
                    unheard = None  # it would ask for this checkpoint again
            self._count(pending, epoch, watch)
        if traffic:
            epoch.traffic = {name: count - before[name] for name, count in traffic.counts().items()}

    def _count_after_failure(self, pending: list[Step], epoch: OpenEpoch, watch: Stopwatch) -> None:
        """The other ranks may be gone, so steps that would have to be taken again are dropped."""
        if self._loop.undo_if_outgrown():
            self.position.steps -= len(pending)
            epoch.steps -= len(pending)
            pending.clear()
        self._count(pending, epoch, watch)

    def _count(self, pending: list[Step], epoch: OpenEpoch, watch: Stopwatch) -> None:
        """Read the losses of the latest steps. This waits for the device."""
        with watch.section("step"):
            pending[:] = self._loop.settle(pending, watch)
            losses = torch.stack([step.loss_sum for step in pending]).tolist() if pending else []
            counts = torch.stack([step.counts for step in pending]).tolist() if pending else []
        epoch.seconds, first = dict(watch.seconds), self.position.steps - len(pending) + 1
        pending.clear()
        for number, (loss_sum, (weight, items)) in enumerate(zip(losses, counts, strict=True), first):
            check_finite(loss_sum, number)
            epoch.loss_sum += loss_sum
            epoch.total_weight += weight
            epoch.items += round(items)
            for callback in self._callbacks:
                callback.on_step_end(self._owner, number, loss_sum / (weight or 1))

    def _confer(self) -> Callable[[], _News]:
        """Send this rank's news. Call the result to hear that of all. One rank's `stop` holds for all."""
        due, received = self._checkpoints is not None and self._checkpoints.is_time(), self._signals.received
        is_late = self._options.max_seconds is not None and self._seconds >= self._options.max_seconds
        flags = self._world.start_sum(
            [self._history.stop_requested, is_late, due, received == signal.SIGINT, received == signal.SIGTERM]
        )

        def hear() -> _News:
            asked, late, checkpoint, interrupted, terminated = map(bool, flags())
            self._history.stop_requested |= asked
            self._is_out_of_time |= late
            stop = asked or late
            if terminated or interrupted:
                return _News(stop, checkpoint, signal.SIGTERM if terminated else signal.SIGINT)
            return _News(stop, checkpoint)

        return hear

    def _write(self, checkpoints: Checkpoints) -> None:
        self.position.seconds = self._seconds
        checkpoints.write(capture(self._loop, self._history, self.position))

    def _checkpoint(self, number: int = 0) -> None:
        """And stop, if that is for the signal of this `number`."""
        if self._checkpoints is not None:
            self._write(self._checkpoints)
            if number:
                self._say(
                    f"Stopped after step {self.position.steps:,}, with a checkpoint in {self._checkpoints.folder}."
                )
                self._world.sum([0])  # torchrun ends all ranks once one has gone
                raise stop_for(number)

    def _close(self, open: OpenEpoch) -> Epoch:
        limits, at, watch, metric = self._limits, self.position, Stopwatch(), self._evaluation.metric
        if not open.items and open.steps == limits.steps_per_epoch:
            warn(
                "No batch of an epoch held a labelled training node. Check the sampler's seeds, or enlarge its batches."
            )
        traffic = traffic_of_all(self._world, open.traffic)
        number, scores, sampled = len(at.epochs) + 1, None, None
        last = at.steps >= limits.steps or self._history.stop_requested or self._is_out_of_time
        if limits.eval_every and (number % limits.eval_every == 0 or last):
            try:
                with self._surviving_outage(), watch.section("valid"), self._signals.prompt():
                    scores = self._validate(self._run.options.eval_fanout)
                    if sums_sampled_neighbours(self._run):
                        sampled = self._validate(self._evaluation.on_original.fallback.fanout)[metric]
            except BaseException:  # whatever ended it, the epoch's steps are whole
                self._checkpoint()
                raise
            self._offer(scores, number, self._seconds)
        step, sample, fetch = (open.seconds.get(name, 0.0) for name in ("step", "sample", "fetch"))
        epoch = Epoch(
            epoch=number,
            loss=open.loss_sum / (open.total_weight or 1),
            seconds=step,
            valid=scores[metric] if scores else None,
            valid_metrics=scores,
            valid_sampled=sampled,
            valid_seconds=watch.seconds["valid"],
            sampling_seconds=sample,
            fetching_seconds=fetch,
            compute_seconds=step - sample - fetch,
            nodes_per_second=open.items / step,
            steps=open.steps,
            lr=open.lr,
            storage=traffic,
        )
        at.epochs.append(epoch)
        at.open = None
        return epoch

    def _validate(self, fanout: Sequence[int] | None) -> dict[str, float]:
        return self._world.first(self._evaluation.score("valid", fanout, smoothed=False, show=False))

    def _offer(self, scores: dict[str, float], epoch: int, seconds: float) -> None:
        score, minimize = scores[self._evaluation.metric], self._evaluation.minimize
        self.position.best.offer(self._run, score, scores["loss"], epoch, seconds, minimize=minimize)
