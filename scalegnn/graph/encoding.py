"""Changing the format that features are held in, a chunk of rows at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.arrays import join_arrays
from scalegnn.graph.features import (
    DTYPES,
    ArrayFeatures,
    FeatureSource,
    LocalFeatures,
    SparseFeatures,
    from_arrays,
    row_arrays,
)
from scalegnn.kernels.narrow import NO_AFFINE, to_bfloat16
from scalegnn.kernels.sample import offsets_of
from scalegnn.progress import warn

_CHUNK_ELEMENTS = 1 << 22
_LARGEST = {"fp16": 65504.0, "bf16": 3.38e38}


def _row_ranges(count: int, width: int) -> Iterator[np.ndarray]:
    """The ids of one chunk or more, which cover `count` rows."""
    chunk_rows = max(1, _CHUNK_ELEMENTS // max(1, width))
    return (np.arange(start, min(start + chunk_rows, count)) for start in range(0, max(1, count), chunk_rows))


def dense_chunks(features: FeatureSource) -> Iterator[np.ndarray]:
    return map(features.read, _row_ranges(*features.shape))


def stored_chunks(features: FeatureSource, order: np.ndarray | None = None) -> Iterator[LocalFeatures]:
    """All rows, or those of `order`, bit for bit as they are stored."""
    count, width = features.shape
    if isinstance(features, SparseFeatures):
        width = min(width, 1 + round(64 * width * features.density))
    if order is None:
        return map(features.rows, _row_ranges(count, width))
    return (features.rows(order[places]) for places in _row_ranges(len(order), width))


def fit_affine(chunks: Iterator[np.ndarray]) -> np.ndarray:
    """Each column's scale and origin, such that the 256 codes of int8 span its values."""
    first = next(chunks)
    low, high = first.min(0, initial=np.inf).astype(np.float64), first.max(0, initial=-np.inf).astype(np.float64)
    for rows in chunks:
        low, high = np.minimum(low, rows.min(0, initial=np.inf)), np.maximum(high, rows.max(0, initial=-np.inf))
    if not len(first):
        low = high = np.zeros_like(low)
    scale = (high - low) / 255
    # Judged on the first chunk, and on the values that differ from the column's usual one, such as a count's zero.
    away = np.abs(first - np.median(first, axis=0)) if len(first) else first
    if len(coarse := np.flatnonzero(2 * ((away > 0) & (away < 2 * scale)).sum(0) > (away > 0).sum(0))):
        warn(
            f"int8 leaves most values of column {coarse[0]} ({len(coarse)} columns in all) only a few levels, "
            "because a few lie far out. Use fp16, or clip the features."
        )
    return np.stack([scale, low + 128 * scale]).astype(np.float32)


def encode(
    chunks: Iterator[np.ndarray], format: str, affine: np.ndarray, name_of: Callable[[int], str]
) -> Iterator[LocalFeatures]:
    """Checked float32 chunks in `format`. `name_of` names a row in an error."""
    first = 0
    for rows in chunks:
        if format in _LARGEST and len(wrong := np.argwhere(np.abs(rows) > _LARGEST[format])):
            row, column = wrong[0]
            raise DataError(
                f"{name_of(first + row)}, column {column} has the feature value {rows[row, column]:g}, which is too "
                f"large for {format}. Scale the features down, or use another format."
            )
        first += len(rows)
        if format == "sparse":
            live = rows != 0
            columns = np.nonzero(live)[1].astype(np.int32)
            yield SparseFeatures(offsets_of(live.sum(1)), columns, rows[live], rows.shape[1])
        elif format == "int8":
            codes = np.rint((rows - affine[1]) / np.where(affine[0] > 0, affine[0], 1))
            yield ArrayFeatures(codes.clip(-128, 127).astype(np.int8), affine)
        elif format == "bf16":
            yield ArrayFeatures(to_bfloat16(rows))
        else:
            yield ArrayFeatures(rows.astype(DTYPES[format], copy=False))


def converted(features: FeatureSource, format: str, name: str) -> LocalFeatures:
    """`features` in another `format`, in memory."""
    affine = fit_affine(dense_chunks(features)) if format == "int8" else NO_AFFINE
    chunks = encode(dense_chunks(features), format, affine, lambda node: f"{name}: node {node}")
    return from_arrays(join_arrays(map(row_arrays, chunks)), features.shape[1], affine)
