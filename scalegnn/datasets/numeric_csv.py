"""Headerless CSV files of numbers, as OGB writes them, read in blocks."""

import codecs
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from scalegnn.errors import DataError
from scalegnn.kernels.threads import thread_count
from scalegnn.progress import Progress

_BLOCK_BYTES = 8 << 20
# Arrow converts a column at a time, which is twice as fast on pieces that stay in cache.
_PIECE_BYTES = 1 << 20
# One thread decompresses, and cannot feed more parsers than this.
_MOST_THREADS = 4
_BLANK_LINE = re.compile(rb"^[ \t\r]*\n", re.MULTILINE)


def find_csv(folder: Path, stem: str) -> Path | None:
    return next((path for end in (".csv.gz", ".csv") if (path := folder / (stem + end)).is_file()), None)


def _blocks(path: Path) -> Iterator[bytes]:
    """The file's text in blocks of whole lines. Arrow's gzip is faster than Python's, and frees the GIL."""
    try:
        with (
            pa.OSFile(str(path)) as raw,
            Progress(f"Reading {path.name}", raw.size(), unit="B") as progress,
        ):
            compressed = raw.read(2) == b"\x1f\x8b"
            raw.seek(0)
            file = pa.CompressedInputStream(raw, "gzip") if compressed else raw
            rest, shown = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8), 0
            while more := file.read(_BLOCK_BYTES):
                progress.advance(raw.tell() - shown)
                cut, shown = more.rfind(b"\n") + 1, raw.tell()
                if cut:
                    yield b"".join([rest, memoryview(more)[:cut]])
                rest = more[cut:] if cut else rest + more
            if rest:
                yield rest
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path}: {error}. If it is cut short or damaged, fetch it again.") from error


def _parse(block: bytes, dtype: type, width: int) -> np.ndarray:
    names = [str(column) for column in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(block if block.endswith(b"\n") else block + b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=max(_PIECE_BYTES, 256 * width)),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.from_numpy_dtype(dtype)),
            null_values=[] if dtype is np.int64 else [""],
        ),
    )
    return np.stack([column.to_numpy() for column in table.columns]).T


def _parse_leniently(block: bytes, dtype: type, width: int) -> np.ndarray | None:
    """The slow way, for lines of spaces, and for ids written as 7.0 or 7e+00, as `numpy.savetxt` does."""
    try:
        rows = _parse(_BLANK_LINE.sub(b"\n", block.rstrip()), np.float64, width)
    except pa.ArrowInvalid:
        return None
    whole = (np.abs(rows) < 2**53).all() and (rows == np.floor(rows)).all()
    return rows.astype(dtype) if whole or dtype is not np.int64 else None


def _explain(path: Path, block: bytes, first_line: int, dtype: type, width: int, error: Exception) -> DataError:
    """Find the line that the parser refused: its own message does not say."""
    for number, line in enumerate(block.splitlines(), first_line):
        cells = line.decode(errors="replace").split(",")
        if not line.strip():
            continue
        if len(cells) != width:
            return DataError(f"{path}, line {number}: expected {width} comma-separated values, found {len(cells)}.")
        for column, cell in enumerate(cells, 1):
            try:
                valid = float(cell.strip('"') or "nan").is_integer() or dtype is not np.int64
            except ValueError:
                valid = False
            if not valid:
                kind = "a whole number" if dtype is np.int64 else "a number"
                return DataError(
                    f"{path}, line {number}, column {column}: {cell[:40]!r} is not {kind}. "
                    "OGB's files hold comma-separated numbers, with no header."
                )
    return DataError(f"Cannot read {path}: {error}.")


def read_chunks(path: Path, dtype: type, width: int | None = None) -> Iterator[np.ndarray]:
    """Yield [rows, width] arrays, parsed ahead on threads. Blank lines are skipped; an empty float is NaN."""

    def parse(block: bytes, first_line: int, width: int) -> np.ndarray:
        try:
            return _parse(block, dtype, width)
        except pa.ArrowInvalid as error:
            if (rows := _parse_leniently(block, dtype, width)) is not None:
                return rows
            raise _explain(path, block, first_line, dtype, width, error) from error

    line, threads = 1, min(thread_count(), _MOST_THREADS)
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for block in _blocks(path):
            if not block.isspace():
                width = width or block.lstrip().partition(b"\n")[0].partition(b"\r")[0].count(b",") + 1
                pending.append(pool.submit(parse, block, line, width))
            line += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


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
