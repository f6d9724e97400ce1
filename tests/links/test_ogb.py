"""OGB's link data sets, by name from a local server, with their own protocols."""

import pickle
from pathlib import Path

import pytest
import torch

import scalegnn as sg
from tests.links.graphs import as_set, encoder
from tests.links.ogb_files import NAMES, by_ogb, miniature
from tests.processes import http_server

METRICS = {"ddi": "hits@20", "collab": "hits@50", "ppa": "hits@100", "citation2": "mrr"}


@pytest.mark.parametrize("name", NAMES)
def test_by_name_with_the_scores_of_ogbs_evaluator(name, tmp_path, monkeypatch):
    archive, train, splits = miniature(name, tmp_path)
    with http_server({f"/{archive.name}": archive.read_bytes()}) as server:
        monkeypatch.setenv("SCALEGNN_OGB_URL", server.url)
        graph = sg.load(f"ogbl-{name}")
    assert graph.splits["train"].T.tolist() == train.tolist()
    assert as_set(graph.to_pyg().edge_index) == as_set(train.T, both_ways=True)
    trainer = sg.Trainer(encoder(), graph, node_embeddings=10 if name == "ddi" else None, decoder="mlp", quiet=True)
    result, test = trainer.fit(2), {key: torch.tensor(value) for key, value in splits["test"].items()}
    if name == "citation2":
        own = trainer.predict(torch.stack([test["source_node"], test["target_node"]]))
        others = torch.stack([test["source_node"].repeat_interleave(30), test["target_node_neg"].flatten()])
        theirs = trainer.predict(others).view(50, 30)
    else:
        own, theirs = trainer.predict(test["edge"].T), trainer.predict(test["edge_neg"].T)
    expected, found = by_ogb(own, theirs, [name]), trainer.evaluate("test")
    assert result.metric == METRICS[name]
    assert 0 < expected[result.metric] < 1
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-6)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_split_that_holds_code_is_not_run(tmp_path):
    miniature("ppa", tmp_path)
    torch.save({"edge": Touch(tmp_path / "ran")}, split := tmp_path / "ppassoc/split/throughput/test.pt")
    with pytest.raises(sg.ScaleGNNError, match=r"test\.pt holds more than arrays"):
        sg.load(tmp_path / "ppassoc")
    assert not (tmp_path / "ran").exists()
    split.write_bytes(pickle.dumps([1], 2)[:3])
    with pytest.raises(sg.ScaleGNNError, match=r"test\.pt is damaged"):
        sg.load(tmp_path / "ppassoc")


def test_a_knowledge_graph_is_refused_by_name():
    with pytest.raises(sg.ScaleGNNError, match="ogbl-citation2"):
        sg.load("ogbl-wikikg2")


def test_the_real_ddi(real_data):
    graph = sg.load(real_data / "ogbl_ddi")
    assert (graph.num_nodes, graph.num_edges, graph.task) == (4267, 2 * 1_067_911, "link")
    trainer = sg.Trainer(encoder(inputs=8), graph, node_embeddings=8, quiet=True)
    pairs, labels = graph.pairs("test")
    assert labels.long().bincount().tolist() == [95_599, 133_489]
    scores = trainer.predict(pairs)
    assert trainer.evaluate("test")["hits@20"] == by_ogb(scores[labels == 1], scores[labels == 0], ["ddi"])["hits@20"]
