"""Headerless CSV files of numbers, as OGB writes them, streamed by Arrow's reader."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from scalegnn.errors import DataError
from scalegnn.progress import Progress

# Arrow reads up to 32 blocks ahead, so larger blocks cost memory.
_BLOCK_BYTES, _BLOCKS_A_CHUNK = 1 << 20, 8


def find_csv(folder: Path, stem: str) -> Path | None:
    return next((path for end in (".csv.gz", ".csv") if (path := folder / (stem + end)).is_file()), None)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
    """The file, and its unpacked text. They close when they are dropped, since Arrow may still be reading ahead."""
    try:
        file = pa.OSFile(str(path))
        compression = "gzip" if file.read(2) == b"\x1f\x8b" else None
        file.seek(0)
        yield file, pa.input_stream(file, compression)
    except pa.ArrowInvalid as error:
        raise DataError(f"{path}: {error}. OGB's files hold comma-separated numbers, with no header.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error}. If it is cut short or damaged, fetch it again.") from error


def read_text(path: Path) -> bytes:
    with _opened(path) as (_, text):
        return text.read()


def read_chunks(path: Path, dtype: type, width: int | None = None) -> Iterator[np.ndarray]:
    """Yield [rows, width] arrays. Blank lines are skipped, and an empty float is NaN."""
    with _opened(path) as (_, text):
        first_line = next(filter(str.strip, io.TextIOWrapper(text, "utf-8-sig", "replace")), None)
    if first_line is None:
        return
    width = width or first_line.count(",") + 1
    names, done = [str(column) for column in range(width)], 0
    # Ids are parsed as floats too, since `numpy.savetxt` writes 7 as 7e+00.
    types = dict.fromkeys(names, pa.float64() if dtype is np.int64 else pa.float32())
    with _opened(path) as (file, text), Progress(f"Reading {path.name}", file.size(), unit="B") as progress:
        lines = text
        if width == 1:  # Arrow would take a line of spaces for a cell
            lines = pa.BufferReader(re.sub(rb"(?m)^[ \t]+\r?$", b"", text.read()) + b"\n")
        reader = pyarrow.csv.open_csv(
            lines,
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=max(_BLOCK_BYTES, 256 * width)),
            pyarrow.csv.ParseOptions(invalid_row_handler=lambda row: "error" if row.text.strip() else "skip"),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[] if dtype is np.int64 else [""]),
        )
        while batches := list(islice(reader, _BLOCKS_A_CHUNK)):
            rows = np.stack([column.to_numpy() for column in pa.Table.from_batches(batches).columns]).T
            if dtype is np.int64 and not (is_whole := (rows == np.floor(rows)) & (np.abs(rows) < 2**53)).all():
                raise DataError(f"{path}: '{rows[~is_whole][0]}' is not a whole number, or is too large for an id.")
            progress.advance((position := file.tell()) - done)
            done = position
            yield rows.astype(dtype, copy=False)


def read_all(path: Path, dtype: type, width: int | None = None) -> np.ndarray:
    return np.concatenate(list(read_chunks(path, dtype, width)) or [np.empty((0, width or 1), dtype)])
