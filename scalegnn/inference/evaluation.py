"""Scoring a run's model. Scores come from the original of a coarse graph, which is opened only when one is wanted."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from scalegnn.algorithms.recording.calling import Outputs
from scalegnn.algorithms.sweeps import plan_bytes
from scalegnn.checks import unknown
from scalegnn.distributed.world import World
from scalegnn.engine.run import Run
from scalegnn.errors import OptionError
from scalegnn.hardware.placement import Placement, passing_placement
from scalegnn.inference.predictor import Predictor
from scalegnn.sampling import Labor, Neighbor
from scalegnn.tasks.classes import ClassScores
from scalegnn.tasks.nodes import NodeTask
from scalegnn.tasks.protocol import Baseline, lower_is_better


class Predicted(NamedTuple):
    """The outputs of all nodes that a split needs."""

    split: str
    out: np.ndarray
    returns: Outputs


def monitored_metric(run: Run) -> str:
    metric = run.options.monitor or run.task.metric_names[0]
    if metric not in run.task.metric_names:
        raise unknown("metric", metric, run.task.metric_names)
    return metric


class Evaluation:
    """`spare_bytes` is what a memory budget leaves over for validation to keep; None without a budget."""

    def __init__(self, run: Run, placement: Placement, world: World, spare_bytes: int | None) -> None:
        self._run, self._world, self._spare_bytes = run, world, spare_bytes
        self.metric = monitored_metric(run)
        self.minimize = lower_is_better(self.metric, run.options.minimize)
        self.on_training_graph = self._predictor(run, placement)

    def _predictor(self, run: Run, placement: Placement) -> Predictor:
        fallback = None
        if isinstance(run.sampler, Neighbor | Labor):
            fallback = Neighbor(run.sampler.fanout, batch_size=run.sampler.batch_size)
        return Predictor(run.graph, run.program, run.options, placement, self._world, fallback, run.target_scale)

    @property
    def original(self) -> Run:
        if self._run.original is None:
            raise OptionError(f"Scores come from the original of {self._run.given.name}, which is not at hand.")
        return self._run.original

    @cached_property
    def on_original(self) -> Predictor:
        if (run := self.original) is self._run:
            return self.on_training_graph
        return self._predictor(run, passing_placement(run.program.edges.graph.topology, run.device))

    def has(self, split: str) -> bool:
        return self._run.original is not None and self._run.original.task.has(split)

    def _expect_validation(self) -> None:
        run = self.original
        if self._spare_bytes is None or plan_bytes(run.program, run.graph.num_nodes) <= self._spare_bytes:
            self.on_original.expect_again(run.task.items("valid").nodes)

    def validation_work(self) -> float:
        self._expect_validation()
        task, fanout = self.original.task, self._run.options.eval_fanout
        return self.on_original.work(task.items("valid").nodes, fanout) + task.scoring_work("valid")

    def baseline(self, split: str) -> Baseline | None:
        return self.original.task.baseline(split, self.metric) if self.has(split) else None

    def predict(self, split: str, fanout: Sequence[int] | None, *, smoothed: bool, show: bool) -> Predicted:
        task, predictor = self.original.task, self.on_original
        nodes, predict = task.items(split).nodes, predictor.predict if smoothed else predictor.unsmoothed
        if split == "valid":
            self._expect_validation()
        with torch.no_grad():
            out = predict(nodes, fanout, show=show)
        return Predicted(split, out, predictor.returns if smoothed else predictor.program.returns)

    @torch.no_grad()
    def score_of(self, predicted: Predicted) -> dict[str, float]:
        return self.original.task.score(predicted.out, predicted.split, self._run.device, predicted.returns)

    def score(self, split: str, fanout: Sequence[int] | None, *, smoothed: bool, show: bool) -> dict[str, float]:
        return self.score_of(self.predict(split, fanout, smoothed=smoothed, show=show))

    def task_with_classes(self) -> NodeTask:
        task = self.original.task
        if not (isinstance(task, NodeTask) and task.predicts_classes):
            raise OptionError(
                f"Scores by class need a model with an output for each class, and this {task.name} task has none."
            )
        return task

    def by_class(self, predicted: Predicted) -> ClassScores:
        return self.task_with_classes().by_class(predicted.out, predicted.split, predicted.returns)
