"""A table from files or from memory, as chunks of Arrow columns that know where their rows came from."""

import glob
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scalegnn.checks import unknown
from scalegnn.datasets.tables import limits
from scalegnn.datasets.tables.column_names import folded
from scalegnn.datasets.tables.dialect import Dialect, Expected, find_dialect, is_number
from scalegnn.datasets.tables.formats import ROW_COUNT, refuse_binary_formats
from scalegnn.datasets.tables.summary import TableSummary
from scalegnn.datasets.tables.text import Text
from scalegnn.errors import DataError, OptionError, ScaleGNNError, StorageError
from scalegnn.kernels.fields import BLANKS, Fields, split_fields
from scalegnn.progress import Progress, format_bytes

if TYPE_CHECKING:
    import pandas as pd

_CELLS_AT_ONCE = 1 << 20
_SEPARATORS = {BLANKS: "blanks", 9: "tabs", 44: "commas", 59: "semicolons"}
_Advance = Callable[[int], None]


@dataclass(frozen=True, eq=False)
class Chunk:
    columns: list[pa.Array]
    place: str  # "edges.csv, line"
    numbers: np.ndarray  # of each row's line or row, from 1

    def where(self, row: int) -> str:
        return f"{self.place} {self.numbers[row]}"


def place_of_row(chunks: Sequence[Chunk], row: int) -> str:
    """Where a row came from, counting through all of `chunks`."""
    ends = np.cumsum([len(chunk.numbers) for chunk in chunks])
    k = int(np.searchsorted(ends, row, "right"))
    return chunks[k].where(row - ends[k])


class _TextPart:
    def __init__(self, path: Path, expected: Expected, dialect: Dialect | None = None) -> None:
        self.name, self.size, self._text = str(path), path.stat().st_size, Text(path, expected.encoding)
        self._comments = 0
        if dialect is None:
            with closing(self._text.blocks()) as blocks:
                dialect = find_dialect(next(blocks, b""), expected, self.name)
        self.dialect, self.header, self.width = dialect, dialect.header, dialect.width

    def notes(self) -> Iterator[str]:
        dialect, encoding = self.dialect, self._text.encoding
        yield f"separated by {_SEPARATORS.get(dialect.separator, repr(chr(dialect.separator)))}"
        yield "a header" if self.header else "no header"
        if encoding not in (None, "utf-8", "utf-8-sig"):
            yield f"read as {encoding}"
        yield from (f"passed over the title {title[:60]!r}" for title in dialect.titles[:3])
        if self._comments:
            yield f"{self._comments:,} comment lines"

    def chunks(self, wanted: Sequence[int], advance: _Advance) -> Iterator[Chunk]:
        held, line, skip, self._comments = b"", 1, self.dialect.first_line - 1, 0
        for block in self._text.blocks(advance):
            if skip:
                *passed, block = re.split(rb"\r\n|\r|\n", block, maxsplit=skip)
                self._comments += sum(one.lstrip()[:1] in (b"#", b"%") for one in passed)
                line, skip = line + len(passed), skip - len(passed)
            # A line such as "(2 rows)" is held back. If nothing follows it, it is no part of the table.
            footer = ROW_COUNT.search(data := held + block, max(0, len(data) - 100))
            fields = split_fields(data[: footer.start()] if footer else data, self.dialect.separator)
            if len(fields.lines):
                yield self._chunk(fields, wanted, line)
            held, line, self._comments = data[fields.used :], line + fields.lines_used, self._comments + fields.comments
            if fields.bad_field >= 0:
                raise DataError(
                    f"{self.name}, line {line}, column {fields.bad_field + 1}: text follows a closing quote. Close the "
                    "cell's quote, and double any inside it."
                )
            if len(held) > limits.LINE_BYTES:
                break
        if held and not ROW_COUNT.match(held):
            within = f" within {format_bytes(limits.LINE_BYTES)}" if len(held) > limits.LINE_BYTES else ""
            raise DataError(f"{self.name}, line {line}: a quote opens, and is not closed{within}.")

    def _uneven(self, line: int, cells: int, counts: np.ndarray) -> DataError:
        """For a row with another number of `cells` than the table has. `counts` are those of the rows around it."""
        advice = "Fix it, or quote a cell that holds the separator."
        if self.header and (counts == self.width + 1).all():
            advice = "If each row starts with its name, as R writes it, save the table with row.names=FALSE. " + advice
        elif not self.header and line == self.dialect.first_line and cells == self.width - 1:
            advice += " If it is a title, remove it. If R wrote the table, save it with row.names=FALSE."
        elif not self.header and line == self.dialect.first_line:
            advice += " If it is a title or a line of sizes, remove it."
        if not self.header:
            advice += " An adjacency list must be rewritten with one edge a line."
        return DataError(
            f"{self.name}, line {line}, column {min(cells, self.width) + 1}: the row has {cells} cells, and the table "
            f"{self.width}. {advice}"
        )

    def _chunk(self, fields: Fields, wanted: Sequence[int], line: int) -> Chunk:
        offsets, firsts, lines, counts = fields.offsets, fields.firsts[:-1], fields.lines, np.diff(fields.firsts)
        if (counts != self.width).any():
            is_comment = (counts != self.width) & np.isin(fields.text[offsets[firsts]], list(b"#%"))
            reaches = offsets[firsts + np.minimum(counts, self.width)] < offsets[firsts + counts]
            needed = self.width
            while self.header and needed > 1 and not self.header[needed - 1]:  # a header may end with separators
                needed -= 1
            if len(bad := np.flatnonzero(((counts < needed) | reaches) & ~is_comment)):
                raise self._uneven(line + lines[bad[0]], counts[bad[0]], counts)
            self._comments += int(is_comment.sum())
            firsts, lines, counts = firsts[~is_comment], lines[~is_comment], counts[~is_comment]
        cells = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(fields.text))
        full = counts.min(initial=self.width) >= self.width
        columns = [cells.take(pa.array(firsts + k, mask=None if full else counts <= k)) for k in wanted]
        return Chunk(columns, f"{self.name}, line", line + lines.astype(np.int64))


@dataclass(frozen=True)
class _ArrowPart:
    name: str
    header: list[str]
    size: int
    rows: int
    batches: Callable[[Sequence[int], int], Iterable[pa.RecordBatch]]  # those columns, about so many rows at a time

    @property
    def width(self) -> int:
        return len(self.header)

    def chunks(self, wanted: Sequence[int], advance: _Advance) -> Iterator[Chunk]:
        done = 0
        try:
            for batch in self.batches(wanted, max(1024, _CELLS_AT_ONCE // len(wanted))):
                batch.validate(full=True)
                columns = [
                    one.dictionary_decode() if pa.types.is_dictionary(one.type) else one for one in batch.columns
                ]
                yield Chunk(columns, f"{self.name}, row", np.arange(done + 1, done + 1 + len(batch)))
                advance(self.size * (done + len(batch)) // max(1, self.rows) - self.size * done // max(1, self.rows))
                done += len(batch)
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{self.name} is damaged ({error}). Export it again.") from error


def _parquet(path: Path, is_edges: bool) -> _ArrowPart:
    try:
        with pq.ParquetFile(path) as file:
            about, schema, size = file.metadata, file.schema_arrow, path.stat().st_size
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DataError(f"{path} is not a readable Parquet file ({error}). Export it again.") from error
    unpacked = max(about.num_rows, sum(about.row_group(k).total_byte_size for k in range(about.num_row_groups)))
    if unpacked > max(limits.UNPACKED_FREE_BYTES, limits.UNPACKED_RATIO * size):
        raise DataError(f"{path} unpacks to over {limits.UNPACKED_RATIO} times its size, which is the limit.")
    index = [] if is_edges else (schema.pandas_metadata or {}).get("index_columns", [])
    names = [one for one in index if one in schema.names]  # pandas writes its index last
    names += [one for one in schema.names if one not in index]

    def batches(wanted: Sequence[int], rows: int) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(rows, columns=list({names[k] for k in wanted})):
                yield batch.select([names[k] for k in wanted])

    return _ArrowPart(str(path), names, size, about.num_rows, batches)


def _from_pandas(given: "pd.DataFrame | pd.Series", is_edges: bool) -> pa.Table:
    """A named index is a column: the first of the nodes, and the last of the edges. Mixed types become text."""
    frame = given.to_frame() if given.ndim == 1 else given
    if any(name is not None and name not in frame for name in frame.index.names):
        before, frame = list(frame.columns), frame.reset_index()
        frame = frame[[*before, frame.columns[0]]] if is_edges and frame.shape[1] == len(before) + 1 > 2 else frame
    columns = []
    for _, column in frame.items():
        try:
            is_bins = "interval" in str(getattr(getattr(column.dtype, "categories", column), "dtype", ""))
            columns.append(pa.array(column.astype("string") if is_bins else column, from_pandas=True))
        except (OverflowError, pa.ArrowException):
            columns.append(
                pa.array([None if gap else str(one) for one, gap in zip(column, column.isna(), strict=True)])
            )
    return pa.table(columns, names=[str(name) for name in frame.columns])


def _in_memory(source: object, name: str, is_edges: bool) -> _ArrowPart:
    if hasattr(source, "collect") and hasattr(source, "collect_schema"):  # Polars' LazyFrame
        source = source.collect()
    try:
        if hasattr(source, "iloc"):
            table = _from_pandas(source, is_edges)
        elif isinstance(source, np.ndarray | list | tuple):
            if len(source) and is_edges and len(source[0]) > max(3, len(source) - 1):
                raise ValueError("it needs a row for each edge; transpose an edge_index, and make a matrix sparse")
            table = pa.table({str(k + 1): list(column) for k, column in enumerate(zip(*source, strict=True))})
        else:
            table = source.to_arrow() if hasattr(source, "to_arrow") else pa.table(source)
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise DataError(f"{name} is a {type(source).__name__}, which is no table ({error}).") from error
    return _ArrowPart(
        name, table.column_names, table.nbytes, len(table), lambda wanted, rows: table.select(wanted).to_batches(rows)
    )


def files_of(source: object) -> list[Path] | None:
    """The parts of a file, a folder, a pattern or a list of those, in order; None if `source` is none of them."""
    if isinstance(source, list | tuple) and source and all(isinstance(one, str | os.PathLike) for one in source):
        return [path for one in source for path in files_of(one) or ()]
    if not isinstance(source, str | os.PathLike):
        return None
    if (path := Path(source).expanduser()).is_dir():
        inside = [one for one in path.rglob("*") if not any(part[0] in "._" for part in one.relative_to(path).parts)]
        if (path / "_delta_log").exists():
            raise DataError(f"{path} is a Delta table, which also holds deleted rows. Read it into a data frame first.")
        if named := next((one for one in inside if one.is_dir() and "=" in one.name), None):
            raise DataError(f"{named} holds a column in its name, which would be lost. Pass its files as a pattern.")
    else:
        inside = [path] if path.exists() else [Path(one) for one in glob.glob(str(path), recursive=True)]
    if not (files := [one for one in inside if one.is_file()]):
        raise DataError(f"{source} {'holds no file' if path.is_dir() else 'is no file, and matches none'}.")
    return sorted(files, key=lambda one: re.sub(r"\d+", lambda number: number[0].zfill(20), str(one)))


def says_bipartite(source: object, encoding: str | None) -> bool:
    """Whether the first line of a file does, as in KONECT's. A file that cannot be read is left to its reader."""
    if not isinstance(source, str | os.PathLike | list | tuple):
        return False
    with suppress(ScaleGNNError, OSError):
        for path in (files_of(source) or [])[:1]:
            with closing(Text(path, encoding).blocks()) as blocks:
                return re.match(rb"\s*%\s*bip\b", next(blocks, b"")) is not None
    return False


def _part(path: Path, expected: Expected, first: _TextPart | None) -> _TextPart | _ArrowPart:
    """A later part has a header only if it repeats the `first` one's."""
    try:
        with open(path, "rb") as file:
            start = file.read(32)
        # PAR1 is also a gene, with which a text file may start. Parquet goes on with bytes that are no text.
        if start.startswith(b"PAR1") and (path.suffix not in (".csv", ".tsv") or start[4:5] == b"\x15"):
            return _parquet(path, expected.columns > 1)
        refuse_binary_formats(start, str(path))
        if first is not None and first.header:
            expected = replace(expected, names=[name for name in first.header if name], header=None, is_later_part=True)
        elif first is not None:
            expected = replace(expected, header=False)
        return _TextPart(path, expected)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error


def _without_rows(chunk: Chunk, cells: dict[int, str]) -> Chunk:
    """Drop the rows that have all these cells, by their columns' places."""
    matches = pa.scalar(True)
    for place, cell in cells.items():
        matches = pc.and_(matches, pc.equal(chunk.columns[place], cell))
        if not pc.any(matches).as_py():
            return chunk
    kept = pc.invert(matches.fill_null(False))
    return Chunk([one.filter(kept) for one in chunk.columns], chunk.place, chunk.numbers[kept.to_numpy(False)])


class Table:
    """Parts with headers may order their columns differently. A table with none calls them 1, 2 and so on."""

    def __init__(self, source: object, name: str, expected: Expected, dialect: Dialect | None = None) -> None:
        files = files_of(source)
        self.name, self.rows = os.fspath(source) if isinstance(source, str | os.PathLike) else name, 0
        self._parts: list[_TextPart | _ArrowPart] = [] if files else [_in_memory(source, name, expected.columns > 1)]
        for path in files or ():
            earlier = self._parts[0] if self._parts and isinstance(self._parts[0], _TextPart) else None
            part = _TextPart(path, expected, dialect) if dialect else _part(path, expected, earlier)
            if part.width:
                self._parts.append(part)
        if not self._parts:
            raise DataError(f"{self.name} is empty.")
        first = self._parts[0]
        self.has_header, self.is_text = first.header is not None, isinstance(first, _TextPart)
        self.has_row_names = isinstance(first, _TextPart) and first.dialect.has_row_names
        self.names = [one.strip() for one in first.header or [str(k + 1) for k in range(first.width)]]
        if first.width > limits.COLUMNS:
            advice = "Transpose an edge_index." if expected.columns > 1 else "Use a list column or .npy."
            raise DataError(f"{first.name} has {first.width:,} columns, and the limit is {limits.COLUMNS:,}. {advice}")
        if first.width < expected.columns:
            raise DataError(
                f"{first.name}, line 1, column {first.width + 1}: it needs {expected.columns} columns. Is "
                "--separator needed?"
            )

    def column(self, name: str | int) -> int:
        """By name, whatever its case, or by position from 1."""
        exact = [k for k, one in enumerate(self.names) if one == str(name).strip()]
        found = exact or [k for k, one in enumerate(self.names) if folded(one) == folded(str(name))]
        if len(found) > 1:
            raise DataError(
                f"{self.name}, columns {found[0] + 1} and {found[1] + 1} are both called {name!r}. Rename one."
            )
        if not found and not (str(name).isdecimal() and 1 <= int(name) <= len(self.names)):
            raise OptionError(f"{self.name}: {unknown('column', name, self.names[:50])}")
        return found[0] if found else int(name) - 1

    def _places(self, part: _TextPart | _ArrowPart, wanted: Sequence[int]) -> list[int]:
        header, names = [folded(one) for one in part.header or ()], [folded(one) for one in self.names]
        if part.width == len(names) and (not header or not self.has_header or header == names):
            return list(wanted)
        if sorted(header) != sorted(names) or len(set(header)) < len(header):
            raise DataError(
                f"{part.name} has other columns than {self._parts[0].name}. Keep other files out of the folder."
            )
        return [header.index(names[k]) for k in wanted]

    def chunks(self, wanted: Sequence[int], *, show: bool = False) -> Generator[Chunk, None, None]:
        self.rows = 0
        telling = self._telling_columns(wanted)
        read = [*wanted, *(k for k in telling if k not in wanted)]
        with Progress(f"Reading {self.name}", sum(part.size for part in self._parts), unit="B", show=show) as progress:
            for part, places in [(part, self._places(part, read)) for part in self._parts]:
                for chunk in part.chunks(places, progress.advance):
                    if telling and isinstance(part, _TextPart):
                        chunk = _without_rows(chunk, {read.index(k): self.names[k] for k in telling})
                    self.rows += len(chunk.numbers)
                    yield replace(chunk, columns=chunk.columns[: len(wanted)])

    def _telling_columns(self, wanted: Sequence[int]) -> list[int]:
        """Files that were joined end to end repeat their header. These columns tell such a row from the others."""
        if not (self.has_header and self.is_text and len(wanted) > 1):
            return []
        if not all(is_number(self.names[k]) for k in wanted[:2]):
            return list(wanted[:2])
        # Under pandas' header 0,1 the row 0,1 is an edge.
        word = next((k for k, name in enumerate(self.names) if not is_number(name)), None)
        return [] if word is None else [*wanted[:2], word]

    def describe(self) -> TableSummary:
        texts = [part for part in self._parts if isinstance(part, _TextPart)]
        notes = list(dict.fromkeys(note for part in texts for note in part.notes()))
        return {"name": self.name, "files": len(self._parts), "rows": self.rows, "notes": notes}
