"""From a set of nodes, or of edges, to the blocks that a model trains on."""

from dataclasses import dataclass

import numpy as np

from scalegnn.graph.blocks import Block, Sample, bare
from scalegnn.graph.topology import Topology
from scalegnn.kernels.index_ops import arange, cast, lengths, like, rows_of, where
from scalegnn.kernels.induce import induce
from scalegnn.kernels.sample import offsets_of, relabel, sample_rows, take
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

    @classmethod
    def induced(cls, topology: Topology, nodes: np.ndarray, groups: np.ndarray | None = None) -> "Subgraph":
        """All edges among `nodes`; with the offsets `groups`, all within each run of them."""
        indptr, indices, positions = induce(topology.indptr, topology.indices, nodes, groups)
        return cls(nodes, indptr, indices, positions, is_induced=True, nodes_repeat=groups is not None)

    def _probabilities_beside_loops(self, topology: Topology) -> np.ndarray | None:
        """An induced subgraph keeps every self-loop, so only a node's other edges stand for those that it lost."""
        targets = rows_of(self.indptr, len(self.indices))
        if not (is_loop := targets == self.indices).any():
            return None
        loops = lengths(take(offsets_of(is_loop), self.indptr))
        kept = (lengths(self.indptr) - loops) / (topology.degrees(self.nodes) - loops).clip(min=1)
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
        edge_ids = self.positions if request.edge_ids else None
        if weights is None and topology.weights is not None:
            weights = take(topology.weights, self.positions)
        if request.layers is None:
            block = Block(
                indptr=self.indptr,
                indices=self.indices,
                targets=nodes,
                sources=nodes,
                num_sources=len(nodes),
                target_rows=np.arange(len(nodes)),
                edge_ids=edge_ids,
                weights=weights,
            )
            return Sample(blocks=(block,), rows=rows, loss_weights=loss_weights, is_subgraph=True)

        unbiased_mean, blocks = probabilities is not None, []
        if probabilities is None and self.is_induced:
            probabilities = self._probabilities_beside_loops(topology)
        for layer in reversed(range(request.layers)):
            indptr, places, counts = sample_rows(self.indptr, rows, -1, 0)
            targets, senders = nodes[rows], take(self.indices, places)
            if layer:
                rows, indices = relabel(rows, senders, len(nodes))
                sources, target_rows = nodes[rows], arange(len(targets), rows)
            else:  # the input layer reads the features by global id
                indices, sources, target_rows = cast(take(nodes, senders), topology.indices.dtype), None, targets
            blocks.append(
                Block(
                    indptr=indptr,
                    indices=indices,
                    targets=targets,
                    sources=sources,
                    num_sources=topology.num_nodes if sources is None else len(sources),
                    target_rows=target_rows,
                    edge_ids=None if edge_ids is None else take(edge_ids, places),
                    weights=None if weights is None else take(weights, places),
                    scale=cast(topology.degrees(targets) / counts.clip(min=1), np.float32),
                    probabilities=None if probabilities is None else take(probabilities, places),
                    unbiased_mean=unbiased_mean,
                    targets_repeat=self.nodes_repeat and sources is None,
                )
            )
        return Sample(blocks=tuple(reversed(blocks)), loss_weights=loss_weights)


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
