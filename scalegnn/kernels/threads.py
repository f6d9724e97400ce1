"""One pool of threads for all kernels, as many as `torch.get_num_threads()`.

Numba's `parallel=True` is not used: it kills forked workers and changes torch's thread count.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

# Waking a thread takes about 50 microseconds, the time of this many memory-bound element operations.
_LEAST_WORK = 1 << 17
# More pieces than threads even out rows of very different lengths.
_PIECES_PER_THREAD = 8
# The last pieces of a large job are this many times smaller than the first.
_SHRINKING = 6


@cache
def _pool() -> ThreadPoolExecutor:
    # Threads start only when all others are busy, so the limit is not the number that will run.
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="scalegnn-kernel")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def thread_count() -> int:
    torch = sys.modules.get("torch")  # importing a graph needs no torch, so it is not loaded for this
    return torch.get_num_threads() if torch else min(os.cpu_count() or 1, 8)


def _cuts(count: int, pieces: int, threads: int) -> list[int]:
    """Where ranges start and end. The last ones get smaller, so that no thread waits long for another to finish."""
    largest, cuts = -(-count // pieces), [0]
    smallest = -(-largest // _SHRINKING) if pieces == threads * _PIECES_PER_THREAD else largest
    while left := count - cuts[-1]:
        cuts.append(cuts[-1] + min(left, largest, max(smallest, left // (3 * threads))))
    return cuts


def run_parallel(function: Callable[..., None], count: int, *arguments: object, work: int) -> None:
    """Call `function(start, stop, *arguments)` on ranges that cover `count` items.

    `work` is roughly the number of elements touched. No result may depend on where the ranges are cut.
    """
    threads = thread_count()
    pieces = min(count, threads * _PIECES_PER_THREAD, work // _LEAST_WORK)
    if threads == 1 or pieces < 2:
        function(0, count, *arguments)
        return
    pending = list(pairwise(_cuts(count, pieces, threads)))[::-1]

    def drain() -> None:
        while True:
            try:
                start, stop = pending.pop()
            except IndexError:
                return
            function(start, stop, *arguments)

    others = [_pool().submit(drain) for _ in range(min(threads, pieces) - 1)]
    try:
        drain()
    finally:
        pending.clear()
        for other in others:
            other.result()
