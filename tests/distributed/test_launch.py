import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

import scalegnn as sg
from tests.graphs import learnable, npz_file, sage_trainer
from tests.processes import python, with_repository

ROOT = Path(__file__).parents[2]
CELL = """
import scalegnn as sg
from scalegnn.public_graph import data_of
from torch_geometric.nn import GCN

graph = sg.load("synthetic:products:0.001")

def train(epochs):
    model = GCN(graph.num_features, 8, 2, graph.num_classes)
    return sg.Trainer(model, graph, device="cpu").fit(epochs), model, data_of(graph).stored is not None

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


def test_a_rank_has_empty_input_and_listens_on_loopback_alone():
    def look():
        sockets = psutil.Process().connections() if psutil.version_info < (6,) else psutil.Process().net_connections()
        addresses = {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
        return os.path.samestat(os.fstat(0), os.stat(os.devnull)), addresses

    with ThreadPoolExecutor(1) as pool:  # `launch` does not need the main thread
        has_empty_input, addresses = pool.submit(sg.distributed.launch, look, 2).result()
    assert has_empty_input
    assert addresses in ({"127.0.0.1"}, {"127.0.0.1", "::1"})


WITHOUT_LIBUV = """
import torch.distributed as dist

create = dist.TCPStore.__init__

def create_without_libuv(self, *arguments, use_libuv=True, **settings):
    assert not use_libuv, "this build of torch has no libuv"
    create(self, *arguments, use_libuv=False, **settings)

dist.TCPStore.__init__ = create_without_libuv
"""


def test_ranks_join_without_libuv_as_on_windows(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LIBUV)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("USE_LIBUV", "0")  # the default on Windows

    def look():
        return sg.distributed.world_size(), sys.modules["sitecustomize"].create_without_libuv.__name__

    assert sg.distributed.launch(look, 2) == (2, "create_without_libuv")


# It has no __main__ guard, and `send_signal` treats SIGINT and SIGTERM as it does on Windows.
SIGNALLED = """
import os, signal, subprocess, sys, time
import scalegnn as sg

def send_signal(process, number):
    if number == signal.SIGINT:
        raise ValueError(f"Unsupported signal: {number}")
    if process.poll() is None:
        os.kill(process.pid, signal.SIGKILL)

def train(folder, number, launcher):
    from tests.graphs import learnable, sage_trainer

    class Signal(sg.Callback):
        def on_epoch_end(self, trainer, epoch):
            if sg.distributed.rank() == 0 and not hasattr(self, "sent"):
                self.sent = True
                os.kill(launcher, number)

    sage_trainer(learnable(), checkpoint=folder, callbacks=[Signal()], device="cpu").fit(10_000)

subprocess.Popen.send_signal = send_signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
try:
    sg.distributed.launch(train, 2, args=(sys.argv[1], int(sys.argv[2]), os.getpid()))
except BaseException as error:
    print(repr(error), signal.getsignal(signal.SIGINT).__name__)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="signals the launcher from outside")
@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, "KeyboardInterrupt()"), (signal.SIGTERM, "SystemExit(143)")]
)
def test_a_signal_to_the_launcher_writes_a_checkpoint(tmp_path, number, error):
    (tmp_path / "script.py").write_text(SIGNALLED)
    done = python(tmp_path / "script.py", tmp_path / "checkpoints", int(number), env=with_repository())
    assert done.stdout == f"{error} default_int_handler\n", done.stderr
    assert list((tmp_path / "checkpoints").rglob("*.safetensors"))


@pytest.mark.skipif(sys.platform == "win32", reason="signals the launcher from outside")
@pytest.mark.cold  # once PyG is imported, Python ends with status 1 on Ctrl-C
@pytest.mark.parametrize("number", ["SIGINT", "SIGKILL"])
def test_a_waiting_rank_ends_with_its_launcher(number, tmp_path):
    script = """
import os, signal, time
import scalegnn as sg
signal.signal(signal.SIGINT, signal.default_int_handler)
sg.distributed.launch(lambda: (print(os.getpid()), time.sleep(600)), 1)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as launcher:
        rank = psutil.Process(int(launcher.stdout.readline()))
        launcher.send_signal(signal.Signals[number])
        try:
            launcher.communicate(timeout=60)  # it returns once the rank, which shares this output, has ended too
        except subprocess.TimeoutExpired:
            rank.kill()
            raise
    assert launcher.returncode == -signal.Signals[number]


def test_what_cannot_be_launched_is_refused():
    lock = threading.Lock()
    with pytest.raises(sg.ScaleGNNError, match="cannot be copied"):
        sg.distributed.launch(lambda: lock, 2)
    with pytest.raises(sg.ScaleGNNError, match="nprocs must be"):
        sg.distributed.launch(print, 0)
