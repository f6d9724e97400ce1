"""Numbering a user's ids, and finding them again."""

import unicodedata
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalegnn.datasets.tables.cells import Cells, all_match
from scalegnn.datasets.tables.column_names import names_row_numbers
from scalegnn.datasets.tables.dialect import Expected
from scalegnn.datasets.tables.id_column import listed_id_column
from scalegnn.datasets.tables.reading import Table, place_of_row
from scalegnn.datasets.tables.sample import Sample
from scalegnn.errors import DataError
from scalegnn.graph.names import NodeNames
from scalegnn.kernels.interning import MOST_TEXTS, Interner, hashes_of
from scalegnn.progress import say

_PLAIN_INTEGER = r"^(0|-?[1-9]\d{0,17})$"


def text_hashes(texts: pa.Array) -> np.ndarray:
    _, offsets, text = texts.buffers()
    kind = np.int64 if pa.types.is_large_string(texts.type) else np.int32
    offsets = np.frombuffer(offsets, kind, len(texts) + 1, texts.offset * np.dtype(kind).itemsize)
    return hashes_of(np.frombuffer(text or b"", np.uint8), offsets.astype(np.int64))


def counted_names(count: int, first: int = 0) -> pa.Array:
    return pa.array(np.arange(first, first + count)).cast(pa.large_string())


def accent_hint(unknown: str, find: Callable[[pa.Array], np.ndarray]) -> str:
    """A sentence, if an id is unknown only because Unicode has two ways to write its accents. They look the same."""
    if (find(pa.array([unicodedata.normalize(form, unknown) for form in ("NFC", "NFD")])) < 0).all():
        return ""
    return f" The tables encode the accents of {unknown!r:.80} in two ways. Normalise both to Unicode's NFC."


class Ids:
    """Ids are text, so that 007 and 7 are two nodes. They are numbered in their order of arrival."""

    def __init__(self) -> None:
        self._interner, self._texts = Interner(), [pa.array([], pa.large_string())]
        self.are_integers = True
        self.listed = 0  # how many were known before any edge was read
        self.refusal: str | None = None  # what to say of a new id, if none is allowed

    def __len__(self) -> int:
        return self._interner.count

    def find(self, texts: pa.Array) -> np.ndarray:
        return self._interner.find(text_hashes(texts))

    def has(self, cells: list[str]) -> list[bool]:
        return (self.find(pa.array(cells, pa.string())) >= 0).tolist()

    def add(self, texts: pa.Array) -> np.ndarray:
        if len(self) + len(texts) > MOST_TEXTS:
            raise DataError(f"The tables have over {MOST_TEXTS:,} ids, which is the limit.")
        numbers, new = self._interner.add(text_hashes(texts))
        if len(new):
            self._texts.append(texts.take(new).cast(pa.large_string()))
        return numbers

    def texts(self) -> pa.Array:
        self._texts = [pa.concat_arrays(self._texts)]
        return self._texts[0]

    def numeric_order(self) -> np.ndarray | None:
        """The numbers by rising id, if all ids are plain integers."""
        if not all_match(self.texts(), _PLAIN_INTEGER):
            return None
        return np.argsort(self.texts().cast(pa.int64()).to_numpy())


def nodes_of(cells: Cells, names: NodeNames) -> np.ndarray:
    """An id that a CSV file of ours has guarded against spreadsheets is found too."""
    nodes = names.find(texts := cells.ids())
    if (nodes < 0).any():
        nodes = np.where(nodes < 0, names.find(pc.replace_substring_regex(texts, "^'", "")), nodes)
    if count := int((nodes < 0).sum()):
        others = f", nor are {count - 1:,} others in the list" if count > 1 else ""
        hint = accent_hint(texts[int(nodes.argmin())].as_py(), names.find)
        cells.refuse(nodes < 0, f"is not a node of the graph{others}.{hint}")
    return nodes


def id_table(source: object, names: NodeNames, title: str, columns: int = 1) -> tuple[Table, list[Cells]]:
    """A small table whose first column, or the one called id, lists nodes. All of it is read."""

    def is_id(cells: list[str]) -> list[bool]:
        as_written, unguarded = pa.array(cells), pa.array([cell.removeprefix("'") for cell in cells])
        return ((names.find(as_written) >= 0) | (names.find(unguarded) >= 0)).tolist()

    try:  # an id a line, which may hold any separator
        table = Table(source, title, Expected(header=False, separator="\x1f"))
        is_list = not table.has_header and all(is_id(next(table.chunks([0])).columns[0][:8].to_pylist()))
    except (DataError, StopIteration):
        is_list = False
    if not is_list:
        table = Table(source, title, Expected(is_id=is_id))
    first = listed_id_column(Sample(table), is_id)
    if not is_list:
        notes = [f"the ids are in column {table.names[first]!r}", *table.describe()["notes"]]
        say(f"{table.name}: {'; '.join(notes)}.")
    wanted = [first, *(k for k, name in enumerate(table.names) if k != first and not names_row_numbers(name))][:columns]
    if not (chunks := list(table.chunks(wanted))):
        raise DataError(f"{table.name} lists no node.")
    where = partial(place_of_row, chunks)
    joined = (pa.concat_arrays([chunk.columns[k] for chunk in chunks]) for k in range(len(wanted)))
    return table, [Cells(values, table.names[k], where) for values, k in zip(joined, wanted, strict=True)]


def read_nodes(source: object, names: NodeNames) -> np.ndarray:
    return nodes_of(id_table(source, names, "the list of nodes")[1][0], names)
