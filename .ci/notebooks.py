"""Run the notebooks, and fail if a cell raises, a comparison has a row with no figures, or nothing is plotted.

Nothing is downloaded. The graphs are those in $SCALEGNN_TEST_DATA, or without it synthetic ones.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "notebooks"


def executed(path, scratch):
    """A copy of the notebook with new outputs. Its cache and its temporary files go in `scratch`."""
    settings = {
        "SCALEGNN_OFFLINE": "1",
        "SCALEGNN_HOME": f"{scratch}/cache",
        "TMPDIR": scratch,
        "PYTHONWARNINGS": "ignore:IProgress not found",  # tqdm says so when PyG is imported without ipywidgets
    }
    notebook = nbformat.read(path, 4)
    client = NotebookClient(notebook, timeout=900, record_timing=False)
    return client.execute(cwd=FOLDER, env=os.environ | settings)


def problem_of(notebook, *, may_skip):
    """A machine with one core, or without bf16, skips a variant. The text of a saved notebook speaks of them all."""
    statuses = ["failed", "refused", "out of memory", *([] if may_skip else ["skipped"])]
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    if not any("image/png" in data for data in shown):
        return "plots nothing."
    for table in (data["text/html"] for data in shown if "text/html" in data):
        if any(f">{status}<" in table for status in statuses):
            return f"has a variant that did not run: {table}"
    return None


def for_readers(text, scratch):
    """Printed text without its progress bars, and without the folders of this run."""
    text = re.sub(r"(?m)^.*\r.*\n?", "", text)
    text = text.replace(f"{scratch}/cache", "~/.cache/scalegnn").replace(f"{ROOT}/", "")
    return re.sub(rf"{re.escape(scratch)}/[^/\s]+/", "", text)


def tidy(notebook, scratch):
    """Join what a cell printed in pieces, and keep what a reader needs of it."""
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        joined = []
        for output in cell.outputs:
            if joined and output.output_type == "stream" and joined[-1].get("name") == output.name:
                joined[-1].text += output.text
            else:
                joined.append(output)
        for output in (output for output in joined if output.output_type == "stream"):
            output.text = for_readers(output.text, scratch)
        cell.outputs = [output for output in joined if output.get("text") != ""]
    notebook.metadata.language_info = {"name": "python"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")), help="default: all")
    parser.add_argument("--save", action="store_true", help="write each notebook back with its new outputs")
    arguments = parser.parse_args()
    if arguments.save and not os.environ.get("SCALEGNN_TEST_DATA"):
        parser.error("The notebooks' text describes real graphs, so --save needs SCALEGNN_TEST_DATA.")
    if data := os.environ.get("SCALEGNN_TEST_DATA"):
        os.environ["SCALEGNN_TEST_DATA"] = os.path.abspath(data)  # the notebooks run in their own folder
    for path in arguments.notebooks:
        with tempfile.TemporaryDirectory() as scratch:
            notebook = executed(path, scratch)
        if problem := problem_of(notebook, may_skip=not arguments.save):
            sys.exit(f"{path.name} {problem}")
        if arguments.save:
            tidy(notebook, scratch)
            nbformat.write(notebook, path)
        print(f"{path.name} ran.", flush=True)


if __name__ == "__main__":
    main()
