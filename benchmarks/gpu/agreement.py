"""Trains one case on the device and on the CPU, and compares every step's gradients, the losses and the logits."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

import scalegnn as sg
from benchmarks.gpu import internals, models, skew
from benchmarks.gpu.run import Run, require

_CACHED_ROWS = 300
# Steps with each of the two streams slowed. Two batches are made ahead, so memory is reused from the fourth on.
STEPS = 6
SAMPLERS = {
    "neighbor": sg.sampling.Neighbor([10, 5], batch_size=32),
    "wide neighbor": sg.sampling.Neighbor([40, -1], batch_size=8),
    "labor": sg.sampling.Labor([10, 5], batch_size=32),
    "shadow": sg.sampling.Shadow([5, 3], batch_size=32),
    "cluster": sg.sampling.Cluster(24, parts_per_batch=4),
    "saint": sg.sampling.Saint(budget=150, steps=STEPS, coverage=5),
    "random-nodes": sg.sampling.RandomNodes(STEPS),
    "full": sg.sampling.Full(),
}


@dataclass(frozen=True)
class Tolerance:
    """Errors relative to the size of a parameter's gradient. A gradient that is lost or corrupt is off by about 1.

    Rounding can move an input of a ReLU across 0, which changes one step's gradient by far more than the rounding.
    So the `usual` (median) step has a tight bound, and the `worst` a loose one.
    """

    usual: float
    worst: float
    # A parameter whose gradient nearly cancels out is measured against this share of the whole gradient.
    floor: float = 1e-3


TOLERANCES = {
    "fp32": Tolerance(1e-3, 0.1),
    "tf32": Tolerance(0.08, 0.3),
    "fp16": Tolerance(0.08, 0.3),
    "bf16": Tolerance(0.2, 0.5),
}


@dataclass(frozen=True)
class Case:
    model: str = "sage"
    placement: str = "device"
    precision: str = "fp32"
    sampler: Any = "neighbor"  # a key of SAMPLERS, or a sampler
    feature_format: str = "fp32"
    hidden: int = 32
    layers: int = 2
    scale: float = 0.001
    preaggregate: bool = False
    accumulate: int | None = None
    representation: str | None = None
    decoder: str | None = None  # with one, the task is on links
    loss: str | None = None
    capture: bool = False

    def __str__(self) -> str:
        changed = [one.name for one in fields(self)[2:] if getattr(self, one.name) != one.default]
        return ", ".join([self.model, self.placement, *(f"{name}={getattr(self, name)}" for name in changed)])

    def trainer(self, device: str, optimizer: Any) -> sg.Trainer:
        """Without dropout, whose masks differ between devices."""
        graph = sg.load(
            f"synthetic:{'mag' if self.model in models.TYPED else 'products'}:{self.scale:g}",
            feature_format=self.feature_format,
            task=self.decoder and "link",
        )
        with internals.caching_only(_CACHED_ROWS) if self.placement == "cached" else nullcontext():
            return sg.Trainer(
                models.build(self.model, graph, self.hidden, self.layers, dropout=0),
                graph,
                sampler=SAMPLERS[self.sampler] if isinstance(self.sampler, str) else self.sampler,
                optimizer=optimizer,
                device=device,
                placement=self.placement,
                precision=self.precision,
                preaggregate=self.preaggregate,
                accumulate=self.accumulate,
                representation=self.representation,
                decoder=self.decoder,
                loss=self.loss,
                capture=self.capture,
                quiet=True,
            )

    def on_host(self) -> "Case":
        return replace(self, placement="host", precision="fp32", capture=False)


class GradientRecorder(torch.optim.Optimizer):
    """Keeps each step's gradients on the device, so that the host never waits and several batches stay in flight.

    It shrinks the weights whatever the gradient is. So they change, but rounding cannot drive two runs apart.
    """

    _step_supports_amp_scaling = True  # or torch's GradScaler would wait for each step, and hide those that overflow

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})
        self.steps: list[list[Tensor]] = []

    def state_dict(self) -> dict[str, Any]:
        """With the number of steps, so that those which `capture` takes again are kept once."""
        return super().state_dict() | {"steps": len(self.steps)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        del self.steps[state["steps"] :]

    @torch.no_grad()
    def step(self) -> None:
        parameters, scale = self.param_groups[0]["params"], getattr(self, "grad_scale", None)
        gradients = [torch.zeros_like(one) if one.grad is None else one.grad.clone() for one in parameters]
        self.steps.append(gradients if scale is None else [one / scale for one in gradients])
        for parameter in parameters:
            parameter.mul_(0.98)


@dataclass(frozen=True)
class Outcome:
    """All on the host."""

    gradients: dict[str, Tensor]  # [steps, elements] for each parameter
    losses: Tensor  # of each epoch
    logits: Tensor

    @classmethod
    def of(cls, trainer: sg.Trainer, results: list[sg.Result]) -> "Outcome":
        names = [name for name, _ in trainer.model.named_parameters()]
        if trainer.decoder is None:
            logits = trainer.predict()
        else:
            names += [f"decoder.{name}" for name, _ in trainer.decoder.named_parameters()]
            logits = torch.cat([trainer.predict(trainer.graph.splits["valid"]), *trainer.recommend(range(40), k=5)[1]])
        by_parameter = zip(names, zip(*trainer.optimizer.steps, strict=True), strict=True)
        return cls(
            {name: torch.stack([one.cpu().flatten() for one in steps]) for name, steps in by_parameter},
            torch.tensor([epoch.loss for result in results for epoch in result.epochs]),
            logits,
        )


def train(case: Case, device: str) -> Outcome:
    trainer, results = case.trainer(device, GradientRecorder), []
    delays = [nullcontext(), nullcontext()]
    if trainer.device.type == "cuda":
        delays = [skew.slow_side_stream(trainer.device), skew.slow_main_stream(trainer.device, trainer.optimizer)]
    for delay in delays:
        with delay, internals.without_falling_back():
            results.append(trainer.fit(max_steps=STEPS, eval=False))
    setup = results[-1].config["setup"]
    require(setup["placement"] == case.placement, f"The placement was {setup['placement']}.")
    return Outcome.of(trainer, results)


@cache
def train_on_host(case: Case) -> Outcome:
    return train(case, "cpu")


def require_close(what: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((found - expected).abs().max() / expected.abs().max())
    require(error <= tolerance, f"The {what} differ from the CPU's by {error:.2g} of their size, over {tolerance:g}.")


def compare(found: Outcome, expected: Outcome, precision: str, tolerance: Tolerance | None = None) -> dict[str, float]:
    """Raise unless they agree. Returns the largest errors of any parameter's gradient."""
    tolerance = tolerance or TOLERANCES[precision]
    whole, expected_whole = (torch.cat(list(one.gradients.values()), dim=1) for one in (found, expected))
    require(
        whole.shape == expected_whole.shape, f"There were {len(whole)} steps, and {len(expected_whole)} on the CPU."
    )
    finite = whole.isfinite().all(dim=1)
    # fp16's loss scale starts high, and falls with each step that overflows.
    least = len(finite) / 2 if precision == "fp16" else len(finite)
    require(finite.sum() >= least, f"The gradient is finite in only {int(finite.sum())} of {len(finite)} steps.")
    floor = (tolerance.floor * expected_whole.norm(dim=1)).clamp(min=1e-12)
    largest = {"usual_error": 0.0, "worst_error": 0.0}
    for name, gradient in expected.gradients.items():
        errors = ((found.gradients[name] - gradient).norm(dim=1) / gradient.norm(dim=1).maximum(floor))[finite]
        usual, worst = float(errors.median()), float(errors.max())
        require(
            usual <= tolerance.usual and worst <= tolerance.worst,
            f"The gradient of {name} differs from the CPU's by {usual:.2g} of its size in the median step and by "
            f"{worst:.2g} in the worst. The bounds are {tolerance.usual:g} and {tolerance.worst:g}.",
        )
        largest = {"usual_error": max(largest["usual_error"], usual), "worst_error": max(largest["worst_error"], worst)}
    require_close("losses", found.losses, expected.losses, 1e-4 if precision == "fp32" else 0.02)
    require_close("logits", found.logits, expected.logits, 1e-3)  # inference is in fp32, whatever the precision
    return largest


def check(run: Run, case: Case, title: str | None = None) -> None:
    with run.check(title or str(case)) as findings:
        with run.on_device():
            found = train(case, run.device)
        findings.update(compare(found, train_on_host(case.on_host()), case.precision))
