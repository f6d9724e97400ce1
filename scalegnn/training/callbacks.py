"""What watches a `fit`: the user's callbacks, and the TensorBoard log."""

import sys
from typing import Generic, TypeVar

from scalegnn.errors import OptionError
from scalegnn.files import PathLike
from scalegnn.training.result import Epoch, Result

# The Trainer, which imports this file.
TrainerT = TypeVar("TrainerT")


class Callback(Generic[TrainerT]):
    """Code that runs during `fit`. Derive from it, override any of its methods, and pass it in `callbacks=[...]`.

    Each method gets the Trainer, and may call `trainer.stop()`. With several ranks, every rank calls them.
    """

    def on_fit_start(self, trainer: TrainerT) -> None:
        """Before the first step. `trainer.config` has all settings of the run."""

    def on_step_end(self, trainer: TrainerT, step: int, loss: float) -> None:
        """After each optimiser step, counted from 1. The gradients are still in place.

        On a GPU, overriding this makes the host wait for every step's loss.
        """

    def on_epoch_end(self, trainer: TrainerT, epoch: Epoch) -> None:
        """After each epoch and its validation. `epoch.to_dict()` has its numbers, ready for a logger."""

    def on_fit_end(self, trainer: TrainerT, result: Result) -> None:
        """After the best weights are back in the model, even if training was interrupted."""


def ending_by(error: BaseException) -> str:
    """The `stopped_by` of a fit that this error ended. Optuna prunes a trial by an exception from a callback."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "interruption"
    return "pruning" if "optuna" in sys.modules and isinstance(error, sys.modules["optuna"].TrialPruned) else "error"


def needs_each_step(callback: Callback[TrainerT]) -> bool:
    """Otherwise it can take the losses in bunches."""
    is_overridden = getattr(callback.on_step_end, "__func__", None) is not Callback.on_step_end
    return is_overridden and not isinstance(callback, TensorBoard)


class TensorBoard(Callback[TrainerT]):
    def __init__(self, folder: PathLike) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise OptionError("Logging to TensorBoard needs its package: pip install tensorboard.") from error
        self._folder, self._open = folder, SummaryWriter

    def on_fit_start(self, trainer: TrainerT) -> None:
        try:
            self._writer = self._open(str(self._folder))
        except OSError as error:
            raise OptionError(f"Cannot write TensorBoard logs to {self._folder}: {error}.") from error

    def on_step_end(self, trainer: TrainerT, step: int, loss: float) -> None:
        self._writer.add_scalar("step/loss", loss, step)

    def on_epoch_end(self, trainer: TrainerT, epoch: Epoch) -> None:
        scalars = {f"epoch/{name}": value for name, value in vars(epoch).items() if isinstance(value, float)}
        scalars |= {f"valid/{name}": value for name, value in (epoch.valid_metrics or {}).items()}
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, epoch.epoch)

    def on_fit_end(self, trainer: TrainerT, result: Result) -> None:
        self._writer.close()
