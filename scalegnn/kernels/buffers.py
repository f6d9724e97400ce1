"""Large arrays whose memory is reused: page faults on fresh buffers cost more than the arithmetic.

A buffer is leased for as long as any array or tensor refers to it, autograd's saved tensors included.
So nothing is reused while a user or a pending backward pass can still see it.
"""

import math
import weakref
from collections.abc import Sequence

import numpy as np

from scalegnn.kernels.ledger import Change, hold

# malloc reuses smaller blocks well enough by itself.
_LEAST_BYTES = 1 << 20
# Batches differ in size by a few per cent. Spare pages cost nothing until they are touched.
_SPARE = 1.125
_MOST_IDLE = 32

# Idle slabs by id. Single dict operations are atomic, and a lock could deadlock a finaliser.
_idle: dict[int, np.ndarray] = {}


def empty(*shape: int) -> np.ndarray:
    """An uninitialised float32 array."""
    count = math.prod(shape)
    if 4 * count < _LEAST_BYTES:
        hold(small := np.empty(shape, np.float32), 4, shape, pooled=True)
        return small
    slab = _take(4 * count)
    # The memoryview stops NumPy from pointing views past this array, straight at the slab.
    lease = np.frombuffer(slab.data, np.float32, count, offset=-slab.ctypes.data % 64)
    weakref.finalize(lease, _give_back, slab).atexit = False
    hold(lease, 4, shape, pooled=True)
    return lease.reshape(shape)


def release() -> None:
    """Hand idle buffers back to the system."""
    _idle.clear()


def footprint(changes: Sequence[Change]) -> int:
    """The bytes that the pool touches once a step with these leases has run a few times, by the rules of `_take`."""
    idle: list[list[float]] = []  # each slab's length, and how much of it has been written
    leased: dict[int, list[float]] = {}
    for name, size, _ in [*changes, *(change._replace(size=-change.size) for change in changes if change.size > 0)] * 2:
        if size >= _LEAST_BYTES:
            idle.sort()
            slab = next((slab for slab in idle if size <= slab[0] <= 2 * size), None)
            if taken := slab or next((slab for slab in idle[::-1] if size * 3 // 4 <= slab[0] < size), None):
                idle.remove(taken)
            leased[name] = [slab[0], max(slab[1], size)] if slab else [size * _SPARE, size]
        elif name in leased:
            idle.append(leased.pop(name))
    return round(sum(slab[1] for slab in idle))


def _take(size: int) -> np.ndarray:
    size += 64
    slabs = sorted(_idle.copy().values(), key=len)
    for slab in slabs:
        if size <= len(slab) <= 2 * size and _idle.pop(id(slab), None) is not None:
            return slab
    # The new slab takes the place of the nearest one that fell short, so that the pool levels off.
    short = [slab for slab in slabs if size * 3 // 4 <= len(slab) < size]
    if short:
        _idle.pop(id(short[-1]), None)
    return np.empty(int(size * _SPARE), np.uint8)


def _give_back(slab: np.ndarray) -> None:
    _idle[id(slab)] = slab
    for oldest in list(_idle)[:-_MOST_IDLE]:
        _idle.pop(oldest, None)
