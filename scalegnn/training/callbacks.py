"""What watches a `fit`: the user's callbacks, and the TensorBoard log."""

from typing import Generic, TypeVar

from scalegnn.errors import OptionError
from scalegnn.files import PathLike
from scalegnn.training.result import Epoch, Result

# The Trainer, which a fit only passes on.
Owner = TypeVar("Owner")


class Hooks(Generic[Owner]):
    def on_fit_start(self, trainer: Owner) -> None:
        """Before the first step."""

    def on_step_end(self, trainer: Owner, step: int, loss: float) -> None:
        """After each optimiser step, counted from 1. The gradients are still in place.

        On a GPU, overriding this makes the host wait for every step's loss.
        """

    def on_epoch_end(self, trainer: Owner, epoch: Epoch) -> None:
        """After each epoch and its validation."""

    def on_fit_end(self, trainer: Owner, result: Result) -> None:
        """After the best weights are back in the model, even if training was interrupted."""


def needs_each_step(hooks: Hooks[Owner]) -> bool:
    """Otherwise it can take the losses in bunches."""
    is_overridden = getattr(hooks.on_step_end, "__func__", None) is not Hooks.on_step_end
    return is_overridden and not isinstance(hooks, TensorBoard)


class TensorBoard(Hooks[Owner]):
    def __init__(self, folder: PathLike) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise OptionError("Logging to TensorBoard needs its package: pip install tensorboard.") from error
        self._folder, self._open = folder, SummaryWriter

    def on_fit_start(self, trainer: Owner) -> None:
        try:
            self._writer = self._open(str(self._folder))
        except OSError as error:
            raise OptionError(f"Cannot write TensorBoard logs to {self._folder}: {error}.") from error

    def on_step_end(self, trainer: Owner, step: int, loss: float) -> None:
        self._writer.add_scalar("step/loss", loss, step)

    def on_epoch_end(self, trainer: Owner, epoch: Epoch) -> None:
        scalars = {f"epoch/{name}": value for name, value in vars(epoch).items() if isinstance(value, float)}
        scalars |= {f"valid/{name}": value for name, value in (epoch.valid_metrics or {}).items()}
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, epoch.epoch)

    def on_fit_end(self, trainer: Owner, result: Result) -> None:
        self._writer.close()
