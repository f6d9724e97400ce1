"""The table of nodes, read once into a mapped file, so that its columns can be taken one at a time."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalegnn.datasets.tables.cells import Cells, is_text
from scalegnn.datasets.tables.ids import Ids
from scalegnn.datasets.tables.reading import Chunk, Table, place_of_row
from scalegnn.errors import DataError

_ROWS_TO_JUDGE, _BYTES_TO_JUDGE = 1 << 16, 64 << 20


def _common_type(parts: list[pa.Array]) -> pa.DataType:
    """For a column that the parts of a table hold differently."""
    try:
        schemas = [pa.schema({"column": kind}) for kind in dict.fromkeys(part.type for part in parts)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.large_string()


class NodeTable:
    """If only some `columns` are read, their positions here count among those alone."""

    def __init__(
        self,
        table: Table,
        id_column: int,
        missing: Sequence[str],
        folder: Path,
        *,
        show: bool,
        columns: Sequence[int] | None = None,
    ) -> None:
        columns = range(len(table.names)) if columns is None else columns
        self.table, self.names, self.id_column = table, [table.names[k] for k in columns], id_column
        self.missing = missing
        self.reserved: set[int] = set()  # the columns of the label and the split, which are no features
        self._places: list[Chunk] = []  # without their columns
        spans = []
        with tempfile.TemporaryFile(dir=folder) as file:
            for chunk in table.chunks(columns, show=show):
                batch, start = pa.record_batch(chunk.columns, [str(k) for k in range(len(chunk.columns))]), file.tell()
                with pa.ipc.new_stream(file, batch.schema) as writer:
                    writer.write(batch)
                spans.append((start, file.tell()))
                self._places.append(Chunk([], chunk.place, chunk.numbers))
            if not table.rows:
                raise DataError(f"{table.name} has no rows.")
            file.flush()
            data = pa.py_buffer(np.memmap(file, np.uint8, "r"))
        self._batches = [pa.ipc.open_stream(data[start:stop]).read_next_batch() for start, stop in spans]

    def __len__(self) -> int:
        return self.table.rows

    def raw(self, column: int, start: int = 0, stop: int | None = None) -> Cells:
        parts, name = [batch.column(column) for batch in self._batches], self.names[column]
        kind = _common_type(parts)
        try:
            whole = pa.chunked_array([part if part.type == kind else part.cast(kind) for part in parts])[start:stop]
            values = (whole.cast(pa.large_string()) if is_text(kind) else whole).combine_chunks()
        except pa.ArrowException as error:
            raise DataError(f"{self.table.name}: its parts hold column {name!r} in types that do not agree.") from error
        return Cells(values, name, lambda row: place_of_row(self._places, start + row))

    def cells(self, column: int, start: int = 0, stop: int | None = None) -> Cells:
        return self.raw(column, start, stop).with_gaps(self.missing)

    def cell_bytes(self, column: int) -> np.ndarray:
        """The size of each row's cell: exact for text, and otherwise the mean of the rows that were read with it."""
        sizes = []
        for part in (batch.column(column) for batch in self._batches):
            if pa.types.is_string(part.type) or pa.types.is_large_string(part.type):
                sizes.append(pc.binary_length(part).fill_null(0).to_numpy())
            else:
                sizes.append(np.full(len(part), part.nbytes // max(1, len(part))))
        return np.concatenate(sizes)

    def first_cells(self, column: int) -> Cells:
        """Enough to judge the column by, and few enough to hold where each is a long text."""
        size = sum(batch.column(column).nbytes for batch in self._batches)
        return self.cells(column, 0, min(_ROWS_TO_JUDGE, 1 + _BYTES_TO_JUDGE * len(self) // max(1, size)))

    def share_in(self, column: int, ids: set[str]) -> float:
        """The share of `ids` that a column holds. One that cannot be read as ids holds none."""
        try:
            texts = self.raw(column).ids()
        except DataError:
            return 0.0
        found = texts.filter(pc.is_in(texts, pa.array(list(ids), texts.type)))
        return len(pc.unique(found)) / max(1, len(ids))

    def number(self, ids: Ids) -> None:
        """Row r becomes node r."""
        cells = self.raw(self.id_column)
        ids.are_integers &= pa.types.is_integer(cells.values.type)
        numbers = ids.add(cells.ids())
        if len(ids) < len(self):
            row = int((numbers != np.arange(len(numbers))).argmax())
            raise cells.error(
                row,
                f"the id {cells.values[row].as_py()!r:.80} is also on {cells.where(numbers[row]).rpartition(', ')[2]}. "
                "Keep one row for each node, or name the column of ids with --id.",
            )
