"""`sg.load_run`."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Data, HeteroData

import scalegnn as sg
from tests.graphs import learnable, npz_file, sage_trainer
from tests.oracles import assert_close

pytestmark = pytest.mark.filterwarnings("error::scalegnn.ScaleGNNWarning")
KINDS = np.array(["bar", "cafe", "inn", "shop"])


class Net(nn.Module):
    def __init__(self, outputs=4, width=16, aggr="mean"):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(-1, width, aggr=aggr), pyg.SAGEConv(width, outputs)
        self.never_called = nn.LazyLinear(3)

    def forward(self, x, edge_index):
        return self.second(F.dropout(self.first(x, edge_index).relu(), 0.2, self.training), edge_index)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(trainer):
    trainer.fit(3)
    trainer.save("run")
    return trainer


def own_run(graph, outputs=4, **options):
    return saved(sg.Trainer(Net(outputs), graph, lr=0.03, quiet=True, **options))


def without_labels(data):
    return Data(x=data.x, edge_index=data.edge_index)


@pytest.mark.parametrize(
    "options", [{}, {"correct_and_smooth": True}, {"eval_fanout": [2, 2], "seed": 3}, {"class_weights": [1, 2, 3, 4]}]
)
def test_a_run_finds_its_graph_and_scores_as_it_did(options):
    np.savez("split.npz", train=np.arange(0, 400, 4), valid=np.arange(1, 400, 4), test=np.arange(2, 400, 4))
    trainer = saved(sage_trainer(sg.load(npz_file("graph.npz", learnable()), split="split.npz"), **options))
    loaded = sg.load_run("run", quiet=True)
    assert isinstance(loaded, sg.Trainer)
    assert not loaded.model.training
    assert loaded.evaluate("test") == pytest.approx(trainer.evaluate("test"), rel=1e-5)
    assert_close(loaded.predict([9, 2]), trainer.predict([9, 2]))
    assert_close(loaded.embed(), trainer.embed())
    assert loaded.explain() == trainer.explain()


def test_a_module_of_ones_own_is_given_again():
    trainer = own_run(data := learnable())
    for model in (Net(), lambda graph: Net(graph.num_classes)):
        loaded = sg.load_run("run", model, without_labels(data))
        assert_close(loaded.predict(), trainer.model(data.x, data.edge_index).detach())
        assert_close(loaded.embed([5]), trainer.model.first(data.x, data.edge_index).relu()[[5]].detach())
    model = Net()
    assert sg.load_run("run", model, data).model is model


def test_a_model_that_does_not_fit_is_refused_and_left_as_it_was():
    own_run(data := learnable())
    before = copy.deepcopy((other := Net(outputs=5)).second.state_dict())
    with pytest.raises(sg.ScaleGNNError, match=r"second\.lin_l\.bias has the shape \[4\] in the run, and \[5\]"):
        sg.load_run("run", other, data)
    torch.testing.assert_close(other.second.state_dict(), before)
    assert nn.parameter.is_lazy(other.first.lin_l.weight)
    with pytest.raises(sg.ScaleGNNError, match="This GCN is not the Net that was trained in run: the run has"):
        sg.load_run("run", pyg.GCN(8, 16, 2, 4), data)
    with pytest.warns(sg.ScaleGNNWarning, match="first.aggr_module is MaxAggregation, and was MeanAggregation"):
        sg.load_run("run", Net(aggr="max"), data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"graph": learnable()}, "holds the weights of a Net.*Name the model again"),
        ({"model": Net}, "trained on a graph in memory"),
        ({"model": sg.load(learnable())}, "Give a graph as `graph=`"),
        (
            {"model": lambda graph: Net(), "graph": Data(x=torch.ones(3, 5), edge_index=torch.tensor([[0], [1]]))},
            "has 5",
        ),
    ],
)
def test_mistakes(arguments, message):
    own_run(learnable())
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.load_run("run", **arguments)


def test_it_trains_only_in_a_new_trainer():
    trainer = own_run(data := learnable())
    loaded = sg.load_run("run", Net(), data)
    for call in (loaded.fit, loaded.batches, lambda: loaded.optimizer):
        with pytest.raises(sg.ScaleGNNError, match=r"sg.Trainer\(loaded.model, loaded.graph\)"):
            call()
    assert sg.Trainer(loaded.model, loaded.graph, quiet=True).fit(1).loss < trainer.result.epochs[0].loss


def tables(nodes, label="kind", **options):
    """Some of the nodes of one graph. Each import scales the columns by its own nodes, and lists its own classes."""
    data = learnable()
    table = pd.DataFrame((100 * data.x + 1000).numpy(), columns=list("abcdefgh"))
    table = table.assign(id=[f"n{k}" for k in range(400)], kind=KINDS[data.y], price=5e5 + 1e5 * data.y.numpy() + 0.5)
    edges = pd.DataFrame(data.edge_index.T.numpy(), columns=["source", "target"])
    edges = "n" + edges[edges.isin(nodes).all(axis=1)].astype(str)
    table = table.iloc[list(nodes)].replace(options.pop("renamed", {}))
    return sg.datasets.from_tables(edges, table, id="id", label=label, features=list("abcdefgh"), quiet=True, **options)


def test_a_graph_with_no_labels_gets_the_runs_scaling_and_class_names():
    trainer = own_run(tables(range(400)))
    loaded = sg.load_run("run", lambda graph: Net(graph.num_classes), tables(range(200, 400), label=None))
    assert loaded.graph.class_names == tuple(KINDS)
    assert_close(loaded.predict(), trainer.predict()[200:])
    loaded.write_predictions("some.csv", ids=["n399", "n200"])
    assert pd.read_csv("some.csv")["prediction"].tolist() == ["shop", "inn"]
    with pytest.raises(sg.ScaleGNNError, match="has no labels, so there is nothing to score"):
        loaded.evaluate("test")


def test_a_regression_run_predicts_in_the_users_units():
    trainer = own_run(tables(range(400), label="price"), 1)
    assert trainer.target_scale is not None
    assert_close(sg.load_run("run", Net(1), tables(range(200, 400), label=None)).predict(), trainer.predict()[200:])
    loaded = sg.load_run("run", Net(1), newer := tables(range(200, 400), label="price"))
    errors = (trainer.predict()[200:, 0] - newer.to_pyg().y)[newer.splits["test"]]
    assert loaded.evaluate("test")["mae"] == pytest.approx(errors.abs().mean().item(), rel=1e-3)


def test_classes_are_matched_by_name():
    trainer = own_run(tables(range(400)))
    is_right = (trainer.predict().argmax(1) == learnable().y)[200:]
    newer = tables(range(200, 400))
    assert newer.class_names == ("inn", "shop")
    accuracy = sg.load_run("run", Net(), newer).evaluate("test")["accuracy"]
    assert accuracy == pytest.approx(is_right[newer.splits["test"]].float().mean().item())
    assert accuracy > 0.8

    loaded = sg.load_run("run", Net(), tables(range(200, 400), renamed={"inn": "zoo"}))
    with pytest.warns(sg.ScaleGNNWarning, match="100 nodes .* does not know, such as 'zoo'"):
        loaded.evaluate("test")
    loaded = sg.load_run("run", Net(), tables(range(200, 400), label="price"))
    assert loaded.predict().shape == (200, 4)
    with pytest.raises(sg.ScaleGNNError):
        loaded.evaluate("test")


def test_scores_on_another_split_than_the_runs_are_not_given_silently():
    split = {"train": np.arange(0, 400, 4), "valid": np.arange(1, 400, 4), "test": np.arange(2, 400, 4)}
    trainer = saved(sage_trainer(sg.load(npz_file("graph.npz", learnable()), split=split)))
    with pytest.warns(sg.ScaleGNNWarning, match="trained on another split"):
        sg.load_run("run").evaluate("test")
    assert sg.load_run("run", split=split).evaluate("test") == pytest.approx(trainer.evaluate("test"), rel=1e-5)

    np.savez("split.npz", **split)
    trainer = saved(sage_trainer(sg.load("graph.npz", split="split.npz")))
    Path("split.npz").unlink()
    assert_close((loaded := sg.load_run("run")).predict(), trainer.predict())
    with pytest.raises(sg.ScaleGNNError, match=r"split\.npz, is gone"):
        loaded.evaluate()


def test_a_run_that_spreads_labels_needs_some():
    saved(sage_trainer(data := learnable(), correct_and_smooth=True))
    with pytest.raises(sg.ScaleGNNError, match=r"spreading training labels, and .* has no labels"):
        sg.load_run("run", graph=without_labels(data))


def test_outputs_that_only_their_own_loss_can_read():
    def loss(out, y):
        return F.cross_entropy(out[:, :1] * torch.arange(4) + out[:, 1:] * torch.arange(4) ** 2, y)

    trainer = own_run(data := learnable(), 2, loss=loss)
    assert sg.load_run("run", Net(2), data, loss=loss).evaluate() == pytest.approx(trainer.evaluate())
    with pytest.raises(sg.ScaleGNNError, match="`loss=`"):
        sg.load_run("run", Net(2), data).evaluate()


def test_a_typed_graph_with_no_labels():
    plain, data = learnable(), HeteroData()
    data["author"].x = torch.randn(50, 3)  # without labels, the first type would be taken for the target
    data["paper"].update({key: plain[key] for key in ("x", "y", "train_mask", "val_mask", "test_mask")})
    data["author", "writes", "paper"].edge_index = torch.stack([torch.arange(400) // 8, torch.arange(400)])
    data["paper", "by", "author"].edge_index = data["author", "paper"].edge_index.flip(0)

    def build(graph):
        return pyg.to_hetero(pyg.GraphSAGE(-1, 8, 2, graph.num_classes), graph.metadata())

    trainer = saved(sg.Trainer(build(graph := sg.load(data)), graph, quiet=True))
    assert sg.load_run("run", build, data).evaluate() == pytest.approx(trainer.evaluate(), rel=1e-5)
    del data["paper"].y
    loaded = sg.load_run("run", build, data)
    assert_close(loaded.predict(), trainer.predict())
    assert_close(loaded.embed(node_type="author"), trainer.embed(node_type="author"))
    with pytest.raises(sg.ScaleGNNError, match="has no labels"):
        loaded.evaluate()
