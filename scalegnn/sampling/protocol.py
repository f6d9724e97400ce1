"""What the Trainer knows of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Protocol, runtime_checkable

import numpy as np

from scalegnn.graph.batch import Sample
from scalegnn.graph.data import GraphData
from scalegnn.graph.topology import Topology
from scalegnn.kernels.random import derive_key

# Part number i of n.
Share = tuple[int, int]
WHOLE = 0, 1


@dataclass(frozen=True, kw_only=True)
class Request:
    graph: GraphData
    seeds: np.ndarray  # the distinct nodes to predict, sorted
    # The model's layers that need edges, each of which gets a block. None: the model takes one whole subgraph.
    layers: int | None
    hops: int | None  # how far the model looks, if that is known
    seed: int
    memory: int | None = None  # the run's budget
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
    divisible: bool  # a step is sampled in its parts; otherwise the caller cuts it, with `Sample.part`
    threadsafe: bool  # it can run ahead on a thread
    weighs_loss: bool  # its samples carry loss weights
    facts: Mapping[str, float]  # what the run should report

    def __len__(self) -> int:
        """The steps of an epoch."""

    def epoch(
        self, number: int, *, start: int = 0, share: Share = WHOLE, parts: int = 1
    ) -> Generator[list[Sample], None, None]:
        """For each step from `start` on, a `share` of it, in up to `parts` samples. A sample may have no seed."""

    def move_to(self, topology: Topology) -> bool:
        """From now on, sample from this copy of the edges on a device, with the same result. False if it cannot."""


@runtime_checkable
class Sampler(Protocol):
    @property
    def _complexity(self) -> str:
        """The rows n and edges m of a step's largest layer, in the letters of `algorithms.cost.LEGEND`."""

    def _schedule(self, request: Request) -> Schedule: ...


class UnitSchedule(ABC):
    """A schedule whose every step is a function of the seed, the epoch and its number, never of earlier calls."""

    exact = divisible = weighs_loss = False
    threadsafe = True
    facts: Mapping[str, float] = MappingProxyType({})

    @abstractmethod
    def steps(self, epoch: int) -> Sequence[np.ndarray]:
        """The units of work (seeds, parts or nodes) of each optimiser step; as many steps every epoch."""

    @abstractmethod
    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        """The blocks for a step's units, or for some of them if the schedule is divisible."""

    @cached_property
    def _steps_an_epoch(self) -> int:
        return len(self.steps(0))  # once: it shuffles all seeds

    def __len__(self) -> int:
        return self._steps_an_epoch

    def epoch(
        self, number: int, *, start: int = 0, share: Share = WHOLE, parts: int = 1
    ) -> Generator[list[Sample], None, None]:
        for step, units in enumerate(self.steps(number)[start:], start):
            yield self.samples(units, number, step, share, parts)

    def samples(self, units: np.ndarray, epoch: int, step: int, share: Share, parts: int) -> list[Sample]:
        if not self.divisible:
            return [self.sample(units, epoch, step).part(*share)]
        pieces = np.array_split(np.array_split(units, share[1])[share[0]], min(parts, len(units)))
        return [self.sample(piece, epoch, step) for piece in pieces if len(piece)]

    def move_to(self, topology: Topology) -> bool:
        return False


def in_batches(units: np.ndarray, size: int) -> list[np.ndarray]:
    return [units[start : start + size] for start in range(0, len(units), size)]
