"""From a set of nodes, or of edges, to the blocks that a model trains on."""

from dataclasses import dataclass, replace

import numpy as np

from scalegnn.graph.blocks import Block, LeftOut, Sample, bare
from scalegnn.graph.topology import Topology
from scalegnn.kernels.index_ops import arange, cast, lengths, like, rows_of, where
from scalegnn.kernels.induce import induce
from scalegnn.kernels.sample import offsets_of, take
from scalegnn.sampling.protocol import Request, UnitSchedule


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Row i is node `nodes[i]`, and receives from the rows `indices[indptr[i]:indptr[i + 1]]`."""

    nodes: np.ndarray
    indptr: np.ndarray
    indices: np.ndarray
    positions: np.ndarray  # each edge's position in the whole topology
    is_induced: bool = False
    nodes_repeat: bool = False
    left_out: LeftOut | None = None

    @classmethod
    def induced(cls, topology: Topology, nodes: np.ndarray, groups: np.ndarray | None = None) -> "Subgraph":
        """All edges among `nodes`; with the offsets `groups`, all within each run of them."""
        indptr, indices, positions = induce(topology.indptr, topology.indices, nodes, groups)
        return cls(nodes, indptr, indices, positions, is_induced=True, nodes_repeat=groups is not None)

    def without(self, left_out: LeftOut | None) -> "Subgraph":
        """As a subgraph of the graph that lacks those edges. It is on the host."""
        if left_out is None:
            return self
        is_kept = ~np.isin(self.positions, left_out.positions)
        indptr, indices, positions = offsets_of(is_kept)[self.indptr], self.indices[is_kept], self.positions[is_kept]
        return replace(self, indptr=indptr, indices=indices, positions=positions, left_out=left_out)

    def _degrees(self, topology: Topology) -> np.ndarray:
        if self.left_out is None:
            return topology.degrees(self.nodes)
        firsts, ends = (topology.indptr[self.nodes + k] for k in (0, 1))
        return ends - firsts - np.diff(np.searchsorted(self.left_out.positions, [firsts, ends]), axis=0)[0]

    def _probabilities_beside_loops(self, topology: Topology) -> np.ndarray | None:
        """An induced subgraph keeps every self-loop, so only a node's other edges stand for those that it lost."""
        targets = rows_of(self.indptr, len(self.indices))
        if not (is_loop := targets == self.indices).any():
            return None
        loops = lengths(take(offsets_of(is_loop), self.indptr))
        kept = (lengths(self.indptr) - loops) / (self._degrees(topology) - loops).clip(min=1)
        return where(~is_loop, take(cast(kept, np.float32), targets), 1)

    def sample(
        self,
        request: Request,
        rows: np.ndarray,
        *,
        topology: Topology | None = None,
        weights: np.ndarray | None = None,
        probabilities: np.ndarray | None = None,
        loss_weights: np.ndarray | None = None,
    ) -> Sample:
        """Blocks that compute, on this subgraph, the rows `rows`, and in each layer only what those need.

        `topology` is the copy of the graph's that this came from, and `weights` replaces its own.
        `probabilities` is each edge's probability of being here, given that its target is.
        """
        topology, nodes = topology or request.graph.topology, self.nodes
        if request.layers == 0:
            return Sample(blocks=(bare(nodes[rows]),), loss_weights=loss_weights)
        if weights is None and topology.weights is not None:
            weights = take(topology.weights, self.positions)
        square = Block(
            indptr=self.indptr,
            indices=self.indices,
            targets=nodes,
            sources=nodes,
            num_sources=len(nodes),
            target_rows=arange(len(nodes), nodes),
            edge_ids=self.positions if request.edge_ids else None,
            weights=weights,
            left_out=self.left_out,
        )
        if request.layers is None:
            return Sample(blocks=(square,), rows=rows, loss_weights=loss_weights, is_subgraph=True)

        unbiased_mean, blocks = probabilities is not None, []
        if probabilities is None and self.is_induced:
            probabilities = self._probabilities_beside_loops(topology)
        scale = cast(self._degrees(topology) / lengths(self.indptr).clip(min=1), np.float32)
        square = replace(square, scale=scale, probabilities=probabilities, unbiased_mean=unbiased_mean)
        for _ in range(request.layers - 1):
            block, rows = square.narrowed(rows).local()
            blocks.append(block)
        first = square.narrowed(rows)
        first = replace(  # the input layer reads the features by global id
            first,
            indices=cast(take(nodes, first.indices), topology.indices.dtype),
            sources=None,
            num_sources=topology.num_nodes,
            target_rows=first.targets,
            targets_repeat=self.nodes_repeat,
        )
        return Sample(blocks=(first, *reversed(blocks)), loss_weights=loss_weights)


class InducedSchedule(UnitSchedule):
    """Each step is the subgraph among some nodes, to predict the seeds in it."""

    def __init__(self, request: Request) -> None:
        self._request, self._topology, self._is_seed = request, request.graph.topology, request.seed_mask()

    def move_to(self, topology: Topology) -> None:
        self._topology = topology

    def among(self, nodes: np.ndarray) -> Sample:
        """For distinct int64 nodes."""
        topology = self._topology
        rows = like(np.flatnonzero(self._is_seed[nodes]), topology.indptr)
        return Subgraph.induced(topology, like(nodes, topology.indptr)).sample(self._request, rows, topology=topology)
