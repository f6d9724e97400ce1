"""What the release stored still opens, and what is stored today has the same layout and values."""

from pathlib import Path

import pytest

import scalegnn as sg
from tests.release import stored_cases as cases
from tests.release.inputs import OwnModule
from tests.release.records import RELEASE, assert_kept, recorded


@pytest.mark.parametrize("name", recorded("graphs"))
def test_a_graph_opens(name):
    assert_kept(recorded("graphs")[name], cases.opened_graph(RELEASE / "graphs" / name))


@pytest.mark.parametrize("name", recorded("graphs"))
def test_a_graph_is_written_alike(name):
    cases.GRAPHS[name](Path(name))
    assert_kept(cases.read_graph(RELEASE / "graphs" / name), cases.read_graph(Path(name)))


@pytest.mark.parametrize("name", recorded("runs"))
def test_a_run_predicts_the_same(name):
    assert_kept(recorded("runs")[name], cases.predicted_by_run(RELEASE / "runs" / name))


@pytest.mark.parametrize("name", recorded("runs"))
def test_a_run_is_written_alike(name):
    cases.RUNS[name](Path(name))
    assert_kept(cases.read_run(RELEASE / "runs" / name), cases.read_run(Path(name)))


@pytest.mark.parametrize("name", recorded("checkpoints"))
def test_a_checkpoint_resumes_to_the_end_of_the_unbroken_run(name):
    """The one that two ranks wrote is resumed by one process here."""
    expected = recorded("checkpoints")[name] | {"world_size": 1}
    assert_kept(expected, cases.resumed(name, RELEASE / "checkpoints" / name))


def test_a_module_that_could_now_run_block_by_block_resumes_whole(monkeypatch):
    monkeypatch.setattr(OwnModule, "register_forward_hook", lambda model, hook: None)
    with pytest.warns(sg.ScaleGNNWarning, match="the checkpoint that it resumes was trained so"):
        found = cases.resumed("own-module", RELEASE / "checkpoints" / "own-module")
    assert_kept(recorded("checkpoints")["own-module"], found)


@pytest.mark.parametrize("name", [name for name in recorded("checkpoints") if name != "two-ranks"])
def test_a_checkpoint_is_written_alike(name):
    assert_kept(recorded("checkpoints")[name], cases.unbroken(name, Path("written")))
    assert_kept(cases.read_checkpoint(RELEASE / "checkpoints" / name), cases.read_checkpoint(Path("written")))
