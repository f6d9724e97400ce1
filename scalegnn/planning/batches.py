"""The sizes of batches that are not drawn, from the spread of degrees. Edges are taken to fall at random."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scalegnn.algorithms.stage import Size
from scalegnn.algorithms.tracing import StepSize
from scalegnn.errors import OptionError
from scalegnn.planning.counts import Counts
from scalegnn.sampling import Cluster, Full, Labor, Neighbor, RandomNodes, Saint, Shadow

# Assumed of a graph that has not been partitioned.
_EDGES_INSIDE_PARTS = 0.5


@dataclass(frozen=True)
class Batches:
    size: StepSize  # of one micro-batch
    steps: int
    sampled: float  # in a whole step: edges chosen or renumbered, and edges only looked at
    scanned: float


def hops(counts: Counts, seeds: float, fanout: Sequence[int], *, labor: bool = False) -> tuple[list[Size], float]:
    """Each block's size, the input layer's first, and the edges that all their targets have."""
    degrees, each = counts.degrees, counts.nodes / len(counts.degrees)
    reached = np.full(len(degrees), seeds / counts.nodes)  # the chance that a node of each degree is a target
    own, weights = counts.seed_degrees, np.full(len(counts.seed_degrees), seeds / len(counts.seed_degrees))
    sizes, scanned = [], 0.0
    for limit in fanout:
        taken = own if limit < 0 else np.minimum(own, limit)
        edges = weights @ taken
        if labor:  # a node with the draw r is taken if it neighbours a target that keeps more than r of its edges
            kept, draws = taken / np.maximum(own, 1e-9), np.geomspace(1e-4, 1, 64)
            offers = np.array([(weights * own)[kept >= draw].sum() for draw in draws])
            missed = np.exp(-np.outer(degrees / max(counts.edges, 1), offers)) @ np.diff(draws, prepend=0)
        else:
            missed = np.exp(-edges * degrees / max(counts.edges, 1))
        reached = 1 - (1 - reached) * missed
        sizes.append((math.ceil(max(each * reached.sum(), weights.sum())), math.ceil(weights.sum()), round(edges)))
        scanned += weights @ own
        own, weights = degrees, each * reached
    chained = [(max(a[0], a[1]), a[1], a[2]) for a in sizes]
    return chained[::-1], scanned


def _subgraph(counts: Counts, sampler: object) -> tuple[float, float, int]:
    """A step's nodes and edges, and the steps of an epoch."""
    nodes, degree = counts.nodes, counts.edges / counts.nodes
    if isinstance(sampler, Full):
        return nodes, counts.edges, 1
    if isinstance(sampler, RandomNodes):
        parts = sampler._parts(nodes, counts.splits["train"])
        return nodes / parts, counts.edges / parts**2, parts
    if isinstance(sampler, Cluster):
        share = min(1, sampler.parts_per_batch / sampler._parts(nodes))
        return nodes * share, counts.edges * share * (share + (1 - share) * _EDGES_INSIDE_PARTS), math.ceil(1 / share)
    if not isinstance(sampler, Saint):
        raise OptionError(f"The batches of {sampler} can only be drawn. Give the graph, and not its counts.")
    budget, length = sampler._draws(nodes)
    chances = -np.expm1(-budget * (1 + length * counts.degrees / max(degree, 1e-9)) / nodes)
    found, ends = nodes * chances.mean(), nodes * (chances * counts.degrees).mean()
    edges = min(counts.edges, 2 * budget * length + ends**2 / max(counts.edges, 1))
    return found, edges, sampler.steps or math.ceil(nodes / found)


def estimated(counts: Counts, sampler: object, layers: int | None, parts: int) -> Batches:
    """`layers` is that of a `Request`."""
    train = counts.splits["train"]
    if isinstance(sampler, Neighbor | Labor | Shadow):
        steps, seeds = math.ceil(train / sampler.batch_size), max(1, min(train, sampler.batch_size) // parts)
        if not isinstance(sampler, Shadow) and layers != 0:
            sizes, scanned = hops(counts, seeds, sampler.fanout[:layers], labor=isinstance(sampler, Labor))
            sampled = 2 * sum(size[2] for size in sizes)
            if layers is None:
                sizes = [(sizes[0][0], sizes[0][0], sizes[0][2])]
            size = StepSize(tuple(sizes), seeds, counts.nodes)
            return Batches(size, steps, parts * sampled, parts * scanned * isinstance(sampler, Labor))
        nodes = seeds * hops(counts, 1, sampler.fanout)[0][0][0] if layers != 0 else seeds
        edges, whole = 4.0 * nodes, parts * nodes
    else:
        nodes, edges, steps = _subgraph(counts, sampler)  # type: ignore[assignment]
        seeds, whole = max(1, round(train * nodes / counts.nodes / parts)), nodes * (not isinstance(sampler, Full))
    sizes, targets = [], seeds
    for _ in range(layers or 0):
        read = edges * targets / nodes
        sources = max(targets, round(nodes - (nodes - targets) * math.exp(-read / nodes)))
        sizes, targets = [(sources, targets, round(read)), *sizes], sources
    if layers is None or (layers and isinstance(sampler, Full) and parts == 1):
        sizes = [(math.ceil(nodes), math.ceil(nodes), round(edges))] * (layers or 1)
    size = StepSize(tuple(sizes) or ((seeds, seeds, 0),), seeds, counts.nodes)
    return Batches(
        size, steps, 2 * edges * bool(whole and layers), 4 * whole * counts.edges / counts.nodes * (layers != 0)
    )
