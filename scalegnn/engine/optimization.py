"""The optimiser, its schedule, and gradient clipping."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from scalegnn.checks import unknown
from scalegnn.embeddings.table import Tables
from scalegnn.embeddings.updates import SparseUpdates
from scalegnn.errors import OptionError
from scalegnn.hardware.precision import Precision
from scalegnn.options import TrainerOptions

_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": lambda parameters, **settings: torch.optim.SGD(parameters, momentum=0.9, **settings),
}
_SCHEDULERS = ("cosine", "plateau")


def _make_optimizer(model: nn.Module, embeddings: SparseUpdates, options: TrainerOptions, fused: bool) -> Optimizer:
    given, parameters = options.optimizer, list(model.parameters())
    if not any(parameter.requires_grad for parameter in parameters):
        if not embeddings.tables:
            raise OptionError("The model has no parameters to train. To learn its inputs, set `node_embeddings`.")
        if options.weight_decay:
            raise OptionError("`weight_decay` does not reach learned embeddings, and the model has no parameters.")
        parameters += embeddings.parameters
    if isinstance(given, str):
        if given.lower() not in _OPTIMIZERS:
            raise unknown("optimizer", given, _OPTIMIZERS)
        return _OPTIMIZERS[given.lower()](
            parameters, lr=options.lr, weight_decay=options.weight_decay, fused=fused or None
        )
    if isinstance(given, type):
        return given(
            parameters,
            lr=options.lr,
            **({"weight_decay": options.weight_decay} if options.weight_decay else {}),
        )
    if (options.lr, options.weight_decay) != (TrainerOptions.lr, TrainerOptions.weight_decay):
        raise OptionError("`lr` and `weight_decay` do not reach an optimiser that you build. Set them on it.")
    optimizer = given(parameters) if callable(given) else given
    if not isinstance(optimizer, Optimizer):
        raise OptionError(f"`optimizer` is a name, an Optimizer, or a function of the parameters, not {given!r}.")
    if set(parameters).isdisjoint(parameter for group in optimizer.param_groups for parameter in group["params"]):
        raise OptionError("The optimiser holds none of this model's parameters. Build it from model.parameters().")
    return optimizer


def _clip(parameters: list[torch.Tensor], most: float) -> None:
    """`clip_grad_norm_`, which fails on sparse gradients."""
    gradients = [one.grad for one in parameters if one.grad is not None]
    norm = nn.utils.get_total_norm([one.coalesce().values() if one.is_sparse else one for one in gradients])
    nn.utils.clip_grads_with_norm_(
        parameters, most, norm, foreach=False if any(g.is_sparse for g in gradients) else None
    )


class Optimization:
    def __init__(
        self, model: nn.Module, options: TrainerOptions, precision: Precision, embeddings: Tables | None = None
    ) -> None:
        self.embeddings = SparseUpdates(embeddings or {}, precision.device)
        self._options, self.scaler = options, precision.scaler()
        # A fused step is one launch, and skips an overflow of fp16 without asking the host. But SGD's fails on a
        # momentum that is not yet made: after a skipped first step, or for a layer that the first batch did not need.
        fused = precision.device.type == "cuda" and str(options.optimizer).lower() != "sgd"
        has_sparse_gradients = any(
            isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse for part in model.modules()
        )
        self.optimizer = _make_optimizer(model, self.embeddings, options, fused=fused and not has_sparse_gradients)
        if isinstance(self.optimizer, torch.optim.LBFGS):
            raise OptionError("LBFGS repeats each step's forward pass, which `fit` does not. Use another optimiser.")
        self.embeddings.join(self.optimizer)
        self.scheduler: lr_scheduler.LRScheduler | None = None
        given = options.scheduler
        if isinstance(given, str) and given not in _SCHEDULERS:
            raise unknown("scheduler", given, _SCHEDULERS)
        if not isinstance(given, str | None):
            self.scheduler = given(self.optimizer) if callable(given) else given
            if getattr(self.scheduler, "optimizer", None) is not self.optimizer:
                raise OptionError(
                    "`scheduler` is a name, a function of the optimiser, or a scheduler whose optimiser is "
                    "passed as `optimizer`."
                )
        # Cosine decay is smooth, and OneCycleLR and CyclicLR are defined by steps.
        by_step = isinstance(self.scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        self._by_step = by_step or given == "cosine" or options.scheduler_interval == "step"

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def begin(self, steps: int | None, patience: int, *, minimize: bool, validates: bool) -> None:
        """Start a named scheduler for one `fit`. `steps` is its length, if that is known."""
        name = self._options.scheduler
        if name == "cosine":
            if steps is None:
                raise OptionError("The cosine scheduler needs to know the length: give `epochs` or `max_steps`.")
            self.scheduler = lr_scheduler.LambdaLR(
                self.optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2
            )
        elif name == "plateau":
            self.scheduler = lr_scheduler.ReduceLROnPlateau(
                self.optimizer, "min" if minimize else "max", factor=0.5, patience=patience // 3
            )
        if self._on_plateau and not validates:
            raise OptionError("A plateau scheduler follows the validation score, and this run has none.")

    @property
    def _on_plateau(self) -> bool:
        return isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)

    def state_dict(self) -> dict[str, object]:
        """A scheduler's functions are code, and not state."""
        scheduler = None
        if self.scheduler is not None:
            scheduler = {key: value for key, value in self.scheduler.state_dict().items() if not callable(value)}
        return {"optimizer": self.optimizer.state_dict(), "scheduler": scheduler, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # How the step is computed belongs to this device, and not to the one that wrote the state.
        for saved, own in zip(state["optimizer"]["param_groups"], self.optimizer.param_groups, strict=False):
            saved.update({key: own[key] for key in ("fused", "foreach", "capturable") if key in own})
        self.optimizer.load_state_dict(state["optimizer"])
        for kept in self.optimizer.state.values():  # SGD's momentum for a sparse table has whole rows, as its gradient
            if isinstance(momentum := kept.get("momentum_buffer"), torch.Tensor) and momentum.is_sparse:
                kept["momentum_buffer"] = momentum.to_dense().to_sparse(1)
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        if self._options.scheduler == "cosine":  # the run may have been made longer
            assert isinstance(self.scheduler, lr_scheduler.LambdaLR)
            for group, curve in zip(self.optimizer.param_groups, self.scheduler.lr_lambdas, strict=True):
                group["lr"] = group["initial_lr"] * curve(self.scheduler.last_epoch)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def backward(self, loss: torch.Tensor) -> None:
        self.scaler.scale(loss).backward()

    def _prepare_sparse_gradients(self) -> None:
        """Sum the repeated rows of an `nn.Embedding(sparse=True)`. Adam and weight decay take only dense gradients."""
        is_adam = isinstance(self.optimizer, torch.optim.Adam | torch.optim.AdamW)
        for group in self.optimizer.param_groups:
            for one in group["params"]:
                if one.grad is not None and one.grad.is_sparse:
                    one.grad = one.grad.to_dense() if is_adam or group.get("weight_decay") else one.grad.coalesce()

    def step(self, divisor: torch.Tensor | None) -> None:
        """Apply the accumulated gradients, divided by `divisor` unless that is None or zero."""
        groups = self.optimizer.param_groups
        self._prepare_sparse_gradients()
        parameters = [parameter for group in groups for parameter in group["params"] if parameter.grad is not None]
        if parameters:
            self.scaler.unscale_(self.optimizer)
        if divisor is not None:
            divisor = divisor.masked_fill(divisor == 0, 1)
            for parameter in parameters:
                parameter.grad /= divisor
        if self._options.clip is not None:
            _clip(parameters, self._options.clip)
        if parameters:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:  # a step without seeds. It changes nothing, but a scheduler expects it
            self.optimizer.step()
        if self.scheduler is not None and self._by_step and not self._on_plateau:
            self.scheduler.step()

    def end(self) -> None:
        """A cosine schedule ends at zero, which would make whatever comes after this `fit` learn nothing."""
        if self._options.scheduler == "cosine":
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"]

    def end_epoch(self, score: float | None) -> None:
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            if score is not None:
                self.scheduler.step(score)
        elif self.scheduler is not None and not self._by_step:
            self.scheduler.step()
