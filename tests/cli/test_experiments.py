import json
import statistics
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from scalegnn.cli.app import app
from scalegnn.training import limits
from tests.graphs import learnable, npz_file

SMALL = ("train", "graph.npz", "--hidden", 8, "--layers", 2, "--epochs", 2, "--quiet")


def test_each_seed_is_a_run_of_its_own(cli):
    found = cli(*SMALL, "--seed", 3, "--seeds", 2, "--out", "runs", "--checkpoint", "kept")
    alone = [cli(*SMALL, "--seed", seed) for seed in (3, 4)]
    assert [(run["seed"], run["loss"]) for run in found["runs"]] == [(3, alone[0]["loss"]), (4, alone[1]["loss"])]
    tests = [run["test"] for run in alone]
    assert (found["test"], found["test_std"]) == (tests[0], statistics.stdev(tests))
    assert found["test_mean"] == pytest.approx(sum(tests) / 2)
    assert "runs" not in alone[0]
    assert json.loads(Path("runs/seed-4/history.json").read_text())["test"] == tests[1]
    assert "seed-0" in cli("predict", "runs", "--out", "p.csv", status=2)
    cli("predict", "runs/seed-4", "--out", "p.csv")

    more = (*SMALL, "--seed", 3, "--seeds", 3, "--out", "runs", "--checkpoint", "kept")
    assert "already exists" in cli(*more, status=2)
    resumed = cli(*more, "--resume")["runs"]
    assert [run["epochs"] for run in resumed[:2]] == [run["epochs"] for run in found["runs"]]  # with their times
    assert resumed[2]["seed"] == 5


def test_seeds_and_a_single_run_never_share_a_folder(cli):
    cli(*SMALL, "--out", "single")
    assert "holds a single run" in cli(*SMALL, "--seeds", 2, "--out", "single", "--overwrite", status=2)
    assert cli(*SMALL, "--seeds", 1, "--out", "several")["test_std"] is None
    assert "seed-0" in cli(*SMALL, "--out", "several", "--overwrite", status=2)


def test_baselines_and_classes_are_printed_and_drawn(cli, monkeypatch):
    monkeypatch.setattr(limits, "MAX_EPOCHS", 3)
    words = [*map(str, SMALL), "--seeds", "2", "--baselines", "--class-scores", "--confusion", "c.png"]
    printed = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    for part in ("over 2 seeds", "features alone", "label propagation", "Precision"):
        assert part in printed
    assert Path("c.png").read_bytes().startswith(b"\x89PNG")
    run = cli(*SMALL, "--class-scores")
    assert run["class_scores"]["support"] == [20] * 4
    assert statistics.fmean(run["class_scores"]["f1"]) == pytest.approx(run["class_scores"]["macro_f1"])


def test_a_plot_that_cannot_be_made_is_refused_before_training(cli):
    data = learnable()
    data.y = torch.eye(4)[data.y]
    npz_file("several.npz", data)
    Path("mine.png").write_text("mine")
    for words, message in [
        ("graph.npz --confusion mine.png", "already exists"),
        ("graph.npz --confusion c.txt", ".png, .svg or .pdf"),
        ("graph.npz --confusion run/c.png", "outside it"),
        ("graph.npz --class-scores --no-eval", "need evaluation"),
        ("graph.npz --class-scores --task link", "link task has none"),
        ("several.npz --confusion c.png --task multilabel", "no confusion matrix"),
    ]:
        assert message in cli("train", *words.split(), "--out", "run", "--epochs", 1, status=2)
        assert not Path("run/config.json").exists()


def test_flags_win_over_the_config_file_and_that_over_the_recipe(cli):
    lines = ["source: graph.npz", "recipe: sage", "hidden: 8", "layers: 2", "fanout: [3, 2]", "batch_size: 100"]
    lines += ["lr: 1e-2", "max-steps: 2", "eval: no", "residual: true", "clip:", "out: 007", "scale-targets: null"]
    Path("c.yaml").write_text("\n".join(lines))
    config = cli("train", "--config", "c.yaml", "--lr", 0.003, "--hidden", 12)["config"]
    assert [config["model"]["options"][name] for name in ("hidden", "layers", "residual")] == [12, 2, True]
    assert [config["sampler"][name] for name in ("fanout", "batch_size")] == [[3, 2], 100]
    assert [config["fit"][name] for name in ("epochs", "max_steps", "eval")] == [20, 2, False]
    assert [config["trainer"][name] for name in ("lr", "clip")] == [0.003, None]
    assert Path("007/config.json").exists()
    Path("c.yaml").write_text("layers: 2\nnode-embeddings: {nodes: 4}")
    assert cli("cost", "graph.npz", "--config", "c.yaml") == cli(
        "cost", "graph.npz", "--layers", 2, "--node-embeddings", "nodes=4"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"lr: 1\nhiden: 3", "c.yaml, line 2: Unknown flag 'hiden'. Did you mean 'hidden'?"),
        (b"batch-size: 1\nbatch_size: 2", "line 2: `batch_size` is given twice"),
        (b"epochs: many", "line 1: `epochs`: "),
        (b"quiet: 3", "true or false"),
        (b"config: c.yaml", "Unknown flag"),
        (b"fanout: &a [*a]", "nested too deeply"),
        (b"lr: !!python/object/apply:os.mkdir [made]", "line 1: `lr`"),
        (b"- lr", "a flag and its value"),
        (b"", "a flag and its value"),
        (b"lr: [1", "is not YAML"),
        (b"out: \xe9", "is not YAML"),
        (None, "Cannot read c.yaml"),
    ],
)
def test_a_mistake_in_the_config_file_is_named(cli, content, message):
    if content is not None:
        Path("c.yaml").write_bytes(content)
    assert message in cli("train", "graph.npz", "--config", "c.yaml", status=2)
    assert not Path("made").exists()
