"""Scores for each class, and which classes are taken for which."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from scalegnn.checks import whole_number
from scalegnn.display import html_table, new_figure, text_table
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject
from scalegnn.tasks.metrics import macro_f1

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

NO_CONFUSION = "In a multi-label task a node has several classes, so there is no confusion matrix."
_SHOWN_CLASSES = 50
_LONGEST_NAME = 28  # in a plot
_MOST_NUMBERED = 15  # with more classes, a plot's cells are too small for their numbers


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ClassScores:
    """How well each class is predicted in one split. It prints as a table. A score of 0 / 0 counts as 0.

    Attributes:
        split: the split that was scored.
        names: the name of each class, or else its number. In a multi-label task, the name of each target.
        support: how many of the split's nodes have each class, int64 [classes].
        predicted: how many were predicted to have it, int64 [classes].
        correct: how many of those do have it, int64 [classes].
    """

    split: str
    names: list[str]
    support: np.ndarray
    predicted: np.ndarray
    correct: np.ndarray
    _pairs: sparse.csr_array | None = None  # the confusion matrix; None in a multi-label task

    @property
    def precision(self) -> np.ndarray:
        """Of the nodes that were predicted to have each class, the share that do, as float64 [classes]."""
        return self.correct / np.maximum(self.predicted, 1)

    @property
    def recall(self) -> np.ndarray:
        """Of the nodes that have each class, the share that were found, as float64 [classes]."""
        return self.correct / np.maximum(self.support, 1)

    @property
    def f1(self) -> np.ndarray:
        """The harmonic mean of precision and recall, as float64 [classes]."""
        return 2 * self.correct / np.maximum(self.support + self.predicted, 1)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that are in the split or were predicted."""
        return macro_f1(self.correct, self.support + self.predicted)

    def confusion(self) -> np.ndarray:
        """int64 [classes, classes]. Entry [i, j] counts the nodes of class i that were predicted as class j."""
        return self._confusion().toarray()

    def _confusion(self) -> sparse.csr_array:
        if self._pairs is None:
            raise OptionError(NO_CONFUSION)
        return self._pairs

    def to_dict(self) -> JsonObject:
        """Plain JSON values: `macro_f1`, and a list for each of `class`, `precision`, `recall`, `f1` and `support`."""
        return {"macro_f1": self.macro_f1, "class": self.names} | self._columns()

    def _columns(self) -> dict[str, list[float]]:
        return {name: getattr(self, name).tolist() for name in ("precision", "recall", "f1", "support")}

    def to_pandas(self) -> "DataFrame":
        """A row for each class, by its name."""
        import pandas as pd

        return pd.DataFrame(self._columns(), index=pd.Index(self.names, name="class"))

    def _largest(self, count: int) -> np.ndarray:
        """So many of the classes that occur, in their own order."""
        by_size = np.argsort(-self.support, kind="stable")
        return np.sort(by_size[(self.support + self.predicted)[by_size] > 0][:count])

    def _table(self) -> list[list[str]]:
        scores, shown = np.stack([self.precision, self.recall, self.f1], 1), self._largest(_SHOWN_CLASSES)
        table = [["Class", "Precision", "Recall", "F1", f"{self.split.capitalize()} nodes"]]
        table += [[self.names[k], *(f"{one:.4f}" for one in scores[k]), f"{self.support[k]:,}"] for k in shown]
        if rest := len(self.names) - len(shown):
            table.append([f"({rest:,} more)", "", "", "", f"{self.support.sum() - self.support[shown].sum():,}"])
        return [*table, ["Macro-F1", "", "", f"{self.macro_f1:.4f}", ""]]

    def __repr__(self) -> str:
        return text_table(self._table())

    def _repr_html_(self) -> str:
        return html_table(self._table())

    def plot(self, *, classes: int = 25) -> "Figure":
        """The confusion matrix as a Matplotlib figure. A row is a true class, and shows where its nodes went.

        Args:
            classes: how many to show. The largest are shown, and the rest are added up as one.
        """
        shown = self._largest(whole_number("classes", classes, 1))
        names = [_shortened(self.names[k]) for k in shown]
        place = np.full(len(self.names), len(shown))
        place[shown] = np.arange(len(shown))
        if rest := np.count_nonzero(self.support + self.predicted) - len(shown):
            names.append(f"({rest:,} more)")
        pairs, counts = self._confusion().tocoo(), np.zeros((len(names), len(names)))
        np.add.at(counts, (place[pairs.row], place[pairs.col]), pairs.data)
        shares, side = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1), 4 + 0.22 * len(names)
        with new_figure(side + 2, side) as figure:
            axes = figure.subplots()
            image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
            figure.colorbar(image, shrink=0.8, label="Percent of the true class")
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
            axes.set_yticks(range(len(names)), names)
            axes.set(xlabel="Predicted class", ylabel="True class", title=f"Confusion on the {self.split} nodes")
            for (row, column), share in np.ndenumerate(shares):
                if share >= 0.5 and len(names) <= _MOST_NUMBERED:
                    colour = "white" if share > 55 else "black"
                    axes.text(column, row, f"{share:.0f}", ha="center", va="center", color=colour, fontsize=9)
        return figure


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def _named(names: Sequence[object], classes: int) -> list[str]:
    return [str(names[k]) if k < len(names) and names[k] != "" else str(k) for k in range(classes)]


def of_classes(predicted: np.ndarray, y: np.ndarray, classes: int, names: Sequence[object], split: str) -> ClassScores:
    """From each node's predicted and true class. The matrix is sparse, since there may be thousands of classes."""
    pairs = sparse.csr_array((np.ones(len(y), np.int64), (y, predicted)), shape=(classes, classes))
    counts = {"support": pairs.sum(1), "predicted": pairs.sum(0), "correct": pairs.diagonal()}
    return ClassScores(split=split, names=_named(names, classes), _pairs=pairs, **counts)


def of_targets(claimed: np.ndarray, y: np.ndarray, names: Sequence[object], split: str) -> ClassScores:
    """From the booleans [nodes, targets] of a multi-label prediction. Missing targets count for nothing."""
    claimed, true = claimed & ~np.isnan(y), y == 1
    counts = {"support": true.sum(0), "predicted": claimed.sum(0), "correct": (claimed & true).sum(0)}
    return ClassScores(split=split, names=_named(names, y.shape[1]), **counts)
