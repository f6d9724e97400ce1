"""The edges that a program's blocks are sampled along, and what each edge brings with it.

A block holds the edges that *end* at its targets. For a layer that reads a node's outgoing edges, the run samples on a
graph with those edges turned around. If a model reads both directions, that graph has each edge twice, and a layer
keeps the ones that are its own.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from scalegnn.graph.blocks import Block
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import RowSource
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import group, row_of_entries
from scalegnn.kernels.index_ops import arange, to_host
from scalegnn.kernels.sample import offsets_of, take


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledEdges:
    graph: GraphData  # the one to sample on
    features: RowSource | None = None  # if the model takes them
    positions: np.ndarray | None = None  # of each edge among the features, if that is not its own
    is_outgoing: np.ndarray | None = None  # if there are edges of both directions

    @classmethod
    def of(cls, graph: GraphData, *, incoming: bool, outgoing: bool, with_features: bool) -> "SampledEdges":
        features, topology = graph.edge_features if with_features else None, graph.topology
        if not outgoing:
            return cls(graph=graph, features=features)
        graph.verify("A layer that reads outgoing edges")
        sources, targets = row_of_entries(topology.indptr, topology.indices.dtype), topology.indices
        if incoming:
            sources, targets = np.concatenate([targets, sources]), np.concatenate([sources, targets])
        indptr, order = group(targets, topology.num_nodes)
        positions = order % max(1, topology.num_edges)
        weights = None if topology.weights is None else take(topology.weights, positions)
        return cls(
            graph=graph.with_topology(Topology(indptr, take(sources, order), weights)),
            features=features,
            positions=None if features is None else positions,
            is_outgoing=order >= topology.num_edges if incoming else None,
        )

    @property
    def needs_ids(self) -> bool:
        return self.features is not None or self.is_outgoing is not None

    def attached(self, block: Block) -> Block:
        """The block with its edges' features and directions, which are read on the host."""
        return block.derived(self, partial(self._attached, block)) if self.needs_ids else block

    def _attached(self, block: Block) -> Block:
        assert block.edge_ids is not None
        ids = to_host(block.edge_ids)
        positions = ids if self.positions is None else take(self.positions, ids)
        return replace(
            block,
            edge_ids=None,
            edge_features=None if self.features is None else self.features.read(positions),
            is_outgoing=None if self.is_outgoing is None else self.is_outgoing[ids],
        )


def as_layer_sees(block: Block, *, outgoing: bool, weighted: bool) -> Block:
    """With the edges of one direction alone; and without weights, unless the layer is given them."""
    if block.is_outgoing is not None:
        block = block.derived(("direction", outgoing), partial(_one_direction, block, outgoing))
    if block.weights is not None and not weighted:
        block = block.derived("unweighted", partial(replace, block, weights=None))
    return block


def _one_direction(block: Block, outgoing: bool) -> Block:
    assert block.is_outgoing is not None
    is_kept = block.is_outgoing == outgoing
    kept = block.with_edges(take(offsets_of(is_kept), block.indptr), arange(len(is_kept), block.indptr)[is_kept])
    return replace(kept, is_outgoing=None, unbiased_mean=False)
