"""The same losses on any number of ranks, after a kill, on a device and from a store."""

import json
import signal

import pytest
import torch
from torch_geometric.nn import GCN

import scalegnn as sg
from scalegnn.sampling import Full, Labor, Neighbor
from tests.distributed.conftest import ROOT, torchrun  # noqa: F401
from tests.hardware.conftest import on_device, simulation  # noqa: F401
from tests.links import ranks_job
from tests.links.graphs import Losses, communities, encoder, losses_of, shop
from tests.processes import python


def test_one_two_and_three_ranks_agree(torchrun, tmp_path):  # noqa: F811
    expected = {name: pytest.approx(found, rel=2e-4, abs=1e-6) for name, found in ranks_job.findings().items()}
    for ranks in (2, 3):
        torchrun.run(ranks, "tests.links.ranks_job", tmp_path)
        assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)] == [expected] * ranks


def test_a_killed_run_resumes_with_the_same_losses(tmp_path):
    losses, scores = ranks_job.resumable(tmp_path / "unbroken")
    assert python("-m", "tests.links.ranks_job", tmp_path / "broken", 19, cwd=ROOT).returncode == -signal.SIGKILL
    assert ranks_job.resumable(tmp_path / "broken") == (losses[16:], scores)


@pytest.mark.parametrize("other", [{"negatives": 3}, {"exclude_edges": False}, {"split": {"test": [[0], [199]]}}])
def test_a_checkpoint_knows_its_links_and_their_settings(other, tmp_path):
    def fit(split=None, **options):
        graph = sg.load(
            communities(), task="link", split={"valid": [[0], [198]]} if split is None else {"valid": split["test"]}
        )
        sg.Trainer(encoder(), graph, checkpoint=tmp_path, resume=True, quiet=True, **options).fit(max_steps=1)

    fit()
    with pytest.raises(sg.ScaleGNNError, match="has another"):
        fit(**other)


@pytest.mark.parametrize("placement", ["device", "cached"])
@pytest.mark.parametrize(
    "options",
    [
        {"sampler": Neighbor([3, 3], batch_size=64), "decoder": "mlp"},
        {"sampler": Labor([3, 3], batch_size=64), "loss": "softmax", "decoder": "cosine"},
        {"sampler": Full(), "loss": "bpr", "node_embeddings": 10},
    ],
    ids=["neighbor", "labor", "full"],
)
def test_a_device_agrees_with_the_host(options, placement, on_device):  # noqa: F811
    graph, found = sg.load(shop() if "node_embeddings" in options else communities(), task="link"), []
    for where in ({"device": "cpu", "quiet": True}, on_device | {"placement": placement}):
        trainer = sg.Trainer(encoder(GCN), graph, callbacks=[losses := Losses()], **options, **where)
        result = trainer.fit(max_steps=5)
        scores = trainer.predict(graph.splits["test"]), trainer.recommend([0, 7], k=5)[1]
        found.append([torch.tensor([*losses.seen, result.epochs[-1].valid_metrics["loss"]]), *scores])
    torch.testing.assert_close(*found, rtol=2e-3, atol=1e-4)


def test_a_graph_in_an_object_store_trains_as_a_local_one(s3):
    graph = sg.load(communities(), task="link")
    graph.save(s3.url)
    sg.load(communities()).save(f"{s3.url}-whole")
    for remote in (sg.load(s3.url), sg.load(f"{s3.url}-whole", task="link")):
        assert losses_of(encoder(), remote) == losses_of(encoder(), graph)


def test_a_graph_in_redis_trains_as_a_local_one(redis_server):
    data = communities(2000)
    data.x = data.x.repeat(1, 20)
    graph, sampler = sg.load(data, task="link"), Neighbor([3, 3], batch_size=32)
    graph.save(url := redis_server.url("links"))
    expected = losses_of(encoder(inputs=200), graph, sampler=sampler)
    assert losses_of(encoder(inputs=200), sg.load(url, cache_size="600KiB"), sampler=sampler) == pytest.approx(expected)


def test_a_streamed_graph_is_refused():
    graph = sg.load("synthetic:products:0.01", task="link", cache_size="12MiB")
    with pytest.raises(sg.ScaleGNNError, match="does not go with a link task"):
        sg.Trainer(encoder(inputs=100), graph)
