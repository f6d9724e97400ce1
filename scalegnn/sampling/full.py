"""Full-graph training."""

from dataclasses import dataclass

import numpy as np

from scalegnn.graph.batch import Sample, bare, whole
from scalegnn.sampling.protocol import Request, UnitSchedule


@dataclass(frozen=True)
class Full:
    """No sampling: one step an epoch, on the whole graph. Memory grows as nodes * width * layers."""

    _complexity = "n = N, m = E"

    def _schedule(self, request: Request) -> UnitSchedule:
        return _FullSchedule(request)


class _FullSchedule(UnitSchedule):
    exact = True

    def __init__(self, request: Request) -> None:
        self._seeds, self._needs_edges = request.seeds, request.layers != 0
        self._blocks = (whole(request.graph._topology),) * (request.layers or 1)

    def steps(self, epoch: int) -> list[np.ndarray]:
        return [self._seeds]

    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        return Sample(blocks=self._blocks, rows=units) if self._needs_edges else Sample(blocks=(bare(units),))
