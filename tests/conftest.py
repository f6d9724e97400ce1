import gc
import os
import shutil
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from scalegnn.graph import derived
from scalegnn.hardware import workspace
from scalegnn.inference import plan as inference_plan
from scalegnn.sparse import propagation
from tests import servers
from tests.quick import is_quick

pytest_plugins = ["tests.warm.plugin"]

# Test processes share the cores, and OpenMP's idle threads would spin against the other's work.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_itemcollected(item):
    if is_quick(item.nodeid):
        item.add_marker("quick")


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage would go through all of torch and PyG


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton would report its objects as leaked


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """A cache of its own, the same random state and the same threads for every test."""
    monkeypatch.setenv("SCALEGNN_HOME", str(tmp_path / "home"))
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def _tiny_chunks_on_disk(monkeypatch):
    monkeypatch.setattr(inference_plan, "_LEAST_NODES_TO_ORDER", 0)
    monkeypatch.setattr(propagation, "_LEAST_NODES_TO_ORDER", 0)
    monkeypatch.setattr(propagation, "_CHUNK_BYTES", 5000)
    monkeypatch.setattr(derived, "_LEAST_CACHED_BYTES", 0)
    monkeypatch.setattr(workspace, "_MOST_CHUNK_BYTES", 40_000)
    monkeypatch.setattr(workspace, "_LEAST_SPILL_BYTES", 1)
    monkeypatch.setattr(workspace.Workspace, "fits", lambda self, size: False)


def _serving(kind, program, factory):
    if not shutil.which(program):
        assert not os.environ.get("SCALEGNN_TEST_SERVERS"), f"{program} is not on PATH"
        pytest.skip(f"needs {program} on PATH (see docs/architecture.md)")
    return kind(factory.mktemp(program))


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with _serving(servers.S3, "weed", tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with _serving(servers.Redis, "redis-server", tmp_path_factory) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A proxy in front of the server, with the environment pointing at it, and a fresh `url`."""
    with servers.proxy(s3_server.port) as proxy:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in s3_server.environment(proxy.port).items():
            monkeypatch.setenv(name, value)
        proxy.prefix, proxy.bucket = uuid.uuid4().hex, s3_server.bucket
        proxy.url = f"s3://graphs/{proxy.prefix}"
        yield proxy


@pytest.fixture
def real_data():
    if not os.environ.get("SCALEGNN_TEST_DATA"):
        pytest.skip("needs real graphs: set SCALEGNN_TEST_DATA (see docs/benchmarks.md)")
    return Path(os.environ["SCALEGNN_TEST_DATA"]).resolve()
