"""The learned rows of one node type, with their optimiser state."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from scalegnn.embeddings.gradient import RowGradient
from scalegnn.graph.arrays import scratch_array
from scalegnn.graph.features import ArrayFeatures
from scalegnn.kernels import buffers
from scalegnn.kernels.index_ops import Array, is_tensor, like, to_host
from scalegnn.kernels.learned_rows import adam_rows, draw_rows

# LightGCN's. A row that training seldom reads stays near zero, and so adds little noise.
INITIAL_DEVIATION = 0.1
_PIECE_BYTES = 32 << 20
# A smaller snapshot is not worth a file.
_LEAST_SPILLED_BYTES = 16 << 20
_CPU = torch.device("cpu")


def pieces(rows: int, row_bytes: int) -> Iterator[slice]:
    """Runs of rows that are small enough to copy."""
    step = max(1, _PIECE_BYTES // max(1, row_bytes))
    return (slice(start, min(rows, start + step)) for start in range(0, rows, step))


def copy_rows(source: Tensor, out: Tensor) -> None:
    """In pieces, so that no copy between a device and the host passes through a buffer of its whole size."""
    for piece in pieces(len(out), 4 * out.shape[1]):
        out[piece] = source[piece]


class EmbeddingTable:
    """It takes memory only when it is first used, so a run can be planned before that. Then `is_mapped` must be set.

    `key` decides the first values, and `ids` is the id of each row's node where that is not the row itself.
    """

    def __init__(self, nodes: int, width: int, key: int, ids: np.ndarray | None = None) -> None:
        self.shape, self._key, self.ids = (nodes, width), key, ids
        self.is_mapped = False  # on the host, it lies in unnamed files and takes no private memory
        self.gradient = RowGradient(self.shape, _CPU)
        self.version = 0  # it grows whenever the values change
        self._learned: Tensor | None = None
        self._moments: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """Of the values alone. Adam's moments take twice as much."""
        return 4 * self.shape[0] * self.shape[1]

    @property
    def device(self) -> torch.device:
        return _CPU if self._learned is None else self._learned.device

    @property
    def values(self) -> Tensor:
        """float32 [nodes, width]"""
        if self._learned is None:
            values = self._zeros(self.shape[1], _CPU)
            for piece in pieces(len(values), 4 * self.shape[1]):
                self._draw(np.arange(piece.start, piece.stop), values.numpy()[piece])
            self._learned = values
        return self._learned

    @property
    def moments(self) -> Tensor:
        """float32 [nodes, 2 * width]: each row's first moments, and then its second."""
        if self._moments is None:
            self._moments = self._zeros(2 * self.shape[1], self.device)
        return self._moments

    def _zeros(self, width: int, device: torch.device) -> Tensor:
        nodes = self.shape[0]
        if device.type != "cpu":
            return torch.zeros(nodes, width, device=device)
        if self.is_mapped and nodes:  # a new file reads as zeros
            return torch.from_numpy(scratch_array(nodes * width, np.float32, least_bytes=0).reshape(nodes, width))
        return torch.from_numpy(np.zeros((nodes, width), np.float32))

    def _draw(self, rows: np.ndarray, out: np.ndarray) -> None:
        draw_rows(self._key, rows if self.ids is None else self.ids[rows], INITIAL_DEVIATION, out)

    def move_to(self, device: torch.device) -> None:
        def moved(matrix: Tensor) -> Tensor:
            copy_rows(matrix, out := self._zeros(matrix.shape[1], device))
            return out

        if device.type != self.device.type:
            self._learned, self._moments = moved(self.values), None if self._moments is None else moved(self._moments)
            self.gradient.take()

    def beside_values(self, rows: Array) -> Array:
        """As int64: an array if the table is on the host, and else a tensor on its device."""
        if self.device.type == "cpu":
            return to_host(rows).astype(np.int64, copy=False)
        return (rows if is_tensor(rows) else like(rows, self.values)).long()

    def read(self, rows: np.ndarray) -> np.ndarray:
        """A copy on the host, without a gradient."""
        if self._learned is None:
            self._draw(rows, out := buffers.empty(len(rows), self.shape[1]))
            return out
        return self.gather(self.beside_values(rows)).cpu().numpy()

    def gather(self, rows: Array) -> Tensor:
        """A copy where the table is, without a gradient. `rows` are `beside_values`."""
        if self.values.is_cpu:
            return torch.from_numpy(ArrayFeatures(self.values.numpy()).read(rows))
        return self.values.index_select(0, rows)

    def update(self, rows: Array, gradient: Tensor, lr: float, step: int) -> None:
        """Adam's step on these distinct rows."""
        values, moments = self.values, self.moments
        if values.is_cpu:
            adam_rows(values.numpy(), moments.numpy(), rows, gradient.cpu().numpy(), lr, step)
        else:
            adam_rows(values, moments, rows, gradient, lr, step)
        self.version += 1

    def snapshot(self, *, by_id: bool = False) -> Tensor:
        """A copy of the values on the host. A large one lies in an unnamed file, and takes no private memory."""
        count = self.shape[0] * self.shape[1]
        out = torch.from_numpy(scratch_array(count, np.float32, least_bytes=_LEAST_SPILLED_BYTES).reshape(self.shape))
        for piece in pieces(len(out), 4 * self.shape[1]):
            out[torch.tensor(self.ids[piece]) if by_id and self.ids is not None else piece] = self.values[piece].cpu()
        return out

    def values_to_write(self) -> Tensor:
        """For a caller that replaces them all, so no first values are drawn."""
        if self._learned is None:
            self._learned = self._zeros(self.shape[1], _CPU)
        self.version += 1
        return self._learned


# By node type.
Tables = Mapping[str, EmbeddingTable]
Snapshots = dict[str, Tensor]


def snapshots_of(tables: Tables) -> Snapshots:
    return {node_type: table.snapshot() for node_type, table in tables.items()}


def restore_tables(tables: Tables, snapshots: Snapshots) -> None:
    for node_type, values in snapshots.items():
        copy_rows(values, tables[node_type].values_to_write())
