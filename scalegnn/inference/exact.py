"""Exact inference, one layer at a time and a chunk of nodes at a time.

Each layer computes only the nodes that the next one reads. What is kept between two layers is the next
one's projection of the rows, when that is narrower: for the usual last layer, classes and not the hidden width.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from scalegnn.algorithms.fetching import in_place, input_size
from scalegnn.algorithms.inputs import Input
from scalegnn.algorithms.norms import Moments, needs_moments, with_moments
from scalegnn.algorithms.program import RowOperation
from scalegnn.algorithms.row_steps import RowStep, apply_steps
from scalegnn.algorithms.stage import Stage, widest
from scalegnn.distributed.world import ALONE, World
from scalegnn.graph.blocks import Block, incoming
from scalegnn.hardware.features import CachedFeatures, DeviceFeatures, RowSource
from scalegnn.hardware.placement import Activations, Placement
from scalegnn.hardware.workspace import Workspace
from scalegnn.inference.plan import InferencePlan
from scalegnn.kernels.index_ops import Array, is_tensor
from scalegnn.kernels.sample import take
from scalegnn.sparse.inputs import read_rows, rows_to_project
from scalegnn.sparse.matrix import Rows, as_tensor, select_rows

# Some rows of a result, and where they belong.
_Chunks = Iterator[tuple[slice, Rows]]
# The same for several matrices at once, in any order.
_Pieces = Iterator[tuple[slice | np.ndarray, Sequence[Tensor]]]
# A chunk's input, aggregate and output exist at once.
_ROW_COPIES = 4
# Fewer rows are computed sooner than they are sent.
_LEAST_ROWS_A_RANK = 16


class ExactInference:
    """One pass through a plan. Make and run it in evaluation mode."""

    def __init__(
        self, plan: InferencePlan, features: Input, placement: Placement, world: World, space: Workspace
    ) -> None:
        self._plan, self._placement, self._world, self._space = plan, placement, world, space
        self._program, self._graph = plan.program, plan.graph
        self._tables = [placement.source(table) for table in features.tables]
        self._width = max(widest(plan.program.model), plan.graph.num_features * len(self._tables))
        self._row_bytes, self._chunk_bytes = 4 * _ROW_COPIES * self._width, placement.chunk_bytes(space)
        if plan.is_kept:  # what is free changes a little between validations, and the chunks should not
            self._chunk_bytes = 1 << (self._chunk_bytes.bit_length() - 1)
        plan.begin((self._chunk_bytes, placement.name, world.size))
        self._nodes = plan.nodes(placement)

    @property
    def rows(self) -> int:
        """The rows that this rank computes, over all operations."""
        return sum(self._own(size.targets).stop - self._own(size.targets).start for size in self._plan.sizes)

    def run(self, advance: Callable[[int], None]) -> np.ndarray:
        program, (first, *later) = self._program, self._plan.sizes
        prepared = [program.prepare(k, size) for k, size in enumerate([input_size(first, self._tables[0]), *later])]
        # For each operation, and last for the program's output: the matrices that wait for it.
        waiting: list[list[Activations]] = [[] for _ in self._nodes]
        for number, (stage, steps) in enumerate(prepared):
            count = len(self._nodes[number + 1])
            if stage is None:
                chunks = self._joined(number, waiting[number])
            elif number == 0:
                chunks = self._propagated(0, stage, *self._input(stage))
            else:
                chunks = self._propagated(number, stage, waiting[number], self._nodes[number])
            waiting[number] = []  # so that the rows go as soon as `chunks` is used up
            chunks = self._stepped(_counted(chunks, advance), steps, count)
            readers, stored = program.readers(number), []
            if len(readers) > 1:
                stored = self._collect(_projected(chunks, None), count)
            for reader in readers:
                chunks = self._chunks_of(stored[0]) if stored else chunks
                if reader < len(prepared) and (next_stage := prepared[reader][0]):
                    waiting[reader] = self._collect(_projected(chunks, next_stage), count)
                else:
                    waiting[reader] += self._select(chunks, number, reader)
        return _tensor_of(waiting[-1][0]).numpy()

    def _sharing(self, count: int) -> World:
        """Those who divide so many rows among them."""
        return self._world if count >= _LEAST_ROWS_A_RANK * self._world.size else ALONE

    def _own(self, count: int) -> slice:
        return self._sharing(count).run_of(count)

    def _slices(self, count: int, *, own: bool = True) -> Iterator[slice]:
        step, run = max(1, self._chunk_bytes // self._row_bytes), self._own(count) if own else slice(0, count)
        return (slice(start, min(start + step, run.stop)) for start in range(run.start, run.stop, step))

    def _chunks_of(self, x: Activations, *, own: bool = True) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, _run_of(x, rows)) for rows in self._slices(len(x), own=own))

    def _placed(self, entry: int) -> Array:
        """An entry of the plan's nodes, where the model is."""
        return self._plan.part(("nodes", entry), partial(self._placement.move, self._nodes[entry]))

    def _ids_for(self, features: RowSource, entry: int) -> Array:
        return self._placed(entry) if isinstance(features, DeviceFeatures) else self._nodes[entry]

    def _collect(
        self, pieces: _Pieces, count: int, *, among: int | None = None, last: bool = False
    ) -> list[Activations]:
        """Matrices of `count` rows, filled from every rank's `pieces`. The `last` stays on the host.

        If the rows were picked from `among` more, a rank's lie anywhere, and zeros stand in for the others'.
        """
        world = self._sharing(among or count)
        placement = Placement(self._graph.topology) if last else self._placement
        whole: list[Activations] = []
        for rows, parts in pieces:
            if not whole:
                whole = placement.matrices(self._space, count, *(x.shape[1] for x in parts))
                for matrix in whole if among and world.size > 1 else ():
                    _tensor_of(matrix).zero_()
            for matrix, x in zip(whole, parts, strict=True):
                placement.store(x, rows, matrix)
        for matrix in whole if world.size > 1 else ():
            (world.add_up if among else world.gather_runs)(_tensor_of(matrix), self._placement.device)
        return whole

    def _select(self, chunks: _Chunks, number: int, reader: int) -> list[Activations]:
        """Of an operation's rows, those that a row operation reads, or those of the program's output."""
        last = reader == len(self._program.operations)
        targets, wanted = self._nodes[number + 1], self._plan.wanted if last else self._nodes[reader + 1]
        if targets is wanted:
            return self._collect(_projected(chunks, None), len(wanted), last=last)

        def find(nodes: np.ndarray) -> tuple[slice | np.ndarray, Array | None]:
            if len(wanted) == self._graph.num_nodes:  # every node is at the place of its id
                return _as_slice(nodes), None
            places = np.searchsorted(wanted, nodes).clip(max=len(wanted) - 1)
            found = np.flatnonzero(wanted[places] == nodes)
            return _as_slice(places[found]), None if len(found) == len(nodes) else self._placement.move(found)

        def pieces() -> _Pieces:
            for rows, x in chunks:
                key = "selected", number, reader, rows.start, rows.stop
                places, found = self._plan.part(key, partial(find, targets[rows]))
                yield places, [as_tensor(x) if found is None else select_rows(x, found)]

        return self._collect(pieces(), len(wanted), among=len(targets), last=last)

    def _input(self, stage: Stage) -> tuple[Sequence[Rows | CachedFeatures], np.ndarray | None]:
        """What the input layer propagates, and the nodes of its rows: None for all, in order."""
        features, nodes = self._tables[0], self._nodes[0]
        at_hand = features if isinstance(features, CachedFeatures) else in_place(self._program, features)
        if stage.project is None and at_hand is not None:
            return [at_hand], None
        read, ids = rows_to_project if stage.project else read_rows, self._ids_for(features, 0)
        chunks = ((rows, read(features, ids[rows])) for rows in self._slices(len(nodes)))
        return self._collect(_projected(chunks, stage), len(nodes)), nodes

    def _joined(self, number: int, earlier: Sequence[Activations]) -> _Chunks:
        operation, ids = self._program.operations[number], self._ids_for(self._tables[0], number + 1)
        assert isinstance(operation, RowOperation)
        for rows in self._slices(len(ids)):
            if operation.reads:
                yield rows, operation.join([_run_of(x, rows) for x in earlier])
            else:
                yield rows, operation.join([rows_to_project(table, ids[rows]) for table in self._tables])

    def _propagated(
        self, number: int, stage: Stage, z: Sequence[Rows | CachedFeatures], sources: np.ndarray | None
    ) -> _Chunks:
        """`z` holds the rows of `sources`, or of all nodes. If it has no room on the device, a chunk sends its own."""
        plan, placement, topology, num_sources = self._plan, self._placement, self._placement.topology, len(z[0])
        on_device, to_send = is_tensor(topology.indptr), [x for x in z if isinstance(x, CachedFeatures)]
        per_row, per_edge = self._program.representation.chunk_bytes(num_sources * stage.edge_width, self._width)
        per_edge += 4 * stage.edge_width + 16
        block_bytes = per_edge * sum(size.edges for size in plan.sizes)
        may_keep = plan.is_kept and not on_device and not self._graph.why_streamed
        keeps_blocks = may_keep and plan.part(("keeps", number), partial(placement.may_keep, self._space, block_bytes))
        per_edge += (64 if on_device else 0) + 4 * sum(x.shape[1] for x in to_send)
        targets = self._placed(number + 1) if on_device else self._nodes[number + 1]
        if sources is not None:
            position = plan.part(("position", number), partial(self._positions, sources, on_device=on_device))
            source_ids = self._placed(number)

        def block_of(rows: slice) -> tuple[Block, Array | None]:
            """And the rows of `z` to send with it."""
            block = incoming(topology, targets[rows])
            if to_send:
                block, read = block.local()
                return block, read if sources is None else take(position, read)
            if sources is not None:
                indices, own = take(position, block.indices), take(position, block.target_rows)
                block = replace(block, indices=indices, target_rows=own, sources=source_ids, num_sources=num_sources)
            return block, None

        for rows in plan.part(("cuts", number, per_row, per_edge), partial(self._cuts, number, per_row, per_edge)):
            key = "block", number, rows.start, rows.stop, bool(to_send)
            block, read = plan.part(key, partial(block_of, rows)) if keeps_blocks else block_of(rows)
            arrived = tuple(x.read(read) if isinstance(x, CachedFeatures) else x for x in z)
            yield rows, stage.propagate(arrived, placement.move(block))

    def _positions(self, sources: np.ndarray, *, on_device: bool) -> Array:
        """For each node of `sources`, its row."""
        position = np.empty(self._graph.num_nodes, self._graph.topology.indices.dtype)
        position[sources] = np.arange(len(sources))
        return self._placement.move(position) if on_device else position

    def _cuts(self, number: int, per_row: int, per_edge: int) -> list[slice]:
        """This rank's targets, in runs that each fit in a chunk."""
        targets = self._nodes[number + 1]
        ends = np.cumsum(self._graph.topology.degrees(targets) * per_edge + self._row_bytes + per_row)
        (start, stop), cuts = self._own(len(targets)).indices(len(targets))[:2], []
        while start < stop:
            limit = (ends[start - 1] if start else 0) + self._chunk_bytes
            cuts.append(slice(start, min(stop, max(start + 1, int(np.searchsorted(ends, limit, "right"))))))
            start = cuts[-1].stop
        return cuts

    def _stepped(self, chunks: _Chunks, steps: list[RowStep], count: int) -> _Chunks:
        """Apply `steps`. A norm that looks across nodes takes two passes, with all rows kept in between."""
        cut = next((place for place, step in enumerate(steps) if needs_moments(step)), None)
        if cut is None:
            return ((rows, apply_steps(steps, x)) for rows, x in chunks)
        (kept,) = self._collect(((rows, [apply_steps(steps[:cut], x)]) for rows, x in chunks), count)
        first, *others = (Moments.of(x) for _, x in self._chunks_of(kept, own=False))
        rest = [with_moments(steps[cut], sum(others, first)), *steps[cut + 1 :]]
        return self._stepped(self._chunks_of(kept), rest, count)


def _counted(chunks: _Chunks, advance: Callable[[int], None]) -> _Chunks:
    for rows, x in chunks:
        yield rows, x
        advance(rows.stop - rows.start)


def _projected(chunks: _Chunks, stage: Stage | None) -> _Pieces:
    return ((rows, stage.project(x) if stage and stage.project else [as_tensor(x)]) for rows, x in chunks)


def _as_slice(places: np.ndarray) -> slice | np.ndarray:
    """A slice if they are consecutive, so that no device needs a copy of them."""
    if not len(places):
        return slice(0, 0)
    return slice(int(places[0]), int(places[-1]) + 1) if (np.diff(places) == 1).all() else places


def _tensor_of(matrix: Activations) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else torch.from_numpy(matrix.source.arrays["features"])


def _run_of(x: Activations, rows: slice) -> Tensor:
    return x[rows] if isinstance(x, Tensor) else x.read(np.arange(rows.start, rows.stop))
