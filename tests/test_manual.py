"""The examples of the README and the manual run, and their links lead somewhere."""

import re
import runpy
import shlex
import socket
import sys
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

import scalegnn as sg
from scalegnn.cli.app import app
from tests.processes import python

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [*sorted(DOCS.glob("*.md")), DOCS.parent / "README.md"]
# The examples run on smaller graphs, and their budget leaves room for all that the tests' process holds by now.
REPLACEMENTS = {" ogbn-products ": " synthetic:products:0.002 ", "4GiB": "12GiB", "--nprocs 2": "--nprocs 1"}
# These need a server, a download or many processes. Other tests run them, and here only their flags are checked.
NOT_RUN = ("s3://", "--text-encoder", "scalegnn compare")


def blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"))


def samples(page, language):
    return [code for kind, code in blocks(page) if kind == language]


def commands_in(code):
    return [line for line in code.replace("\\\n", "").splitlines() if line.startswith("scalegnn ")]


def made_small(code):
    for old, new in REPLACEMENTS.items():
        code = code.replace(old, new)
    return code


def run_command(line):
    words = shlex.split(line, comments=True)[1:]
    brief = ["--max-steps", "3"] if words[0] == "train" else []
    done = CliRunner().invoke(app, words + brief, catch_exceptions=False)
    assert done.exit_code == 0, (line, done.output)


def run_script(line):
    """On a free port of this machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = shlex.split(line.replace("--standalone", f"--master-addr 127.0.0.1 --master-port {port}"))[1:]
    done = python("-m", "torch.distributed.run", *words)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Does what a page says, from top to bottom, in an empty folder. It returns the names that its Python made."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    saved = []

    def follow(page):
        names = {}
        for language, code in blocks(page):
            code = made_small(code)
            if file := re.match(r"# Save this as (\S+)", code):
                saved.append(Path(file[1]))
                saved[-1].write_text(code)
            elif language == "python":
                exec(compile(code, page, "exec"), names)
            elif code.startswith("torchrun --standalone"):
                run_script(code)
            elif language == "sh":
                for line in commands_in(code):
                    if not any(mark in line for mark in NOT_RUN):
                        run_command(line)
        return names

    yield follow
    for path in saved:
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize(
    "page",
    [
        "algorithms.md",
        "coarsening.md",
        "embeddings.md",
        "experiments.md",
        "hardware.md",
        "migrating.md",
        "representation.md",
        "runs.md",
        "sampling.md",
        "storage.md",
        "text.md",
        "training.md",
    ],
)
@pytest.mark.filterwarnings("ignore:.*a batch draws on only")
def test_the_examples_run(follow, page):
    assert follow(page)["result"].steps == 20


def test_the_readmes_model_learns(follow):
    assert follow("../README.md")["trainer"].result.valid > 0.5


def test_the_tutorial(follow):
    names = follow("tutorial.md")
    assert (names["graph"].num_nodes, names["logits"].shape) == (24490, (2, 47))
    assert names["result"].valid > 0.5
    assert names["loaded"].predict([7, 3]).allclose(names["logits"], atol=1e-5)
    assert len(pd.read_csv("predictions.csv")) == len(pd.read_csv("sage-predictions.csv")) == 24490


def test_an_own_model_on_own_tables(follow):
    graph = follow("tables.md")["graph"]
    assert (graph.num_features, graph.class_names) == (3, ("bar", "cafe"))
    written = pd.read_csv("kinds.csv")
    assert list(written) == ["id", "prediction", "score_bar", "score_cafe"]
    assert written["prediction"].tolist() == pd.read_csv("shops.csv")["kind"].tolist()
    pd.testing.assert_frame_equal(pd.read_csv("two-shops.csv"), written.iloc[[7, 2]].reset_index(drop=True), atol=1e-5)
    pd.testing.assert_frame_equal(pd.read_csv("newer.csv"), pd.read_csv("predictions.csv"))


def test_a_typed_graph(follow):
    assert "fused kernels" in follow("typed-graphs.md")["trainer"].explain()
    assert sg.load("papers.graph").node_types == ["paper", "author", "topic"]
    assert len(pd.read_csv("areas.csv")) == 90


def test_recommendations(follow):
    names = follow("links.md")
    assert names["result"].valid > 2 * names["result"].baseline["valid"]
    assert len(set(names["best"]) - set(names["visits"].query("user == 'u7'")["item"])) == 5
    for path in ("recommendations.csv", "top-20.csv"):
        assert pd.read_csv(path).groupby("source").size().tolist() == [20] * 300


def test_a_run_within_a_budget(follow):
    names = follow("memory.md")
    assert names["plan"].fits
    assert len(pd.read_parquet("predictions.parquet")) == len(pd.read_parquet("all-nodes.parquet")) == 4898


def test_two_ranks_resume(follow, capfd):
    result = follow("distributed.md")["result"]
    assert (result.world_size, len(result.epochs)) == (2, 20)
    last_launch = capfd.readouterr().err
    assert "epoch 11 " in last_launch
    assert "epoch 10 " not in last_launch


def test_loading_graphs(follow):
    names = follow("data.md")
    assert (names["graph"].num_classes, sg.load(names["data"]).num_edge_features) == (3, 3)


def test_an_own_model_is_explained_as_shown(follow):
    assert follow("models.md")["trainer"].explain() == samples("models.md", "text")[0].strip()


def test_the_loaders(follow):
    names = follow("loaders.md")
    assert names["negatives"].shape == (64, 3)
    first = next(iter(names["history"]))
    assert (first["item"].n_id.shape, first[names["buys"]].num_edges) == ((1,), 0)  # nothing came before it


def test_the_comparison(follow):
    assert [row.status for row in follow("choosing.md")["found"].rows] == ["ok", "ok"]


def test_the_commands(follow):
    follow("commands.md")
    assert len(pd.read_csv("predictions.csv")) == 4898


def test_the_commands_for_an_object_store(s3):
    for line in commands_in(made_small(samples("storage.md", "sh")[0]).replace("s3://bucket", s3.url)):
        run_command(line)
    assert sg.load_run(f"{s3.url}/run").predict([0]).shape == (1, 47)


def test_every_command_in_the_manual_has_real_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gcn.yaml").write_text(samples("experiments.md", "yaml")[0])
    commands = typer.main.get_command(app).commands
    lines = [line for page in PAGES for code in samples(page, "sh") for line in commands_in(code)]
    assert len(lines) > 30
    for line in lines:
        _, name, *words = shlex.split(line, comments=True)
        commands[name].make_context(name, words)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
                anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, path, anchor)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"(?m)^\.\. auto\w+:: scalegnn\.([\w.]+)", (DOCS / "api.md").read_text(encoding="utf-8"))
    public = []
    for name in set(sg.__all__) - set(listed):
        members = getattr(getattr(sg, name), "__all__", None)
        public += [f"{name}.{member}" for member in members] if members else [name]
    assert sorted(set(public) - set(listed)) == []


def test_the_readmes_plot_shows_its_table(tmp_path):
    runpy.run_path(str(DOCS / "plot_speed.py"))["draw"](tmp_path / "speed.svg")
    drawn, committed = (
        [element.text for element in ElementTree.parse(folder / "speed.svg").findall(".//{*}text")]
        for folder in (tmp_path, DOCS)
    )
    assert len(drawn) > 20
    assert drawn == committed, "Run: python docs/plot_speed.py"
