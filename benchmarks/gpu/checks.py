"""The parts that check one device against the CPU."""

import gc
import os
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from unittest import mock

import torch

import scalegnn as sg
from benchmarks.gpu import agreement, internals
from benchmarks.gpu.agreement import Case, GradientRecorder, Outcome, Tolerance
from benchmarks.gpu.models import MODELS, TYPED, build
from benchmarks.gpu.run import Run, require

_PLACEMENTS = ("device", "cached")


def no_kernel_replaced(run: Run, *, again: bool = False) -> None:
    title = "each Triton kernel agrees with its twin" if again else "no Triton kernel was replaced by its twin"
    with run.check(title), run.on_device():
        replaced = internals.replaced_kernels(run.device, again=again)
        require(not replaced, "; ".join(f"{name}: {reason}" for name, reason in replaced.items()))


def triton(run: Run) -> None:
    if run.is_real_gpu or (run.simulated and find_spec("triton")):
        no_kernel_replaced(run, again=True)


def kernels(run: Run) -> None:
    for case in (Case(sampler="wide neighbor", hidden=200), Case("gat", hidden=200), Case("gcn", hidden=47)):
        agreement.check(run, case)
    with mock.patch.dict(os.environ, SCALEGNN_TRITON="0"):
        for case in (Case(), Case("gat"), Case(feature_format="int8"), Case(sampler="labor")):
            agreement.check(run, case, f"without Triton: {case}")


def _in_each_placement(run: Run, cases: list[Case]) -> None:
    for case, placement in product(cases, _PLACEMENTS):
        agreement.check(run, replace(case, placement=placement))


def _learns(run: Run, case: Case) -> None:
    """With a real optimiser, which is fused on a GPU, and with validation between the epochs."""

    def losses(case: Case, device: str) -> torch.Tensor:
        epochs = case.trainer(device, "adam").fit(3, eval_every=1).epochs
        return torch.tensor([[epoch.loss, epoch.valid_metrics["loss"]] for epoch in epochs])

    with run.check(f"Adam's losses, {case}"):
        with run.on_device():
            found = losses(case, run.device)
        tolerance = 2e-3 if case.precision == "fp32" else 0.03
        agreement.require_close("losses", found, losses(case.on_host(), "cpu"), tolerance)


def models(run: Run) -> None:
    _in_each_placement(run, [Case(name) for name in (*MODELS, *TYPED)])
    _learns(run, Case())


def samplers(run: Run) -> None:
    _in_each_placement(run, [Case("gcn", sampler=name) for name in agreement.SAMPLERS if "neighbor" not in name])


def links(run: Run) -> None:
    """A step's own links are left out where its blocks are sampled, which under "device" is on the device."""
    cases = [
        Case(decoder="dot"),
        Case("gcn", sampler="labor", decoder="mlp", loss="bpr"),
        Case("gcn", sampler="full", decoder="cosine", loss="softmax"),
    ]
    _in_each_placement(run, cases)


def formats(run: Run) -> None:
    _in_each_placement(run, [Case(feature_format=name) for name in ("fp16", "bf16", "int8", "sparse")])


def options(run: Run) -> None:
    _in_each_placement(run, [Case(preaggregate=True), Case(accumulate=3), Case(representation="coo")])


def precision(run: Run, name: str) -> None:
    with run.on_device():
        supported = name in internals.precisions(run.device)
    if supported:
        _in_each_placement(run, [Case(model, precision=name) for model in MODELS])
        _learns(run, Case(precision=name))


def _same_with_dropout(run: Run, name: str) -> None:
    """Against the ordinary path on the same device, which draws the same masks. A frozen mask would show here."""
    with run.check(f"captured {name} has the ordinary losses with dropout, Adam, a schedule and clipping"):
        graph, losses = sg.load(f"synthetic:products:{Case.scale:g}"), []
        for capture in (True, False):
            model, sampler = build(name, graph, hidden=32, layers=2), agreement.SAMPLERS["neighbor"]
            options = {"scheduler": "cosine", "clip": 1.0, "placement": "device", "capture": capture, "quiet": True}
            with run.on_device(), internals.without_falling_back():
                trainer = sg.Trainer(model, graph, sampler=sampler, device=run.device, **options)
                losses.append(torch.tensor([epoch.loss for epoch in trainer.fit(2).epochs]))
        error = float((losses[0] / losses[1] - 1).abs().max())
        require(error <= 1e-3, f"They differ by {error:.2g} of their size.")


def capture(run: Run) -> None:
    if not run.can_capture:
        return
    for name in ("sage", "gat"):
        _same_with_dropout(run, name)
    with run.on_device():
        precisions = internals.precisions(run.device)[1:]
    cases = [Case(name) for name in MODELS] + [Case(precision=name) for name in precisions]
    cases += [Case(sampler="labor"), Case("gcn", decoder="mlp"), Case(accumulate=3), Case(feature_format="int8")]
    for case in cases:
        agreement.check(run, replace(case, capture=True))
    outgrown(run)


def outgrown(run: Run) -> None:
    with run.check("steps that outgrow their blocks are taken again") as findings:
        case = Case("gcn", sampler=sg.sampling.Neighbor([10, 5], batch_size=8), capture=True)
        with run.on_device(), internals.without_margins():
            found = agreement.train(case, run.device)
        findings.update(agreement.compare(found, agreement.train(case.on_host(), "cpu"), "fp32"))


def memory(run: Run) -> None:
    """The allocator really refuses: a step and inference get 70% of what that step takes without a limit."""
    if not run.is_cuda:
        return
    # CUDA's allocator takes memory 20 MiB at a time, so there a step must need several times that.
    hidden, scale = (128, 0.002) if run.simulated else (2048, 0.01)
    case = Case(sampler=sg.sampling.Neighbor([15, 10, 5]), hidden=hidden, layers=3, scale=scale)
    with run.check("a step that runs out of memory is taken again in micro-batches") as findings:
        with run.on_device():
            peak = case.trainer(run.device, GradientRecorder).fit(max_steps=1, eval=False).peak_device_bytes
            gc.collect()
            torch.cuda.empty_cache()
            trainer = case.trainer(run.device, GradientRecorder)
            total = torch.cuda.get_device_properties(trainer.device).total_memory
            torch.cuda.set_per_process_memory_fraction(0.7 * peak / total, trainer.device.index)
            try:
                result = trainer.fit(max_steps=1, eval=False)
                found = Outcome.of(trainer, [result])
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0, trainer.device.index)
        require(result.config["setup"]["accumulate"] > 1, "The step did not run out of memory.")
        host = case.on_host().trainer("cpu", GradientRecorder)
        expected = Outcome.of(host, [host.fit(max_steps=1, eval=False)])
        findings.update(agreement.compare(found, expected, "fp32", Tolerance(0.02, 0.02)))
