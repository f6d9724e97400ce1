"""What a run measured."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from scalegnn.display import format_seconds, html_table, two_plots
from scalegnn.distributed.world import World
from scalegnn.graph.traffic import with_rates
from scalegnn.progress import counted, format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """What one epoch measured.

    Attributes:
        epoch: its number, counted from 1.
        loss: the mean training loss.
        seconds: the time of training alone, which is the sum of the next three.
        sampling_seconds: the time spent waiting for the sampler.
        fetching_seconds: the time spent reading features.
        compute_seconds: the time spent computing.
        valid: the validation score, or None if this epoch was not validated.
        valid_metrics: all validation metrics by name, or None.
        valid_sampled: for a model that sums its sampled neighbours, the score at the training fan-outs.
        valid_seconds: the time that validation took.
        nodes_per_second: the seeds that were trained on in a second.
        steps: the number of optimiser steps.
        lr: the learning rate.
        storage: for a remote graph, the traffic of these steps.
    """

    epoch: int
    loss: float
    seconds: float
    valid: float | None
    valid_metrics: dict[str, float] | None
    valid_sampled: float | None
    valid_seconds: float
    sampling_seconds: float
    fetching_seconds: float
    compute_seconds: float
    nodes_per_second: float
    steps: int
    lr: float
    storage: dict[str, float] | None = None

    def __str__(self) -> str:
        valid = "" if self.valid is None else f"  valid {self.valid:.4f}"
        sampled = "" if self.valid_sampled is None else f" (sampled {self.valid_sampled:.4f})"
        return f"epoch {self.epoch}  loss {self.loss:.4f}{valid}{sampled}  {self.seconds:.2f} s"

    def to_dict(self) -> dict[str, float]:
        """Its numbers in one flat dict, as MLflow and Weights & Biases take them. What was not measured is left out.

        Each validation metric is there as `valid_NAME`, and a remote graph's traffic as `storage_NAME`.
        """
        numbers = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        for prefix, group in {"valid": self.valid_metrics, "storage": self.storage}.items():
            numbers |= {f"{prefix}_{name}": value for name, value in (group or {}).items() if value is not None}
        return numbers


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `Trainer.fit` returns. In Jupyter it shows as a table.

    Attributes:
        metric: the name of the metric that picked the best epoch.
        valid: the best validation score, which is that of the weights left in the model. With Correct and Smooth it is
            their smoothed score, while each epoch has the model's own.
        loss: the mean training loss of the last epoch.
        steps: the number of optimiser steps.
        epochs: an Epoch for each epoch.
        best_epoch: the number of the best epoch. It is 0 if a second `fit` did not beat the weights it began with.
        seconds_to_best: the time from the start of `fit` to that score, with validation.
        seconds: the time of the whole `fit`.
        preprocessing_seconds: the time to partition, normalise and propagate, or to read those from the cache.
        stopped_by: one of epochs, max_steps, max_seconds, patience, callback, pruning, interruption and error. It is
            "done" if there was nothing to train.
        path: how the model ran.
        peak_private_bytes: the peak of memory that no file backs, summed over the ranks.
        peak_mapped_bytes: the peak of resident pages of mapped files.
        peak_device_bytes: the peak of rank 0's tensors on its GPU.
        world_size: the number of ranks.
        storage: for a remote graph, all its traffic since it was loaded.
        coarsening: for a coarse graph, its report.
        baseline: in a link task, the "method" and the "valid" score of a baseline that learns nothing.
        config: all settings, as in `Trainer.config`.
    """

    metric: str
    valid: float | None
    loss: float | None
    steps: int
    epochs: list[Epoch] = field(repr=False)
    best_epoch: int | None
    seconds_to_best: float | None
    seconds: float
    preprocessing_seconds: float
    stopped_by: str
    path: str
    peak_private_bytes: int
    peak_mapped_bytes: int
    peak_device_bytes: int = 0
    world_size: int = 1
    storage: dict[str, float] | None = None
    coarsening: dict[str, object] | None = field(default=None, repr=False)
    baseline: dict[str, Any] | None = None
    config: dict[str, Any] = field(repr=False)

    def _repr_html_(self) -> str:
        seconds = sum(epoch.seconds for epoch in self.epochs)
        length = f"{counted(len(self.epochs), 'epoch')}, {counted(self.steps, 'step')}"
        rows = {
            f"best valid {self.metric}": "-" if self.valid is None else f"{self.valid:.4f}",
            **({self.baseline["method"]: f"{self.baseline['valid']:.4f}"} if self.baseline else {}),
            "reached after": format_seconds(self.seconds_to_best),
            "trained": f"{length}, stopped by {self.stopped_by}",
            "an epoch": format_seconds(seconds / len(self.epochs) if self.epochs else None),
            "preprocessing": f"{self.preprocessing_seconds:.1f} s",
            "peak memory": format_peaks(self.peak_private_bytes, self.peak_mapped_bytes, self.peak_device_bytes),
        }
        return html_table(rows.items(), has_header=False)

    def to_pandas(self) -> "DataFrame":
        """A row for each epoch, by its number."""
        import pandas as pd

        names = [one.name for one in dataclasses.fields(Epoch)]
        return pd.DataFrame(map(vars, self.epochs), columns=names).set_index("epoch")

    def plot(self) -> "Figure":
        """A Matplotlib figure: the loss and the validation score, by epoch."""
        with two_plots() as (figure, *both):
            titles = {"loss": "Training loss", "valid": f"Validation {self.metric}"}
            for axes, (name, title) in zip(both, titles.items(), strict=True):
                known = [epoch for epoch in self.epochs if getattr(epoch, name) is not None]
                axes.plot([epoch.epoch for epoch in known], [getattr(epoch, name) for epoch in known], ".-")
                axes.set(xlabel="Epoch", title=title)
                axes.xaxis.get_major_locator().set_params(integer=True)
        return figure

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON values."""
        return jsonable(dataclasses.asdict(self))


def combined(first: Result, later: Result) -> Result:
    """A fit on a coarse graph, and a later one on the original, as one."""
    done, best_epoch, seconds_to_best = len(first.epochs), first.best_epoch, first.seconds_to_best
    if later.best_epoch != 0:  # the weights that it began with were beaten, or not validated
        best_epoch = later.best_epoch and done + later.best_epoch
        seconds_to_best = later.seconds_to_best and first.seconds + later.seconds_to_best
    peaks = {name: max(value, getattr(later, name)) for name, value in vars(first).items() if name.startswith("peak_")}
    return dataclasses.replace(
        later,
        steps=first.steps + later.steps,
        epochs=[*first.epochs, *(dataclasses.replace(one, epoch=done + one.epoch) for one in later.epochs)],
        best_epoch=best_epoch,
        seconds_to_best=seconds_to_best,
        seconds=first.seconds + later.seconds,
        coarsening=(first.coarsening or {}) | {"epochs": done, "valid": first.valid},
        config=first.config,
        **peaks,
    )


def traffic_of_all(world: World, traffic: dict[str, float] | None) -> dict[str, float] | None:
    """The sum of every rank's counts, and the mean of their waiting."""
    if traffic is None:
        return None
    every = world.every(traffic)
    total = {name: sum(one[name] for one in every) for name in traffic}
    return with_rates(total | {"waiting_seconds": total["waiting_seconds"] / len(every)})


def format_peaks(private: int, mapped: int, device: int) -> str:
    on_host = f"{format_bytes(private)} private, {format_bytes(mapped)} mapped"
    return f"{on_host}, {format_bytes(device)} on the device" if device else on_host


def jsonable(value: object) -> Any:
    """JSON has no NaN, so it becomes null. An object, such as a user's optimiser, becomes its name."""
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    return getattr(value, "__name__", type(value).__name__)
