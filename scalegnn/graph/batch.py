"""What a sampler hands to a model: a Batch of Blocks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from scalegnn.graph.topology import Topology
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

    A global block reads straight from an array of all nodes, so that its sources are never gathered.
    """

    indptr: np.ndarray
    indices: np.ndarray
    targets: np.ndarray  # the node of each output row
    sources: np.ndarray | None  # the node of each input row; None: row i is node i
    num_sources: int
    own: np.ndarray  # each target's own input row
    weights: np.ndarray | None = None  # the graph's weight of each edge
    scale: np.ndarray | None = None  # each target's edges in the graph over its edges here; None: 1
    # If its edges were not equally likely, the chance of each. GCN divides by it, in place of using `scale`.
    chances: np.ndarray | None = None
    unbiased_mean: bool = False  # and so does a mean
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
        sources = rows if self.sources is None else self.sources[rows]
        own = np.arange(len(self.targets))
        return replace(self, indices=indices, sources=sources, num_sources=len(rows), own=own), rows


def chosen_block(
    topology: Topology,
    targets: np.ndarray,
    indptr: np.ndarray,
    positions: np.ndarray,
    degrees: np.ndarray,
    chances: np.ndarray | None = None,
) -> Block:
    """The global block of the edges at `positions`, which a kernel chose from the `degrees` of each target."""
    complete = len(positions) == degrees.sum()
    return Block(
        indptr=indptr,
        indices=take(topology.indices, positions),
        targets=targets,
        sources=None,
        num_sources=topology.num_nodes,
        own=targets,
        weights=None if topology.weights is None else take(topology.weights, positions),
        scale=None if complete else (degrees / np.maximum(np.diff(indptr), 1)).astype(np.float32),
        chances=chances,
    )


def incoming(topology: Topology, targets: np.ndarray, fanout: int = -1, key: int = 0) -> Block:
    """The global block of up to `fanout` incoming edges (-1: all) of each of `targets`."""
    return chosen_block(topology, targets, *sample_rows(topology.indptr, targets, fanout, key))


def bare(nodes: np.ndarray) -> Block:
    """The block of a layer that looks at no neighbour."""
    rows = np.arange(len(nodes))
    indptr = np.zeros(len(nodes) + 1, np.int64)
    return Block(indptr=indptr, indices=rows[:0], targets=nodes, sources=nodes, num_sources=len(nodes), own=rows)


def whole(topology: Topology) -> Block:
    """The whole graph as a block, without copying its edges."""
    nodes = np.arange(topology.num_nodes)
    return Block(**vars(topology), targets=nodes, sources=None, num_sources=len(nodes), own=nodes)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """A sampler's result: indices only. The input layer's block comes first.

    A model that takes a whole subgraph gets one square block, and one that needs no edges a `bare` one.
    """

    blocks: tuple[Block, ...]
    rows: np.ndarray | None = None  # the seeds among the last block's targets; None: all of them
    loss_weights: np.ndarray | None = None  # float32, for each seed

    @property
    def seeds(self) -> np.ndarray:
        targets = self.blocks[-1].targets
        return targets if self.rows is None else targets[self.rows]


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's work. `seeds` (int64 [n]) are the nodes to predict, and `y` their labels.

    `y` is int64 [n] for classes, and float32 [n, targets] otherwise, with NaN for a missing target.
    `weight` is None, or float32 [n]: multiply each seed's loss by it before taking the mean.
    """

    seeds: "torch.Tensor"
    y: "torch.Tensor"
    weight: "torch.Tensor | None"
    _sample: Sample = field(repr=False)
    _maker: object = field(repr=False)  # its ids are checked against that one's graph only
