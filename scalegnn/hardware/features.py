"""Feature sources whose rows arrive on a device. They travel, and are held, in their stored type."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from scalegnn.embeddings.features import LearnedFeatures
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.hardware.link import Link, torch_dtype
from scalegnn.kernels import products
from scalegnn.kernels.index_ops import Array, is_tensor, to_host
from scalegnn.kernels.sample import take

_PIECE_BYTES = 64 << 20


class RowSource(Protocol):
    """A table that rows are read from: on the host, on a device, or on its way there."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, ids: Array) -> Array:
        """The float32 rows of `ids`."""


def row_bytes(source: FeatureSource) -> int:
    """What one row takes on a device. Sparse rows are dense there."""
    return source.shape[1] * _stored_type(source).itemsize


def _stored_type(source: FeatureSource) -> np.dtype:
    return source.array.dtype if isinstance(source, ArrayFeatures) else np.dtype(np.float32)


def _fetch(source: FeatureSource, ids: np.ndarray, link: Link) -> Tensor:
    tensor, view = link.buffer((len(ids), source.shape[1]), _stored_type(source))
    if isinstance(source, ArrayFeatures):
        products.copy_rows(source.array, ids, view)
    else:
        view[:] = source.read(ids)
    return link.send(tensor)


class DeviceFeatures:
    """The rows `ids` of a source, on the device. Kernels read them in place."""

    def __init__(self, source: FeatureSource, ids: np.ndarray, link: Link) -> None:
        self._link, self.shape = link, (len(ids), source.shape[1])
        self.array = torch.empty(self.shape, dtype=torch_dtype(_stored_type(source)), device=link.device)
        self.affine = link.upload(source.affine) if isinstance(source, ArrayFeatures) and len(source.affine) else None
        step = max(1, _PIECE_BYTES // max(1, row_bytes(source)))
        for start in range(0, len(ids), step):
            self.array[start : start + step] = _fetch(source, ids[start : start + step], link)
            link.drain()

    @classmethod
    def sharing(cls, values: Tensor, link: Link) -> "DeviceFeatures":
        """Float32 rows that are on the device already."""
        features = cls(ArrayFeatures(np.empty((0, values.shape[1]), np.float32)), np.empty(0, np.int64), link)
        features.array, features.shape = values, (len(values), values.shape[1])
        return features

    def __len__(self) -> int:
        return self.shape[0]

    def widen(self, codes: Tensor) -> Tensor:
        return codes.float() if self.affine is None else torch.addcmul(self.affine[1], codes.float(), self.affine[0])

    def read(self, ids: Array) -> Tensor:
        return self.widen(self.array.index_select(0, ids if is_tensor(ids) else self._link.upload(ids)))


class CachedFeatures:
    """A source on the host, with its `hot` rows on the device. The others are gathered and sent when they are read."""

    def __init__(self, source: FeatureSource, hot: np.ndarray, link: Link) -> None:
        self.source, self._link, self.shape = source, link, source.shape
        self._cache = DeviceFeatures(source, hot, link)
        self._slot_of = np.full(self.shape[0] if len(hot) else 0, -1, np.int32)
        self._slot_of[hot] = np.arange(len(hot))
        self.hits = self.misses = 0

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, ids: Array) -> Tensor:
        ids, link = to_host(ids), self._link
        if not len(self._cache):
            self.misses += len(ids)
            return self._cache.widen(_fetch(self.source, ids, link))
        slots = take(self._slot_of, ids)
        missed = np.flatnonzero(slots < 0)
        self.hits, self.misses = self.hits + len(ids) - len(missed), self.misses + len(missed)
        rows = self._cache.array.index_select(0, link.upload(slots.clip(min=0)))
        rows[link.upload(missed)] = _fetch(self.source, ids[missed], link)  # MPS has no index_copy_ in torch 2.7
        return self._cache.widen(rows)


class LearnedRows:
    """Learned features for a model on a device, wherever their table lies. The rows' gradient goes to that table."""

    def __init__(self, features: LearnedFeatures, stored: RowSource | None, link: Link) -> None:
        self._features, self._stored, self._link, self.shape = features, stored, link, features.shape

    def read(self, ids: Array) -> Tensor:
        features, table = self._features, self._features.table
        if table.values.is_cpu:
            rows = features.rows_in_table(to_host(ids))
            learned = _fetch(ArrayFeatures(table.values.numpy()), rows, self._link)
        else:
            learned = table.gather(rows := features.rows_in_table(self._link.move(ids)))
        return features.joined(None if self._stored is None else self._stored.read(ids), rows, learned)


class SentRows:
    """Integers, which stay on the host and are sent as they are when they are read."""

    def __init__(self, source: RowSource, link: Link) -> None:
        self._source, self._link, self.shape = source, link, source.shape

    def read(self, ids: Array) -> Tensor:
        return self._link.upload(self._source.read(to_host(ids)))
