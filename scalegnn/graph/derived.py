"""Large matrices computed from a graph: made once, out of core, and kept under a key of content and parameters."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from scalegnn.errors import ScaleGNNError, StorageError
from scalegnn.files import atomic_folder, locked, long_hash, spill_folder
from scalegnn.graph.arrays import check_entry, describe_array, map_array, map_for_writing
from scalegnn.progress import format_bytes, say

# A smaller matrix is made again sooner than it is found and checked.
_LEAST_CACHED_BYTES = 8 << 20
_ENTRY, _DATA = "array.json", "array.bin"


def derived_matrix(
    what: str,
    identity: Callable[[], object],
    shape: tuple[int, int],
    fill: Callable[[np.ndarray], None],
    *,
    quiet: bool,
) -> np.ndarray:
    """The float32 matrix that `fill` writes, mapped. The repr of `identity()` changes whenever its content would."""
    size = 4 * shape[0] * shape[1]
    if size < _LEAST_CACHED_BYTES:
        fill(out := np.empty(shape, np.float32))
        return out
    path = spill_folder() / "propagated" / long_hash((identity(), shape))
    with locked(path):
        if (found := read_matrix(path, shape, np.float32)) is not None:
            return found
        if size > (free := shutil.disk_usage(path.parent).free):
            raise StorageError(
                f"{what} takes {format_bytes(size)}, and {path.parent} has {format_bytes(free)} free. "
                "Set SCALEGNN_SPILL to a folder with more room."
            )
        if not quiet:
            say(f"{what}, once: {format_bytes(size)} in {path}")
        return write_matrix(path, shape, np.float32, fill)


def read_matrix(path: Path, shape: tuple[int, int], dtype: DTypeLike) -> np.ndarray | None:
    """What `write_matrix` left at `path`, mapped. None if it is absent or damaged."""
    with suppress(OSError, KeyError, TypeError, ValueError, ScaleGNNError):
        entry = json.loads((path / _ENTRY).read_text())
        check_entry(entry, (np.dtype(dtype).name,), (2,))
        mapped = map_array(path, entry)
        mapped.verify()
        if mapped.array.shape == shape:
            return mapped.array
    return None


def write_matrix(
    path: Path, shape: tuple[int, int], dtype: DTypeLike, fill: Callable[[np.ndarray], None]
) -> np.ndarray:
    with atomic_folder(path, owned=lambda _: {_ENTRY, _DATA}) as folder:
        with open(folder / _DATA, "w+b") as file:
            out = map_for_writing(file, shape, dtype)
        fill(out)
        entry = describe_array(_DATA, out)
        (folder / _ENTRY).write_text(json.dumps(entry))
        del out
    return map_array(path, entry).array
