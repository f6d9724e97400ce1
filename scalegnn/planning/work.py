"""What a run asks of any machine: the sizes of its steps and of its inference, each counted once."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from scalegnn.algorithms.inputs import StoredFeatures
from scalegnn.algorithms.program import Program
from scalegnn.algorithms.recording.probes import evaluating, in_mode
from scalegnn.algorithms.sweeps import level_nodes, level_sizes
from scalegnn.engine.run import Run
from scalegnn.graph.blocks import Size
from scalegnn.inference.hubs import Hub, largest_hub
from scalegnn.kernels.ledger import Ledger, counting
from scalegnn.planning.cost import drawn_size
from scalegnn.planning.counts import counts_of
from scalegnn.planning.tracing import trace_step
from scalegnn.sampling.estimates import Batches, Counts, StepSize, hop_sizes
from scalegnn.sampling.protocol import Sampler
from scalegnn.sampling.streaming import buffer_of
from scalegnn.sparse.dense import holding_outputs


class Work:
    """With `counts`, the run's graph only stands in for one of that size."""

    def __init__(self, run: Run, counts: Counts | None = None) -> None:
        self.run = run
        self.is_real = self._draws = counts is None
        if counts is not None:
            self.counts = counts
        self._batches: dict[int, Batches] = {}
        self._largest: dict[int, StepSize] = {}
        self._ledgers: dict[object, Ledger] = {}
        self._inference: dict[str, list[Size]] = {}

    def variant(self, sampler: Sampler | None = None, *, draws: bool = True, **changes: object) -> "Work":
        """The same with another sampler or other options. Unless it `draws`, its batches are only estimated."""
        other = copy.copy(self)
        other.run = self.run.variant(sampler, replace(self.run.options, **changes))  # type: ignore[arg-type]
        vars(other).pop("_on_original", None)
        vars(other).pop("hub", None)
        if other.run.program is not self.run.program:
            other._inference = {}
            vars(other).pop("evaluated", None)
        if other.run.make_schedule is not self.run.make_schedule:
            other._draws, other._batches, other._largest, other._ledgers = self._draws and draws, {}, {}, {}
        return other

    @property
    def scored(self) -> "Work | None":
        """That of `run.original`."""
        return self if self.run.graph.coarsening is None else self._on_original

    @cached_property
    def _on_original(self) -> "Work | None":
        return Work(self.run.original) if self.run.original else None

    @cached_property
    def counts(self) -> Counts:
        return counts_of(self.run.graph)

    @cached_property
    def parameter_bytes(self) -> int:
        saved = self.run.trained.state_dict(keep_vars=True).values()
        return sum(one.nbytes for one in saved if isinstance(one, torch.Tensor) and not is_lazy(one))

    @property
    def embedding_bytes(self) -> int:
        """The learned embeddings, without Adam's two moments."""
        held = sum(table.nbytes for table in self.run.embeddings.values())
        return round(held * self.counts.nodes / self.run.graph.num_nodes)

    def learned_bytes(self, shares: int) -> int:
        """The learned rows that one of so many shares of a step reads, if it reads all types alike."""
        if not self.run.embeddings:
            return 0
        sources, targets, edges = self.batches(shares).size.blocks[0]
        return round(self.embedding_bytes * min(1, min(sources, targets + edges) / self.counts.nodes))

    @cached_property
    def buffer_bytes(self) -> int:
        """What a streamed graph's windows take."""
        return buffer.divide(self.run.options.memory).total_bytes if (buffer := buffer_of(self.run.graph)) else 0

    @property
    def node_bytes(self) -> int:
        """One node's rows of all the Input's tables, on a device."""
        tables, graph = self.run.program.input, self.run.program.graph
        if graph.schema is not None:  # on average
            sizes = (len(graph.rows_of_type(one.node_type)) * 4 * one.width for one in tables)
            return -(-sum(sizes) // graph.num_nodes)
        return sum(self.counts.row_bytes if isinstance(one, StoredFeatures) else 4 * one.width for one in tables)

    @cached_property
    def evaluated(self) -> Program:
        """The program of the model in evaluation mode."""
        with in_mode(self.run.model, training=False):
            return self.run.program.current()

    @cached_property
    def hub(self) -> Hub | None:
        """The largest that the exact inference of the validation and test nodes meets."""
        if (scored := self.scored) is None:
            return None
        task = scored.run.task
        nodes = [task.items(split).nodes for split in ("valid", "test") if task.has(split)]
        with evaluating(scored.run.model):
            return largest_hub(scored.evaluated, np.unique(np.concatenate(nodes))) if nodes else None

    def batches(self, shares: int) -> Batches:
        """Steps that are cut into so many shares: ranks times micro-batches."""
        run = self.run
        if shares not in self._batches and not self._draws:
            self._batches[shares] = run.sampler.estimate(self.counts, run.program.blocks, shares)
        if shares not in self._batches:
            size = drawn_size(run.schedule, run.graph, shares)
            with counting(ledger := Ledger()):
                next(run.schedule.epoch(0, micro_batches=shares))
            self._batches[shares] = Batches(size, len(run.schedule), ledger.counts["sampled"], ledger.counts["scanned"])
        return self._batches[shares]

    def largest(self, shares: int) -> StepSize:
        """The share that a budget must hold. It is larger than the usual one if only some steps reach a hub."""
        usual = self.batches(shares).size
        if not (self._draws and (self.run.options.memory or self.run.options.device_memory)):
            return usual
        if shares not in self._largest:
            sample = self.run.schedule.largest_share(shares)
            found = usual if sample is None else StepSize.of([sample], self.run.graph.num_nodes)
            self._largest[shares] = max(usual, found, key=lambda size: sum(map(sum, size.blocks)))
        return self._largest[shares]

    def ledger(self, size: StepSize, *, train: bool = True, autocast: bool = False, on_gpu: bool = False) -> Ledger:
        if (key := (size, train, autocast, on_gpu)) not in self._ledgers:
            with torch.autocast("cpu") if autocast else nullcontext(), holding_outputs() if on_gpu else nullcontext():
                self._ledgers[key] = trace_step(self.run.program, self.run.options, size, train=train)
        return self._ledgers[key]

    def inference(self, split: str) -> list[Size]:
        """Each level's size in the exact inference of a split, or of "all" nodes."""
        program, task, counts = self.evaluated, self.run.task, self.counts
        graph = program.edges.graph
        if split not in self._inference and self.is_real:
            nodes = np.arange(len(self.run.graph.nodes) if split == "all" else 0)
            if split != "all" and task.has(split):
                nodes = task.items(split).nodes
            self._inference[split] = level_sizes(graph, level_nodes(program, nodes))
        if split not in self._inference:
            seeds = max(1, counts.splits.get(split, counts.nodes))
            blocks = hop_sizes(counts, seeds, [-1] * (program.blocks or 0))[0]
            self._inference[split] = program.sizes(blocks or [Size(seeds, seeds, 0)])
        return self._inference[split]
