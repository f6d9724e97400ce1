"""Learned embeddings against nn.Embedding(sparse=True) and torch.optim.SparseAdam on the whole graph."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import MLP, GraphSAGE, global_mean_pool

import scalegnn as sg
from scalegnn.errors import OptionError
from tests.embeddings.models import LR, MODELS, WIDTH, featureless, trainer_for
from tests.graphs import awkward, learnable
from tests.simulated import Simulation

STEPS = 4


class Pooling(nn.Module):
    """It has to run whole."""

    def __init__(self, inputs):
        super().__init__()
        self.sage = GraphSAGE(inputs, 8, 2, 4)

    def forward(self, x, edge_index):
        return self.sage(x + global_mean_pool(x, None), edge_index)


def outputs(model, table, data):
    x = table if data.x is None else torch.cat([data.x, table], dim=1)
    return model(x) if isinstance(model, MLP) else model(x, data.edge_index)


def plain_loop(trainer, data, *, clip=None, rates=(LR,) * STEPS):
    """From where the trainer stands: the losses, and the table and outputs that they end with."""
    model = copy.deepcopy(trainer.model).cpu().train()
    embedding = nn.Embedding.from_pretrained(trainer.node_embeddings["nodes"], freeze=False, sparse=True)
    optimizers = [torch.optim.SparseAdam(embedding.parameters())]
    if parameters := list(model.parameters()):
        optimizers.append(torch.optim.Adam(parameters))
    losses = []
    for rate in rates:
        out = outputs(model, embedding(torch.arange(data.num_nodes)), data)
        (loss := F.cross_entropy(out[data.train_mask], data.y[data.train_mask])).backward()
        if clip:
            grads = [embedding.weight.grad.to_dense(), *(one.grad for one in parameters)]
            norm = torch.cat([grad.flatten() for grad in grads]).norm()
            assert norm > clip
            for one in (embedding.weight, *parameters):
                one.grad = one.grad * (clip / (norm + 1e-6))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    table = embedding.weight.detach()
    return losses, table, outputs(model.eval(), table, data).detach()


def assert_follows(trainer, expected, tolerance=2e-4):
    losses, table, out = expected
    result = trainer.fit(STEPS, eval=False)
    assert [epoch.loss for epoch in result.epochs] == pytest.approx(losses, abs=tolerance / 10)
    torch.testing.assert_close(trainer.node_embeddings["nodes"], table, atol=tolerance, rtol=0)
    torch.testing.assert_close(trainer.predict(), out, atol=5 * tolerance, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_training_follows_sparse_adam(name):
    data = featureless(awkward())
    trainer = trainer_for(name, data)
    assert "own forward pass" not in trainer.explain()
    assert_follows(trainer, plain_loop(trainer, data))


@pytest.mark.parametrize("name", ["sage", "lightgcn"])
@pytest.mark.parametrize("sampler", ["full", sg.sampling.Neighbor([-1, -1])], ids=["full", "neighbor"])
@pytest.mark.parametrize("options", [{}, {"accumulate": 3}, {"placement": "device"}, {"placement": "cached"}], ids=str)
def test_any_way_of_taking_a_step_gives_the_same(name, sampler, options):
    data = featureless(awkward()) if name == "lightgcn" else awkward()
    trainer = trainer_for(name, data, sampler=sampler, **options)
    assert_follows(trainer, plain_loop(trainer, data))


@pytest.mark.parametrize("name", ["sage", "lightgcn"])
@pytest.mark.parametrize("options", [{"accumulate": 2}, {"sampler": "full"}, {"placement": "cached"}], ids=str)
def test_on_the_stand_in_device(name, options):
    data = featureless(awkward()) if name == "lightgcn" else awkward()
    expected = plain_loop(trainer_for(name, data), data)
    with Simulation():
        trainer = trainer_for(name, data, device="cuda", **options)
        assert_follows(trainer, expected)
        assert trainer._run.embeddings["nodes"].values.is_cuda == ("placement" not in options)


def test_a_model_that_runs_whole():
    data = featureless(awkward())
    with pytest.warns(UserWarning, match="cannot run block by block"):
        trainer = sg.Trainer(Pooling(WIDTH), data, sampler="full", node_embeddings=WIDTH, lr=LR, quiet=True)
    assert_follows(trainer, plain_loop(trainer, data))


def test_clipping_and_schedulers_reach_the_embeddings():
    data = featureless(awkward())
    halving = {"scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}
    trainer = trainer_for("sage", data, clip=1e-6, accumulate=2, **halving)  # so small that Adam's epsilon tells
    assert_follows(trainer, plain_loop(trainer, data, clip=1e-6, rates=[LR / 2**k for k in range(STEPS)]))


@pytest.mark.parametrize("name", ["sage", "lightgcn"])
@pytest.mark.parametrize("with_closure", [False, True])
def test_a_loop_of_ones_own(name, with_closure):
    data = featureless(awkward())
    trainer = trainer_for(name, data)
    table = plain_loop(trainer, data)[1]
    for _ in range(STEPS):
        for batch in trainer.batches():
            trainer.forward(batch).sum().backward()  # zero_grad must drop this

            def gradients(batch=batch):
                trainer.optimizer.zero_grad()
                F.cross_entropy(trainer.forward(batch), batch.y).backward()

            if not with_closure:
                gradients()
            trainer.optimizer.step(gradients if with_closure else None)
    torch.testing.assert_close(trainer.node_embeddings["nodes"], table, atol=2e-4, rtol=0)


def test_an_optimiser_that_knows_nothing_of_them_is_pointed_out():
    trainer = trainer_for("sage", featureless(awkward()))
    optimizer = torch.optim.Adam(trainer.model.parameters())

    def epoch():
        for batch in trainer.batches():
            trainer.forward(batch).sum().backward()
            optimizer.step()

    with pytest.warns(sg.ScaleGNNWarning, match="trainer.optimizer.step"):
        epoch()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fp16_skips_the_steps_that_overflow(device, monkeypatch):
    """On a GPU the optimiser is a fused one, which is left to skip them itself."""
    monkeypatch.setattr("scalegnn.hardware.precision.precisions_of", lambda *_: ("fp32", "fp16"))
    monkeypatch.setattr("scalegnn.planning.choices.check_precision", lambda *_: None)
    data = featureless(awkward())
    table = plain_loop(trainer_for("gat", data), data, rates=[LR])[1]
    with Simulation() if device == "cuda" else nullcontext():
        trainer = trainer_for("gat", data, precision="fp16", device=device)
        scaler, start = trainer._optimization.scaler, trainer.node_embeddings["nodes"]
        scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0**60})
        trainer.fit(2, eval=False)
        assert scaler.get_scale() == 2.0**58
        assert torch.equal(trainer.node_embeddings["nodes"], start)
        scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0**10})
        trainer.fit(1, eval=False)
        assert (trainer.node_embeddings["nodes"] - table).abs().mean() < LR / 50


def test_the_best_epochs_embeddings_come_back():
    class Keep(sg.Callback):
        tables = []  # noqa: RUF012

        def on_epoch_end(self, trainer, epoch):
            self.tables.append(trainer.node_embeddings["nodes"])

    trainer = trainer_for("sage", featureless(awkward()), callbacks=[Keep()], monitor="loss")
    result = trainer.fit(12)
    assert result.best_epoch < 12
    assert torch.equal(trainer.node_embeddings["nodes"], Keep.tables[result.best_epoch - 1])
    assert trainer.evaluate()["loss"] == pytest.approx(result.valid)


@pytest.mark.parametrize("sampler", ["neighbor", "labor", "shadow", "cluster", "saint"])
def test_a_graph_without_features_is_learned(sampler):
    trainer = trainer_for("sage", featureless(learnable()), sampler=sampler)
    trainer.fit(max_steps=40)
    assert trainer.evaluate("test")["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"node_embeddings": 4}, "all nodes of .* have some.*'nodes': 4"),
        ({"node_embeddings": {"paper": 4}}, "no node type 'paper'"),
        ({"node_embeddings": 0}, "at least 1"),
        ({"node_embeddings": "a=4,5"}, "a width, or widths by type"),
        ({"node_embeddings": {}}, "node types as keys"),
        ({"node_embeddings": {"nodes": 5}}, "takes 24 features, and the graph has 25 with its"),
        ({"coarsen": 0.5}, "does not go with coarsening"),
        ({"preaggregate": True}, "change with every step"),
    ],
)
def test_what_is_unsound_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        trainer_for("sage", awkward(), **options)


def test_tables_that_do_not_fit_on_the_device_after_all_go_back_to_the_host(monkeypatch):
    data = awkward()
    expected = plain_loop(trainer_for("sage", data), data)
    with Simulation():
        trainer = trainer_for("sage", data, device="cuda")

        def no_room(*arguments):
            monkeypatch.undo()
            raise torch.OutOfMemoryError("CUDA out of memory.")

        monkeypatch.setattr("scalegnn.hardware.placement.DeviceFeatures", no_room)
        with pytest.warns(sg.ScaleGNNWarning, match="less room than was planned"):
            assert_follows(trainer, expected)
        assert trainer._run.embeddings["nodes"].values.is_cpu


def test_smoothed_predictions_follow_the_embeddings():
    """They are kept until the model changes, and this one has no weights that could."""
    trainer = trainer_for("lightgcn", featureless(awkward()), correct_and_smooth=True)
    before = trainer.predict()
    trainer.fit(1, eval=False)
    assert not torch.allclose(trainer.predict(), before)
