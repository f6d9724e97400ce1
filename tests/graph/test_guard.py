"""A stored graph that is replaced, overwritten or cut short while it is in use."""

import os
import pickle
import shutil
import sys

import pytest
import torch

import scalegnn as sg
from scalegnn.errors import DataError
from scalegnn.graph import guard
from tests.graphs import learnable
from tests.storage.graphs import losses


def replace(folder):
    sg.load(learnable(seed=1)).save(folder)


def copy_over(folder):
    """As `cp other/* folder` does: into the same files."""
    replace(other := folder.with_name("other"))
    for path in other.iterdir():
        shutil.copyfile(path, folder / path.name)


def cut_short(folder):
    os.truncate(folder / "features.bin", 100)


@pytest.fixture
def folder(tmp_path):
    sg.load(learnable()).save(tmp_path / "graph")
    return tmp_path / "graph"


@pytest.fixture
def _no_leases(monkeypatch):
    """As on macOS, on a network disk, or with another user's files."""
    monkeypatch.setattr(guard, "_take_lease", lambda descriptor: False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has file leases")
@pytest.mark.parametrize("disturb", [replace, shutil.rmtree, copy_over, cut_short])
def test_a_run_goes_on_with_the_old_graph(folder, disturb):
    expected, _, undisturbed = losses(learnable(), 3)
    found, _, trainer = losses(sg.load(folder), 3, lambda step: step == 2 and disturb(folder))
    assert found == expected
    assert torch.equal(trainer.predict(), undisturbed.predict())


@pytest.mark.usefixtures("_no_leases")
def test_without_a_lease_a_run_stops_before_it_learns_from_other_data(folder):
    steps = []

    def disturb(step):
        steps.append(step)
        with open(folder / "features.bin", "r+b") as file:
            file.write(bytes(1000))

    with pytest.raises(DataError, match=r"features\.bin was overwritten or cut short"):
        losses(sg.load(folder), 3, disturb)
    assert len(steps) == 1


@pytest.mark.usefixtures("_no_leases")
@pytest.mark.parametrize("disturb", [copy_over, cut_short])
def test_without_a_lease_every_use_of_a_changed_graph_is_refused(folder, disturb):
    trainer = losses(graph := sg.load(folder), 1)[2]
    disturb(folder)
    for use in (trainer.predict, trainer.evaluate, graph.to_pyg, lambda: graph.save(folder.with_name("copy"))):
        with pytest.raises(DataError, match="was overwritten or cut short"):
            use()


@pytest.mark.usefixtures("_no_leases")
def test_a_new_time_alone_is_no_change(folder):
    graph = sg.load(folder)
    os.utime(folder / "features.bin", (0, 0))
    assert torch.equal(graph.to_pyg().x, learnable().x)


def test_another_process_never_gets_the_new_graph_for_the_old(folder):
    sent = pickle.dumps(sg.load(folder))
    replace(folder)
    with pytest.raises(DataError, match="was replaced by another graph"):
        pickle.loads(sent)
