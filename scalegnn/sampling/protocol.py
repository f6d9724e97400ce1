"""What the rest of scalegnn knows of a sampler. docs/architecture.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import ClassVar, Protocol

import numpy as np

from scalegnn.errors import OptionError
from scalegnn.graph.blocks import Sample
from scalegnn.graph.data import GraphData
from scalegnn.graph.items import Items
from scalegnn.graph.runs import RelationRuns
from scalegnn.graph.topology import Topology
from scalegnn.kernels.random import derive_key
from scalegnn.sampling.estimates import Batches, Counts

# A rank's number, and how many ranks there are.
Share = tuple[int, int]
WHOLE = 0, 1


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a sampler is told of the graph, the task and the model."""

    graph: GraphData
    items: Items
    # The model's layers that need edges, each of which gets a block. None: the model takes one whole subgraph.
    layers: int | None
    hops: int | None  # how far the model looks, if that is known
    seed: int
    memory: int | None = None  # the run's budget
    preaggregated: bool = False  # one more layer, the input layer, is done: its fan-out may be given or left out
    edge_ids: bool = False  # whether blocks should carry them
    runs: RelationRuns | None = None  # of a typed graph
    relations: Sequence[Sequence[int]] | None = None  # those that the model reads at each hop, from the seeds outward

    @property
    def seeds(self) -> np.ndarray:
        """The distinct nodes to predict, sorted."""
        return self.items.nodes

    def random(self, *purpose: int | str) -> np.random.Generator:
        """The same numbers for the same purpose, on every rank and after every restart."""
        return np.random.default_rng(derive_key(self.seed, *purpose))

    def seed_mask(self) -> np.ndarray:
        mask = np.zeros(self.graph.num_nodes, bool)
        mask[self.seeds] = True
        return mask


class Schedule(Protocol):
    """A sampler at work on one graph."""

    exact: bool = False  # every node sees all its neighbours
    divisible: bool = False  # a step's micro-batches are sampled apart; otherwise the caller cuts one `Sample`
    threadsafe: bool = True  # it can run ahead on a thread
    weighs_loss: bool = False  # its samples carry loss weights
    facts: Mapping[str, float] = MappingProxyType({})  # what the run should report

    def __len__(self) -> int:
        """The steps of an epoch."""

    def epoch(
        self, number: int, *, start: int = 0, share: Share = WHOLE, micro_batches: int = 1
    ) -> Generator[list[Sample], None, None]:
        """For each step from `start` on, a rank's share of it, in up to so many samples. One may have no seed."""

    def largest_share(self, shares: int) -> Sample | None:
        """About the largest of the samples that its steps are cut into. None if they are all of about one size."""
        return None

    def move_to(self, topology: Topology) -> None:
        """From now on, sample from this copy of the edges on a device, with the same result; or else stay."""
        return


class Sampler(ABC):
    """A sampler's settings: a frozen dataclass, whose fields the flags of the same names set."""

    # The rows n and edges m of a step's largest layer, in the letters of `planning.cost.LEGEND`.
    complexity: ClassVar[str] = "n and m are those of its batches"
    flag_names: ClassVar[Mapping[str, str]] = {}  # for fields whose own names would be unclear as flags

    @property
    def runs_on_device(self) -> bool:
        """Whether its schedule follows `move_to`."""
        return False

    def for_depth(self, depth: int) -> "Sampler":
        """With the defaults that depend on the model's number of layers."""
        return self

    @abstractmethod
    def schedule(self, request: Request) -> Schedule: ...

    def estimate(self, counts: Counts, layers: int | None, shares: int) -> Batches:
        """Its steps on a graph known only by counts, cut into so many shares. `layers` is that of a `Request`."""
        raise OptionError(f"The batches of {self} can only be drawn. Give the graph, and not its counts.")


class UnitSchedule(Schedule, ABC):
    """A schedule whose every step is a function of the seed, the epoch and its number, never of earlier calls."""

    @abstractmethod
    def steps(self, epoch: int) -> Sequence[np.ndarray]:
        """The units of work (items, parts or nodes) of each optimiser step; as many steps every epoch."""

    @abstractmethod
    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        """The blocks for a step's units, or for some of them if the schedule is divisible."""

    @cached_property
    def _steps_an_epoch(self) -> int:
        return len(self.steps(0))  # once: it shuffles all items

    def __len__(self) -> int:
        return self._steps_an_epoch

    def epoch(
        self, number: int, *, start: int = 0, share: Share = WHOLE, micro_batches: int = 1
    ) -> Generator[list[Sample], None, None]:
        steps = self.steps(number)
        for step in range(start, len(steps)):
            yield self.samples(steps[step], number, step, share, micro_batches)

    def samples(self, units: np.ndarray, epoch: int, step: int, share: Share, micro_batches: int) -> list[Sample]:
        if not self.divisible:
            return [self.sample(units, epoch, step).share(*share)]
        return [self.sample(piece, epoch, step) for piece in shares_of(units, share, micro_batches)]


def shares_of(units: np.ndarray, share: Share, micro_batches: int) -> list[np.ndarray]:
    """A rank's units, in up to so many runs. None is empty."""
    rank, ranks = share
    pieces = np.array_split(np.array_split(units, ranks)[rank], min(micro_batches, len(units)))
    return [piece for piece in pieces if len(piece)]


def in_batches(units: np.ndarray, size: int) -> list[np.ndarray]:
    return [units[start : start + size] for start in range(0, len(units), size)]
