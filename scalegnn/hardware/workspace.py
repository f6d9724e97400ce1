"""Room for large intermediate results: in memory while a budget allows, else mapped from disk."""

import tempfile

import numpy as np

from scalegnn.errors import BudgetError
from scalegnn.files import spill_folder, writing
from scalegnn.graph.arrays import map_for_writing
from scalegnn.hardware.memory import available_bytes, release_idle, resident_bytes
from scalegnn.progress import format_bytes
from scalegnn.ranks import local_size

# Chunks larger than this are no faster.
_MOST_CHUNK_BYTES = 64 << 20
_LEAST_CHUNK_BYTES = 4 << 20
# A chunk's temporaries, and the idle buffers of the chunk before, come to a few times its estimate.
_CHUNKS_IN_RESERVE = 4
# Ids, masks, positions and labels that evaluation holds for each node, at its peak: 88 were measured.
_BYTES_PER_NODE = 96
# Smaller arrays are not worth a file.
_LEAST_SPILL_BYTES = 1 << 20


def least_room(num_nodes: int) -> int:
    """What inference needs when all else spills."""
    return num_nodes * _BYTES_PER_NODE + _CHUNKS_IN_RESERVE * _LEAST_CHUNK_BYTES


class Limits:
    """How a budget is shared out, in a process that holds `used` bytes. The default is half of what is `free`."""

    def __init__(self, budget: int | None, num_nodes: int, used: int, free: int) -> None:
        self.ids = num_nodes * _BYTES_PER_NODE
        limit = max(used + least_room(num_nodes), budget or used + free // 2)
        self.chunk_bytes = min(_MOST_CHUNK_BYTES, (limit - used - self.ids) // _CHUNKS_IN_RESERVE)
        self.ceiling = limit - self.ids - _CHUNKS_IN_RESERVE * self.chunk_bytes


class Workspace:
    """Keeps the process's private memory within `budget`. A `frugal` one takes the least that it can."""

    def __init__(self, budget: int | None, num_nodes: int, *, frugal: bool = False) -> None:
        if budget is not None:
            release_idle()
        used = resident_bytes()[0]
        if budget is not None and budget < (least := used + least_room(num_nodes)):
            raise BudgetError(
                f"A memory budget of {format_bytes(budget)} is too small: the process already holds "
                f"{format_bytes(used)}, and inference needs {format_bytes(least)} in all. Raise `memory`."
            )
        limits = Limits(1 if frugal else budget, num_nodes, used, available_bytes() // local_size())
        self.chunk_bytes, self._ceiling = limits.chunk_bytes, limits.ceiling
        self.spilled_bytes, self.is_bounded, self.is_frugal = 0, frugal or budget is not None, frugal

    def fits(self, size: int) -> bool:
        if resident_bytes()[0] + size > self._ceiling:
            release_idle()
        return resident_bytes()[0] + size <= self._ceiling

    def reserve(self, size: int) -> bool:
        """Keep room for one chunk that is this large, so that matrices spill sooner. Returns whether there is any."""
        self._ceiling -= max(0, size - _CHUNKS_IN_RESERVE * self.chunk_bytes)
        return size <= _CHUNKS_IN_RESERVE * self.chunk_bytes or self.fits(0)

    def matrices(self, rows: int, *widths: int) -> list[np.ndarray]:
        """Float32 matrices to fill. Fill them before asking for more: untouched pages are not yet counted."""
        size = 4 * rows * sum(widths)
        if size < _LEAST_SPILL_BYTES or self.fits(size):
            return [np.empty((rows, width), np.float32) for width in widths]
        self.spilled_bytes += size
        return [_mapped(rows, width) for width in widths]


def _mapped(rows: int, width: int) -> np.ndarray:
    """A matrix in an unnamed file, which goes when the matrix does, even if the process is killed."""
    size, folder = 4 * rows * width, spill_folder()
    with (
        writing(folder / f"({format_bytes(size)} of activations)"),
        tempfile.TemporaryFile(dir=folder) as file,
    ):
        return map_for_writing(file, (rows, width))
