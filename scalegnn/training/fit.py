"""The training loop."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from scalegnn.errors import OptionError
from scalegnn.hardware.devices import forked_generators, peak_device_bytes, reset_peak
from scalegnn.hardware.memory import PeakMemory
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.options import MAX_EPOCHS, PATIENCE_EPOCHS, PATIENCE_STEPS, FitOptions, changed
from scalegnn.progress import Progress, warn
from scalegnn.training.best import Best
from scalegnn.training.prediction import epoch_work
from scalegnn.training.result import Epoch, Result
from scalegnn.training.steps import Step, check_finite

if TYPE_CHECKING:
    from scalegnn.training.trainer import Trainer

# A step costs its forward pass, and up to twice that again going back.
_STEP_OVER_FORWARD = 2.5
# Validation that costs less than this many multiply-adds, about a second, runs every epoch regardless.
_CHEAP_VALIDATION = 4e10
# On a GPU, losses are read this many steps at a time, so that the host does not wait for each.
_MOST_PENDING = 128


@dataclass(frozen=True, kw_only=True)
class _Limits:
    steps_per_epoch: int
    steps: int  # at most
    open_ended: bool  # only patience, or the cap, ends it
    patience: int | None
    eval_every: int | None  # None: no validation


class Fit:
    """One call of `Trainer.fit`."""

    def __init__(self, trainer: "Trainer", options: FitOptions) -> None:
        self._trainer, self._options = trainer, options
        self._epochs: list[Epoch] = []
        self._steps = 0
        self._best = Best(trainer.model, trainer._metric, minimize=trainer._minimize)
        self._smoothed: float | None = None

    def _choose_limits(self) -> _Limits:
        trainer, options = self._trainer, self._options
        per_epoch = len(trainer._schedule)
        validates = options.eval and trainer._task.has("valid")
        open_ended = options.epochs is None and options.max_steps is None
        if not validates and (open_ended or options.patience or options.eval_every):
            why = "the graph has no labelled validation nodes" if options.eval else "evaluation is off"
            raise OptionError(
                f"Early stopping needs validation, and {why}. Give `epochs` or `max_steps`, and no `patience` "
                "or `eval_every`."
            )
        epochs = options.epochs or (math.ceil(options.max_steps / per_epoch) if options.max_steps else MAX_EPOCHS)
        steps = min(epochs * per_epoch, options.max_steps or epochs * per_epoch)
        eval_every = (options.eval_every or self._affordable_interval()) if validates else None
        usual = max(PATIENCE_EPOCHS, math.ceil(PATIENCE_STEPS / per_epoch), 3 * (eval_every or 1))
        trainer._optimization.begin(
            None if open_ended else steps,
            (options.patience or usual) // (eval_every or 1),
            minimize=trainer._minimize,
            validates=validates,
        )
        patience = options.patience or (usual if open_ended else None)
        return _Limits(
            steps_per_epoch=per_epoch, steps=steps, open_ended=open_ended, patience=patience, eval_every=eval_every
        )

    def _affordable_interval(self) -> int:
        """Epochs between validations, such that training outweighs them. Counted, never timed, so it repeats."""
        trainer = self._trainer
        validation = trainer._predictor.work(trainer._task.seeds("valid"), trainer._options.eval_fanout)
        if validation < _CHEAP_VALIDATION:
            return 1
        training = _STEP_OVER_FORWARD * epoch_work(trainer._executor, trainer._schedule)
        return math.ceil(validation / (training or validation))

    def run(self) -> Result:
        trainer, trains = self._trainer, self._trainer._executor.trains
        if trains:
            self._limits = self._choose_limits()
            self._announce()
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
                stopped_by = ended
        except KeyboardInterrupt:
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

    def _announce(self) -> None:
        say, limits = self._trainer._say, self._limits
        if limits.open_ended:
            say(f"Training until {limits.patience} epochs bring no better score, {MAX_EPOCHS} at most.")
        if (limits.eval_every or 1) > 1 and not self._options.eval_every:
            say(f"Validation costs more than an epoch here, so it runs every {limits.eval_every} epochs.")

    def _spread_labels(self) -> None:
        """Score what `predict` will return, where that is not the model's own output."""
        trainer = self._trainer
        if trainer._predictor.spreads_labels and self._options.eval and trainer._task.has("valid"):
            self._best.restore()
            self._smoothed = trainer.evaluate("valid")[trainer._metric]
            self._best.seconds = time.perf_counter() - self._start

    def _validate(self, fanout: Sequence[int] | None) -> dict[str, float]:
        return self._trainer._score("valid", partial(self._trainer._predictor.unsmoothed, fanout=fanout, show=False))

    def _train(self) -> str:
        trainer, limits = self._trainer, self._limits
        if trainer.result is not None and limits.eval_every:
            self._best.offer(self._validate(trainer._options.eval_fanout), 0, 0.0)
        total = None if limits.open_ended else limits.steps
        with Progress("Training", total, unit="step", show=not trainer._options.quiet, delay=0) as progress:
            return self._loop(progress)

    def _loop(self, progress: Progress) -> str:
        trainer, limits = self._trainer, self._limits
        while True:
            epoch = self._epoch(progress)
            self._epochs.append(epoch)
            progress.report(str(epoch))
            trainer._optimization.end_epoch(epoch.valid)
            for callback in trainer._callbacks:
                callback.on_epoch_end(trainer, epoch)
            if trainer._stop_requested:
                return "callback"
            if self._steps == limits.steps:
                return "max_steps" if self._steps == self._options.max_steps else "epochs"
            if epoch.valid is not None and limits.patience and epoch.epoch - self._best.last_gain >= limits.patience:
                return "patience"

    def _epoch(self, progress: Progress) -> Epoch:
        trainer, limits, watch = self._trainer, self._limits, Stopwatch()
        number, lr, first_step = len(self._epochs) + 1, trainer._optimization.lr, self._steps
        trainer.model.train()
        eager = trainer.device.type == "cpu" or any(callback._needs_each_step for callback in trainer._callbacks)
        pending: list[Step] = []
        total = mass = 0.0
        seeds, count = 0, min(limits.steps_per_epoch, limits.steps - self._steps)
        with closing(trainer._stepper.epoch(trainer._next_epoch(), 0, self._steps, watch)) as steps:
            for index in range(count):
                with watch.section("step"):
                    pending.append(next(steps))
                    due = eager or len(pending) == _MOST_PENDING or index == count - 1 or trainer._stop_requested
                    totals = torch.stack([step.total for step in pending]).tolist() if due else []
                self._steps += 1
                progress.advance()
                for late, (step, value) in enumerate(zip(pending, totals, strict=False), 1 - len(pending)):
                    check_finite(value, self._steps + late)
                    total, mass, seeds = total + value, mass + step.mass, seeds + step.seeds
                    for callback in trainer._callbacks:
                        callback.on_step_end(trainer, self._steps + late, value / (step.mass or 1))
                del pending[: len(totals)]
                if trainer._stop_requested and not pending:
                    break
        if not seeds and self._steps - first_step == limits.steps_per_epoch:
            warn(
                "No batch of an epoch held a labelled training node. Check the sampler's seeds, or enlarge its batches."
            )

        scores = sampled = None
        last = self._steps == limits.steps or trainer._stop_requested
        if limits.eval_every and (number % limits.eval_every == 0 or last):
            with watch.section("valid"):
                scores = self._validate(trainer._options.eval_fanout)
                if trainer._sampled_validation:
                    sampled = self._validate(trainer._sampled_validation)[trainer._metric]
            self._best.offer(scores, number, time.perf_counter() - self._start)
        seconds = watch.seconds
        return Epoch(
            epoch=number,
            loss=total / (mass or 1),
            seconds=seconds["step"],
            valid=scores[trainer._metric] if scores else None,
            valid_metrics=scores,
            valid_sampled=sampled,
            valid_seconds=seconds["valid"],
            sampling_seconds=seconds["sample"],
            fetching_seconds=seconds["fetch"],
            compute_seconds=seconds["step"] - seconds["sample"] - seconds["fetch"],
            nodes_per_second=seeds / seconds["step"],
            steps=self._steps - first_step,
            lr=lr,
        )

    def _result(self, stopped_by: str, peak: PeakMemory) -> Result:
        trainer = self._trainer
        return Result(
            metric=trainer._metric,
            valid=self._best.score if self._smoothed is None else self._smoothed,
            loss=self._epochs[-1].loss if self._epochs else None,
            steps=self._steps,
            epochs=self._epochs,
            best_epoch=self._best.epoch,
            seconds_to_best=self._best.seconds,
            seconds=time.perf_counter() - self._start,
            preprocessing_seconds=trainer._preprocessing.seconds["all"],
            stopped_by=stopped_by,
            path=trainer._executor.path,
            peak_private_bytes=peak.private,
            peak_mapped_bytes=peak.mapped,
            peak_device_bytes=peak_device_bytes(trainer.device),
            config=trainer._config(self._options),
        )
