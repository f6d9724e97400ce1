"""Sampling from a streamed graph: each epoch deals its runs into windows, and trains on one after another.

The idea is that of MariusGNN's partition buffer (Waleffe et al. 2023).
"""

from collections.abc import Generator
from dataclasses import replace

import numpy as np

from scalegnn.errors import OptionError
from scalegnn.graph.blocks import Sample, Window, bare
from scalegnn.graph.data import GraphData
from scalegnn.graph.items import NodeItems
from scalegnn.kernels.random import derive_key
from scalegnn.sampling.cluster import Cluster, PartSchedule
from scalegnn.sampling.full import Full
from scalegnn.sampling.neighbor import FromItems
from scalegnn.sampling.protocol import WHOLE, Request, Sampler, Schedule, Share, UnitSchedule
from scalegnn.storage.buffer import Buffer

# The steps that were sampled ahead keep the last window alive, so the next but one waits for them.
_STEPS_BEFORE_LOADING = 4


def buffer_of(graph: GraphData) -> Buffer | None:
    return getattr(graph.stored, "buffer", None)


def schedule_for(sampler: Sampler, request: Request) -> Schedule:
    buffer = buffer_of(request.graph)
    if not isinstance(request.items, NodeItems):
        if buffer is not None:
            raise OptionError("Streaming a graph works only for node labels. Raise `cache_size`.")
        if not isinstance(sampler, FromItems | Full):
            raise OptionError(
                f"{sampler} works only for node labels. It chooses a step's nodes itself, so a link's negatives "
                "would not be among them. Use the neighbor, labor, shadow or full sampler."
            )
    return sampler.schedule(request) if buffer is None else Rotation(sampler, request, buffer)


def _shares(total: int, weights: np.ndarray) -> np.ndarray:
    """Whole numbers of at least 1 that add up to `total`, as nearly in proportion to `weights` as that allows."""
    beyond = (weights * total / weights.sum() - 1).clip(min=0)
    marks = np.rint(np.cumsum(beyond) / (beyond.sum() or 1) * (total - len(weights))).astype(np.int64)
    return 1 + np.diff(marks, prepend=0)


class Rotation(Schedule):
    """A window's units (seeds or parts) get a share of the epoch's steps, so that batches are nearly equal."""

    def __init__(self, sampler: Sampler, request: Request, buffer: Buffer) -> None:
        graph, layout = request.graph, request.graph.layout
        self._sampler, self._request, self._buffer = sampler, request, buffer
        self._division = buffer.divide(request.memory, with_edge_ids=request.edge_ids)
        cuts = self._division.cuts
        if isinstance(sampler, Cluster) and layout and sampler.parts in (None, layout.num_parts):
            self._pieces = np.union1d(layout.starts, cuts)
            units = self._pieces[np.unique(np.searchsorted(self._pieces, request.seeds, "right") - 1)]
            each, self.divisible = sampler.parts_per_batch, request.layers is None
        elif isinstance(sampler, FromItems):
            units, each, self.divisible = request.seeds, sampler.batch_size, True
        else:
            raise OptionError(
                f"{graph.why_streamed}, so batches come from a few parts at a time. That works with the neighbor, "
                "labor and shadow samplers, and with cluster on the parts that the graph is stored in; not with "
                f"{sampler}. Use one of those, or raise `cache_size`."
            )
        self._units = np.diff(np.searchsorted(units, cuts))
        self._useful = np.flatnonzero(self._units)
        size = self._division.run_bytes[self._useful].sum()
        self._windows = min(len(self._useful), -(-size // self._division.window_bytes))
        self._steps = int(max(self._windows, -(-len(units) // each)))
        window = buffer.window(self._plan(0)[0][0], self._division)
        self.facts = {
            "windows": int(self._windows),
            "buffer_bytes": self._division.total_bytes,
            "parts_in_window": int(layout.num_parts * self._division.window_bytes / self._division.run_bytes.sum())
            if layout
            else 0,
            "resident_nodes": window.first,
            "edges_in_window": window.share_of_edges(),
        }
        self._inner(window, self._plan(0)[0][0], 0, 0)  # so that the sampler's own refusals come now

    def __len__(self) -> int:
        return self._steps

    def _plan(self, epoch: int) -> list[tuple[np.ndarray, int]]:
        """Each window's runs, [runs, 2], and its number of steps."""
        division, order = self._division, self._useful
        if getattr(self._sampler, "shuffle", True):
            order = self._request.random("runs", epoch).permutation(order)
        middles = np.cumsum(division.run_bytes[order]) - division.run_bytes[order] / 2
        window_of = (middles * self._windows / division.run_bytes[order].sum()).astype(np.int64)
        groups = [np.sort(order[window_of == number]) for number in np.unique(window_of)]
        steps = _shares(self._steps, np.array([self._units[group].sum() for group in groups]))
        spans = [np.stack([division.cuts[group], division.cuts[group + 1]], axis=1) for group in groups]
        return list(zip(spans, steps.tolist(), strict=True))

    def _inner(self, window: Window, runs: np.ndarray, epoch: int, number: int) -> tuple[UnitSchedule, np.ndarray]:
        """The sampler at work on a window, and its units in this epoch's order."""
        request, rows = self._request, window.rows[window.first :]
        seeds = np.concatenate([request.seeds[start:stop] for start, stop in np.searchsorted(request.seeds, runs)])
        graph = GraphData.of(window.topology, window.features, name=request.graph.name)
        items = NodeItems(graph, window.first + np.searchsorted(rows, seeds))
        small = replace(request, graph=graph, items=items, seed=derive_key(request.seed, "window", number))
        if not isinstance(self._sampler, Cluster):
            inner = self._sampler.schedule(small)
            assert isinstance(inner, UnitSchedule)
            return inner, np.concatenate(inner.steps(epoch))
        part_of = np.r_[np.zeros(window.first, np.int64), np.searchsorted(self._pieces, rows, "right")].astype(np.int32)
        parts = small.random("parts", epoch).permutation(np.unique(part_of[small.seeds]))
        return PartSchedule(small, part_of, len(self._pieces), lambda _: [parts]), parts

    def epoch(
        self, number: int, *, start: int = 0, share: Share = WHOLE, micro_batches: int = 1
    ) -> Generator[list[Sample], None, None]:
        plan, step = self._plan(number), 0
        for k, (runs, steps) in enumerate(plan):
            if step + steps > start:
                window = self._buffer.window(runs, self._division)
                inner, units = self._inner(window, runs, number, k)
                for done, batch in enumerate(np.array_split(units, steps)):
                    if done >= min(_STEPS_BEFORE_LOADING, steps // 2) and k + 1 < len(plan):
                        self._buffer.start(plan[k + 1][0], self._division)
                    if step + done >= start:
                        samples = inner.samples(batch, number, step + done, share, micro_batches) if len(batch) else []
                        samples = [
                            replace(window.with_graph_edge_ids(one), window=window, items=None) for one in samples
                        ]
                        yield samples or [Sample(blocks=(bare(batch),))]
                del window, inner
            step += steps
