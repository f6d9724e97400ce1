"""A model that ends in a sigmoid or a softmax has the loss, and writes the probabilities, that it means."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import scalegnn as sg
from tests.graphs import learnable
from tests.oracles import assert_close


class Ending(nn.Module):
    def __init__(self, outputs, ending):
        super().__init__()
        self.first, self.second, self.ending = pyg.GCNConv(8, 16), pyg.GCNConv(16, outputs), ending

    def forward(self, x, edge_index):
        return self.ending(self.second(self.first(x, edge_index).relu(), edge_index))


def both_classes(p):
    return torch.stack([1 - p, p], dim=1)


def bce(p, y):
    return F.binary_cross_entropy(p, y.float())


# The labels, the outputs and the ending; then what a user would write by hand for the loss and the probabilities.
CASES = {
    "log_softmax": (lambda y: y, 4, lambda x: F.log_softmax(x, dim=1), F.nll_loss, torch.exp),
    "softmax": (lambda y: y, 4, nn.Softmax(dim=-1), lambda p, y: F.nll_loss(p.log(), y), torch.clone),
    "sigmoid, binary": (lambda y: y % 2, 1, lambda x: torch.sigmoid(x).squeeze(-1), bce, both_classes),
    "sigmoid, a column": (lambda y: y % 2, 1, lambda x: torch.sigmoid(x)[:, 0], bce, both_classes),
    "sigmoid, multi-label": (lambda y: torch.eye(4)[y], 4, nn.Sigmoid(), bce, torch.clone),
}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_written_probabilities(case, tmp_path):
    (labels, outputs, ending, loss, probabilities), data = CASES[case], learnable()
    data.y, model, twin = labels(data.y), Ending(outputs, ending), Ending(outputs, ending)
    twin.load_state_dict(model.state_dict())
    optimizer, expected = torch.optim.Adam(twin.parameters(), 0.03), []
    for _ in range(4):
        optimizer.zero_grad()
        (one := loss(twin(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])).backward()
        optimizer.step()
        expected.append(one.item())
    trainer = sg.Trainer(model, data, sampler="full", lr=0.03, quiet=True)
    assert [epoch.loss for epoch in trainer.fit(4, eval=False).epochs] == pytest.approx(expected, rel=1e-4)

    out = twin(data.x, data.edge_index).detach()
    assert_close(trainer.predict().view_as(out), out)
    assert trainer.evaluate()["loss"] == pytest.approx(loss(out[data.val_mask], data.y[data.val_mask]).item(), rel=1e-4)
    trainer.save(tmp_path / "run")
    for writer in (trainer, sg.load_run(tmp_path / "run", Ending(outputs, ending), data)):
        writer.write_predictions(tmp_path / "all.parquet")
        written = pd.read_parquet(tmp_path / "all.parquet").filter(like="score").to_numpy()
        assert_close(torch.tensor(written), probabilities(out))
