import json
from importlib.util import find_spec
from itertools import chain

import pytest

from scalegnn.hardware.limits import threads_each
from tests.distributed.simulated_job import findings
from tests.graphs import learnable, npz_file


def test_one_two_and_three_ranks_agree(torchrun, tmp_path):
    (alone,) = torchrun.job(1, "agreement", tmp_path / "1", threads=None)
    every_seed = alone.pop("each")["seeds"]
    assert (len(alone["neighbor"]), list(map(len, every_seed))) == (20, [4, 4, 1])
    for size in (2, 3):
        ranks = torchrun.job(size, "agreement", tmp_path / str(size), threads=None)
        each = [found.pop("each") for found in ranks]
        for found in ranks:
            for name, values in alone.items():
                assert found[name] == pytest.approx(values, abs=1e-4), (size, name)
        assert [list(chain(*step)) for step in zip(*(one["seeds"] for one in each), strict=True)] == every_seed
        assert each[-1]["seeds"][-1] == []
        assert [one["rows"] for one in each] == pytest.approx([800 / size] * size, abs=2)
        assert all(one["batch norm"] == each[0]["batch norm"] for one in each)
        assert {one["threads"] for one in each} == {threads_each(size)}


def test_two_gpus_agree_with_one_and_keep_to_themselves(torchrun, tmp_path):
    alone = findings(tmp_path / "1")
    assert alone.pop("each")["stopped at"] == 3
    assert alone["resumed"] == pytest.approx(alone["weights"], abs=1e-5)
    assert alone["captured"] == pytest.approx(alone["weights"], abs=1e-5)
    for rank, found in enumerate(torchrun.job(2, "on_gpus", tmp_path / "2")):
        own = found.pop("each")
        for name, values in alone.items():
            assert found[name] == pytest.approx(values, abs=1e-4), name
        assert (own["device"], own["contexts"]) == (f"cuda:{rank}", [rank])
        for steps in own["steps"]:
            assert steps["reductions"] > steps["blocking"] == 0
            assert steps["device waits"] == []
        assert own["recordings"] > 1 or not find_spec("triton")  # so both ranks went back
        assert own["stopped at"] == 4


def test_a_host_imports_and_partitions_once(torchrun, tmp_path):
    npz_file(tmp_path / "graph.npz", learnable())
    first, second = torchrun.job(2, "once", tmp_path)
    assert first == second
    assert len(list(tmp_path.glob("partitioned-*"))) == 1


def test_the_command_prints_and_writes_once(torchrun, tmp_path):
    flags = ["--hidden", 16, "--epochs", 2, "--out", tmp_path / "run", "--json", "--device", "cpu", "--auto"]
    out, errors = torchrun.run(2, "scalegnn", "train", npz_file(tmp_path / "graph.npz", learnable()), *flags)
    run = json.loads(out)
    assert (run["world_size"], errors.count("epoch 2 ")) == (2, 1)
    assert json.loads((tmp_path / "run/history.json").read_text())["test"] == run["test"]


def test_a_killed_rank_is_restarted_and_the_run_ends_as_an_unbroken_one(torchrun, tmp_path):
    unbroken = torchrun.job(2, "faulty", tmp_path / "whole")
    assert torchrun.job(2, "faulty", tmp_path / "broken", "SIGKILL", restarts=1) == unbroken
    assert "goes on from step 6" in torchrun.errors
