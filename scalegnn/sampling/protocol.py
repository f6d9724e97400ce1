"""What the Trainer knows of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol, runtime_checkable

import numpy as np

from scalegnn.graph.batch import Sample
from scalegnn.graph.graph import Graph
from scalegnn.kernels.random import derive_key
from scalegnn.sampling.prefetch import prefetched


@dataclass(frozen=True, kw_only=True)
class Request:
    graph: Graph
    seeds: np.ndarray  # the distinct nodes to predict, sorted
    # The model's layers that need edges, each of which gets a block. None: the model takes one whole subgraph.
    layers: int | None
    hops: int | None  # how far the model looks, if that is known
    seed: int
    preaggregated: bool = False  # one more layer, the input layer, is done: its fan-out may be given or left out

    def random(self, *purpose: int | str) -> np.random.Generator:
        return np.random.default_rng(derive_key(self.seed, *purpose))

    def seed_mask(self) -> np.ndarray:
        mask = np.zeros(self.graph.num_nodes, bool)
        mask[self.seeds] = True
        return mask


class Schedule(Protocol):
    """A sampler at work on one graph."""

    exact: bool  # every node sees all its neighbours
    divisible: bool  # a step can be sampled in several parts, as micro-batches are
    weighs_loss: bool  # its samples carry loss weights
    facts: Mapping[str, float]  # what the run should report

    def __len__(self) -> int:
        """The steps of an epoch."""

    def epoch(self, number: int, *, parts: int = 1, prefetch: int = 0) -> Generator[list[Sample], None, None]:
        """For each step, up to `parts` samples. A sample may have no seed. Close it to stop early."""


@runtime_checkable
class Sampler(Protocol):
    @property
    def _complexity(self) -> str:
        """The rows n and edges m of a step's largest layer, in the letters of `algorithms.cost.LEGEND`."""

    def _schedule(self, request: Request) -> Schedule: ...


class UnitSchedule(ABC):
    """A schedule whose every step is a function of the seed, the epoch and its number, never of earlier calls."""

    exact = divisible = weighs_loss = False
    facts: Mapping[str, float] = MappingProxyType({})

    @abstractmethod
    def steps(self, epoch: int) -> Sequence[np.ndarray]:
        """The units of work (seeds, parts or nodes) of each optimiser step; as many steps every epoch."""

    @abstractmethod
    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        """The blocks for a step's units, or for some of them if the schedule is divisible."""

    def __len__(self) -> int:
        return len(self.steps(0))

    def epoch(self, number: int, *, parts: int = 1, prefetch: int = 0) -> Generator[list[Sample], None, None]:
        samples = (
            [self.sample(part, number, step) for part in np.array_split(units, min(parts, len(units)))]
            for step, units in enumerate(self.steps(number))
        )
        return prefetched(samples, prefetch)


def in_batches(units: np.ndarray, size: int) -> list[np.ndarray]:
    return [units[start : start + size] for start in range(0, len(units), size)]
