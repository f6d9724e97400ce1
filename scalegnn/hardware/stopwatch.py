"""Where the time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def section(self, name: str | None) -> Iterator[None]:
        """Add the block's time to `name`, if there is one."""
        start = time.perf_counter()
        yield
        if name is not None:
            self.seconds[name] += time.perf_counter() - start
