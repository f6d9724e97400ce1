import re
import shlex
from pathlib import Path

import pytest

from tests.processes import python

DOCS = Path(__file__).parents[1] / "docs"


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "training.md",
        "sampling.md",
        "representation.md",
        "algorithms.md",
        "hardware.md",
        "distributed.md",
        "storage.md",
        "coarsening.md",
        "tables.md",
    ],
)
@pytest.mark.filterwarnings("ignore:.*a batch draws on only")
def test_the_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(samples(page, "python")), names)
    assert names["result"].steps == 20


def test_the_commands_run(tmp_path):
    for line in samples("commands.md", "sh")[0].splitlines():
        done = python("-m", *shlex.split(line), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "predictions.csv").read_text().startswith("id,prediction,score_0,")
