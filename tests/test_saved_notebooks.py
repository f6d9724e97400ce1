"""The notebooks teach, and can be read without running them. `.ci/notebooks.py` runs them."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

import scalegnn as sg

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "notebooks"
NAMES = sorted(path.name for path in FOLDER.glob("*.ipynb"))
pytestmark = pytest.mark.quick


def cells_of(name, kind):
    return [cell for cell in nbformat.read(FOLDER / name, 4).cells if cell.cell_type == kind]


def text_of(name):
    return "\n\n".join(cell.source for cell in cells_of(name, "markdown"))


def outputs_of(name):
    return [output for cell in cells_of(name, "code") for output in cell.outputs]


def printed_by(name):
    shown = [text for one in outputs_of(name) for kind, text in one.get("data", {}).items() if kind.startswith("text/")]
    return "\n".join([*(one.get("text", "") for one in outputs_of(name)), *shown])


def test_the_index_lists_every_notebook():
    assert NAMES
    assert re.findall(r"\((\d\d-[\w-]+\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8")) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_it_explains(name):
    text = text_of(name)
    prose = re.sub(r"(?s:```.*?```)|`.*?`|\]\(.*?\)|(?m:^[|#].*)", "", text)  # no code, link targets, tables or titles
    assert len(re.findall(r"[A-Za-z][\w'-]*", prose)) >= 300
    for part in ("**The problem.**", "**What to read from the plot.**", "## When not to use it"):
        assert part in text
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (FOLDER / link).exists(), link


@pytest.mark.parametrize("name", NAMES)
def test_it_was_saved_with_a_plot_after_one_clean_run(name):
    counts = [cell.execution_count for cell in cells_of(name, "code")]
    assert counts == list(range(1, len(counts) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs_of(name))
    assert not any(output.output_type == "error" for output in outputs_of(name))
    assert re.findall(r"\r|%\||Warning|Traceback|(?<![\w<~.])/\w+/\S*|\b[A-Z]:\\\S*", printed_by(name)) == []
    assert (FOLDER / name).stat().st_size < 300_000


def test_only_the_products_notebook_may_be_saved_on_a_synthetic_graph():
    assert {name for name in NAMES if "SYNTHETIC" in printed_by(name)} <= {"13-amazon-products.ipynb"}


def test_saving_drops_bars_and_folders_and_keeps_the_rest():
    pieces = ["Preparing it in /scratch/cache/graphs\n", "\rTraining:   0%|", "\rTraining: 100%|#|", "\n"]
    pieces.append("read: /scratch/tmp_1a/products.csv: 3 rows\n")
    outputs = [new_output("stream", name="stderr", text=text) for text in pieces]
    outputs += [new_output("stream", name="stdout", text="0.9\n"), new_output("stream", name="stderr", text="\r1%|\n")]
    notebook = new_notebook(cells=[new_code_cell(outputs=outputs)])
    runpy.run_path(ROOT / ".ci/notebooks.py")["tidy"](notebook, "/scratch")
    kept = ["Preparing it in ~/.cache/scalegnn/graphs\nread: products.csv: 3 rows\n", "0.9\n"]
    assert [output.text for output in notebook.cells[0].outputs] == kept


def test_a_variant_may_be_skipped_in_ci_but_never_fail():
    problem_of = runpy.run_path(ROOT / ".ci/notebooks.py")["problem_of"]

    def showing(status):
        output = new_output("display_data", data={"image/png": "", "text/html": f"<td>{status}</td>"})
        return new_notebook(cells=[new_code_cell(outputs=[output])])

    assert problem_of(showing("skipped"), may_skip=True) is None
    assert "did not run" in problem_of(showing("skipped"), may_skip=False)
    assert "did not run" in problem_of(showing("failed"), may_skip=True)
    assert problem_of(new_notebook(), may_skip=True) == "plots nothing."


@pytest.mark.parametrize(
    ("variable", "is_reachable", "loaded"),
    [
        (None, True, ["ogbn-products"]),
        (None, False, ["ogbn-products", "synthetic:products:0.02"]),
        ("SCALEGNN_OFFLINE", True, ["synthetic:products:0.02"]),
        ("SCALEGNN_TEST_DATA", True, ["synthetic:products:0.02"]),
    ],
)
def test_products_is_downloaded_only_where_it_may_and_can_be(variable, is_reachable, loaded, monkeypatch, capsys):
    asked = []

    def load(source):
        asked.append(source)
        if source == "ogbn-products" and not is_reachable:
            raise sg.ScaleGNNError("Cannot download it.")
        return source

    monkeypatch.setattr(sg, "load", load)
    monkeypatch.delenv("SCALEGNN_OFFLINE", raising=False)
    monkeypatch.delenv("SCALEGNN_TEST_DATA", raising=False)
    if variable:
        monkeypatch.setenv(variable, "1")
    assert runpy.run_path(FOLDER / "example_graphs.py")["products"]() == loaded[-1]
    assert asked == loaded
    assert ("SYNTHETIC" in capsys.readouterr().out) == (loaded[-1] != "ogbn-products")
