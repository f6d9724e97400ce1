"""The features of a stored graph: their files, and their entry in the manifest."""

import tempfile
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np

from scalegnn.files import JsonObject
from scalegnn.graph.arrays import write_arrays
from scalegnn.graph.encoding import dense_chunks, encode, fit_affine
from scalegnn.graph.features import DTYPES, ArrayFeatures, LocalFeatures, Rows, SparseFeatures, row_arrays
from scalegnn.kernels.narrow import NO_AFFINE


def write_features(
    folder: Path, chunks: Iterator[LocalFeatures], width: int, affine: np.ndarray = NO_AFFINE, prefix: str = ""
) -> JsonObject:
    """Write one chunk or more, and return the manifest's entry."""
    written = write_arrays(folder, map(row_arrays, chunks), prefix)
    if len(affine):
        written |= write_arrays(folder, [{"feature_affine": affine}], prefix)
    entries = {name.removeprefix("feature_"): entry for name, entry in written.items()}
    if "indptr" in entries:
        return {"shape": [entries["indptr"]["shape"][0] - 1, width], **entries}
    return {**entries.pop("features"), **entries}


def _dense(chunks: Iterator[Rows]) -> Iterator[np.ndarray]:
    for rows in chunks:
        yield from dense_chunks(rows) if isinstance(rows, SparseFeatures) else [rows]


def write_rows(
    folder: Path, given: Iterator[Rows], format: str, name_of: Callable[[int], str], prefix: str = ""
) -> JsonObject:
    """Write one chunk or more of checked float32 rows, all dense or all sparse, which can be read only once."""
    first = next(given)
    given, width = chain([first], given), first.shape[1]
    if format == "sparse" and isinstance(first, SparseFeatures):
        return write_features(folder, cast(Iterator[SparseFeatures], given), width, prefix=prefix)
    chunks = _dense(given)
    if format != "int8":
        return write_features(folder, encode(chunks, format, NO_AFFINE, name_of), width, prefix=prefix)
    with tempfile.TemporaryFile(dir=folder) as file:  # each column's range must be known before any is coded
        rows = 0
        for chunk in chunks:
            file.write(chunk.tobytes())
            rows += len(chunk)
        file.flush()
        held = np.memmap(file, np.float32, "r", shape=(rows, width)) if rows * width else np.empty((rows, width), "f4")
        kept = ArrayFeatures(np.asarray(held))
        affine = fit_affine(dense_chunks(kept))
        return write_features(folder, encode(dense_chunks(kept), format, affine, name_of), width, affine, prefix)


def map_features(
    entry: JsonObject, array: Callable[..., np.ndarray], affine: np.ndarray | None = None
) -> LocalFeatures:
    """`array(name, entry, dtypes, ranks, rows)` maps one array. A malformed entry raises as `check_entry` does."""
    nodes, width = entry["shape"]
    if "indptr" in entry:
        if not all(type(size) is int and size >= 0 for size in (nodes, width)):
            raise ValueError(f"the features have the shape {entry['shape']}")
        indptr = array("feature_indptr", entry["indptr"], ("int64",), (1,), nodes + 1)
        indices = array("feature_indices", entry["indices"], ("int32",))
        values = array("feature_values", entry["values"], ("float32",), (1,), len(indices))
        return SparseFeatures(indptr, indices, values, width)
    codes = array("features", entry, tuple(DTYPES.values()), (2,))
    if codes.dtype != np.int8:
        return ArrayFeatures(codes)
    if affine is not None:  # a copy of some rows shares it
        return ArrayFeatures(codes, affine)
    if entry["affine"]["shape"] != [2, width]:
        raise ValueError(f"the features' steps and origins have the shape {entry['affine']['shape']}")
    return ArrayFeatures(codes, np.array(array("feature_affine", entry["affine"], ("float32",), (2,), 2)))
