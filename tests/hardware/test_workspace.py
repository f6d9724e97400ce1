import os
import time

import numpy as np
import pytest

import scalegnn as sg
from scalegnn.checks import parse_bytes
from scalegnn.files import spill_folder
from scalegnn.hardware.memory import PeakMemory, release_idle, resident_bytes
from scalegnn.hardware.workspace import Workspace

MIB = 2**20
pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="private memory is read from /proc")


def test_what_exceeds_the_budget_is_mapped_and_not_private():
    release_idle()
    before = resident_bytes()[0]
    space = Workspace(before + 100 * MIB, 0)
    (matrix,) = space.matrices(200 * 1024, 256)
    matrix[:] = 1
    assert space.spilled_bytes == 200 * MIB
    assert resident_bytes()[0] < before + 20 * MIB


def test_the_peak_outlasts_the_allocation():
    release_idle()
    with PeakMemory() as peak:
        block, deadline = np.ones(200 * MIB, np.uint8), time.monotonic() + 10
        while peak.private < resident_bytes()[0] - MIB and time.monotonic() < deadline:
            time.sleep(0.01)
        del block
    assert peak.private > resident_bytes()[0] + 190 * MIB


def test_tmpfs_is_never_spilled_to(monkeypatch):
    monkeypatch.setenv("SCALEGNN_SPILL", "/dev/shm")
    with pytest.raises(sg.ScaleGNNError, match="held in memory"):
        spill_folder()


@pytest.mark.parametrize(
    ("text", "size"), [("4GiB", 2**32), ("1.5 g", 3 * 2**29), ("500MB", 5 * 10**8), (2e9, 2 * 10**9)]
)
def test_amounts_of_memory(text, size):
    assert parse_bytes(text) == size
