"""A model's outputs for any nodes: exactly where that can be done, else by sampling."""

import copy
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch_geometric.nn import LabelPropagation

from scalegnn import ranks
from scalegnn.algorithms.executors import Execution, Executor, make_executor, request_for
from scalegnn.algorithms.label_spreading import LabelExecutor, LabelSpreading
from scalegnn.algorithms.layerwise import LayerwiseExecutor
from scalegnn.algorithms.probes import evaluating
from scalegnn.algorithms.subgraph import SubgraphExecutor
from scalegnn.distributed.world import ALONE, World
from scalegnn.errors import OptionError
from scalegnn.files import spill_folder
from scalegnn.graph.arrays import checksums
from scalegnn.graph.batch import Sample
from scalegnn.graph.data import GraphData
from scalegnn.hardware.devices import choose_device, is_out_of_memory, out_of_memory, release_all
from scalegnn.hardware.placement import Placement, passing_placement
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.hardware.workspace import Workspace
from scalegnn.kernels import products
from scalegnn.kernels.random import derive_key
from scalegnn.options import SmoothingOptions, TrainerOptions, default_fanout
from scalegnn.progress import Progress, format_bytes, warn
from scalegnn.sampling import Full, Neighbor
from scalegnn.sampling.protocol import Sampler, Schedule
from scalegnn.sampling.streaming import schedule_for
from scalegnn.training.feed import fetch
from scalegnn.training.inference import ExactInference
from scalegnn.training.inference_plan import InferencePlan

# A block and the matrix that a layer makes of it, for each of its edges and targets.
_KEPT_EDGE_BYTES = 32


class Predictor:
    """`fallback` is how a model that cannot run by layers samples, when the whole graph does not fit."""

    def __init__(
        self,
        executor: Executor,
        graph: GraphData,
        outputs: int,
        placement: Placement,
        *,
        fallback: Neighbor,
        memory: int | None,
        seed: int,
        smoothing: Mapping[str, Any] | None = None,
        world: World = ALONE,
        keeps_plan: bool = True,
    ) -> None:
        self._executor, self._graph, self._outputs = executor, graph, outputs
        self.fallback, self._memory, self._seed = fallback, memory, derive_key(seed, "evaluation")
        self._placement, self._world, self.has_sampled = placement, world, False
        self._whole_memory = memory and memory * ranks.local_size()
        self._smoothing = SmoothingOptions(**smoothing) if smoothing else None
        self._spreading = LabelSpreading(graph) if smoothing or not executor.trains else None
        self._spread: tuple[object, np.ndarray] | None = None  # all nodes' scores, and what they depend on
        self.spilled_bytes = 0
        self._keeps_plan = keeps_plan
        self._repeated: np.ndarray | None = None
        self._plan: InferencePlan | None = None
        self._samples: dict[object, list[Sample]] = {}

    def expect_again(self, nodes: np.ndarray) -> None:
        """These sorted, distinct nodes are predicted after every epoch, so keep what depends only on the graph."""
        self._repeated = nodes if self._keeps_plan else None

    def _plan_for(self, executor: LayerwiseExecutor, nodes: np.ndarray) -> InferencePlan:
        if nodes is not self._repeated:
            return InferencePlan(executor, self._graph, nodes)
        if self._plan is None:
            self._plan = InferencePlan(executor, self._graph, nodes, kept=True)
        return self._plan

    @property
    def spreads_labels(self) -> bool:
        return self._spreading is not None

    def predict_ids(self, ids: np.ndarray | None, fanout: Sequence[int] | None, *, show: bool) -> np.ndarray:
        """`predict` for the user's own checked ids, or for all of them."""
        return self.predict(
            self._graph.to_rows(np.arange(self._graph.num_nodes) if ids is None else ids), fanout, show=show
        )

    def embed_ids(self, ids: np.ndarray | None, *, show: bool) -> np.ndarray:
        """The rows that the model's last linear map or layer takes."""
        if not isinstance(self._executor, LayerwiseExecutor):
            raise OptionError(f"There are no embeddings of a model that runs on {self._executor.path}.")
        other, nodes = copy.copy(self), np.arange(self._graph.num_nodes) if ids is None else ids
        other._executor, other._spreading = self._executor.embedder(), None
        other.fallback = replace(self.fallback, fanout=self.fallback.fanout[: max(1, other._executor.depth)])
        other._outputs = other._width()
        return other.predict_ids(nodes, None, show=show)

    def _width(self) -> int:
        schedule = self.schedule(np.zeros(1, np.int64), [1] * len(self.fallback.fanout))
        with evaluating(self._executor), closing(schedule.epoch(0)) as steps:
            return self._executor(
                fetch(self._executor, self._graph, self._placement, next(steps)[0]), Stopwatch()
            ).shape[1]

    def predict(self, nodes: np.ndarray, fanout: Sequence[int] | None, *, show: bool) -> np.ndarray:
        """[nodes, outputs] for rows in any order. Dropout is off, and repeats agree."""
        if self._spreading is None:
            return self.unsmoothed(nodes, fanout, show=show)
        key = fanout, _state_of(self._executor.model)
        if any(self._world.sum([self._spread is None or self._spread[0] != key])) or self._spread is None:
            self._spread = None
            self._spread = key, self._spread_labels(self._spreading, fanout, show)
        (out,) = Workspace(self._memory, self._graph.num_nodes).matrices(len(nodes), self._outputs)
        products.gather(self._spread[1], nodes, out)
        return out

    def _spread_labels(self, spreading: LabelSpreading, fanout: Sequence[int] | None, show: bool) -> np.ndarray:
        """A few nodes' scores depend on all others', so all are computed, and kept until the weights change."""
        space = Workspace(self._memory, self._graph.num_nodes)
        if isinstance(self._executor, LabelExecutor):
            scores = spreading.propagate(self._executor.model.num_layers, self._executor.model.alpha, space, show=show)
        else:
            scores = self.unsmoothed(np.arange(self._graph.num_nodes), fanout, show=show)
        if self._smoothing is not None:
            scores = spreading.correct_and_smooth(scores, self._smoothing, space, show=show)
        self.spilled_bytes = max(self.spilled_bytes, space.spilled_bytes)
        return scores

    def unsmoothed(self, nodes: np.ndarray, fanout: Sequence[int] | None, *, show: bool) -> np.ndarray:
        """The model's own outputs."""
        fanout = fanout if self._executor.blocks != 0 else None  # it has nothing to sample
        # Ranks divide the work only if they ask the same of the same weights. Then none can start again alone.
        asked = self._world.size > 1 and (
            checksums(np.ascontiguousarray(nodes)),
            fanout,
            _state_of(self._executor.model),
        )
        world = self._world if self._world.agree(asked) else ALONE
        for frugal in (False, True)[: 1 + (world.size == 1)]:
            try:
                return self._outputs_of(
                    nodes, fanout, Workspace(self._memory, self._graph.num_nodes, frugal=frugal), world, show
                )
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                reason = str(error)
            release_all(self._placement.device)
        raise out_of_memory(
            self._placement.device, "Inference, even in its smallest chunks,", reason, "Set `eval_fanout`."
        )

    def _outputs_of(
        self, nodes: np.ndarray, fanout: Sequence[int] | None, space: Workspace, world: World, show: bool
    ) -> np.ndarray:
        order = None
        if nodes is not self._repeated and (nodes[1:] <= nodes[:-1]).any():
            nodes, order = np.unique(nodes, return_inverse=True)
        if not len(nodes):
            return np.empty((0, self._outputs), np.float32)
        with evaluating(self._executor):
            plan = None
            if fanout is None and isinstance(self._executor, LayerwiseExecutor):
                plan = ExactInference(
                    self._executor, self._graph, self._plan_for(self._executor, nodes), self._placement, world
                )
                if any(world.sum([not self._activations_fit(plan, space)])):
                    plan, fanout = None, self.fallback.fanout
            if plan is not None:
                with Progress("Inference", plan.rows, unit="row", show=show) as progress:
                    out = plan.run(space, progress.advance)
            else:
                if fanout is None and any(world.sum([not self._whole_graph_fits(space)])):
                    fanout = self.fallback.fanout
                out = self._by_batches(nodes, fanout, space, world if fanout else ALONE, show)
        if order is not None:
            distinct, (out,) = out, space.matrices(len(order), self._outputs)
            products.gather(distinct, order, out)
        self.spilled_bytes = max(self.spilled_bytes, space.spilled_bytes)
        return out

    def work(self, nodes: np.ndarray, fanout: Sequence[int] | None) -> float:
        """The cost of predicting the sorted `nodes`, in the executor's unit."""
        if fanout is None and self._graph.why_streamed and not isinstance(self._executor, LayerwiseExecutor):
            fanout = self.fallback.fanout
        if fanout is None and isinstance(self._executor, LayerwiseExecutor):
            return self._executor.work(self._plan_for(self._executor, nodes).sizes)
        return epoch_work(self._executor, self.schedule(nodes, fanout))

    def schedule(self, nodes: np.ndarray, fanout: Sequence[int] | None) -> Schedule:
        sampler: Sampler = Full()
        if fanout is not None:
            sampler = Neighbor(fanout, batch_size=self.fallback.batch_size, shuffle=False)
        request = request_for(self._executor, self._graph, nodes, self._seed)
        return schedule_for(sampler, replace(request, memory=self._whole_memory))

    def _activations_fit(self, plan: ExactInference, space: Workspace) -> bool:
        """A streamed graph is one that the disk has no room for, so its activations may have none either."""
        stored = self._graph.stored
        if stored is None or not stored.why_streamed or space.fits(plan.peak_bytes):
            return True
        room = shutil.disk_usage(spill_folder()).free // 2 if stored.disk_bytes is None else stored.disk_bytes
        if plan.peak_bytes > room:
            self._say_sampled(
                f"Exact inference would hold {format_bytes(plan.peak_bytes)}, more than memory and cache allow"
            )
        return plan.peak_bytes <= room

    def _say_sampled(self, why: str) -> None:
        if not self.has_sampled:
            self.has_sampled = True
            warn(f"{why}, so predictions are sampled, with fan-outs {list(self.fallback.fanout)}, and not exact.")

    def _whole_graph_fits(self, space: Workspace) -> bool:
        assert isinstance(self._executor, SubgraphExecutor)
        needed = self._executor.peak_bytes(self._graph.num_nodes, self._graph.num_edges)
        if not self._graph.why_streamed and self._placement.has_room(space, needed):
            return True
        self._say_sampled(
            self._graph.why_streamed or f"This model would need about {format_bytes(needed)} for the whole graph"
        )
        return False

    def _samples_of(
        self, nodes: np.ndarray, fanout: Sequence[int] | None, space: Workspace, world: World
    ) -> tuple[Iterable[Sample], int]:
        """This rank's, and their number. Each rank takes a run of whole batches, so they are those of one process."""
        key = fanout and tuple(fanout), world.size
        if nodes is self._repeated and key in self._samples:
            return self._samples[key], len(self._samples[key])
        schedule = self.schedule(nodes, fanout)
        steps = world.run_of(len(schedule))
        count = steps.stop - steps.start
        samples = (sample for (sample,) in islice(schedule.epoch(0, start=steps.start), count))
        if nodes is not self._repeated or self._graph.why_streamed or not count:
            return samples, count
        first = next(samples)
        size = count * _KEPT_EDGE_BYTES * sum(sum(block.size[1:]) for block in first.blocks)
        if not self._placement.may_keep(space, size):
            return chain([first], samples), count
        self._samples[key] = [first, *samples]
        return self._samples[key], count

    def _by_batches(
        self, nodes: np.ndarray, fanout: Sequence[int] | None, space: Workspace, world: World, show: bool
    ) -> np.ndarray:
        (out,) = space.matrices(len(nodes), self._outputs)
        out[:] = 0
        samples, count = self._samples_of(nodes, fanout, space, world)
        with Progress("Inference", count, unit="step", show=show) as progress:
            for sample in samples:
                if len(sample.seeds):
                    rows = self._executor(fetch(self._executor, self._graph, self._placement, sample), Stopwatch())
                    out[np.searchsorted(nodes, sample.seeds)] = rows.cpu().numpy()
                progress.advance()
        world.add_up(torch.from_numpy(out), self._placement.device)
        return out


def predictor_for(model: nn.Module, graph: GraphData, options: TrainerOptions) -> Predictor:
    """For a model that is not being trained."""
    executor, outputs = make_executor(model, graph, Execution())
    device = choose_device(options.device if executor.trains else "cpu", model)
    model.to(device)
    return Predictor(
        executor,
        graph,
        outputs,
        passing_placement(graph.topology, device),
        fallback=Neighbor(default_fanout(max(1, executor.depth))),
        memory=options.memory,
        seed=0,
        smoothing=options.correct_and_smooth,
    )


def _state_of(model: nn.Module) -> object:
    if isinstance(model, LabelPropagation):
        return model.num_layers, model.alpha
    tensors = (tensor.detach().cpu().contiguous().reshape(-1) for tensor in model.state_dict().values())
    return [xxhash.xxh3_64_digest(tensor.view(torch.uint8).numpy().data) for tensor in tensors]


def epoch_work(executor: Executor, schedule: Schedule) -> float:
    """The forward passes of one epoch, judged by its first step."""
    with closing(schedule.epoch(0)) as steps:
        (first,) = next((samples for samples in steps if len(samples[0].seeds)), [None])
    assert not isinstance(executor, LabelExecutor)
    return 0 if first is None else len(schedule) * executor.work([block.size for block in first.blocks])
