"""`capture=True` on the stand-in, which records and replays graphs, and on a real GPU if there is one."""

import copy
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import GAT, GCN, GIN, GraphSAGE, SAGEConv, SGConv

import scalegnn as sg
from scalegnn.algorithms import compiling
from scalegnn.engine import capture, rewind
from scalegnn.hardware import replay
from scalegnn.options import TrainerOptions
from scalegnn.sampling import Labor, Neighbor, fixed_shapes
from tests.algorithms.own_models import graph_with
from tests.algorithms.zoo import Gine
from tests.graphs import awkward, learnable
from tests.kernels.test_triton import needs_triton
from tests.oracles import assert_close
from tests.simulated import DeviceFault, Simulation

pytestmark = [
    needs_triton,
    pytest.mark.filterwarnings("ignore:This model sums"),
    pytest.mark.filterwarnings("error:.*`capture` is off"),
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a cuda device")
each_gpu = pytest.mark.parametrize("gpu", [Simulation, pytest.param(nullcontext, marks=needs_cuda, id="cuda")])
SAMPLER = Neighbor([3, 2], batch_size=20)


def trainer_of(model, graph, **options):
    options = {"sampler": SAMPLER, "optimizer": "sgd", "lr": 0.01, "quiet": True, "device": "cuda"} | options
    return sg.Trainer(copy.deepcopy(model), graph, **options)


def outcome(model, graph, epochs=2, **options):
    trainer = trainer_of(model, graph, **options)
    losses = [epoch.loss for epoch in trainer.fit(epochs, eval=False).epochs]
    weights = [one.detach().cpu().float() for one in trainer.model.state_dict().values()]
    return losses, weights + [one.grad.cpu() for one in trainer.model.parameters() if one.grad is not None]


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    for one, other in zip(found[1], expected[1], strict=True):
        assert_close(one, other)


def assert_captured_as_on_the_host(model, graph, gpu=Simulation, **options):
    """Each epoch ends with a short batch. Returns the stand-in."""
    expected = outcome(model, graph, device="cpu", **options)
    with gpu() as simulation:
        assert_same(outcome(model, graph, capture=True, **options), expected)
    assert simulation is None or simulation.graphs[-1].replays > 1
    return simulation


def test_the_reference_step_has_no_wait_and_at_most_80_launches():
    """The stand-in's generator is the host's, so dropout draws the host's masks here."""
    torch.manual_seed(0)
    graph = sg.load("synthetic:products:0.001")
    model = GraphSAGE(graph.num_features, 32, 3, graph.num_classes, dropout=0.5)
    options = {"sampler": Neighbor([15, 10, 5], batch_size=16), "optimizer": "adam", "lr": 0.003}
    host, counts = trainer_of(model, graph, device="cpu", **options), []
    with Simulation() as gpu:
        trainer = trainer_of(model, graph, capture=True, **options)
        for steps in (1, 1, 5):
            gpu.launches.clear(), gpu.waits.clear()
            assert trainer.fit(max_steps=steps, eval=False).loss == pytest.approx(
                host.fit(max_steps=steps, eval=False).loss, rel=1e-4
            )
            counts.append(np.array([len(gpu.launches), gpu.launches.count("graph"), len(gpu.waits)]))
        for ours, theirs in zip(trainer.model.parameters(), host.model.parameters(), strict=True):
            assert_close(ours.grad.cpu(), theirs.grad)
    launches, replays, waits = (counts[2] - counts[1]) / 4
    assert (len(gpu.graphs), replays, waits) == (2, 2, 0)
    assert launches <= 22
    assert launches - replays + sum(len(one.launches) for one in gpu.graphs) <= 80


@pytest.mark.parametrize("kind", [Neighbor, Labor])
def test_a_replay_samples_the_hosts_blocks(kind, simulation, monkeypatch):
    """`test_triton.py` runs this in Triton's interpreter too."""
    samples, sample = [], fixed_shapes.PaddedSampler.sample
    monkeypatch.setattr(fixed_shapes.PaddedSampler, "sample", lambda self: samples.append(sample(self)) or samples[-1])

    class Compares(sg.Callback):
        def on_step_end(self, trainer, step, loss):
            for ours, theirs in zip(samples[-1].blocks, next(batches)._work.sample.blocks, strict=True):
                assert int(ours.real_targets) == len(theirs.targets) < len(ours.targets)
                assert int(ours.indptr[-1]) == len(ours.indices)
                for name in ("indptr", "indices", "targets"):
                    assert getattr(ours, name)[: len(real := getattr(theirs, name))].tolist() == real.tolist()

    model, options = GraphSAGE(20, 32, 2, 4, dropout=0.5), {"sampler": kind([3, 2], batch_size=30)}
    batches = trainer_of(model, awkward(), device="cpu", **options).batches()
    found = outcome(model, awkward(), 1, capture=True, callbacks=[Compares()], **options)
    assert next(batches, None) is None
    assert_same(found, outcome(model, awkward(), 1, device="cpu", **options))


@pytest.mark.parametrize(
    ("kind", "sampler", "most"),
    [(GraphSAGE, Neighbor, (111, 9)), (GraphSAGE, Labor, (120, 9)), (GAT, Neighbor, (282, 10))],  # 276 on torch 2.13
)
def test_the_launches_and_waits_of_an_ordinary_step(kind, sampler, most, simulation):
    graph, counts = sg.load("synthetic:products:0.01"), []
    model = kind(graph.num_features, 256, 3, graph.num_classes, dropout=0.5, **({"heads": 4} if kind is GAT else {}))
    trainer = trainer_of(model, graph, sampler=sampler([15, 10, 5], batch_size=4), optimizer="adam", prefetch=0)
    for steps in (1, 1, 2):
        trainer.fit(max_steps=steps, eval=False)
        counts.append((len(simulation.launches), len(simulation.waits)))
    (of_a_step,) = np.diff(counts, n=2, axis=0)
    assert all(of_a_step > 0)
    assert all(of_a_step <= most)


class Own(nn.Module):
    """With dropout and a norm before any graph layer, a skip connection, and a layer that it never calls."""

    rate = 0.0

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.unused = nn.Linear(20, 8), nn.BatchNorm1d(8, momentum=None), nn.Linear(2, 2)
        self.convs = nn.ModuleList([SAGEConv(8, 8), SAGEConv(8, 4)])

    def forward(self, x, edge_index):
        x = self.norm(self.first(F.dropout(x, Own.rate, self.training)))
        return self.convs[1](x + F.elu(self.convs[0](x, edge_index)), edge_index)


MODELS = {
    "sage with graph-wide layer norm": lambda: GraphSAGE(20, 64, 2, 4, jk="cat", norm="layer_norm"),
    "sage with the maximum": lambda: GraphSAGE(20, 8, 2, 4, aggr="max"),
    "gcn with batch norm": lambda: GCN(20, 32, 2, 4, norm="batch_norm"),
    "gat": lambda: GAT(20, 64, 2, 4, heads=2, edge_dim=1),
    "gatv2": lambda: GAT(20, 8, 2, 4, heads=2, v2=True, norm="graph_norm"),
    "gin": lambda: GIN(20, 8, 2, 4, norm="batch_norm"),
    "sgc": lambda: SGConv(20, 4, 2),
    "own": Own,
}


@each_gpu
@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_layer_trains_as_on_the_host(name, gpu):
    torch.manual_seed(0)
    assert_captured_as_on_the_host(MODELS[name](), awkward(weighted=True), gpu)


OPTIONS = {
    "labor": {"sampler": Labor([3, 2], batch_size=20)},
    "micro-batches": {"accumulate": 2, "class_weights": "balanced"},
    "a schedule and clipping": {"optimizer": "adamw", "scheduler": "cosine", "clip": 0.1, "weight_decay": 0.1},
    "pre-aggregation": {"preaggregate": True},
}


@each_gpu
@pytest.mark.parametrize("name", OPTIONS)
def test_options_work_as_on_the_host(name, gpu):
    torch.manual_seed(0)
    assert_captured_as_on_the_host(GraphSAGE(20, 8, 2, 4), awkward(), gpu, **OPTIONS[name])


@each_gpu
@pytest.mark.parametrize(("kind", "sampler"), [(GCN, Neighbor), (GraphSAGE, Labor)])
def test_a_link_step_leaves_out_its_own_links(kind, sampler, gpu):
    torch.manual_seed(0)
    graph, options = sg.load(learnable(100), task="link"), {"sampler": sampler([3, 2], batch_size=90), "decoder": "mlp"}
    assert_captured_as_on_the_host(kind(8, 8, 2), graph, gpu, **options)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_lower_precision_is_as_without_capture(precision, simulation):
    model = GraphSAGE(20, 8, 2, 4, dropout=0.3)
    found, expected = (outcome(model, awkward(), precision=precision, capture=one) for one in (True, False))
    assert found[0] == pytest.approx(expected[0], rel=0.01)
    assert simulation.graphs[-1].replays > 1


@pytest.fixture
def rewinds(monkeypatch):
    """The blocks get no margin, so that batches outgrow them. It lists the steps that were gone back to."""
    monkeypatch.setattr(fixed_shapes, "room_for", lambda count, seeds: count + 1)
    places, go_back = [], rewind.Rewind.go_back_if_outgrown
    monkeypatch.setattr(
        rewind.Rewind, "go_back_if_outgrown", lambda self: (place := go_back(self), place and places.append(place))[0]
    )
    return places


class Losses(sg.Callback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, trainer, step, loss):
        self.seen.append(loss)


@pytest.mark.parametrize("reads_each_loss", [False, True])
def test_steps_that_outgrow_their_blocks_are_taken_again(reads_each_loss, rewinds):
    torch.manual_seed(0)
    model, callbacks = GCN(8, 8, 2, 4, norm="batch_norm", dropout=0.2, bias=False), [Losses(), Losses()]
    options = {"sampler": Neighbor([3, 2], batch_size=40), "optimizer": "adam", "scheduler": "cosine"}
    expected = outcome(model, learnable(), 3, device="cpu", callbacks=callbacks[:1], **options)
    with Simulation():
        found = outcome(model, learnable(), 3, capture=True, callbacks=callbacks[1:] * reads_each_loss, **options)
    assert rewinds
    assert_same(found, expected)
    assert callbacks[1].seen == pytest.approx(callbacks[0].seen * reads_each_loss, rel=1e-4)


def test_a_weight_of_the_loss_goes_back_with_the_models(rewinds):
    def temperature_after(device, **options):
        torch.manual_seed(0)
        temperature = torch.ones((), device=device, requires_grad=True)
        outcome(
            GraphSAGE(8, 8, 2, 4),
            learnable(),
            1,
            device=device,
            loss=lambda out, y: F.cross_entropy(out * temperature, y),
            optimizer=lambda parameters: torch.optim.SGD([*parameters, temperature], lr=0.1),
            lr=TrainerOptions.lr,
            **options,
        )
        return temperature.item()

    expected = temperature_after("cpu")
    with Simulation():
        assert temperature_after("cuda", capture=True) == pytest.approx(expected, rel=1e-4)
    assert rewinds


def test_a_failure_leaves_no_outgrown_step_in_the_weights(rewinds, simulation):
    calls = iter(range(100))

    def loss(out, y):
        if next(calls) == 10:
            raise KeyboardInterrupt
        return F.cross_entropy(out, y)

    model = GraphSAGE(8, 8, 2, 4)
    trainer = trainer_of(model, learnable(), capture=True, loss=loss)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(1, eval=False)
    assert (rewinds, trainer.result.steps) == ([(0, 0, 0)], 0)
    for ours, before in zip(trainer.model.parameters(), model.parameters(), strict=True):
        assert torch.equal(ours.cpu(), before)


class Fails(sg.Callback):
    def on_step_end(self, trainer, step, loss):
        if step == 3:
            raise KeyboardInterrupt


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, simulation):
    model, options = GraphSAGE(20, 8, 2, 4, dropout=0.5), {"capture": True, "optimizer": "adam"}
    expected = outcome(model, awkward(), **options)
    with pytest.raises(KeyboardInterrupt):
        outcome(model, awkward(), checkpoint=tmp_path, checkpoint_steps=2, callbacks=[Fails()], **options)
    assert_same(outcome(model, awkward(), checkpoint=tmp_path, resume=True, **options), expected)


class Meddles(sg.Callback):
    def on_step_end(self, trainer, step, loss):
        Own.rate = 0.4 if 2 <= step < 8 else 0.0  # the model does not hold this one
        if step == 4:
            trainer.model.convs[0].requires_grad_(False)
        if step == 5:
            trainer.model.norm.eval()
        if step == 6:
            trainer.model.first.weight = nn.Parameter(2 * trainer.model.first.weight.detach())


def test_a_steady_model_is_looked_at_once_an_epoch(monkeypatch, simulation):
    monkeypatch.setattr(capture, "_WATCHED_STEPS", 2)
    trainer = trainer_of(GraphSAGE(8, 8, 2, 4), learnable(), capture=True)
    trainer.fit(1, eval=False)
    with mock.patch.object(compiling, "departure", wraps=compiling.departure) as follows:
        assert trainer.fit(2, eval=False).steps == 24
    assert follows.call_count == 2


@pytest.mark.parametrize("watched_steps", [0, 32])
def test_what_a_callback_changes_is_recorded_anew(watched_steps, monkeypatch):
    monkeypatch.setattr(capture, "_WATCHED_STEPS", watched_steps)
    monkeypatch.setattr(Own, "rate", 0.0)
    torch.manual_seed(0)
    gpu = assert_captured_as_on_the_host(Own(), awkward(), callbacks=[Meddles()])
    assert len(gpu.graphs) == 2 * 5


class Noisy(GraphSAGE):
    def forward(self, x, edge_index):
        return super().forward(x + torch.rand_like(x), edge_index) + torch.rand_like(x[:, :4])


def with_hook():
    model = GraphSAGE(20, 8, 2, 4)
    model.act.register_forward_hook(lambda *_: None)
    return model


class Anneals(sg.Callback):
    def on_step_end(self, trainer, step, loss):
        trainer.model.dropout.p = 1 / (1 + step)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (None, {"device": "cpu"}, "this run is on cpu"),
        (None, {"placement": "cached"}, "not all on the device"),
        (None, {"sampler": Neighbor([3, -1], batch_size=20)}, "have no fixed shape"),
        (None, {"sampler": "random-nodes"}, "have no fixed shape"),
        (None, {"node_embeddings": {"nodes": 4}}, "node_embeddings"),
        (None, {"callbacks": [Anneals()], "sampler": Neighbor([3, 2], batch_size=12)}, "change too often"),
        (with_hook, {}, "has hooks"),
        (lambda: Gine(0), {}, "edge features"),
        (lambda: Noisy(20, 8, 2, 4), {}, "the output differs from the ordinary step's"),
    ],
)
def test_what_cannot_be_captured_warns_once_and_trains_as_usual(model, options, reason, simulation):
    model = model() if model else GraphSAGE(24 if "node_embeddings" in options else 20, 8, 2, 4, dropout=0.1)
    graph = graph_with("edge_attr") if isinstance(model, Gine) else awkward()
    with pytest.warns(sg.errors.ScaleGNNWarning, match=reason) as caught:
        found = outcome(model, graph, capture=True, **options)
    assert sum("`capture` is off" in str(one.message) for one in caught) == 1
    assert_same(found, outcome(model, graph, **options))


def assert_falls_back(reason):
    model = GraphSAGE(20, 8, 2, 4, dropout=0.5)
    expected = outcome(model, awkward(), device="cpu")
    with Simulation(), pytest.warns(sg.errors.ScaleGNNWarning, match=reason):
        assert_same(outcome(model, awkward(), capture=True), expected)


def test_graphs_that_do_not_fit_in_memory_give_way(monkeypatch):
    monkeypatch.setattr(replay.RecordedPass, "_record", mock.Mock(side_effect=torch.OutOfMemoryError("out of memory")))
    assert_falls_back("do not fit in memory")


def test_without_triton_it_gives_way(monkeypatch):
    monkeypatch.setenv("SCALEGNN_TRITON", "0")
    with Simulation(), pytest.warns(sg.errors.ScaleGNNWarning, match="needs Triton's kernels"):
        outcome(GraphSAGE(20, 8, 2, 4), awkward(), capture=True)


def test_a_sampling_key_that_is_frozen_is_caught(monkeypatch):
    load = fixed_shapes.PaddedSampler.load

    def keys_on_the_host(sampler, sample):
        load(sampler, sample)
        sampler._keys = [sampler._schedule.key_of(sample.epoch, sample.step, hop) for hop in range(2)]

    monkeypatch.setattr(fixed_shapes.PaddedSampler, "load", keys_on_the_host)
    assert_falls_back("the output differs")


def test_a_dropout_key_that_is_drawn_on_the_host_is_caught(monkeypatch):
    randint = torch.randint

    def on_the_host(*arguments, device=None, **others):
        drawn = randint(*arguments, **others)
        return drawn if device is None else torch.full((), int(drawn), device=device)

    monkeypatch.setattr(torch, "randint", on_the_host)
    assert_falls_back("the output differs")


@pytest.mark.parametrize(("is_rehearsed", "error"), [(True, "synchronizing"), (False, "stream is capturing")])
def test_a_wait_is_caught(is_rehearsed, error, monkeypatch):
    padded_pass = capture._padded_pass
    monkeypatch.setattr(capture, "_padded_pass", lambda *all: (int(all[-1]), padded_pass(*all))[1])
    if not is_rehearsed:
        monkeypatch.setattr(replay, "_refusing_waits", nullcontext)
    assert_falls_back(f"cannot be recorded.*{error}")


def test_a_norm_that_counts_the_padding_is_caught(monkeypatch, simulation):
    monkeypatch.setattr("scalegnn.algorithms.program.over_real_rows", lambda step, rows: step)
    with pytest.warns(sg.errors.ScaleGNNWarning, match="differs from the ordinary step's"):
        outcome(GCN(20, 8, 2, 4, norm="batch_norm"), awkward(), capture=True, precision="bf16")


def test_the_stand_in_replays_what_was_launched_and_no_python(simulation):
    x, graph, factor = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph(), torch.tensor(2.0)
    with torch.cuda.graph(graph):
        y = x.add_(1) * factor
    assert x.tolist() == [1, 1]
    assert y.isnan().all()
    factor.fill_(5)
    graph.replay(), graph.replay()
    assert (x.tolist(), y.tolist(), graph.launches) == ([3, 3], [6, 6], ["add_", "mul"])


def test_the_stand_in_catches_a_replay_on_freed_memory():
    with pytest.raises(DeviceFault, match="ones, which has been freed"), Simulation():  # noqa: PT012
        x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x = x * 2
        graph.replay()
