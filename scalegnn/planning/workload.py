"""What a run asks of any machine."""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch_geometric.nn import LabelPropagation

from scalegnn.algorithms.cost import drawn_size
from scalegnn.algorithms.executors import Execution, make_executor, request_for
from scalegnn.algorithms.layerwise import LayerwiseExecutor
from scalegnn.algorithms.reach import layer_nodes, layer_sizes
from scalegnn.algorithms.stage import Size
from scalegnn.algorithms.tracing import StepSize, trace_step
from scalegnn.coarsening.build import coarse_graph_for, original_of
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.data import GraphData
from scalegnn.kernels.ledger import Ledger, counting
from scalegnn.options import SamplerOptions, TrainerOptions
from scalegnn.planning.batches import Batches, estimated, hops
from scalegnn.planning.counts import Counts
from scalegnn.sampling.adapters import Loader, is_loader
from scalegnn.sampling.named import build_sampler, for_depth
from scalegnn.sampling.protocol import Sampler, Schedule
from scalegnn.sampling.streaming import buffer_of, schedule_for


def check_trainable(graph: GraphData, *, needs_features: bool) -> None:
    if graph.labels is None:
        raise DataError(f"{graph.name} has no labels. Training needs some: `y` in a Data, `labels` in a .npz.")
    if graph.num_features == 0 and needs_features:
        raise DataError(f"{graph.name} has no node features. Training needs some: `x` in a Data or a .npz.")
    if not graph.splits:
        raise DataError(f"No node of {graph.name} has a label: all are -1 or NaN.")


class Workload:
    """A model, a graph and a sampler. With `counts`, the graph only stands in for one of that size.

    `sampler` is anything that the Trainer takes, or the command line's `SamplerOptions`.
    """

    def __init__(
        self, model: nn.Module, graph: GraphData, sampler: Any, options: TrainerOptions, counts: Counts | None = None
    ) -> None:
        check_trainable(graph, needs_features=not isinstance(model, LabelPropagation))
        self.given, self._asked = graph, sampler
        if options.coarsen is not None:
            if counts is not None or isinstance(model, LabelPropagation) or is_loader(sampler):
                clash = "counts" if counts else "a loader" if is_loader(sampler) else "label propagation"
                raise OptionError(f"`coarsen` makes another graph to train on, which does not go with {clash}.")
            graph = coarse_graph_for(graph, options.coarsen, options.seed, quiet=options.quiet)
        graph.verify(None)
        self.model, self.graph, self.options = model, graph, options
        self.least_parts = 1  # of a step
        self.is_real = self._draws = counts is None
        if counts is not None:
            self.counts = counts
        self.execution = Execution(options.representation, options.preaggregate)
        self.executor, self.outputs = make_executor(model, graph, self.execution)
        if self.executor.tables is not None:
            self.executor.tables.quiet = options.quiet
        if sampler is None or isinstance(sampler, str):
            sampler = SamplerOptions(sampler=sampler)
        self.sampler_is_free = isinstance(sampler, SamplerOptions) and sampler.sampler is None and not sampler.weighted
        if self.sampler_is_free and self._weighs_edges():
            sampler, self.sampler_is_free = replace(sampler, weighted=True), False
        self.sampler = self._resolved(sampler)
        self._batches: dict[int, Batches] = {}
        self._ledgers: dict[object, Ledger] = {}
        self._inference: dict[str, list[Size]] = {}

    def _weighs_edges(self) -> bool:
        """A coarse graph has a few heavy edges among many light ones, which uniform sampling would mostly miss."""
        graph, weights = self.graph, self.graph.topology.weights
        if graph.coarsening is None or weights is None or self.executor.blocks == 0:
            return False
        return bool(graph.why_streamed) or weights.min(initial=0) >= 0

    def _resolved(self, sampler: Any) -> Sampler:
        if isinstance(sampler, SamplerOptions):
            return build_sampler(sampler, max(1, self.executor.depth))
        if is_loader(sampler):
            return Loader(sampler)
        if not isinstance(sampler, Sampler) or isinstance(sampler, type):
            raise OptionError(
                "`sampler` is a name, an object such as sampling.Neighbor(), or a NeighborLoader or ClusterLoader, "
                f"not {sampler!r}."
            )
        return for_depth(sampler, max(1, self.executor.depth))

    @property
    def original(self) -> "Workload | None":
        """The same on the graph that scores come from. None if this one is coarse, and its original cannot be had."""
        return self if self.graph.coarsening is None else self._on_original

    @cached_property
    def _on_original(self) -> "Workload | None":
        graph = original_of(self.graph) if self.given is self.graph else self.given
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Workload(self.model, graph, self._asked, replace(self.options, coarsen=None)) if graph else None

    def variant(self, sampler: Sampler | None = None, *, draws: bool = True, **changes: Any) -> "Workload":
        """The same with another sampler or other options. Unless it `draws`, its batches are only estimated."""
        other = copy.copy(self)
        other.options = replace(self.options, **changes)
        vars(other).pop("_on_original", None)
        other.execution = Execution(other.options.representation, other.options.preaggregate)
        if other.execution != self.execution:
            other.executor, other._inference = other.execution.again(self.model, self.graph), {}
        if sampler is not None or other.executor is not self.executor:
            other.sampler, other._draws = sampler or self.sampler, self._draws and draws
            other._batches, other._ledgers = {}, {}
            vars(other).pop("schedule", None)
        return other

    @cached_property
    def counts(self) -> Counts:
        return Counts.of(self.graph)

    def seeds(self, part: str) -> np.ndarray:
        assert self.graph.labels is not None
        return np.sort(self.graph.labels.labelled(self.graph.splits[0][part]))

    @cached_property
    def schedule(self) -> Schedule:
        if not len(seeds := self.seeds("train")):
            raise DataError(f"The train split of {self.graph.name} has no node with a label.")
        request = request_for(self.executor, self.graph, seeds, self.options.seed)
        return schedule_for(self.sampler, replace(request, memory=self.options.memory))

    @cached_property
    def parameter_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.model.state_dict().values() if isinstance(tensor, torch.Tensor))

    @cached_property
    def buffer_bytes(self) -> int:
        """What a streamed graph's windows take."""
        return buffer.divide(self.options.memory).total_bytes if (buffer := buffer_of(self.graph)) else 0

    @property
    def table_hops(self) -> tuple[int, ...]:
        """How often each of the input layer's tables is propagated."""
        return tuple(self.executor.tables.hops) if self.executor.tables else (0,)

    def batches(self, parts: int) -> Batches:
        """Steps that are cut into so many micro-batches."""
        if parts not in self._batches and not self._draws:
            self._batches[parts] = estimated(self.counts, self.sampler, self.executor.blocks, parts)
        if parts not in self._batches:
            schedule = self.schedule
            size = drawn_size(schedule, self.graph, parts)
            with counting(ledger := Ledger()):
                next(schedule.epoch(0, parts=parts))
            self._batches[parts] = Batches(size, len(schedule), ledger.counts["sampled"], ledger.counts["scanned"])
        return self._batches[parts]

    def ledger(self, size: StepSize, *, train: bool = True, halves: bool = False) -> Ledger:
        if (key := (size, train, halves)) not in self._ledgers:
            with torch.autocast("cpu") if halves else nullcontext():
                self._ledgers[key] = trace_step(self.model, self.graph, size, self.execution.again, train=train)
        return self._ledgers[key]

    def inference(self, part: str) -> list[Size]:
        """Each layer's size in the exact inference of a split, or of "all" nodes."""
        executor, counts = self.executor, self.counts
        assert isinstance(executor, LayerwiseExecutor)
        if part not in self._inference and self.is_real:
            nodes = np.arange(counts.nodes) if part == "all" else self.seeds(part)
            self._inference[part] = layer_sizes(executor, self.graph, layer_nodes(executor, self.graph, nodes))
        if part not in self._inference:
            seeds = max(1, counts.splits.get(part, counts.nodes))
            sizes = hops(counts, seeds, [-1] * (executor.blocks or 0))[0]
            rows = sizes[0][0] if sizes else seeds
            self._inference[part] = [(rows, rows, 0)] * (executor.tables is not None) + sizes
        return self._inference[part]
