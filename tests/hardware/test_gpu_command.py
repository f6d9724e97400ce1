"""The checks of `python -m benchmarks.gpu` can fail: each fault here is put into the product on purpose."""

import json
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest
import torch

from benchmarks.gpu import agreement, checks, parts, peers, report, step
from benchmarks.gpu.agreement import Case
from benchmarks.gpu.parts import Part
from benchmarks.gpu.processes import run_stages
from benchmarks.gpu.run import Run, Settings
from benchmarks.processes import ROOT
from scalegnn.engine.loop import Loop
from scalegnn.hardware.link import Link
from scalegnn.kernels import tensor_products
from tests.kernels.test_triton import needs_triton

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the command needs process groups")


@pytest.fixture
def check(tmp_path):
    """Runs one of the command's checks on the stand-in, and returns its record."""

    def run(case):
        settings = Settings(device="cuda", scale=0.001, simulated=True, out=str(tmp_path))
        agreement.check(Run(settings, "test"), case)
        (record,) = report.collect(settings)["checks"]
        return record

    return run


def test_the_product_passes_as_it_is(check):
    record = check(Case(precision="bf16"))
    assert record["ok"], record
    assert record["usual_error"] > 1e-4  # so it did compute in bf16


def test_a_zeroed_bf16_gradient_is_caught(check, monkeypatch):
    """Only the part that flows back through the aggregation is lost, so no parameter's gradient is all zeros."""
    spread = tensor_products.spread

    def zeroed(indptr, indices, values, x, columns):
        out = spread(indptr, indices, values, x, columns)
        return out * 0 if x.dtype == torch.bfloat16 else out

    monkeypatch.setattr(tensor_products, "spread", zeroed)
    record = check(Case(precision="bf16"))
    assert not record["ok"]
    assert "The gradient of convs.0" in record["error"]


def test_a_missing_wait_is_caught(check, monkeypatch):
    monkeypatch.setattr(Link, "mark", lambda link: torch.cuda.Event())  # never recorded, so it orders nothing
    record = check(Case())
    assert not record["ok"]
    assert "A wait is missing" in record["error"]


def test_a_missing_record_stream_is_caught(check, monkeypatch):
    monkeypatch.setattr(Link, "receive", lambda link, mark, made: torch.cuda.current_stream().wait_event(mark))
    record = check(Case())
    assert not record["ok"]
    assert "A record_stream is missing" in record["error"]


def test_a_host_tensor_passed_to_a_kernel_is_caught(check, monkeypatch):
    spmm = tensor_products.spmm

    def with_values_on_host(indptr, indices, values, *others):
        return spmm(indptr, indices, values.cpu(), *others)

    monkeypatch.setattr(tensor_products, "spmm", with_values_on_host)
    record = check(Case())
    assert not record["ok"]
    assert ("is a host tensor" if find_spec("triton") else "same device") in record["error"]


def test_a_captured_step_that_falls_back_fails_its_check(check):
    record = check(Case(placement="cached", capture=True))
    assert not record["ok"]
    assert "`capture` is off" in record["error"]


@needs_triton
@pytest.mark.parametrize("goes_back", [True, False])
def test_a_truncated_step_is_caught(goes_back, tmp_path, monkeypatch):
    if not goes_back:
        monkeypatch.setattr(Loop, "settle", lambda loop, latest, watch: (loop.undo_if_outgrown(), latest)[1])
    settings = Settings(device="cuda", scale=0.001, simulated=True, out=str(tmp_path))
    checks.outgrown(Run(settings, "test"))
    (record,) = report.collect(settings)["checks"]
    assert record["ok"] == goes_back, record


# These parts do not import torch, so they start at once.
_PARTS = """
import os, subprocess, sys, time
import scalegnn

def passes(run):
    with run.check("passes"):
        pass

def hangs(run):
    passes(run)
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    run.record("child", pid=child.pid)
    scalegnn.load = lambda source: time.sleep(600)
    with run.check("loads"):
        scalegnn.load("synthetic:products")

def crashes(run):
    os.abort()

def leaves(run):
    sys.exit(0)
"""


@pytest.fixture
def run_parts(tmp_path, monkeypatch):
    (tmp_path / "faulty_parts.py").write_text(_PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    settings = Settings(device="cuda", scale=0.001, simulated=True, out=str(tmp_path))

    def run(limits, deadline):
        run_stages([[Part(name, f"faulty_parts:{name}", limit)] for name, limit in limits.items()], settings, deadline)
        results = json.loads((tmp_path / "report.json").read_text())
        assert not results["ok"]
        return {one["name"]: one.get("error") for one in results["checks"]}, settings

    return run


def test_a_part_that_hangs_or_dies_fails_and_later_parts_still_run(run_parts):
    errors, settings = run_parts({"hangs": 4, "crashes": 60, "leaves": 60, "passes": 60}, deadline=300)
    passed = [name for name, error in errors.items() if error is None]
    assert passed == ["hangs: passes", "passes: passes", "passes: runs to its end"]
    assert errors["hangs: loads"] == "The part passed its limit of 4 s during this check."
    assert "in hangs" in errors["hangs: runs to its end"]  # its stack
    assert "status -6" in errors["crashes: runs to its end"]
    assert "status 0" in errors["leaves: runs to its end"]
    (child,) = (one["pid"] for one in settings.records() if one["kind"] == "child")
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_the_deadline_fails_the_parts_that_it_cuts_off(run_parts):
    errors, _ = run_parts({"hangs": 60, "passes": 60}, deadline=1)
    assert "cut off by the deadline" in errors["hangs: runs to its end"]
    assert "never started" in errors["passes: runs to its end"]


def test_the_reference_epoch_comes_first_and_timed_parts_run_alone():
    stages = parts.stages(None, parts.DEADLINE, timed=True)
    assert stages[0][0].name == "reference"
    assert all(len(stage) == 1 for stage in stages if any(part.timed for part in stage))
    assert [part for stage in stages for part in stage] == list(parts.PARTS)


def test_a_trace_is_counted_by_what_ran_on_the_gpu():
    events = [
        {"cat": "kernel", "name": "spmm"},
        {"cat": "gpu_memcpy", "name": "Memcpy DtoH (Device -> Pinned)"},
        {"cat": "gpu_user_annotation", "name": "Optimizer.step#Adam.step"},
        {"cat": "cuda_runtime", "name": "cudaMemcpyAsync"},
        {"cat": "cuda_runtime", "name": "cudaStreamWaitEvent"},
        {"cat": "cuda_runtime", "name": "cudaStreamSynchronize"},
        {"name": "process_name"},
    ]
    assert step.count_in_trace(json.dumps({"traceEvents": events}).encode()) == (2, 1)


def test_the_peers_sampler_draws_real_edges_up_to_the_fanout():
    degrees = torch.randint(0, 9, (200,))
    indptr, sources = torch.cat([degrees[:1] * 0, degrees.cumsum(0)]), torch.randint(200, (int(degrees.sum()),))
    batch = peers.sample_in_torch(indptr, sources, torch.arange(10, 30), [4, 3])
    assert len(batch.nodes.unique()) == len(batch.nodes) == sum(batch.nodes_per_hop)
    for source, target in batch.nodes[batch.edge_index].t():
        assert source in sources[indptr[target] : indptr[target + 1]]
    seeds, first_hop, _ = batch.nodes.split(batch.nodes_per_hop)
    expected = torch.cat([degrees[seeds].clamp(max=4), degrees[first_hop].clamp(max=3)])
    assert torch.equal(torch.bincount(batch.edge_index[1], minlength=len(expected)), expected)


def test_the_command_prints_one_document_with_checks_and_step(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--simulated", "--json", "--only", "step", "--scale", "0.0005"]
    done = subprocess.run([*command, "--out", tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(done.stdout)
    assert {(one["name"].partition(":")[0], one["ok"]) for one in results["checks"]} == {("step", True)}
    if find_spec("triton"):
        assert results["captured_step"]["host_waits"] == 0
        assert 60 < results["captured_step"]["launches"] <= 80
    assert {name: type(count) for name, count in results["step"].items()} == {"launches": int, "host_waits": int}
    assert results["step"]["launches"] > results["step"]["host_waits"] >= 0
    assert results["timings"] == []
    assert json.loads((tmp_path / "report.json").read_text()) == results
