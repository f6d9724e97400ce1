"""One pool of threads for all kernels, as many as `torch.get_num_threads()`.

Numba's `parallel=True` is not used: it kills forked workers and changes torch's thread count.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

# Waking a thread takes about 50 microseconds, the time of this many memory-bound element operations.
_LEAST_WORK = 1 << 17
# More pieces than threads even out rows of very different lengths.
_PIECES_PER_THREAD = 8


@cache
def _pool() -> ThreadPoolExecutor:
    # Threads start only when all others are busy, so the limit is not the number that will run.
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="scalegnn-kernel")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def thread_count() -> int:
    torch = sys.modules.get("torch")  # importing a graph needs no torch, so it is not loaded for this
    return torch.get_num_threads() if torch else min(os.cpu_count() or 1, 8)


def run_parallel(function: Callable[..., None], count: int, *arguments: object, work: int) -> None:
    """Call `function(start, stop, *arguments)` on ranges that cover `count` items.

    `work` is roughly the number of elements touched. No result may depend on where the ranges are cut.
    """
    threads = thread_count()
    pieces = min(count, threads * _PIECES_PER_THREAD, work // _LEAST_WORK)
    if threads == 1 or pieces < 2:
        function(0, count, *arguments)
        return
    pending = list(range(pieces))[::-1]

    def drain() -> None:
        while True:
            try:
                piece = pending.pop()
            except IndexError:
                return
            function(count * piece // pieces, count * (piece + 1) // pieces, *arguments)

    others = [_pool().submit(drain) for _ in range(min(threads, pieces) - 1)]
    try:
        drain()
    finally:
        pending.clear()
        for other in others:
            other.result()
