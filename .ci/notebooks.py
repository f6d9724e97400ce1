"""Execute every notebook, and fail if a cell raises, a comparison has a row with no figures, or nothing is plotted."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

for path in sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb")):
    notebook = NotebookClient(nbformat.read(path, 4), timeout=900).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    if len(sys.argv) > 1:  # a folder to keep the executed copies in
        nbformat.write(notebook, Path(sys.argv[1], path.name))
    if not any("image/png" in data for data in shown):
        sys.exit(f"{path.name} plots nothing.")
    for table in (data["text/html"] for data in shown if "text/html" in data):
        if any(f">{status}<" in table for status in ("failed", "refused", "out of memory")):
            sys.exit(f"{path.name} has a variant that did not run: {table}")
    print(f"{path.name} ran.", flush=True)
