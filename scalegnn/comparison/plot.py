"""A comparison's figure."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING

import numpy as np

from scalegnn.comparison.rows import Row
from scalegnn.display import new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = ("black", *(f"C{k}" for k in range(10)), "navy", "gold", "lime", "magenta", "tan")
_CURVES_HEIGHT = 3.8  # inches


def plot_rows(rows: Sequence[Row], metric: str) -> "Figure":
    """Of rows that have figures."""
    colours, height = list(islice(cycle(_COLOURS), len(rows))), 0.6 + 0.26 * max(len(rows), 3)
    with new_figure(11, _CURVES_HEIGHT + height + 1.2) as figure:
        grid = figure.add_gridspec(2, 1, height_ratios=[_CURVES_HEIGHT, height + 1.2])
        above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        _curves(curves := above.subplots(), rows, colours, metric)
        above.legend(curves.lines, [row.name for row in rows], loc="outside right center", frameon=False)
        scores, memory = below.subplots(1, 2, sharey=True)
        _scores(scores, rows, colours, metric)
        _memory(memory, rows, colours)
    return figure


def _curves(axes: "Axes", rows: Sequence[Row], colours: Sequence[str], metric: str) -> None:
    for row, colour in zip(rows, colours, strict=True):
        curve = row.curve or ((row.seconds_to_best, row.valid),)  # label propagation has no epochs
        seconds, scores = np.array(curve, dtype=float).T
        axes.plot(seconds, scores, "o-", color=colour, markersize=2.5, linewidth=1.2)
        if row.still_rising:
            axes.scatter(seconds[-1:], scores[-1:], marker="^", s=90, color=colour, edgecolors="white", zorder=3)
    title = "Score against time" + (", for the first seed" if any(len(row.runs) > 1 for row in rows) else "")
    title += ". A triangle ends a curve that was still rising" if any(row.still_rising for row in rows) else ""
    axes.set(xlabel="Seconds, preprocessing included", ylabel=f"Validation {metric}", title=title)


def _scores(axes: "Axes", rows: Sequence[Row], colours: Sequence[str], metric: str) -> None:
    label = f"Validation {metric}"
    for place, (row, colour) in enumerate(zip(rows, colours, strict=True)):
        if row.valid is None:
            continue
        axes.errorbar(row.valid, place, xerr=row.valid_std, fmt="o", color=colour, capsize=3)
        if row.technique is None and row.valid_std is not None:
            axes.axvspan(row.valid - row.valid_std, row.valid + row.valid_std, color="0.88", zorder=0)
            label += ", mean and deviation\n(the band is the baseline's)"
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set(xlabel=label, title="Best score", ylim=(len(rows) - 0.4, -0.6))
    axes.grid(axis="y", color="0.93")
    axes.set_axisbelow(True)


def _memory(axes: "Axes", rows: Sequence[Row], colours: Sequence[str]) -> None:
    places, host = range(len(rows)), [(row.peak_private_bytes or 0) / 2**30 for row in rows]
    drawn, unit = axes.barh(places, host, color=colours), "GiB, private"
    if any(device := [(row.peak_device_bytes or 0) / 2**30 for row in rows]):
        drawn = axes.barh(places, device, left=host, color=colours, alpha=0.45)
        unit += " and, lighter, on the device"
    axes.bar_label(drawn, fmt="%.2f", padding=3)
    axes.set(xlabel=unit, title="Peak memory")
