"""Scores over many nodes, computed a chunk of rows or a column at a time."""

import math
from collections.abc import Iterator

import numpy as np

_CHUNK_ELEMENTS = 1 << 21


def chunks(matrix: np.ndarray) -> Iterator[slice]:
    step = max(1, _CHUNK_ELEMENTS // max(1, matrix.shape[1]))
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def roc_auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outscores a negative, ties counting half; NaN without both kinds."""
    ones, zeros = np.sort(scores[positive]), np.sort(scores[~positive])
    if not len(ones) or not len(zeros) or np.isnan(scores).any():
        return math.nan
    doubled = np.searchsorted(zeros, ones, "left").sum() + np.searchsorted(zeros, ones, "right").sum()
    return float(doubled) / (2 * len(ones) * len(zeros))


def _columns(out: np.ndarray, y: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for column in range(y.shape[1]):
        known = ~np.isnan(y[:, column])
        if known.any():
            yield out[:, column][known], y[:, column][known]


def _mean_of_defined(values: list[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan


def predicted_classes(out: np.ndarray) -> np.ndarray:
    """A single column is the logit of class 1."""
    if out.shape[1] == 1:
        return (out[:, 0] > 0).astype(np.int64)
    return np.concatenate([out[rows].argmax(1) for rows in chunks(out)])


def macro_f1(hits: np.ndarray, claims: np.ndarray) -> float:
    """`claims` counts each class's true and predicted nodes together. Classes with neither are left out."""
    return float((2 * hits[claims > 0] / claims[claims > 0]).mean()) if claims.any() else 0.0


def multiclass(out: np.ndarray, y: np.ndarray) -> dict[str, float]:
    predicted = predicted_classes(out)
    claims = np.bincount(np.concatenate([y, predicted]))
    hits = np.bincount(y[predicted == y], minlength=len(claims))
    return {"accuracy": int(hits.sum()) / len(y), "macro_f1": macro_f1(hits, claims)}


def binary(out: np.ndarray, y: np.ndarray) -> dict[str, float]:
    margin = out[:, 0] if out.shape[1] == 1 else out[:, 1] - out[:, 0]
    return {"rocauc": roc_auc(margin, y == 1), **multiclass(out, y)}


def multilabel(out: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """ROC AUC is the mean over the targets that have both values, as in OGB. `f1` is micro-averaged."""
    areas, hits, claims = [], [], []
    for scores, truth in _columns(out, y):
        areas.append(roc_auc(scores, truth == 1))
        hits.append(int(((scores > 0) & (truth == 1)).sum()))
        claims.append(int((scores > 0).sum() + (truth == 1).sum()))
    micro, macro = 2 * sum(hits) / (sum(claims) or 1), macro_f1(np.array(hits), np.array(claims))
    return {"rocauc": _mean_of_defined(areas), "f1": micro, "macro_f1": macro}


def regression(out: np.ndarray, y: np.ndarray) -> dict[str, float]:
    explained, squared, absolute, count = [], 0.0, 0.0, 0
    for values, truth in _columns(out, y):
        errors, spread = values.astype(np.float64) - truth, truth.var(dtype=np.float64)
        explained.append(1 - float((errors**2).mean() / spread) if spread else math.nan)
        squared, absolute, count = (
            squared + (errors**2).sum(),
            absolute + np.abs(errors).sum(),
            count + len(errors),
        )
    return {
        "r2": _mean_of_defined(explained),
        "rmse": math.sqrt(squared / count),
        "mae": float(absolute / count),
    }
