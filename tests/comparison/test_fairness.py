"""Seeds, equal time, and what a comparison may conclude."""

import io
import pickle

import numpy as np
import pytest
import torch
from torch_geometric.nn import GraphSAGE

import scalegnn as sg
from scalegnn.comparison import compare, worker
from scalegnn.comparison.rows import is_still_rising, verdict_on
from scalegnn.public_graph import data_of
from scalegnn.training import fit
from tests.cli.conftest import cli  # noqa: F401
from tests.graphs import learnable, sage_trainer


def build(graph):
    return GraphSAGE(graph.num_features, 8, 2, graph.num_classes)


@pytest.fixture
def _in_this_process(monkeypatch):
    """test_compare.py tests the processes, which take seconds to start."""

    def outcome(job):
        pickle.load(stream := io.BytesIO(job))  # the search path
        return worker._outcome(*pickle.load(stream))

    monkeypatch.setattr(compare, "_outcome", outcome)


@pytest.mark.usefixtures("_in_this_process")
@pytest.mark.parametrize("monitor", ["accuracy", "loss"])
def test_rows_are_means_over_seeds_and_only_clear_differences_count(monitor, tmp_path):
    variants = {"same": {"prefetch": 0}, "frozen": {"lr": 0}, "longer": {"epochs": 30, "model": build}}
    options = {"seeds": 3, "seed": 2, "epochs": 8, "lr": 0.02, "monitor": monitor, "quiet": True}
    found = sg.compare(learnable(), build, variants=variants, **options)
    alone, (baseline, _, frozen, _) = sg.experiment(learnable(), build, **options), found.rows
    assert [(run["seed"], run["test"]) for run in baseline.runs] == [(run["seed"], run["test"]) for run in alone.runs]
    assert (baseline.test, baseline.test_std, baseline.valid_std) == (alone.test_mean, alone.test_std, alone.valid_std)
    assert [row.verdict for row in found.rows] == [None, "no clear difference", "worse", "better"]
    assert (baseline.still_rising, frozen.still_rising) == (True, False)
    found.save(tmp_path / "report.html")
    for shown in (str(found), (tmp_path / "report.html").read_text(encoding="utf-8")):
        for part in ("hidden=8, layers=2", "fanout=[15, 10]", "lr=0.02", "epochs=8", "2, 3, 4", "no clear difference"):
            assert part in shown
        assert f"{baseline.valid:.4f} ± {baseline.valid_std:.4f} *" in shown


@pytest.mark.usefixtures("_in_this_process")
def test_one_seed_gives_no_verdict():
    found = sg.compare(learnable(), build, variants={"frozen": {"lr": 0}}, epochs=2, quiet=True)
    assert found.rows[1].verdict is None
    assert "may be chance" in str(found)
    assert "Against baseline" not in str(found)


@pytest.mark.usefixtures("_in_this_process")
def test_the_command_seeds_its_model_and_adds_the_baselines(cli):  # noqa: F811
    flags = ["graph.npz", "--hidden", 8, "--layers", 2, "--epochs", 2, "--seeds", 2, "--preaggregate", "--quiet"]
    rows = cli("compare", *flags, "--variants", "sgc", "--baselines")["rows"]
    assert [(row["name"], row["status"], row["epochs"]) for row in rows] == [
        ("baseline", "ok", 2),
        ("sgc", "ok", 2),
        ("features alone", "ok", 2),
        ("label propagation", "ok", 0),
    ]
    assert [run["valid"] for run in rows[0]["runs"]] == [run["valid"] for run in cli("train", *flags)["runs"]]


def test_equal_time_replaces_the_usual_epochs():
    graph, given = data_of(sg.load(learnable())), {"model": GraphSAGE(8, 8, 2, 4), "max_seconds": 60}
    for variant in compare.chosen_variants(None, graph, given):
        assert (variant.settings(given)["max_seconds"], variant.settings(given).get("epochs")) == (60, None)


@pytest.mark.usefixtures("_in_this_process")
def test_preprocessing_counts_against_the_time():
    (row,) = sg.compare(learnable(), build, variants=[], max_seconds=1e-9, quiet=True).rows
    assert (row.steps, row.runs[0]["stopped_by"]) == (1, "max_seconds")
    assert "Preprocessing took all of its time" in row.note


def test_a_fit_ends_within_an_epoch_when_its_time_is_up(monkeypatch):
    monkeypatch.setattr(fit.Fit, "_seconds", property(lambda self: self.position.steps))  # a step takes a second
    result = sage_trainer(learnable()).fit(max_seconds=6, eval_every=50)
    assert (result.stopped_by, result.steps, result.best_epoch) == ("max_seconds", 6, 2)
    assert sage_trainer(learnable()).fit(1, max_seconds=6).stopped_by == "epochs"


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_chance_is_rarely_a_win(seeds):
    pairs = np.random.default_rng(0).normal(0.8, 0.01, (400, 2, seeds)).tolist()
    assert np.mean([verdict_on(*pair) != "no clear difference" for pair in pairs]) < 0.07


def test_a_difference_within_the_deviation_is_no_win_however_many_seeds():
    scores = torch.linspace(0, 1, 200)
    assert verdict_on((scores + 0.2).tolist(), scores.tolist()) == "no clear difference"
    assert verdict_on([1.0, 1.0], [0.9, 0.9]) == "better"
    assert verdict_on([1.0, 1.0], [1.0, 1.0]) == "no clear difference"


def test_which_curves_were_still_rising():
    assert is_still_rising([0.1, 0.2, 0.3, 0.4, 0.5])
    assert is_still_rising([0.5])
    assert not is_still_rising([0.1, 0.5, 0.8, 0.8, 0.801])
    assert not is_still_rising([0.1, 0.8, 0.7, 0.6, 0.7])
    assert not is_still_rising([])
