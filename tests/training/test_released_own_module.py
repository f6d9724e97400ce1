"""A run and a checkpoint of a hand-written module, as release d3e8753 wrote them, still open and resume.

`write_fixture` made them, with that release first on the path. It is kept to show how, and is never run again.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import scalegnn as sg
from tests.release.inputs import CLASSES, FEATURES, HIDDEN, make_graph, make_trainer, seeded

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v1-own-module"


class TwoGcn(nn.Module):
    """The release gave it the degrees of each subgraph, and today a new run gives it the whole graph's."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = pyg.GCNConv(FEATURES, HIDDEN), nn.BatchNorm1d(HIDDEN)
        self.second = pyg.GCNConv(HIDDEN, CLASSES)

    def forward(self, x, edge_index):
        return F.log_softmax(self.second(self.norm(self.first(x, edge_index)).tanh(), edge_index), dim=1)


def trainer_for(**options):
    return make_trainer(seeded(TwoGcn()), make_graph(), **options)


def write_fixture():
    """In the working folder."""
    (trainer := trainer_for(checkpoint="checkpoints")).fit(2)
    trainer.save("run")
    expected = {"test": trainer.evaluate("test"), "predictions": trainer.predict([31, 0, 149]).tolist()}
    expected["losses"] = [epoch.loss for epoch in trainer_for().fit(4).epochs]
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


@pytest.fixture
def expected():
    return json.loads((FIXTURE / "expected.json").read_text())


def test_the_run_opens(expected):
    loaded = sg.load_run(FIXTURE / "run", TwoGcn(), make_graph(), device="cpu")
    assert loaded.evaluate("test") == pytest.approx(expected["test"], rel=1e-4)
    torch.testing.assert_close(loaded.predict([31, 0, 149]), torch.tensor(expected["predictions"]), atol=1e-4, rtol=0)
    assert loaded.embed().shape == (150, HIDDEN)


def test_the_checkpoint_goes_on_as_the_release_would_have(expected, tmp_path):
    shutil.copytree(FIXTURE / "checkpoints", tmp_path / "checkpoints")
    for epochs in (3, 4):  # the second time from a checkpoint of today's
        with pytest.warns(sg.ScaleGNNWarning, match="the checkpoint that it resumes was trained so"):
            trainer = trainer_for(checkpoint=tmp_path / "checkpoints", resume=True)
        losses = [epoch.loss for epoch in trainer.fit(epochs).epochs]
        assert losses == pytest.approx(expected["losses"][:epochs], rel=1e-4)
    assert trainer_for().fit(1).loss != pytest.approx(expected["losses"][0], rel=1e-4)
