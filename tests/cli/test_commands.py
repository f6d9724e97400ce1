import csv
import json
import os
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch_geometric.nn import GCN

import scalegnn as sg
from scalegnn.cli.recipes import RECIPES
from tests.graphs import learnable, npz_file
from tests.processes import python

SMALL = ["--hidden", "16", "--layers", "2", "--epochs", "3"]


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_import_info_train_predict(cli, tmp_path, monkeypatch):
    cli("import", "graph.npz", "--to", "stored")
    info = cli("info", "stored")
    assert (info["nodes"], info["features"], info["classes"]) == (400, 8, 4)
    assert info["splits"] == {"train": 240, "valid": 80, "test": 80}
    run = cli("train", "stored", "--model", "gcn", *SMALL, "--batch-size", 100, "--out", "run")
    assert {"metric", "valid", "test", "loss", "peak_private_bytes", "peak_device_bytes", "world_size", "config"} < set(
        run
    )
    assert {"epoch", "loss", "seconds", "valid"} < set(run["epochs"][0])
    assert (run["steps"], run["loss"]) == (9, run["epochs"][-1]["loss"])
    assert json.loads((tmp_path / "run/history.json").read_text()) == run

    monkeypatch.chdir(tmp_path / "run")
    cli("predict", ".", "--out", tmp_path / "out.csv")
    rows, data, model = read_csv(tmp_path / "out.csv"), sg.load(tmp_path / "stored").to_pyg(), GCN(8, 16, 2, 4)
    model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
    table = np.array([list(row.values()) for row in rows], float)
    assert list(rows[0]) == ["id", "prediction", "score_0", "score_1", "score_2", "score_3"]
    assert np.array_equal(table[:, 0], np.arange(400))
    np.testing.assert_allclose(table[:, 2:], model(data.x, data.edge_index).softmax(1).detach(), atol=1e-5)
    assert (table[:, 1] == data.y.numpy())[data.test_mask].mean() == run["test"]


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_predictions_of_other_tasks(cli, task):
    data = learnable()
    data.y = torch.stack([data.y < 2, data.y % 2 == 0], dim=1) if task == "multilabel" else data.y
    run = cli("train", npz_file("other.npz", data), *SMALL, "--task", task, "--out", "run")
    cli("predict", "run", "--out", "out.csv")
    assert run["metric"] == {"multilabel": "rocauc", "regression": "r2"}[task]
    for row in read_csv("out.csv"):
        chosen = "|".join(k for k in "01" if float(row.get(f"score_{k}", 0)) > 0.5)
        assert row["prediction"] == (chosen if task == "multilabel" else row["score_0"])


def test_flags_reach_the_run(cli):
    flags = ["--model", "gat", "--heads", 2, "--norm", "layer", "--jk", "max", "--act", "elu", "--fanout", "-1,3"]
    run = cli(
        "train", "graph.npz", *SMALL, *flags, "--max-steps", 2, "--no-eval", "--memory", "64GB", "--device", "cpu"
    )
    assert (run["steps"], run["valid"], run["test"]) == (2, None, None)
    expected = {"model": "gat", "hidden": 16, "layers": 2, "dropout": 0.5, "heads": 2, "norm": "layer", "jk": "max"}
    assert run["config"]["model"]["options"].items() >= (expected | {"act": "elu"}).items()
    assert (run["config"]["sampler"]["fanout"], run["config"]["trainer"]["memory"]) == ([-1, 3], 64 * 10**9)


def test_the_seed_fixes_the_result(cli):
    first, second, third = (cli("train", "graph.npz", *SMALL, "--seed", seed)["loss"] for seed in (1, 1, 2))
    assert first == second != third


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent.npz"], "absent.npz is neither"),
        (["train", "graph.npz", "--fanout", "5,5"], "2 fan-outs, and the model has 3 layers"),
        (["train", "graph.npz", "--model", "sag"], "Did you mean 'sage'"),
        (["train", "graph.npz", "--act", "wobble"], "wobble"),
        (["train", "graph.npz", "--model", "gat", "--heads", "3"], "divisible"),
        (["train", "graph.npz", "--sampler", "full", "--batch-size", "5"], "does not take --batch-size"),
        (["train", "graph.npz", "--split", "absent.npz"], "does not exist"),
        (["train", "graph.npz", "--out", "graph.npz/run"], "not a folder"),
        (["train", "graph.npz", "--out", ".", "--overwrite"], "would be lost"),
        (["import", "graph.npz", "--to", "graph.npz"], "already exists"),
        (["predict", ".", "--out", "out.csv"], "not a saved run"),
    ],
)
def test_mistakes_exit_with_2(cli, arguments, message):
    assert message in cli(*arguments, status=2)


def test_nothing_is_overwritten_unasked_and_a_changed_graph_is_noticed(cli):
    train = ["train", "graph.npz", *SMALL, "--out", "run"]
    cli(*train)
    assert "--overwrite" in cli(*train, status=2)
    cli(*train, "--overwrite")
    npz_file("graph.npz", learnable(nodes=200))
    assert "has changed" in cli("predict", "run", "--out", "out.csv", status=2)
    assert cli("predict", "run", "--out", "out.csv", "--graph", "graph.npz")["nodes"] == 200


def test_ctrl_c_stops_at_once_and_saves_the_best_weights(tmp_path):
    source = npz_file(tmp_path / "graph.npz", learnable())
    command = [sys.executable, "-m", "scalegnn", "train", source, "--epochs", "1000000", "--out", tmp_path / "run"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=restore) as process:
        log = b""
        while b"epoch 2 " not in log and process.poll() is None:
            log += process.stderr.readline()
        process.send_signal(signal.SIGINT)
        log += process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert b"Traceback" not in log
    assert not {*b"\r\x1b"} & set(log), "a log file gets plain lines"
    assert json.loads((tmp_path / "run/history.json").read_text())["stopped_by"] == "interruption"


def test_a_terminal_gets_a_bar(tmp_path):
    import fcntl
    import pty
    import termios

    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    attributes = termios.tcgetattr(theirs)
    attributes[1] &= ~termios.ONLCR
    termios.tcsetattr(theirs, termios.TCSANOW, attributes)
    command = [sys.executable, "-m", "scalegnn", "train", npz_file(tmp_path / "graph.npz", learnable()), *SMALL]
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, check=True, timeout=300)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "\rTraining" in shown
    assert [line.rpartition("\r")[2][:7] for line in shown.split("\n")[2:5]] == ["epoch 1", "epoch 2", "epoch 3"]


@pytest.mark.cold
def test_inference_stays_within_its_budget_by_spilling(tmp_path):
    command = ["-m", "scalegnn", "train", "synthetic:products:0.1", "--hidden", 512, "--layers", 3, "--jk", "cat"]
    one_step = "--fanout", "2,2,2", "--max-steps", 1, "--no-eval"
    assert python(*command, *one_step, "--out", tmp_path / "run").returncode == 0
    done = python(
        "-m", "scalegnn", "predict", tmp_path / "run", "--out", tmp_path / "out.csv", "--memory", "900MiB", "--json"
    )
    if "too small" in done.stderr:
        pytest.skip("this build of torch takes most of the budget just to import")
    report = json.loads(done.stdout)
    assert report["spilled_bytes"] > 900 * 2**20
    assert report["peak_private_bytes"] < 900 * 2**20


def test_a_failed_run_never_replaces_a_saved_one(cli, tmp_path):
    cli("train", "graph.npz", *SMALL, "--act", "swish", "--out", "run")
    weights = (tmp_path / "run/model.safetensors").read_bytes()
    failing = ["train", "graph.npz", *SMALL, "--lr", "1e30", "--no-eval", "--out", "run", "--overwrite"]
    assert "The loss became" in cli(*failing, status=2)
    assert (tmp_path / "run/model.safetensors").read_bytes() == weights
    assert cli("predict", "run", "--out", "out.csv")["nodes"] == 400


def test_the_working_folder_is_not_replaced(cli, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert "working folder" in cli("train", "../graph.npz", "--out", ".", status=2)


@pytest.mark.parametrize(
    "flags",
    [
        "--model gatv2 --heads 2 --hidden 16 --epochs 3",
        "--model gcn --residual --norm layer --hidden 16 --epochs 3 --representation coo",
        "--preaggregate --hidden 16 --epochs 3 --feature-format int8",
        "--model mlp --hidden 16 --epochs 3 --correct-and-smooth --smooth-alpha 0.6 --split split.npz",
        "--model sgc --hops 3 --epochs 3 --feature-format sparse",
        "--model sign --hidden 16 --input-dropout 0.1 --epochs 3",
        "--model label-propagation --alpha 0.8 --split split.npz",
    ],
)
def test_every_algorithm_predicts_from_its_run_what_it_scored(cli, flags):
    data = learnable()
    test = np.flatnonzero(data.test_mask)
    np.savez("split.npz", train=np.arange(0, 400, 50), valid=np.flatnonzero(data.val_mask), test=test)
    run = cli("train", "graph.npz", *flags.split(), "--out", "run")
    cli("predict", "run", "--out", "out.csv")
    predictions = np.array([int(row["prediction"]) for row in read_csv("out.csv")])
    assert run["test"] == (predictions == data.y.numpy())[test].mean()


def test_a_run_that_spreads_labels_refuses_other_training_labels(cli):
    cli("train", "graph.npz", "--model", "label-propagation", "--out", "run")
    data = learnable()
    data.y[0] = 1
    npz_file("graph.npz", data)
    assert "predicts from its training labels" in cli("predict", "run", "--out", "out.csv", status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model sgc --hidden 8", "does not take --hidden"),
        ("--model mlp --fanout 5", "samples no neighbours"),
        ("--smooth-steps 3", "goes with --correct-and-smooth"),
        ("--recipe saga", "Did you mean 'sage'"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(cli, flags, message):
    assert message in cli("train", "graph.npz", *flags.split(), status=2)


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if not recipe.is_for_links])
def test_recipes_run_and_typed_flags_win(cli, name):
    smaller = ["--parts", 8] if name == "cluster" else []
    run = cli("train", "graph.npz", "--recipe", name, "--epochs", 1, "--lr", 0.003, *smaller)
    assert (len(run["epochs"]), run["config"]["trainer"]["lr"]) == (1, 0.003)  # though that is the flag's default
    assert run["config"]["model"]["options"]["hidden"] == RECIPES[name].flags["hidden"]
    assert run["recipe"]["published"] == cli("recipes")[name]["published"]
    assert {"epochs"} <= set(run["recipe"]["changed"]) <= {"epochs", "lr", "parts"}


def test_another_sampler_takes_none_of_a_recipes_sampling_flags(cli):
    run = cli("train", "graph.npz", "--recipe", "cluster", "--sampler", "full", "--epochs", 1)
    assert run["config"]["sampler"]["class"] == "Full"


@pytest.mark.parametrize("flags", ["sage --model sgc", "sage --layers 2", "sign --no-eval", "gat --jk cat"])
def test_a_recipe_gives_way_to_flags_that_would_clash_with_it(cli, flags):
    run = cli("train", "graph.npz", "--recipe", *flags.split(), "--epochs", 1, "--weight-decay", 0.1)
    assert {"weight_decay", flags.split()[1].removeprefix("--").removeprefix("no-")} <= set(run["recipe"]["changed"])


def test_another_graphs_split_is_never_spread_unasked(cli):
    np.savez("split.npz", train=np.arange(0, 400, 50))
    cli("train", "graph.npz", "--model", "label-propagation", "--split", "split.npz", "--out", "run")
    assert "--split" in cli("predict", "run", "--graph", "graph.npz", "--out", "a.csv", status=2)
    cli("predict", "run", "--graph", "graph.npz", "--split", "split.npz", "--out", "a.csv")
    cli("predict", "run", "--out", "b.csv")
    assert read_csv("a.csv") == read_csv("b.csv")


@pytest.mark.parametrize(
    "flags", ["--scheduler cosine", "--eval-fanout 1", "--optimizer foo", "--monitor foo", "--patience 3 --no-eval"]
)
def test_plan_refuses_what_train_would(cli, flags):
    assert cli("plan", "graph.npz", *flags.split(), status=2) in cli("train", "graph.npz", *flags.split(), status=2)


def test_checkpoints_never_cost_another_run_its_files(cli):
    cli("train", "graph.npz", *SMALL, "--out", "run")
    cli("train", "graph.npz", *SMALL, "--checkpoint", "elsewhere")
    assert "exists" in cli(
        "train", "graph.npz", *SMALL, "--checkpoint", "elsewhere", "--resume", "--out", "run", status=2
    )
    assert "outside it" in cli("train", "graph.npz", "--out", "new", "--checkpoint", "new/mine", status=2)
    cli("train", "typo.npz", "--out", "run", "--overwrite", status=2)
    assert cli("train", "graph.npz", *SMALL, "--out", "run", "--resume")["steps"] == 3
    assert cli("train", "graph.npz", "--max-steps", 1, "--out", "run", "--overwrite")["steps"] == 1


def test_cost(cli):
    cost = cli("cost", "graph.npz", "--model", "gcn", "--sampler", "full", "--layers", 2)
    assert cost["layers"] == [[400, 400, cli("info", "graph.npz")["edges"]]] * 2
    assert cost["representations"]["dense"]["edges"] == 4 * 400**2
