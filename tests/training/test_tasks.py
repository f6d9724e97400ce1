import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

import scalegnn as sg
from scalegnn.tasks.metrics import roc_auc
from tests.graphs import learnable, sage_trainer


@pytest.fixture
def ogb_score(monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)  # or importing ogb checks for updates online
    from ogb.nodeproppred import Evaluator

    def score(name, y_true, y_pred):
        evaluator = Evaluator(name)
        evaluator.num_tasks = y_true.shape[1]
        return next(iter(evaluator.eval({"y_true": y_true, "y_pred": y_pred}).values()))

    return score


def trained(data, outputs=None, epochs=6, **options):
    trainer = sage_trainer(data, outputs, lr=0.01, **options)
    trainer.fit(epochs)
    return trainer.evaluate("test"), trainer.predict(data.test_mask), data.y[data.test_mask]


def test_multiclass_equals_ogbs_evaluator(ogb_score):
    scores, out, y = trained(learnable(), epochs=1)
    assert 0.25 < scores["accuracy"] < 1
    assert scores["accuracy"] == ogb_score("ogbn-products", y[:, None], out.argmax(1, keepdim=True))
    assert scores["loss"] == pytest.approx(F.cross_entropy(out, y).item())


@pytest.mark.parametrize("outputs", [1, 2])
def test_binary(outputs):
    data = learnable(classes=2)
    data.y[::7] = 1 - data.y[::7]
    scores, out, y = trained(data, outputs)
    margin = out[:, 0] if outputs == 1 else out[:, 1] - out[:, 0]
    assert list(scores) == ["rocauc", "accuracy", "loss"]
    assert scores["rocauc"] == pytest.approx(metrics.roc_auc_score(y, margin))
    assert scores["loss"] == pytest.approx(F.binary_cross_entropy_with_logits(margin, y.float()).item())
    assert 0.75 < scores["rocauc"] < 1


def test_roc_auc_counts_ties_as_half():
    rng = np.random.default_rng(0)
    scores, truth = rng.integers(0, 4, 200).astype(float), rng.random(200) < 0.3
    assert roc_auc(scores, truth) == pytest.approx(metrics.roc_auc_score(truth, scores))


def test_multilabel_with_missing_targets_equals_ogbs_evaluator(ogb_score):
    data = learnable()
    data.y = torch.stack([data.y < 2, data.y % 2 == 0, torch.rand(400) < 0.5, data.y < 0], dim=1).float()
    data.y[torch.rand(400, 4) < 0.1] = torch.nan
    scores, out, y = trained(data)
    known = ~y.isnan()
    assert scores["rocauc"] == pytest.approx(ogb_score("ogbn-proteins", y, out))
    assert scores["f1"] == pytest.approx(metrics.f1_score(y[known], out[known] > 0))
    assert scores["loss"] == pytest.approx(F.binary_cross_entropy_with_logits(out[known], y[known]).item())
    assert scores["rocauc"] > 0.75


def test_regression_masks_nan_and_keeps_minus_one():
    data = learnable()
    data.y = data.y * 0.5 - 1
    data.y[::7] = torch.nan
    scores, out, y = trained(data, epochs=15)
    out, y = out[~y.isnan(), 0], y[~y.isnan()]
    assert scores["r2"] == pytest.approx(metrics.r2_score(y, out), abs=1e-6)
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, out), abs=1e-6)
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(y, out), abs=1e-6)
    assert scores["r2"] > 0.7


@pytest.mark.parametrize("missing", [-1, torch.nan])
def test_unlabelled_nodes_are_masked_and_classes_are_counted_over_all_nodes(missing):
    data = learnable()
    data.y = data.y.to(torch.tensor(missing).dtype)
    data.y[::3] = missing
    data.y[4] = 6  # a test node
    trainer = sage_trainer(data)
    assert trainer.graph.num_classes == 7
    seeds = torch.cat([batch.seeds for batch in trainer.batches()])
    assert sorted(seeds.tolist()) == (data.train_mask & (data.y >= 0)).nonzero().ravel().tolist()
    assert np.isfinite(trainer.fit(1).loss)
    scored = data.test_mask & (data.y >= 0)
    expected = (trainer.predict(scored).argmax(1) == data.y[scored]).double().mean().item()
    assert trainer.evaluate("test")["accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("sampler", ["neighbor", "full"])
def test_labels_outside_the_training_split_never_reach_the_loss(sampler):
    def losses(data):
        trainer = sage_trainer(data, sampler=sampler, dropout=0.3, class_weights="balanced")
        return [epoch.loss for epoch in trainer.fit(3).epochs]

    data, others = learnable(), learnable()
    others.y[~data.train_mask] = others.y[~data.train_mask][torch.randperm(160)]
    assert losses(data) == losses(others)


@pytest.mark.parametrize("given", ["balanced", [1, 2, 0, 4]])
def test_class_weights(given):
    data = learnable()
    data.y[:70] = 3
    train = data.y[data.train_mask].numpy()
    weights = compute_class_weight(given, classes=np.arange(4), y=train) if given == "balanced" else given
    trainer = sage_trainer(data, sampler="full", class_weights=given)
    expected = F.cross_entropy(trainer.predict(data.train_mask), data.y[data.train_mask], torch.tensor(weights).float())
    assert trainer.fit(1).loss == pytest.approx(expected.item(), rel=1e-5)


def test_balanced_weights_of_several_labels_weigh_each_targets_positives():
    data = learnable()
    data.y = torch.stack([data.y == 0, data.y > 0], dim=1).float()
    y = data.y[data.train_mask]
    trainer = sage_trainer(data, sampler="full", class_weights="balanced")
    out, positive_weights = trainer.predict(data.train_mask), (1 - y).sum(0) / y.sum(0)
    expected = F.binary_cross_entropy_with_logits(out, y, pos_weight=positive_weights)
    assert trainer.fit(1).loss == pytest.approx(expected.item(), rel=1e-5)


def test_a_loss_and_a_metric_of_ones_own():
    data = learnable()
    errors = {"errors": lambda out, y: (out.argmax(1) != y).sum()}
    trainer = sage_trainer(data, loss=F.multi_margin_loss, metrics=errors, minimize=True, lr=0.01)
    result = trainer.fit(5)
    out, y = trainer.predict(data.val_mask), data.y[data.val_mask]
    assert result.metric == "errors"
    assert result.valid == min(epoch.valid for epoch in result.epochs) == (out.argmax(1) != y).sum()
    assert trainer.evaluate("valid")["loss"] == pytest.approx(F.multi_margin_loss(out, y).item())


@pytest.mark.parametrize(
    ("y", "task", "width"),
    [
        ([0, 1, 1], "binary", 2),
        ([True, False, True], "binary", 2),
        ([[0], [4], [-1]], "multiclass", 5),
        ([0.5, 1.0, 2.0], "regression", 1),
        ([1999.0, 2004.0, 2010.0], "regression", 1),
        ([[0, 1], [1, 1], [0, 0]], "multilabel", 2),
        ([[0, 3], [1, 1], [0, 0]], "regression", 2),
    ],
)
def test_the_task_is_inferred_and_can_be_overridden(y, task, width):
    data = learnable().subgraph(torch.arange(3))
    data.y = torch.tensor(y)
    graph = sg.load(data)
    assert (graph.task, graph.num_classes) == (task, width)
    assert torch.equal(sg.load(graph, task="regression").to_pyg().y, data.y.float().squeeze(-1))


def test_labels_of_minus_one_and_one_get_a_warning():
    data = learnable(classes=2)
    data.y = 2 * data.y - 1
    with pytest.warns(sg.ScaleGNNWarning, match="-1 means no label"):
        sage_trainer(data)
