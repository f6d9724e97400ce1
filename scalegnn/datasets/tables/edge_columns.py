"""Edge features from columns of the table of edges. They are encoded as the nodes' columns are, a chunk at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from scalegnn.datasets.tables import limits
from scalegnn.datasets.tables.cells import Cells
from scalegnn.datasets.tables.encoders import ColumnEncoder, Encoder, Unusable, fit_numbers, fit_words, kind_of
from scalegnn.datasets.tables.nodes import NodeTable
from scalegnn.errors import OptionError
from scalegnn.graph.edge_features import check_edge_features

_ROWS_AT_ONCE, _VALUES_AT_ONCE, _ROWS_TO_JUDGE = 1 << 16, 1 << 23, 1 << 14


class EdgeColumns:
    """`table` holds the edges' sources and targets, and then the columns that become features.

    They are encoded by `like`, or else by encoders that are fitted to all rows. Numbers are scaled by those that
    `is_used` marks, so that held-out edges do not count.
    """

    def __init__(
        self, table: NodeTable, decimal: str | None, like: Sequence[ColumnEncoder], is_used: np.ndarray | None = None
    ) -> None:
        self._is_used = np.broadcast_to(True, len(table)) if is_used is None else is_used
        self._table, self._columns = table, range(2, len(table.names))
        samples = [self._sample(column) for column in self._columns]
        if decimal is None and len(marks := {mark for one in samples for mark in one.decimal_marks()}) == 1:
            decimal = marks.pop()  # a column whose numbers could be read both ways follows the others
        self._decimal = decimal
        encoders = like or list(map(self._fitted, self._columns, samples))
        self.encoders = [one for one in encoders if isinstance(one, Encoder)]
        self.width = sum(one.width for one in self.encoders)
        if self.width > limits.EDGE_FEATURES:
            widest = max(self.encoders, key=lambda one: one.width)
            raise OptionError(
                f"{table.table.name}: each edge would have {self.width:,} features, {widest.width:,} of them from "
                f"column {widest.name!r}, and the limit is {limits.EDGE_FEATURES:,}."
            )
        self.rows_at_once = _VALUES_AT_ONCE // self.width

    def _chunks(self, column: int) -> Iterator[Cells]:
        step = min(_ROWS_AT_ONCE, len(self._table.first_cells(column).values))  # fewer where the cells are long
        return (self._table.cells(column, start, start + step) for start in range(0, len(self._table), step))

    def _sample(self, column: int) -> Cells:
        """Cells that are not gaps, from all over the table. A sorted table's first rows could mislead."""
        parts, rows, start = [], [], 0
        for cells in self._chunks(column):
            filled = np.flatnonzero(cells.values.is_valid())
            wanted = 1 + _ROWS_TO_JUDGE * len(cells.values) // len(self._table)
            chosen = filled[:: max(1, len(filled) // wanted)]
            parts.append(cells.values.take(chosen))
            rows.append(start + chosen)
            start += len(cells.values)
        return self._at(column, np.concatenate(rows), pa.concat_arrays(parts))

    def _at(self, column: int, rows: np.ndarray, values: pa.Array) -> Cells:
        where = self._table.raw(column, 0, 1).where
        return Cells(values, self._table.names[column], lambda k: where(int(rows[k])))

    def _fitted(self, column: int, sample: Cells) -> Encoder:
        name = sample.name
        try:
            kind, width = kind_of(sample)
            if "%" in kind:
                dates = (cells.days(kind) for cells in self._chunks(column))
                return replace(fit_numbers(dates, name, None, self._is_used, None), date_form=kind)
            if kind in ("number", "vector"):
                return fit_numbers(self._chunks(column), name, width, self._is_used, self._decimal)
            words: set[str] = set()
            for cells in self._chunks(column):
                words.update(fit_words(cells, kind, is_asked=True).values)
                if len(words) > limits.EDGE_FEATURES:
                    raise Unusable(f"it has over {limits.EDGE_FEATURES:,} different values")
            return Encoder(name=name, kind=kind, values=sorted(words))
        except Unusable as reason:
            table = self._table.table.name
            raise OptionError(f"{table}: column {name!r} makes no edge feature, since {reason}.") from None

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The features of some rows of the table, given in rising order: float32 [len(rows), width]."""
        first, parts = int(rows[0]), []
        for column, encoder in zip(self._columns, self.encoders, strict=True):
            values = self._table.cells(column, first, int(rows[-1]) + 1).values.take(rows - first)
            parts.append(encoder.encode(self._at(column, rows, values), self._decimal))
        check_edge_features(features := np.hstack(parts), len(rows), self._table.table.name, first)
        return features
