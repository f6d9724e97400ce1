"""Stopping a run with learned embeddings, and going on with it."""

import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch

import scalegnn as sg
from scalegnn.errors import OptionError
from tests.embeddings.models import featureless, trainer_for
from tests.graphs import awkward
from tests.simulated import Simulation
from tests.storage.graphs import Losses, objects

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoints-v2"


class Crash(Exception):
    pass


def crash(at_step, step):
    if step == at_step:
        raise Crash


def trainer_in(folder, name="sage", crash_at=None, **options):
    settings = {"checkpoint": folder, "checkpoint_steps": 1, "resume": True, "device": "cpu", "monitor": "loss"}
    settings |= {
        "sampler": sg.sampling.Neighbor([3, 3], batch_size=24),
        "callbacks": [Losses(partial(crash, crash_at))],
    }
    return trainer_for(name, featureless(awkward()), **settings | options)


def assert_same(ours, theirs, **tolerance):
    tolerance = tolerance or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(ours.node_embeddings, theirs.node_embeddings, **tolerance)
    torch.testing.assert_close(*([epoch.loss for epoch in one.result.epochs] for one in (ours, theirs)), **tolerance)


@pytest.fixture(autouse=True)
def _several_pieces(monkeypatch):
    monkeypatch.setattr("scalegnn.embeddings.table._PIECE_BYTES", 1600)


@pytest.mark.parametrize(("name", "device"), [("sage", "cpu"), ("lightgcn", "cpu"), ("sage", "cuda")])
def test_a_run_that_crashes_ends_as_an_unbroken_one(name, device, tmp_path):
    make = partial(trainer_in, name=name, device=device, lr=0.2)  # so that it overfits soon
    with Simulation() if device == "cuda" else nullcontext():
        (unbroken := make(None, resume=False, checkpoint_steps=None)).fit(4)
        for step in (2, 11, None):
            trainer = make(tmp_path / "run", crash_at=step)
            with pytest.raises(Crash) if step else nullcontext():
                trainer.fit(4)
        assert unbroken.result.best_epoch < 4
        assert_same(trainer, unbroken)
        assert torch.equal(make(tmp_path / "run").predict(), unbroken.predict())
    # The last two checkpoints are of the same step: 2 pieces of values, 3 of moments, and 2 for each best epoch.
    assert len(list((tmp_path / "run").iterdir())) <= 2 + 2 + 3 + 2 * 2


def test_a_second_fit_resumes_after_the_first(tmp_path):
    unbroken = trainer_in(tmp_path / "whole")
    unbroken.fit(2)
    between = unbroken.predict()
    unbroken.fit(2, eval=False)
    for step in (5, None):
        (trainer := trainer_in(tmp_path / "broken")).fit(2)
        assert torch.equal(trainer.predict(), between)
        trainer._callbacks[0].at_step = partial(crash, step)
        with pytest.raises(Crash) if step else nullcontext():
            trainer.fit(2, eval=False)
    assert_same(trainer, unbroken)


def test_a_damaged_piece_is_passed_over_and_written_anew(tmp_path):
    (unbroken := trainer_in(tmp_path / "whole")).fit(1)
    folder = tmp_path / "broken"
    with pytest.raises(Crash):
        trainer_in(folder, crash_at=2).fit(1)
    earlier = set(folder.iterdir())
    with pytest.raises(Crash):
        trainer_in(folder, crash_at=3).fit(1)
    piece = next(path for path in set(folder.iterdir()) - earlier if path.suffix == ".bin")
    piece.write_bytes(piece.read_bytes()[::-1])
    with pytest.warns(sg.ScaleGNNWarning, match="000002.safetensors is damaged"), pytest.raises(Crash):
        trainer_in(folder, crash_at=3).fit(1)
    (trainer := trainer_in(folder)).fit(1)
    assert len(trainer._callbacks[0].values) == 1
    assert_same(trainer, unbroken)
    with pytest.raises(OptionError, match="node_embeddings is 4, and here"):
        trainer_in(folder, node_embeddings={"nodes": 4})


def test_checkpoints_in_a_bucket_wait_out_an_outage(s3, monkeypatch, tmp_path):
    monkeypatch.setattr("scalegnn.training.run_store._RETRY_SECONDS", 0.1)
    (unbroken := trainer_in(tmp_path / "whole")).fit(2)

    def fail(step):
        s3.is_down = step >= 3
        if step == 5:
            raise Crash

    with pytest.warns(sg.ScaleGNNWarning, match="is kept in"), pytest.raises(Crash):
        trainer_in(s3.url, callbacks=[Losses(fail)], checkpoint_steps=2).fit(2)
    s3.is_down = False
    (trainer := trainer_in(s3.url, checkpoint_steps=2)).fit(2)
    assert len(trainer._callbacks[0].values) == 2
    assert_same(trainer, unbroken)
    assert len(objects(s3)) <= 2 + 2 + 3 + 2 * 2


def test_the_fixture_resumes(tmp_path):
    """It was written by `trainer_in(FIXTURE, crash_at=6).fit(3)`."""
    (unbroken := trainer_in(tmp_path / "whole")).fit(3)
    (trainer := trainer_in(shutil.copytree(FIXTURE, tmp_path / "old"))).fit(3)
    assert len(trainer._callbacks[0].values) == 4
    assert_same(trainer, unbroken, atol=1e-4, rtol=0)
