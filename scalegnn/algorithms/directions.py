"""The edges that a program's blocks are sampled along, and what each edge brings with it.

A block holds the edges that *end* at its targets. For a layer that reads a node's outgoing edges, the run samples on a
graph with those edges turned around. If a model reads both directions, that graph has each edge twice, and a layer
keeps the ones that are its own. In a typed graph, the edges that are turned around are further relations.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from scalegnn.graph.blocks import Block, incoming
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import RowSource
from scalegnn.graph.runs import RelationRuns
from scalegnn.graph.schema import Relation
from scalegnn.graph.topology import Topology
from scalegnn.graph.typed import edge_counts, with_turned_relations
from scalegnn.graph.typed_blocks import TypedBlock, split_by_type
from scalegnn.kernels.csr import group, index_dtype, row_of_entries
from scalegnn.kernels.index_ops import Array, arange, cast, is_tensor, lengths, like, to_host
from scalegnn.kernels.relations import fill_ranks
from scalegnn.kernels.sample import offsets_of, sample_rows, take


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledEdges:
    graph: GraphData  # the one to sample on
    features: RowSource | None = None  # if the model takes them
    types: np.ndarray | None = None  # likewise, a plain graph's `edge_type`
    features_by_relation: Mapping[Relation, RowSource] = field(default_factory=dict)  # likewise, a typed graph's
    positions: np.ndarray | None = None  # of each edge among the features, if that is not its own
    is_outgoing: np.ndarray | None = None  # if there are edges of both directions
    _types_on: dict[object, Array] = field(default_factory=dict, repr=False)  # each edge's relation, by device

    @classmethod
    def of(
        cls, graph: GraphData, *, incoming: bool, outgoing: bool, with_features: bool, with_types: bool = False
    ) -> "SampledEdges":
        if graph.schema is not None:
            graph.verify("A typed graph's sampling")
            graph = with_turned_relations(graph) if outgoing else graph
            return cls(graph=graph, features_by_relation=graph.edges.features_by_relation if with_features else {})
        features, topology = graph.edge_features if with_features else None, graph.topology
        types = graph.edges.types if with_types else None
        if not outgoing:
            return cls(graph=graph, features=features, types=types)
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
            types=types,
            positions=None if features is None and types is None else positions,
            is_outgoing=order >= topology.num_edges if incoming else None,
        )

    @property
    def needs_ids(self) -> bool:
        return any(one is not None for one in (self.features, self.types, self.is_outgoing, self.graph.schema))

    @property
    def feature_width(self) -> int:
        sources = [self.features, *self.features_by_relation.values()]
        return max((source.shape[1] for source in sources if source is not None), default=0)

    @cached_property
    def runs(self) -> RelationRuns:
        return RelationRuns.of(self.graph)

    @cached_property
    def counts(self) -> dict[int | None, int]:
        return edge_counts(self.graph)

    @cached_property
    def _ranks(self) -> np.ndarray:
        ranks = np.empty(self.graph.num_edges, index_dtype(self.graph.num_edges))
        fill_ranks(self.graph.edges.types, len(self.runs.schema.relations), ranks)
        return ranks

    def degrees(self, relation: int | None, nodes: np.ndarray) -> np.ndarray:
        return self.graph.topology.degrees(nodes) if relation is None else self.runs.degrees(relation, nodes)

    def incoming(self, relation: int | None, targets: Array, topology: Topology | None = None) -> Block:
        """The global block of all edges of a relation into `targets`. `topology` is a copy of the graph's."""
        topology = topology or self.graph.topology
        if relation is None:
            return self._attached(incoming(topology, targets, with_edge_ids=self.needs_ids))
        runs = self.runs
        source, _, target = key = runs.schema.relations[relation]
        indptr, positions, _ = sample_rows(runs.indptr_beside(targets), runs.of_nodes(relation, targets), -1, 0)
        (indices, weights), sources = topology.at(positions), runs.schema.rows(source)
        block = Block(
            indptr=indptr,
            indices=indices - sources.start,
            targets=targets,
            sources=None,
            num_sources=len(sources),
            target_rows=targets if source == target else arange(len(targets), targets),
            edge_ids=positions,
            weights=weights if key in runs.schema.weighted else None,
            is_bipartite=source != target,
        )
        return self._with_relations_features(relation, block)

    def attached(self, block: Block, relations: tuple[int, ...] = ()) -> Block | TypedBlock:
        """A sampled block with its edges' features and directions. A typed graph's is split into these `relations`."""
        if self.graph.schema is not None:
            return block.derived((self, relations), partial(self._split, block, relations))
        return block.derived(self, partial(self._attached, block)) if self.needs_ids else block

    def _attached(self, block: Block) -> Block:
        """What it attaches is read on the host."""
        if not self.needs_ids:
            return block
        assert block.edge_ids is not None
        ids = to_host(block.edge_ids)
        positions = ids if self.positions is None else take(self.positions, ids)
        return replace(
            block,
            edge_ids=None,
            edge_features=None if self.features is None else self.features.read(positions),
            edge_types=None if self.types is None else take(self.types, positions),
            is_outgoing=None if self.is_outgoing is None else self.is_outgoing[ids],
        )

    def _split(self, block: Block, relations: tuple[int, ...]) -> TypedBlock:
        ids, types, schema = (
            block.indices if block.edge_ids is None else block.edge_ids,
            self.graph.edges.types,
            self.graph.schema,
        )
        assert types is not None and schema is not None  # noqa: PT018
        if is_tensor(ids):
            if ids.device not in self._types_on:
                self._types_on[ids.device] = like(types, ids)
            types = self._types_on[ids.device]
        split, parts = split_by_type(block, schema, take(types, ids), relations), {}
        for number, part in split.relations.items():
            if block.scale is not None:
                scale = self.runs.degrees(number, part.targets) / lengths(part.indptr).clip(min=1)
                part = replace(part, scale=cast(scale, np.float32))
            parts[number] = self._with_relations_features(number, part)
        return replace(split, relations=parts)

    def _with_relations_features(self, relation: int, block: Block) -> Block:
        source = self.features_by_relation.get(self.runs.schema.relations[relation])
        features = None if source is None else source.read(take(self._ranks, to_host(block.edge_ids)))
        return replace(block, edge_ids=None, edge_features=features)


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
    return replace(kept, is_outgoing=None, unbiased_mean=False, left_out=None)
