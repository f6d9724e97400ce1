import copy
import gc
import json
import threading
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch_geometric.nn import GAT, GIN, GraphSAGE

import scalegnn as sg
from scalegnn.hardware.memory import resident_bytes
from scalegnn.inference.plan import InferencePlan
from scalegnn.public_graph import data_of
from scalegnn.training import limits
from scalegnn.training.saved_runs import open_run
from tests.graphs import awkward, learnable, sage_trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"


class OnStep(sg.Callback):
    def __init__(self, action):
        self.on_step_end = action


def test_full_graph_training_follows_a_plain_pyg_loop():
    data = learnable()
    trainer = sage_trainer(data, sampler="full", lr=0.01, weight_decay=0.01, clip=0.2, scheduler="cosine")
    twin = copy.deepcopy(trainer.model)
    optimizer = torch.optim.Adam(twin.parameters(), lr=0.01, weight_decay=0.01)
    scheduler, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(twin(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.2)
        optimizer.step()
        scheduler.step()
    assert [epoch.loss for epoch in trainer.fit(10).epochs] == pytest.approx([one.item() for one in losses], abs=1e-4)


def test_accumulation_gives_the_gradient_of_the_whole_step():
    def gradients(accumulate):
        trainer = sage_trainer(learnable(), accumulate=accumulate, class_weights=[1, 5, 2, 1])
        result = trainer.fit(max_steps=3, eval=False)
        return [torch.tensor(result.loss), *(parameter.grad for parameter in trainer.model.parameters())]

    torch.testing.assert_close(gradients(5), gradients(1))


def test_a_seed_fixes_the_run_and_the_callers_random_state_is_untouched():
    def losses(seed):
        trainer = sage_trainer(learnable(), dropout=0.5, seed=seed)
        state = torch.seed() and torch.get_rng_state()
        result = trainer.fit(2)
        assert torch.equal(state, torch.get_rng_state())
        return [epoch.loss for epoch in result.epochs]

    assert losses(1) == losses(1) != losses(2)


def test_each_step_and_epoch_has_its_own_dropout():
    """Nothing is learned, and each step takes all the seeds and all their neighbours, so only dropout can differ."""

    def losses(dropout):
        seen = []
        sampler = sg.sampling.Saint("node", budget=20_000, steps=2, coverage=0)
        record = OnStep(lambda trainer, step, loss: seen.append(loss))
        sage_trainer(learnable(), sampler=sampler, dropout=dropout, lr=0, callbacks=[record]).fit(2)
        return seen

    assert (len(set(losses(0))), len(set(losses(0.5)))) == (1, 4)


def test_early_stopping_leaves_the_best_weights():
    trainer = sage_trainer(awkward(), lr=0.05)
    result = trainer.fit(patience=4)
    scores = [epoch.valid for epoch in result.epochs]
    assert result.stopped_by == "patience"
    assert len(scores) == scores.index(max(scores)) + 1 + 4
    assert trainer.evaluate("valid") == result.epochs[result.best_epoch - 1].valid_metrics
    assert result.valid == max(scores)
    assert result.best_epoch < len(scores)


def test_without_an_epoch_count_patience_covers_enough_steps():
    result = sage_trainer(awkward(), batch_size=8, lr=0).fit()
    assert (result.stopped_by, len(result.epochs)) == ("patience", 1 + -(-limits.PATIENCE_STEPS // 9))


def test_max_steps_and_measurements():
    result = sage_trainer(learnable()).fit(max_steps=6)
    assert (result.steps, [epoch.steps for epoch in result.epochs], result.stopped_by) == (6, [4, 2], "max_steps")
    for epoch, seeds in zip(result.epochs, (240, 128), strict=True):
        assert min(epoch.sampling_seconds, epoch.fetching_seconds, epoch.compute_seconds, epoch.valid_seconds) > 0
        assert epoch.nodes_per_second * epoch.seconds == pytest.approx(seeds)
    assert 0 < result.seconds_to_best <= result.seconds
    assert result.peak_private_bytes > resident_bytes()[0] / 2


def test_validation_that_would_dominate_runs_less_often(monkeypatch):
    monkeypatch.setattr(limits, "_CHEAP_VALIDATION", 0)
    graph = sg.load(learnable(), split={"train": [0, 100, 200, 300], "valid": range(1, 100)})
    validated = [epoch.epoch for epoch in sage_trainer(graph).fit(21).epochs if epoch.valid is not None]
    assert validated[0] > 1
    assert validated == sorted({*range(validated[0], 21, validated[0]), 21})


def test_inference_computes_only_the_nodes_that_it_needs():
    from torch_geometric.utils import k_hop_subgraph

    data = awkward(edges=200)
    trainer = sage_trainer(data)
    plan = InferencePlan(trainer._run.program, torch.tensor([9]).numpy())
    assert [size.sources for size in plan.sizes[1:]] == [len(k_hop_subgraph(9, k, data.edge_index)[0]) for k in (2, 1)]


def test_sampled_evaluation_repeats_and_is_exact_with_all_neighbours():
    trainer = sage_trainer(awkward(), eval_fanout=[1, 1])
    assert trainer.evaluate("test") == trainer.evaluate("test") != trainer.evaluate("test", fanout=[-1, -1])
    torch.testing.assert_close(trainer.predict([8, 3, 8], fanout=[-1, -1]), trainer.predict([8, 3, 8]))


def test_optimisers_and_schedulers_of_ones_own():
    halve = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)  # noqa: E731
    sgd = lambda parameters: torch.optim.SGD(parameters, lr=1.0)  # noqa: E731
    for interval, rates in {"epoch": [1, 0.5], "step": [1, 0.5**4]}.items():
        trainer = sage_trainer(learnable(), optimizer=sgd, scheduler=halve, scheduler_interval=interval)
        assert [epoch.lr for epoch in trainer.fit(2).epochs] == rates
    result = sage_trainer(awkward(), scheduler="plateau", lr=0.05).fit(patience=6)
    assert result.epochs[-1].lr < 0.05


def test_callbacks_see_everything_in_order_and_can_stop():
    seen = []

    class Recorder(sg.Callback):
        def on_fit_start(self, trainer):
            seen.append("start")

        def on_step_end(self, trainer, step, loss):
            seen.append(step)
            if step == 5:
                trainer.stop()

        def on_epoch_end(self, trainer, epoch):
            seen.append(f"epoch {epoch.epoch}")

        def on_fit_end(self, trainer, result):
            seen.append(result.stopped_by)

    sage_trainer(learnable(), callbacks=[Recorder()]).fit(9)
    assert seen == ["start", 1, 2, 3, 4, "epoch 1", 5, "epoch 2", "callback"]


def test_an_interruption_leaves_the_best_weights_and_a_result():
    def interrupt(trainer, step, loss):
        if step == 7:
            raise KeyboardInterrupt

    trainer = sage_trainer(learnable(), callbacks=[OnStep(interrupt)])
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(5)
    assert trainer.result.stopped_by == "interruption"
    assert trainer.evaluate("valid") == trainer.result.epochs[0].valid_metrics


def test_memory_threads_and_descriptors_level_off():
    graph = sg.load("synthetic:products:0.005")
    trainer = sg.Trainer(
        GraphSAGE(100, 128, 2, 47), graph, sampler=sg.sampling.Neighbor([10, 5], batch_size=400), quiet=True
    )

    def use_after(epochs):
        for epoch in range(epochs):
            if epoch % 5 == 0:
                trainer.fit(1)
            for batch in trainer.batches():
                trainer.forward(batch).sum().backward()
                if epoch % 2:
                    break
        gc.collect()
        return resident_bytes()[0], threading.active_count(), psutil.Process().num_fds()

    early, late = use_after(10), use_after(40)
    assert late[0] < early[0] + 25 * 2**20
    assert late[1:] == early[1:]


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = sage_trainer(learnable(), tensorboard=tmp_path / "logs").fit(2)
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [event.value for event in events.Scalars("valid/accuracy")] == pytest.approx(
        [e.valid for e in result.epochs]
    )
    assert len(events.Scalars("step/loss")) == 8


@pytest.mark.filterwarnings("ignore:This model sums")
@pytest.mark.parametrize(
    ("build", "rebuilds"),
    [
        (lambda: GAT(8, 16, 2, 4, heads=2, norm="batch_norm", jk="cat", act="leaky_relu"), True),
        (lambda: GIN(8, 16, 2, 4, act="prelu"), True),
        (lambda: GraphSAGE(8, 16, 2, 4, aggr="max"), False),
        (lambda: GraphSAGE(8, 16, 2, 4, norm="layer_norm"), False),
    ],
)
def test_saved_weights_load_into_the_plain_model(tmp_path, build, rebuilds):
    data = learnable()
    trainer = sg.Trainer(build(), data, quiet=True)
    result = trainer.fit(2)
    trainer.save(tmp_path / "run")
    plain = build().eval()
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "run/model.safetensors"))
    torch.testing.assert_close(plain(data.x, data.edge_index), trainer.predict(), atol=1e-4, rtol=1e-4)
    assert json.loads((tmp_path / "run/history.json").read_text()) == result.to_dict()
    if rebuilds:
        assert torch.equal(
            open_run(tmp_path / "run").model.eval()(data.x, data.edge_index), plain(data.x, data.edge_index)
        )
    else:
        with pytest.raises(sg.ScaleGNNError, match="Name the model again"):
            sg.load_run(tmp_path / "run", graph=data)


def test_a_version_1_run_opens():
    run, graph = open_run(FIXTURES / "run-v1"), sg.load(FIXTURES / "graph-v1")
    history = json.loads((FIXTURES / "run-v1/history.json").read_text())
    assert run.fingerprint == data_of(graph).fingerprint()
    assert sg.Trainer(run.model, graph).evaluate("valid") == pytest.approx(
        history["epochs"][-1]["valid_metrics"], abs=1e-5
    )


@pytest.mark.parametrize("node", [-1, 120, 1.5])
def test_predict_checks_its_ids(node):
    with pytest.raises(sg.ScaleGNNError, match=f"predict: .*{node}"):
        sage_trainer(awkward()).predict([3, node])


def test_predict_nothing():
    assert sage_trainer(awkward()).predict([]).shape == (0, 4)


@pytest.mark.parametrize(
    ("options", "fitting", "message"),
    [
        ({"learning_rate": 1}, {}, "Unknown option 'learning_rate'"),
        ({"lr": -1}, {}, "lr must be a number of at least 0"),
        ({"monitor": "acuracy"}, {}, "Did you mean 'accuracy'"),
        ({"memory": "1MiB"}, {}, r"at least \d+MiB of private memory"),
        ({"memory": "lots"}, {}, "Cannot read 'lots'"),
        ({"class_weights": [1, 2]}, {}, "2 class weights for 4 classes"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, {}, "none of this model's parameters"),
        ({"scheduler": "cosine"}, {}, "needs to know the length"),
        ({}, {"epochs": 0}, "epochs must be a whole number of at least 1"),
        ({}, {"eval": False}, "Early stopping needs validation"),
        ({"optimizer": "sgd", "lr": 1e30}, {"epochs": 9}, "The loss became"),
    ],
)
def test_mistakes_are_named(options, fitting, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        sage_trainer(awkward(), **options).fit(**fitting)


def test_a_batch_of_another_graph_is_refused():
    with pytest.raises(sg.ScaleGNNError, match="this trainer's"):
        sage_trainer(awkward()).forward(next(sage_trainer(awkward(nodes=900)).batches()))


def test_a_second_fit_keeps_the_weights_unless_it_does_better():
    trainer = sage_trainer(learnable(), lr=0.02, scheduler="cosine")
    first = trainer.fit(8)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.02
    trainer.optimizer.state.clear()
    trainer.optimizer.param_groups[0]["maximize"] = True
    second = trainer.fit(3)
    assert second.best_epoch == 0
    assert trainer.evaluate()["accuracy"] == second.valid == first.valid


def test_a_mask_of_bytes_is_a_mask():
    data = awkward()
    trainer = sage_trainer(data)
    assert torch.equal(trainer.predict(data.val_mask.to(torch.uint8)), trainer.predict(data.val_mask))
