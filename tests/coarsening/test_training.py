import json

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.nn import GAT, GCN, GraphSAGE, LabelPropagation, SGConv
from typer.testing import CliRunner

import scalegnn as sg
from scalegnn.cli.app import app
from scalegnn.coarsening import coarsen
from scalegnn.errors import OptionError
from scalegnn.options import COARSENINGS
from tests.graphs import learnable, npz_file, sage_trainer
from tests.storage.graphs import Losses


@pytest.mark.parametrize("method", COARSENINGS)
@pytest.mark.parametrize("model", [lambda: GCN(8, 16, 2, 4), lambda: GAT(8, 16, 2, 4), lambda: SGConv(8, 4, 2)])
def test_scores_and_predictions_are_those_of_the_original(method, model):
    data, model = learnable(), model()
    trainer = sg.Trainer(model, data, coarsen=f"{method}:0.2", lr=0.05, quiet=True)
    result, expected = trainer.fit(20), model(data.x, data.edge_index).detach()
    torch.testing.assert_close(trainer.predict(), expected, atol=1e-3, rtol=1e-4)
    right = (expected.argmax(1) == data.y).float()
    assert result.valid == pytest.approx(right[data.val_mask].mean()) and result.valid > 0.85  # noqa: PT018
    assert trainer.evaluate("test")["accuracy"] == pytest.approx(right[data.test_mask].mean())
    assert result.coarsening["nodes"] == [400, 80]


def test_the_loss_is_that_of_the_training_nodes_at_their_coarse_nodes():
    data, model, seen = learnable(), GCN(8, 16, 2, 4), Losses()
    data.y = data.y.roll(37)
    small = (graph := coarsen(data, 0.05, method="matching")).to_pyg()
    lifted = graph.coarsening.lift(model(small.x, small.edge_index, small.edge_weight))
    sg.Trainer(model, graph, sampler="full", jitter=False, callbacks=[seen], quiet=True).fit(1, eval=False)
    assert seen.values[0] == pytest.approx(
        F.cross_entropy(lifted[data.train_mask], data.y[data.train_mask]).item(), rel=1e-4
    )


def test_a_stored_coarse_graph_finds_its_original_or_says_so(tmp_path):
    def command(*words):
        return json.loads(CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False).stdout)

    source = npz_file(tmp_path / "graph.npz", learnable())
    assert command("coarsen", source, "--to", tmp_path / "small", "--ratio", 0.1)["coarsening"]["nodes"] == [400, 40]
    flags = ["--hidden", 16, "--layers", 2, "--epochs", 10, "--lr", 0.05]
    stored, direct = command("train", tmp_path / "small", *flags), command("train", source, "--coarsen", 0.1, *flags)
    assert stored["test"] == direct["test"] > 0.85
    assert command("plan", source, "--coarsen", 0.1, *flags)["fits"]
    assert sage_trainer(sg.load(tmp_path / "small")).predict().shape == (40, 4)

    command("train", source, "--coarsen", tmp_path / "small", *flags, "--out", tmp_path / "one")
    command("train", tmp_path / "small", *flags, "--out", tmp_path / "two")
    assert [
        command("predict", tmp_path / run, "--out", tmp_path / f"{run}.csv")["nodes"] for run in ("one", "two")
    ] == [400] * 2
    other = learnable()
    other.y = other.y.roll(100)
    with pytest.raises(OptionError, match="was not made from"):
        sage_trainer(other, coarsen=tmp_path / "small")
    other = learnable()
    other.train_mask, other.val_mask = other.val_mask, other.train_mask
    npz_file(source, other)
    with pytest.warns(sg.ScaleGNNWarning, match="another split"):
        assert sage_trainer(sg.load(tmp_path / "small")).fit(1).valid is None
    with pytest.raises(OptionError, match="was not made from"):
        sage_trainer(source, coarsen=sg.load(tmp_path / "small"))


@pytest.mark.parametrize("stop_at", [2, 5])
def test_fine_tuning_goes_on_from_the_coarse_weights_and_resumes(tmp_path, stop_at):
    def run(at_step=lambda step: None, **options):
        trainer = sage_trainer(learnable(), coarsen=0.1, dropout=0.2, callbacks=[seen := Losses(at_step)], **options)
        return trainer.fit(3, finetune_epochs=2), seen.values, trainer

    whole, losses, trainer = run()
    assert [(epoch.epoch, epoch.steps) for epoch in whole.epochs] == [(1, 1), (2, 1), (3, 1), (4, 4), (5, 4)]
    assert (whole.steps, whole.coarsening["epochs"]) == (11, 3)
    assert whole.valid == whole.epochs[whole.best_epoch - 1].valid == trainer.evaluate()["accuracy"]
    calls = iter(range(1, 99))

    def interrupt(step):
        if next(calls) == stop_at + 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(interrupt, checkpoint=tmp_path / "kept", checkpoint_steps=1)
    resumed, rest, _ = run(checkpoint=tmp_path / "kept", resume=True)
    assert (rest, resumed.valid, resumed.steps) == (losses[stop_at:], whole.valid, 11)
    with pytest.raises(OptionError, match="is fine-tuning"):
        sage_trainer(learnable(), coarsen=0.1, dropout=0.2, checkpoint=tmp_path / "kept", resume=True).fit(3)
    other = learnable()
    other.val_mask, other.test_mask = other.test_mask, other.val_mask
    with pytest.raises(OptionError, match="validation nodes differ"):
        sage_trainer(other, coarsen=0.1, dropout=0.2, checkpoint=tmp_path / "kept", resume=True)


@pytest.mark.parametrize("options", [{"sampler": "cluster"}, {"sampler": "saint"}, {"placement": "device"}])
@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_other_tasks_samplers_and_placements(task, options):
    data = learnable()
    data.y = torch.eye(4)[data.y] if task == "multilabel" else data.y + 0.5
    assert sage_trainer(data, coarsen=0.3, lr=0.03, **options).fit(max_steps=40, finetune_steps=2).valid > 0.6


def test_balanced_weights_are_those_of_the_original():
    (data := learnable()).y = (torch.arange(400) % 11 == 0).long()
    weights = [
        sage_trainer(data, class_weights="balanced", coarsen=how)._run.task.class_weights
        for how in (None, "matching:0.05")
    ]
    torch.testing.assert_close(*weights)


def test_what_does_not_go_with_it():
    with pytest.raises(OptionError, match="label propagation"):
        sg.Trainer(LabelPropagation(2, 0.9), learnable(), coarsen=0.1)
    with pytest.raises(OptionError, match="Set `coarsen`"):
        sage_trainer(learnable()).fit(1, finetune_epochs=1)
    with pytest.raises(OptionError, match="counts"):
        sg.plan(model=GraphSAGE(8, 8, 2, 10), nodes=100, edges=100, features=8, coarsen=0.1)
