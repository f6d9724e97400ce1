"""Predicting from a saved run with learned embeddings, also on a graph with other nodes."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch_geometric.nn import GraphSAGE

import scalegnn as sg
from scalegnn.errors import DataError
from tests.cli.conftest import cli  # noqa: F401
from tests.embeddings.models import WIDTH, LightGCN, featureless, trainer_for, typed_data, typed_trainer
from tests.graphs import awkward, learnable
from tests.storage.graphs import objects

FIXTURE = Path(__file__).parents[1] / "fixtures/run-v2"


@pytest.fixture(autouse=True)
def _several_pieces(monkeypatch):
    monkeypatch.setattr("scalegnn.embeddings.table._PIECE_BYTES", 1600)


def fitted(trainer, place):
    trainer.fit(3)
    trainer.save(place)
    return trainer


def ring(names):
    """Tables without features, so the import makes some of the structure."""
    edges = pd.DataFrame({"source": names, "target": [*names[1:], names[0]]})
    return edges, pd.DataFrame({"id": names, "group": ["ab"[int(name[1:]) // 5 % 2] for name in names]})


def ring_graph(numbers):
    return sg.datasets.from_tables(*ring([f"n{k}" for k in numbers]), label="group", quiet=True)


def ring_trainer():
    torch.manual_seed(0)
    return sg.Trainer(GraphSAGE(WIDTH, 8, 2, 2), ring_graph(range(40)), node_embeddings=WIDTH, quiet=True)


@pytest.mark.parametrize("name", ["sage", "lightgcn"])
def test_a_loaded_run_predicts_as_it_did(name, tmp_path):
    data = awkward() if name == "sage" else featureless(awkward())
    trainer = fitted(trainer_for(name, data), tmp_path / "run")
    loaded = sg.load_run(tmp_path / "run", LightGCN() if name == "lightgcn" else None, data)
    assert torch.equal(loaded.predict(), trainer.predict())


def test_a_typed_run(tmp_path):
    data = typed_data("sage")
    trainer = fitted(typed_trainer("sage", data), tmp_path / "run")
    loaded = sg.load_run(tmp_path / "run", typed_trainer("sage", data).model, data)
    assert torch.equal(loaded.predict(node_type="author"), trainer.predict(node_type="author"))


def test_rows_follow_their_nodes_into_and_out_of_a_graph_that_is_stored_by_partition(tmp_path):
    data = featureless(learnable())
    ordered = sg.sampling.reorder(sg.load(data), tmp_path / "graph", parts=7)
    for trained_on, other in ((data, ordered), (ordered, data)):
        trainer = fitted(trainer_for("sage", trained_on), tmp_path / "run")
        torch.testing.assert_close(sg.load_run(tmp_path / "run", graph=other).predict(), trainer.predict())
    described = json.loads((tmp_path / "run/config.json").read_text())["arrays"]["values/nodes"]["xxh3_128"]
    assert {path.name for path in (tmp_path / "run").glob("*.bin")} == {f"array-{one}.bin" for one in described}


def test_nodes_are_known_by_their_ids_and_new_ones_get_zeros(tmp_path):
    trainer, newer = fitted(ring_trainer(), tmp_path / "run"), ring_graph(range(44, 9, -1))
    with pytest.warns(sg.ScaleGNNWarning, match="5 of the 35 nodes .* are new"):
        loaded = sg.load_run(tmp_path / "run", graph=newer)
    table, kept = loaded.node_embeddings["nodes"], [f"n{k}" for k in range(10, 40)]
    assert torch.equal(table[newer.index_of(kept)], trainer.node_embeddings["nodes"][trainer.graph.index_of(kept)])
    assert not table[newer.index_of([f"n{k}" for k in range(40, 45)])].any()
    torch.testing.assert_close(loaded.predict(ids=["n20"]), trainer.predict(ids=["n20"]))
    with pytest.raises(DataError, match="do not carry over"):
        sg.load_run(tmp_path / "run", graph=ring_graph(range(100, 140)))


def test_without_ids_the_last_nodes_are_the_new_ones(tmp_path):
    trainer = fitted(trainer_for("sage", featureless(awkward())), tmp_path / "run")
    with pytest.warns(sg.ScaleGNNWarning, match="10 of the 130 nodes"):
        table = sg.load_run(tmp_path / "run", graph=featureless(awkward(nodes=130))).node_embeddings["nodes"]
    assert torch.equal(table, torch.cat([trainer.node_embeddings["nodes"], torch.zeros(10, WIDTH)]))


def test_a_damaged_piece_is_named(tmp_path):
    graph, run = ring_graph(range(40)), shutil.copytree(FIXTURE, tmp_path / "run")
    piece = next(run.glob("*.bin"))
    piece.write_bytes(piece.read_bytes()[::-1])
    with pytest.raises(DataError, match=f"{piece.name} is damaged"):
        sg.load_run(run, graph=graph)
    piece.unlink()
    with pytest.raises(DataError, match=f"{piece.name} is missing"):
        sg.load_run(run, graph=graph)


def test_the_fixture_opens():
    """It was written by `fitted(ring_trainer(), FIXTURE)`, for a graph without an origin."""
    loaded, history = (
        sg.load_run(FIXTURE, graph=ring_graph(range(40))),
        json.loads((FIXTURE / "history.json").read_text()),
    )
    best = history["epochs"][history["best_epoch"] - 1]["valid_metrics"]
    assert loaded.evaluate("valid") == pytest.approx(best, abs=1e-5)


def test_a_run_in_a_bucket_is_replaced_with_its_pieces(s3):
    data = featureless(awkward())
    for seed in (0, 1):
        trainer = fitted(trainer_for("sage", data, seed=seed), s3.url)
    assert len(objects(s3)) == 3 + 2
    assert torch.equal(sg.load_run(s3.url, graph=data).predict(), trainer.predict())


def test_the_commands(cli):  # noqa: F811
    edges, nodes = ring([f"n{k}" for k in range(40)])
    edges.to_csv("edges.csv", index=False)
    nodes.to_csv("nodes.csv", index=False)
    cli("import", "--edges", "edges.csv", "--nodes", "nodes.csv", "--label", "group", "--to", "ring")
    flags = ["--hidden", 8, "--layers", 2, "--node-embeddings"]
    trained = cli("train", "ring", *flags, 6, "--epochs", 3, "--out", "run")
    assert trained["config"]["model"]["inputs"] == 6
    assert sg.load_run("run").evaluate("test") == pytest.approx(trained["test_metrics"])
    assert cli("predict", "run", "--out", "out.csv")["nodes"] == 40
    assert cli("train", "ring", *flags, 6, "--epochs", 4, "--out", "run", "--resume")["steps"] == 4
    assert "--node-embeddings nodes=6" in cli("train", "graph.npz", *flags, 6, status=2)
    assert "--node-embeddings nodes=6" in cli("plan", "graph.npz", *flags, "nodes=6")["recommended"]["command"]
    assert cli("cost", "graph.npz", *flags, "nodes=6")
