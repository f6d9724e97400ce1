import re

import nbformat
import pytest
from nbclient import NotebookClient

CELL = """
import scalegnn as sg
from torch_geometric.nn import GraphSAGE
result = sg.Trainer(GraphSAGE(100, 16, 2, 47), "synthetic:products:0.001").fit(epochs=3)
"""
RUNS_WHOLE = """class Centred(GraphSAGE):
    def forward(self, x, edge_index):
        return super().forward(x - x.mean(dim=0), edge_index)

print(sg.Trainer(Centred(100, 16, 2, 47), "synthetic:products:0.001").explain())
"""


@pytest.fixture(scope="module")
def outputs():
    """The text under each cell. They share one kernel, which is slow to start."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in (CELL, CELL, RUNS_WHOLE)])
    NotebookClient(notebook, timeout=300, kernel_name="python3").execute()
    return ["".join(output.get("text", "") for output in cell.outputs) for cell in notebook.cells]


def test_the_same_cell_twice_shows_one_bar_each_time(outputs):
    for shown in outputs[:2]:
        (bar,) = [line.rpartition("\r")[2] for line in shown.split("\n") if "Training" in line]
        assert re.search(r"100%.*3/3.*epoch 3 +loss", bar)


def test_a_cause_in_a_cell_is_not_named_by_the_kernels_file(outputs):
    assert "because line 3 of a notebook cell (`return super().forward(x - x.mean(dim=0)" in outputs[2]
