"""All that changes while a Trainer trains, and its keys in a checkpoint.

Those keys are a released format (docs/formats.md), so each is spelled out here, and none follows an attribute's name.
Results and epochs are stored under their public JSON keys.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from scalegnn.embeddings.table import Snapshots, Tables, restore_tables, snapshots_of
from scalegnn.engine.loop import Loop
from scalegnn.engine.run import Run
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.options import FitOptions
from scalegnn.training.identity import Identity, choices_of
from scalegnn.training.result import Epoch, Result
from scalegnn.training.serialization import ARRAYS, State
from scalegnn.training.weights import Weights, load_weights, weights_of

# Fills a tensor with the large array of this name.
ReadArray = Callable[[str, Tensor], None]
# The attribute that each key holds.
_BEST_KEYS = {
    "score": "score",
    "epoch": "epoch",
    "seconds": "seconds",
    "last_gain": "last_gain",
    "_rank": "merit",
    "_weights": "weights",
}
_OPEN_EPOCH_KEYS = {
    "draw": "sampler_epoch",
    "lr": "lr",
    "steps": "steps",
    "total": "loss_sum",
    "mass": "total_weight",
    "seeds": "items",
    "seconds": "seconds",
    "traffic": "traffic",
}


@dataclass(kw_only=True)
class History:
    """What lasts from one `fit` to the next."""

    identity: Identity = field(default_factory=dict)
    latest: Result | None = None  # even that of an interrupted fit
    results: list[Result] = field(default_factory=list)  # of the fits that ended
    weights: list[Weights] = field(default_factory=list)  # that each of those left, if there are checkpoints
    embeddings: list[Snapshots] = field(default_factory=list)  # likewise
    fit_options: FitOptions | None = None  # of the latest fit that began
    epochs_begun: int = 0
    preprocessing: Stopwatch = field(default_factory=Stopwatch)
    stop_requested: bool = False

    def next_epoch(self) -> int:
        """The sampler's number for it, which counts on over several fits."""
        self.epochs_begun += 1
        return self.epochs_begun - 1


@dataclass(kw_only=True)
class Best:
    """The best epoch so far."""

    score: float | None = None
    epoch: int | None = None
    seconds: float | None = None
    last_gain: int = 0  # the epoch that patience counts from
    merit: tuple[float, float] | None = None  # higher is better
    weights: Weights | None = None
    embeddings: Snapshots = field(default_factory=dict)

    def offer(self, run: Run, score: float, loss: float, epoch: int, seconds: float, *, minimize: bool) -> None:
        """The loss breaks ties, and stands in for an undefined score, such as ROC AUC on one class."""
        first, second = (-math.inf if math.isnan(one) else one for one in (-score if minimize else score, -loss))
        if self.merit is None or (first, second) > self.merit:
            if self.merit is None or first > self.merit[0] or math.isnan(score):
                self.last_gain = epoch
            self.merit, self.score, self.epoch, self.seconds = (first, second), score, epoch, seconds
            self.weights = copy.deepcopy(weights_of(run.trained))
            self.embeddings = snapshots_of(run.embeddings)

    def restore(self, model: nn.Module, embeddings: Tables) -> None:
        restore_tables(embeddings, self.embeddings)
        if self.weights is not None:
            load_weights(model, self.weights)


@dataclass(kw_only=True)
class OpenEpoch:
    """One that has begun, and has not been validated."""

    sampler_epoch: int
    lr: float
    steps: int = 0
    loss_sum: float = 0.0
    total_weight: float = 0.0
    items: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    traffic: dict[str, float] | None = None


@dataclass(kw_only=True)
class Position:
    """How far one `fit` has come."""

    options: dict[str, object]  # of `fit`
    steps: int = 0
    seconds: float = 0.0
    epochs: list[Epoch] = field(default_factory=list)
    open: OpenEpoch | None = None
    ended: str | None = None
    best: Best = field(default_factory=Best)


def _stored(thing: object, keys: Mapping[str, str]) -> State:
    return {key: getattr(thing, attribute) for key, attribute in keys.items()}


def _attributes(stored: State, keys: Mapping[str, str]) -> State:
    return {attribute: stored[key] for key, attribute in keys.items()}


def _of_embeddings(loop: Loop, history: History, best: Best) -> State:
    """The tensors are not copied."""
    if not (tables := loop.run.embeddings):
        return {}
    kinds = {
        "values": {node_type: table.values for node_type, table in tables.items()},
        "moments": {node_type: table.moments for node_type, table in tables.items()},
        "best": best.embeddings,
        **{f"fit-{number}": snapshots for number, snapshots in enumerate(history.embeddings)},
    }
    arrays = {f"{kind}/{node_type}": array for kind, by_type in kinds.items() for node_type, array in by_type.items()}
    return {ARRAYS: arrays, "embedding_steps": loop.optimization.embeddings.steps}


def read_embeddings(tables: Tables, kind: str, read: ReadArray) -> None:
    """`kind` is "values", "best", or "fit-N" for an earlier fit."""
    for node_type, table in tables.items():
        read(f"{kind}/{node_type}", table.values_to_write())


def _resumed_embeddings(loop: Loop, state: State, read: ReadArray) -> Snapshots:
    """It returns those of the best epoch."""
    tables, best = loop.run.embeddings, {}
    if best_kind(state) == "best":
        read_embeddings(tables, "best", read)
        best = snapshots_of(tables)
    read_embeddings(tables, "values", read)
    for node_type, table in tables.items():
        read(f"moments/{node_type}", table.moments)
    loop.optimization.embeddings.steps = state.get("embedding_steps", 0)
    return best


def capture(loop: Loop, history: History, position: Position) -> State:
    return _of_embeddings(loop, history, position.best) | {
        "identity": history.identity,
        "choices": choices_of(loop.run, loop.micro_batches, loop.world.size),
        "earlier_weights": history.weights,
        "earlier_fits": [dataclasses.asdict(result) for result in history.results],
        "epochs_begun": history.epochs_begun,
        "position": {
            "options": position.options,
            "steps": position.steps,
            "seconds": position.seconds,
            "epochs": [dataclasses.asdict(epoch) for epoch in position.epochs],
            "open": position.open and _stored(position.open, _OPEN_EPOCH_KEYS),
            "ended": position.ended,
        },
        "model": weights_of(loop.run.trained),
        **({"target_scale": scale.stored()} if (scale := loop.run.target_scale) else {}),
        "optimization": loop.optimization.state_dict(),
        "best": _stored(position.best, _BEST_KEYS),
        "random": torch.get_rng_state(),
    }


def restore(loop: Loop, history: History, state: State, read: ReadArray) -> Position:
    load_weights(loop.run.trained, state["model"])
    loop.optimization.load_state_dict(state["optimization"])
    history.epochs_begun = state["epochs_begun"]
    torch.set_rng_state(state["random"])
    saved = state["position"]
    return Position(
        options=saved["options"],
        steps=saved["steps"],
        seconds=saved["seconds"],
        epochs=[Epoch(**one) for one in saved["epochs"]],
        open=saved["open"] and OpenEpoch(**_attributes(saved["open"], _OPEN_EPOCH_KEYS)),
        ended=saved["ended"],
        best=Best(**_attributes(state["best"], _BEST_KEYS), embeddings=_resumed_embeddings(loop, state, read)),
    )


def best_weights(state: State) -> Weights:
    return state["best"]["_weights"] or state["model"]


def best_kind(state: State) -> str:
    """The embeddings that go with `best_weights`."""
    return "values" if state["best"]["_weights"] is None else "best"


def earlier_fit(state: State, number: int) -> tuple[Result, Weights] | None:
    """What this call of `fit` came to, if a later one wrote the checkpoint."""
    if number >= len(state["earlier_fits"]):
        return None
    saved = state["earlier_fits"][number]
    return Result(**saved | {"epochs": [Epoch(**one) for one in saved["epochs"]]}), state["earlier_weights"][number]
