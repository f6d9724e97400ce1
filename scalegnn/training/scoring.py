"""Scoring a model on the splits of one graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from scalegnn.graph.graph import Graph
from scalegnn.training.prediction import Predictor
from scalegnn.training.tasks import NodeTask


@dataclass(frozen=True)
class Scorer:
    graph: Graph
    task: NodeTask
    predictor: Predictor

    def score(self, split: str, fanout: Sequence[int] | None, *, smoothed: bool, show: bool) -> dict[str, float]:
        nodes, predict = self.task.seeds(split), self.predictor.predict if smoothed else self.predictor.unsmoothed
        with torch.no_grad():
            return self.task.score(predict(nodes, fanout, show=show), nodes)
