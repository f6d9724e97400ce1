"""Samplers that cut the graph into parts: ClusterGCN, and random parts."""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from scalegnn.checks import unknown, whole_number
from scalegnn.errors import OptionError
from scalegnn.graph.blocks import Sample
from scalegnn.kernels.csr import group
from scalegnn.options import PARTITIONERS
from scalegnn.partitioning.partition import cached_partition, edges_inside
from scalegnn.sampling.estimates import Batches, Counts, induced_batches
from scalegnn.sampling.protocol import Request, Sampler, UnitSchedule, in_batches
from scalegnn.sampling.subgraphs import InducedSchedule

# ogbn-products' leaderboard recipe has 15,000 parts, of 163 nodes each.
_NODES_PER_PART = 163
# A random part keeps 1 / parts of each node's edges, so there are only as many as memory calls for.
_RANDOM_PART_NODES, _LEAST_RANDOM_PARTS = 250_000, 2
# Assumed of a graph that has not been partitioned.
_EDGES_INSIDE_PARTS = 0.5


@dataclass(frozen=True)
class Cluster(Sampler):
    """Train on a few parts of the graph at a time, with the edges between them (ClusterGCN, Chiang et al. 2019).

    A step costs about `parts_per_batch * nodes / parts` rows a layer. The partition is cached. Parts that hold
    no training node are left out.

    Args:
        parts: by default those that the graph was stored in, or else one for every 163 nodes.
        parts_per_batch: parts in one optimiser step.
        partitioner: "fast", or "metis", which needs pymetis. Stored parts are used as they are.
    """

    parts: int | None = None
    _: KW_ONLY
    parts_per_batch: int = 32
    partitioner: str = "fast"

    complexity = "n = N * parts_per_batch / parts, m <= n d; partitioning takes O(E), once"
    runs_on_device = True

    def __post_init__(self) -> None:
        if self.parts is not None:
            object.__setattr__(self, "parts", whole_number("parts", self.parts, 1))
        object.__setattr__(self, "parts_per_batch", whole_number("parts_per_batch", self.parts_per_batch, 1))
        if self.partitioner not in PARTITIONERS:
            raise unknown("partitioner", self.partitioner, PARTITIONERS)

    def _parts(self, nodes: int) -> int:
        return self.parts or -(-nodes // _NODES_PER_PART)

    def estimate(self, counts: Counts, layers: int | None, shares: int) -> Batches:
        taken = min(1, self.parts_per_batch / self._parts(counts.nodes))
        edges = counts.edges * taken * (taken + (1 - taken) * _EDGES_INSIDE_PARTS)
        return induced_batches(
            counts, layers, shares, nodes=counts.nodes * taken, edges=edges, steps=math.ceil(1 / taken)
        )

    def schedule(self, request: Request) -> UnitSchedule:
        graph, stored = request.graph, request.graph.layout
        if stored is not None and self.parts in (None, stored.num_parts):
            parts, part_of = stored.num_parts, stored.part_of_rows()
        else:
            parts = self._parts(graph.num_nodes)
            part_of = cached_partition(graph.topology, parts, self.partitioner, memory=request.memory)
        useful = np.unique(part_of[request.seeds])

        def batches(epoch: int) -> list[np.ndarray]:
            return in_batches(request.random("parts", epoch).permutation(useful), self.parts_per_batch)

        return PartSchedule(request, part_of, parts, batches)


class PartSchedule(InducedSchedule):
    """`batches(epoch)` gives the parts of each step."""

    def __init__(
        self, request: Request, part_of: np.ndarray, parts: int, batches: Callable[[int], list[np.ndarray]]
    ) -> None:
        super().__init__(request)
        self._batches = batches
        self.divisible = request.layers is None  # `Sample.share` could save such a model nothing
        topology = request.graph.topology
        self._starts, self._nodes = group(part_of, parts)
        step_of = np.full(parts, -1, np.int32)
        for step, units in enumerate(batches(0)):
            step_of[units] = step
        self.facts = {
            "parts": parts,
            "edges_inside_parts": edges_inside(topology, part_of),
            "edges_kept": edges_inside(topology, step_of[part_of]),
        }

    def steps(self, epoch: int) -> list[np.ndarray]:
        return self._batches(epoch)

    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        return self.among(members(self._starts, self._nodes, units))


def members(starts: np.ndarray, nodes: np.ndarray, parts: Iterable[int]) -> np.ndarray:
    return np.concatenate([nodes[starts[part] : starts[part + 1]] for part in parts]).astype(np.int64)


@dataclass(frozen=True)
class RandomNodes(Sampler):
    """Each epoch, deal the nodes into random parts, and train on the edges inside each.

    It needs no partitioning, but keeps only 1 / parts of the edges, so it suits dense graphs.

    Args:
        parts: steps in an epoch; by default one for every 250,000 nodes, and at least 2.
    """

    parts: int | None = None

    complexity = "n = N / parts, m = E / parts^2"
    runs_on_device = True

    def __post_init__(self) -> None:
        if self.parts is not None:
            object.__setattr__(self, "parts", whole_number("parts", self.parts, 1))

    def schedule(self, request: Request) -> UnitSchedule:
        seeds = len(request.seeds)
        if (self.parts or 0) > seeds:
            raise OptionError(f"{self.parts} parts cannot each have one of the {seeds} training nodes. Use fewer.")
        return _RandomParts(request, self._parts(request.graph.num_nodes, seeds))

    def estimate(self, counts: Counts, layers: int | None, shares: int) -> Batches:
        parts = self._parts(counts.nodes, counts.splits["train"])
        return induced_batches(
            counts, layers, shares, nodes=counts.nodes / parts, edges=counts.edges / parts**2, steps=parts
        )

    def _parts(self, nodes: int, seeds: int) -> int:
        return self.parts or min(seeds, max(_LEAST_RANDOM_PARTS, -(-nodes // _RANDOM_PART_NODES)))


class _RandomParts(InducedSchedule):
    def __init__(self, request: Request, parts: int) -> None:
        super().__init__(request)
        self._parts = parts
        self.exact, self.facts = parts == 1, {"parts": parts}

    def steps(self, epoch: int) -> list[np.ndarray]:
        random = self._request.random("parts", epoch)
        # The seeds are dealt first, so that every part gets its share.
        deck = np.concatenate([random.permutation(np.flatnonzero(kind)) for kind in (self._is_seed, ~self._is_seed)])
        return [np.sort(deck[part :: self._parts]) for part in range(self._parts)]

    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        return self.among(units)
