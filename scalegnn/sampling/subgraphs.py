"""From a set of nodes, or of edges, to the blocks that a model trains on."""

from dataclasses import dataclass

import numpy as np

from scalegnn.graph.batch import Block, Sample, bare
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import row_of_entries
from scalegnn.kernels.induce import induce
from scalegnn.kernels.sample import relabel, sample_rows, take
from scalegnn.sampling.protocol import Request


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Row i is node `nodes[i]`, and receives from the rows `indices[indptr[i]:indptr[i + 1]]`."""

    nodes: np.ndarray
    indptr: np.ndarray
    indices: np.ndarray
    positions: np.ndarray  # each edge's position in the whole topology
    is_induced: bool = False

    @classmethod
    def induced(cls, topology: Topology, nodes: np.ndarray, groups: np.ndarray | None = None) -> "Subgraph":
        """All edges among `nodes`; with the offsets `groups`, all within each run of them."""
        return cls(nodes, *induce(topology.indptr, topology.indices, nodes, groups), is_induced=True)

    def _chances_beside_loops(self, topology: Topology) -> np.ndarray | None:
        """An induced subgraph keeps every self-loop, so only a node's other edges stand for those that it lost."""
        targets = row_of_entries(self.indptr, self.indices.dtype)
        if not (is_loop := targets == self.indices).any():
            return None
        loops = np.bincount(targets[is_loop], minlength=len(self.nodes))
        kept = (np.diff(self.indptr) - loops) / np.maximum(topology.degrees(self.nodes) - loops, 1)
        return np.where(is_loop, np.float32(1), kept.astype(np.float32)[targets])

    def sample(
        self,
        request: Request,
        rows: np.ndarray,
        *,
        weights: np.ndarray | None = None,
        chances: np.ndarray | None = None,
        loss_weights: np.ndarray | None = None,
    ) -> Sample:
        """Blocks that compute, on this subgraph, the rows `rows`, and in each layer only what those need.

        `weights` replaces the topology's. `chances` is each edge's chance of being here, given that its target is.
        """
        topology, nodes = request.graph._topology, self.nodes
        if request.layers == 0:
            return Sample(blocks=(bare(nodes[rows]),), loss_weights=loss_weights)
        if weights is None and topology.weights is not None:
            weights = take(topology.weights, self.positions)
        if request.layers is None:
            block = Block(
                indptr=self.indptr,
                indices=self.indices,
                targets=nodes,
                sources=nodes,
                num_sources=len(nodes),
                own=np.arange(len(nodes)),
                weights=weights,
            )
            return Sample(blocks=(block,), rows=rows, loss_weights=loss_weights)

        unbiased_mean, blocks = chances is not None, []
        if chances is None and self.is_induced:
            chances = self._chances_beside_loops(topology)
        for layer in reversed(range(request.layers)):
            indptr, places, counts = sample_rows(self.indptr, rows, -1, 0)
            targets, senders = nodes[rows], take(self.indices, places)
            if layer:
                rows, indices = relabel(rows, senders, len(nodes))
                sources, own = nodes[rows], np.arange(len(targets))
            else:  # the input layer reads the features by global id
                indices, sources, own = take(nodes, senders).astype(topology.indices.dtype), None, targets
            blocks.append(
                Block(
                    indptr=indptr,
                    indices=indices,
                    targets=targets,
                    sources=sources,
                    num_sources=topology.num_nodes if sources is None else len(sources),
                    own=own,
                    weights=None if weights is None else take(weights, places),
                    scale=(topology.degrees(targets) / np.maximum(counts, 1)).astype(np.float32),
                    chances=None if chances is None else take(chances, places),
                    unbiased_mean=unbiased_mean,
                )
            )
        return Sample(blocks=tuple(reversed(blocks)), loss_weights=loss_weights)


def induced_sample(request: Request, nodes: np.ndarray, is_seed: np.ndarray) -> Sample:
    """The subgraph among `nodes`, to predict the seeds in it."""
    return Subgraph.induced(request.graph._topology, nodes).sample(request, np.flatnonzero(is_seed[nodes]))
