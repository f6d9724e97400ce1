"""The miniature of a typed step. Each level is divided among types and relations as the whole graph is."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from scalegnn.algorithms.program import Program
from scalegnn.graph.blocks import Block, Sample
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import as_given
from scalegnn.graph.sets import NodeSet
from scalegnn.graph.typed import RelationEdges, typed_graph
from scalegnn.kernels.csr import group
from scalegnn.sampling.estimates import StepSize

_Counts = dict[str, int]


class TypedMiniature:
    """`shrunk` gives a real count's stand-in, and `nodes_like` so many nodes with a real type's kind of features."""

    def __init__(
        self,
        program: Program,
        size: StepSize,
        shrunk: Callable[[int], int],
        nodes_like: Callable[[NodeSet, int], NodeSet],
    ) -> None:
        real, self._program = program.graph, program
        assert real.schema is not None
        rows = [size.blocks[0].sources, *(block.targets for block in size.blocks)]
        self._edges = [
            {number: shrunk(round(block.edges * program.share_of_edges(number, level))) for number in numbers}
            for level, (block, numbers) in enumerate(zip(size.blocks, program.relations, strict=True), 1)
        ]
        self._nodes: list[_Counts] = []
        for level in reversed(range(len(rows))):
            later = self._nodes[0] if self._nodes else {}
            shares = {name: program.share_of(name, level) for name in real.schema.by_row}
            own = {name: shrunk(max(1, round(rows[level] * share))) if share else 0 for name, share in shares.items()}
            self._nodes.insert(0, {name: max(count, later.get(name, 0)) for name, count in own.items()})
        self._seeds, relations = max(1, shrunk(size.seeds)), {}
        for relation in real.schema.relations:  # one edge each, which gives the blocks' edges their type and features
            features = real.edges.features_by_relation.get(relation)
            relations[relation] = RelationEdges(
                np.zeros((2, 1), np.int64),
                np.ones(1, np.float32) if relation in real.schema.weighted else None,
                as_given(features, np.zeros(1, np.int64)) if features is not None and features.shape[0] else None,
            )
        sets = {name: nodes_like(nodes, max(1, self._nodes[0][name])) for name, nodes in real.node_sets.items()}
        self.graph = typed_graph(real.name, sets, relations, real.target)

    def sample(self, graph: GraphData) -> Sample:
        """`graph` is the one that the miniature's program samples on."""
        blocks = [self._block(graph, *each) for each in zip(self._nodes, self._nodes[1:], self._edges, strict=False)]
        if self._program.blocks:  # the input layers read the features by id
            first = blocks[0]
            blocks[0] = replace(first, indices=first.sources[first.indices].astype(np.int32), sources=None)  # type: ignore[index]
        seeds = np.arange(min(self._seeds, self._nodes[-1][next(iter(self._program.results))]))
        return Sample(blocks=tuple(blocks), rows=seeds if self._program.whole_model else None)

    def _block(self, graph: GraphData, sources: _Counts, targets: _Counts, edges: dict[int, int]) -> Block:
        schema, types = graph.schema, graph.edges.types
        assert schema is not None and types is not None  # noqa: PT018

        def rows_of(counts: _Counts) -> np.ndarray:
            return np.concatenate([schema.rows(name).start + np.arange(count) for name, count in counts.items()])

        def first_of(name: str, counts: _Counts) -> int:
            return sum(counts[other] for other in schema.by_row[: schema.by_row.index(name)])

        columns, read = [np.empty((3, 0), np.int64)], dict(targets)
        for number, count in edges.items():
            source, _, target = schema.relations[number]
            # The relations of one type read its sources in turn, so that all are read.
            senders, read[source] = (read[source] + np.arange(count)) % sources[source], read[source] + count
            receivers, ids = (
                np.arange(count) * targets[target] // max(1, count),
                np.full(count, (types == number).argmax()),
            )
            columns.append(np.stack([senders + first_of(source, sources), receivers + first_of(target, targets), ids]))
        senders, receivers, ids = np.concatenate(columns, axis=1)
        indptr, order = group(receivers, sum(targets.values()))
        return Block(
            indptr=indptr,
            indices=senders[order].astype(np.int32),
            targets=rows_of(targets),
            sources=rows_of(sources),
            num_sources=sum(sources.values()),
            target_rows=np.arange(len(indptr) - 1),
            edge_ids=ids[order],
            weights=None if graph.topology.weights is None else np.ones(len(ids), np.float32),
        )
