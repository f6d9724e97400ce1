import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import kill_with_descendants

ROOT = Path(__file__).parents[2]


class Torchrun:
    """Real torchrun agents, which end with the test."""

    def __init__(self):
        self.started = []

    def free_port(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]

    def start(self, *arguments, prefix=(), interface="lo", threads="1"):
        environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
        environment |= {"GLOO_SOCKET_IFNAME": interface} | ({"OMP_NUM_THREADS": threads} if threads else {})
        command = [*prefix, sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.started.append(subprocess.Popen(command, cwd=ROOT, env=environment, **pipes))
        return self.started[-1]

    def run(self, ranks, *arguments, restarts=0, **settings):
        flags = ["--nproc-per-node", ranks, "--max-restarts", restarts, "--master-port", self.free_port()]
        process = self.start(*flags, "--master-addr", "127.0.0.1", "-m", *arguments, **settings)
        out, errors = process.communicate(timeout=240)
        assert process.returncode == 0, errors[-5000:]
        return out, errors

    def job(self, ranks, name, folder, *rest, **settings):
        folder.mkdir(exist_ok=True)
        self.errors = self.run(ranks, "tests.distributed.jobs", name, folder, *rest, **settings)[1]
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]

    def end(self, process):
        if process.poll() is None:
            kill_with_descendants(process.pid)
            process.communicate()


@pytest.fixture
def torchrun():
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    yield (agents := Torchrun())
    for process in agents.started:
        agents.end(process)
