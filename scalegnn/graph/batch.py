"""What a sampler hands to a model: a Batch of Blocks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from scalegnn.graph.features import FeatureSource
from scalegnn.graph.topology import Topology
from scalegnn.kernels.either import Array, arange, cast, full, lengths, rows_of
from scalegnn.kernels.sample import relabel, sample_rows, take

if TYPE_CHECKING:
    import torch

_Derived = TypeVar("_Derived")


@dataclass(frozen=True, eq=False, kw_only=True)
class Block:
    """One layer's edges: a CSR by target, whose `indices` are rows of the layer's input.

    Node 7 receives from 3 and 9, and node 3 from 7:

        local   sources [7, 3, 9]  targets [7, 3]  own [0, 1]  indptr [0, 2, 3]  indices [1, 2, 0]
        global  sources None       targets [7, 3]  own [7, 3]  indptr [0, 2, 3]  indices [3, 9, 7]

    A global block reads straight from an array of all nodes, so that its sources are never gathered. A block's
    arrays are all NumPy's, or all tensors on one device.
    """

    indptr: Array
    indices: Array
    targets: Array  # the node of each output row
    sources: Array | None  # the node of each input row; None: row i is node i
    num_sources: int
    own: Array  # each target's own input row
    weights: Array | None = None  # the graph's weight of each edge
    scale: Array | None = None  # each target's edges in the graph over its edges here; None: 1
    # If its edges were not equally likely, the chance of each. GCN divides by it, in place of using `scale`.
    chances: Array | None = None
    unbiased_mean: bool = False  # and so does a mean
    counted: bool = False  # as in a coarse graph, a weight counts edges, so a mean is weighted too
    targets_repeat: bool = False  # as in separate subgraphs that hold the same node
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def size(self) -> tuple[int, int, int]:
        """(sources, targets, edges)"""
        return self.num_sources, len(self.targets), len(self.indices)

    def derived(self, key: Hashable, make: Callable[[], _Derived]) -> _Derived:
        """Compute something once for this block, which full-graph training meets at every layer and step."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def local(self) -> "tuple[Block, np.ndarray]":
        """This block with only the input rows that it reads, targets first; and those rows."""
        rows, indices = relabel(self.own, self.indices, self.num_sources)
        if self.targets_repeat:  # a self-loop must point at its own row, and not at the node's first
            ends = cast(rows_of(self.indptr, len(indices)), indices.dtype)
            indices = indices + (self.indices == take(self.own, ends)) * (ends - indices)
        sources = rows if self.sources is None else self.sources[rows]
        own = arange(len(self.targets), rows)
        return replace(self, indices=indices, sources=sources, num_sources=len(rows), own=own), rows

    def narrowed(self, rows: Array) -> "Block":
        """The same input, and only these output rows."""
        indptr, places, _ = sample_rows(self.indptr, rows, -1, 0)
        of_edges = {name: getattr(self, name) for name in ("indices", "weights", "chances")}
        of_rows = {name: getattr(self, name) for name in ("targets", "own", "scale")}
        return replace(
            self,
            indptr=indptr,
            **{name: take(array, places) for name, array in of_edges.items() if array is not None},
            **{name: take(array, rows) for name, array in of_rows.items() if array is not None},
        )


def chosen_block(
    topology: Topology,
    targets: np.ndarray,
    indptr: np.ndarray,
    positions: np.ndarray,
    degrees: np.ndarray,
    chances: np.ndarray | None = None,
) -> Block:
    """The global block of the edges at `positions`, which a kernel chose from the `degrees` of each target."""
    complete = len(positions) == int(degrees.sum())
    indices, weights = topology.at(positions)
    return Block(
        indptr=indptr,
        indices=indices,
        targets=targets,
        sources=None,
        num_sources=topology.num_nodes,
        own=targets,
        weights=weights,
        scale=None if complete else cast(degrees / lengths(indptr).clip(min=1), np.float32),
        chances=chances,
    )


def incoming(topology: Topology, targets: np.ndarray, fanout: int = -1, key: int = 0) -> Block:
    """The global block of up to `fanout` incoming edges (-1: all) of each of `targets`."""
    return chosen_block(topology, targets, *sample_rows(topology.indptr, targets, fanout, key))


def bare(nodes: np.ndarray) -> Block:
    """The block of a layer that looks at no neighbour."""
    rows, indptr = arange(len(nodes), nodes), cast(full(len(nodes) + 1, 0, nodes), np.int64)
    return Block(indptr=indptr, indices=rows[:0], targets=nodes, sources=nodes, num_sources=len(nodes), own=rows)


def whole(topology: Topology) -> Block:
    """The whole graph as a block, without copying its edges."""
    nodes = arange(topology.num_nodes, topology.indptr)
    return Block(**vars(topology), targets=nodes, sources=None, num_sources=len(nodes), own=nodes)


@dataclass(frozen=True, eq=False)
class Window:
    """Some of a graph's nodes and the edges among them. Its node i is the graph's row `rows[i]`."""

    topology: Topology
    features: FeatureSource
    rows: np.ndarray
    first: int  # the nodes before this one are there only as neighbours
    whole_indptr: np.ndarray

    def _lost(self, nodes: np.ndarray) -> np.ndarray:
        """Each node's edges in the graph over its edges here."""
        whole = self.whole_indptr[self.rows[nodes] + 1] - self.whole_indptr[self.rows[nodes]]
        return (whole.clip(min=1) / self.topology.degrees(nodes).clip(min=1)).astype(np.float32)

    def share_of_edges(self) -> float:
        rows, indptr = self.rows[self.first :], self.topology.indptr
        whole = int((self.whole_indptr[rows + 1] - self.whole_indptr[rows]).sum())
        return int(indptr[-1] - indptr[self.first]) / whole if whole else 1.0

    def in_graph(self, block: Block) -> Block:
        """A block that was sampled here, with the graph's rows for its nodes. Its input rows stay as they are."""
        lost = self._lost(block.targets)
        return replace(
            block,
            targets=self.rows[block.targets],
            sources=self.rows if block.sources is None else self.rows[block.sources],
            scale=lost if block.scale is None else lost * block.scale,
            chances=None if block.chances is None else block.chances / np.repeat(lost, lengths(block.indptr)),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """A sampler's result: indices only. The input layer's block comes first.

    A model that takes a whole subgraph gets one square block, and one that needs no edges a `bare` one.
    """

    blocks: tuple[Block, ...]
    rows: Array | None = None  # the seeds among the last block's targets; None: all of them
    loss_weights: np.ndarray | None = None  # float32, for each seed
    is_subgraph: bool = False
    window: Window | None = None  # if the blocks hold its nodes, and not the graph's

    @property
    def seeds(self) -> np.ndarray:
        targets = self.blocks[-1].targets
        seeds = targets if self.rows is None else take(targets, self.rows)
        return seeds if self.window is None else self.window.rows[seeds]

    def part(self, number: int, parts: int) -> "Sample":
        """One of `parts` runs of the seeds, with just the rows that they need, so that their outputs are the same.

        How far a subgraph's model looks is not known, so each part keeps all of that.
        """
        if parts == 1:
            return self
        every = arange(len(self.blocks[-1].targets), self.blocks[-1].targets) if self.rows is None else self.rows
        run = slice(len(every) * number // parts, len(every) * (number + 1) // parts)
        rows, weights = every[run], None if self.loss_weights is None else self.loss_weights[run]
        if self.is_subgraph:
            return replace(self, rows=rows, loss_weights=weights)
        blocks: list[Block] = []
        for block in reversed(self.blocks):
            blocks.insert(0, block.narrowed(rows))
            if len(blocks) < len(self.blocks) or block.sources is not None:
                blocks[0], rows = blocks[0].local()
        return Sample(blocks=tuple(blocks), loss_weights=weights, window=self.window)


@dataclass(frozen=True, eq=False, kw_only=True)
class Inputs:
    """A sample with its features, as an executor takes it."""

    blocks: tuple[Block, ...]
    x: tuple[Any, ...]  # what the input layer takes
    size: tuple[int, int, int]  # the input layer's, to choose its order of products by
    rows: Array | None


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's work. `seeds` (int64 [n]) are the nodes to predict, and `y` their labels.

    `seeds` is on the CPU, and the others are on the Trainer's device.
    `y` is int64 [n] for classes, and float32 [n, targets] otherwise, with NaN for a missing target.
    `weight` is None, or float32 [n]: multiply each seed's loss by it before taking the mean.
    """

    seeds: "torch.Tensor"
    y: "torch.Tensor"
    weight: "torch.Tensor | None"
    _sample: Sample = field(repr=False)
    _mass: float = field(repr=False)  # what its loss is a mean over
    _inputs: Inputs | None = field(repr=False)  # if they were fetched ahead
    _maker: object = field(repr=False)  # its ids are checked against that one's graph only
    _soft: Any = field(default=None, repr=False)  # on a coarse graph, the label distributions that the loss takes
    _key: int = field(default=0, repr=False)  # of its step's random numbers
    _share: float = field(default=1.0, repr=False)  # its mass over the mean of all ranks'
