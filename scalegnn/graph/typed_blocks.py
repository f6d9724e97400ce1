"""A block of a typed graph, split by node type and by relation. In it, nodes count within their own type."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from scalegnn.graph.blocks import Block, bare
from scalegnn.graph.schema import Schema
from scalegnn.kernels.index_ops import Array, arange, cast, joined, nonzero, search
from scalegnn.kernels.sample import offsets_of, take


@dataclass(frozen=True, eq=False)
class TypedBlock:
    """Within each type, the targets are the first of the sources, as they are in a plain block."""

    nodes: dict[str, Block]  # each type's sources and targets, without edges
    relations: dict[int, Block]  # from the sources of one type to the targets of the same or another
    source_types: dict[int, str]  # of each of those

    def of_type(self, node_type: str) -> Block:
        return self.nodes[node_type]

    def of_relation(self, relation: int | None) -> Block:
        assert relation is not None
        return self.relations[relation]

    def _from(self, node_type: str) -> list[int]:
        return [number for number, source in self.source_types.items() if source == node_type]

    def reading(self, node_type: str) -> Block:
        """A type's nodes, with the sources of all edges that leave it as `indices`. So it can be made `local`."""
        nodes, parts = self.nodes[node_type], [self.relations[k].indices for k in self._from(node_type)]
        return replace(nodes, indices=joined(parts)) if parts else nodes

    def with_sources(self, node_type: str, read: Block) -> "TypedBlock":
        """With the sources of `read`, which was made of `reading(node_type)`."""
        relations, start = dict(self.relations), 0
        for number in self._from(node_type):
            block, stop = relations[number], start + len(relations[number].indices)
            relations[number] = replace(
                block,
                indices=read.indices[start:stop],
                sources=read.sources,
                num_sources=read.num_sources,
                target_rows=block.target_rows if block.is_bipartite else read.target_rows,
            )
            start = stop
        return replace(
            self, nodes=self.nodes | {node_type: replace(read, indices=read.indices[:0])}, relations=relations
        )


def places_of_type(rows: Array, among: range) -> Array:
    return nonzero((rows >= among.start) & (rows < among.stop))


def split_by_type(block: Block, schema: Schema, edge_types: Array, relations: Collection[int]) -> TypedBlock:
    """`edge_types` is the relation of each of the block's edges. Only the edges of `relations` are kept."""
    nodes, places, rank = {}, {}, None if block.sources is None else 0 * block.sources
    for node_type in schema.by_row:
        among = schema.rows(node_type)
        places[node_type] = places_of_type(block.targets, among)
        own = bare(take(block.targets, places[node_type]) - among.start)
        if block.sources is None:
            nodes[node_type] = replace(own, sources=None, num_sources=len(among), target_rows=own.targets)
        else:
            found = places_of_type(block.sources, among)
            rank[found] = cast(arange(len(found), found), rank.dtype)  # type: ignore[index, union-attr]
            nodes[node_type] = replace(own, sources=take(block.sources, found) - among.start, num_sources=len(found))
    split = {}
    for number in relations:
        source, _, target = relation = schema.relations[number]
        kept = nonzero(edge_types == number)
        # No other type's targets have an edge of this relation, so its rows follow each other.
        indptr = search(kept, joined([take(block.indptr, places[target]), block.indptr[-1:]]))
        edges, sources, targets = block.with_edges(indptr, kept), nodes[source], nodes[target]
        indices = edges.indices - schema.rows(source).start if rank is None else take(rank, edges.indices)
        split[number] = replace(
            edges,
            indices=cast(indices, block.indices.dtype),
            targets=targets.targets,
            sources=sources.sources,
            num_sources=sources.num_sources,
            target_rows=targets.target_rows if source == target else arange(len(targets.targets), indptr),
            weights=edges.weights if relation in schema.weighted else None,
            scale=None,
            left_out=None,
            is_bipartite=source != target,
        )
    return TypedBlock(nodes, split, {number: schema.relations[number][0] for number in split})


def places_by_type(rows: Array, schema: Schema, node_types: Collection[str]) -> Array:
    """Where each of `rows` lies once they are grouped into `node_types`, in that order. Other types' mean nothing."""
    places, start = 0 * cast(rows, np.int64), 0
    for node_type in node_types:
        among = schema.rows(node_type)
        is_of_type = (rows >= among.start) & (rows < among.stop)
        before = offsets_of(is_of_type)
        places, start = places + is_of_type * (before[:-1] + start), start + before[-1]
    return places
