"""Full-graph training."""

from dataclasses import dataclass

import numpy as np

from scalegnn.graph.batch import Sample, bare, whole
from scalegnn.graph.topology import Topology
from scalegnn.kernels.either import like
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
        self._layers = request.layers
        self._take(request.graph.topology)

    def _take(self, topology: Topology) -> None:
        if self._needs_edges:
            blocks, rows = (whole(topology),) * (self._layers or 1), like(self._seeds, topology.indptr)
            self._sample = Sample(blocks=blocks, rows=rows, is_subgraph=self._layers is None)
        else:
            self._sample = Sample(blocks=(bare(self._seeds),))

    def move_to(self, topology: Topology) -> bool:
        if self._layers:
            self._take(topology)
        return bool(self._layers)

    def steps(self, epoch: int) -> list[np.ndarray]:
        return [self._seeds]

    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        return self._sample
