"""Building a run from a model, a graph and options. The Trainer adds what users call."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scalegnn import ranks
from scalegnn.checks import unknown
from scalegnn.datasets.sources import load
from scalegnn.distributed.replica import Replica
from scalegnn.distributed.world import current_world
from scalegnn.errors import OptionError
from scalegnn.graph.batch import Batch
from scalegnn.graph.traffic import with_rates
from scalegnn.hardware.devices import choose_device, claim_device
from scalegnn.hardware.limits import limit_threads
from scalegnn.hardware.placement import DevicePlacement, Placement, passing_placement
from scalegnn.hardware.precision import Precision
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.options import TrainerOptions, default_fanout, from_keywords
from scalegnn.planning.choices import automatic, checked, fit_to
from scalegnn.planning.machines import Machine, this_machine
from scalegnn.planning.memory import validation_plan_bytes
from scalegnn.planning.workload import Workload
from scalegnn.progress import say
from scalegnn.public_graph import data_of
from scalegnn.sampling import Labor, Neighbor
from scalegnn.training.callbacks import Callback, TensorBoard
from scalegnn.training.checkpoints import Checkpoints
from scalegnn.training.checks import (
    check_options,
    check_representation,
    warn_of_direction,
    warn_of_lost_edges,
    warn_of_sampled_sums,
)
from scalegnn.training.feed import Feed
from scalegnn.training.identity import check_same, choices_of, identity_of, identity_of_objects, with_choices
from scalegnn.training.optimization import Optimization
from scalegnn.training.prediction import Predictor
from scalegnn.training.result import Result
from scalegnn.training.scoring import Scorer
from scalegnn.training.steps import Stepper
from scalegnn.training.tasks import LOWER_IS_BETTER, Loss, Metric, NodeTask


class Assembly:
    def __init__(
        self,
        model: nn.Module,
        graph: Any,
        *,
        sampler: Any = None,
        loss: Loss | None = None,
        metrics: Mapping[str, Metric] | None = None,
        callbacks: Sequence[Callback] = (),
        **options: Any,
    ) -> None:
        if isinstance(graph, nn.Module):
            raise OptionError("The Trainer takes the model first: Trainer(model, graph).")
        chosen = self._options = from_keywords(TrainerOptions, options)
        self.model, self._world = model, current_world()
        self.result: Result | None = None  # of the latest `fit`, even an interrupted one
        self._results: list[Result] = []  # of the fits that ended, and for checkpoints the weights that each left
        self._earlier_weights: list[dict[str, Any]] = []
        self._preprocessing, self._epochs_begun, self._stop_requested = Stopwatch(), 0, False
        self._scorers: list[Scorer] = []
        self._pretrained: Result | None = None  # while the original graph has yet to be finished on
        limit_threads()
        with self._world.together("Trainer", steady=False):
            self.graph = load(graph)
            self._data = data_of(self.graph)
            with self._preprocessing.section("all" if chosen.coarsen is not None else None):
                work = Workload(model, self._data, sampler, chosen)
            check_options(work)
            self._outputs = work.outputs
            self.device = choose_device(chosen.device if work.executor.trains else "cpu", model, ranks.local_rank())
            self._task_on = partial(
                NodeTask,
                outputs=work.outputs,
                class_weights=chosen.class_weights,
                loss=loss,
                extra_metrics=metrics,
                device=self.device,
            )
            self._set_up_monitoring(work, callbacks)
            with self._preprocessing.section("all"):
                work = self._settled(work)
                weighs_loss = work.schedule.weighs_loss
            if loss is not None and weighs_loss:
                raise OptionError(
                    "GraphSAINT weighs each seed's loss, and a custom `loss` gives only their mean. Set coverage=0, "
                    "or use `batch.weight` in a loop of your own."
                )
            self._set_up_model(work)
            self._train_on(work)
            if (self._checkpoints or self._data.traffic) and self._executor.trains:
                self._identity["training"] |= identity_of_objects(self._optimization, self._metric, loss)
            if self._checkpoints and (saved := self._checkpoints.saved):
                self._check_resumable(saved)
                self.model.load_state_dict(saved["best"]["_weights"] or saved["model"])  # for `evaluate` without `fit`

    def _check_resumable(self, saved: dict[str, Any]) -> None:
        advice = "Resume with what it was started with, or use another folder."
        check_same(self._identity, saved["identity"], f"The checkpoint in {self._options.checkpoint}", advice)

    def _set_up_monitoring(self, work: Workload, callbacks: Sequence[Callback]) -> None:
        chosen, self._task = self._options, self._task_on(work.graph)
        self._metric = chosen.monitor or self._task.metric_names[0]
        if self._metric not in self._task.metric_names:
            raise unknown("metric", self._metric, self._task.metric_names)
        self._minimize = self._metric in LOWER_IS_BETTER if chosen.minimize is None else chosen.minimize
        if not isinstance(callbacks, Sequence) or not all(isinstance(one, Callback) for one in callbacks):
            raise OptionError("`callbacks` is a list of objects whose class derives from scalegnn.Callback.")
        logs = chosen.tensorboard and self._world.rank == 0
        self._callbacks = [*callbacks, *([TensorBoard(chosen.tensorboard)] if logs else [])]

    def _machine(self) -> Machine:
        return this_machine(self.device, self._world.size, ranks.local_size())

    def _settled(self, work: Workload) -> Workload:
        """With the choices of the checkpoint, or with rank 0's; and the same as both in all else."""
        world, chosen = self._world, work.options
        self._checkpoints = Checkpoints(chosen, world) if chosen.checkpoint else None
        saved = self._checkpoints and self._checkpoints.saved
        if saved:
            work = with_choices(work, saved["choices"], self.device, world.size)
        elif chosen.auto:
            picked = automatic(work, self._machine()) if world.rank == 0 else work
            choices = world.first(choices_of(picked, self.device, "", 1, 0))
            work = picked if world.rank == 0 else with_choices(work, choices, self.device, world.size)
        if self._checkpoints or world.size > 1 or self._data.traffic:
            self._identity = identity_of(work)
            for other in world.every(self._identity):
                check_same(self._identity, other, "Another rank", "Give every rank the same.")
        if saved:
            self._check_resumable(saved)
        return work

    def _set_up_model(self, work: Workload) -> None:
        chosen = work.options
        self._precision = Precision(chosen.precision or "fp32", self.device)
        self._memory = chosen.memory and chosen.memory // ranks.local_size()
        check_representation(work, self.device)
        if self._world.size > 1:
            claim_device(self.device, ranks.local_rank(), ranks.local_size())
        if self.device.type != "cpu":
            gc.collect()  # an earlier Trainer may still hold the device
        self.model.to(self.device)
        if work.executor.trains:
            self._optimization = Optimization(self.model, chosen, self._precision)
        self._replica = Replica(work.executor, self._world) if self._world.size > 1 and work.executor.trains else None

    def _train_on(self, work: Workload) -> None:
        """Take from the plan what the user left open, and build the run on it."""
        graph, chosen = work.graph, work.options
        self._work, self._executor, self._sampler, self._schedule = work, work.executor, work.sampler, work.schedule
        setup = self._setup = checked(fitted := fit_to(work, self._machine()))
        self._spare_bytes = self._memory and self._memory - fitted.least_host_bytes
        self._placement = Placement(graph.topology)
        if setup.placement != "host":
            self._placement = DevicePlacement(
                graph.topology, self.device, setup.placement, setup.cached_rows, chosen.device_memory
            )
        self._feed = Feed(work.executor, graph, self._placement, self._task, self._schedule, chosen)
        self._stepper = Stepper(self, setup.accumulate)
        self._scorers = [Scorer(graph, self._task, self._predictor_on(work, self._placement))] + [
            one for one in self._scorers if one.graph is self._data is not graph
        ]
        if chosen.eval_fanout:  # refuse a wrong depth now, not after an epoch
            self._scorers[0].predictor.schedule(self._task.training_seeds, chosen.eval_fanout)
        self._sampled_validation = self._scorers[0].predictor.fallback.fanout if warn_of_sampled_sums(work) else None
        if graph.coarsening is None:
            warn_of_direction(work)
        warn_of_lost_edges(work)

    def _predictor_on(self, work: Workload, placement: Placement) -> Predictor:
        nearest = Neighbor(default_fanout(max(1, work.executor.depth)))
        if isinstance(work.sampler, Neighbor | Labor):
            nearest = Neighbor(work.sampler.fanout, batch_size=work.sampler.batch_size)
        return Predictor(
            work.executor,
            work.graph,
            self._outputs,
            placement,
            fallback=nearest,
            memory=self._memory,
            world=self._world,
            seed=work.options.seed,
            smoothing=work.options.correct_and_smooth,
            keeps_plan=self._spare_bytes is None or validation_plan_bytes(work) <= self._spare_bytes,
        )

    def _scorer(self) -> Scorer:
        """Scores come from the original of a coarse graph, which is opened only when one is wanted."""
        if (work := self._work.original) is None:
            raise OptionError(f"Scores come from the original of {self._data.name}, which is not at hand.")
        if all(one.graph is not work.graph for one in self._scorers):
            predictor = self._predictor_on(work, passing_placement(work.graph.topology, self.device))
            self._scorers.append(Scorer(work.graph, self._task_on(work.graph), predictor))
        return next(one for one in self._scorers if one.graph is work.graph)

    def _has(self, part: str) -> bool:
        return self._work.original is not None and self._scorer().task.has(part)

    @property
    def _predictor(self) -> Predictor:
        """For the graph that the Trainer was given."""
        return (next((one for one in self._scorers if one.graph is self._data), None) or self._scorer()).predictor

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if not self._executor.trains:
            raise OptionError("Label propagation has no weights, and so no optimiser.")
        return self._optimization.optimizer

    def _prepare(self) -> None:
        if self._executor.trains:
            with self._preprocessing.section("all"):
                self._feed.prepare(may_shrink=self._options.placement != "device")
            if self._placement.name == "cached":
                self._setup = replace(self._setup, placement="cached", cached_rows=self._placement.cached_rows)

    def _forward(self, batch: Batch, watch: Stopwatch) -> Tensor:
        with watch.section("fetch"):
            inputs = self._feed.inputs(batch)
        with self._precision.forward():
            return self._executor(inputs, watch).float()

    def _over_ranks(self, traffic: dict[str, float] | None) -> dict[str, float] | None:
        """The sum of every rank's counts, and the mean of their waiting."""
        if traffic is None:
            return None
        every = self._world.every(traffic)
        total = {name: sum(one[name] for one in every) for name in traffic}
        return with_rates(total | {"waiting_seconds": total["waiting_seconds"] / len(every)})

    def _next_epoch(self) -> int:
        self._epochs_begun += 1
        return self._epochs_begun - 1

    def _say(self, message: str) -> None:
        if not self._options.quiet:
            say(message)
