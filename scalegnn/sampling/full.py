"""Full-graph training."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from scalegnn.checks import whole_number
from scalegnn.errors import OptionError
from scalegnn.graph.blocks import LeftOut, Sample, bare, chosen_block, whole
from scalegnn.graph.items import NodeItems
from scalegnn.graph.topology import Topology
from scalegnn.kernels.index_ops import arange, like
from scalegnn.kernels.sample import sample_rows
from scalegnn.options import links_in_a_full_step
from scalegnn.sampling.estimates import Batches, Counts, subgraph_size
from scalegnn.sampling.item_batches import ItemSchedule
from scalegnn.sampling.protocol import Request, Sampler, UnitSchedule


@dataclass(frozen=True)
class Full(Sampler):
    """No sampling: every step computes the whole graph. Memory grows as nodes * width * layers.

    For node labels, an epoch is one step.

    Args:
        batch_size: in a link task, the links in one step. By default an epoch has about 100 steps.
    """

    _: KW_ONLY
    batch_size: int | None = None

    complexity = "n = N, m = E"
    runs_on_device = True

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size, 1))

    def __repr__(self) -> str:
        return "Full()" if self.batch_size is None else f"Full(batch_size={self.batch_size})"

    def schedule(self, request: Request) -> UnitSchedule:
        if not isinstance(request.items, NodeItems):
            return _FullBatches(request, self.batch_size or links_in_a_full_step(len(request.items)))
        if self.batch_size is not None:
            raise OptionError("For node labels the full sampler does not take --batch-size: an epoch is one step.")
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


class _FullBatches(ItemSchedule):
    """While no edge is left out, all steps share one block, and so the matrices that layers make of it."""

    exact = True

    def __init__(self, request: Request, batch_size: int) -> None:
        super().__init__(request, batch_size, shuffle=True)
        self.move_to(request.graph.topology)

    def move_to(self, topology: Topology) -> None:
        self._topology, self._whole = topology, whole(topology, with_edge_ids=self._request.edge_ids)

    def around(self, seeds: np.ndarray, epoch: int, step: int, left_out: LeftOut | None) -> Sample:
        request, topology, block = self._request, self._topology, self._whole
        if request.layers == 0:
            return Sample(blocks=(bare(seeds),))
        if left_out is not None:
            nodes, left_out = arange(topology.num_nodes, topology.indptr), left_out.beside(topology.indptr)
            kept = sample_rows(topology.indptr, nodes, -1, 0, excluded=left_out.positions)
            block = chosen_block(topology, nodes, *kept, with_edge_ids=request.edge_ids, left_out=left_out)
        blocks = (block,) * (request.layers or 1)
        return Sample(blocks=blocks, rows=like(seeds, topology.indptr), is_subgraph=request.layers is None)
