"""A count of the work that kernels do, for the cost model. Nothing is counted unless someone asks."""

import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

# 16 MiB of float32.
_NEAR_ELEMENTS = 1 << 22


class Change(NamedTuple):
    """Memory taken, or with a negative size given back."""

    name: int
    size: int
    pooled: bool  # it comes from `buffers`


@dataclass
class Ledger:
    """The work of a miniature, counted at full size.

    Every number of rows or edges in the miniature is a multiple of the prime `unit`, and no width is. So a
    dimension that `unit` divides stands for one that is `scale` times as long.
    """

    unit: int = 1
    scale: float = 1.0
    counts: Counter[str] = field(default_factory=Counter)
    changes: list[Change] = field(default_factory=list)

    def volume(self, shape: Sequence[int]) -> int:
        return round(math.prod(size * self.scale if size % self.unit == 0 else size for size in shape))

    @property
    def peak_bytes(self) -> int:
        return max(accumulate(change.size for change in self.changes), default=0)


_open: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def record(kind: str, *shape: int) -> None:
    """Count the product of `shape`: "dense" multiply-adds, matrix "entries", edges "sampled" and the like."""
    if (ledger := _open.get()) is not None:
        ledger.counts[kind] += ledger.volume(shape)


def record_reads(kind: str, rows: int, shape: Sequence[int]) -> None:
    """Count random rows that are read from a matrix; and as "far" too, those that a CPU's caches will not hold."""
    if (ledger := _open.get()) is not None:
        read = ledger.volume((rows, shape[1]))
        ledger.counts.update(
            {kind: read, "far": round(read * max(0, 1 - _NEAR_ELEMENTS / max(1, ledger.volume(shape))))}
        )


def hold(owner: object, item_bytes: int, shape: Sequence[int], *, pooled: bool = False) -> None:
    """Count an array as written, and as in use for as long as `owner` lives."""
    if (ledger := _open.get()) is not None:
        change = Change(len(ledger.changes), item_bytes * ledger.volume(shape), pooled)
        ledger.counts["pooled_bytes" if pooled else "fresh_bytes"] += change.size
        ledger.changes.append(change)
        weakref.finalize(owner, ledger.changes.append, change._replace(size=-change.size)).atexit = False


@contextmanager
def counting(ledger: Ledger | None) -> Iterator[None]:
    """Count what this thread asks for; with None, nothing."""
    token = _open.set(ledger)
    try:
        yield
    finally:
        _open.reset(token)
