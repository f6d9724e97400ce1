"""The best epoch so far, and its weights."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from torch import nn

_STATE = ("score", "epoch", "seconds", "last_gain", "_rank", "_weights")


class Best:
    def __init__(self, model: nn.Module, metric: str, *, minimize: bool) -> None:
        self._model, self._metric, self._sign = model, metric, -1 if minimize else 1
        self._rank: tuple[float, float] | None = None
        self._weights: dict[str, Any] | None = None
        self.score: float | None = None
        self.epoch: int | None = None
        self.seconds: float | None = None
        self.last_gain = 0  # the epoch that patience counts from

    def offer(self, scores: Mapping[str, float], epoch: int, seconds: float) -> None:
        """The loss breaks ties, and stands in for an undefined metric, such as ROC AUC on one class."""
        score, loss = scores[self._metric], scores["loss"]
        rank = (
            -math.inf if math.isnan(score) else self._sign * score,
            -math.inf if math.isnan(loss) else -loss,
        )
        if self._rank is None or rank > self._rank:
            if self._rank is None or rank[0] > self._rank[0] or math.isnan(score):
                self.last_gain = epoch
            self._rank, self.score, self.epoch, self.seconds = rank, score, epoch, seconds
            self._weights = copy.deepcopy(self._model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STATE}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _STATE})

    def restore(self) -> None:
        if self._weights is not None:
            self._model.load_state_dict(self._weights)
