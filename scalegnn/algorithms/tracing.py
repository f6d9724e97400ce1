"""Counting a step's arithmetic and memory by running a miniature of it, so that any model has a cost."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scalegnn.algorithms.executors import Executor, sources_of
from scalegnn.algorithms.stage import Size
from scalegnn.graph.batch import Block, Sample, bare, whole
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import DTYPES, ArrayFeatures, FeatureSource, SparseFeatures
from scalegnn.graph.topology import Topology
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.kernels.csr import row_of_entries
from scalegnn.kernels.ledger import Ledger, counting, hold, record

_PRIMES = (13, 17, 19, 23, 29, 31, 37, 41, 43)
# The largest layer of a miniature has this many rows at least, and at most this many rows and edges.
_LEAST_ROWS, _MOST_ROWS, _MOST_EDGES = 500, 8_000, 40_000
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


@dataclass(frozen=True)
class StepSize:
    """One step's blocks, the input layer's first. Only the sources that a block reads are counted."""

    blocks: tuple[Size, ...]
    seeds: int
    graph_nodes: int

    @classmethod
    def of(cls, samples: Sequence[Sample], graph_nodes: int) -> "StepSize":
        """The mean of `samples`."""

        def size(block: Block) -> Size:
            complete = block.sources is not None or len(block.targets) == graph_nodes
            return block.size if complete else block.local()[0].size

        blocks = np.mean([[size(block) for block in sample.blocks] for sample in samples], axis=0).round()
        seeds = round(float(np.mean([len(sample.seeds) for sample in samples])))
        return cls(tuple((int(a), int(b), int(c)) for a, b, c in blocks), seeds, graph_nodes)

    @property
    def is_whole(self) -> bool:
        return all(targets == self.graph_nodes and edges for _, targets, edges in self.blocks)


class _Counting(TorchDispatchMode):
    """Enters torch's own operations in the ledger."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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


def _dense_tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided]


def _block(sources: int, targets: int, edges: int, *, weighted: bool, global_rows: int | None) -> Block:
    """Every source is read. There is no self-loop, since a layer that drops one would spoil the counts."""
    nodes, indptr = np.arange(targets), np.arange(targets + 1) * edges // targets
    indices = (targets + np.arange(edges)) % sources
    return Block(
        indptr=indptr,
        indices=((indices + (indices == row_of_entries(indptr))) % sources).astype(np.int32),
        targets=nodes,
        sources=None if global_rows else np.arange(sources),
        num_sources=global_rows or sources,
        own=nodes,
        weights=np.ones(edges, np.float32) if weighted else None,
    )


def _features_like(features: FeatureSource, rows: int) -> FeatureSource:
    width, random = features.shape[1], np.random.default_rng(0)
    features = getattr(features, "stored", features)  # what streamed features will be, once they have arrived
    if isinstance(features, SparseFeatures):
        each = max(1, round(features.density * width))
        indices = random.integers(width, size=rows * each, dtype=np.int32)
        return SparseFeatures(np.arange(rows + 1) * each, indices, np.ones(rows * each, np.float32), width)
    return ArrayFeatures(np.ones((rows, width), DTYPES[features.format]))


def trace_step(
    model: nn.Module,
    graph: GraphData,
    size: StepSize,
    make: Callable[[nn.Module, GraphData], Executor],
    *,
    train: bool = True,
) -> Ledger:
    """The work of one step, forward and backward. Of `graph`, only the kinds of features and edges are used."""
    widths = {graph.num_features, *(length for parameter in model.parameters() for length in parameter.shape)}
    unit = next((prime for prime in _PRIMES if all(width % prime for width in widths)), _PRIMES[-1])
    rows, edges = max(block[0] for block in size.blocks), max(block[2] for block in size.blocks)
    scale = max(min(size.blocks[-1][1] / unit, rows / _LEAST_ROWS), rows / _MOST_ROWS, edges / _MOST_EDGES)
    ledger = Ledger(unit, scale) if scale > 1 else Ledger()

    def shrunk(count: int) -> int:
        return ledger.unit * max(count > 0, round(count / ledger.scale / ledger.unit))

    weighted, sizes = graph.topology.weights is not None, [tuple(map(shrunk, block)) for block in size.blocks]
    nodes = max(sizes[0][0], shrunk(min(size.graph_nodes, sum(size.blocks[0][1:]))))
    square = _block(nodes, nodes, sizes[0][2], weighted=weighted, global_rows=nodes)
    topology = Topology(square.indptr, square.indices, square.weights)
    small = GraphData.of(topology, _features_like(graph.features, nodes), None, [], name=graph.name)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        executor = make(copy.deepcopy(model).cpu(), small).train(train)
        if executor.tables is not None:
            propagated = ArrayFeatures(np.ones(small.features.shape, np.float32))
            executor.tables.sources = tuple(propagated if hop else small.features for hop in executor.tables.hops)
        seeds = np.arange(min(max(1, shrunk(size.seeds)), sizes[-1][1]))
        if executor.blocks == 0:
            sample = Sample(blocks=(bare(seeds),))
        elif size.is_whole:
            sample = Sample(blocks=(whole(topology),) * len(sizes), rows=seeds)
        else:
            rest = [_block(*block, weighted=weighted, global_rows=None) for block in sizes[1:]]
            first = _block(*sizes[0], weighted=weighted, global_rows=nodes if executor.blocks else None)
            sample = Sample(blocks=(first, *rest), rows=None if executor.blocks else seeds)
        with counting(ledger), _Counting(), torch.set_grad_enabled(train):
            loss = executor(executor.fetch(sample, sources_of(executor, small)), Stopwatch()).log_softmax(1).sum()
            if loss.requires_grad:
                loss.backward()
    return copy.deepcopy(ledger)  # so that it does not change as the miniature is dropped


def flops(ledger: Ledger) -> int:
    return math.ceil(2 * sum(ledger.counts[kind] for kind in ("dense", "library", "sparse", "scattered")))
