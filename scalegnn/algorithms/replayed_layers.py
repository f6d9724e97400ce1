"""Graph layers made of recorded calls. One that only adds up weighted rows gets the fused product all the same."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch import Tensor

from scalegnn.algorithms.gathering import Gathering
from scalegnn.algorithms.linear_layers import Hop
from scalegnn.algorithms.nonlinear_layers import Largest
from scalegnn.algorithms.recording.calls import Kind, Unopened, Value
from scalegnn.algorithms.recording.recorder import PRODUCTS
from scalegnn.algorithms.recording.replay import Replay
from scalegnn.algorithms.stage import LayerContext, LayerKernel, Stage, widest
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.data import GraphData
from scalegnn.graph.typed import relation_topology
from scalegnn.kernels.csr import group
from scalegnn.kernels.index_ops import is_tensor
from scalegnn.sparse.matrix import Matrix, Rows, as_tensor, multiply, select_rows
from scalegnn.sparse.representations import Representation
from scalegnn.sparse.tensors import to_tensor

# A `message` is not looked into, so it is taken to hold this many rows of its layer's widest for each edge.
_HIDDEN_MESSAGES = 4


def _is_plain_maximum(gathering: Gathering, probe: GraphData) -> bool:
    """Whether it takes the maximum of its sources' rows as they are, over the graph's own edges."""
    if gathering.aggregation is None or not all(call.has_gradient for call in gathering.replay.calls):
        return False
    aggregation, messages, receivers = gathering.aggregation
    if type(aggregation) is not pyg.MaxAggregation or not (picked := _gathered(messages)):
        return False
    is_only_input = gathering.replay.rows == gathering.of_sources == [picked[0]]
    return is_only_input and _are_the_graphs(picked[1], receivers, probe, outgoing=gathering.outgoing)


def _are_the_graphs(senders: Value, receivers: Value, probe: GraphData, *, outgoing: bool) -> bool:
    made_of = Replay([senders, receivers])
    if made_of.rows or {one.name for one in made_of.edges} != {"edge_index"} or made_of.parameters:
        return False  # a choice by values may keep all of the probe's edges by chance
    ends = [senders.sample.cpu().numpy(), receivers.sample.cpu().numpy()]
    if probe.schema is not None and senders.relation is None:
        return False
    topology = probe.topology if senders.relation is None else relation_topology(probe, senders.relation)
    return np.array_equal(ends[::-1] if outgoing else ends, topology.edge_index())


@dataclass(frozen=True)
class _WeightedSum:
    """For each node, the sum or mean of `weights * x[senders]` over the edges whose `receivers` name it."""

    x: Value
    senders: Value
    receivers: Value
    weights: Value | None
    mean: bool

    @classmethod
    def of(cls, gathering: Gathering) -> "_WeightedSum | None":
        if gathering.aggregation is None or not all(call.has_gradient for call in gathering.replay.calls):
            return None
        (aggregation, messages, receivers), weights = gathering.aggregation, None
        if messages.call is not None and messages.call.name in PRODUCTS and len(messages.call.reads) == 2:
            weights, messages = sorted(
                messages.call.reads, key=lambda value: (_gathered(value) is not None, value.width)
            )
            if weights.width != 1 or weights.edge_axis != 0 or weights.sample.dim() != 2:
                return None
        if type(aggregation) not in (pyg.SumAggregation, pyg.MeanAggregation) or not (picked := _gathered(messages)):
            return None
        return cls(*picked, receivers, weights, type(aggregation) is pyg.MeanAggregation)

    def is_over_the_graphs_edges(self, probe: GraphData, *, outgoing: bool) -> bool:
        has_own_weights = self.weights is not None and self.weights.name != "edge_weight"
        return not has_own_weights and _are_the_graphs(self.senders, self.receivers, probe, outgoing=outgoing)


def _gathered(value: Value) -> tuple[Value, Value] | None:
    """x and index, if the value is x[index]."""
    call = value.call
    if call is None or call.name not in ("index_select", "__getitem__") or len(call.reads) != 2:
        return None
    x, index = call.reads
    is_matrix = x.kind is Kind.ROWS and x.is_matrix and x.sample.dtype == torch.float32
    return (x, index) if is_matrix and value.sample.shape == (*index.sample.shape, x.width) else None


_Run = Callable[[dict[Value, Tensor], Block, torch.device], Tensor]


@dataclass(frozen=True, kw_only=True)
class Replayed:
    """Runs recorded calls on a block's own nodes."""

    gathering: Gathering
    run: _Run
    device: Callable[[], torch.device]
    edge_width: int
    fused: bool
    scales_up: bool  # what sampled edges add is scaled to stand for all, since the model divides by true degrees

    @property
    def complexity(self) -> tuple[str, str]:
        return "L (m H + n H^2)", "L (m + n H)" if self.fused else "L (m + n) H"

    def _propagate(self, z: tuple[Rows, ...], block: Block) -> Tensor:
        (block, nodes), sources = block.derived("local", block.local), self.gathering.of_sources
        rows = {value: select_rows(x, nodes) for value, x in zip(sources, z, strict=False)}
        rows |= dict(zip(self.gathering.of_targets, map(as_tensor, z[len(sources) :]), strict=True))
        out = self.run(rows, block, self.device())
        if not self.scales_up or block.scale is None:
            return out
        alone = replace(block.with_edges(0 * block.indptr, block.target_rows[:0]), num_sources=len(out))
        constant = self.run({value: x[: len(out)] for value, x in rows.items()}, alone, out.device)
        return torch.addcmul(constant, out - constant, to_tensor(block.scale)[:, None])

    def projects(self, size: Size) -> bool:
        return False

    def stage(self, size: Size) -> Stage:
        return Stage(propagate=self._propagate, edge_width=self.edge_width)


def _adding_up(
    block: Block, receivers: Tensor, senders: Tensor | None, weights: Tensor | None, *, mean: bool
) -> tuple[Matrix, Tensor]:
    """The matrix that adds up each target's rows, and its values. Without `senders`, there is a row for each edge."""
    targets, device = len(block.targets), receivers.device
    if is_tensor(block.indptr):
        receivers, order = receivers.sort(stable=True)
        indptr = torch.searchsorted(receivers, torch.arange(targets + 1, device=device))
    else:
        indptr, order = map(torch.from_numpy, group(receivers.cpu().numpy(), targets))
    counts = indptr.diff()
    values = torch.ones(len(order), device=device) if weights is None else weights.flatten()[order].float()
    if mean:
        values = values / counts.repeat_interleave(counts, output_size=len(order))
    indices, columns = (order, len(order)) if senders is None else (senders[order], block.num_sources)
    arrays = [indptr, indices.int(), values.detach()]
    return Matrix(*(arrays if is_tensor(block.indptr) else [one.numpy() for one in arrays]), columns), values  # type: ignore[call-arg]


def _fused(gathering: Gathering, found: _WeightedSum, representation: Representation) -> tuple[_Run, Replay]:
    replay = Replay([found.senders, found.receivers, *([found.weights] if found.weights else [])])

    def run(rows: dict[Value, Tensor], block: Block, device: torch.device) -> Tensor:
        senders, receivers, *weights = gathering.replayed(replay, rows, block, device)
        matrix, values = _adding_up(block, receivers, senders, next(iter(weights), None), mean=found.mean)
        return representation.multiply(matrix, rows[found.x], values if values.requires_grad else None)

    return run, replay


def _with_own_messages(gathering: Gathering) -> _Run:
    """On the CPU our product takes their sum or mean: PyG's scatter writes several fresh tensors of their size."""
    if gathering.aggregation is None:
        return gathering
    kind, messages = type(gathering.aggregation[0]), gathering.aggregation[1].sample
    if kind not in (pyg.SumAggregation, pyg.MeanAggregation) or messages.dtype != torch.float32:
        return gathering

    def run(rows: dict[Value, Tensor], block: Block, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return gathering(rows, block, device)
        messages, receivers = gathering.replayed(gathering.replay, rows, block, device)
        matrix = _adding_up(block, receivers, None, None, mean=kind is pyg.MeanAggregation)[0]
        return multiply(matrix, messages.float().reshape(len(messages), gathering.value.width))

    return run


def kernel_of(
    gathering: Gathering,
    probe: GraphData,
    context: LayerContext,
    device: Callable[[], torch.device],
    *,
    scales_up: bool,
) -> LayerKernel:
    """With `scales_up`, the model also reads the whole graph's degrees."""
    if context.representation.fused and _is_plain_maximum(gathering, probe):
        return Largest()
    scales_up, found = scales_up and gathering.is_sum, _WeightedSum.of(gathering)
    is_plain = found is not None and found.is_over_the_graphs_edges(probe, outgoing=gathering.outgoing)
    if found is not None and found.x not in gathering.of_sources:
        found = None
    if found and is_plain and not scales_up and gathering.replay.rows == [found.x]:
        return Hop.of_neighbours(context, mean=found.mean, weighted=found.weights is not None)
    if found is None:
        run, replay = _with_own_messages(gathering), gathering.replay
    else:
        run, replay = _fused(gathering, found, context.representation)
    # For each edge: its share of the sources' rows, and every tensor of the calls, in floats.
    floats = sum(value.width for value in gathering.replay.rows) + 8
    floats += sum(value.width * value.sample.element_size() // 4 for value in replay.values)
    unopened = [call.function.module for call in replay.calls if isinstance(call.function, Unopened)]
    floats += gathering.value.width + sum(_HIDDEN_MESSAGES * widest(module) for module in unopened)
    return Replayed(
        gathering=gathering, run=run, device=device, edge_width=floats, fused=found is not None, scales_up=scales_up
    )
