"""From a schedule to batches that are ready where the model is, made ahead on a thread and a stream of their own."""

from collections.abc import Generator, Iterator, Sequence, Sized
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from scalegnn.algorithms.fetching import fetch, placed_tables
from scalegnn.algorithms.inputs import Table
from scalegnn.algorithms.program import Inputs, Program
from scalegnn.coarsening.jitter import Jitter
from scalegnn.embeddings.features import LearnedFeatures
from scalegnn.engine.run import Run
from scalegnn.graph.blocks import Sample, Window, bare
from scalegnn.graph.edge_features import EdgeFeatures
from scalegnn.graph.features import ArrayFeatures, FeatureSource, RemoteFeatures
from scalegnn.graph.sets import NODES
from scalegnn.hardware.devices import is_out_of_memory, out_of_memory, release_all
from scalegnn.hardware.features import RowSource
from scalegnn.hardware.link import Mark
from scalegnn.hardware.placement import Placement
from scalegnn.kernels.index_ops import is_tensor, to_host
from scalegnn.kernels.random import derive_key
from scalegnn.progress import warn
from scalegnn.sampling.protocol import Schedule, Share
from scalegnn.tasks.protocol import Targets
from scalegnn.threads import prefetched


@dataclass(frozen=True, eq=False, kw_only=True)
class MicroBatch:
    """What one forward and backward pass takes: a whole step, or a share of it."""

    sample: Sample
    items: Sized
    targets: Targets
    key: int  # of its step's random numbers
    inputs: Inputs | None  # if they were fetched ahead
    feed: "Feed"  # that made it


def placed_inputs(program: Program, sample: Sample, tables: Sequence[RowSource], placement: Placement) -> Inputs:
    """A sample with its rows of `tables`, all where the model is."""
    if (window := sample.window) is not None:
        inputs = fetch(program, sample, [placement.passing(_in_window(program, one, window)) for one in program.input])
        return placement.move(
            replace(inputs, blocks=tuple(window.in_graph(one.of_type(NODES)) for one in inputs.blocks))
        )
    if placement.name == "device" and program.blocks:  # otherwise, features are looked up by ids on the host
        sample = replace(sample, blocks=placement.move(sample.blocks))
    return placement.move(fetch(program, sample, tables))


def _in_window(program: Program, table: Table, window: Window) -> FeatureSource:
    if isinstance(learned := table.source, LearnedFeatures):
        return replace(learned, stored=None if learned.stored is None else window.features, table_rows=window.rows)
    if table.source is program.edges.graph.features:
        return window.features
    rows = table.source.read(window.rows)
    return ArrayFeatures(rows) if rows.dtype == np.float32 else EdgeFeatures(rows)  # type: ignore[return-value]


class Feed:
    def __init__(self, run: Run, placement: Placement) -> None:
        self._run, self.placement, self._is_ready, self._jitter = run, placement, False, None
        coarsening = run.graph.coarsening
        # Propagated features have lost their noise on the original graph too.
        passes_messages = run.program.blocks != 0 and not run.program.is_preaggregated
        wants_noise = run.options.jitter and passes_messages and not run.graph.why_streamed
        if wants_noise and coarsening is not None and coarsening.feature_spread.any():
            self._jitter = Jitter(run.graph, run.options.seed, placement.device)

    def tables(self) -> list[RowSource]:
        return placed_tables(self._run.program, self.placement)

    def prepare(self) -> None:
        """Propagate and upload, once. Both streams may use the result."""
        run, placement = self._run, self.placement
        while not self._is_ready:
            try:
                self.tables()
                if run.program.blocks and is_tensor(placement.topology.indptr):
                    run.schedule.move_to(placement.topology)
                placement.link.drain()
                self._is_ready = True
                return
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                reason = str(error)
            run.schedule.move_to(run.program.edges.graph.topology)
            shrunk = run.options.placement != "device" and placement.shrink()
            release_all(placement.device)
            if not shrunk:
                raise out_of_memory(
                    placement.device, "The graph", reason, "Set placement='cached', and lower `device_memory`."
                )
            warn("The device has less room than was planned for, so fewer features are cached on it.", any_rank=True)

    def inputs(self, batch: MicroBatch) -> Inputs:
        return batch.inputs if batch.inputs and batch.feed is self else self.fetch(batch.sample, batch.key)

    def fetch(self, sample: Sample, key: int = 0) -> Inputs:
        tables = self.tables()
        if self._jitter is not None:
            are_features = [table.source is self._run.graph.features for table in self._run.program.input]
            tables = [
                self._jitter.on(one, key) if noisy else one for one, noisy in zip(tables, are_features, strict=True)
            ]
        if self._run.graph.coarsening is not None:
            blocks = (block.derived("counted", partial(replace, block, counted=True)) for block in sample.blocks)
            sample = replace(sample, blocks=tuple(blocks))
        return placed_inputs(self._run.program, sample, tables, self.placement)

    def _batch(self, sample: Sample, key: int, *, fetched: bool = False) -> MicroBatch:
        items = to_host(sample.seeds) if sample.items is None else sample.items
        return MicroBatch(
            sample=sample,
            items=items,
            targets=self._run.task.targets(items, sample.loss_weights, self.placement.tensor),
            key=key,
            feed=self,
            inputs=self.fetch(sample, key) if fetched and len(items) else None,
        )

    def empty_batch(self) -> MicroBatch:
        """For a rank that has no item in a step."""
        return self._batch(Sample(blocks=(bare(np.empty(0, np.int64)),)), 0)

    def steps(
        self, epoch: int, share: Share, *, start: int = 0, micro_batches: int = 1, deferred: Schedule | None = None
    ) -> Generator[Iterator[MicroBatch], None, None]:
        """Each step's micro-batches, none empty. With several, each gets its features only in its turn.

        A `deferred` schedule takes the place of the run's. Its samples have no blocks yet, so nothing is fetched.
        """
        self.prepare()
        schedule, options = self._run.schedule if deferred is None else deferred, self._run.options
        samples = schedule.epoch(epoch, start=start, share=share, micro_batches=micro_batches)
        keys = (derive_key(options.seed, "jitter", epoch, step) for step in count(start))
        is_far = self.placement.name != "host" or isinstance(self._run.graph.features, RemoteFeatures)
        # Each step changes learned embeddings, so they cannot be read ahead of it.
        fetched = is_far and micro_batches == 1 and not self._run.embeddings and deferred is None
        staged = self._staged(samples, keys, fetched=fetched)
        try:
            with closing(prefetched(staged, options.prefetch if schedule.threadsafe else 0)) as ready:
                for batches, mark in ready:
                    self.placement.link.receive(mark, batches)
                    if micro_batches > 1 and not schedule.divisible:
                        yield self._cut(batches[0], min(micro_batches, len(batches[0].items)))
                    else:
                        yield (batch for batch in batches if len(batch.items))
        finally:  # steps that were made ahead and never taken may still be reading the graph, which may now be freed
            self.placement.link.receive(self.placement.link.mark(), None)

    def _cut(self, batch: MicroBatch, shares: int) -> Iterator[MicroBatch]:
        return (self._batch(batch.sample.share(number, shares), batch.key) for number in range(shares))

    def _staged(
        self, steps: Iterator[list[Sample]], keys: Iterator[int], *, fetched: bool
    ) -> Iterator[tuple[list[MicroBatch], Mark]]:
        for key in keys:
            with self.placement.link.aside():
                if (samples := next(steps, None)) is None:
                    return
                batches = [self._batch(sample, key, fetched=fetched) for sample in samples]
                mark = self.placement.link.mark()
            yield batches, mark
