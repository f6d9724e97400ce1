"""Regression targets of any size, in the user's units."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch_geometric.nn import GraphSAGE

import scalegnn as sg
from tests.graphs import learnable, sage_trainer
from tests.tables.frames import command

PRICES = (500_000.0, 100_000.0)


def priced(shift, scale):
    """Targets with this mean and standard deviation over the training nodes."""
    data = learnable()
    y = data.y + 0.3 * data.x[:, 5]
    y = (y - y[data.train_mask].mean()) / y[data.train_mask].std(correction=0)
    data.y = y[:, None] * torch.tensor(scale) + torch.tensor(shift)
    return data


@pytest.mark.parametrize(("shift", "scale"), [PRICES, (0.0, 1e-4), (-40.0, 0.5), ([500_000.0, 0.1], [100_000.0, 0.01])])
def test_any_units_train_as_standard_ones_do_and_are_reported(shift, scale):
    data = priced(shift, scale)
    width = data.y.shape[1]
    standard = sage_trainer(priced([0.0] * width, [1.0] * width))
    trainer = sage_trainer(data, metrics={"largest": lambda out, y: (out - y).abs().max()}, monitor="r2")
    expected, result = standard.fit(epochs=4), trainer.fit(epochs=4)
    assert standard.target_scale is None
    np.testing.assert_allclose(trainer.target_scale.scale, scale, rtol=1e-4)
    out = trainer.predict()
    torch.testing.assert_close((out - torch.tensor(shift)) / torch.tensor(scale), standard.predict(), atol=2e-3, rtol=0)

    scores, errors = trainer.evaluate("test"), (out - data.y)[data.test_mask]
    assert scores["r2"] == pytest.approx(standard.evaluate("test")["r2"], abs=1e-3)
    assert scores["loss"] == pytest.approx(errors.square().mean().item(), rel=1e-4)
    assert scores["mae"] == pytest.approx(errors.abs().mean().item(), rel=1e-4)
    assert scores["largest"] == pytest.approx(errors.abs().max().item(), rel=1e-4)
    if width == 1:
        assert result.loss == pytest.approx(expected.loss * scale**2, rel=1e-3)


def test_only_the_known_targets_of_training_nodes_set_the_scale():
    data = priced([500_000.0, 7.0], [100_000.0, 0.0])
    data.y[~data.train_mask], data.y[::3, 0] = 1e9, torch.nan
    known = data.y[data.train_mask, 0].double().numpy()
    scale = sage_trainer(data).target_scale
    assert scale.shift == pytest.approx((np.nanmean(known), 7))
    assert scale.scale == pytest.approx((np.nanstd(known), 1))


def test_a_saved_run_predicts_in_the_users_units_on_a_graph_without_labels(tmp_path):
    data = priced(*PRICES)
    trainer = sage_trainer(data)
    trainer.fit(epochs=2)
    trainer.save(run := tmp_path / "run")
    del data.y
    sg.load(data).save(tmp_path / "graph")
    config = json.loads((run / "config.json").read_text())
    del config["xxh3_128"]  # so that it may be edited

    def predicted(**model):
        others = {key: value for key, value in config["model"].items() if key != "target_scale"}
        (run / "config.json").write_text(json.dumps(config | {"model": others | model}))
        command("predict", run, "--graph", tmp_path / "graph", "--out", tmp_path / "out.csv", "--overwrite")
        return pd.read_csv(tmp_path / "out.csv")["prediction"]

    np.testing.assert_allclose(predicted(**config["model"]), trainer.predict()[:, 0], rtol=1e-5)
    # A run from before targets were scaled has no such key.
    np.testing.assert_allclose(predicted(), trainer.model(data.x, data.edge_index).detach()[:, 0], atol=1e-5)
    with pytest.raises(sg.ScaleGNNError, match=r"config\.json is damaged.*target_scale"):
        predicted(target_scale={"shift": [0], "scale": [0]})


def test_a_resumed_run_keeps_its_scale(tmp_path):
    data = priced(*PRICES)
    whole = sage_trainer(data).fit(epochs=3)
    sage_trainer(data, checkpoint=tmp_path).fit(epochs=2)
    assert sage_trainer(data, checkpoint=tmp_path, resume=True).fit(epochs=3).loss == pytest.approx(whole.loss)
    with pytest.raises(sg.ScaleGNNError, match="its scale_targets is None, and here False"):
        sage_trainer(data, checkpoint=tmp_path, resume=True, scale_targets=False)


@pytest.mark.parametrize("scale_targets", [False, None])
def test_weights_that_are_loaded_by_hand_keep_the_units_that_they_trained_in(scale_targets):
    first = sage_trainer(priced(20.0, 8.0), scale_targets=scale_targets, lr=0.03)
    first.fit(epochs=8)
    assert (first.target_scale is None) == (scale_targets is False)
    assert torch.equal(sg.Trainer(first.model, first.graph, quiet=True).predict(), first.predict())


class Ending(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.sage, self.activation = GraphSAGE(8, 16, 2, 1), activation

    def forward(self, x, edge_index):
        return self.activation(self.sage(x, edge_index))


@pytest.mark.parametrize(
    ("activation", "units"),
    [(torch.sigmoid, (0.5, 0.1)), (F.softplus, (500_000.0, 250_000.0)), (lambda out: 1e5 * out + 5e5, PRICES)],
)
def test_a_model_with_a_range_of_its_own_can_reach_its_targets(activation, units):
    trainer = sg.Trainer(Ending(activation), priced(*units), lr=0.02, quiet=True)
    assert trainer.fit(epochs=25).valid > 0.7


def test_a_custom_loss_and_a_loop_of_ones_own_get_the_users_units():
    data = priced(*PRICES)
    with pytest.warns(sg.ScaleGNNWarning, match="scale_targets=True"):
        assert sage_trainer(data, loss=F.l1_loss).target_scale is None
    trainer = sage_trainer(data, loss=F.l1_loss, scale_targets=True, lr=0.02)
    assert trainer.fit(epochs=5).valid > 0.7
    assert (scores := trainer.evaluate())["loss"] == pytest.approx(scores["mae"], rel=1e-4)
    batch = next(trainer.batches())
    assert F.l1_loss(trainer.forward(batch), batch.y) < 50_000
    with pytest.raises(sg.ScaleGNNError, match="`scale_targets` goes with regression"):
        sage_trainer(learnable(), scale_targets=True)


def test_a_coarse_graph_and_its_original_share_the_scale():
    found = [
        sage_trainer(data, coarsen="matching:0.5", lr=0.02).fit(epochs=3, finetune_epochs=1).valid
        for data in (priced(*PRICES), priced(0.0, 1.0))
    ]
    assert found[0] == pytest.approx(found[1], abs=0.02)
    assert found[0] > 0.5


def test_whole_numbers_that_were_imported_as_classes_are_fitted_by_value(tmp_path):
    data, values = learnable(), np.array([-30, 2, 10, 900])
    nodes = pd.DataFrame(data.x.numpy(), columns=list("abcdefgh")).assign(id=range(400), rooms=values[data.y])
    nodes.loc[7, "rooms"] = None
    graph = sg.datasets.from_tables(data.edge_index.T.tolist(), nodes, label="rooms", quiet=True)
    assert graph.task == "multiclass"
    np.testing.assert_array_equal(sg.load(graph, task="regression").to_pyg().y, nodes["rooms"])

    graph.save(tmp_path / "graph")
    flags = ["--task", "regression", "--hidden", 16, "--layers", 2, "--epochs", 30, "--lr", 0.02]
    assert command("train", tmp_path / "graph", *flags, "--out", tmp_path / "run")["test"] > 0.8
    command("predict", tmp_path / "run", "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["prediction"][300:].mean() == pytest.approx(900, rel=0.15)


def test_classes_that_are_words_are_fitted_by_position_with_a_warning():
    nodes = pd.DataFrame({"id": list("abc"), "sold": ["yes", None, "no"]})
    graph = sg.datasets.from_tables([("a", "b")], nodes, label="sold", quiet=True)
    with pytest.warns(sg.ScaleGNNWarning, match="0 for 'no', 1 for 'yes'"):
        np.testing.assert_array_equal(sg.load(graph, task="regression").to_pyg().y, [1, np.nan, 0])


def test_learned_embeddings_train_on_scaled_targets():
    torch.manual_seed(0)
    trainer = sg.Trainer(GraphSAGE(12, 16, 2, 1), priced(*PRICES), node_embeddings={"nodes": 4}, lr=0.02, quiet=True)
    assert trainer.fit(epochs=25).valid > 0.7
