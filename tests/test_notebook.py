import re

import nbformat
from nbclient import NotebookClient

CELL = """
import scalegnn as sg
from torch_geometric.nn import GraphSAGE
result = sg.Trainer(GraphSAGE(100, 16, 2, 47), "synthetic:products:0.001").fit(epochs=3)
"""


def test_the_same_cell_twice_shows_one_bar_each_time():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL) for _ in range(2)])
    NotebookClient(notebook, timeout=300, kernel_name="python3").execute()
    for cell in notebook.cells:
        shown = "".join(output.get("text", "") for output in cell.outputs)
        (bar,) = [line.rpartition("\r")[2] for line in shown.split("\n") if "Training" in line]
        assert re.search(r"100%.*3/3.*epoch 3 +loss", bar)
