"""Code that runs during `Trainer.fit`."""

from typing import TYPE_CHECKING

from scalegnn.errors import OptionError
from scalegnn.files import PathLike
from scalegnn.training.result import Epoch, Result

if TYPE_CHECKING:
    from scalegnn.training.trainer import Trainer


class Callback:
    """Override any of these methods. Each may call `trainer.stop()`."""

    @property
    def _needs_each_step(self) -> bool:
        return getattr(self.on_step_end, "__func__", None) is not Callback.on_step_end

    def on_fit_start(self, trainer: "Trainer") -> None:
        """Before the first step."""

    def on_step_end(self, trainer: "Trainer", step: int, loss: float) -> None:
        """After each optimiser step, counted from 1. The gradients are still in place.

        On a GPU, overriding this makes the host wait for every step's loss.
        """

    def on_epoch_end(self, trainer: "Trainer", epoch: Epoch) -> None:
        """After each epoch and its validation."""

    def on_fit_end(self, trainer: "Trainer", result: Result) -> None:
        """After the best weights are back in the model, even if training was interrupted."""


class TensorBoard(Callback):
    _needs_each_step = False  # it can take the losses in bunches

    def __init__(self, folder: PathLike) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise OptionError("Logging to TensorBoard needs its package: pip install tensorboard.") from error
        self._folder, self._open = folder, SummaryWriter

    def on_fit_start(self, trainer: "Trainer") -> None:
        try:
            self._writer = self._open(str(self._folder))
        except OSError as error:
            raise OptionError(f"Cannot write TensorBoard logs to {self._folder}: {error}.") from error

    def on_step_end(self, trainer: "Trainer", step: int, loss: float) -> None:
        self._writer.add_scalar("step/loss", loss, step)

    def on_epoch_end(self, trainer: "Trainer", epoch: Epoch) -> None:
        scalars = {f"epoch/{name}": value for name, value in vars(epoch).items() if isinstance(value, float)}
        scalars |= {f"valid/{name}": value for name, value in (epoch.valid_metrics or {}).items()}
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, epoch.epoch)

    def on_fit_end(self, trainer: "Trainer", result: Result) -> None:
        self._writer.close()
