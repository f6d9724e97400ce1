"""How far a `fit` has come, and all else that a checkpoint holds."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from scalegnn.training.best import Best
from scalegnn.training.identity import choices_of
from scalegnn.training.result import Epoch

if TYPE_CHECKING:
    from scalegnn.training.trainer import Trainer


@dataclass(kw_only=True)
class OpenEpoch:
    """One that has begun, and has not been validated."""

    draw: int  # the sampler's number for it, which counts on over several fits
    lr: float
    steps: int = 0
    total: float = 0.0  # of the loss
    mass: float = 0.0
    seeds: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    traffic: dict[str, float] | None = None


@dataclass(kw_only=True)
class Position:
    options: dict[str, Any]  # of `fit`
    steps: int = 0
    seconds: float = 0.0
    epochs: list[Epoch] = field(default_factory=list)
    open: OpenEpoch | None = None
    ended: str | None = None


def capture(trainer: "Trainer", position: Position, best: Best) -> dict[str, Any]:
    return {
        "identity": trainer._identity,
        "choices": choices_of(
            trainer._work, trainer.device, trainer._setup.placement, trainer._stepper.parts, trainer._world.size
        ),
        "earlier_weights": trainer._earlier_weights,
        "earlier_fits": [dataclasses.asdict(result) for result in trainer._results],
        "epochs_begun": trainer._epochs_begun,
        "position": dataclasses.asdict(position),
        "model": trainer.model.state_dict(),
        "optimization": trainer._optimization.state_dict(),
        "best": best.state_dict(),
        "random": torch.get_rng_state(),
    }


def restore(trainer: "Trainer", state: dict[str, Any], best: Best) -> Position:
    trainer.model.load_state_dict(state["model"])
    trainer._optimization.load_state_dict(state["optimization"])
    trainer._epochs_begun = state["epochs_begun"]
    best.load_state_dict(state["best"])
    torch.set_rng_state(state["random"])
    saved = state["position"]
    parts = {"epochs": [Epoch(**one) for one in saved["epochs"]], "open": saved["open"] and OpenEpoch(**saved["open"])}
    return Position(**saved | parts)
