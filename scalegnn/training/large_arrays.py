"""Arrays that are too large to copy, in runs and checkpoints. docs/formats.md specifies them.

Each is cut into pieces of rows, and a piece's file is named after its checksum. So only one piece is ever in memory,
a new piece never replaces one that an older checkpoint needs, and one that has not changed is not written again.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from scalegnn.embeddings.table import pieces
from scalegnn.errors import DataError
from scalegnn.files import JsonObject
from scalegnn.training.run_store import Bucket, Folder, checksum, piece_name

# Each array's "dtype", "shape", "piece_rows" and "xxh3_128", by its name.
Entries = Mapping[str, JsonObject]
_MEND = "It holds learned embeddings. Copy the run again from where it came."
_DTYPES = {"float32": "<f4", "int64": "<i8", "uint8": "u1"}


def _content(rows: Tensor) -> bytes:
    array = rows.cpu().numpy()
    return array.astype(_DTYPES[array.dtype.name], copy=False).tobytes()


class LargeArrays:
    """Some that are to be written. They must not change until they are."""

    def __init__(self, arrays: Mapping[str, Tensor]) -> None:
        self.entries: dict[str, JsonObject] = {}
        self.files: dict[str, Callable[[], bytes]] = {}  # by name, each as a function that makes its content
        for name, array in arrays.items():
            runs = list(pieces(len(array), array.element_size() * math.prod(array.shape[1:])))
            digests = [checksum(_content(array[run])) for run in runs]
            self.entries[name] = {
                "dtype": str(array.dtype).removeprefix("torch."),
                "shape": list(array.shape),
                "piece_rows": runs[0].stop if runs else 1,
                "xxh3_128": digests,
            }
            for run, digest in zip(runs, digests, strict=True):
                self.files[piece_name(digest)] = partial(_content, array[run])


def files_of(entries: Entries) -> set[str]:
    return {piece_name(digest) for entry in entries.values() for digest in entry["xxh3_128"]}


def check_entry(entry: JsonObject) -> None:
    """Raise ValueError, KeyError or TypeError if it cannot describe an array."""
    digests, (rows, *others) = entry["xxh3_128"], entry["shape"]
    if entry["dtype"] not in _DTYPES or not all(type(one) is int and one >= 0 for one in (rows, *others)):
        raise ValueError(f"an array of {entry['dtype']} {entry['shape']}")
    if len(range(0, rows, entry["piece_rows"])) != len(digests):
        raise ValueError(f"{len(digests)} pieces for {rows} rows")
    if not all(re.fullmatch("[0-9a-f]{32}", digest) for digest in digests):
        raise ValueError("a piece has no checksum")


def read_piece(store: Folder | Bucket, entry: JsonObject, number: int) -> tuple[slice, np.ndarray]:
    """Which rows it holds, and those."""
    digest, (count, *row_shape) = entry["xxh3_128"][number], entry["shape"]
    rows = slice(number * entry["piece_rows"], min(count, (number + 1) * entry["piece_rows"]))
    shape, dtype = (rows.stop - rows.start, *row_shape), np.dtype(_DTYPES[entry["dtype"]])
    if (content := store.get(name := piece_name(digest))) is None:
        raise DataError(f"{store}/{name} is missing. {_MEND}")
    if checksum(content) != digest or len(content) != dtype.itemsize * math.prod(shape):
        raise DataError(f"{store}/{name} is damaged: it fails its checksum. {_MEND}")
    return rows, np.frombuffer(content, dtype).astype(entry["dtype"]).reshape(shape)


def read_pieces(store: Folder | Bucket, entry: JsonObject) -> Iterator[tuple[slice, Tensor]]:
    for number in range(len(entry["xxh3_128"])):
        rows, values = read_piece(store, entry, number)
        yield rows, torch.from_numpy(values)
