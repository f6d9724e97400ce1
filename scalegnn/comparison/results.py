"""A comparison as a table, as plots and as a page."""

import base64
import dataclasses
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from scalegnn.comparison.plot import plot_rows
from scalegnn.comparison.rows import Row
from scalegnn.comparison.settings import listed
from scalegnn.display import format_seconds, html_lines, html_table, rendered, text_table
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject, PathLike, atomic_file
from scalegnn.progress import format_bytes
from scalegnn.training.seeds import format_score
from scalegnn.urls import is_url, shown

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1200px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; border-bottom: 1px solid #ddd; white-space: nowrap }
img { width: 100% }
div { overflow-x: auto }
"""
_RISING = "*"
_ON_RISING = f"{_RISING} The score was still improving when training ended, so it could do better with more time."
_ON_ONE_SEED = "With one seed, a difference in score may be chance. Use 3 seeds or more before you call one a win."
_ON_SPREAD = "Scores are means and deviations over the seeds. A difference is clear if it is well beyond their spread."
_METHOD = (
    "Each run took place in a process of its own from an empty cache, with the changes below. The best validation "
    "score picks the weights that are tested. An epoch is the median one, without validation; epochs of different "
    "samplers hold different numbers of steps. The time to the best score includes preprocessing and validation. "
    "Memory is private: it leaves out mapped files.",
    "With several seeds, times are medians and memory is the largest peak. A variant is called better or worse only if "
    "its mean validation score differs from the baseline's by more than either standard deviation, and Welch's t-test "
    "gives p < 0.05. The test scores play no part in that.",
)


def report_path(path: PathLike) -> Path:
    if is_url(path) or Path(path).expanduser().is_dir():
        raise OptionError(f"The report is one local file, such as report.html, and {shown(str(path))} is not.")
    return Path(path).expanduser()


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """What `scalegnn.compare` returns. It prints as a table.

    Attributes:
        graph: the graph's name.
        hardware: what the runs took place on.
        metric: the name of the score. None if no run ended.
        seeds: the seeds that each variant ran with.
        settings: the baseline's graph, model, sampler, training options and length, in words.
        rows: one for each variant. The baseline's is the first.
    """

    graph: str
    hardware: str
    metric: str | None
    seeds: tuple[int, ...]
    settings: dict[str, str]
    rows: tuple[Row, ...]

    def _settings(self) -> list[tuple[str, str]]:
        lines = self.settings | {"seeds": ", ".join(map(str, self.seeds)), "hardware": self.hardware}
        return [(name.capitalize(), text) for name, text in lines.items()]

    def _table(self) -> list[list[str]]:
        against = ["Against baseline"] if len(self.seeds) > 1 else []
        scores = [f"Valid {self.metric or 'score'}", "Test", *against]
        table = [["Variant", "Technique", *scores, "Epoch", "To best", "Nodes/s", "Memory", "Preprocessing"]]
        for row in self.rows:
            cells = [row.status, *"-" * (len(table[0]) - 3)]
            if row.status == "ok":
                valid = format_score(row.valid, row.valid_std) + (f" {_RISING}" if row.still_rising else "")
                memory = format_bytes(row.peak_private_bytes or 0)
                memory += f" + {format_bytes(row.peak_device_bytes)} GPU" if row.peak_device_bytes else ""
                cells = [valid, format_score(row.test, row.test_std), *([row.verdict or "-"] if against else [])]
                cells += map(format_seconds, (row.epoch_seconds, row.seconds_to_best))
                speed = "-" if row.nodes_per_second is None else f"{row.nodes_per_second:,.0f}"
                cells += [speed, memory, f"{row.preprocessing_seconds:.1f} s"]
            table.append([row.name, row.technique or "-", *cells])
        return table

    def _runs(self) -> list[list[str]]:
        table = [["Variant", "Changes", "Epochs", "Steps", "Stopped by", "Mapped"]]
        for row in (row for row in self.rows if row.status == "ok"):
            ended = ", ".join(dict.fromkeys(run["stopped_by"] for run in row.runs))
            mapped = format_bytes(row.peak_mapped_bytes or 0)
            table.append([row.name, listed(row.changes) or "-", f"{row.epochs:,}", f"{row.steps:,}", ended, mapped])
        return table

    def _notes(self) -> list[str]:
        notes = [_ON_RISING] if any(row.still_rising for row in self.rows) else []
        notes += [_ON_ONE_SEED if len(self.seeds) == 1 else _ON_SPREAD] if len(self.rows) > 1 else []
        return notes + [f"{row.name}: {row.note}" for row in self.rows if row.note]

    def __repr__(self) -> str:
        parts = ["The baseline:\n" + text_table(self._settings()), text_table(self._table()), "\n".join(self._notes())]
        return "\n\n".join(filter(None, parts))

    def _html(self, heading: str) -> str:
        return (
            f"<{heading}>The baseline</{heading}><div>{html_table(self._settings(), has_header=False)}</div>"
            f"<{heading}>Results</{heading}><div>{html_table(self._table())}</div>{html_lines(self._notes())}"
        )

    def _repr_html_(self) -> str:
        return self._html("h4")

    def to_dict(self) -> JsonObject:
        """The attributes as plain JSON values."""
        return dataclasses.asdict(self)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each variant, by name."""
        import pandas as pd

        return pd.DataFrame(map(vars, self.rows)).drop(columns=["curve", "runs"]).set_index("name")

    def plot(self) -> "Figure":
        """A Matplotlib figure: the validation score against time, the best score with its spread, and peak memory."""
        return plot_rows([row for row in self.rows if row.status == "ok"], self.metric or "score")

    def save(self, path: PathLike) -> None:
        """Write one HTML page that needs no other file and no network."""
        path = report_path(path)
        image, title = base64.b64encode(rendered(self.plot(), "svg")).decode(), escape(f"scalegnn on {self.graph}")
        page = (
            f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>{self._html('h2')}"
            f'<img alt="Validation score against time, the best score, and peak memory" '
            f'src="data:image/svg+xml;base64,{image}"><h2>Method</h2>{html_lines(_METHOD)}'
            f"<div>{html_table(self._runs())}</div></html>\n"
        )
        with atomic_file(path) as partial:
            partial.write_text(page, encoding="utf-8")
