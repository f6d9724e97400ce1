"""--model FILE.py:NAME, and --model package.module:NAME."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file
from torch_geometric.data import Data

import scalegnn as sg
from tests.graphs import npz_file
from tests.processes import python

NET = """
import torch
from torch_geometric.nn import MessagePassing, SAGEConv

from beside_net import WIDTH

print("what a model's file prints must not reach standard output")


class Mean(MessagePassing):
    def __init__(self):
        super().__init__(aggr="mean")

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)


class Net(torch.nn.Module):
    def __init__(self, outputs, width=WIDTH):
        super().__init__()
        self.conv, self.mean, self.head = SAGEConv(-1, width), Mean(), torch.nn.Linear(width, outputs)

    def forward(self, x, edge_index):
        return self.head(self.mean(self.conv(x, edge_index).relu(), edge_index))


def build(graph):
    return Net(graph.num_classes)


def wider(graph):
    return Net(graph.num_classes, 32)


def forgetful(graph):
    Net(graph.num_classes)


def broken(graph):
    return Net(graph.classes)


def needs_more(graph, width):
    return Net(graph.num_classes, width)


ready = Net(4)

if __name__ == "__main__":
    raise SystemExit("only for running the file as a script")
"""
TRAIN = ["train", "graph.npz", "--lr", "0.03", "--batch-size", "100"]


@pytest.fixture(autouse=True)
def _files(cli, monkeypatch):
    """The commands import into this process, so they are made to forget it."""
    for name in ("models/net.py", "models/json.py", "models/net.v2.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(NET)
    for name in ("models/beside_net.py", "beside_net.py"):
        Path(name).write_text("WIDTH = 16")
    Path("models/faulty.py").write_text("import torch\nimport no_such_package\n")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("net", "beside_net", "models", "models.net"):
        sys.modules.pop(name, None)


def losses(run):
    return [epoch["loss"] for epoch in run["epochs"]]


def test_every_way_to_name_it_gives_the_same_run(cli):
    first = cli(*TRAIN, "--model", "models/net.py:build", "--epochs", 3)
    assert first["test"] > 0.9
    assert first["config"]["sampler"]["fanout"] == [15, 10]
    for name in ("models.net:build", "models/json.py:build", f"{Path.cwd()}/models/net.v2.py:build"):
        assert losses(cli(*TRAIN, "--model", name, "--epochs", 3)) == losses(first)
    assert sys.modules["json"] is json
    untrained = ["train", "graph.npz", "--model", "models/net.py:build", "--epochs", 1, "--lr", 0, "--sampler", "full"]
    assert losses(cli(*untrained, "--seed", 1)) != pytest.approx(losses(cli(*untrained)))


def test_two_ranks_resume_what_one_began(cli):
    flags = [*TRAIN, "--model", "models/net.py:build"]
    unbroken = cli(*flags, "--epochs", 3)
    cli(*flags, "--epochs", 1, "--out", "run")
    assert "another model" in cli(*TRAIN, "--model", "models/net.py:wider", "--out", "run", "--resume", status=2)
    done = python("-m", "scalegnn", *flags, "--epochs", 3, "--out", "run", "--resume", "--nprocs", 2, "--json")
    assert "goes on from step 3" in done.stderr
    assert losses(json.loads(done.stdout)) == pytest.approx(losses(unbroken), rel=1e-4)


def test_predict_needs_the_model_named_again(cli):
    trained = cli(*TRAIN, "--model", "models/net.py:build", "--epochs", 3, "--out", "run")
    assert "--model FILE.py:NAME" in cli("predict", "run", "--out", "a.csv", status=2)
    assert "has the shape" in cli("predict", "run", "--model", "models/net.py:wider", "--out", "a.csv", status=2)
    assert cli("predict", "run", "--model", "models/net.py:build", "--embeddings", "--out", "a.csv")["nodes"] == 400
    table, data = pd.read_csv("a.csv"), sg.load("graph.npz").to_pyg()
    assert (table["prediction"] == data.y.numpy())[data.test_mask.numpy()].mean() == pytest.approx(trained["test"])
    model = sys.modules["net"].Net(4)
    model.load_state_dict(load_file("run/model.safetensors"))
    hidden = model.mean(model.conv(data.x, data.edge_index).relu(), data.edge_index)
    assert np.allclose(table.filter(like="embedding"), hidden.detach(), atol=1e-5)
    assert np.allclose(table.filter(like="score"), model.head(hidden).softmax(1).detach(), atol=1e-5)

    npz_file("unlabelled.npz", Data(x=data.x, edge_index=data.edge_index))
    cli("predict", "run", "--model", "models.net:build", "--graph", "unlabelled.npz", "--out", "b.csv")
    assert np.allclose(pd.read_csv("b.csv"), table.iloc[:, :6], atol=1e-5)


def test_a_run_cannot_have_code_imported(cli):
    cli(*TRAIN, "--hidden", 8, "--epochs", 1, "--out", "run")
    config = json.loads(Path("run/config.json").read_text())
    del config["xxh3_128"]
    config["model"]["options"] = {"model": "models/net.py:build"}
    Path("run/config.json").write_text(json.dumps(config))
    assert "config.json is damaged" in cli("predict", "run", "--out", "a.csv", status=2)
    assert "net" not in sys.modules


def test_cost_and_plan(cli):
    narrow, wide = (cli("cost", "graph.npz", "--model", f"models/net.py:{name}") for name in ("build", "wider"))
    assert len(narrow["layers"]) == 2
    assert narrow["step_flops"] < wide["step_flops"]
    found = cli("plan", "graph.npz", "--model", "models/net.py:build", "--hardware", "T4", "--epochs", 1)
    command = shlex.split(found["recommended"]["command"])
    assert command[command.index("--model") + 1] == "models/net.py:build"
    assert cli("plan", "--nodes", 10**6, "--edges", 10**7, "--features", 8, "--model", "models.net:build")["fits"]


@pytest.mark.parametrize("file", ["net.py", "json.py"])
def test_compare(cli, file):
    flags = ["graph.npz", "--model", f"models/{file}:build", "--epochs", 2]
    baseline, _ = rows = cli("compare", *flags, "--variants", "streamed")["rows"]
    assert baseline["status"] == "ok", rows
    assert baseline["valid"] > 0.25


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("models/net.py", "Write FILE.py:NAME"),
        ("models/missing.py:build", "There is no file models/missing.py"),
        ("models.missing:build", "No module named 'models.missing'"),
        ("models/faulty.py:build", "faulty.py, line 2: ModuleNotFoundError"),
        ("models/net.py:biuld", "has no 'biuld'. It defines: Mean, Net, build"),
        ("models/net.py:forgetful", "returned a NoneType"),
        ("models/net.py:broken", "net.py, line 40: AttributeError"),
        ("models/net.py:needs_more", "missing a required argument: 'width'"),
        ("models/net.py:ready", "Name a function that takes the graph"),
        ("models/net.py:build --hidden 8", "--hidden is for the built-in models"),
    ],
)
def test_mistakes(cli, model, message):
    assert message in cli(*TRAIN, "--model", *model.split(), status=2)
