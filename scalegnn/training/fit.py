"""The training loop. It is the same for one process and for many."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from scalegnn.errors import DataError, OptionError, StorageError
from scalegnn.hardware.devices import forked_generators, peak_device_bytes, reset_peak
from scalegnn.hardware.memory import PeakMemory
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.options import MAX_EPOCHS, FitOptions, changed
from scalegnn.progress import Progress, warn
from scalegnn.training.best import Best
from scalegnn.training.checkpoints import Checkpoints
from scalegnn.training.description import configuration
from scalegnn.training.limits import choose_limits
from scalegnn.training.position import OpenEpoch, Position, capture, restore
from scalegnn.training.result import Epoch, Result
from scalegnn.training.signals import Signals, stop_for
from scalegnn.training.steps import Step, check_finite

if TYPE_CHECKING:
    from scalegnn.training.trainer import Trainer

# On a GPU, losses are read this many steps at a time, so that the host does not wait for each.
_MOST_PENDING = 128


class _News(NamedTuple):
    """What any rank has to tell the others."""

    stop: bool = False
    checkpoint: bool = False  # it is time for one
    signal: int = 0


class Fit:
    """One call of `Trainer.fit`, from its start or from a `saved` checkpoint."""

    def __init__(self, trainer: "Trainer", options: FitOptions, saved: dict[str, Any] | None) -> None:
        self._trainer, self._options, self._saved = trainer, options, saved
        self._at = Position(options=vars(options))
        self._best = Best(trainer.model, trainer._metric, minimize=trainer._minimize)
        self._signals = Signals()
        self._smoothed: float | None = None
        self._all_traffic: dict[str, float] | None = None

    def run(self) -> Result:
        trainer, trains = self._trainer, self._trainer._executor.trains
        if trains:
            self._begin()
        elif unused := changed(self._options).keys() - {"eval"}:
            raise OptionError(f"Label propagation has nothing to train, so `{unused.pop()}` does not apply.")
        for callback in trainer._callbacks:
            callback.on_fit_start(trainer)
        self._start, stopped_by, peak = time.perf_counter(), "error", PeakMemory()
        try:
            reset_peak(trainer.device)
            with peak, forked_generators(trainer.device), torch.enable_grad():
                trainer._prepare()
                ended = self._train() if trains else "done"
                self._spread_labels()
            peak.private = round(trainer._world.sum([peak.private])[0])
            self._all_traffic = trainer._over_ranks(self._traffic())
            stopped_by = ended
        except (KeyboardInterrupt, SystemExit):
            stopped_by = "interruption"
            raise
        finally:
            self._best.restore()
            if trains:
                trainer._optimization.end()
            trainer.model.eval()
            result = trainer.result = self._result(stopped_by, peak)
            for callback in trainer._callbacks:
                callback.on_fit_end(trainer, result)
        return result

    def _begin(self) -> None:
        trainer = self._trainer
        limits = self._limits = choose_limits(trainer, self._options)
        trainer._optimization.begin(
            None if limits.open_ended else limits.steps,
            limits.usual_patience // (limits.eval_every or 1),
            minimize=trainer._minimize,
            validates=limits.eval_every is not None,
        )
        if trainer._checkpoints:
            trainer._checkpoints.check(capture(trainer, self._at, self._best))
        if limits.open_ended:
            trainer._say(f"Training until {limits.patience} epochs bring no better score, {MAX_EPOCHS} at most.")
        if (limits.eval_every or 1) > 1 and not self._options.eval_every:
            trainer._say(f"Validation costs more than an epoch here, so it runs every {limits.eval_every} epochs.")

    def _train(self) -> str:
        trainer, limits = self._trainer, self._limits
        if self._saved is not None:
            self._resume(self._saved)
        elif trainer.result is not None and limits.eval_every:
            self._best.offer(self._validate(trainer._options.eval_fanout), 0, 0.0)
        at, total, show = self._at, None if limits.open_ended else limits.steps, not trainer._options.quiet
        with (
            self._signals.held() if trainer._checkpoints else nullcontext(),
            Progress("Training", total, unit="step", show=show, delay=0) as progress,
        ):
            progress.advance(at.steps)
            while at.ended is None:
                at.open = at.open or OpenEpoch(draw=trainer._next_epoch(), lr=trainer._optimization.lr)
                with self._surviving_outage():
                    self._take_steps(at.open, progress)
                epoch = self._close(at.open)
                progress.report(str(epoch))
                trainer._optimization.end_epoch(epoch.valid)
                for callback in trainer._callbacks:
                    callback.on_epoch_end(trainer, epoch)
                try:
                    number = self._confer()().signal
                except RuntimeError:  # another rank has left, as when a signal reaches it in validation
                    self._checkpoint()
                    raise
                at.ended = "callback" if trainer._stop_requested else self._reason_to_end()
                if at.ended or number:
                    self._checkpoint(number)
        return at.ended

    @contextmanager
    def _surviving_outage(self) -> Iterator[None]:
        """A store that fails ends a step before any weight changes, so the run can go on from there."""
        trainer = self._trainer
        try:
            yield
        except (StorageError, DataError, RuntimeError) as error:
            if trainer._data.traffic is None or (isinstance(error, RuntimeError) and trainer._world.size == 1):
                raise
            if trainer._world.rank or not self._at.steps:
                raise
            checkpoints = trainer._checkpoints or Checkpoints.for_rescue(trainer._options)
            self._at.seconds = time.perf_counter() - self._start
            checkpoints.write(capture(trainer, self._at, self._best))
            if isinstance(error, RuntimeError):  # another rank has met the failure, and left
                raise
            how = "`resume`" if trainer._checkpoints else "that as `checkpoint`, and `resume`,"
            raise type(error)(
                f"{error} Step {self._at.steps:,} has a checkpoint in {checkpoints.folder}. Set {how} to go on from it."
            ) from None

    def _resume(self, saved: dict[str, Any]) -> None:
        at = self._at = restore(self._trainer, saved, self._best)
        self._start -= at.seconds
        if at.ended is None or at.options != vars(self._options):  # a run that has ended may be given more to do
            at.options, at.ended = vars(self._options), None if at.open else self._reason_to_end()
        state = "had ended after" if at.ended else "goes on from"
        self._trainer._say(f"The checkpointed run {state} step {at.steps:,}.")

    def _reason_to_end(self) -> str | None:
        limits, last = self._limits, self._at.epochs[-1]
        if self._at.steps >= limits.steps:
            return "max_steps" if limits.steps == self._options.max_steps else "epochs"
        stalled = last.valid is not None and limits.patience and last.epoch - self._best.last_gain >= limits.patience
        return "patience" if stalled else None

    def _take_steps(self, epoch: OpenEpoch, progress: Progress) -> None:
        trainer, at, watch = self._trainer, self._at, Stopwatch()
        watch.seconds.update(epoch.seconds)
        trainer.model.train()
        eager = trainer.device.type == "cpu" or any(callback._needs_each_step for callback in trainer._callbacks)
        eager = any(trainer._world.sum([eager]))
        # Several GPUs hear of a signal one step late, so that no step waits for a reduction on the host.
        hears_late, unheard = not eager and trainer._world.size > 1, None
        pending: list[Step] = []
        before = self._traffic()
        with closing(trainer._stepper.epoch(epoch.draw, epoch.steps, at.steps, watch)) as steps, ExitStack() as ending:
            ending.callback(self._count, pending, epoch, watch)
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
                if news.signal or news.checkpoint or (trainer._checkpoints and trainer._checkpoints.is_step(at.steps)):
                    self._count(pending, epoch, watch)
                    self._checkpoint(news.signal)
                    unheard = None  # it would ask for this checkpoint again
        if before and (after := self._traffic()):
            epoch.traffic = {name: after[name] - before[name] for name in after}

    def _traffic(self) -> dict[str, float] | None:
        traffic = self._trainer._data.traffic
        return traffic.counts() if traffic else None

    def _count(self, pending: list[Step], epoch: OpenEpoch, watch: Stopwatch) -> None:
        """Read the losses of the latest steps. This waits for the device."""
        with watch.section("step"):
            totals = torch.stack([step.total for step in pending]).tolist() if pending else []
            counts = torch.stack([step.counts for step in pending]).tolist() if pending else []
        epoch.seconds = dict(watch.seconds)
        first = self._at.steps - len(pending) + 1
        pending.clear()
        for number, (total, (mass, seeds)) in enumerate(zip(totals, counts, strict=True), first):
            check_finite(total, number)
            epoch.total, epoch.mass, epoch.seeds = epoch.total + total, epoch.mass + mass, epoch.seeds + round(seeds)
            for callback in self._trainer._callbacks:
                callback.on_step_end(self._trainer, number, total / (mass or 1))

    def _confer(self) -> Callable[[], _News]:
        """Send this rank's news. Call the result to hear that of all. One rank's `stop` holds for all."""
        trainer, received = self._trainer, self._signals.received
        due = trainer._checkpoints is not None and trainer._checkpoints.is_time()
        flags = trainer._world.start_sum(
            [trainer._stop_requested, due, received == signal.SIGINT, received == signal.SIGTERM]
        )

        def hear() -> _News:
            stop, checkpoint, interrupted, terminated = map(bool, flags())
            trainer._stop_requested |= stop
            return _News(stop, checkpoint, signal.SIGTERM if terminated else signal.SIGINT if interrupted else 0)

        return hear

    def _checkpoint(self, number: int = 0) -> None:
        """And stop, if that is for the signal of this `number`."""
        if (checkpoints := self._trainer._checkpoints) is not None:
            self._at.seconds = time.perf_counter() - self._start
            checkpoints.write(capture(self._trainer, self._at, self._best))
            if number:
                self._trainer._say(f"Stopped after step {self._at.steps:,}, with a checkpoint in {checkpoints.folder}.")
                self._trainer._world.sum([0])  # torchrun ends all ranks once one has gone
                raise stop_for(number)

    def _close(self, open: OpenEpoch) -> Epoch:
        trainer, limits, at, watch = self._trainer, self._limits, self._at, Stopwatch()
        if not open.seeds and open.steps == limits.steps_per_epoch:
            warn(
                "No batch of an epoch held a labelled training node. Check the sampler's seeds, or enlarge its batches."
            )
        traffic = trainer._over_ranks(open.traffic)
        number, scores, sampled = len(at.epochs) + 1, None, None
        last = at.steps >= limits.steps or trainer._stop_requested
        if limits.eval_every and (number % limits.eval_every == 0 or last):
            try:
                with self._surviving_outage(), watch.section("valid"), self._signals.prompt():
                    scores = self._validate(trainer._options.eval_fanout)
                    if trainer._sampled_validation:
                        sampled = self._validate(trainer._sampled_validation)[trainer._metric]
            except BaseException:  # whatever ended it, the epoch's steps are whole
                self._checkpoint()
                raise
            self._best.offer(scores, number, time.perf_counter() - self._start)
        step, sample, fetch = (open.seconds.get(name, 0.0) for name in ("step", "sample", "fetch"))
        epoch = Epoch(
            epoch=number,
            loss=open.total / (open.mass or 1),
            seconds=step,
            valid=scores[trainer._metric] if scores else None,
            valid_metrics=scores,
            valid_sampled=sampled,
            valid_seconds=watch.seconds["valid"],
            sampling_seconds=sample,
            fetching_seconds=fetch,
            compute_seconds=step - sample - fetch,
            nodes_per_second=open.seeds / step,
            steps=open.steps,
            lr=open.lr,
            storage=traffic,
        )
        at.epochs.append(epoch)
        at.open = None
        return epoch

    def _validate(self, fanout: Sequence[int] | None) -> dict[str, float]:
        trainer = self._trainer
        return trainer._world.first(trainer._scorer().score("valid", fanout, smoothed=False, show=False))

    def _spread_labels(self) -> None:
        """Score what `predict` will return, where that is not the model's own output."""
        trainer = self._trainer
        if trainer._predictor.spreads_labels and self._options.eval and trainer._has("valid"):
            self._best.restore()
            self._smoothed = trainer.evaluate("valid")[trainer._metric]
            self._best.seconds = time.perf_counter() - self._start

    def _result(self, stopped_by: str, peak: PeakMemory) -> Result:
        trainer, at = self._trainer, self._at
        return Result(
            metric=trainer._metric,
            valid=self._best.score if self._smoothed is None else self._smoothed,
            loss=at.epochs[-1].loss if at.epochs else None,
            steps=at.steps,
            epochs=at.epochs,
            best_epoch=self._best.epoch,
            seconds_to_best=self._best.seconds,
            seconds=time.perf_counter() - self._start,
            preprocessing_seconds=trainer._preprocessing.seconds["all"],
            stopped_by=stopped_by,
            path=trainer._executor.path,
            peak_private_bytes=peak.private,
            peak_mapped_bytes=peak.mapped,
            peak_device_bytes=peak_device_bytes(trainer.device),
            world_size=trainer._world.size,
            storage=self._all_traffic,
            coarsening=coarsening.report if (coarsening := trainer._work.graph.coarsening) else None,
            config=configuration(trainer, self._options),
        )
