"""The commands on a typed graph."""

import pandas as pd
import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

import scalegnn as sg
from tests.graphs import with_split

SMALL = ["--hidden", 16, "--layers", 2, "--lr", 0.03, "--dropout", 0]


@pytest.fixture(autouse=True)
def _graph(cli):
    """A paper's label is that of its authors, and shows only faintly in its own features."""
    generator, data = torch.Generator().manual_seed(0), HeteroData()
    papers = torch.arange(300).repeat(2)
    data["paper"].y = papers[:300] % 3
    data["paper"].x = torch.randn(300, 6, generator=generator) + torch.eye(6)[data["paper"].y]
    data["an.author"].num_nodes = 30
    authors = 3 * torch.randint(10, (600,), generator=generator) + papers % 3
    data["an.author", "writes", "paper"].edge_index = torch.stack([authors, papers])
    with_split(data["paper"])
    sg.load(ToUndirected()(data)).save("typed")


@pytest.mark.parametrize(
    "flags", [[], ["--model", "rgcn", "--node-embeddings", 4], ["--model", "gat"], ["--model", "gcn"]], ids=str
)
def test_train_and_predict(cli, flags):
    trained = cli("train", "typed", *SMALL, *flags, "--epochs", 25, "--out", "run")
    assert trained["test"] > 0.85
    assert cli("predict", "run", "--out", "papers.csv")["nodes"] == 300
    table = pd.read_csv("papers.csv")
    assert (table["prediction"] == table["id"] % 3)[4::5].mean() == pytest.approx(trained["test"])
    assert cli("predict", "run", "--node-type", "an.author", "--embeddings", "--out", "authors.csv")["nodes"] == 30
    assert "embedding_15" in pd.read_csv("authors.csv")


def test_hgt_learns_what_features_alone_do_not(cli):
    alone, hgt = (cli("train", "typed", *SMALL, "--model", model, "--epochs", 25)["test"] for model in ("mlp", "hgt"))
    assert alone < 0.8 < hgt


def test_plan_and_cost(cli):
    narrow, wide = (cli("cost", "typed", "--hidden", hidden) for hidden in (16, 64))
    assert len(narrow["layers"]) == 3
    assert 0 < narrow["step_flops"] < wide["step_flops"]
    assert cli("plan", "typed", "--model", "rgcn", "--hardware", "T4", "--epochs", 1)["recommended"]["fits"]


def test_compare_says_which_techniques_do_not_apply(cli):
    rows = cli("compare", "typed", *SMALL, "--epochs", 2, "--variants", "sgc,preaggregate,cluster")["rows"]
    assert {row["name"]: row["status"] for row in rows} == {
        "baseline": "ok",
        "sgc": "skipped",
        "preaggregate": "refused",
        "cluster": "ok",
    }


def test_a_typed_model_needs_a_typed_graph(cli):
    assert "is for typed graphs" in cli("train", "graph.npz", "--model", "hgt", status=2)
