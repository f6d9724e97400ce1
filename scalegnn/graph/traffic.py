"""What a graph that lies elsewhere has cost in requests and waiting."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_COUNTS = ("fetched_bytes", "requests", "retries", "memory_hit_bytes", "disk_hit_bytes", "waiting_seconds")


class Traffic:
    def __init__(self) -> None:
        self._counts: dict[str, float] = dict.fromkeys(_COUNTS, 0)
        self._lock = threading.Lock()

    def add(self, **counts: float) -> None:
        with self._lock:
            for name, count in counts.items():
                self._counts[name] += count

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(waiting_seconds=time.perf_counter() - start)

    def counts(self) -> dict[str, float]:
        return dict(self._counts)


def with_rates(counts: Mapping[str, float]) -> dict[str, float]:
    """The counts, and each cache's share of all bytes that were read."""
    total = counts["fetched_bytes"] + counts["memory_hit_bytes"] + counts["disk_hit_bytes"]
    return {
        **counts,
        **{f"{cache}_hit_rate": counts[f"{cache}_hit_bytes"] / (total or 1) for cache in ("memory", "disk")},
    }
