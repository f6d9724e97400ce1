"""GraphSAINT."""

import math
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType

import numpy as np

from scalegnn.checks import unknown, whole_number
from scalegnn.errors import OptionError
from scalegnn.graph.blocks import Sample
from scalegnn.kernels.induce import count_induced, random_walks
from scalegnn.kernels.sample import take
from scalegnn.options import SAINT_MODES
from scalegnn.progress import Progress
from scalegnn.sampling.estimates import Batches, Counts, induced_batches
from scalegnn.sampling.protocol import Request, Sampler, UnitSchedule
from scalegnn.sampling.subgraphs import Subgraph

# Draws in a subgraph, by default: those of ogbn-products' leaderboard recipe, and on a small graph a share of it.
_MOST_DRAWS, _SHARE_DRAWN = 80_000, 0.5
_WALK_LENGTH = 3
# Counts are 16 bits wide, since there is one for every edge.
_MOST_TRIALS = 65_000


@dataclass(frozen=True)
class Saint(Sampler):
    """Train on the subgraph among randomly drawn nodes (GraphSAINT, Zeng et al. 2020).

    Subgraphs drawn beforehand tell how often each node and edge appears. The loss, and the aggregations of
    GraphSAGE (mean) and GCN, are divided by those probabilities, which makes them unbiased. That costs `coverage`
    passes over the edges, once, and 2 bytes an edge.

    Args:
        mode: "walk": random walks from uniform roots. "edge": edges in proportion to 1/deg(u) + 1/deg(v).
            "node": nodes in proportion to 1 + their degree.
        budget: the roots, edges or nodes drawn for a step. By default they visit nodes 80,000 times, or half
            as many times as the graph has nodes.
        walk_length: the steps of a walk (default 3).
        steps: optimiser steps in an epoch; by default enough to visit as many nodes as there are.
        coverage: how often the mean node is drawn beforehand. 0 turns the normalisation off.
    """

    mode: str = "walk"
    _: KW_ONLY
    budget: int | None = None
    walk_length: int | None = None
    steps: int | None = None
    coverage: int = 50

    complexity = "n <= budget * (1 + walk_length), m <= n d; the normalisation takes O(coverage * E), once"
    flag_names = MappingProxyType({"mode": "saint_mode", "budget": "saint_budget", "steps": "saint_steps"})

    def __post_init__(self) -> None:
        if self.mode not in SAINT_MODES:
            raise unknown("GraphSAINT mode", self.mode, SAINT_MODES)
        if self.mode != "walk" and self.walk_length is not None:
            raise OptionError(f"walk_length is for GraphSAINT's walk mode, not for {self.mode!r}. Leave it out.")
        for name, least in {"budget": 1, "walk_length": 1, "steps": 1, "coverage": 0}.items():
            if (value := getattr(self, name)) is not None or name == "coverage":
                object.__setattr__(self, name, whole_number(name, value, least))

    def _draws(self, nodes: int) -> tuple[int, int]:
        """The walks of a step, and their length."""
        # A uniform node and a uniform edge of it are an edge drawn in proportion to 1/deg(u) + 1/deg(v).
        length = {"node": 0, "edge": 1, "walk": self.walk_length or _WALK_LENGTH}[self.mode]
        return self.budget or max(1, round(min(_MOST_DRAWS, _SHARE_DRAWN * nodes) / (1 + length))), length

    def estimate(self, counts: Counts, layers: int | None, shares: int) -> Batches:
        budget, length = self._draws(counts.nodes)
        relative_degrees = counts.degrees / max(counts.edges / counts.nodes, 1e-9)
        drawn = -np.expm1(-budget * (1 + length * relative_degrees) / counts.nodes)  # a node's probability
        nodes, ends = counts.nodes * drawn.mean(), counts.nodes * (drawn * counts.degrees).mean()
        edges = min(counts.edges, 2 * budget * length + ends**2 / max(counts.edges, 1))
        steps = self.steps or math.ceil(counts.nodes / nodes)
        return induced_batches(counts, layers, shares, nodes=nodes, edges=edges, steps=steps)

    def schedule(self, request: Request) -> UnitSchedule:
        if request.graph.schema is not None:
            raise OptionError(
                "GraphSAINT's weights are for one type of edge. On a typed graph, use cluster or neighbor."
            )
        return _SaintSchedule(self, request)


class _SaintSchedule(UnitSchedule):
    def __init__(self, sampler: Saint, request: Request) -> None:
        self._request, self._topology, self._is_seed = request, request.graph.topology, request.seed_mask()
        size = self._topology.num_nodes
        self._budget, self._length = sampler._draws(size)
        self._steps = sampler.steps or -(-size // len(self._draw("size")))
        self.facts = {"budget": self._budget, "steps": self._steps}
        self.weighs_loss = sampler.coverage > 0
        if self.weighs_loss:
            self._count(sampler.coverage * size)

    def _draw(self, *purpose: int | str) -> np.ndarray:
        topology, random = self._topology, self._request.random("saint", *purpose)
        size = topology.num_nodes
        if self._length:
            roots, key = random.integers(size, size=self._budget), int(random.integers(1 << 62))
            visits = random_walks(topology.indptr, topology.indices, roots, self._length, key).ravel()
        else:  # the source of a uniform edge, with a self-loop on each node so that all can be drawn
            visits = random.integers(size + topology.num_edges, size=self._budget)
            visits[visits >= size] = topology.indices[visits[visits >= size] - size]
        visits.sort()
        return visits[np.diff(visits, prepend=-1) > 0]

    def _count(self, visits: int) -> None:
        topology, self._trials, seen = self._topology, 0, 0
        self._node_counts = np.zeros(topology.num_nodes, np.uint16)
        self._edge_counts = np.zeros(topology.num_edges, np.uint16)
        with Progress("GraphSAINT's normalisation", visits, unit="node") as progress:
            while seen < visits and self._trials < _MOST_TRIALS:
                nodes = self._draw("trial", self._trials)
                self._node_counts[nodes] += 1
                count_induced(topology.indptr, topology.indices, nodes, self._edge_counts)
                progress.advance(min(len(nodes), visits - seen))
                self._trials, seen = self._trials + 1, seen + len(nodes)

    def steps(self, epoch: int) -> list[np.ndarray]:
        return list(np.arange(self._steps)[:, None])

    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        subgraph = Subgraph.induced(self._topology, self._draw(epoch, step))
        rows = np.flatnonzero(self._is_seed[subgraph.nodes])
        if not self.weighs_loss:
            return subgraph.sample(self._request, rows)
        # After x hits in n trials, (n + 1) / (x + 1) estimates 1 / p with a bias that falls as (1 - p) ** n,
        # and it is finite for what no trial met. The paper's n / x has neither property.
        hits = self._node_counts[subgraph.nodes] + np.float32(1)
        probabilities = (take(self._edge_counts, subgraph.positions) + np.float32(1)) / np.repeat(
            hits, np.diff(subgraph.indptr)
        )
        # The loss is a mean over this step's seeds, and must estimate the mean over all.
        loss_weights = (self._trials + 1) / hits[rows] * np.float32(len(rows) / len(self._request.seeds))
        return subgraph.sample(self._request, rows, probabilities=probabilities, loss_weights=loss_weights)
