"""Warm starts for the Python processes of the tests, on Linux.

The tests start hundreds of processes, and each would take seconds to import torch and PyG. `sitecustomize.py` has them
forked from a server instead. scalegnn itself is imported anew in each. A test of imports, installs, memory or network
namespaces is marked `cold`, and its processes start as a user's do. `pytest --cold` starts all of them so.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def fork_of(pid):
    """The id of the process that does the work of this one, which is its own after a cold start."""
    try:
        return int(Path(os.environ["SCALEGNN_TEST_WARM_FOLDER"], f"fork-of-{pid}").read_text() or pid)
    except FileNotFoundError:
        return pid


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="Start every Python process anew, and fork none.")


def pytest_configure(config):
    config.addinivalue_line("markers", "cold: its Python processes start anew, and are not forked from a server")
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the variables
        folder = tempfile.mkdtemp(prefix="warm-")
        config.add_cleanup(lambda: shutil.rmtree(folder))
        os.environ["SCALEGNN_TEST_WARM_FOLDER"] = folder
        os.environ["SCALEGNN_TEST_WARM_OWNER"] = str(os.getpid())
        os.environ["SCALEGNN_TEST_WARM_PREFIX"] = sys.prefix


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and not item.config.option.cold and not item.get_closest_marker("cold"):
            patch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)
        return (yield)
