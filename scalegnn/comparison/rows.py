"""One variant's row: its figures over the seeds, and what they allow one to say."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from scipy import stats

from scalegnn.files import JsonObject
from scalegnn.tasks.protocol import lower_is_better
from scalegnn.training.seeds import spread_of

BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
_SIGNIFICANCE = 0.05
# A curve is still rising if its last fifth gained more than this share of its whole range.
_LEAST_GAIN = 0.01


@dataclass(frozen=True, kw_only=True)
class Row:
    """One variant of a comparison. Only a row whose status is "ok" has figures.

    With several seeds, scores are means, peaks of memory are the largest, and other figures are medians.

    Attributes:
        name: the variant's name.
        technique: the technique that it stands for. None for the baseline.
        changes: the options in which it differs from the baseline.
        status: "ok", "out of memory", "refused", "failed" or "skipped".
        note: the reason for that status, or the run's warnings.
        valid: the best validation score. `valid_mean` is the same.
        test: the test score of those weights. `test_mean` is the same.
        valid_std: the sample standard deviation of `valid` over the seeds. None with one seed.
        test_std: that of `test`.
        verdict: how `valid` stands against the baseline's: "better", "worse" or "no clear difference". None with one
            seed, since the spread is then unknown.
        still_rising: whether the validation score was still improving when training ended.
        epoch_seconds: the median epoch, without validation.
        seconds_to_best: the time to the best validation score, with preprocessing and validation.
        curve: the first seed's pairs of seconds and validation scores.
        runs: each seed's own figures and curve.
    """

    name: str
    technique: str | None
    changes: JsonObject
    status: str
    note: str = ""
    valid: float | None = None
    test: float | None = None
    valid_mean: float | None = field(default=None, repr=False)
    valid_std: float | None = None
    test_mean: float | None = field(default=None, repr=False)
    test_std: float | None = None
    verdict: str | None = None
    still_rising: bool | None = None
    epochs: int | None = None
    steps: int | None = None
    epoch_seconds: float | None = None
    seconds_to_best: float | None = None
    nodes_per_second: float | None = None
    peak_private_bytes: int | None = None
    peak_mapped_bytes: int | None = None
    peak_device_bytes: int | None = None
    preprocessing_seconds: float | None = None
    curve: tuple[tuple[float, float], ...] = field(default=(), repr=False)
    runs: tuple[JsonObject, ...] = field(default=(), repr=False)


def is_still_rising(scores: Sequence[float]) -> bool:
    """Higher is better. A single score shows no levelling off."""
    if len(scores) < 2:
        return bool(scores)
    earlier = scores[: -max(1, len(scores) // 5)]
    return max(scores) - max(earlier) > _LEAST_GAIN * (max(scores) - min(scores))


def verdict_on(ours: Sequence[float], baselines: Sequence[float]) -> str | None:
    """Higher is better. A difference counts if it exceeds both deviations, and passes Welch's t-test."""
    if min(len(ours), len(baselines)) < 2:
        return None
    one, other = ((statistics.fmean(side), statistics.stdev(side), len(side)) for side in (ours, baselines))
    difference, spread = one[0] - other[0], max(one[1], other[1])
    if abs(difference) <= spread:
        return UNCLEAR
    if spread and stats.ttest_ind_from_stats(*one, *other, equal_var=False).pvalue >= _SIGNIFICANCE:
        return UNCLEAR
    return BETTER if difference > 0 else WORSE


def _figures(result: JsonObject, sign: int) -> JsonObject:
    epochs, before = result["epochs"], result["preprocessing_seconds"]
    ends = accumulate(epoch["seconds"] + epoch["valid_seconds"] for epoch in epochs)
    curve = tuple(
        (before + end, one["valid"]) for end, one in zip(ends, epochs, strict=True) if one["valid"] is not None
    )
    return {
        "seed": result["config"]["trainer"]["seed"],
        **{name: result[name] for name in ("valid", "test", "steps", "stopped_by", "preprocessing_seconds")},
        **{name: value for name, value in result.items() if name.startswith("peak_")},
        "epochs": len(epochs),
        "epoch_seconds": _median([epoch["seconds"] for epoch in epochs]),
        "nodes_per_second": _median([epoch["nodes_per_second"] for epoch in epochs]),
        "seconds_to_best": result["seconds_to_best"] and before + result["seconds_to_best"],
        "still_rising": result["stopped_by"] != "patience" and is_still_rising([sign * score for _, score in curve]),
        "curve": curve,
    }


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def measured(row: Row, results: Sequence[JsonObject], remark: str, baseline: Row | None) -> Row:
    """The row with the figures of its seeds' results."""
    sign = -1 if lower_is_better(results[0]["metric"], results[0]["config"]["trainer"]["minimize"]) else 1
    runs = tuple(_figures(result, sign) for result in results)
    figures = spread_of(runs)
    figures |= {name: max(run[name] for run in runs) for name in runs[0] if name.startswith("peak_")}
    figures |= {name: statistics.median_low(run[name] for run in runs) for name in ("epochs", "steps")}
    for name in ("epoch_seconds", "seconds_to_best", "nodes_per_second", "preprocessing_seconds"):
        figures[name] = _median([run[name] for run in runs])
    if baseline is not None and baseline.valid is not None and figures["valid_mean"] is not None:
        figures["verdict"] = verdict_on(*([sign * run["valid"] for run in side] for side in (runs, baseline.runs)))
    warnings = [warning for result in results for warning in result["warnings"]]
    return dataclasses.replace(
        row,
        status="ok",
        note=" ".join(dict.fromkeys([remark, *warnings])).strip(),
        valid=figures["valid_mean"],
        test=figures["test_mean"],
        still_rising=2 * sum(run["still_rising"] for run in runs) >= len(runs),
        curve=runs[0]["curve"],
        runs=runs,
        **figures,
    )
