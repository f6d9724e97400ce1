"""Recorded calls that gather edges into nodes, made again on a block. What they read is measured on the probe."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from scalegnn.algorithms.directions import SampledEdges
from scalegnn.algorithms.recording.calls import Given, ObstacleError, Value
from scalegnn.algorithms.recording.probes import agree
from scalegnn.algorithms.recording.replay import Replay
from scalegnn.graph.blocks import Block, incoming
from scalegnn.graph.data import GraphData
from scalegnn.kernels.index_ops import rows_of
from scalegnn.kernels.sample import offsets_of
from scalegnn.sparse.tensors import to_tensor

_FAILURES = (RuntimeError, IndexError, ValueError, AssertionError)


def edge_tensors(replay: Replay, block: Block, *, outgoing: bool, device: torch.device) -> dict[Value, Tensor]:
    """The model's arguments that `replay` reads, for a block whose targets are rows `target_rows` of its sources."""

    def edge_index() -> Tensor:
        targets = block.target_rows[rows_of(block.indptr, len(block.indices))]
        ends = [to_tensor(block.indices).long(), to_tensor(targets).long()]
        return torch.stack(ends[::-1] if outgoing else ends).to(device)

    def tensor(name: str) -> Tensor:
        if name == "edge_index":
            return block.derived(("edge_index", outgoing), edge_index)
        array = block.weights if name == "edge_weight" else block.edge_features
        assert array is not None
        return to_tensor(array).to(device)

    return {value: tensor(value.name) for value in replay.edges}


@dataclass(frozen=True, kw_only=True)
class Gathering:
    """Makes `value`, with one hop of edges. It is the code of a layer without a kernel."""

    value: Value
    outgoing: bool = False  # it reads the edges that leave a node
    of_targets: tuple[Value, ...] = ()  # rows that it reads only for the nodes that it computes
    is_sum: bool = False  # its result is a constant plus a term for each edge

    @cached_property
    def aggregation(self) -> tuple[pyg.Aggregation, Value, Value] | None:
        """If it ends with one of PyG's aggregations: that, its messages, and the node that each goes to."""
        call = self.value.call
        assert call is not None
        args, kwargs = call.arguments
        is_usual = kwargs.get("ptr") is None and kwargs.get("dim_size") is Given.NODES and len(args) == 1
        if not (isinstance(call.module, pyg.Aggregation) and is_usual and len(call.reads) == 2):
            return None
        messages, index = args[0], kwargs.get("index")
        if isinstance(messages, Value) and isinstance(index, Value) and messages.edge_axis == 0:
            return call.module, messages, index
        return None

    @cached_property
    def replay(self) -> Replay:
        return Replay([self.value] if self.aggregation is None else self.aggregation[1:])

    @property
    def of_sources(self) -> list[Value]:
        return [value for value in self.replay.rows if value not in self.of_targets]

    def replayed(
        self, replay: Replay, rows: Mapping[Value, Tensor], block: Block, device: torch.device
    ) -> list[Tensor]:
        """The block is local, and taken for a square graph. `rows` are matrices for its sources or its targets."""
        given = edge_tensors(replay, block, outgoing=self.outgoing, device=device)
        for value in replay.rows:
            missing = block.num_sources - len(rows[value])
            given[value] = value.from_matrix(F.pad(rows[value], (0, 0, 0, missing)) if missing else rows[value])
        return replay(given, block.num_sources, device, len(block.targets))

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
    rows = {value: value.as_matrix(value.sample)[nodes] for value in gathering.replay.rows}
    rows |= {value: rows[value][: len(block.targets)] for value in gathering.of_targets}
    # This is checked here because on a GPU, an index that is out of range would end the process.
    if (
        gathering.aggregation
        and (gathering.replayed(gathering.replay, rows, block, device)[1] >= len(block.targets)).any()
    ):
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


def measured(value: Value, probe: GraphData) -> Gathering:
    """Find the direction in which one hop gives the recorded rows, and what it needs only of its targets."""
    assert value.call is not None
    nodes = probe.num_nodes
    # Many targets; the hub; one with a self-loop and one without; and one that may have no edge.
    chosen = [np.arange(nodes - 1, 0, -3), *np.array([[0], [3], [nodes // 2], [nodes - 2]])]
    for outgoing in (False, True):
        edges = SampledEdges.of(probe, incoming=False, outgoing=outgoing, with_features=True)
        blocks = [edges.attached(incoming(edges.graph.topology, some, with_edge_ids=True)) for some in chosen]
        if _is_exact(gathering := Gathering(value=value, outgoing=outgoing), blocks):
            own = [one for one in gathering.replay.rows if _is_exact(replace(gathering, of_targets=(one,)), blocks[:1])]
            if not _is_exact(replace(gathering, of_targets=tuple(own)), blocks[:2]):
                own = []
            return replace(gathering, of_targets=tuple(own), is_sum=_is_sum(gathering, blocks[0]))
    raise ObstacleError("needs more than each node's incoming edges, or its outgoing ones", value.call.place)
