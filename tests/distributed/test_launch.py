import json
import os
import pickle
import signal
import threading

import nbformat
import pytest
from nbclient import NotebookClient

import scalegnn as sg
from tests.graphs import learnable, npz_file, sage_trainer
from tests.processes import python

CELL = """
import scalegnn as sg
from torch_geometric.nn import GCN

graph = sg.load("synthetic:products:0.001")

def train(epochs):
    model = GCN(graph.num_features, 8, 2, graph.num_classes)
    return sg.Trainer(model, graph, device="cpu").fit(epochs), model, graph._stored is not None

result, model, mapped = sg.distributed.launch(train, 2, args=(2,))
print(result.world_size, len(result.epochs), type(model).__name__, mapped)
"""


def test_a_function_from_a_notebook_cell():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    NotebookClient(notebook, timeout=240).execute()
    shown = {
        name: "".join(out.text for out in notebook.cells[0].outputs if out.name == name)
        for name in ("stdout", "stderr")
    }
    assert shown["stdout"] == "2 2 GCN True\n"
    assert shown["stderr"].count("epoch 2 ") == 1


def test_a_stored_graph_travels_as_its_path(tmp_path):
    sg.load(learnable(40_000)).save(tmp_path / "graph")
    content = pickle.dumps(sg.load(tmp_path / "graph", split={"train": [3, 4]}))
    assert len(content) < 2000
    assert pickle.loads(content).splits["train"].tolist() == [3, 4]


def test_nprocs(tmp_path):
    flags = [
        "train",
        npz_file(tmp_path / "graph.npz", learnable()),
        "--dropout",
        0,
        "--epochs",
        2,
        "--device",
        "cpu",
        "--json",
    ]
    one, two = (json.loads(python("-m", "scalegnn", *flags, "--nprocs", count).stdout) for count in (1, 2))
    assert (two["world_size"], two["loss"], two["test"]) == (2, pytest.approx(one["loss"], abs=1e-4), one["test"])


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: 1 / 0, RuntimeError, r"(?s)Rank 1 raised.*ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), sg.ScaleGNNError, "Rank 1 was killed by SIGKILL"),
        (lambda: 1, sg.ScaleGNNError, "Another rank has another training set-up: its seed is"),
    ],
)
def test_a_failure_comes_back_with_its_rank(fault, error, message):
    def train():
        sage_trainer(learnable(), seed=sg.distributed.rank() and fault(), device="cpu").fit(1)

    with pytest.raises(error, match=message):
        sg.distributed.launch(train, 2)


def test_a_callback_that_evaluates_on_one_rank_is_an_error_and_no_deadlock():
    class Log(sg.Callback):
        def on_epoch_end(self, trainer, epoch):
            if sg.distributed.rank() == 0:
                trainer.evaluate("test")

    with pytest.raises(sg.ScaleGNNError, match="on every rank, in callbacks too"):
        sg.distributed.launch(lambda: sage_trainer(learnable(), callbacks=[Log()], device="cpu").fit(2), 2)


def test_what_cannot_be_launched_is_refused():
    lock = threading.Lock()
    with pytest.raises(sg.ScaleGNNError, match="cannot be copied"):
        sg.distributed.launch(lambda: lock, 2)
    with pytest.raises(sg.ScaleGNNError, match="nprocs must be"):
        sg.distributed.launch(print, 0)
