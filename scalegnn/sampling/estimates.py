"""The sizes of batches: measured, or estimated from the spread of degrees, with edges taken to fall at random."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scalegnn.graph.blocks import Block, Sample, Size


@dataclass(frozen=True, kw_only=True, eq=False)
class Counts:
    """A graph as the planner sees it."""

    nodes: int
    edges: int
    splits: dict[str, int]
    edge_bytes: int  # as stored
    feature_bytes: int
    row_bytes: int  # on a device
    degrees: np.ndarray  # the mean of each of some equal shares of the nodes, rising
    seed_degrees: np.ndarray

    def share_of_edges(self, hottest: int) -> float:
        """The share of the edges that start at so many nodes of the highest degrees."""
        shares = np.cumsum([0, *self.degrees[::-1]]) / max(self.degrees.sum(), 1e-9)
        return float(np.interp(hottest / self.nodes, np.linspace(0, 1, len(shares)), shares))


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
        return cls(tuple(Size(*map(int, block)) for block in blocks), seeds, graph_nodes)

    @property
    def is_whole(self) -> bool:
        return all(targets == self.graph_nodes and edges for _, targets, edges in self.blocks)


@dataclass(frozen=True)
class Batches:
    size: StepSize  # of one share of a step: a micro-batch of one rank
    steps: int  # in an epoch
    sampled: float  # in a whole step: edges chosen or renumbered
    scanned: float  # and edges only looked at


def hop_sizes(counts: Counts, seeds: float, fanout: Sequence[int], *, labor: bool = False) -> tuple[list[Size], float]:
    """Each block's size, the input layer's first, and the edges that all their targets have."""
    degrees, bin_nodes = counts.degrees, counts.nodes / len(counts.degrees)
    reached = np.full(len(degrees), seeds / counts.nodes)  # the probability that a node of each degree is a target
    target_degrees = counts.seed_degrees
    targets = np.full(len(target_degrees), seeds / len(target_degrees))  # of each of those degrees
    sizes, scanned = [], 0.0
    for limit in fanout:
        taken = target_degrees if limit < 0 else np.minimum(target_degrees, limit)
        edges = targets @ taken
        if labor:  # a node with the draw r is taken if it neighbours a target that keeps more than r of its edges
            kept, draws = taken / np.maximum(target_degrees, 1e-9), np.geomspace(1e-4, 1, 64)
            offers = np.array([(targets * target_degrees)[kept >= draw].sum() for draw in draws])
            missed = np.exp(-np.outer(degrees / max(counts.edges, 1), offers)) @ np.diff(draws, prepend=0)
        else:
            missed = np.exp(-edges * degrees / max(counts.edges, 1))
        reached = 1 - (1 - reached) * missed
        sources = max(bin_nodes * reached.sum(), targets.sum())
        sizes.append(Size(math.ceil(sources), math.ceil(targets.sum()), round(edges)))
        scanned += targets @ target_degrees
        target_degrees, targets = degrees, bin_nodes * reached
    return sizes[::-1], scanned


def subgraph_size(
    counts: Counts, layers: int | None, nodes: float, edges: float, seeds: int, *, uncut: bool = False
) -> StepSize:
    """The blocks that compute some seeds of a subgraph. If it is `uncut`, every layer computes all of it."""
    if layers is None or (layers and uncut):
        square = Size(math.ceil(nodes), math.ceil(nodes), round(edges))
        return StepSize((square,) * (layers or 1), seeds, counts.nodes)
    sizes, targets = list[Size](), seeds
    for _ in range(layers):
        read = edges * targets / nodes
        sources = max(targets, round(nodes - (nodes - targets) * math.exp(-read / nodes)))
        sizes, targets = [Size(sources, targets, round(read)), *sizes], sources
    return StepSize(tuple(sizes) or (Size(seeds, seeds, 0),), seeds, counts.nodes)


def induced_batches(
    counts: Counts, layers: int | None, shares: int, *, nodes: float, edges: float, steps: int
) -> Batches:
    """For a sampler whose every step is the subgraph among so many nodes, with so many edges."""
    seeds = max(1, round(counts.splits["train"] * nodes / counts.nodes / shares))
    scanned = 0 if layers == 0 else 4 * nodes * counts.edges / counts.nodes
    return Batches(subgraph_size(counts, layers, nodes, edges, seeds), steps, 2 * edges if layers else 0, scanned)
