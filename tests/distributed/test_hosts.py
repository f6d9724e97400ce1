"""Two hosts, as network namespaces that a virtual cable joins."""

import json
import os
import shutil
import subprocess
import time

import pytest

pytestmark = pytest.mark.cold  # a fork would stay in the namespace of its server


@pytest.fixture
def hosts(torchrun, tmp_path):
    names = [f"scalegnn-{os.getpid()}-{number}" for number in (0, 1)]

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True, check=True)

    try:
        assert shutil.which("ip")
        ip("netns", "add", names[0])
    except (AssertionError, subprocess.CalledProcessError):
        assert not os.environ.get("SCALEGNN_TEST_HOSTS"), "network namespaces must work here"
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for number, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.99.0.{number + 1}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")

        def start(kind, restarts=0):
            flags = ["--nnodes", 2, "--master-addr", "10.99.0.1", "--max-restarts", restarts]
            job = ["-m", "tests.distributed.jobs", "faulty", tmp_path, kind]
            return [
                torchrun.start(
                    *flags, "--node-rank", number, *job, prefix=["ip", "netns", "exec", name], interface="cable"
                )
                for number, name in enumerate(names)
            ]

        yield start
    finally:
        for process in torchrun.started:
            torchrun.end(process)
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_a_run_spans_two_hosts_and_restarts_after_a_rank_dies(hosts, tmp_path):
    for agent in hosts("SIGKILL", restarts=1):
        errors = agent.communicate(timeout=240)[1]
        assert agent.returncode == 0, errors[-4000:]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert (tmp_path / "failed").exists()
    assert first == second
    assert first["world_size"] == 2


@pytest.mark.parametrize(
    ("kind", "message"),
    [("raise", "raised ValueError: the seventh step"), ("SIGKILL", "was killed"), ("SIGSTOP", "has not answered")],
)
def test_the_other_host_ends_within_a_minute_and_names_the_rank(hosts, kind, message, tmp_path):
    survivor = hosts(kind)[0]
    errors = survivor.communicate(timeout=240)[1]
    assert survivor.returncode
    assert time.time() - float((tmp_path / "failed").read_text()) < 60
    assert any("Rank 1 (process" in line and message in line for line in errors.splitlines()), errors[-4000:]
