"""The choices that fit a run to a machine and leave its gradient as it is."""

from dataclasses import dataclass

from scalegnn.progress import format_bytes

MOST_MICRO_BATCHES = 256


@dataclass(frozen=True, kw_only=True)
class Setup:
    placement: str = "host"
    cached_rows: int = 0  # of each table of features, under the "cached" placement
    accumulate: int = 1  # micro-batches in a step
    precision: str = "fp32"
    mapped_embeddings: bool = False  # learned embeddings and their optimiser state lie in files, and not in memory

    def describe(self, nodes: int, row_bytes: int) -> str:
        where = {
            "host": "the graph stays on the host",
            "device": "the graph and its features lie on the device",
            "cached": f"{self.cached_rows / nodes:.0%} of the features ({format_bytes(self.cached_rows * row_bytes)}) "
            "are cached on the device",
        }[self.placement]
        if self.mapped_embeddings:
            where += "; the embeddings are mapped from disk"
        if self.accumulate > 1:
            where += f"; {self.accumulate} micro-batches a step"
        return f"{self.precision}; {where}"
