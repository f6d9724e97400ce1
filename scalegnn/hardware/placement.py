"""Where the graph, the features and inference's activations lie while a device computes."""

from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from scalegnn.embeddings.features import LearnedFeatures
from scalegnn.embeddings.table import EmbeddingTable
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.graph.hot import hottest
from scalegnn.graph.topology import Topology
from scalegnn.hardware.devices import free_device_bytes
from scalegnn.hardware.features import CachedFeatures, DeviceFeatures, LearnedRows, RowSource, SentRows
from scalegnn.hardware.link import Link
from scalegnn.hardware.workspace import Workspace
from scalegnn.kernels import products

# Inference leaves this many chunks of the device's memory free, and none is larger than the second.
# Both are assumed: they have not been measured on a GPU.
_CHUNKS_IN_RESERVE, _MOST_CHUNK_BYTES = 8, 512 << 20
_Thing = TypeVar("_Thing")
# A matrix of inference: a tensor, or rows on the host if the device has no room for them.
Activations = Tensor | CachedFeatures


class Placement:
    """Everything stays on the host, where Numba's kernels read it in place."""

    name = "host"
    device = torch.device("cpu")
    link = Link(device)  # on the host, it has nothing to wait for
    cached_rows = 0

    def __init__(self, topology: Topology) -> None:
        self._topology = topology

    @property
    def topology(self) -> Topology:
        """The edges to sample from."""
        return self._topology

    def holds(self, topology: Topology) -> bool:
        return topology is self._topology

    def shrink(self) -> bool:
        """Drop what is on the device, and hold less there from now on. False if there is no less."""
        return False

    def source(self, features: FeatureSource, first_row: int = 0) -> RowSource:
        """`features` are those of the graph's rows from `first_row` on.

        Ask anew for each pass: how learned features are read depends on whether it has gradients.
        """
        if isinstance(features, LearnedFeatures) and features.is_read_in_place:
            return ArrayFeatures(features.table.values.numpy())
        return features

    def passing(self, features: FeatureSource) -> RowSource:
        """Like `source`, for features that will not be read for long."""
        return features

    def move(self, thing: _Thing) -> _Thing:
        return thing

    def tensor(self, array: np.ndarray) -> Tensor:
        """A copy where the model is."""
        return torch.tensor(array)

    def has_room(self, space: Workspace, size: int) -> bool:
        return space.fits(size)

    def chunk_bytes(self, space: Workspace) -> int:
        return space.chunk_bytes

    def may_keep(self, space: Workspace, size: int) -> bool:
        """Whether validation may keep blocks of this size on the host for the next. A budget has no room for them."""
        return not space.is_bounded and size <= space.chunk_bytes

    def matrices(self, space: Workspace, rows: int, *widths: int) -> list[Activations]:
        """Float32 matrices for `store` to fill."""
        return [torch.from_numpy(matrix) for matrix in space.matrices(rows, *widths)]

    def store(self, x: Tensor, rows: slice | np.ndarray, matrix: Activations) -> None:
        assert isinstance(matrix, Tensor)
        products.scatter(x.cpu().numpy(), rows, matrix.numpy())


class DevicePlacement(Placement):
    """Under "device" it holds edges and features there; under "cached", `cached_rows` rows of features."""

    def __init__(
        self, topology: Topology, device: torch.device, name: str, cached_rows: int, budget: int | None = None
    ) -> None:
        super().__init__(topology)
        self.name, self.device, self.link = name, device, Link(device)
        self.cached_rows, self._budget = topology.num_nodes if name == "device" else cached_rows, budget
        self._sources: dict[FeatureSource, DeviceFeatures | CachedFeatures] = {}
        self._learned: set[EmbeddingTable] = set()  # those that it has moved to the device

    @cached_property
    def topology(self) -> Topology:
        if self.name != "device" or self.device.type == "mps":  # sampling draws in float64, which MPS lacks
            return self._topology
        return self.link.move(self._topology)

    @cached_property
    def _hottest(self) -> np.ndarray:
        return np.sort(hottest(self._topology, self.cached_rows)) if self.cached_rows else np.empty(0, np.int64)

    def shrink(self) -> bool:
        before, self.name, self.cached_rows = self.cached_rows, "cached", self.cached_rows // 4
        self._sources.clear()
        while self._learned:
            self._learned.pop().move_to(torch.device("cpu"))
        for made in ("topology", "_hottest"):
            vars(self).pop(made, None)
        return before > 0

    def source(self, features: FeatureSource, first_row: int = 0) -> RowSource:
        if _is_integer(features):
            return SentRows(features, self.link)
        if isinstance(features, LearnedFeatures):
            return self._learned_source(features, first_row)
        if features not in self._sources:
            if self.cached_rows >= self._topology.num_nodes:
                self._sources[features] = DeviceFeatures(features, np.arange(features.shape[0]), self.link)
            else:
                start, stop = np.searchsorted(self._hottest, [first_row, first_row + features.shape[0]])
                self._sources[features] = CachedFeatures(features, self._hottest[start:stop] - first_row, self.link)
        return self._sources[features]

    def _learned_source(self, features: LearnedFeatures, first_row: int) -> RowSource:
        """A table changes with every step, so none of it is cached: it lies on the device, or else on the host."""
        table = features.table
        if self.name == "device":
            self._learned.add(table)
            table.move_to(self.device)
        if not features.is_read_in_place:
            return LearnedRows(
                features, None if features.stored is None else self.source(features.stored, first_row), self.link
            )
        if table.device.type == self.device.type:
            return DeviceFeatures.sharing(table.values, self.link)
        return self.passing(ArrayFeatures(table.values.numpy()))

    def passing(self, features: FeatureSource) -> RowSource:
        if _is_integer(features):
            return SentRows(features, self.link)
        if isinstance(features, LearnedFeatures):
            return LearnedRows(features, None if features.stored is None else self.passing(features.stored), self.link)
        return CachedFeatures(features, np.empty(0, np.int64), self.link)

    def move(self, thing: _Thing) -> _Thing:
        return self.link.move(thing)

    def tensor(self, array: np.ndarray) -> Tensor:
        return self.link.upload(array)

    def free_bytes(self) -> int:
        return free_device_bytes(self.device, self._budget)

    def has_room(self, space: Workspace, size: int) -> bool:
        return size <= self.free_bytes() and not space.is_frugal and (self.device.type == "cuda" or space.fits(size))

    def chunk_bytes(self, space: Workspace) -> int:
        most = _MOST_CHUNK_BYTES if self.device.type != "cpu" and not space.is_bounded else space.chunk_bytes
        return max(1, min(most, self.free_bytes() // (2 * _CHUNKS_IN_RESERVE)))

    def may_keep(self, space: Workspace, size: int) -> bool:
        """Making them again would keep the device waiting."""
        return not space.is_bounded and space.fits(size)

    def matrices(self, space: Workspace, rows: int, *widths: int) -> list[Activations]:
        if self.has_room(space, 4 * rows * sum(widths) + _CHUNKS_IN_RESERVE * self.chunk_bytes(space)):
            return [torch.empty(rows, width, device=self.device) for width in widths]
        none = np.empty(0, np.int64)
        return [CachedFeatures(ArrayFeatures(matrix), none, self.link) for matrix in space.matrices(rows, *widths)]

    def store(self, x: Tensor, rows: slice | np.ndarray, matrix: Activations) -> None:
        if isinstance(matrix, CachedFeatures):
            products.scatter(x.cpu().numpy(), rows, matrix.source.arrays["features"])
        else:
            matrix[self.move(rows)] = x


def _is_integer(features: FeatureSource) -> bool:
    return getattr(features, "dtype", None) == np.int64


def passing_placement(topology: Topology, device: torch.device) -> Placement:
    """For a graph that is only predicted on. Each row of features is read about once, so none is cached."""
    return Placement(topology) if device.type == "cpu" else DevicePlacement(topology, device, "cached", 0)
