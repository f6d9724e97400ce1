"""Models whose propagation is done once, against PyG's."""

import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.nn import GAT, GCN, MLP, CorrectAndSmooth, GraphSAGE, LabelPropagation, SGConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import scalegnn as sg
from scalegnn.algorithms import SIGN, ResidualGNN
from scalegnn.options import SAMPLERS
from scalegnn.sparse.propagation import Propagation
from tests.graphs import awkward, learnable
from tests.oracles import assert_close, assert_same_gradients, oracle

pytestmark = [pytest.mark.filterwarnings("ignore:This model sums"), pytest.mark.usefixtures("_tiny_chunks_on_disk")]
either = pytest.mark.parametrize("weighted", [False, True])


@either
@pytest.mark.parametrize(
    "model",
    [
        lambda: MLP([20, 16, 4], norm=None),
        lambda: MLP([20, 16, 16, 4], norm="layer_norm", norm_kwargs={"mode": "node"}, act="elu", act_first=True),
        lambda: SGConv(20, 4, K=3),
        lambda: SGConv(20, 4, K=2, add_self_loops=False, cached=True),
        lambda: SIGN(20, 16, 4, hops=3, dropout=0),
        lambda: SIGN(20, 16, 4, hops=1, num_layers=1, act="prelu", dropout=0),
    ],
)
def test_models_without_edges_in_their_steps(model, weighted):
    data = awkward(weighted=weighted)
    trainer = assert_same_gradients(model(), data, sg.sampling.Neighbor(batch_size=30))
    assert trainer._run.program.path.startswith("features")
    assert_close(trainer.predict(), oracle(trainer.model, data))
    assert_close(trainer.predict([119, 2], fanout=[1]), oracle(trainer.model, data)[[119, 2]])


@either
def test_signs_features_are_those_of_pygs_transform(weighted):
    data, model = awkward(weighted=weighted), SIGN(20, 16, 4, hops=3).eval()
    hops = T.SIGN(3)(data.clone())
    assert_close(sg.Trainer(model, data).predict(), model.classify([hops.x, hops.x1, hops.x2, hops.x3]))


@either
@pytest.mark.parametrize("fanout", [[-1, -1], [-1, -1, 1]])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((GraphSAGE, o) for o in ({}, {"aggr": "sum"}, {"root_weight": False}, {"normalize": True, "jk": "cat"})),
        *((GCN, o) for o in ({}, {"improved": True}, {"normalize": False}, {"add_self_loops": False})),
    ],
)
def test_preaggregation_is_exact_and_removes_a_hop(kind, options, fanout, weighted):
    data, model = awkward(edges=300, weighted=weighted), kind(20, 16, 3, 4, **options)
    trainer = assert_same_gradients(model, data, sg.sampling.Neighbor(fanout, batch_size=5), preaggregate=True)
    assert len(trainer.cost().layers) == 2
    assert_close(trainer.predict([50, 3]), oracle(model, data)[[50, 3]])
    model.zero_grad()
    assert_same_gradients(model, data, sg.sampling.Full(), preaggregate=True)


def test_a_preaggregated_model_with_skips():
    model = ResidualGNN(20, 8, 2, 4, dropout=0)
    assert_same_gradients(model, awkward(), sg.sampling.Neighbor([-1, -1], batch_size=10), preaggregate=True)


def test_a_preaggregated_model_of_one_layer():
    assert_same_gradients(GraphSAGE(20, 8, 1, 4), awkward(), "neighbor", preaggregate=True)


@pytest.mark.parametrize("model", [GAT(20, 8, 2, 4), MLP([20, 4]), GraphSAGE(20, 8, 2, 4, aggr="max")])
def test_preaggregation_is_refused_where_it_is_not_exact(model):
    with pytest.raises(
        sg.ScaleGNNError, match="`preaggregate` needs a model whose input layer is a SAGEConv or GCNConv"
    ):
        sg.Trainer(model, awkward(), preaggregate=True)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("model", "options"), [(lambda: SIGN(8, 16, 4), {}), (lambda: GCN(8, 16, 2, 4), {"preaggregate": True})]
)
def test_they_learn_with_every_sampler(model, options, sampler):
    assert (
        sg.Trainer(model(), learnable(), sampler=sampler, lr=0.03, quiet=True, **options).fit(25, eval_every=25).valid
        > 0.9
    )


def test_propagation_is_cached_by_content(monkeypatch, tmp_path):
    passes, times = [], Propagation.times
    monkeypatch.setattr(Propagation, "times", lambda *arguments: passes.append(1) or times(*arguments))

    def count(model, data):
        passes.clear()
        assert_close(sg.Trainer(model, data, quiet=True).predict(), oracle(model, data))
        return len(passes)

    assert count(SGConv(20, 4, K=2), awkward()) == 2
    assert count(SGConv(20, 4, K=3), awkward()) == 1
    assert count(SGConv(20, 4, K=3), awkward(seed=1)) == 3
    assert count(SGConv(20, 4, K=1, add_self_loops=False), awkward()) == 1
    for file in tmp_path.rglob("array.bin"):
        file.write_bytes(bytes(file.stat().st_size))
    assert count(SGConv(20, 4, K=2), awkward()) == 2


def normalised(data):
    """PyG's label propagation takes edge weights as normalised already."""
    return gcn_norm(data.edge_index, data.edge_weight, data.num_nodes, add_self_loops=False)[1]


@either
def test_label_propagation(weighted):
    data, model = awkward(weighted=weighted), LabelPropagation(7, 0.8)
    expected = model(data.y, data.edge_index, data.train_mask, normalised(data) if weighted else None)
    trainer = sg.Trainer(model, data, quiet=True)
    assert_close(trainer.predict().exp(), expected)
    result = trainer.fit()
    assert (result.steps, result.stopped_by) == (0, "done")
    assert result.valid == pytest.approx((expected.argmax(1) == data.y)[data.val_mask].float().mean())
    with pytest.raises(sg.ScaleGNNError, match="`epochs` does not apply"):
        trainer.fit(3)


@either
@pytest.mark.parametrize("settings", [{}, {"autoscale": False, "scale": 2.0}])
def test_correct_and_smooth(settings, weighted):
    data, model, post = awkward(weighted=weighted), GCN(20, 8, 2, 4), CorrectAndSmooth(6, 0.9, 5, 0.7, **settings)
    trainer = sg.Trainer(model, data, correct_and_smooth=post, quiet=True)
    known = data.y[data.train_mask], data.train_mask, data.edge_index, normalised(data) if weighted else None
    for _ in range(2):  # the second time, the weights have changed
        expected = post.smooth(post.correct(oracle(model.eval(), data).softmax(1).detach(), *known), *known)
        assert_close(trainer.predict().exp(), expected)
        assert_close(trainer.predict([9, 4, 9]).exp(), expected[[9, 4, 9]])
        result = trainer.fit(2)
    assert result.valid == trainer.evaluate("valid")["accuracy"]


def test_correct_and_smooth_helps_an_mlp_and_a_single_output():
    data = learnable(classes=2)
    trainer = sg.Trainer(MLP([8, 16, 1]), data, correct_and_smooth=True, lr=0.02, quiet=True)
    result = trainer.fit(20)
    assert result.valid > 0.99 > max(epoch.valid for epoch in result.epochs)


@pytest.mark.parametrize(
    ("model", "options"), [(LabelPropagation(5, 0.9), {}), (MLP([20, 4]), {"correct_and_smooth": True})]
)
def test_only_training_labels_are_spread(model, options):
    data, other = awkward(), awkward()
    other.y[~data.train_mask] = (data.y[~data.train_mask] + 1) % 4
    assert torch.equal(*(sg.Trainer(model, one, **options).predict() for one in (data, other)))


def test_spreading_needs_classes():
    with pytest.raises(sg.ScaleGNNError, match="has a regression task"):
        sg.Trainer(MLP([20, 1]), sg.load(awkward(), task="regression"), correct_and_smooth=True)
