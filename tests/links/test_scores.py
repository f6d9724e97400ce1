"""Metrics against ogb and scikit-learn, and recommendations against a ranking of all scores."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import ndcg_score, roc_auc_score
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import to_hetero
from torch_geometric.utils import to_dense_adj

import scalegnn as sg
from scalegnn.hardware.memory import PeakMemory, resident_bytes
from scalegnn.tasks import ranking, scorers
from tests.links.graphs import RATES, REVERSE, as_set, communities, encoder, shop
from tests.links.ogb_files import by_ogb


class Rounded(nn.Module):
    """It makes many ties, or with a factor of 0 nothing else."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, sources, targets):
        return ((sources * targets).sum(1) * self.factor).round()


@pytest.fixture
def _small_chunks(monkeypatch):
    monkeypatch.setattr(scorers, "_CHUNK_BYTES", 20_000)
    monkeypatch.setattr(ranking, "_SOURCES_AT_ONCE", 37)
    monkeypatch.setattr(ranking, "_KNOWN_AT_ONCE", 1000)


@pytest.mark.parametrize("decoder", ["dot", Rounded(3), Rounded(0)])
def test_scores_of_pairs_are_ogbs(decoder):
    graph = sg.load(communities(), task="link")
    trainer = sg.Trainer(
        encoder(), graph, decoder=decoder, quiet=True, metrics={"mean": lambda out, y: out[y == 1].mean()}
    )
    (pairs, labels), found = graph.pairs("test"), trainer.evaluate("test")
    scores = trainer.predict(pairs)
    own, theirs = scores[labels == 1], scores[labels == 0]
    assert len(theirs) == 1000
    assert not as_set(pairs[:, labels == 0]) & as_set(communities().edge_index)
    expected = by_ogb(own, theirs) | {"mrr": by_ogb(own, theirs.repeat(len(own), 1), ["citation2"])["mrr"]}
    expected |= {"rocauc": roc_auc_score(labels, scores), "mean": own.mean().item()}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert max(found["mrr"], found["hits@100"], found["recall@20"]) < 1


def all_scores(trainer, sources, targets):
    pairs = torch.cartesian_prod(torch.arange(sources), torch.arange(targets)).T
    return trainer.predict(pairs).view(sources, targets)


def test_predict_is_the_decoder_on_the_models_own_forward_pass():
    graph, model = sg.load(communities(), task="link"), encoder()
    trainer, data, pairs = sg.Trainer(model, graph, quiet=True), graph.to_pyg(), torch.tensor([[7, 199, 7], [3, 3, 3]])
    out = model(data.x, data.edge_index).detach()
    torch.testing.assert_close(trainer.predict(pairs), out[pairs].prod(0).sum(1))
    torch.testing.assert_close(trainer.embed(), out)
    assert trainer.predict(pairs[:, :0]).shape == (0,)
    for wrong, message in ((None, "takes pairs"), (pairs.T, r"\[2, pairs\]"), ([[0], [200]], "out of range")):
        with pytest.raises(sg.ScaleGNNError, match=message):
            trainer.predict(wrong)


@pytest.mark.usefixtures("_small_chunks")
@pytest.mark.parametrize("decoder", ["dot", "cosine", "mlp", Rounded(3)])
@pytest.mark.parametrize("in_parts", [False, True])
def test_recommend_equals_a_ranking_of_all_scores(decoder, in_parts, tmp_path):
    graph = sg.load(communities(), task="link")
    graph = sg.sampling.reorder(graph, tmp_path / "parts", parts=4) if in_parts else graph
    trainer, nodes = sg.Trainer(encoder(), graph, decoder=decoder, quiet=True), torch.tensor([5, *range(199, 0, -2)])
    scores = all_scores(trainer, 200, 200).fill_diagonal_(-torch.inf)
    for new_only, known in ((False, graph.to_pyg().edge_index), (True, communities().edge_index)):
        scores[known[0], known[1]] = -torch.inf
        expected = scores[nodes].sort(descending=True, stable=True)
        targets, found = trainer.recommend(nodes, k=20, new_only=new_only)
        torch.testing.assert_close(found, expected.values[:, :20])
        torch.testing.assert_close(scores[nodes].gather(1, targets), found)
        if not isinstance(decoder, str):  # of equal scores, the lower target comes first
            assert torch.equal(targets, expected.indices[:, :20])


def test_recommend_never_holds_all_scores():
    """They would take 1.5 GiB."""
    data = Data(x=torch.randn(100_000, 10), edge_index=torch.randint(100_000, (2, 200_000)))
    trainer = sg.Trainer(encoder(), sg.load(data, task="link"), quiet=True, device="cpu")
    trainer.recommend([0])
    before = resident_bytes()[0]
    with PeakMemory() as peak:
        assert (trainer.recommend(torch.arange(4000))[0] >= 0).all()
    assert peak.private - before < 200 << 20


def test_a_user_with_nearly_every_item_one_with_none_and_more_places_than_items():
    data = shop(features=4, users=8, items=40)
    data["user"].x, data["user"].num_nodes = torch.randn(10, 4), 10
    greedy = torch.stack([torch.full((38,), 8), torch.arange(2, 40)])
    data[RATES].edge_index = edges = torch.cat([data[RATES].edge_index, greedy], dim=1)
    data[REVERSE].edge_index = edges.flip(0)
    graph = sg.load(data, task="link", holdout=(0, 0))
    trainer = sg.Trainer(to_hetero(encoder(inputs=4), graph.metadata()), graph, quiet=True)
    targets, scores = trainer.recommend([8, 9], k=50)
    assert targets.shape == scores.shape == (2, 50)
    assert [sorted(row.tolist()) for row in targets] == [[-1] * 48 + [0, 1], [-1] * 10 + list(range(40))]
    assert torch.equal(scores == -torch.inf, targets == -1)
    assert (scores[:, :-1] >= scores[:, 1:]).all()


@pytest.mark.usefixtures("_small_chunks")
@pytest.mark.parametrize("data", [communities(), shop(features=10)], ids=["plain", "typed"])
def test_recall_and_ndcg_rank_all_targets_but_those_of_earlier_splits(data):
    graph, is_plain = sg.load(data, task="link"), not hasattr(data, "edge_types")
    trainer = sg.Trainer(encoder(), graph, metrics=["recall@5", "ndcg@30"], quiet=True)
    shape = (200, 200) if is_plain else (120, 80)
    scores, is_in = all_scores(trainer, *shape), {}
    for part, pairs in graph.splits.items():
        is_in[part] = to_dense_adj(pairs, max_num_nodes=200)[0] > 0
        is_in[part] = is_in[part] | is_in[part].T if is_plain else is_in[part][:120, :80]
    scores[is_in["train"] | is_in["valid"] | (torch.eye(*shape) * is_plain > 0)] = -1e9
    scores, truth = scores[is_in["test"].any(1)], is_in["test"][is_in["test"].any(1)]
    found = trainer.evaluate("test")
    assert found["ndcg@30"] == pytest.approx(ndcg_score(truth, scores, k=30))
    assert found["recall@5"] == pytest.approx((truth.gather(1, scores.topk(5).indices).sum(1) / truth.sum(1)).mean())


def test_the_baseline_counts_common_neighbours():
    graph = sg.load(communities(), task="link")
    result = sg.Trainer(encoder(), graph, quiet=True).fit(1)
    adjacency, (pairs, labels) = to_dense_adj(graph.to_pyg().edge_index)[0], graph.pairs("valid")
    expected = roc_auc_score(labels, (adjacency @ adjacency)[pairs[0], pairs[1]])
    assert result.baseline == {"method": "common neighbours", "valid": pytest.approx(expected)}


def test_pairs_and_recommendations_are_written(tmp_path):
    trainer = sg.Trainer(encoder(), sg.load(communities(), task="link"), quiet=True)
    trainer.write_predictions(tmp_path / "pairs.parquet", pairs := torch.tensor([[7, 1], [3, 2]]))
    assert pd.read_parquet(tmp_path / "pairs.parquet").to_dict("list") == {
        "source": [7, 1],
        "target": [3, 2],
        "score": trainer.predict(pairs).tolist(),
    }
    trainer.write_predictions(tmp_path / "top.csv", [9, 4], top=3)
    table, (targets, scores) = pd.read_csv(tmp_path / "top.csv"), trainer.recommend([9, 4], k=3)
    assert list(table) == ["source", "target", "score", "rank"]
    assert (table.source.tolist(), table["rank"].tolist()) == ([9, 9, 9, 4, 4, 4], [1, 2, 3] * 2)
    assert table.target.tolist() == targets.flatten().tolist()
    np.testing.assert_allclose(table.score, scores.flatten(), rtol=1e-6)
