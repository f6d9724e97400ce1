"""From a schedule to batches that are ready where the model is, made ahead on a thread and a stream of their own."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch

from scalegnn.algorithms.executors import Executor, sources_of
from scalegnn.coarsening.jitter import Jitter
from scalegnn.graph.batch import Batch, Inputs, Sample, bare
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import RemoteFeatures
from scalegnn.hardware.devices import is_out_of_memory, out_of_memory, release_all
from scalegnn.hardware.placement import Placement
from scalegnn.kernels.either import is_tensor, to_host
from scalegnn.kernels.random import derive_key
from scalegnn.options import TrainerOptions
from scalegnn.progress import warn
from scalegnn.sampling.protocol import WHOLE, Schedule, Share
from scalegnn.threads import prefetched
from scalegnn.training.tasks import NodeTask


def placed_sources(executor: Executor, graph: GraphData, placement: Placement) -> list[Any]:
    return [placement.source(source) for source in sources_of(executor, graph)]


def fetch(
    executor: Executor,
    graph: GraphData,
    placement: Placement,
    sample: Sample,
    change: Callable[[Any], Any] = lambda source: source,
) -> Inputs:
    if (window := sample.window) is not None:
        inputs = executor.fetch(sample, [placement.passing(window.features)])
        return placement.move(replace(inputs, blocks=tuple(map(window.in_graph, inputs.blocks))))
    # Features that are not all on the device are looked up by ids on the host.
    sample = placement.move(sample) if placement.name == "device" and executor.blocks else sample
    return placement.move(executor.fetch(sample, list(map(change, placed_sources(executor, graph, placement)))))


class Feed:
    def __init__(
        self,
        executor: Executor,
        graph: GraphData,
        placement: Placement,
        task: NodeTask,
        schedule: Schedule,
        options: TrainerOptions,
    ) -> None:
        self._executor, self._graph, self._placement, self._task = executor, graph, placement, task
        self.schedule, self._prefetch = schedule, options.prefetch if schedule.threadsafe else 0
        self._seed, self._jitter = options.seed, None
        # Propagated tables have lost their noise on the original graph too.
        if graph.coarsening and options.jitter and graph.coarsening.feature_spread.any() and not graph.why_streamed:
            self._jitter = Jitter(graph, options.seed, placement.device) if executor.tables is None else None
        self._is_ready = False

    def prepare(self, *, may_shrink: bool = False) -> None:
        """Propagate and upload, once. Both streams may use the result."""
        placement = self._placement
        while not self._is_ready:
            try:
                placed_sources(self._executor, self._graph, placement)
                if self._executor.blocks and is_tensor(placement.topology.indptr):
                    self.schedule.move_to(placement.topology)
                placement.drain()
                self._is_ready = True
                return
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                reason = str(error)
            self.schedule.move_to(self._graph.topology)
            shrunk = may_shrink and placement.shrink()
            release_all(placement.device)
            if not shrunk:
                raise out_of_memory(
                    placement.device, "The graph", reason, "Set placement='cached', and lower `device_memory`."
                )
            warn("The device has less room than was planned for, so fewer features are cached on it.", any_rank=True)

    def inputs(self, batch: Batch) -> Inputs:
        return batch._inputs or self._fetch(batch._sample, batch._key)

    def _fetch(self, sample: Sample, key: int) -> Inputs:
        jitter = self._jitter
        if self._graph.coarsening is not None:
            blocks = (block.derived("counted", partial(replace, block, counted=True)) for block in sample.blocks)
            sample = replace(sample, blocks=tuple(blocks))
        return fetch(self._executor, self._graph, self._placement, sample, lambda x: jitter.on(x, key) if jitter else x)

    def batch(self, sample: Sample, key: int = 0, *, fetched: bool = False) -> Batch:
        rows, move = to_host(sample.seeds), self._placement.tensor
        y, weights = self._task.targets(rows), sample.loss_weights
        soft, counted = self._task.pooled(rows)
        weights = counted if weights is None else weights if counted is None else weights * counted
        return Batch(
            seeds=torch.tensor(self._graph.to_ids(rows), dtype=torch.int64),
            y=move(y.numpy()),
            weight=None if weights is None else move(weights),
            _sample=sample,
            _mass=self._task.mass(y),
            _key=key,
            _inputs=self._fetch(sample, key) if fetched and len(rows) else None,
            _maker=self.schedule,
            _soft=None if soft is None else move(soft),
        )

    def steps(
        self, epoch: int, *, start: int = 0, share: Share = WHOLE, parts: int = 1
    ) -> Generator[Iterator[Batch], None, None]:
        """Each step's micro-batches, none empty. With several, each gets its features only in its turn."""
        self.prepare()
        samples = self.schedule.epoch(epoch, start=start, share=share, parts=parts)
        keys = (derive_key(self._seed, "jitter", epoch, step) for step in count(start))
        try:
            with closing(prefetched(self._staged(samples, parts, keys), self._prefetch)) as staged:
                for batches, mark in staged:
                    self._placement.receive(mark, batches)
                    if parts > 1 and not self.schedule.divisible:
                        yield self._cut(batches[0]._sample, batches[0]._key, parts)
                    else:
                        yield (batch for batch in batches if len(batch.seeds))
        finally:  # steps that were made ahead and never taken may still be reading the graph, which may now be freed
            self._placement.receive(self._placement.mark(), None)

    def empty_batch(self) -> Batch:
        """For a rank that has no seed in a step."""
        return self.batch(Sample(blocks=(bare(np.empty(0, np.int64)),)))

    def _cut(self, sample: Sample, key: int, parts: int) -> Iterator[Batch]:
        parts = min(parts, len(sample.seeds))
        return (self.batch(sample.part(number, parts), key) for number in range(parts))

    def _staged(
        self, steps: Iterator[list[Sample]], parts: int, keys: Iterator[int]
    ) -> Iterator[tuple[list[Batch], Any]]:
        placement = self._placement
        ahead = placement.name != "host" or isinstance(self._graph.features, RemoteFeatures)
        for key in keys:
            with placement.aside():
                if (samples := next(steps, None)) is None:
                    return
                batches = [self.batch(one, key, fetched=parts == 1 and ahead) for one in samples]
                mark = placement.mark()
            yield batches, mark
