"""Counting a step's arithmetic and memory by running a miniature of it, so that any model has a cost."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scalegnn.algorithms.fetching import fetch
from scalegnn.algorithms.inputs import StoredFeatures
from scalegnn.algorithms.program import Program
from scalegnn.algorithms.recording.probes import copy_on_cpu, tensors_of
from scalegnn.embeddings.features import LearnedFeatures
from scalegnn.embeddings.table import EmbeddingTable
from scalegnn.graph.blocks import Block, Sample, Size, bare, whole
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import EdgeFeatures, RowSource
from scalegnn.graph.features import DTYPES, ArrayFeatures, FeatureSource, SparseFeatures
from scalegnn.graph.sets import NodeSet
from scalegnn.graph.topology import Topology
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.kernels.csr import row_of_entries
from scalegnn.kernels.ledger import Ledger, counting, hold, record
from scalegnn.options import TrainerOptions
from scalegnn.planning.typed_miniature import TypedMiniature
from scalegnn.sampling.estimates import StepSize

_PRIMES = (13, 17, 19, 23, 29, 31, 37, 41, 43)
# The largest layer of a miniature has this many rows at least, and at most this many rows and edges.
_LEAST_ROWS, _MOST_ROWS, _MOST_EDGES = 500, 8_000, 40_000
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


class _Counting(TorchDispatchMode):
    """Enters torch's own operations in the ledger."""

    def __torch_dispatch__(
        self,
        function: OpOverload,
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        out = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        if name in _PRODUCTS and args[-2].layout == torch.strided:
            record("library", *args[-2].shape, args[-1].shape[-1])
        elif name.startswith(("scatter", "index_add", "index_put")):
            record("scattered", *[x for x in args if isinstance(x, Tensor)][-1].shape)
        known = {x.untyped_storage().data_ptr() for x in _dense_tensors((args, kwargs))}
        for x in _dense_tensors(out):
            if x.untyped_storage().data_ptr() not in known:
                hold(x.untyped_storage(), x.element_size(), x.shape)
        record("operations")
        return out


def _dense_tensors(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided]


def _block(sources: int, targets: int, edges: int, *, weighted: bool, global_rows: int | None) -> Block:
    """Every source is read. There is no self-loop, since a layer that drops one would spoil the counts."""
    nodes, indptr = np.arange(targets), np.arange(targets + 1) * edges // targets
    indices = (targets + np.arange(edges)) % sources
    indices[indices == row_of_entries(indptr)] += 1
    return Block(
        indptr=indptr,
        indices=(indices % sources).astype(np.int32),
        targets=nodes,
        sources=None if global_rows else np.arange(sources),
        num_sources=global_rows or sources,
        target_rows=nodes,
        weights=np.ones(edges, np.float32) if weighted else None,
    )


def _features_like(features: FeatureSource, rows: int) -> FeatureSource:
    if isinstance(features, LearnedFeatures):
        table = EmbeddingTable(rows, features.table.shape[1], 0)
        table.values.fill_(1)  # so that it exists before the counting begins
        return LearnedFeatures(None if features.stored is None else _features_like(features.stored, rows), table)
    width, random = features.shape[1], np.random.default_rng(0)
    features = getattr(features, "stored", features)  # what streamed features will be, once they have arrived
    if isinstance(features, SparseFeatures):
        each = max(1, round(features.density * width))
        indices = random.integers(width, size=rows * each, dtype=np.int32)
        return SparseFeatures(np.arange(rows + 1) * each, indices, np.ones(rows * each, np.float32), width)
    return ArrayFeatures(np.ones((rows, width), DTYPES[features.format]))


def _rows_like(source: RowSource | None, rows: int) -> EdgeFeatures | None:
    """Copies of the first row, since integers may have to be valid codes."""
    if source is None or not source.shape[0]:
        return None
    return EdgeFeatures(source.read(np.zeros(rows, np.int64)), is_flat=source.is_flat)


def _nodes_like(nodes: NodeSet, rows: int) -> NodeSet:
    return NodeSet(_features_like(nodes.features, rows), integers=_rows_like(nodes.integer_features, rows))


class _PlainMiniature:
    def __init__(self, program: Program, size: StepSize, shrunk: Callable[[int], int]) -> None:
        self._program, self._is_whole, graph = program, size.is_whole, program.graph
        self._sizes = sizes = [Size(*map(shrunk, block)) for block in size.blocks]
        self._seeds = np.arange(min(max(1, shrunk(size.seeds)), sizes[-1].targets))
        nodes = max(sizes[0].sources, shrunk(min(size.graph_nodes, size.blocks[0].targets + size.blocks[0].edges)))
        square = _block(nodes, nodes, sizes[0].edges, weighted=graph.topology.weights is not None, global_rows=nodes)
        edges, types = len(square.indices), graph.edges.types
        self.graph = GraphData.of(
            Topology(square.indptr, square.indices, square.weights),
            _features_like(graph.features, nodes),
            name=graph.name,
            edge_features=_rows_like(graph.edge_features, edges),
            integer_features=_rows_like(graph.integer_features, nodes),
            edge_types=None if types is None else np.arange(edges) % (1 + int(types.max(initial=0))),
        )

    def sample(self, graph: GraphData) -> Sample:
        """`graph` is the one that the miniature's program samples on."""
        program, topology, sizes, seeds = self._program, graph.topology, self._sizes, self._seeds
        if program.blocks == 0:
            return Sample(blocks=(bare(seeds),))
        if self._is_whole:
            return Sample(blocks=(whole(topology, with_edge_ids=program.edges.needs_ids),) * len(sizes), rows=seeds)
        weighted = topology.weights is not None
        first = _block(*sizes[0], weighted=weighted, global_rows=graph.num_nodes if program.blocks else None)
        blocks = [first, *(_block(*block, weighted=weighted, global_rows=None) for block in sizes[1:])]
        if program.edges.needs_ids:
            blocks = [replace(one, edge_ids=np.arange(len(one.indices)) % max(1, topology.num_edges)) for one in blocks]
        return Sample(blocks=tuple(blocks), rows=None if program.blocks else seeds)


def trace_step(program: Program, options: TrainerOptions, size: StepSize, *, train: bool = True) -> Ledger:
    """The work of one step, forward and backward. Of the program's graph, only the kinds of data are used."""
    graph = program.graph
    model = program.model
    widths = {
        *(table.width for table in program.input),
        graph.num_features,
        *(length for _, _, tensor in tensors_of(model) for length in tensor.shape),
    }
    unit = next((prime for prime in _PRIMES if all(width % prime for width in widths)), _PRIMES[-1])
    rows, edges = max(block.sources for block in size.blocks), max(block.edges for block in size.blocks)
    scale = max(min(size.blocks[-1].targets / unit, rows / _LEAST_ROWS), rows / _MOST_ROWS, edges / _MOST_EDGES)
    ledger = Ledger(unit, scale) if scale > 1 else Ledger()

    def shrunk(count: int) -> int:
        return ledger.unit * max(1, round(count / ledger.scale / ledger.unit)) if count else 0

    miniature: _PlainMiniature | TypedMiniature | None = None
    if program.needs_whole_graph:  # it has no miniature
        ledger = Ledger()
    elif graph.schema is None:
        miniature = _PlainMiniature(program, size, shrunk)
    else:
        miniature = TypedMiniature(program, size, shrunk, _nodes_like)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        program = program.again(copy_on_cpu(model), miniature.graph if miniature else graph, options, train)
        program.model.train(train)
        tables = [
            table.source
            if isinstance(table, StoredFeatures)
            else ArrayFeatures(np.ones((len(program.graph.rows_of_type(table.node_type)), table.width), np.float32))
            for table in program.input
        ]
        if miniature is None:
            sample = Sample(
                blocks=(whole(graph.topology, with_edge_ids=program.edges.needs_ids),), rows=np.arange(size.seeds)
            )
        else:
            sample = miniature.sample(program.edges.graph)
        with counting(ledger), _Counting(), torch.set_grad_enabled(train):
            loss = program.forward(fetch(program, sample, tables), Stopwatch()).log_softmax(1).sum()
            if loss.requires_grad:
                loss.backward()
    return copy.deepcopy(ledger)  # so that it does not change as the miniature is dropped


def flops(ledger: Ledger) -> int:
    return math.ceil(2 * sum(ledger.counts[kind] for kind in ("dense", "library", "sparse", "scattered")))
