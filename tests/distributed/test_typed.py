import json

import pytest

from tests.distributed.typed_job import findings


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_typed_run_is_that_of_one_process_even_after_a_kill(ranks, torchrun, tmp_path):
    if ranks == 3:
        (tmp_path / "killed").touch()  # once is enough
    torchrun.run(ranks, "tests.distributed.typed_job", tmp_path, restarts=1 if ranks == 2 else 0)
    first, *others = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks))
    assert (tmp_path / "killed").exists()
    assert all(other == first for other in others)
    for name, expected in findings().items():
        assert first[name] == pytest.approx(expected, abs=2e-4), name
