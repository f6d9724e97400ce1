"""Messages and progress on standard error: a bar in a terminal or notebook, plain lines in a log file."""

import os
import sys
import time
import warnings

from tqdm import tqdm

from scalegnn.errors import ScaleGNNWarning
from scalegnn.ranks import rank

_LOG_INTERVAL_SECONDS = 30


def say(message: str) -> None:
    if rank() == 0:
        tqdm.write(message, file=sys.stderr)


def warn(message: str, *, any_rank: bool = False) -> None:
    """Most causes are the same on every rank, so only rank 0 speaks of them."""
    if rank() == 0 or any_rank:
        warnings.warn(f"Rank {rank()}: {message}" if rank() else message, ScaleGNNWarning, stacklevel=3)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def _in_terminal() -> bool:
    """A terminal of no size, as batch systems give, can show no bar."""
    try:
        return min(os.get_terminal_size(sys.stderr.fileno())) > 0
    except (OSError, ValueError):
        return False


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Progress:
    """One job's progress. `delay` keeps quick jobs from showing anything."""

    def __init__(self, title: str, total: int | None, *, unit: str, show: bool = True, delay: float = 1.0) -> None:
        self._title, self._total, self._unit, self._show = title, total, unit, show
        self._done = 0
        self._logged = time.monotonic()
        self._notebook = _in_notebook()
        self._bar = None
        if show and rank() == 0 and (self._notebook or _in_terminal()):
            # The text bar also serves notebooks: it needs no widget extension, and survives saving.
            self._bar = tqdm(
                desc=title,
                total=total,
                unit=unit,
                unit_scale=unit != "step",
                file=sys.stderr,
                leave=self._notebook,
                delay=delay,
                dynamic_ncols=not self._notebook,
                mininterval=0.5 if self._notebook else 0.1,
            )

    def advance(self, count: int = 1) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._show and time.monotonic() - self._logged > _LOG_INTERVAL_SECONDS:
            whole = f" of {self._total:,}" if self._total else ""
            self.report(f"{self._title}: {self._done:,}{whole} {'byte' if self._unit == 'B' else self._unit}s")

    def report(self, line: str) -> None:
        """Print a milestone. A notebook cannot erase a bar, so there it goes on the bar itself."""
        self._logged = time.monotonic()
        if self._bar is not None and self._notebook:
            self._bar.set_postfix_str(line, refresh=False)
        elif self._show:
            say(line)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()
