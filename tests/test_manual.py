import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import scalegnn as sg
from scalegnn.cli.app import app

DOCS = Path(__file__).parents[1] / "docs"


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "training.md",
        "runs.md",
        "sampling.md",
        "representation.md",
        "algorithms.md",
        "hardware.md",
        "distributed.md",
        "storage.md",
        "coarsening.md",
        "tables.md",
        "text.md",
        "links.md",
        "embeddings.md",
        "migrating.md",
    ],
)
@pytest.mark.filterwarnings("ignore:.*a batch draws on only")
def test_the_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(samples(page, "python")), names)
    assert names["result"].steps == 20


def test_the_sample_of_an_own_model_is_explained_as_shown():
    exec(samples("models.md", "python")[0], names := {})
    assert names["trainer"].explain() == samples("models.md", "text")[0].strip()


def test_the_samples_of_the_loaders_run():
    exec("\n".join(samples("loaders.md", "python")), names := {})
    assert names["negatives"].shape == (64, 3)
    first = next(iter(names["history"]))
    assert (first["item"].n_id.shape, first[names["buys"]].num_edges) == ((1,), 0)  # nothing came before it


def test_the_samples_of_typed_graphs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(samples("typed-graphs.md", "python")), {})
    files = {"papers": "paper,area,split\n7,a,train\n8,b,test", "written_by": "paper,author\n7,7\n8,7"}
    for name, text in (files | {"about": "paper,subject\n7,x\n8,y", "visits": "user,item\n7,7\n8,7"}).items():
        Path(f"{name}.csv").write_text(text)
    np.savez("paper-words.npz", np.eye(2))
    Path("graph.yaml").write_text(samples("typed-graphs.md", "yaml")[0])
    for line in "".join(samples("typed-graphs.md", "sh")).splitlines():
        if line.startswith("scalegnn import"):
            assert CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False).exit_code == 0
    assert sg.load("acm.graph").node_types == ["paper", "author", "topic"]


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


def run_commands(page, **replacements):
    """Those of its first sample, on a small graph."""
    text = samples(page, "sh")[0].replace("ogbn-products", "synthetic:products:0.002")
    for old, new in replacements.items():
        text = text.replace(old, new)
    commands = [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("scalegnn")]
    brief = {"train": ["--max-steps", "3"]}
    return [
        CliRunner().invoke(app, words + brief.get(words[0], []), catch_exceptions=False).exit_code for words in commands
    ]


@pytest.mark.parametrize(("page", "count"), [("commands.md", 6), ("coarsening.md", 2), ("hardware.md", 2)])
def test_the_commands_run(page, count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_commands(page) == [0] * count


def test_the_commands_for_an_object_store_run(s3):
    assert run_commands("storage.md", **{"s3://bucket": s3.url}) == [0, 0]


def test_the_commands_for_tables_run(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(real_data / "us-airports/airports.csv", "airports.csv")
    shutil.copy(real_data / "us-airports/flights-airport.csv", "flights.csv")
    assert run_commands("tables.md") == [0, 0, 0]
    assert (tmp_path / "predictions.csv").read_text().startswith("id,prediction,score_")
