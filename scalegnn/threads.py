"""Making the next few items on a thread, while the caller works on this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Given = TypeVar("_Given")
_END: Any = object()


def prefetched(items: Iterator[_Item], depth: int) -> Generator[_Item, None, None]:
    """`items`, at most `depth` of them made ahead. An error comes in its turn.

    The thread ends when this generator does, is closed or is dropped, after the one item that it is making.
    """
    if depth == 0:
        yield from items
        return
    thread = ThreadPoolExecutor(1, thread_name_prefix="scalegnn-prefetch")
    try:
        coming = deque(thread.submit(next, items, _END) for _ in range(depth))
        while (item := coming.popleft().result()) is not _END:
            coming.append(thread.submit(next, items, _END))
            yield item
    finally:
        try:
            thread.shutdown(cancel_futures=True)
        except RuntimeError:  # the garbage collector dropped us on that very thread, which cannot wait for itself
            thread.shutdown(wait=False)


def mapped_ahead(function: Callable[[_Given], _Item], items: Sequence[_Given], threads: int) -> Iterator[_Item]:
    """`map`, in order, with so many calls under way at once."""
    if threads == 1 or len(items) < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, thread_name_prefix="scalegnn-map") as pool:
        coming = deque(pool.submit(function, item) for item in items[:threads])
        for item in items[threads:]:
            result = coming.popleft().result()
            coming.append(pool.submit(function, item))
            yield result
        yield from (one.result() for one in coming)
