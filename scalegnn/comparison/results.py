"""A comparison as a table, as plots and as a page."""

import base64
import dataclasses
import statistics
from dataclasses import dataclass, field
from html import escape
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING

from scalegnn.display import format_seconds, html_lines, html_table, rendered, text_table, two_plots
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject, PathLike, atomic_file
from scalegnn.progress import format_bytes
from scalegnn.urls import is_url, shown

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1080px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; border-bottom: 1px solid #ddd; white-space: nowrap }
img { width: 100% }
div { overflow-x: auto }
"""
_COLOURS = ("black", *(f"C{k}" for k in range(10)), "navy", "gold", "lime", "magenta", "tan")
_METHOD = (
    "Each variant ran in a process of its own from an empty cache, with the changes below. The best validation score "
    "picks the weights that are tested. An epoch is the median one, without validation; epochs of different samplers "
    "hold different numbers of steps. The time to the best score includes preprocessing and validation. Memory is "
    "private: it leaves out mapped files."
)


def report_path(path: PathLike) -> Path:
    if is_url(path) or Path(path).expanduser().is_dir():
        raise OptionError(f"The report is one local file, such as report.html, and {shown(str(path))} is not.")
    return Path(path).expanduser()


@dataclass(frozen=True, kw_only=True)
class Row:
    """One variant. `status` is ok, out of memory, refused, failed or skipped; only ok has figures."""

    name: str
    technique: str | None  # None for the baseline
    changes: JsonObject  # the options in which it differs from the baseline
    status: str
    note: str = ""
    valid: float | None = None
    test: float | None = None
    epochs: int | None = None
    steps: int | None = None
    epoch_seconds: float | None = None
    seconds_to_best: float | None = None
    nodes_per_second: float | None = None
    peak_private_bytes: int | None = None
    peak_mapped_bytes: int | None = None
    peak_device_bytes: int | None = None
    preprocessing_seconds: float | None = None
    curve: tuple[tuple[float, float], ...] = field(default=(), repr=False)  # (seconds, validation score)

    def _measured(self, run: JsonObject, remark: str) -> "Row":
        epochs, before = run["epochs"], run["preprocessing_seconds"]
        ends = accumulate(epoch["seconds"] + epoch["valid_seconds"] for epoch in epochs)
        peaks = {name: value for name, value in run.items() if name.startswith("peak_")}
        return dataclasses.replace(
            self,
            status="ok",
            note=" ".join(dict.fromkeys([remark, *run["warnings"]])).strip(),
            epochs=len(epochs),
            epoch_seconds=statistics.median(epoch["seconds"] for epoch in epochs) if epochs else None,
            nodes_per_second=statistics.median(epoch["nodes_per_second"] for epoch in epochs) if epochs else None,
            seconds_to_best=run["seconds_to_best"] and before + run["seconds_to_best"],
            curve=tuple(
                (before + end, one["valid"]) for end, one in zip(ends, epochs, strict=True) if one["valid"] is not None
            ),
            **{name: run[name] for name in ("valid", "test", "steps", "preprocessing_seconds")},
            **peaks,
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """What `scalegnn.compare` returns. The baseline's row is the first."""

    graph: str
    hardware: str
    metric: str | None  # None if no run ended
    rows: tuple[Row, ...]

    def _table(self) -> list[list[str]]:
        valid = f"Valid {self.metric or 'score'}"
        table = [["Variant", "Technique", valid, "Test", "Epoch", "To best", "Nodes/s", "Memory", "Preprocessing"]]
        for row in self.rows:
            if row.status != "ok":
                table.append([row.name, row.technique or "-", row.status, *"-" * 6])
                continue
            scores = ["-" if score is None else f"{score:.4f}" for score in (row.valid, row.test)]
            memory = format_bytes(row.peak_private_bytes or 0)
            memory += f" + {format_bytes(row.peak_device_bytes)} GPU" if row.peak_device_bytes else ""
            times = map(format_seconds, (row.epoch_seconds, row.seconds_to_best))
            rest = [f"{row.nodes_per_second or 0:,.0f}", memory, f"{row.preprocessing_seconds:.1f} s"]
            table.append([row.name, row.technique or "-", *scores, *times, *rest])
        return table

    def _runs(self) -> list[list[str]]:
        table = [["Variant", "Changes", "Epochs", "Steps", "Mapped"]]
        for row in (row for row in self.rows if row.status == "ok"):
            changes = ", ".join(f"{name}={value}" for name, value in row.changes.items()) or "-"
            mapped = format_bytes(row.peak_mapped_bytes or 0)
            table.append([row.name, changes, f"{row.epochs:,}", f"{row.steps:,}", mapped])
        return table

    def _notes(self) -> list[str]:
        return [f"{row.name}: {row.note}" for row in self.rows if row.note]

    def __repr__(self) -> str:
        table, notes = text_table(self._table()), self._notes()
        return "\n".join([table, "", *notes]) if notes else table

    def _repr_html_(self) -> str:
        return f"<div>{html_table(self._table())}</div>{html_lines(self._notes())}"

    def to_dict(self) -> JsonObject:
        return dataclasses.asdict(self)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each variant, by name."""
        import pandas as pd

        return pd.DataFrame(map(vars, self.rows)).drop(columns="curve").set_index("name")

    def plot(self) -> "Figure":
        """A Matplotlib figure: the validation score against time, and peak memory."""
        rows = [row for row in self.rows if row.status == "ok"]
        with two_plots(max(3.8, 0.38 * len(rows))) as (figure, curves, bars):
            colours = list(islice(cycle(_COLOURS), len(rows)))
            for row, colour in zip(rows, colours, strict=True):
                points = [point[0] for point in row.curve], [point[1] for point in row.curve]
                curves.plot(*points, "o-", color=colour, markersize=3.5)
            curves.set(
                xlabel="Seconds, preprocessing included",
                ylabel=f"Validation {self.metric or 'score'}",
                title="Score against time",
            )
            places, host = range(len(rows)), [(row.peak_private_bytes or 0) / 2**30 for row in rows]
            drawn = bars.barh(places, host, color=colours)
            unit = "GiB, private"
            if any(device := [(row.peak_device_bytes or 0) / 2**30 for row in rows]):
                drawn = bars.barh(places, device, left=host, color=colours, alpha=0.45)
                unit += " and, lighter, on the device"
            bars.bar_label(drawn, fmt="%.2f", padding=3)
            bars.set_yticks(places, [row.name for row in rows])
            bars.set(xlabel=unit, title="Peak memory")
            bars.invert_yaxis()
            names = [row.name for row in rows]
            figure.legend(curves.lines, names, loc="outside lower center", ncols=7, frameon=False)
        return figure

    def save(self, path: PathLike) -> None:
        """Write one HTML page that needs no other file and no network."""
        path = report_path(path)
        image, title = base64.b64encode(rendered(self.plot(), "svg")).decode(), escape(f"scalegnn on {self.graph}")
        page = (
            f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>{html_lines([f'On {self.hardware}.'])}"
            f'{self._repr_html_()}<img alt="Validation score against time, and peak memory" '
            f'src="data:image/svg+xml;base64,{image}"><h2>Method</h2>{html_lines([_METHOD])}'
            f"<div>{html_table(self._runs())}</div></html>\n"
        )
        with atomic_file(path) as partial:
            partial.write_text(page, encoding="utf-8")
