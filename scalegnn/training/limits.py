"""How long a `fit` goes on, and how often it validates."""

import math
from dataclasses import dataclass

from scalegnn.engine.run import Run
from scalegnn.errors import OptionError
from scalegnn.inference.evaluation import Evaluation
from scalegnn.inference.predictor import epoch_work
from scalegnn.options import MAX_EPOCHS, PATIENCE_EPOCHS, PATIENCE_STEPS, FitOptions

# A step costs its forward pass, and up to twice that again going back.
_STEP_OVER_FORWARD = 2.5
# Validation that costs less than this many multiply-adds, about a second, runs every epoch regardless.
_CHEAP_VALIDATION = 4e10
# But a coarse graph's epoch can take a millisecond.
_LONGEST_CHEAP_INTERVAL = 20


@dataclass(frozen=True, kw_only=True)
class Limits:
    steps_per_epoch: int
    steps: int  # at most
    open_ended: bool  # only patience, or the cap, ends it
    patience: int | None
    usual_patience: int  # for a scheduler, where there is none
    eval_every: int | None  # None: no validation


def check_ending(options: FitOptions, *, validates: bool) -> None:
    if not validates and (options.open_ended or options.patience or options.eval_every):
        why = "the graph has no labelled validation nodes or links" if options.eval else "evaluation is off"
        raise OptionError(
            f"Early stopping needs validation, and {why}. Give `epochs` or `max_steps`, and no `patience` "
            "or `eval_every`."
        )


def choose_limits(run: Run, evaluation: Evaluation, options: FitOptions) -> Limits:
    per_epoch, open_ended = len(run.schedule), options.open_ended
    check_ending(options, validates=(validates := options.eval and evaluation.has("valid")))
    epochs = options.epochs or (math.ceil(options.max_steps / per_epoch) if options.max_steps else MAX_EPOCHS)
    eval_every = (options.eval_every or _affordable_interval(run, evaluation)) if validates else None
    usual = options.patience or max(PATIENCE_EPOCHS, math.ceil(PATIENCE_STEPS / per_epoch), 3 * (eval_every or 1))
    return Limits(
        steps_per_epoch=per_epoch,
        steps=min(epochs * per_epoch, options.max_steps or epochs * per_epoch),
        open_ended=open_ended,
        patience=usual if open_ended or options.patience else None,
        usual_patience=usual,
        eval_every=eval_every,
    )


def _affordable_interval(run: Run, evaluation: Evaluation) -> int:
    """Epochs between validations, such that training outweighs them. Counted, never timed, so it repeats."""
    validation = evaluation.validation_work()
    if (is_cheap := validation < _CHEAP_VALIDATION) and run.graph.coarsening is None:
        return 1
    training = _STEP_OVER_FORWARD * epoch_work(run.program, run.schedule)
    return min(
        math.ceil(validation / (training or validation)), _LONGEST_CHEAP_INTERVAL if is_cheap else MAX_EPOCHS // 10
    )
