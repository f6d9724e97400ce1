"""Exact inference, one level of the program at a time and a chunk of nodes at a time.

Each level computes only the nodes that the next one reads. What is kept for a graph layer is that layer's projection
of the rows, when that is narrower: for the usual last layer, classes and not the hidden width.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from scalegnn.algorithms.fetching import in_place, input_size, placed_tables
from scalegnn.algorithms.norms import Moments, with_moments
from scalegnn.algorithms.operations import GraphLayer, Operation, RowOperation
from scalegnn.algorithms.recording.calls import as_floats
from scalegnn.algorithms.row_steps import apply_steps
from scalegnn.algorithms.stage import widest
from scalegnn.algorithms.sweeps import Kept, Sweep, sweeps_of
from scalegnn.distributed.world import ALONE, World
from scalegnn.graph.blocks import Block, Size
from scalegnn.hardware.features import CachedFeatures, DeviceFeatures, RowSource
from scalegnn.hardware.placement import Activations, Placement
from scalegnn.hardware.workspace import Workspace
from scalegnn.inference.hubs import edge_bytes
from scalegnn.inference.plan import InferencePlan
from scalegnn.kernels.index_ops import Array, is_tensor
from scalegnn.kernels.sample import take
from scalegnn.sparse.inputs import read_rows, rows_to_project
from scalegnn.sparse.matrix import Rows, as_tensor, select_rows

# A chunk's input, aggregate and output exist at once.
_ROW_COPIES = 4
# Fewer rows are computed sooner than they are sent.
_LEAST_ROWS_A_RANK = 16

_Nodes = tuple[int, str]  # those of a level and a type


class ExactInference:
    """One pass through a plan. Make and run it in evaluation mode."""

    def __init__(self, plan: InferencePlan, placement: Placement, world: World, space: Workspace) -> None:
        self._plan, self._placement, self._world, self._space = plan, placement, world, space
        program = self._program = plan.program
        sources = placed_tables(program, placement)
        self._tables: dict[int, RowSource] = {lookup.makes: sources[lookup.table] for lookup in program.lookups}
        widths = [
            sum(table.width for table in program.input if table.node_type == name) for name in plan.graph.node_sets
        ]
        self._width, self._type_of = (
            max(widest(program.model), *widths),
            {one.makes: one.node_type for one in program.operations},
        )
        self._chunk_bytes = placement.chunk_bytes(space)
        if plan.is_kept:  # what is free changes a little between validations, and the chunks should not
            self._chunk_bytes = 1 << (self._chunk_bytes.bit_length() - 1)
        plan.begin((self._chunk_bytes, placement.name, world.size))
        self._nodes = plan.nodes(placement)

        self._stages, self._steps, self._in_place = {}, {}, set[int]()
        for operation in program.operations:
            size, tables = self._size_of(operation), list[RowSource]()
            if isinstance(operation, GraphLayer) and program.takes_table(operation):
                tables = [self._tables[number] for number in operation.sources]
                size = input_size(size, tables[0])
            stage, self._steps[operation.makes] = operation.prepare(size)
            if stage is not None:
                self._stages[operation.makes] = stage
                if tables and not stage.project and all(map(self._is_at_hand, tables)):
                    self._in_place.add(operation.makes)
        projecting = {number for number, stage in self._stages.items() if stage.project}
        self._sweeps = sweeps_of(program, projecting, self._in_place)
        self._kept: dict[Kept, list[Activations]] = {}
        self._positions: dict[tuple[_Nodes, bool], Array] = {}

    def _size_of(self, operation: Operation) -> Size:
        if not isinstance(operation, GraphLayer) or operation.relation is None:
            return self._plan.sizes[operation.level]
        targets = self._nodes[operation.level, operation.node_type]
        edges = self._plan.part(
            ("edges", operation.makes), lambda: int(self._program.edges.degrees(operation.relation, targets).sum())
        )
        return Size(len(self._nodes[operation.level - 1, operation.source_type]), len(targets), edges)

    def _is_at_hand(self, table: RowSource) -> bool:
        return isinstance(table, CachedFeatures) or in_place(self._program, table) is not None

    @property
    def rows(self) -> int:
        """The rows that this rank computes, over all sweeps."""
        runs = [self._own(len(self._nodes[sweep.nodes])) for sweep in self._sweeps.sweeps]
        return sum(run.stop - run.start for run in runs)

    def run(self, advance: Callable[[int], None]) -> np.ndarray:
        (out,) = Placement(self._plan.graph.topology).matrices(self._space, len(self._plan.wanted), self._program.width)
        out = _tensor_of(out)  # it stays on the host
        for sweep in self._sweeps.sweeps:
            count, result = len(self._nodes[sweep.nodes]), self._program.results.get(sweep.node_type)
            world, delivered = self._sharing(count), None
            if any(operation.makes == result for operation in sweep.operations):
                wanted, start = self._plan.wanted_of[sweep.node_type], self._plan.start_of[sweep.node_type]
                delivered, is_picked = out[start : start + len(wanted)], self._nodes[sweep.nodes] is not wanted
                if is_picked and world.size > 1:  # a rank's rows lie anywhere, and zeros stand for the others'
                    delivered.zero_()
            if count:
                self._take_moments(sweep)
            for rows in self._chunks(sweep):
                results = self._results(sweep, rows)
                for kept in sweep.keeps:
                    self._keep(kept, self._rows_to_keep(kept, results, rows), rows, count)
                if delivered is not None and result is not None:
                    self._deliver(results[result], sweep.nodes, rows, delivered)
                del results
                advance(rows.stop - rows.start)
            for kept in sweep.keeps if not count else ():
                self._keep(kept, self._no_rows(kept), slice(0, 0), 0)
            for kept in sweep.drops:
                del self._kept[kept]
            self._positions.clear()
            if world.size > 1:
                for matrix in (matrix for kept in sweep.keeps for matrix in self._kept[kept]):
                    world.gather_runs(_tensor_of(matrix), self._placement.device)
                if delivered is not None:
                    (world.add_up if is_picked else world.gather_runs)(delivered, self._placement.device)
        return out.numpy()

    def _no_rows(self, kept: Kept) -> Sequence[Tensor]:
        """For a type that none of the wanted nodes reaches."""
        width = next(one.width for one in self._program.operations if one.makes == kept.result)
        x = torch.zeros(1, width, device=self._placement.device)
        project = None if kept.for_layer is None else self._stages[kept.for_layer].project
        return [part[:0] for part in (project(x) if project else [x])]

    def _sharing(self, count: int) -> World:
        """Those who divide so many rows among them."""
        return self._world if count >= _LEAST_ROWS_A_RANK * self._world.size else ALONE

    def _own(self, count: int) -> slice:
        return self._sharing(count).run_of(count)

    def _row_bytes(self, sweep: Sweep) -> int:
        return 4 * max(_ROW_COPIES * self._width, 2 * sum(operation.width for operation in sweep.operations))

    def _slices(self, run: slice, row_bytes: int) -> Iterator[slice]:
        step = max(1, self._chunk_bytes // row_bytes)
        return (slice(start, min(start + step, run.stop)) for start in range(run.start, run.stop, step))

    def _chunks(self, sweep: Sweep) -> Sequence[slice]:
        """This rank's nodes of the sweep, in runs that each fit in a chunk."""
        layers = [one for one in sweep.operations if isinstance(one, GraphLayer)]
        if not layers:
            return list(self._slices(self._own(len(self._nodes[sweep.nodes])), self._row_bytes(sweep)))
        per_row, per_edge = map(max, zip(*map(self._bytes_of, layers), strict=True))
        sizes = sweep.nodes, tuple({layer.relation: 0 for layer in layers}), per_row + self._row_bytes(sweep), per_edge
        return self._plan.part(("cuts", *sizes), partial(self._cuts, *sizes))

    def _bytes_of(self, layer: GraphLayer) -> tuple[int, int]:
        """What a layer takes for each target and for each edge, with what is sent to the device for it."""
        z, edge_width = self._sources_of(layer), self._stages[layer.makes].edge_width
        sources = max(map(len, z), default=0)
        per_row = self._program.representation.chunk_bytes(sources * edge_width, self._width)[0]
        per_edge = edge_bytes(self._program, edge_width, self._width)
        per_edge += 4 * sum(x.shape[1] for x in z if isinstance(x, CachedFeatures))
        return per_row + 4 * edge_width, per_edge + (64 if is_tensor(self._placement.topology.indptr) else 0)

    def _cuts(self, nodes: _Nodes, relations: Sequence[int | None], per_row: int, per_edge: int) -> list[slice]:
        targets = self._nodes[nodes]
        ends = np.cumsum(sum(self._program.edges.degrees(one, targets) for one in relations) * per_edge + per_row)
        (start, stop), cuts = self._own(len(targets)).indices(len(targets))[:2], []
        while start < stop:
            limit = (ends[start - 1] if start else 0) + self._chunk_bytes
            cuts.append(slice(start, min(stop, max(start + 1, int(np.searchsorted(ends, limit, "right"))))))
            start = cuts[-1].stop
        return cuts

    def _take_moments(self, sweep: Sweep) -> None:
        """A norm across nodes works on a chunk once it has the moments of all rows."""
        for operation in sweep.operations:
            if isinstance(operation, RowOperation) and operation.across_nodes:
                (kept,), steps = self._sweeps.found_in[operation.makes], self._steps[operation.makes]
                assert kept is not None
                x = self._kept[kept][0]
                first, *others = (
                    Moments.of(_run_of(x, rows)) for rows in self._slices(slice(0, len(x)), self._row_bytes(sweep))
                )
                steps[0] = with_moments(steps[0], sum(others, first))

    def _results(self, sweep: Sweep, rows: slice) -> dict[int, Tensor]:
        """Each operation's, for a chunk."""
        results: dict[int, Tensor] = {}
        blocks: dict[object, tuple[Block, Array | None]] = {}
        for operation in sweep.operations:
            own = self._own_rows(operation, results, rows)
            x: Rows
            if isinstance(operation, GraphLayer):
                z = self._sources_of(operation)
                form = operation.makes in self._in_place or not z, any(isinstance(one, CachedFeatures) for one in z)
                if (key := (operation.relation, form)) not in blocks:
                    blocks[key] = self._block(operation, rows, *form)
                block, read = blocks[key]
                arrived = [one if read is None else _picked(one, self._placement, read) for one in z]
                x = self._stages[operation.makes].propagate((*arrived, *own), operation.view_of(block))  # type: ignore[arg-type]
            else:
                assert isinstance(operation, RowOperation)
                x = operation.join(own, rows.stop - rows.start)
            results[operation.makes] = apply_steps(self._steps[operation.makes], x)
        return results

    def _own_rows(self, operation: Operation, results: dict[int, Tensor], rows: slice) -> list[Rows]:
        """What it reads for the chunk's own nodes."""
        found: list[Rows] = []
        nodes, places = (operation.level, operation.node_type), self._sweeps.found_in[operation.makes]
        for number, kept in zip(operation.reads, places[len(places) - len(operation.reads) :], strict=True):
            if kept is None:
                table = self._tables.get(number)
                found.append(
                    results[number] if table is None else rows_to_project(table, self._ids(table, nodes)[rows])
                )
            elif self._nodes[kept.level, operation.node_type] is self._nodes[nodes]:
                found.append(_run_of(self._kept[kept][0], rows))
            else:
                key, x = ("rows", kept.level, nodes, rows.start, rows.stop), self._kept[kept][0]
                there = self._plan.part(
                    key, partial(self._rows_among, (kept.level, nodes[1]), self._nodes[nodes][rows])
                )
                found.append(_picked(x, self._placement, there))
        return found

    def _rows_among(self, among: _Nodes, nodes: np.ndarray) -> Array:
        return self._placement.move(take(self._position(among, on_device=False), nodes))

    def _sources_of(self, layer: GraphLayer) -> list[Rows | CachedFeatures]:
        """The rows of all nodes if it reads tables in place, and otherwise those of the level before it."""
        if layer.makes in self._in_place:
            return [self._tables[number] for number in layer.sources]  # type: ignore[misc]
        places = self._sweeps.found_in[layer.makes][: len(layer.sources)]
        return [x for kept in filter(None, places) for x in self._kept[kept]]

    def _rows_to_keep(self, kept: Kept, results: dict[int, Tensor], rows: slice) -> Sequence[Tensor]:
        project = None if kept.for_layer is None else self._stages[kept.for_layer].project
        node_type = self._type_of[kept.result]
        x: Rows
        if kept.result in results:
            x = results[kept.result]
        elif kept.result in self._tables:
            table = self._tables[kept.result]
            x = (rows_to_project if project else read_rows)(table, self._ids(table, (kept.level, node_type))[rows])
        else:
            assert kept.taken_from is not None
            there = self._rows_among((kept.taken_from, node_type), self._nodes[kept.level, node_type][rows])
            x = _picked(self._kept[Kept(kept.result, kept.taken_from)][0], self._placement, there)
        return project(x) if project else [as_floats(as_tensor(x))]

    def _keep(self, kept: Kept, parts: Sequence[Tensor], rows: slice, count: int) -> None:
        if kept not in self._kept:
            self._kept[kept] = self._placement.matrices(self._space, count, *(x.shape[1] for x in parts))
        for matrix, x in zip(self._kept[kept], parts, strict=True):
            self._placement.store(x.float(), rows, matrix)

    def _deliver(self, x: Tensor, among: _Nodes, rows: slice, out: Activations) -> None:
        """Put the wanted rows of a chunk of the result in their places."""
        targets, wanted = self._nodes[among], self._plan.wanted_of[among[1]]

        if not len(wanted):
            return

        def find() -> tuple[slice | np.ndarray, Array | None]:
            nodes = targets[rows]
            if targets is wanted or len(wanted) == len(
                self._plan.graph.rows_of_type(among[1])
            ):  # then a node's place is its id
                return rows if targets is wanted else _as_slice(nodes), None
            places = np.searchsorted(wanted, nodes).clip(max=len(wanted) - 1)
            found = np.flatnonzero(wanted[places] == nodes)
            return _as_slice(places[found]), None if len(found) == len(nodes) else self._placement.move(found)

        places, found = self._plan.part(("delivered", among, rows.start, rows.stop), find)
        Placement(self._plan.graph.topology).store((x if found is None else select_rows(x, found)).float(), places, out)

    def _placed(self, nodes: _Nodes) -> Array:
        """Those nodes, where the model is."""
        return self._plan.part(("nodes", nodes), partial(self._placement.move, self._nodes[nodes]))

    def _ids(self, table: RowSource, nodes: _Nodes) -> Array:
        return self._placed(nodes) if isinstance(table, DeviceFeatures) else self._nodes[nodes]

    def _position(self, nodes: _Nodes, *, on_device: bool) -> Array:
        """For each of those nodes, its row."""

        def make() -> Array:
            graph = self._plan.graph
            position = np.empty(len(graph.rows_of_type(nodes[1])), graph.topology.indices.dtype)
            position[self._nodes[nodes]] = np.arange(len(self._nodes[nodes]))
            return self._placement.move(position) if on_device else position

        if (key := (nodes, on_device)) not in self._positions:
            self._positions[key] = self._plan.part(("position", *key), make)
        return self._positions[key]

    def _block(self, layer: GraphLayer, rows: slice, is_global: bool, is_sent: bool) -> tuple[Block, Array | None]:
        """A chunk's block. If its sources' rows have no room on the device, also the ones to send with it."""
        plan, placement, edges = self._plan, self._placement, self._program.edges
        on_device = is_tensor(placement.topology.indptr)
        nodes, before = (layer.level, layer.node_type), (layer.level - 1, layer.source_type)

        def make() -> tuple[Block, Array | None]:
            targets = self._placed(nodes) if on_device else self._nodes[nodes]
            block = edges.incoming(layer.relation, targets[rows], placement.topology)
            position = None if is_global else self._position(before, on_device=on_device)
            if is_sent:
                block, read = block.local()
                return block, read if position is None else take(position, read)
            if position is None:
                return block, None
            indices, sources = take(position, block.indices), self._placed(before)
            own = block.target_rows if block.is_bipartite else take(position, block.target_rows)
            return replace(block, indices=indices, target_rows=own, sources=sources, num_sources=len(sources)), None

        per_edge = 16 + 4 * max(stage.edge_width for stage in self._stages.values())
        may_keep = partial(placement.may_keep, self._space, per_edge * sum(size.edges for size in plan.sizes))
        if plan.is_kept and not on_device and not plan.graph.why_streamed and plan.part("keeps blocks", may_keep):
            block, read = plan.part(("block", nodes, layer.relation, rows.start, rows.stop, is_global, is_sent), make)
        else:
            block, read = make()
        return placement.move(block), read


def _as_slice(places: np.ndarray) -> slice | np.ndarray:
    """A slice if they are consecutive, so that no device needs a copy of them."""
    if not len(places):
        return slice(0, 0)
    return slice(int(places[0]), int(places[-1]) + 1) if (np.diff(places) == 1).all() else places


def _tensor_of(matrix: Activations) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else torch.from_numpy(matrix.source.arrays["features"])


def _run_of(x: Activations, rows: slice) -> Tensor:
    return x[rows] if isinstance(x, Tensor) else x.read(np.arange(rows.start, rows.stop))


def _picked(x: Rows | CachedFeatures, placement: Placement, rows: Array) -> Tensor:
    return x.read(rows) if isinstance(x, CachedFeatures) else select_rows(x, placement.move(rows))
