"""What the Trainer knows of a sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from scalegnn.graph.batch import Sample
from scalegnn.graph.graph import Graph


@dataclass(frozen=True, kw_only=True)
class Request:
    graph: Graph
    seeds: np.ndarray  # the distinct nodes to predict
    # The model's layers, each of which gets a block. None: the model takes one whole subgraph.
    layers: int | None
    hops: int | None  # how far the model looks, if that is known
    seed: int


class Schedule(Protocol):
    """A sampler at work on one graph. Its results depend on its arguments only, never on earlier calls."""

    @property
    def exact(self) -> bool:
        """Whether every node sees all its neighbours."""

    @property
    def divisible(self) -> bool:
        """Whether a step's units can be sampled in several parts, as micro-batches are."""

    def steps(self, epoch: int) -> Sequence[np.ndarray]:
        """The units of work (seeds, for neighbour sampling) of each optimiser step; as many every epoch."""

    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        """The blocks for all or some of a step's units."""


@runtime_checkable
class Sampler(Protocol):
    def _schedule(self, request: Request) -> Schedule: ...
