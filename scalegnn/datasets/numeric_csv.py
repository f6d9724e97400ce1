"""Headerless CSV files of numbers, as OGB writes them, read in blocks."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from scalegnn.errors import DataError
from scalegnn.progress import Progress

_BLOCK_BYTES = 16 << 20
_BLANK_LINE = re.compile(rb"^[ \t\r]*\n", re.MULTILINE)


def find_csv(folder: Path, stem: str) -> Path | None:
    return next((path for end in (".csv.gz", ".csv") if (path := folder / (stem + end)).is_file()), None)


def _blocks(path: Path) -> Iterator[bytes]:
    """Whole lines of the file. The next block is decompressed while the caller parses this one."""
    try:
        with (
            open(path, "rb") as raw,
            gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw as file,
            Progress(f"Reading {path.name}", path.stat().st_size, unit="B") as progress,
            ThreadPoolExecutor(1) as reader,
        ):

            def read() -> tuple[bytes, int]:
                return file.read(_BLOCK_BYTES) + file.readline(), raw.tell()

            (block, position), shown = read(), 0
            block = block.removeprefix(codecs.BOM_UTF8)
            while block:
                following = reader.submit(read)
                yield block
                progress.advance(position - shown)
                shown, (block, position) = position, following.result()
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}. If it is cut short or damaged, fetch it again.") from error


def _parse(block: bytes, dtype: type, width: int) -> np.ndarray:
    names = [str(column) for column in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(block),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.from_numpy_dtype(dtype)),
            null_values=[] if dtype is np.int64 else [""],
        ),
    )
    return np.stack([column.to_numpy() for column in table.columns]).T


def _explain(path: Path, block: bytes, first_line: int, dtype: type, width: int, error: Exception) -> DataError:
    """Find the line that the parser refused: its own message does not say."""
    for number, line in enumerate(block.splitlines(), first_line):
        cells = line.decode(errors="replace").split(",")
        if not line:
            continue
        if len(cells) != width:
            return DataError(f"{path}, line {number}: expected {width} comma-separated values, found {len(cells)}.")
        for column, cell in enumerate(cells, 1):
            try:
                int(cell.strip('"')) if dtype is np.int64 else float(cell.strip('"') or "nan")
            except ValueError:
                kind = "a whole number" if dtype is np.int64 else "a number"
                return DataError(
                    f"{path}, line {number}, column {column}: {cell[:40]!r} is not {kind}. "
                    "OGB's files hold comma-separated numbers, with no header."
                )
    return DataError(f"Cannot read {path}: {error}.")


def read_chunks(path: Path, dtype: type, width: int | None = None) -> Iterator[np.ndarray]:
    """Yield [rows, width] arrays. Blank lines are passed over, and an empty float cell is NaN."""
    line = 1
    for block in _blocks(path):
        if not block.isspace():
            width = width or block.lstrip().partition(b"\n")[0].partition(b"\r")[0].count(b",") + 1
            try:
                yield _parse(block.rstrip() + b"\n", dtype, width)
            except pa.ArrowInvalid as error:
                raise _explain(path, block, line, dtype, width, error) from error
        line += block.count(b"\n")


def read_all(path: Path, dtype: type, width: int | None = None) -> np.ndarray:
    return np.concatenate(list(read_chunks(path, dtype, width)) or [np.empty((0, width or 1), dtype)])


def first_blank_line(path: Path) -> tuple[int, int] | None:
    """The number of the first blank line that data follows, and the lines up to the last data; or None."""
    blank, lines, last = None, 0, 0
    for block in _blocks(path):
        if blank is None and (match := _BLANK_LINE.search(block)):
            blank = lines + block.count(b"\n", 0, match.start()) + 1
        if not block.isspace():
            last = lines + block.rstrip().count(b"\n") + 1
        lines += block.count(b"\n")
    return (blank, last) if blank is not None and blank < last else None
