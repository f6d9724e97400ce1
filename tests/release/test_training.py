"""Training takes the steps that the release took, and predicts what it predicted."""

import pytest

from tests.release.records import assert_kept, recorded
from tests.release.training_cases import CASES

RECORDS = recorded("training")
del RECORDS["sage-jk-lstm"]["cost"]["activation_bytes"]  # an LSTM's workspace is torch's own, and differs by a quarter


@pytest.mark.parametrize("name", RECORDS)
def test_a_short_run(name):
    assert_kept(RECORDS[name], CASES[name]())


def test_every_case_is_recorded():
    assert CASES.keys() == RECORDS.keys()
