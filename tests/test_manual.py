import re
import shlex
from pathlib import Path

import pytest

import scalegnn as sg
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
        "migrating.md",
    ],
)
@pytest.mark.filterwarnings("ignore:.*a batch draws on only")
def test_the_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(samples(page, "python")), names)
    assert names["result"].steps == 20


def test_the_comparison_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(samples("choosing.md", "python")[0], names := {})
    assert [row.status for row in names["found"].rows] == ["ok", "ok"]


def test_links_lead_somewhere_and_the_reference_is_whole():
    for page in [*DOCS.glob("*.md"), DOCS.parent / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in titles], (
                anchor
            )
    public = [*sg.__all__, *dir(sg.Trainer), *dir(sg.Graph)]
    public += [name for one in sg.__all__ for name in getattr(getattr(sg, one), "__all__", ())]
    assert [
        name for name in public if name[0] != "_" and not re.search(rf"\b{name}\b", (DOCS / "api.md").read_text())
    ] == []


def test_the_commands_run(tmp_path):
    for line in samples("commands.md", "sh")[0].splitlines():
        done = python("-m", *shlex.split(line), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "predictions.csv").read_text().startswith("id,prediction,score_0,")
