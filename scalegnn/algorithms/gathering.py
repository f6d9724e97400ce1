"""Recorded calls that gather edges into nodes, made again on a block. What they read is measured on the probe."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from scalegnn.algorithms.directions import SampledEdges
from scalegnn.algorithms.recording.calls import Kind, NodeCount, ObstacleError, Unopened, Value
from scalegnn.algorithms.recording.probes import agree
from scalegnn.algorithms.recording.replay import Replay
from scalegnn.graph.blocks import Block
from scalegnn.graph.data import GraphData
from scalegnn.graph.sets import NODES
from scalegnn.kernels.index_ops import rows_of
from scalegnn.kernels.sample import offsets_of
from scalegnn.sparse.tensors import to_tensor

_FAILURES = (RuntimeError, LookupError, ValueError, AssertionError)


def edge_tensors(replay: Replay, block: Block, *, outgoing: bool, device: torch.device) -> dict[Value, Tensor]:
    """The model's arguments that `replay` reads, for a block whose targets are rows `target_rows` of its sources."""

    def edge_index() -> Tensor:
        targets = block.target_rows[rows_of(block.indptr, len(block.indices))]
        ends = [to_tensor(block.indices).long(), to_tensor(targets).long()]
        return torch.stack(ends[::-1] if outgoing else ends).to(device)

    def tensor(name: str) -> Tensor:
        if name == "edge_index":
            return block.derived(("edge_index", outgoing), edge_index)
        array = {"edge_weight": block.weights, "edge_attr": block.edge_features, "edge_type": block.edge_types}[name]
        assert array is not None
        return to_tensor(array).to(device, torch.int64 if name == "edge_type" else None)

    return {value: tensor(value.name) for value in replay.edges}


@dataclass(frozen=True, kw_only=True)
class Gathering:
    """Makes `value`, with one hop of edges. It is the code of a layer without a kernel."""

    value: Value
    outgoing: bool = False  # it reads the edges that leave a node
    relation: int | None = None  # in a typed graph, as the blocks number it
    source_type: str = NODES
    of_targets: tuple[Value, ...] = ()  # rows that it reads only for the nodes that it computes
    is_sum: bool = False  # its result is a constant plus a term for each edge

    @cached_property
    def aggregation(self) -> tuple[pyg.Aggregation, Value, Value] | None:
        """If it ends with one of PyG's aggregations: that, its messages, and the node that each goes to."""
        call = self.value.call
        assert call is not None
        args, kwargs = call.arguments
        is_usual = kwargs.get("ptr") is None and isinstance(kwargs.get("dim_size"), NodeCount) and len(args) == 1
        if not (isinstance(call.module, pyg.Aggregation) and is_usual and len(call.reads) == 2):
            return None
        messages, index = args[0], kwargs.get("index")
        if isinstance(messages, Value) and isinstance(index, Value) and messages.edge_axis == 0:
            return call.module, messages, index
        return None

    @cached_property
    def replay(self) -> Replay:
        return Replay([self.value] if self.aggregation is None else self.aggregation[1:])

    @cached_property
    def receivers(self) -> Replay:
        """Makes the indices that say which node each message goes to."""
        if self.aggregation is not None:
            return Replay(self.aggregation[2:])
        call = self.value.call
        assert call is not None
        reads = [] if isinstance(call.function, Unopened) else call.reads  # a whole layer takes both ends of the edges
        return Replay([one for one in reads if one.holds_ids and one.edge_axis is not None])

    @property
    def of_sources(self) -> list[Value]:
        return [value for value in self.replay.rows if value not in self.of_targets]

    def replayed(
        self, replay: Replay, rows: Mapping[Value, Tensor], block: Block, device: torch.device
    ) -> list[Tensor]:
        """The block is local, and within one type taken for a square graph. `rows` are for its sources or targets."""
        given = edge_tensors(replay, block, outgoing=self.outgoing, device=device)
        nodes = {self.value.node_type: len(block.targets), self.source_type: block.num_sources}
        for value in replay.rows:
            missing = nodes[value.node_type] - len(rows[value])
            given[value] = value.from_matrix(F.pad(rows[value], (0, 0, 0, missing)) if missing else rows[value])
        return replay(given, nodes, device, len(block.targets))

    def __call__(self, rows: Mapping[Value, Tensor], block: Block, device: torch.device) -> Tensor:
        """[targets, width]"""
        targets, results = len(block.targets), self.replayed(self.replay, rows, block, device)
        if self.aggregation is None:
            return self.value.as_matrix(results[0])[:targets]
        messages, index = results
        dim = self.value.call.arguments[1]["dim"]  # type: ignore[union-attr]
        return self.value.as_matrix(self.aggregation[0](messages.float(), index, dim_size=targets, dim=dim))


def _on_probe(gathering: Gathering, block: Block) -> Tensor:
    block, nodes = block.local()
    device = gathering.value.sample.device
    rows = {value: value.as_matrix(value.sample)[nodes] for value in gathering.of_sources}
    for value in gathering.of_targets:
        rows[value] = own = value.as_matrix(value.sample)[block.targets]
        if not block.is_bipartite and own.is_floating_point():  # NaN shows a read even if it is multiplied by 0
            rows[value] = F.pad(own, (0, 0, 0, len(nodes) - len(own)), value=torch.nan)
    # The result would not show this if the probe's messages are all zero. And on a GPU, an index that is out of range
    # would end the process.
    if any((ids >= len(block.targets)).any() for ids in gathering.replayed(gathering.receivers, rows, block, device)):
        raise IndexError("It sends messages to nodes that are no targets.")
    return gathering(rows, block, device)


def _is_exact(gathering: Gathering, blocks: list[Block]) -> bool:
    expected = gathering.value.as_matrix(gathering.value.sample)
    with suppress(*_FAILURES):
        found = torch.cat([_on_probe(gathering, block) for block in blocks])
        return agree(expected[np.concatenate([block.targets for block in blocks])], found)
    return False


def _is_sum(gathering: Gathering, block: Block) -> bool:
    def on(is_kept: np.ndarray) -> Tensor:
        return _on_probe(gathering, block.with_edges(offsets_of(is_kept)[block.indptr], np.flatnonzero(is_kept)))

    places = np.arange(len(block.indices))
    with suppress(*_FAILURES):
        return agree(on(places >= 0) + on(places < 0), on(places % 2 == 0) + on(places % 2 == 1))
    return False


def _candidates(value: Value, probe: GraphData) -> Iterator[Gathering]:
    """Along the edges, and against them. In a typed graph, only those that end in the value's type."""
    if (schema := probe.schema) is None:
        yield from (Gathering(value=value), Gathering(value=value, outgoing=True))
    elif (number := (replay := Gathering(value=value).replay).relation) is not None:
        for outgoing, (source, _, target) in (
            (False, schema.relations[number]),
            (True, schema.relations[number][::-1]),
        ):
            if target == value.node_type and {one.node_type for one in replay.rows} <= {source, target}:
                own = tuple(one for one in replay.rows if one.node_type != source)
                relation = number + len(schema.relations) if outgoing else number
                yield Gathering(value=value, outgoing=outgoing, relation=relation, source_type=source, of_targets=own)


def check_shared_dropout(gatherings: Collection[Gathering]) -> None:
    """Each gathering draws its own dropout. So a sum of dropped weights would not fit the messages that it divides."""
    drawn = {
        one: {value for value in one.replay.values if value.is_random and value.kind is Kind.EDGES}
        for one in gatherings
    }
    for gathering, values in drawn.items():
        uses = [call for call in gathering.replay.calls if not values.isdisjoint(call.reads)]
        if any(not (read.is_random or read.is_structural) for call in uses for read in call.reads):
            continue  # they weigh messages
        for other, theirs in drawn.items():
            if other is not gathering and (shared := values & theirs):
                first = min(shared, key=lambda value: value.number).call
                assert first is not None
                raise ObstacleError("drops edges at random, and then normalises by those that are left", first.place)


def measured(value: Value, probe: GraphData) -> Gathering:
    """Find the direction in which one hop gives the recorded rows, and what it needs only of its targets."""
    assert value.call is not None
    if any(one.kind is Kind.EDGES and not one.sample.numel() for one in Replay([value]).values):
        raise ObstacleError("picks out edges of which a small graph has none, so it cannot be tried", value.call.place)
    nodes = len(probe.rows_of_type(value.node_type))
    # Many targets; the hub; one with a self-loop and one without; and one that may have no edge.
    chosen = [np.arange(nodes - 1, 0, -3), *np.array([[0], [3], [nodes // 2], [nodes - 2]])]
    for gathering in _candidates(value, probe):
        edges = SampledEdges.of(probe, incoming=False, outgoing=gathering.outgoing, with_features=True, with_types=True)
        blocks = [edges.incoming(gathering.relation, some) for some in chosen]
        if not _is_exact(gathering, blocks):
            continue
        if gathering.source_type == value.node_type:
            own = [one for one in gathering.replay.rows if _is_exact(replace(gathering, of_targets=(one,)), blocks[:1])]
            if _is_exact(sparing := replace(gathering, of_targets=tuple(own)), blocks[:2]):
                return replace(sparing, is_sum=_is_sum(gathering, blocks[0]))
        return replace(gathering, is_sum=_is_sum(gathering, blocks[0]))
    edges_of = "" if probe.schema is None else " of one relation"
    raise ObstacleError(f"needs more than each node's incoming edges{edges_of}, or its outgoing ones", value.call.place)
