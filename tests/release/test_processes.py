"""The release's record of what needs processes of its own. These are the slow tests of this folder."""

import pytest

from tests.release.process_cases import COMPARISONS, on_ranks
from tests.release.records import RELEASE, assert_kept, recorded
from tests.release.stored_cases import read_checkpoint


@pytest.mark.parametrize("count", [2, 3])
def test_several_ranks(count, tmp_path):
    checkpoint, ending = RELEASE / "checkpoints" / "two-ranks", recorded("checkpoints")["two-ranks"]
    found = on_ranks(count, tmp_path, checkpoint)
    assert_kept(recorded(f"ranks-{count}") | {"resumed": ending | {"world_size": count}}, found)
    if count == 2:
        assert_kept(ending, found["unbroken"])
        assert_kept(read_checkpoint(checkpoint), read_checkpoint(tmp_path / "written"))


@pytest.mark.parametrize("name", recorded("comparisons"))
def test_a_comparison(name):
    assert_kept(recorded("comparisons")[name], COMPARISONS[name]())
