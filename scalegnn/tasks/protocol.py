"""The Task: what the rest of scalegnn knows of what is learned."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from scalegnn.algorithms.recording.calling import Outputs
from scalegnn.graph.items import Items

Loss = Callable[..., Tensor]  # of all that the model returns, and the labels
Metric = Callable[[Tensor, Tensor], float | Tensor]


def lower_is_better(metric: str, minimize: bool | None) -> bool:
    """`minimize` is the user's word on it."""
    return metric in ("loss", "rmse", "mae") if minimize is None else minimize


@dataclass(frozen=True, eq=False, kw_only=True)
class Targets:
    """What the loss of some items needs, beside the model's outputs."""

    y: Tensor
    total_weight: float  # what their loss is a mean over, so that the shares of a step can be combined
    weights: Tensor | None = None  # to multiply each item's loss by
    distributions: Tensor | None = None  # on a coarse graph, what the loss takes in place of `y`


class Baseline(NamedTuple):
    """What a method that learns nothing scores."""

    method: str
    score: float


class Task(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The first picks the best epoch, unless the user names another."""

    def check(self) -> None:
        """Refuse what cannot be trained. A plan does without this, since it trains nothing."""

    def has(self, split: str) -> bool: ...

    def items(self, split: str) -> Items:
        """Of "train", "valid" or "test". The same object each time."""

    def targets(self, items: Sized, weights: np.ndarray | None, place: Callable[[np.ndarray], Tensor]) -> Targets:
        """`weights` are a sampler's for each item, and `place` copies an array to where the model is."""

    def loss(self, out: Tensor, targets: Targets, returns: Outputs) -> Tensor:
        """The mean over some items, from the outputs of their `nodes_of`. `returns` says what the columns are."""

    def score(self, out: np.ndarray, split: str, device: torch.device, returns: Outputs) -> dict[str, float]:
        """Each of `metric_names`, from the outputs of all `nodes` of a split's items."""

    def scoring_work(self, split: str) -> float:
        """The multiply-adds of `score`."""

    def loss_bytes(self, items: int) -> int:
        """What the loss of so many items holds, if that is more than a few copies of the outputs."""

    def baseline(self, split: str, metric: str) -> Baseline | None: ...
