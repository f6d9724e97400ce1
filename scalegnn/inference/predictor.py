"""A model's outputs for any nodes: exactly where that can be done, else by sampling."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import torch
import xxhash
from torch import nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import LabelPropagation

from scalegnn import ranks
from scalegnn.algorithms.fetching import placed_tables
from scalegnn.algorithms.label_spreading import LabelSpreading
from scalegnn.algorithms.program import Program
from scalegnn.algorithms.recording.calling import Outputs
from scalegnn.algorithms.recording.probes import evaluating, in_mode
from scalegnn.algorithms.sweeps import held_matrices
from scalegnn.distributed.world import ALONE, World
from scalegnn.embeddings.features import tables_of
from scalegnn.engine.feed import placed_inputs
from scalegnn.engine.run import request_for
from scalegnn.errors import BudgetError
from scalegnn.files import spill_folder
from scalegnn.graph.arrays import checksums
from scalegnn.graph.blocks import Sample
from scalegnn.graph.data import GraphData
from scalegnn.graph.items import NodeItems
from scalegnn.hardware.devices import is_out_of_memory, out_of_memory, release_all
from scalegnn.hardware.placement import Placement, passing_placement
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.hardware.workspace import Workspace
from scalegnn.inference.exact import ExactInference
from scalegnn.inference.hubs import largest_hub
from scalegnn.inference.plan import InferencePlan
from scalegnn.kernels import products
from scalegnn.kernels.random import derive_key
from scalegnn.options import SmoothingOptions, TrainerOptions, default_fanout
from scalegnn.progress import Progress, format_bytes, warn
from scalegnn.sampling import Full, Neighbor
from scalegnn.sampling.protocol import Schedule
from scalegnn.sampling.streaming import schedule_for
from scalegnn.tasks.metrics import chunks
from scalegnn.tasks.scaling import TargetScale

# A block and the matrix that a layer makes of it, for each of its edges and targets.
_KEPT_EDGE_BYTES = 32


class Predictor:
    """`fallback` is how it samples when it cannot be exact, since neither layers nor the whole graph fit."""

    def __init__(
        self,
        graph: GraphData,
        program: Program,
        options: TrainerOptions,
        placement: Placement,
        world: World = ALONE,
        fallback: Neighbor | None = None,
        target_scale: TargetScale | None = None,
    ) -> None:
        self.graph, self.program, self._options = graph, program, options
        self._placement, self._world, self._target_scale = placement, world, target_scale
        self.fallback = fallback or Neighbor(default_fanout(program.depth))
        self.has_sampled, self.spilled_bytes = False, 0
        self.spreading = LabelSpreading(graph) if options.correct_and_smooth or not program.trains else None
        self._spread: tuple[object, np.ndarray] | None = None  # all nodes' scores, and what they depend on
        self._repeated: np.ndarray | None = None
        self._plan: InferencePlan | None = None
        self._samples: dict[object, list[Sample]] = {}

    @property
    def returns(self) -> Outputs:
        """What the columns of `predict` are. Spread labels come as logarithms, however the model ends."""
        return Outputs.plain(self.program.outputs) if self.spreading else self.program.returns

    def expect_again(self, nodes: np.ndarray) -> None:
        """These sorted, distinct nodes are predicted after every epoch, so keep what depends only on the graph."""
        self._repeated = nodes

    def workspace(self, *, frugal: bool = False) -> Workspace:
        """Within this rank's share of the budget."""
        memory = self._options.memory and self._options.memory // ranks.local_size()
        return Workspace(memory, self.graph.num_nodes, frugal=frugal)

    def predict_ids(
        self, ids: np.ndarray | None, fanout: Sequence[int] | None, *, show: bool, node_type: str | None = None
    ) -> np.ndarray:
        """`predict` in the user's own units, for checked ids within a type or for all. By default it is the target."""
        node_type = node_type or self.graph.target
        if self.program.graph.schema is not None and node_type not in self.program.results:
            other = self._for(self.follow().of_type(node_type, False), self._target_scale)
            return other.predict_ids(ids, fanout, show=show, node_type=node_type)
        among = self.graph.rows_of_type(node_type)
        rows = self.graph.to_rows(np.arange(len(among)) if ids is None else ids) + among.start
        out = self.predict(rows, fanout, show=show)
        if self._target_scale is not None:
            for some in chunks(out):
                out[some] = self._target_scale.to_user_units(torch.from_numpy(out[some])).numpy()
        return out if out.shape[1] == self.program.outputs else np.ascontiguousarray(out[:, : self.program.outputs])

    def follow(self) -> Program:
        """From now on, run the model as it is now in evaluation mode."""
        with in_mode(self.program.model, training=False):
            program = self.program.current()
        if program is not self.program:
            self.program, self._plan, self._samples, self._spread = program, None, {}, None
        if not self._placement.holds(program.edges.graph.topology):
            self._placement = passing_placement(program.edges.graph.topology, self._placement.device)
        return program

    def embed_ids(self, ids: np.ndarray | None, *, show: bool, node_type: str | None = None) -> np.ndarray:
        """The rows that the model's last linear map or layer takes."""
        program = self.follow().of_type(node_type or self.graph.target, True)
        return self._for(program).predict_ids(ids, None, show=show, node_type=node_type)

    def _for(self, program: Program, target_scale: TargetScale | None = None) -> "Predictor":
        options = replace(self._options, correct_and_smooth=False)
        fallback = replace(self.fallback, fanout=self.fallback.fanout[: program.depth])
        other = Predictor(self.graph, program, options, self._placement, self._world, fallback, target_scale)
        other.has_sampled = self.has_sampled
        return other

    def predict(self, nodes: np.ndarray, fanout: Sequence[int] | None, *, show: bool) -> np.ndarray:
        """[nodes, outputs] for rows in any order. Dropout is off, and repeats agree."""
        if self.spreading is None:
            return self.unsmoothed(nodes, fanout, show=show)
        self.follow()
        key = fanout, _state_of(self.program.model), [table.version for table in tables_of(self.graph).values()]
        if any(self._world.sum([self._spread is None or self._spread[0] != key])) or self._spread is None:
            self._spread = None
            self._spread = key, self._spread_labels(self.spreading, fanout, show)
        return _gathered(self._spread[1], nodes, self.workspace())

    def _spread_labels(self, spreading: LabelSpreading, fanout: Sequence[int] | None, show: bool) -> np.ndarray:
        """A few nodes' scores depend on all others', so all are computed, and kept until the weights change."""
        space, model = self.workspace(), self.program.model
        if self.program.trains:
            scores = self.unsmoothed(np.arange(self.graph.num_nodes), fanout, show=show)
            if not self.program.returns.is_plain:
                outputs, (scores,) = scores, space.matrices(len(scores), self.program.outputs)
                for rows in chunks(outputs):
                    scores[rows] = self.program.returns.logits(torch.from_numpy(outputs[rows])).numpy()
                del outputs
        else:
            scores = spreading.propagate(model, space, show=show)
        if smoothing := self._options.correct_and_smooth:
            scores = spreading.correct_and_smooth(scores, SmoothingOptions(**smoothing), space, show=show)
        self.spilled_bytes = max(self.spilled_bytes, space.spilled_bytes)
        return scores

    def unsmoothed(self, nodes: np.ndarray, fanout: Sequence[int] | None, *, show: bool) -> np.ndarray:
        """The model's own outputs."""
        if not len(nodes):  # only the width is wanted
            return np.empty((0, self.follow().width), np.float32)
        program, world = self.follow(), self._world
        if program.blocks == 0 or program.needs_whole_graph:  # it has nothing to sample
            fanout = None
        # Ranks divide the work only if they ask the same of the same weights. Then none can start again alone.
        if world.size > 1 and not world.agree((checksums(nodes.copy()), fanout, _state_of(self.program.model))):
            world = ALONE
        for frugal in (False, True) if world.size == 1 else (False,):
            try:
                return self._outputs_of(nodes, fanout, self.workspace(frugal=frugal), world, show)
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
        self.graph.check_unchanged()
        order = None
        if nodes is not self._repeated and (nodes[1:] <= nodes[:-1]).any():
            nodes, order = np.unique(nodes, return_inverse=True)
        with evaluating(self.program.model):
            plan = self._plan_for(nodes) if fanout is None and not self.program.whole_model else None
            if fanout is None and any(world.sum([not self._can_be_exact(plan, space)])):
                plan, fanout = None, self.fallback.fanout
            if plan is not None:
                self._make_room_for_hub(nodes, space)
                inference = ExactInference(plan, self._placement, world, space)
                with Progress("Inference", inference.rows, unit="row", show=show) as progress:
                    out = inference.run(progress.advance)
            else:
                out = self._by_batches(nodes, fanout, space, world if fanout else ALONE, show)
        self.graph.check_unchanged()
        out = out if order is None else _gathered(out, order, space)
        self.spilled_bytes = max(self.spilled_bytes, space.spilled_bytes)
        return out

    def _make_room_for_hub(self, nodes: np.ndarray, space: Workspace) -> None:
        if not self._options.memory or self._placement.device.type != "cpu":
            return
        if (hub := largest_hub(self.program, nodes)) and not space.reserve(hub.bytes):
            raise BudgetError(
                f"{hub.describe()}, which a memory budget of {format_bytes(self._options.memory)} has no room for. "
                "Raise `memory`, or sample with `fanout` or `eval_fanout`."
            )

    def _plan_for(self, nodes: np.ndarray) -> InferencePlan:
        if nodes is not self._repeated:
            return InferencePlan(self.program, nodes)
        if self._plan is None:
            self._plan = InferencePlan(self.program, nodes, kept=True)
        return self._plan

    def work(self, nodes: np.ndarray, fanout: Sequence[int] | None) -> float:
        """The cost of predicting the sorted `nodes`, in the unit of `Program.work`."""
        program = self.follow()
        if fanout is None and not program.whole_model:
            return self.program.work(self._plan_for(nodes).sizes)
        if fanout is None and self.graph.why_streamed:
            fanout = self.fallback.fanout
        return epoch_work(self.program, self.schedule(nodes, fanout))

    def schedule(self, nodes: np.ndarray, fanout: Sequence[int] | None) -> Schedule:
        sampler = Full() if fanout is None else Neighbor(fanout, batch_size=self.fallback.batch_size, shuffle=False)
        items, seed = NodeItems(self.graph, nodes), derive_key(self._options.seed, "evaluation")
        return schedule_for(sampler, request_for(self.program, items, seed, self._options.memory))

    def _can_be_exact(self, plan: InferencePlan | None, space: Workspace) -> bool:
        """Without a plan, the model would take the whole graph at once. The user is told of a first no."""
        obstacle = self._whole_graph_obstacle(space) if plan is None else self._activations_obstacle(plan, space)
        if obstacle and not self.has_sampled:
            self.has_sampled = True
            warn(f"{obstacle}, so predictions are sampled, with fan-outs {list(self.fallback.fanout)}, and not exact.")
        return obstacle is None

    def _activations_obstacle(self, plan: InferencePlan, space: Workspace) -> str | None:
        """A streamed graph is one that the disk has no room for, so its activations may have none either."""
        if (stored := self.graph.stored) is None or not self.graph.why_streamed or not self.program.blocks:
            return None
        needed = max(map(sum, held_matrices(self.program, plan.sizes, {}, set(), 0)))
        room = shutil.disk_usage(spill_folder()).free // 2 if stored.disk_bytes is None else stored.disk_bytes
        if space.fits(needed) or needed <= room:
            return None
        return f"Exact inference would hold {format_bytes(needed)}, more than memory and cache allow"

    def _whole_graph_obstacle(self, space: Workspace) -> str | None:
        assert self.program.whole_model is not None
        needed = self.program.whole_model.peak_bytes(self.graph.num_nodes, self.graph.num_edges)
        if self.graph.why_streamed or self.program.needs_whole_graph or self._placement.has_room(space, needed):
            return self.graph.why_streamed
        return f"This model would need about {format_bytes(needed)} for the whole graph"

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
        if nodes is not self._repeated or self.graph.why_streamed or not count:
            return samples, count
        first = next(samples)
        size = count * _KEPT_EDGE_BYTES * sum(block.size.targets + block.size.edges for block in first.blocks)
        if not self._placement.may_keep(space, size):
            return chain([first], samples), count
        self._samples[key] = [
            replace(sample, blocks=tuple(replace(block, is_reused=True) for block in sample.blocks))
            for sample in (first, *samples)
        ]
        return self._samples[key], count

    def _by_batches(
        self, nodes: np.ndarray, fanout: Sequence[int] | None, space: Workspace, world: World, show: bool
    ) -> np.ndarray:
        program, tables = self.program, placed_tables(self.program, self._placement)
        (out,) = space.matrices(len(nodes), program.width)
        out[:] = 0
        samples, count = self._samples_of(nodes, fanout, space, world)
        with Progress("Inference", count, unit="step", show=show) as progress:
            for sample in samples:
                if len(sample.seeds):
                    rows = program.forward(placed_inputs(program, sample, tables, self._placement), Stopwatch())
                    out[np.searchsorted(nodes, sample.seeds)] = rows.cpu().numpy()
                progress.advance()
        world.add_up(torch.from_numpy(out), self._placement.device)
        return out


def _gathered(matrix: np.ndarray, rows: np.ndarray, space: Workspace) -> np.ndarray:
    (out,) = space.matrices(len(rows), matrix.shape[1])
    products.gather(matrix, rows, out)
    return out


def _state_of(model: nn.Module) -> object:
    if isinstance(model, LabelPropagation):
        return model.num_layers, model.alpha
    saved = (one for one in model.state_dict(keep_vars=True).values() if torch.is_tensor(one) and not is_lazy(one))
    tensors = (tensor.detach().cpu().contiguous().reshape(-1) for tensor in saved)
    return [xxhash.xxh3_64_digest(tensor.view(torch.uint8).numpy().data) for tensor in tensors]


def epoch_work(program: Program, schedule: Schedule) -> float:
    """The forward passes of one epoch, judged by its first step."""
    with closing(schedule.epoch(0)) as steps:
        first = next((sample for (sample,) in steps if len(sample.seeds)), None)
    return 0 if first is None else len(schedule) * program.work(program.sizes([one.size for one in first.blocks]))
