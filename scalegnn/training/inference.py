"""Exact inference, one layer at a time and a chunk of nodes at a time.

Each layer computes only the nodes that the next one reads. What is kept between two layers is the next
one's projection of the rows, when that is narrower: for the usual last layer, classes and not the hidden width.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn.algorithms.layers import widest
from scalegnn.algorithms.layerwise import LayerwiseExecutor
from scalegnn.algorithms.norms import Moments, needs_moments, with_moments
from scalegnn.algorithms.stage import Size, Stage
from scalegnn.algorithms.steps import Step, run
from scalegnn.graph.batch import bare, incoming
from scalegnn.graph.features import FeatureSource
from scalegnn.graph.graph import Graph
from scalegnn.hardware.workspace import Workspace
from scalegnn.kernels import products
from scalegnn.kernels.locality import neighbourly_order
from scalegnn.kernels.sample import reach, take
from scalegnn.sparse.inputs import rows_to_project
from scalegnn.sparse.matrix import select_rows

# Some rows of a result, and where they belong.
Chunk = tuple[slice, Tensor]
_Rows = Iterator[tuple[slice | np.ndarray, Sequence[Tensor]]]

# A chunk's input, aggregate and output exist at once.
_ROW_COPIES = 4
# The rows of a smaller graph stay in cache in any order.
_LEAST_NODES_TO_ORDER = 100_000


class ExactInference:
    """The plan to compute `nodes` (sorted and distinct). Make and run it in evaluation mode."""

    def __init__(self, executor: LayerwiseExecutor, graph: Graph, nodes: np.ndarray) -> None:
        self._executor, self._graph, self._wanted = executor, graph, nodes
        topology = graph._topology
        # Layer k reads the rows of _nodes[k] and makes those of _nodes[k + 1].
        self._nodes = [nodes]
        for number in reversed(range(executor.depth)):
            if any(map(needs_moments, executor.stage(number, (1, 1, 1))[1])):
                self._nodes[0] = np.arange(graph.num_nodes)
            targets = self._nodes[0]
            same = len(targets) == graph.num_nodes or (number == 0 and executor.tables is not None)
            self._nodes.insert(0, targets if same else reach(topology.indptr, topology.indices, targets))
        self.sizes: list[Size] = [
            (len(sources), len(targets), int(topology.degrees(targets).sum()))
            for sources, targets in zip(self._nodes, self._nodes[1:], strict=False)
        ]
        tables = executor.tables.hops if executor.tables else ()
        if tables:
            self.sizes[0] = (*self.sizes[0][:2], 0)
        self._width = max(widest(executor), graph.num_features * max(1, len(tables)))
        self._row_bytes = 4 * _ROW_COPIES * self._width

    @property
    def rows(self) -> int:
        """The rows computed, over all layers."""
        return sum(size[1] for size in self.sizes)

    def run(self, space: Workspace, advance: Callable[[int], None]) -> np.ndarray:
        executor, features, wanted = self._executor, self._graph._features, self._wanted
        sizes = [executor.input_size(self.sizes[0], features), *self.sizes[1:]]
        stages = [executor.stage(number, size) for number, size in enumerate(sizes)]
        layer_nodes = self._in_cache_order()
        z, sources = self._input(stages[0][0], layer_nodes[0], space)
        outputs: list[Tensor] = []
        for number, (stage, steps) in enumerate(stages):
            targets = layer_nodes[number + 1]
            if number == 0 and executor.tables is not None:
                chunks = self._looked_up(stage, executor.tables.sources, targets, space, advance)
            else:
                chunks = self._propagated(stage, tuple(z), sources, targets, space, advance)
            z.clear()  # so that the rows go as soon as `chunks` is used up
            chunks = self._stepped(chunks, steps, len(targets), space)
            if number == executor.depth - 1:
                outputs += _collect(_selected(chunks, targets, wanted), len(wanted), space)
                break
            if executor.jumps:
                (kept,) = _collect(((rows, [x]) for rows, x in chunks), len(targets), space)
                chunks = self._stored(kept, space)
                outputs += _collect(_selected(self._stored(kept, space), targets, wanted), len(wanted), space)
                del kept
            z, sources = _collect(_projected(chunks, stages[number + 1][0]), len(targets), space), targets
        if executor.has_head:
            heads = ((rows, [executor.head([x[rows] for x in outputs])]) for rows in self._slices(len(wanted), space))
            outputs = _collect(heads, len(wanted), space)
        return outputs[-1].numpy()

    def _input(self, stage: Stage, nodes: np.ndarray, space: Workspace) -> tuple[list[Any], np.ndarray | None]:
        """What the input layer propagates, and the nodes of its rows: None for all, in order."""
        features = self._graph._features
        if self._executor.tables is not None:
            return [], None
        if stage.project is None and self._executor.reads_in_place(features):
            return [features], None
        read = partial(rows_to_project, features) if stage.project else lambda ids: torch.from_numpy(features.read(ids))
        inputs: Iterator[Any] = ((rows, read(nodes[rows])) for rows in self._slices(len(nodes), space))
        return _collect(_projected(inputs, stage), len(nodes), space), nodes

    def _looked_up(
        self,
        stage: Stage,
        tables: Sequence[FeatureSource],
        targets: np.ndarray,
        space: Workspace,
        advance: Callable[[int], None],
    ) -> Iterator[Chunk]:
        for rows in self._slices(len(targets), space):
            nodes = targets[rows]
            yield rows, stage.propagate(tuple(rows_to_project(table, nodes) for table in tables), bare(nodes))
            advance(len(nodes))

    def _in_cache_order(self) -> list[np.ndarray]:
        """Each layer's nodes with neighbours together, where that pays. It halves the time of aggregation."""
        topology = self._graph._topology
        if topology.num_nodes < _LEAST_NODES_TO_ORDER or sum(size[2] for size in self.sizes) < topology.num_edges:
            return self._nodes
        order = neighbourly_order(topology.indptr, topology.indices)
        everything = topology.num_nodes
        return [order if len(n) == everything else order[np.isin(order, n, kind="table")] for n in self._nodes]

    def _slices(self, count: int, space: Workspace) -> Iterator[slice]:
        step = max(1, space.chunk_bytes // self._row_bytes)
        return (slice(start, min(start + step, count)) for start in range(0, count, step))

    def _stored(self, x: Tensor, space: Workspace) -> Iterator[Chunk]:
        return ((rows, x[rows]) for rows in self._slices(len(x), space))

    def _propagated(
        self,
        stage: Stage,
        z: tuple[Any, ...],
        sources: np.ndarray | None,
        targets: np.ndarray,
        space: Workspace,
        advance: Callable[[int], None],
    ) -> Iterator[Chunk]:
        """`z` holds the rows of `sources`, or of all nodes."""
        topology, position = self._graph._topology, None
        if sources is not None:
            position = np.empty(topology.num_nodes, topology.indices.dtype)
            position[sources] = np.arange(len(sources))
        per_row, per_edge = self._executor.representation.chunk_bytes(len(z[0]) * stage.edge_width, self._width)
        ends = np.cumsum(topology.degrees(targets) * (4 * stage.edge_width + 16 + per_edge) + self._row_bytes + per_row)
        start = 0
        while start < len(targets):
            limit = (ends[start - 1] if start else 0) + space.chunk_bytes
            rows = slice(start, max(start + 1, int(np.searchsorted(ends, limit, "right"))))
            block = incoming(topology, targets[rows])
            if position is not None:
                indices, own = take(position, block.indices), position[block.own]
                block = replace(block, indices=indices, own=own, sources=sources, num_sources=len(z[0]))
            yield rows, stage.propagate(z, block)
            advance(rows.stop - start)
            start = rows.stop

    def _stepped(self, chunks: Iterator[Chunk], steps: list[Step], count: int, space: Workspace) -> Iterator[Chunk]:
        """Apply `steps`. A norm that looks across nodes takes two passes, with all rows kept in between."""
        cut = next((place for place, step in enumerate(steps) if needs_moments(step)), None)
        if cut is None:
            return ((rows, run(steps, x)) for rows, x in chunks)
        (kept,) = _collect(((rows, [run(steps[:cut], x)]) for rows, x in chunks), count, space)
        first, *others = (Moments.of(x) for _, x in self._stored(kept, space))
        rest = [with_moments(steps[cut], sum(others, first)), *steps[cut + 1 :]]
        return self._stepped(self._stored(kept, space), rest, count, space)


def _projected(chunks: Iterator[Chunk], stage: Stage) -> _Rows:
    return ((rows, stage.project(x) if stage.project else [x]) for rows, x in chunks)


def _selected(chunks: Iterator[Chunk], targets: np.ndarray, wanted: np.ndarray) -> _Rows:
    """Of the rows of `targets`, those of `wanted`."""
    for rows, x in chunks:
        nodes = targets[rows]
        if wanted[-1] == len(targets) - 1 == len(wanted) - 1:  # every node is at the place of its id
            yield nodes, [x]
            continue
        places = np.searchsorted(wanted, nodes).clip(max=len(wanted) - 1)
        found = np.flatnonzero(wanted[places] == nodes)
        yield places[found], [select_rows(x, found)]


def _collect(chunks: _Rows, count: int, space: Workspace) -> list[Tensor]:
    whole: list[Tensor] = []
    for rows, parts in chunks:
        whole = whole or [torch.from_numpy(matrix) for matrix in space.matrices(count, *(x.shape[1] for x in parts))]
        for matrix, x in zip(whole, parts, strict=True):
            products.scatter(x.numpy(), rows, matrix.numpy())
    return whole
