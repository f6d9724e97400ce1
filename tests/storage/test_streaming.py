import re
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.nn import GAT, GCN, GIN, MLP, GraphSAGE, LabelPropagation, SGConv, TAGConv

import scalegnn as sg
from scalegnn.errors import BudgetError, DataError, OptionError, OutageError, StorageError
from scalegnn.graph.arrays import describe_array
from scalegnn.hardware.workspace import Workspace
from scalegnn.public_graph import data_of
from scalegnn.sampling import Cluster, Labor, Neighbor, Shadow
from scalegnn.storage import remote
from scalegnn.storage.chunks import ChunkedArray
from scalegnn.storage.stores import FolderStore
from tests.graphs import sage_trainer
from tests.storage.graphs import bytes_in, communities, losses, objects

pytestmark = pytest.mark.filterwarnings("ignore:.*a batch draws on only")
CACHE = 400_000  # of 830,000


@pytest.fixture
def ordered(tmp_path):
    return sg.sampling.reorder(sg.load(communities()), tmp_path / "ordered", parts=40)


def streamed(tmp_path, data=None, size=CACHE, **options):
    graph = sg.load(data or communities(), **options)
    sg.sampling.reorder(graph, tmp_path / "graph", parts=40)
    found = sg.load(tmp_path / "graph", cache_size=size)
    assert data_of(found).why_streamed
    return found, graph.to_pyg()


def test_a_chunked_array_reads_as_an_array_does(tmp_path):
    array = np.arange(3000, dtype=np.int32).reshape(1000, 3)
    array.tofile(tmp_path / "a.bin")
    chunked = ChunkedArray(FolderStore(tmp_path), describe_array("a.bin", array), tmp_path / "kept", 4)

    @given(st.lists(st.integers(0, 999), max_size=40))
    def check(numbers):
        rows = np.array(numbers, np.int64)
        assert np.array_equal(chunked[rows], array[rows])
        assert np.array_equal(chunked[len(rows) : 900], array[len(rows) : 900])
        runs = np.sort(rows)[: len(rows) // 2 * 2].reshape(-1, 2)
        expected = np.concatenate([array[:0], *(array[start:stop] for start, stop in runs)])
        chunked.read_runs(runs, out := np.empty_like(expected))
        assert np.array_equal(out, expected)

    check()
    assert len(list(tmp_path.glob("kept.*"))) == 4


def test_an_epoch_has_each_seed_once_reads_each_chunk_about_once_and_learns(s3, ordered, tmp_path):
    ordered.save(s3.url)
    graph = sg.load(s3.url, cache_dir=tmp_path / "cache", cache_size=CACHE)
    _, result, trainer = losses(graph, 4, lr=0.01)
    facts = result.config["sampler"]["facts"]
    assert facts["windows"] > 4
    assert facts["resident_nodes"] > 10
    assert all(0.7 < epoch.storage["fetched_bytes"] / data_of(ordered).nbytes < 1.3 for epoch in result.epochs)
    assert result.valid > losses(ordered, 4, lr=0.01)[1].valid - 0.03 > 0.85
    assert bytes_in(tmp_path / "cache") + facts["buffer_bytes"] <= CACHE + 1000
    one, other = (list(trainer.batches()) for _ in range(2))
    assert len(one) == len(other) == 12
    assert sorted(torch.cat([batch.seeds for batch in one]).tolist()) == sorted(graph.splits["train"].tolist())
    assert all(torch.equal(batch.y, communities().y[batch.seeds]) for batch in one[::5])
    assert not torch.equal(one[0].seeds, other[0].seeds)


@pytest.mark.parametrize(
    ("kind", "feature_format", "weighted"),
    [(GraphSAGE, "fp32", False), (GCN, "int8", True), (GAT, "fp16", False), (GIN, "sparse", False)],
)
@pytest.mark.filterwarnings("ignore:This model sums")
def test_inference_is_exact_and_batches_are_where_no_edge_is_lost(tmp_path, kind, feature_format, weighted):
    data = communities(weighted=weighted)
    graph, plain = streamed(
        tmp_path, data, 700_000 if feature_format == "sparse" else 350_000, feature_format=feature_format
    )
    model = kind(32, 16, 2, 4).eval()
    trainer = sg.Trainer(model, graph, sampler=Neighbor([-1, -1], batch_size=300), quiet=True)
    expected = model(plain.x, plain.edge_index, edge_weight=plain.edge_weight).detach()
    torch.testing.assert_close(trainer.predict(), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(trainer.predict([7, 3, 7]), expected[[7, 3, 7]], atol=1e-4, rtol=1e-4)

    one_layer = kind(32, 4, 1).eval()
    trainer = sg.Trainer(one_layer, graph, sampler=Neighbor([-1], batch_size=300), quiet=True)
    expected, compared = one_layer(plain.x, plain.edge_index, edge_weight=plain.edge_weight).detach(), 0
    for batch in trainer.batches():
        sample = batch._work.sample
        whole = torch.from_numpy(sample.window.in_graph(sample.blocks[0]).scale == 1)
        torch.testing.assert_close(trainer.forward(batch)[whole], expected[batch.seeds[whole]], atol=1e-4, rtol=1e-4)
        compared += int(whole.sum())
    assert compared > 1000


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda: GCN(32, 16, 2, 4), {"sampler": Labor([5, 5], batch_size=200), "accumulate": 3}),
        (lambda: GCN(32, 16, 2, 4), {"sampler": Cluster(parts_per_batch=2), "accumulate": 2}),
        (lambda: GraphSAGE(32, 16, 2, 4), {"sampler": Shadow([4], batch_size=200), "representation": "coo"}),
        (lambda: GraphSAGE(32, 16, 2, 4, project=True), {"placement": "cached"}),
        (lambda: TAGConv(32, 4, 2), {}),
        (lambda: MLP([32, 16, 4]), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*predictions are sampled")
def test_other_samplers_and_models_train(tmp_path, model, options):
    trainer = sg.Trainer(model(), streamed(tmp_path)[0], lr=0.02, quiet=True, **options)
    assert trainer.fit(5).valid > (0.45 if isinstance(trainer.model, MLP) else 0.75)


def test_what_needs_the_whole_graph_is_refused_with_the_reason(tmp_path):
    graph = streamed(tmp_path)[0]
    for attempt in (
        lambda: sg.Trainer(SGConv(32, 4, 2), graph),
        lambda: sg.Trainer(LabelPropagation(3, 0.9), graph),
        lambda: sage_trainer(graph, preaggregate=True),
        lambda: sage_trainer(graph, correct_and_smooth=True),
        lambda: sage_trainer(graph, placement="device"),
        lambda: sage_trainer(graph, sampler="full"),
        lambda: sage_trainer(graph, sampler="saint"),
        lambda: sage_trainer(graph, sampler=Cluster(7)),
        lambda: graph.save(tmp_path / "copy"),
        graph.to_pyg,
    ):
        with pytest.raises((BudgetError, OptionError), match=r"its cache holds.*cache_size"):
            attempt()
    with pytest.raises(BudgetError, match="too small"):
        sg.load(tmp_path / "graph", cache_size=50_000)
    assert sg.plan(graph, GraphSAGE(32, 16, 2, 4)).fits


def test_activations_that_have_no_room_are_sampled_aloud(tmp_path, monkeypatch):
    _, _, trainer = losses(streamed(tmp_path)[0], 4, lr=0.01)
    exact = trainer.predict()
    monkeypatch.setattr(Workspace, "fits", lambda self, size: False)
    with pytest.warns(sg.ScaleGNNWarning, match="predictions are sampled"):
        sampled = trainer.predict()
    assert not torch.equal(sampled, exact)
    assert (sampled.argmax(1) == exact.argmax(1)).float().mean() > 0.9


def test_a_local_graph_is_ordered_and_a_remote_one_that_is_not_warns(s3):
    local = sg.load(communities(), cache_size=CACHE)
    with pytest.warns(sg.ScaleGNNWarning, match="draws on only"):
        assert sage_trainer(local)._run.schedule.facts["edges_in_window"] > 0.5
    sg.load(communities()).save(s3.url)
    with pytest.warns(sg.ScaleGNNWarning, match="stores it by partition"):
        assert losses(sg.load(s3.url, cache_size=CACHE), 1)[1].steps == 12


def test_a_larger_cache_keeps_chunks_on_the_disk(s3, ordered, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_MOST_BUFFER_BYTES", 250_000)
    ordered.save(s3.url)
    settings = {"cache_dir": tmp_path / "cache", "cache_size": 700_000}
    expected, result, _ = losses(sg.load(s3.url, **settings))
    assert 0.3 < result.epochs[1].storage["disk_hit_rate"] < 0.6
    assert bytes_in(tmp_path / "cache") <= 451_000
    next((tmp_path / "cache").glob("*/indices.3")).write_bytes(bytes(1024))
    assert losses(sg.load(s3.url, **settings))[0] == expected


def test_the_server_is_killed_in_mid_epoch(s3, s3_server, ordered):
    ordered.save(s3.url)
    expected, restart = losses(sg.load(s3.url, cache_size=CACHE))[0], threading.Timer(1, s3_server.start)

    def kill(step):
        if step == 3:
            s3_server.kill()
            restart.start()

    try:
        found, result, _ = losses(sg.load(s3.url, cache_size=CACHE), at_step=kill)
    finally:
        restart.join()
    assert found == expected
    assert result.storage["retries"] > 3


@pytest.mark.parametrize("has_folder", [True, False])
def test_a_longer_outage_leaves_a_checkpoint(s3, ordered, tmp_path, has_folder):
    ordered.save(s3.url)
    settings = {"cache_size": CACHE, "retry_seconds": 0.3}
    expected = losses(sg.load(s3.url, **settings))[0]
    with pytest.raises(OutageError, match="has not answered") as caught:
        losses(
            sg.load(s3.url, **settings),
            at_step=lambda step: setattr(s3, "is_down", step >= 14),
            **{"checkpoint": tmp_path / "kept"} if has_folder else {},
        )
    step, folder = re.search(r"Step (\d+) has a checkpoint in (.*)\. Set", str(caught.value)).groups()
    s3.is_down = False
    assert losses(sg.load(s3.url, **settings), checkpoint=folder, resume=True)[0] == expected[int(step) :] != []
    with pytest.raises(OptionError, match="buffer of parts"):
        losses(sg.load(s3.url, cache_size=2 * CACHE), checkpoint=folder, resume=True)


@pytest.mark.parametrize("whole", [True, False])
def test_an_object_that_changes_in_mid_run_is_named(s3, ordered, whole):
    ordered.save(s3.url)
    name, size = next(item for item in objects(s3).items() if item[0].startswith("features"))

    def change(step):
        if step == 2 and whole:
            sg.load(communities(3600)).save(s3.url)
        elif step == 2:
            s3.bucket.put(f"{s3.prefix}/{name}", bytes(size))

    with pytest.raises((DataError, StorageError), match=f"{s3.url}/(features|indices).*replaced"):
        losses(sg.load(s3.url, cache_size=CACHE), at_step=change)
