"""Exact inference, one layer at a time and a chunk of nodes at a time.

Each layer computes only the nodes that the next one reads. What is kept between two layers is the next
one's projection of the rows, when that is narrower: for the usual last layer, classes and not the hidden width.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn.algorithms.layers import widest
from scalegnn.algorithms.layerwise import LayerwiseExecutor
from scalegnn.algorithms.norms import Moments, needs_moments, with_moments
from scalegnn.algorithms.stage import Stage
from scalegnn.algorithms.steps import Step, run
from scalegnn.distributed.world import ALONE, World
from scalegnn.graph.batch import Block, bare, incoming
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import FeatureSource
from scalegnn.hardware.features import CachedFeatures, DeviceFeatures
from scalegnn.hardware.placement import Placement
from scalegnn.hardware.workspace import Workspace
from scalegnn.kernels.either import Array, is_tensor
from scalegnn.kernels.sample import take
from scalegnn.sparse.inputs import read_rows, rows_to_project
from scalegnn.sparse.matrix import select_rows
from scalegnn.training.feed import placed_sources
from scalegnn.training.inference_plan import InferencePlan

# Some rows of a result, and where they belong.
Chunk = tuple[slice, Tensor]
_Rows = Iterator[tuple[slice | np.ndarray, Sequence[Tensor]]]

# A chunk's input, aggregate and output exist at once.
_ROW_COPIES = 4
# Fewer rows are computed sooner than they are sent.
_LEAST_ROWS_A_RANK = 16


class ExactInference:
    """One pass through a plan. Make and run it in evaluation mode."""

    def __init__(
        self,
        executor: LayerwiseExecutor,
        graph: GraphData,
        plan: InferencePlan,
        placement: Placement,
        world: World = ALONE,
    ) -> None:
        self._world = world
        self._executor, self._graph, self._plan, self._placement = executor, graph, plan, placement
        self._wanted, self.sizes = plan.wanted, plan.sizes
        tables = executor.tables.hops if executor.tables else ()
        self._width = max(widest(executor), graph.num_features * max(1, len(tables)))
        self._row_bytes = 4 * _ROW_COPIES * self._width

    @property
    def rows(self) -> int:
        """The rows that this rank computes, over all layers."""
        return sum(self._own(size[1]).stop - self._own(size[1]).start for size in self.sizes)

    @property
    def peak_bytes(self) -> int:
        """A bound on the activations that exist together, for a graph whose features are not at hand."""
        executor = self._executor
        if executor.tables is not None:
            return 0
        widths = [self._graph.num_features, *[executor.model.hidden_channels] * (executor.depth - 1), 0]
        rows = [*(size[0] for size in self.sizes), 0]
        kept = [4 * count * width for count, width in zip(rows, widths, strict=True)]
        jumped = (
            4
            * len(self._wanted)
            * executor.model.hidden_channels
            * (executor.has_head + executor.depth * executor.jumps)
        )
        return jumped + max(map(sum, pairwise(kept)))

    def _sharing(self, count: int) -> World:
        """Those who divide so many rows among them."""
        return self._world if count >= _LEAST_ROWS_A_RANK * self._world.size else ALONE

    def _own(self, count: int) -> slice:
        return self._sharing(count).run_of(count)

    def run(self, space: Workspace, advance: Callable[[int], None]) -> np.ndarray:
        executor, wanted, self._space = self._executor, self._wanted, space
        tables = placed_sources(executor, self._graph, self._placement)
        self._chunk_bytes = self._placement.chunk_bytes(space)
        if self._plan.is_kept:  # what is free changes a little between validations, and the chunks should not
            self._chunk_bytes = 1 << (self._chunk_bytes.bit_length() - 1)
        self._plan.begin((self._chunk_bytes, self._placement.name, self._world.size))
        sizes = [executor.input_size(self.sizes[0], tables[0]), *self.sizes[1:]]
        stages = [executor.stage(number, size) for number, size in enumerate(sizes)]
        nodes = self._plan.nodes(self._placement)
        z, sources = self._input(stages[0][0], tables[0], nodes[0])
        outputs: list[Any] = []
        for number, (stage, steps) in enumerate(stages):
            targets = nodes[number + 1]
            if number == 0 and executor.tables is not None:
                chunks = self._looked_up(stage, tables, targets, advance)
            else:
                chunks = self._propagated(number, stage, tuple(z), sources, targets, advance)
            z.clear()  # so that the rows go as soon as `chunks` is used up
            chunks = self._stepped(chunks, steps, len(targets))
            if number == executor.depth - 1:
                outputs += self._collect(
                    self._selected(number, chunks, targets), len(wanted), among=len(targets), last=not executor.has_head
                )
                break
            if executor.jumps:
                (kept,) = self._collect(((rows, [x]) for rows, x in chunks), len(targets))
                chunks = self._stored(kept)
                outputs += self._collect(
                    self._selected(number, self._stored(kept), targets), len(wanted), among=len(targets)
                )
                del kept
            z, sources = self._collect(_projected(chunks, stages[number + 1][0]), len(targets)), targets
        if executor.has_head:
            heads = ((rows, [executor.head([_run_of(x, rows) for x in outputs])]) for rows in self._slices(len(wanted)))
            outputs = self._collect(heads, len(wanted), last=True)
        return outputs[-1].numpy()

    def _collect(self, chunks: _Rows, count: int, *, among: int | None = None, last: bool = False) -> list[Any]:
        """Matrices of `count` rows, filled from every rank's `chunks`. The `last` stays on the host.

        If the rows were picked from `among` more, a rank's lie anywhere, and zeros stand in for the others'.
        """
        world = self._sharing(among or count)
        placement = Placement(self._graph.topology) if last else self._placement
        whole: list[Any] = []
        for rows, parts in chunks:
            if not whole:
                whole = placement.matrices(self._space, count, *(x.shape[1] for x in parts))
                for matrix in whole if among and world.size > 1 else ():
                    _tensor_of(matrix).zero_()
            for matrix, x in zip(whole, parts, strict=True):
                placement.store(x, rows, matrix)
        for matrix in whole if world.size > 1 else ():
            (world.add_up if among else world.gather_runs)(_tensor_of(matrix), self._placement.device)
        return whole

    def _input(self, stage: Stage, features: FeatureSource, nodes: np.ndarray) -> tuple[list[Any], np.ndarray | None]:
        """What the input layer propagates, and the nodes of its rows: None for all, in order."""
        if self._executor.tables is not None:
            return [], None
        if stage.project is None and (self._executor.reads_in_place(features) or isinstance(features, CachedFeatures)):
            return [features], None
        read, ids = rows_to_project if stage.project else read_rows, self._beside(features, 0, nodes)
        inputs: Iterator[Any] = ((rows, read(features, ids[rows])) for rows in self._slices(len(nodes)))
        return self._collect(_projected(inputs, stage), len(nodes)), nodes

    def _looked_up(
        self, stage: Stage, tables: Sequence[FeatureSource], targets: np.ndarray, advance: Callable[[int], None]
    ) -> Iterator[Chunk]:
        ids = self._beside(tables[0], 1, targets)
        for rows in self._slices(len(targets)):
            nodes = ids[rows]
            yield rows, stage.propagate(tuple(rows_to_project(table, nodes) for table in tables), bare(nodes))
            advance(len(nodes))

    def _placed(self, number: int, nodes: np.ndarray) -> Array:
        """Entry `number` of the plan's nodes, where the model is."""
        return self._plan.part(("nodes", number), partial(self._placement.move, nodes))

    def _beside(self, features: FeatureSource, number: int, nodes: np.ndarray) -> Array:
        return self._placed(number, nodes) if isinstance(features, DeviceFeatures) else nodes

    def _slices(self, count: int, *, own: bool = True) -> Iterator[slice]:
        step, run = max(1, self._chunk_bytes // self._row_bytes), self._own(count) if own else slice(0, count)
        return (slice(start, min(start + step, run.stop)) for start in range(run.start, run.stop, step))

    def _stored(self, x: Any, *, own: bool = True) -> Iterator[Chunk]:
        return ((rows, _run_of(x, rows)) for rows in self._slices(len(x), own=own))

    def _propagated(
        self,
        number: int,
        stage: Stage,
        z: tuple[Any, ...],
        sources: np.ndarray | None,
        targets: np.ndarray,
        advance: Callable[[int], None],
    ) -> Iterator[Chunk]:
        """`z` holds the rows of `sources`, or of all nodes. If it has no room on the device, a chunk sends its own."""
        plan, placement, sent = self._plan, self._placement, isinstance(z[0], CachedFeatures)
        topology, num_sources = placement.topology, len(z[0])
        edges_on_device = is_tensor(topology.indptr)
        per_row, per_edge = self._executor.representation.chunk_bytes(num_sources * stage.edge_width, self._width)
        per_edge += 4 * stage.edge_width + 16
        keeps_blocks = plan.part(
            ("keeps blocks", number),
            lambda: (
                plan.is_kept
                and not (edges_on_device or self._graph.why_streamed)
                and placement.may_keep(self._space, per_edge * sum(size[2] for size in self.sizes))
            ),
        )
        if edges_on_device:
            per_edge += 64
        if sent:
            per_edge += 4 * sum(x.shape[1] for x in z)
        ids = self._placed(number + 1, targets) if edges_on_device else targets
        if sources is not None:
            position = plan.part(("position", number), partial(self._positions, sources, on_device=edges_on_device))
            source_ids = self._placed(number, sources)

        def block_of(rows: slice) -> tuple[Block, Array | None]:
            """And the rows of `z` to send with it."""
            block = incoming(topology, ids[rows])
            if sent:
                block, read = block.local()
                return block, read if sources is None else take(position, read)
            if sources is not None:
                indices, own = take(position, block.indices), take(position, block.own)
                block = replace(block, indices=indices, own=own, sources=source_ids, num_sources=num_sources)
            return block, None

        for rows in plan.part(("cuts", number, per_row, per_edge), partial(self._cuts, targets, per_row, per_edge)):
            key = "block", number, rows.start, rows.stop, sent
            block, read = plan.part(key, partial(block_of, rows)) if keeps_blocks else block_of(rows)
            yield rows, stage.propagate(tuple(x.read(read) for x in z) if sent else z, placement.move(block))
            advance(rows.stop - rows.start)

    def _positions(self, sources: np.ndarray, *, on_device: bool) -> Array:
        """For each node of `sources`, its row."""
        position = np.empty(self._graph.num_nodes, self._graph.topology.indices.dtype)
        position[sources] = np.arange(len(sources))
        return self._placement.move(position) if on_device else position

    def _cuts(self, targets: np.ndarray, per_row: int, per_edge: int) -> list[slice]:
        """This rank's targets, in runs that each fit in a chunk."""
        ends = np.cumsum(self._graph.topology.degrees(targets) * per_edge + self._row_bytes + per_row)
        (start, stop), cuts = self._own(len(targets)).indices(len(targets))[:2], []
        while start < stop:
            limit = (ends[start - 1] if start else 0) + self._chunk_bytes
            cuts.append(slice(start, min(stop, max(start + 1, int(np.searchsorted(ends, limit, "right"))))))
            start = cuts[-1].stop
        return cuts

    def _selected(self, number: int, chunks: Iterator[Chunk], targets: np.ndarray) -> _Rows:
        """Of the rows of `targets`, the wanted ones, with their places in the result."""
        wanted = self._wanted

        def find(nodes: np.ndarray) -> tuple[slice | np.ndarray, Array | None]:
            if wanted[-1] == len(targets) - 1 == len(wanted) - 1:  # every node is at the place of its id
                return _as_slice(nodes), None
            places = np.searchsorted(wanted, nodes).clip(max=len(wanted) - 1)
            found = np.flatnonzero(wanted[places] == nodes)
            return _as_slice(places[found]), None if len(found) == len(nodes) else self._placement.move(found)

        for rows, x in chunks:
            places, found = self._plan.part(("wanted", number, rows.start, rows.stop), partial(find, targets[rows]))
            yield places, [x if found is None else select_rows(x, found)]

    def _stepped(self, chunks: Iterator[Chunk], steps: list[Step], count: int) -> Iterator[Chunk]:
        """Apply `steps`. A norm that looks across nodes takes two passes, with all rows kept in between."""
        cut = next((place for place, step in enumerate(steps) if needs_moments(step)), None)
        if cut is None:
            return ((rows, run(steps, x)) for rows, x in chunks)
        (kept,) = self._collect(((rows, [run(steps[:cut], x)]) for rows, x in chunks), count)
        first, *others = (Moments.of(x) for _, x in self._stored(kept, own=False))
        rest = [with_moments(steps[cut], sum(others, first)), *steps[cut + 1 :]]
        return self._stepped(self._stored(kept), rest, count)


def _as_slice(places: np.ndarray) -> slice | np.ndarray:
    """A slice if they are consecutive, so that no device needs a copy of them."""
    if not len(places):
        return slice(0, 0)
    return slice(int(places[0]), int(places[-1]) + 1) if (np.diff(places) == 1).all() else places


def _tensor_of(matrix: Any) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else torch.from_numpy(matrix.source.array)


def _run_of(x: Any, rows: slice) -> Tensor:
    return x[rows] if isinstance(x, Tensor) else x.read(np.arange(rows.start, rows.stop))


def _projected(chunks: Iterator[Chunk], stage: Stage) -> _Rows:
    return ((rows, stage.project(x) if stage.project else [x]) for rows, x in chunks)
