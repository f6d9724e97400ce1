"""Node labels, and what they mean."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scalegnn.checks import unknown
from scalegnn.errors import DataError
from scalegnn.options import TASKS
from scalegnn.progress import say

# Whole numbers that are held as floats and go beyond this are taken for quantities, not classes.
_MOST_FLOAT_CLASSES = 1000
_MOST_CLASSES = 1 << 24


@dataclass(frozen=True, eq=False)
class Labels:
    """`values` is kept as given, int64 or float32, so that another task can be chosen without loss.

    Its shape is [nodes], or [nodes, targets]. NaN is unlabelled; so is -1, except in regression.
    """

    values: np.ndarray
    task: str
    width: int  # classes or targets: the number of outputs that a model needs
    class_names: tuple[str, ...] | None = None

    @property
    def has_classes(self) -> bool:
        return self.task in ("multiclass", "binary")

    def check_shape(self) -> None:
        """Raises ValueError, for a manifest's reader to report."""
        columns = self.values.shape[1] if self.values.ndim == 2 else 1
        if self.task == "binary":
            fits = self.values.ndim == 1 and self.width == 2
        elif self.task == "multiclass":
            fits = self.values.ndim == 1 and 2 <= self.width <= _MOST_CLASSES
        else:
            fits = self.width == columns > 0
        if not fits or len(self.class_names or ()) not in (0, self.width):
            raise ValueError(f"the {self.task} labels do not have the width {self.width}")

    def check(self, where: str) -> None:
        if self.has_classes and np.fmax.reduce(self.values, initial=0) >= self.width:
            _refuse(self.values, self.values >= self.width, where, f"There are only {self.width} classes.")

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Classes as int64 [ids] with -1 for none; other targets as float32 [ids, targets] with NaN."""
        values = self.values[ids]
        if self.has_classes:
            return np.nan_to_num(values, nan=-1).astype(np.int64)
        values = values.astype(np.float32).reshape(len(values), self.width)
        return values if self.task == "regression" else np.where(values < 0, np.float32("nan"), values)

    def labelled(self, ids: np.ndarray) -> np.ndarray:
        """Those of `ids` that have a label."""
        values = self.values[ids]
        known = values == values if self.task == "regression" else values >= 0
        return ids[known if known.ndim == 1 else known.any(axis=1)]


def make_labels(
    values: np.ndarray,
    num_nodes: int,
    where: str,
    *,
    task: str | None = None,
    class_names: Sequence[str] | None = None,
    least_classes: int = 0,
) -> Labels:
    """Check labels, and infer the task unless it is given. Classes are counted over all nodes."""
    if task is not None and task not in TASKS:
        raise unknown("task", task, TASKS)
    if values.dtype.kind not in "biuf" or values.ndim not in (1, 2):
        raise DataError(
            f"{where}: labels must be numbers of shape [nodes] or [nodes, targets], not {values.dtype} "
            f"{list(values.shape)}."
        )
    if len(values) != num_nodes:
        raise DataError(f"{where}: there are {len(values)} labels for {num_nodes} nodes.")
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, np.float32 if values.dtype.kind == "f" else np.int64)
    _refuse(values, np.isinf(values), where, "Use a finite number, or NaN for no label.")
    task = task or _infer_task(values, where)
    width = 1 if values.ndim == 1 else values.shape[1]
    if task == "multilabel":
        _refuse(values, _not_flag(values), where, "Multi-label targets are 0 or 1, and -1 or NaN for none.")
    elif task != "regression":
        if values.ndim != 1:
            raise DataError(f"{where}: a {task} task takes one label a node, and there are {width}.")
        advice = "Classes count from 0, with -1 or NaN for none. For quantities, set the task to regression."
        _refuse(values, _not_class(values) | (values >= _MOST_CLASSES), where, advice)
        width = max(int(np.nan_to_num(values).max(initial=1)) + 1, least_classes, len(class_names or ()))
        if task == "binary" and width > 2:
            raise DataError(f"{where}: a binary task has 2 classes, and these labels have {width}.")
    names = tuple(class_names) if class_names and len(class_names) == width else None
    return Labels(values, task, width, names)


def _not_class(values: np.ndarray) -> np.ndarray:
    return (values < -1) | (values > np.floor(values)) if values.dtype.kind == "f" else values < -1


def _not_flag(values: np.ndarray) -> np.ndarray:
    return _not_class(values) | (values > 1)


def _refuse(values: np.ndarray, wrong: np.ndarray, where: str, advice: str) -> None:
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        raise DataError(f"{where}: node {place[0]} has the label {values[place]}. {advice}")


def _infer_task(values: np.ndarray, where: str) -> str:
    if values.ndim == 2:
        return "regression" if _not_flag(values).any() else "multilabel"
    top = np.nan_to_num(values).max(initial=0)
    if values.dtype.kind == "f":
        if _not_class(values).any() or top >= _MOST_FLOAT_CLASSES:
            return "regression"
        if top > 1:
            say(f"{where}: reading whole-number labels as classes. For quantities, set the task to regression.")
    return "binary" if top <= 1 else "multiclass"
