"""Changing the format that features are held in, a chunk of rows at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.features import ArrayFeatures, FeatureSource, RemoteFeatures, SparseFeatures
from scalegnn.kernels.narrow import NO_AFFINE, to_bfloat16
from scalegnn.kernels.sample import offsets_of, sample_rows, take
from scalegnn.progress import warn

_CHUNK_ELEMENTS = 1 << 22
_LARGEST = {"fp16": 65504.0, "bf16": 3.38e38}

# Rows as stored: {"features": codes}, or the three arrays of a CSR matrix with each row's length for its offset.
Encoded = dict[str, np.ndarray]


def row_chunks(features: FeatureSource, order: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """The ids of one chunk or more, which cover all rows, or those of `order`."""
    nodes, width = features.shape
    if isinstance(features, SparseFeatures):
        width = min(width, 1 + round(64 * width * features.density))
    step = max(1, _CHUNK_ELEMENTS // max(1, width))
    for start in range(0, max(1, nodes if order is None else len(order)), step):
        yield np.arange(start, min(start + step, nodes)) if order is None else order[start : start + step]


def dense_chunks(features: FeatureSource) -> Iterator[np.ndarray]:
    nodes, width = features.shape
    step = max(1, _CHUNK_ELEMENTS // max(1, width))
    return (features.read(np.arange(s, min(s + step, nodes))) for s in range(0, max(1, nodes), step))


def stored_rows(features: FeatureSource, ids: np.ndarray) -> Encoded:
    """Rows in the source's own format, bit for bit."""
    if isinstance(features, RemoteFeatures):
        features, ids = features.rows(ids), np.arange(len(ids))
    if isinstance(features, SparseFeatures):
        offsets, places, _ = sample_rows(features.indptr, ids, -1, 0)
        return _sparse(np.diff(offsets), take(features.indices, places), take(features.values, places))
    assert isinstance(features, ArrayFeatures)
    return {"features": features.array[ids]}


def _sparse(lengths: np.ndarray, indices: np.ndarray, values: np.ndarray) -> Encoded:
    return {"feature_indptr": lengths, "feature_indices": indices.astype(np.int32), "feature_values": values}


def fit_affine(chunks: Iterator[np.ndarray]) -> np.ndarray:
    """Each column's step and origin, such that the 256 codes of int8 span its values."""
    first = next(chunks)
    low, high = first.min(0, initial=np.inf).astype(np.float64), first.max(0, initial=-np.inf).astype(np.float64)
    for rows in chunks:
        low, high = np.minimum(low, rows.min(0, initial=np.inf)), np.maximum(high, rows.max(0, initial=-np.inf))
    if not len(first):
        low = high = np.zeros_like(low)
    step = (high - low) / 255
    # Judged on the first chunk, and on the values that differ from the column's usual one, such as a count's zero.
    away = np.abs(first - np.median(first, axis=0)) if len(first) else first
    if len(coarse := np.flatnonzero(2 * ((away > 0) & (away < 2 * step)).sum(0) > (away > 0).sum(0))):
        warn(
            f"int8 leaves most values of column {coarse[0]} ({len(coarse)} columns in all) only a few levels, "
            "because a few lie far out. Use fp16, or clip the features."
        )
    return np.stack([step, low + 128 * step]).astype(np.float32)


def encode(
    chunks: Iterator[np.ndarray], format: str, affine: np.ndarray, name_of: Callable[[int], str]
) -> Iterator[Encoded]:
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
            yield _sparse(live.sum(1), np.nonzero(live)[1], rows[live])
        elif format == "int8":
            codes = np.rint((rows - affine[1]) / np.where(affine[0] > 0, affine[0], 1))
            yield {"features": codes.clip(-128, 127).astype(np.int8)}
        else:
            yield {"features": to_bfloat16(rows) if format == "bf16" else rows.astype(f"float{format[2:]}", copy=False)}


def converted(features: FeatureSource, format: str, name: str) -> FeatureSource:
    """`features` in another `format`, in memory."""
    affine = fit_affine(dense_chunks(features)) if format == "int8" else NO_AFFINE
    parts = list(encode(dense_chunks(features), format, affine, lambda node: f"{name}: node {node}"))
    arrays = [np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])]
    if format == "sparse":
        return SparseFeatures(offsets_of(arrays[0]), arrays[1], arrays[2], features.shape[1])
    return ArrayFeatures(arrays[0], affine)
