"""Columns of text: telling them from other columns, and reading them in chunks of bounded size."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from scalegnn.datasets.tables.cells import Cells, is_list, is_text, mask
from scalegnn.datasets.tables.nodes import NodeTable
from scalegnn.progress import Progress

ROWS_AT_ONCE = 1 << 16
# Text takes many times its size once it is split into words.
_BYTES_AT_ONCE = 4 << 20
_TWO_WORDS = r"\pL\S*\s+\S*\pL|[\p{Han}\p{Hiragana}\p{Katakana}]{4}"


def texts_of(cells: Cells) -> list[str]:
    """A gap is an empty text, and a list of texts is one."""
    if is_list(cells.values.type) and is_text(cells.values.type.value_type):
        return [" ".join(filter(None, items or ())) for items in cells.values.to_pylist()]
    return cells.texts().fill_null("").to_pylist()


def chunk_starts(nodes: NodeTable, columns: Sequence[int], most_rows: int) -> list[int]:
    """The first rows of chunks that cover the table, each with a few MB of these columns' text at most."""
    ends = np.zeros(len(nodes), np.int64)
    for column in columns:
        ends += nodes.cell_bytes(column)
    np.cumsum(ends, out=ends)
    starts, start = [], 0
    while start < len(nodes):
        starts.append(start)
        before = ends[start - 1] if start else 0
        fitting = int(np.searchsorted(ends, before + _BYTES_AT_ONCE, "right"))
        start = min(max(fitting, start + 1), start + most_rows)
    return starts


def read(nodes: NodeTable, column: int, *, show: bool) -> Iterator[list[str]]:
    with Progress(f"Counting the words of {nodes.names[column]!r}", len(nodes), unit="row", show=show) as progress:
        for start, stop in pairwise([*chunk_starts(nodes, [column], ROWS_AT_ONCE), len(nodes)]):
            yield texts_of(nodes.cells(column, start, stop))
            progress.advance(stop - start)


def hint(nodes: NodeTable, column: int) -> str:
    """A remark on a column that makes no feature, if a third of its first cells hold several words. Else nothing."""
    values = nodes.first_cells(column).values.drop_null()[:1000]
    if is_text(values.type) and len(values) and mask(pc.match_substring_regex(values, _TWO_WORDS)).mean() >= 1 / 3:
        return f" (it looks like prose, which --text {shlex.quote(nodes.names[column])} makes features of)"
    return ""
