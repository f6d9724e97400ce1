import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.optim import lr_scheduler
from torch_geometric.nn import GCN, GraphSAGE

import scalegnn as sg
from scalegnn.sampling import Labor, Neighbor
from scalegnn.training import serialization, settling
from tests.graphs import awkward, learnable, npz_file, sage_trainer
from tests.processes import python

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoints-v1"


class Crash(Exception):
    pass


class At(sg.Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, trainer, step, loss):
        if step == self.step:
            self.act()


def crash():
    raise Crash


def trainer_in(folder, data=None, **options):
    settings = {"dropout": 0.5, "checkpoint": folder, "checkpoint_steps": 1, "resume": True, "device": "cpu"}
    return sage_trainer(data or learnable(), **settings | options)


def assert_same_run(ours, theirs):
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=0)
    for name in ("steps", "valid", "best_epoch", "stopped_by"):
        assert getattr(ours.result, name) == getattr(theirs.result, name)
    assert [(e.loss, e.lr, e.valid) for e in ours.result.epochs] == [
        (e.loss, e.lr, e.valid) for e in theirs.result.epochs
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"scheduler": "cosine", "accumulate": 2},
        {"scheduler": "plateau", "optimizer": "sgd", "lr": 0.5, "sampler": "cluster"},
        {"scheduler": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]), "sampler": "saint"},
        {"scheduler": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=99), "placement": "device"},
        {"precision": "fp16"},
    ],
)
def test_a_run_that_crashes_again_and_again_ends_as_an_unbroken_one(options, tmp_path, monkeypatch):
    monkeypatch.setattr("scalegnn.hardware.precision.precisions_of", lambda *_: ("fp32", "fp16"))
    unbroken = trainer_in(tmp_path / "whole", awkward(), batch_size=20, **options)
    unbroken.fit(12, patience=4)
    for step in (2, 4, 5, 0):
        trainer = trainer_in(tmp_path / "broken", awkward(), batch_size=20, callbacks=[At(step, crash)], **options)
        with pytest.raises(Crash) if step else nullcontext():
            trainer.fit(12, patience=4)
    assert_same_run(trainer, unbroken)
    assert trainer._optimization.scaler.state_dict() == unbroken._optimization.scaler.state_dict()
    assert len(list((tmp_path / "broken").iterdir())) == 2


def _train_until_killed(folder, progress, kill_in_checkpoint):
    """In a process forked from a server that has imported everything, so that twenty starts take seconds."""
    torch.set_num_threads(1)
    if kill_in_checkpoint:
        replace, count = os.replace, iter(range(kill_in_checkpoint, -1, -1))

        def torn(partial, path):
            if not next(count):
                os.truncate(partial, os.path.getsize(partial) // 2)
                os.kill(os.getpid(), signal.SIGKILL)
            replace(partial, path)

        os.replace = torn

    class Tell(sg.Callback):
        def on_step_end(self, trainer, step, loss):
            progress.send(step)

    trainer = trainer_in(folder, batch_size=16, scheduler="cosine", checkpoint_steps=3, callbacks=[Tell()])
    trainer.fit(40)
    trainer.save(folder.with_suffix(".run"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_twenty_kills_at_random_moments(tmp_path):
    context, draw = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["torch._dynamo", "scalegnn.training.trainer", "pytest"])

    def run(name, kill=False, in_checkpoint=0):
        ours, theirs = context.Pipe()
        process = context.Process(target=_train_until_killed, args=(tmp_path / name, theirs, in_checkpoint))
        process.start()
        theirs.close()
        with suppress(EOFError):
            for _ in range(draw.randint(1, 20) if kill else 10**6):
                ours.recv()
            time.sleep(draw.uniform(0, 0.005))
            process.kill()
        process.join(240)
        return process.exitcode

    assert run("whole") == 0
    for number in range(20):
        assert run("broken", number % 4 > 0, 0 if number % 4 else draw.randint(1, 4)) == -signal.SIGKILL
    assert run("broken") == 0
    whole, broken = (
        safetensors.torch.load_file(tmp_path / f"{name}.run/model.safetensors") for name in ("whole", "broken")
    )
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    assert len(list((tmp_path / "broken").iterdir())) == 2


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
@pytest.mark.parametrize("when", ["step", "validation"])
def test_a_signal_leaves_a_checkpoint_of_its_moment(number, error, when, tmp_path):
    def metric(out, y):
        if armed:
            signal.raise_signal(number)
        return (out.argmax(1) == y).float().mean()

    armed, handler, options = False, signal.getsignal(number), {"checkpoint_steps": None, "metrics": {"mine": metric}}
    unbroken = trainer_in(tmp_path / "whole", **options)
    unbroken.fit(3)
    armed, callbacks = when == "validation", [At(3, lambda: signal.raise_signal(number))] * (when == "step")
    with pytest.raises(error):
        trainer_in(tmp_path / "broken", callbacks=callbacks, **options).fit(3)
    armed, resumed = False, trainer_in(tmp_path / "broken", **options)
    assert resumed._checkpoints.saved["position"]["steps"] == (3 if when == "step" else 4)
    assert signal.getsignal(number) == handler
    resumed.fit(3)
    assert_same_run(resumed, unbroken)


def test_checkpoints_by_time(tmp_path):
    for seconds, newest in ((0, 5), (300, 1)):
        trainer_in(tmp_path / str(seconds), checkpoint_steps=None, checkpoint_seconds=seconds).fit(1)
        assert max((tmp_path / str(seconds)).iterdir()).name == f"checkpoint-{newest:06}.safetensors"


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-9],
        lambda b: b[:-1] + b"\x01",
        lambda b: b"",
        lambda b: b.replace(b"epochs_begun", b"epochs_begum"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, tmp_path):
    unbroken = trainer_in(tmp_path / "run")
    unbroken.fit(2)
    older, newer = sorted((tmp_path / "run").iterdir())
    newer.write_bytes(damage(newer.read_bytes()))
    with pytest.warns(sg.ScaleGNNWarning, match=f"{newer.name} is damaged"):
        resumed = trainer_in(tmp_path / "run")
    resumed.fit(2)
    assert_same_run(resumed, unbroken)
    assert older.exists()
    for path in (tmp_path / "run").iterdir():
        path.write_bytes(b"")
    with pytest.warns(sg.ScaleGNNWarning), pytest.raises(sg.ScaleGNNError, match="Every checkpoint in"):
        trainer_in(tmp_path / "run")


def test_another_run_is_refused_by_name(tmp_path):
    def changed(key):
        data = learnable()
        data[key] = data[key].roll(1, -1)
        return data

    trainer_in(tmp_path).fit(1)
    for options, message in [
        ({"data": changed("x")}, "another graph: its edges or features differ"),
        ({"data": changed("y")}, "another graph: its labels differ"),
        ({"data": learnable(800)}, "another graph: its nodes is 400, and here 800"),
        ({"dropout": 0.1}, "another model: its dropout is 0.5, and here 0.1"),
        ({"batch_size": 8}, "another sampler: its batch_size is 64"),
        ({"lr": 0.1}, "its lr is 0.003"),
        ({"metrics": {"mine": torch.dist}}, "its metric is 'accuracy'"),
        ({"loss": torch.nn.functional.nll_loss}, "its loss is None"),
        ({"resume": False}, "holds checkpoints"),
        ({"checkpoint": None}, "needs a folder for checkpoints"),
    ]:
        with pytest.raises(sg.ScaleGNNError, match=message):
            trainer_in(tmp_path, **options)
    with pytest.raises(sg.ScaleGNNError, match="another model: its class is 'GraphSAGE', and here 'GCN'"):
        sg.Trainer(GCN(8, 16, 2, 4), learnable(), checkpoint=tmp_path, resume=True)


def test_an_optimiser_that_a_function_builds_is_compared_too(tmp_path):
    trainer_in(tmp_path, optimizer=lambda weights: torch.optim.Adam(weights, 0.1)).fit(1)
    with pytest.raises(sg.ScaleGNNError, match=r"its optimizer's lr is 0\.1, and here 0\.2"):
        trainer_in(tmp_path, optimizer=lambda weights: torch.optim.Adam(weights, 0.2))


def test_fit_goes_on_after_ctrl_c_and_a_new_trainer_has_the_best_weights(tmp_path):
    unbroken, interrupt = trainer_in(tmp_path / "whole"), At(6, lambda: signal.raise_signal(signal.SIGINT))
    unbroken.fit(3)
    trainer = trainer_in(tmp_path / "broken", resume=False, callbacks=[interrupt])
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(3)
    trainer.fit(3)
    assert_same_run(trainer, unbroken)
    assert torch.equal(trainer_in(tmp_path / "broken").predict(), unbroken.predict())


def test_checkpoints_are_replaced_only_by_new_ones_and_only_when_asked(tmp_path):
    first, second = trainer_in(tmp_path), trainer_in(tmp_path)
    first.fit(1)
    with pytest.raises(sg.ScaleGNNError, match="Another run has written"):
        second.fit(1)
    old, fresh = set(tmp_path.glob("*.safetensors")), trainer_in(tmp_path, resume=False, overwrite=True, lr=0.1)
    assert set(tmp_path.glob("*.safetensors")) == old
    assert fresh.fit(max_steps=1).steps == 1
    assert not old & set(tmp_path.iterdir())


def test_a_finished_run_can_be_given_more_epochs(tmp_path):
    unbroken = trainer_in(tmp_path / "whole")
    unbroken.fit(5)
    trainer_in(tmp_path / "parts").fit(2)
    (longer := trainer_in(tmp_path / "parts")).fit(5)
    assert_same_run(longer, unbroken)


def test_a_script_with_two_fits_resumes_in_the_second(tmp_path):
    unbroken = trainer_in(tmp_path / "whole")
    first, between = unbroken.fit(1), unbroken.predict()
    unbroken.fit(2)
    broken = trainer_in(tmp_path / "broken", callbacks=[At(6, crash)])
    broken.fit(1)
    with pytest.raises(Crash):
        broken.fit(2)
    resumed = trainer_in(tmp_path / "broken")
    assert resumed.fit(1).loss == first.loss
    assert torch.equal(resumed.predict(), between)
    resumed.fit(2)
    assert_same_run(resumed, unbroken)


def test_a_resumed_run_keeps_its_choices(tmp_path, monkeypatch):
    def build():
        return sg.Trainer(GraphSAGE(8, 8, 2, 4), learnable(), auto=True, checkpoint=tmp_path, resume=True, device="cpu")

    monkeypatch.setattr(settling, "automatic", lambda work, machine: work.variant(Labor(work.run.sampler.fanout)))
    first = build()
    first._loop.micro_batches = 4  # as after running out of memory
    first.fit(1)
    monkeypatch.setattr(settling, "automatic", lambda work, machine: work.variant(Neighbor(work.run.sampler.fanout)))
    assert (build()._run.sampler, build()._loop.micro_batches) == (Labor([15, 10]), 4)


def test_state_that_would_need_a_pickle_is_refused_before_training(tmp_path):
    trainer = trainer_in(tmp_path)
    trainer.optimizer.param_groups[0]["mine"] = object()
    with pytest.raises(sg.ScaleGNNError, match="mine is a object"):
        trainer.fit(1)
    assert trainer.result is None


def test_the_fixture_resumes_and_a_newer_version_is_named(tmp_path, monkeypatch):
    def build():
        graph = sg.load(FIXTURE.parent / "graph-v1")
        model = GraphSAGE(graph.num_features, 2, 1, graph.num_classes)
        return sg.Trainer(model, graph, checkpoint=tmp_path / "saved", resume=True, scheduler="plateau")

    shutil.copytree(FIXTURE, tmp_path / "saved")
    trainer = build()
    saved = trainer._checkpoints.saved["position"]["epochs"]
    assert [epoch.loss for epoch in trainer.fit(3).epochs[:2]] == [epoch["loss"] for epoch in saved]
    monkeypatch.setattr(serialization, "VERSION", 0)
    with pytest.raises(sg.ScaleGNNError, match=r"format version 1.*Upgrade"):
        build()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
@pytest.mark.parametrize("nprocs", [1, 2])
def test_the_command_stops_on_sigterm_and_resumes_on_one_rank(nprocs, tmp_path):
    graph, out = npz_file(tmp_path / "graph.npz", learnable()), tmp_path / "run"
    command = ["-m", "scalegnn", "train", str(graph), "--hidden", "8", "--out", str(out), "--device", "cpu", "--json"]
    with subprocess.Popen(
        [sys.executable, *command, "--epochs", "99999", "--nprocs", str(nprocs)], stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch 3 "))
        process.terminate()
        process.communicate(timeout=120)
    assert process.returncode == 143
    steps = json.loads((out / "history.json").read_text())["steps"]
    done = python(*command, "--epochs", steps + 2, "--resume")
    assert f"goes on from step {steps:,}" in done.stderr
    assert len(json.loads(done.stdout)["epochs"]) == steps + 2
