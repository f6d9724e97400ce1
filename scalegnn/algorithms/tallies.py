"""Tallies: numbers that a model works out for each node from the edges alone, as it does degrees.

A batch holds too few edges for that. So each tally is computed once on the whole graph, a run of targets at a time,
and becomes a table of the Input.
"""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import xxhash
from torch import Tensor

from scalegnn.algorithms.directions import SampledEdges
from scalegnn.algorithms.gathering import edge_tensors
from scalegnn.algorithms.recording.calls import EdgeCount, Kind, Value, mapped
from scalegnn.algorithms.recording.probes import agree, in_float32
from scalegnn.algorithms.recording.replay import Replay
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.graph.sets import NODES
from scalegnn.kernels.sample import offsets_of

_FLOATS_AT_ONCE, _PROBE_EDGES_AT_ONCE = 1 << 25, 40
_CPU = torch.device("cpu")


def _on_whole_graph(value: Value, graph: GraphData, edges_at_once: int, tally_of: Callable[[Value], Tensor]) -> Tensor:
    """[nodes, width]. The result without any edge, plus what each run of edges adds to that."""
    replay, nodes = Replay([value]), {name: len(graph.rows_of_type(name)) for name in graph.node_sets}
    if graph.schema is not None and replay.edges and replay.relation is None:
        raise ValueError("It reads the edges of several relations.")
    rows = {}
    for read in replay.rows:
        is_tally = read.call is not None and read.call.reads_edges
        rows[read] = read.from_matrix(tally_of(read) if is_tally else _on_whole_graph(read, graph, 0, tally_of))
    if not replay.edges:
        return value.as_matrix(replay(rows, nodes, _CPU)[0]).float()
    names, relation = {one.name for one in replay.edges}, replay.relation
    edges = SampledEdges.of(
        graph, incoming=True, outgoing=False, with_features="edge_attr" in names, with_types="edge_type" in names
    )

    def over(start: int, stop: int) -> Tensor:
        block = edges.incoming(relation, np.arange(start, stop))
        given = rows | edge_tensors(replay, replace(block, target_rows=block.targets), outgoing=False, device=_CPU)
        return value.as_matrix(replay(given, nodes, _CPU)[0]).float()

    if not edges_at_once:
        return over(0, 0)
    targets = nodes[NODES if graph.schema is None or relation is None else graph.schema.relations[relation][2]]
    indptr = offsets_of(edges.degrees(relation, np.arange(targets)))
    starts = np.searchsorted(indptr, np.arange(edges_at_once, indptr[-1], edges_at_once))
    cuts, constant = np.unique([0, *starts, targets]).tolist(), over(0, 0)
    total = constant.clone()
    for start, stop in itertools.pairwise(cuts):
        part = over(start, stop)
        # Where nothing has been added yet, the part is copied, so that no rounding comes in.
        total = torch.where(total == constant, part, total + (part - constant))
    return total


def is_tally(value: Value, probe: GraphData, tallies: set[Value]) -> bool:
    """`value` gathers edges into nodes, and `tallies` are the earlier values that are."""

    def earlier(read: Value) -> Tensor:
        if read not in tallies:
            raise ValueError("It reads something that needs a hop.")
        return read.as_matrix(read.sample).cpu()

    if value.is_structural:
        with suppress(RuntimeError, IndexError, ValueError):
            return agree(value.as_matrix(value.sample), _on_whole_graph(value, probe, _PROBE_EDGES_AT_ONCE, earlier))
    return False


@dataclass(frozen=True, eq=False)
class Tally:
    """A table of the Input."""

    value: Value
    tallies: "Tallies"
    hops = 0

    @property
    def node_type(self) -> str:
        return self.value.node_type

    @property
    def width(self) -> int:
        return self.value.width

    @cached_property
    def source(self) -> FeatureSource:
        floats = sum(one.width * 2 for one in Replay([self.value]).values if one.kind is Kind.EDGES) + 8

        def earlier(read: Value) -> Tensor:
            return torch.from_numpy(self.tallies.table_of(read).source.arrays["features"])

        with torch.no_grad(), in_float32():
            rows = _on_whole_graph(self.value, self.tallies.graph, max(1, _FLOATS_AT_ONCE // floats), earlier)
        return ArrayFeatures(rows.contiguous().numpy())


class Tallies:
    """Those of one graph. Layers that count in the same way share a table, in training and in evaluation."""

    def __init__(self, graph: GraphData) -> None:
        self.graph, self._tables, self._digests = graph, dict[str, Tally](), dict[Value, str]()

    def table_of(self, value: Value) -> Tally:
        return self._tables.setdefault(self._digest(value), Tally(value, self))

    def _digest(self, value: Value) -> str:
        def described(leaf: object) -> object:
            if isinstance(leaf, Tensor):
                return leaf.tolist()
            if isinstance(leaf, EdgeCount):
                return "edges of", self._digest(leaf.value)
            return self._digest(leaf) if isinstance(leaf, Value) else leaf

        if (call := value.call) is None:
            return f"{value.name} {value.node_type} {value.relation}"
        if value not in self._digests:
            recipe = call.function, mapped(described, call.arguments), call.results.index(value)
            self._digests[value] = xxhash.xxh3_128_hexdigest(repr(recipe).encode())
        return self._digests[value]
