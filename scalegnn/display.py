"""Tables as text and as HTML, and figures. Every cell is escaped, since names come from users."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import TYPE_CHECKING, Any

from scalegnn.errors import OptionError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rows = Iterable[Sequence[object]]


def text_table(rows: Rows) -> str:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def html_table(rows: Rows, *, has_header: bool = True) -> str:
    def line(number: int, row: Sequence[object]) -> Iterator[str]:
        for k, cell in enumerate(row):
            tag = "th" if (number == 0 if has_header else k == 0) else "td"
            yield f'<{tag} style="text-align:left">{escape(str(cell))}</{tag}>'

    return "<table>" + "".join(f"<tr>{''.join(line(number, row))}</tr>" for number, row in enumerate(rows)) + "</table>"


def html_lines(lines: Iterable[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines if line)


def format_seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def check_plotting() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise OptionError("Plots need their package: pip install matplotlib.") from error


@contextmanager
def new_figure(width: float, height: float) -> Iterator["Figure"]:
    """Its size is in inches. It needs no screen, and shows as a notebook cell's last value."""
    check_plotting()
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style):
        figure = Figure((width, height), layout="constrained")
        vars(figure)["_repr_png_"] = lambda: rendered(figure, "png")
        yield figure


@contextmanager
def two_plots(height: float = 3.6) -> Iterator[tuple["Figure", Any, Any]]:
    """A figure, and its left and right axes."""
    with new_figure(11, height) as figure:
        left, right = figure.subplots(1, 2)
        yield figure, left, right


def rendered(figure: "Figure", format: str) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format=format, dpi=90)
    return buffer.getvalue()
