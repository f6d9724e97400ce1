"""How exact inference goes through a program: in sweeps over one level's nodes, with matrices kept in between."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scalegnn.algorithms.operations import Lookup, Operation, RowOperation
from scalegnn.algorithms.program import Program
from scalegnn.graph.blocks import Size
from scalegnn.graph.data import GraphData
from scalegnn.graph.typed_blocks import places_of_type
from scalegnn.kernels.sample import mark_entries


class Kept(NamedTuple):
    """A result that a later sweep reads, for a level's nodes. One `for_layer` went through that one's `project`."""

    result: int
    level: int
    for_layer: int | None = None
    taken_from: int | None = None  # the earlier level that made it, if it was not this one


class _Turn(NamedTuple):
    """When a sweep runs."""

    level: int
    node_type: str
    norms: int = 0  # before it, at that level and of that type


@dataclass
class Sweep:
    """Operations that run together on each chunk of a level's nodes of one type. A norm across nodes starts anew."""

    level: int
    node_type: str
    operations: list[Operation] = field(default_factory=list)
    keeps: list[Kept] = field(default_factory=list)
    drops: list[Kept] = field(default_factory=list)  # no later sweep reads these

    @property
    def nodes(self) -> tuple[int, str]:
        return self.level, self.node_type


@dataclass(frozen=True)
class Sweeps:
    sweeps: list[Sweep]
    # Where each operation finds its `needs`. None: in the same sweep, or in a table.
    found_in: dict[int, list[Kept | None]]


def sweeps_of(program: Program, projecting: set[int], in_place: set[int]) -> Sweeps:
    """Of the graph layers, some are `projecting` their sources' rows, and some read their tables `in_place`."""
    made_in: dict[int, _Turn] = {}
    sweeps: dict[_Turn, Sweep] = {}
    found_in: dict[int, list[Kept | None]] = {}
    last_read: dict[Kept, _Turn] = {}
    type_of = {operation.makes: operation.node_type for operation in program.operations}

    def sweep_at(turn: _Turn) -> Sweep:
        return sweeps.setdefault(turn, Sweep(turn.level, turn.node_type))

    def keep(kept: Kept, made: _Turn, read: _Turn) -> Kept:
        if kept not in last_read:
            sweep_at(made).keeps.append(kept)
        last_read[kept] = max(read, last_read.get(kept, read))
        return kept

    for operation in program.operations:
        if isinstance(operation, Lookup):
            continue
        level, is_norm = operation.level, isinstance(operation, RowOperation) and operation.across_nodes
        turn = max(
            [_Turn(level, operation.node_type), *(made_in[number] for number in operation.reads if number in made_in)]
        )
        turn = made_in[operation.makes] = turn._replace(norms=turn.norms + 1) if is_norm else turn
        sweep_at(turn).operations.append(operation)
        found_in[operation.makes] = []
        for number, read_at in operation.needs:
            there, kept = _Turn(read_at, type_of[number]), None
            home, is_table, is_source = made_in.get(number, there), number not in made_in, read_at < level
            for_layer = operation.makes if operation.makes in projecting else None
            if is_source and home.level < read_at:  # a layer's sources must be the rows of the level before it
                keep(Kept(number, home.level), home, there)
                kept = keep(Kept(number, read_at, for_layer, home.level), there, turn)
            elif home != turn and (not is_table or is_norm or (is_source and operation.makes not in in_place)):
                kept = keep(Kept(number, home.level, for_layer), home, turn)
            found_in[operation.makes].append(kept)
    for kept, turn in last_read.items():
        sweeps[turn].drops.append(kept)
    return Sweeps([sweeps[turn] for turn in sorted(sweeps)], found_in)


def of_type(graph: GraphData, rows: np.ndarray, node_type: str) -> np.ndarray:
    """Those of `rows` that are of this type, counted within it."""
    if graph.schema is None:
        return rows
    among = graph.rows_of_type(node_type)
    return rows[places_of_type(rows, among)] - among.start


def _reach(program: Program, level: int, nodes: np.ndarray) -> np.ndarray:
    """A level's nodes, and all that send to them along the relations that its layers read."""
    graph = program.edges.graph
    if graph.schema is None:
        return nodes if len(nodes) == graph.num_nodes else graph.topology.reach(nodes)
    runs, marks = program.edges.runs, np.zeros(graph.num_nodes, np.bool_)
    marks[nodes] = True
    for relation in program.relations[level - 1]:
        targets = of_type(graph, nodes, graph.schema.relations[relation][2])
        mark_entries(runs.indptr, graph.topology.indices, runs.of_nodes(relation, targets), marks)
    return np.flatnonzero(marks)


def level_nodes(program: Program, wanted: np.ndarray) -> list[np.ndarray]:
    """The rows that each level must compute for `wanted` to be exact. All are sorted and distinct."""
    found, nodes, graph = list[np.ndarray](), wanted, program.edges.graph
    norms = [one for one in program.operations if isinstance(one, RowOperation) and one.across_nodes]
    for level in range(program.blocks or 0, -1, -1):
        normed = [graph.rows_of_type(name) for name in {one.node_type for one in norms if one.level == level}]
        if found and sum(map(len, normed)) < graph.num_nodes:
            nodes = _reach(program, level + 1, nodes)
        if normed and len(nodes) < graph.num_nodes:
            marks = np.zeros(graph.num_nodes, np.bool_)
            marks[nodes] = True
            for among in normed:
                marks[among.start : among.stop] = True
            nodes = np.flatnonzero(marks)
        found.insert(0, nodes)
    return found


def level_sizes(graph: GraphData, nodes: Sequence[np.ndarray]) -> list[Size]:
    sizes = [Size(len(nodes[0]), len(nodes[0]), 0)]
    for sources, targets in itertools.pairwise(nodes):
        sizes.append(Size(len(sources), len(targets), int(graph.topology.degrees(targets).sum())))
    return sizes


def plan_bytes(program: Program, num_nodes: int) -> int:
    """What one validation keeps for the next, at most: each level's nodes, and every node's row among them."""
    return 12 * num_nodes * (program.blocks or 0)


def held_matrices(
    program: Program, sizes: Sequence[Size], projected: Mapping[int, int], in_place: set[int], out: int
) -> list[list[int]]:
    """For each sweep, the bytes of the matrices that exist while it runs, the oldest first.

    `projected` has the width of each layer's projection, and `out` is the bytes of the result.
    """
    widths, held, waiting = {one.makes: one.width for one in program.operations}, [], dict[Kept, int]()
    for sweep in sweeps_of(program, set(projected), in_place).sweeps:
        for kept in sweep.keeps:
            width = widths[kept.result] if kept.for_layer is None else projected[kept.for_layer]
            waiting[kept] = round(4 * sizes[kept.level].targets * program.share_of(sweep.node_type, kept.level) * width)
        held.append(list(waiting.values()))
        for kept in sweep.drops:
            del waiting[kept]
    held[-1].append(out)
    return held
