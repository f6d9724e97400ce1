"""The device path against the host's."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.nn import GAT, GCN, GIN, MLP, GraphSAGE, SGConv

import scalegnn as sg
from scalegnn.algorithms import SIGN, ResidualGNN
from scalegnn.graph.items import NodeItems
from scalegnn.graph.topology import Topology
from scalegnn.hardware import features, link, placement
from scalegnn.kernels.index_ops import is_tensor, to_host
from scalegnn.public_graph import data_of
from scalegnn.sampling import Cluster, Full, Labor, Neighbor, RandomNodes, Saint, Shadow
from scalegnn.sampling.protocol import Request
from scalegnn.training import settling
from tests.graphs import awkward, learnable, sage_trainer
from tests.oracles import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:This model sums")


class Own(GCN):
    pass


MODELS = {
    "sage": (lambda: GraphSAGE(20, 8, 2, 4), {}),
    "sage-wide": (lambda: GraphSAGE(20, 64, 2, 4, jk="cat", norm="layer_norm"), {}),
    "sage-max": (lambda: GraphSAGE(20, 8, 2, 4, aggr="max"), {}),
    "preaggregated": (lambda: GraphSAGE(20, 8, 2, 4), {"preaggregate": True}),
    "gcn": (lambda: GCN(20, 32, 2, 4, norm="batch_norm"), {}),
    "gcn-coo": (lambda: GCN(20, 8, 2, 4), {"representation": "coo"}),
    "gcn-dense": (lambda: GCN(20, 8, 2, 4), {"representation": "dense"}),
    "gat": (lambda: GAT(20, 64, 2, 4, heads=2, edge_dim=1), {}),
    "gatv2": (lambda: ResidualGNN(20, 8, 2, 4, conv="gatv2", heads=2, dropout=0), {}),
    "gin": (lambda: GIN(20, 8, 2, 4), {}),
    "mlp": (lambda: MLP([20, 8, 4]), {"correct_and_smooth": True}),
    "sgc": (lambda: SGConv(20, 4, 2), {}),
    "sign": (lambda: SIGN(20, 8, 4, hops=2, dropout=0), {}),
    "own": (lambda: Own(20, 8, 2, 4), {}),
}
SAMPLERS = [
    Neighbor([3, 2], batch_size=30),
    Neighbor([3, 2], batch_size=30, weighted=True),
    Labor([3, 2], batch_size=30),
    Shadow([2], batch_size=30),
    Cluster(6, parts_per_batch=2),
    Saint(budget=15, steps=3, coverage=5),
    RandomNodes(2),
    Full(),
]


@pytest.fixture(params=["device", "cached"])
def placed(request, on_device, monkeypatch):
    """Under "cached", a third of the rows are, and inference's activations have no room on the device."""
    if request.param == "cached":
        checked, matrices = settling.checked, placement.DevicePlacement.matrices
        monkeypatch.setattr(settling, "checked", lambda fitted: replace(checked(fitted), cached_rows=40))

        def crowded(self, space, *shape):
            space.is_frugal = True
            return matrices(self, space, *shape)

        monkeypatch.setattr(placement.DevicePlacement, "matrices", crowded)
    monkeypatch.setattr(link, "_PIECE_BYTES", 2000)
    monkeypatch.setattr(features, "_PIECE_BYTES", 2000)
    monkeypatch.setattr(placement.DevicePlacement, "chunk_bytes", lambda self, space: 100_000)
    return on_device | {"placement": request.param}


def assert_trains_as_on_the_host(model, graph, placed, **options):
    """Equal losses at the later steps need equal batches and equal gradients before them."""
    options |= {"optimizer": "sgd", "lr": 0.001}
    host = sg.Trainer(copy.deepcopy(model), graph, device="cpu", quiet=True, **options)
    device = sg.Trainer(model, graph, **options | placed)
    theirs, ours = (one.fit(2, eval=False) for one in (host, device))
    assert ours.config["setup"]["placement"] == placed["placement"]
    assert [epoch.loss for epoch in ours.epochs] == pytest.approx([epoch.loss for epoch in theirs.epochs], rel=1e-4)
    for one, other in zip(device.model.parameters(), host.model.parameters(), strict=True):
        assert (one.grad is None) == (other.grad is None)
        if one.grad is not None:
            assert_close(one.grad.cpu(), other.grad)
    assert_close(device.predict().exp().clamp(max=9), host.predict().exp().clamp(max=9))
    assert_close(device.predict(some := [len(host.predict()) - 1, 4]), device.predict()[some])
    return device


@pytest.mark.parametrize("name", MODELS)
def test_every_model(name, placed):
    model, options = MODELS[name]
    assert_trains_as_on_the_host(model(), awkward(weighted=True), placed, sampler=SAMPLERS[0], **options)


@pytest.mark.parametrize("sampler", SAMPLERS[1:], ids=repr)
@pytest.mark.parametrize("kind", [GCN, GraphSAGE, Own])
def test_every_sampler(kind, sampler, placed):
    parts = 2 if kind is GraphSAGE else 1
    assert_trains_as_on_the_host(kind(20, 8, 2, 4), awkward(weighted=True), placed, sampler=sampler, accumulate=parts)


@pytest.mark.parametrize("name", ["fp16", "bf16", "int8", "sparse"])
def test_every_feature_format(name, placed):
    graph = sg.load(awkward(), feature_format=name)
    assert_trains_as_on_the_host(GraphSAGE(20, 64, 2, 4), graph, placed, sampler=SAMPLERS[0])


@pytest.mark.parametrize("task", ["weights", "multilabel", "regression"])
def test_every_task_and_a_saved_run(task, placed, tmp_path):
    data, options = awkward(), {} if task == "regression" else {"class_weights": "balanced"}
    if task != "weights":
        data.y = torch.rand(120, 4).round(decimals=0 if task == "multilabel" else 2)
        data.y[::3, 1] = torch.nan
    trainer = assert_trains_as_on_the_host(GCN(20, 8, 2, 4), data, placed, sampler=SAMPLERS[0], **options)
    assert trainer.fit(2).valid == pytest.approx(trainer.evaluate("valid")[trainer.result.metric], abs=1e-5)
    assert trainer.evaluate(fanout=[-1, -1]) == pytest.approx(trainer.evaluate(), abs=1e-4)
    trainer.save(tmp_path / "run")
    assert trainer.result.config["model"]["options"]["model"] == "gcn"


@pytest.mark.parametrize("sampler", [SAMPLERS[0], SAMPLERS[2], SAMPLERS[4], SAMPLERS[6], SAMPLERS[7]], ids=repr)
def test_batches_are_sampled_on_the_device_and_are_the_hosts(sampler, on_device):
    ours = sage_trainer(awkward(), sampler=sampler, placement="device", **on_device)
    for one, other in zip(
        ours.batches(), sage_trainer(awkward(), sampler=sampler, device="cpu").batches(), strict=True
    ):
        for mine, theirs in zip(one._work.sample.blocks, other._work.sample.blocks, strict=True):
            assert is_tensor(mine.indices) or ours.device.type == "mps"
            for name in ("indptr", "indices", "targets"):
                assert np.array_equal(to_host(getattr(mine, name)), getattr(theirs, name))


def test_the_cache_holds_the_hottest_rows_and_only_misses_travel(on_device):
    data = learnable(2000)
    data.edge_index[0, ::2] = torch.randint(100, (data.num_edges // 2,)) * 20  # half of all edges start at 100 nodes
    data.x = torch.arange(2000.0)[:, None].repeat(1, 8)
    graph, device = sg.load(data), sage_trainer(data, **on_device).device
    placed = placement.DevicePlacement(data_of(graph).topology, device, "cached", 100)
    source, ids = placed.source(data_of(graph).features), data.edge_index[0].numpy()
    before = placed.link.sent_bytes
    assert torch.equal(source.read(ids).cpu(), data.x[ids])
    assert source.hits == np.count_nonzero(ids % 20 == 0) > len(ids) / 2
    assert placed.link.sent_bytes - before == source.misses * (32 + 8) + 4 * len(ids)


def test_the_plan_places_by_what_fits(simulation):
    data = learnable(20_000)
    data.x = torch.randn(20_000, 512)  # 39 MiB

    def setup(budget, prefetch=0):
        trainer = sage_trainer(data, device_memory=budget, prefetch=prefetch, batch_size=128)
        return trainer._run.setup.placement, trainer._run.setup.cached_rows, trainer._run.setup.accumulate

    assert setup("1GiB") == ("device", 0, 1)
    kind, rows, parts = setup("45MiB")
    assert (kind, parts) == ("cached", 1)
    assert 0 < rows < 20_000
    # A step reads 5 MiB of features. Those of the steps that are fetched ahead need room too.
    assert setup("45MiB", prefetch=2)[::2] == ("cached", 2)
    assert setup("12MiB")[2] > 1
    with pytest.raises(sg.ScaleGNNError, match=r"at least \d+MiB of device memory.*raise `device_memory`"):
        setup("100KiB")


@pytest.mark.parametrize("name", ["sage", "preaggregated", "gcn", "gat", "gatv2", "gin", "sign"])
@pytest.mark.parametrize("where", ["device", "cached"])
def test_no_step_waits_for_the_device(name, where, simulation):
    """Sampling waits for sizes, but only for the side stream, and on a thread of its own."""
    (model, options), sampler = MODELS[name], Neighbor([3, 2], batch_size=8)
    options = options | {"clip": 1.0, "class_weights": "balanced", "quiet": True}
    trainer, waits = sg.Trainer(model(), awkward(weighted=True), sampler=sampler, placement=where, **options), []
    for steps in (1, 2, 6):
        simulation.waits.clear()
        trainer.fit(max_steps=steps, eval=False)
        waits.append([wait.name for wait in simulation.waits if wait.stream.is_default])
    assert waits[1] == waits[2] != []


def test_a_callback_still_gets_each_loss_in_its_turn(on_device):
    class Watch(sg.Callback):
        def on_step_end(self, trainer, step, loss):
            seen.append(step)
            if step == 3:
                trainer.stop()

    seen = []
    assert sage_trainer(learnable(), placement="device", callbacks=[Watch()], **on_device).fit(5).steps == 3
    assert seen == [1, 2, 3]


def test_a_loss_that_is_read_late_still_names_its_step(on_device):
    calls = iter(range(100))

    def loss(out, y):
        return out.sum() * (torch.nan if next(calls) == 1 else 0)

    with pytest.raises(sg.ScaleGNNError, match="became nan at step 2"):
        sage_trainer(learnable(), loss=loss, placement="device", **on_device).fit(1)


@pytest.mark.parametrize("name", ["sage", "gcn", "gat", "gatv2", "gin", "sign", "own"])
@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
@pytest.mark.parametrize("where", ["host", "device", "cuda"])
def test_lower_precision_is_near_fp32(name, precision, where, monkeypatch):
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a cuda device")
    options = {"device": "cuda"} if where == "cuda" else {"device": "cpu", "placement": where}
    if where != "cuda":  # any CPU can do this arithmetic, if slowly, so autocast and loss scaling run here too
        monkeypatch.setattr("scalegnn.hardware.precision.precisions_of", lambda *_: ("fp32", precision))
    elif precision != "fp16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")
    model = MODELS[name][0]()
    settings = {"sampler": SAMPLERS[0], "optimizer": "sgd", "lr": 0.001, "clip": 1.0, "quiet": True, **options}
    exact, low = (
        sg.Trainer(copy.deepcopy(model), awkward(), precision=one, **settings).fit(3) for one in ("fp32", precision)
    )
    assert low.loss == pytest.approx(exact.loss, rel=0.03)
    assert low.loss != exact.loss or precision == "tf32"


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_blocks_that_are_sampled_on_the_device_have_the_hosts_edge_ids(sampler, on_device):
    graph = data_of(sg.load(awkward(weighted=True)))
    items = NodeItems(graph, np.sort(graph.splits[0]["train"]))
    request = Request(graph=graph, items=items, layers=2, hops=2, seed=0, edge_ids=True)
    host, device = sampler.schedule(request), sampler.schedule(request)
    arrays = {name: torch.tensor(array).to(on_device["device"]) for name, array in graph.topology.arrays.items()}
    device.move_to(Topology(**arrays))
    (theirs,), (ours,) = (next(one.epoch(0)) for one in (host, device))
    for one, other in zip(ours.blocks, theirs.blocks, strict=True):
        assert is_tensor(one.edge_ids) == is_tensor(one.indices)
        assert np.array_equal(to_host(one.edge_ids), other.edge_ids)
        assert np.array_equal(graph.topology.weights[other.edge_ids], other.weights)
