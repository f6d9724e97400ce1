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


class Kept(NamedTuple):
    """A result that a later sweep reads, for a level's nodes. One `for_layer` went through that one's `project`."""

    result: int
    level: int
    for_layer: int | None = None
    taken_from: int | None = None  # the earlier level that made it, if it was not this one


@dataclass
class Sweep:
    """Operations that run together on each chunk of a level's nodes. A norm across nodes starts a new one."""

    level: int
    operations: list[Operation] = field(default_factory=list)
    keeps: list[Kept] = field(default_factory=list)
    drops: list[Kept] = field(default_factory=list)  # no later sweep reads these


@dataclass(frozen=True)
class Sweeps:
    sweeps: list[Sweep]
    # Where each operation finds its `needs`. None: in the same sweep, or in a table.
    found_in: dict[int, list[Kept | None]]


def sweeps_of(program: Program, projecting: set[int], in_place: set[int]) -> Sweeps:
    """Of the graph layers, some are `projecting` their sources' rows, and some read their tables `in_place`."""
    made_in: dict[int, tuple[int, int]] = {}  # the level, and the norms before it at that level
    sweeps: dict[tuple[int, int], Sweep] = {}
    found_in: dict[int, list[Kept | None]] = {}
    last_read: dict[Kept, tuple[int, int]] = {}

    def keep(kept: Kept, made: tuple[int, int], read: tuple[int, int]) -> Kept:
        if kept not in last_read:
            sweeps.setdefault(made, Sweep(made[0])).keeps.append(kept)
        last_read[kept] = max(read, last_read.get(kept, read))
        return kept

    for operation in program.operations:
        if isinstance(operation, Lookup):
            continue
        level, is_norm = operation.level, isinstance(operation, RowOperation) and operation.across_nodes
        turn = max([(level, 0), *(made_in.get(number, (0, 0)) for number in operation.reads)])
        turn = made_in[operation.makes] = (level, turn[1] + 1) if is_norm else turn
        sweeps.setdefault(turn, Sweep(level)).operations.append(operation)
        found_in[operation.makes] = []
        for number, read_at in operation.needs:
            home, kept = made_in.get(number, (read_at, 0)), None
            is_table, is_source = number not in made_in, read_at < level
            for_layer = operation.makes if operation.makes in projecting else None
            if is_source and home[0] < read_at:  # a layer's sources must be the rows of the level before it
                keep(Kept(number, home[0]), home, (read_at, 0))
                kept = keep(Kept(number, read_at, for_layer, home[0]), (read_at, 0), turn)
            elif home != turn and (not is_table or is_norm or (is_source and operation.makes not in in_place)):
                kept = keep(Kept(number, home[0], for_layer), home, turn)
            found_in[operation.makes].append(kept)
    for kept, turn in last_read.items():
        sweeps[turn].drops.append(kept)
    return Sweeps([sweeps[turn] for turn in sorted(sweeps)], found_in)


def level_nodes(program: Program, graph: GraphData, wanted: np.ndarray) -> list[np.ndarray]:
    """The nodes that each level must compute for `wanted` to be exact. All are sorted and distinct."""
    found, nodes = list[np.ndarray](), wanted
    normed = {one.level for one in program.operations if isinstance(one, RowOperation) and one.across_nodes}
    for level in range(program.blocks or 0, -1, -1):
        if len(nodes) < graph.num_nodes and (found or level in normed):
            nodes = np.arange(graph.num_nodes) if level in normed else graph.topology.reach(nodes)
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
            waiting[kept] = 4 * sizes[kept.level].targets * width
        held.append(list(waiting.values()))
        for kept in sweep.drops:
            del waiting[kept]
    held[-1].append(out)
    return held
