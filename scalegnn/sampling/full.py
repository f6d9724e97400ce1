"""Full-graph training."""

from dataclasses import dataclass

import numpy as np

from scalegnn.graph.blocks import Sample, bare, whole
from scalegnn.graph.topology import Topology
from scalegnn.kernels.index_ops import like
from scalegnn.sampling.estimates import Batches, Counts, subgraph_size
from scalegnn.sampling.protocol import Request, Sampler, UnitSchedule


@dataclass(frozen=True)
class Full(Sampler):
    """No sampling: one step an epoch, on the whole graph. Memory grows as nodes * width * layers."""

    complexity = "n = N, m = E"
    runs_on_device = True

    def schedule(self, request: Request) -> UnitSchedule:
        return _FullSchedule(request)

    def estimate(self, counts: Counts, layers: int | None, shares: int) -> Batches:
        seeds = max(1, round(counts.splits["train"] / shares))
        return Batches(subgraph_size(counts, layers, counts.nodes, counts.edges, seeds, uncut=shares == 1), 1, 0, 0)


class _FullSchedule(UnitSchedule):
    exact = True

    def __init__(self, request: Request) -> None:
        self._request = request
        self.move_to(request.graph.topology)

    def move_to(self, topology: Topology) -> None:
        seeds, layers = self._request.seeds, self._request.layers
        if layers == 0:
            self._sample = Sample(blocks=(bare(seeds),))
        else:
            blocks = (whole(topology, with_edge_ids=self._request.edge_ids),) * (layers or 1)
            self._sample = Sample(blocks=blocks, rows=like(seeds, topology.indptr), is_subgraph=layers is None)

    def steps(self, epoch: int) -> list[np.ndarray]:
        return [self._request.seeds]

    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        return self._sample
