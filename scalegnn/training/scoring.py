"""Scoring a model on the splits of one graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from scalegnn.graph.data import GraphData
from scalegnn.training.prediction import Predictor
from scalegnn.training.tasks import NodeTask


@dataclass(frozen=True)
class Scorer:
    graph: GraphData
    task: NodeTask
    predictor: Predictor

    @cached_property
    def validation_nodes(self) -> np.ndarray:
        self.predictor.expect_again(nodes := self.task.seeds("valid"))
        return nodes

    @cached_property
    def _validation_targets(self) -> torch.Tensor:
        return self.task.targets(self.validation_nodes)

    def score(self, split: str, fanout: Sequence[int] | None, *, smoothed: bool, show: bool) -> dict[str, float]:
        nodes = self.validation_nodes if split == "valid" else self.task.seeds(split)
        predict = self.predictor.predict if smoothed else self.predictor.unsmoothed
        with torch.no_grad():
            out = predict(nodes, fanout, show=show)
            # A copy, since the user's own metrics get it.
            return self.task.score(
                out, self._validation_targets.clone() if split == "valid" else self.task.targets(nodes)
            )
