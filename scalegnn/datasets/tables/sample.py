"""The first rows of a table as text, for the checks of what its columns mean.

A sample has a fixed size, so these checks take the same time on a table of any length.
"""

import re
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from scalegnn.datasets.tables.cells import Cells
from scalegnn.datasets.tables.column_names import is_index, names_quantity, names_row_numbers, names_time
from scalegnn.datasets.tables.dialect import counts_rows, is_gap, is_number, shape_of
from scalegnn.datasets.tables.reading import Table
from scalegnn.errors import DataError

_ROWS, _COLUMNS, _SHAPES = 5000, 32, 100
_INTEGER = re.compile(r"-?\d{1,18}")
_DATE = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([T ].*)?")
# Seconds or milliseconds since 1970, from 1995 to 2033.
_UNIX_TIME = re.compile(r"([89]\d{8}|1\d{9})(\d{3})?(\.\d+)?")


@dataclass(frozen=True, eq=False)
class Column:
    position: int  # from 0
    name: str  # its position from 1, in a table with no header
    cells: list[str]

    def __str__(self) -> str:
        return repr(self.name) if self.name and self.name != str(self.position + 1) else str(self.position + 1)

    @property
    def argument(self) -> str:
        """How to name it on the command line."""
        return self.name if re.fullmatch(r"[^\W\d]\w*", self.name) else str(self.position + 1)

    @cached_property
    def values(self) -> set[str]:
        """The different cells, without gaps."""
        return {cell for cell in set(self.cells) if not is_gap(cell)}

    def _all_match(self, pattern: re.Pattern[str]) -> bool:
        return bool(self.values) and all(map(pattern.fullmatch, self.values))

    def _most_match(self, pattern: re.Pattern[str]) -> bool:
        """A column that is not read may have a few damaged cells."""
        return sum(pattern.fullmatch(one) is not None for one in self.values) > 0.95 * len(self.values)

    @cached_property
    def holds_integers(self) -> bool:
        return self._all_match(_INTEGER)

    @cached_property
    def holds_numbers(self) -> bool:
        return bool(self.values) and all(map(is_number, self.values))

    @property
    def holds_fractions(self) -> bool:
        return self.holds_numbers and any(re.fullmatch(r"[-+]?\d*[.,]\d+([eE].*)?", one) for one in self.values)

    @property
    def holds_dates(self) -> bool:
        return self._all_match(_DATE)

    @cached_property
    def holds_times(self) -> bool:
        return names_time(self.name) or self._most_match(_DATE) or self._most_match(_UNIX_TIME)

    @property
    def is_measurement(self) -> bool:
        """Whether it holds a quantity or a time, and so no ids."""
        return names_quantity(self.name) or self.holds_fractions or self.holds_times

    @property
    def counts_rows(self) -> bool:
        return counts_rows(self.cells)

    @property
    def holds_row_numbers(self) -> bool:
        """By its name. If the rows were reordered or filtered, the numbers no longer count them."""
        return is_index(self.name) or (names_row_numbers(self.name) and self.counts_rows)

    @property
    def is_unique(self) -> bool:
        return len(set(self.cells)) == len(self.cells) and "" not in self.cells

    @property
    def is_sorted(self) -> bool:
        """Whether it holds whole numbers that never fall."""
        return self.holds_integers and self.cells == sorted(self.cells, key=lambda cell: (len(cell), cell))

    @cached_property
    def _shapes(self) -> set[str]:
        return {"time"} if self._all_match(_UNIX_TIME) else set(map(shape_of, self.cells[:_SHAPES]))

    def looks_like(self, other: "Column") -> bool:
        """Whether both write their values alike, as two columns of ids do even if they have none in common."""
        return bool(self._shapes & other._shapes)

    def overlap(self, other: "Column") -> float:
        """The share of the two columns' values that both have, from 0 to 1."""
        return len(self.values & other.values) / max(1, len(self.values | other.values))


def _texts(values: pa.Array) -> list[str]:
    """A whole number is written as an id would be. What cannot be text, such as a list, counts as gaps."""
    cells = Cells(values, "", str)
    with suppress(DataError):
        texts = cells.ids() if cells.were_floats() else cells.texts()
        return texts.fill_null("").to_pylist()
    return [""] * len(values)


class Sample:
    """`columns` has a table's first columns, and any that are asked for, by position."""

    def __init__(self, table: Table, also: tuple[int, ...] = ()) -> None:
        wanted = sorted({*range(min(len(table.names), _COLUMNS)), *also})
        self.table, self.columns = table, {k: Column(k, table.names[k], []) for k in wanted}
        self.rows, self.is_whole = 0, True
        self.first_place = table.name  # the file and line of the first row
        with closing(table.chunks(wanted)) as chunks:
            for chunk in chunks:
                if not self.rows and len(chunk.numbers):
                    self.first_place = chunk.where(0)
                for k, values in zip(wanted, chunk.columns, strict=True):
                    self.columns[k].cells.extend(_texts(values[: _ROWS - self.rows]))
                self.rows = len(self.columns[0].cells)
                if self.rows == _ROWS:
                    self.is_whole = False
                    break

    @property
    def first_row_counts_columns(self) -> bool:
        """As the header does that pandas writes for unnamed columns."""
        return self.row(0)[0] == "0" and counts_rows(self.row(0))

    def row(self, number: int) -> list[str]:
        return [column.cells[number] for column in self.columns.values()]
