"""`scalegnn train` on Amazon Computers, with the graph, sampling and features on the stand-in GPU."""

import json
import sys

import pytest

from benchmarks.processes import ROOT
from scalegnn.cli.app import main
from tests.kernels.test_triton import needs_triton
from tests.processes import python
from tests.simulated import Simulation

ON_DEVICE = ["--device", "cuda", "--placement", "device"]


@pytest.fixture
def command(real_data):
    """Without dropout, whose masks differ between devices."""
    folder = real_data / "amazon-computers"
    source = [str(folder / "graph.npz"), "--split", str(folder / "split.npz")]
    return ["train", *source, "--model", "gcn", "--layers", "2", "--hidden", "64", "--dropout", "0", "--json"]


@pytest.fixture
def run_here(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["scalegnn", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == 0, err
        return json.loads(out)

    return run


def test_the_device_reaches_the_accuracy_of_the_cpu(command, run_here):
    command += ["--fanout", "5,5", "--batch-size", "256", "--epochs", "2"]
    expected = run_here(*command, "--device", "cpu")
    with Simulation():
        found = run_here(*command, *ON_DEVICE)
    assert found["config"]["setup"]["placement"] == "device"
    assert found["peak_device_bytes"] > 13_752 * 767 * 4  # the features
    assert expected["test"] > 0.7  # the largest class holds 38%
    assert found["test"] == pytest.approx(expected["test"], abs=0.01)


@needs_triton
def test_steps_in_the_interpreter_of_triton_have_the_loss_of_the_cpu(command, run_here):
    """Triton reads the variable when it is imported, so this takes a process of its own."""
    command += ["--fanout", "3,3", "--batch-size", "8", "--max-steps", "3", "--no-eval"]
    done = python("-m", "tests.simulated", "scalegnn", *command, *ON_DEVICE, env={"TRITON_INTERPRET": "1"}, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    launched = done.stderr.rpartition("Triton's:")[2]
    assert all(name in launched for name in ("sample", "spmm", "spread")), done.stderr
    assert json.loads(done.stdout)["loss"] == pytest.approx(run_here(*command, "--device", "cpu")["loss"], rel=1e-4)
