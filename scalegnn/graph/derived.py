"""Large matrices computed from a graph: made once, out of core, and kept under a key of content and parameters."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from scalegnn.errors import ScaleGNNError, StorageError
from scalegnn.files import atomic_folder, locked, spill_folder
from scalegnn.graph.arrays import describe_array, map_array, map_for_writing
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
    path = spill_folder() / "propagated" / xxhash.xxh3_128_hexdigest(repr((identity(), shape)).encode())
    with locked(path):
        with suppress(OSError, KeyError, TypeError, ValueError, ScaleGNNError):  # absent or damaged
            return _open(path, shape, verify=True)
        if size > (free := shutil.disk_usage(path.parent).free):
            raise StorageError(
                f"{what} takes {format_bytes(size)}, and {path.parent} has {format_bytes(free)} free. "
                "Set SCALEGNN_SPILL to a folder with more room."
            )
        if not quiet:
            say(f"{what}, once: {format_bytes(size)} in {path}")
        with atomic_folder(path, owned=lambda _: {_ENTRY, _DATA}) as folder:
            with open(folder / _DATA, "w+b") as file:
                out = map_for_writing(file, shape)
            fill(out)
            (folder / _ENTRY).write_text(json.dumps(describe_array(_DATA, out)))
            del out
        return _open(path, shape, verify=False)


def _open(path: Path, shape: tuple[int, int], *, verify: bool) -> np.ndarray:
    mapped = map_array(path, json.loads((path / _ENTRY).read_text()), ("float32",), (2,))
    if mapped.array.shape != shape:
        raise ValueError(shape)
    if verify:
        mapped.verify()
    return mapped.array
