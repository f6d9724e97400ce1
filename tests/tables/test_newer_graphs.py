"""A run reads a newer graph's edges, and writes its classes, as its own tables had them."""

import json

import numpy as np
import pandas as pd
import pytest

import scalegnn as sg
from scalegnn.errors import DataError, OptionError
from tests.graphs import sage_trainer
from tests.tables.frames import command

DRAW = np.random.default_rng(0)
EDGES = pd.DataFrame({"from": [*range(60)] * 3, "to": DRAW.integers(60, size=180), "trips": DRAW.integers(1, 9, 180)})
NODES = pd.DataFrame({"id": range(60), "y": [10, 20, 30] * 20})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with the tables, a directed and weighted graph of them, a run on that, and its predictions."""
    folder = tmp_path_factory.mktemp("trained")
    EDGES.to_csv(folder / "edges.csv", index=False)
    NODES.to_parquet(folder / "nodes.parquet")
    reimported(folder, folder / "graph", "--directed", "--weight", "trips")
    command("train", folder / "graph", "--model", "gcn", "--hidden", 8, "--epochs", 2, "--out", folder / "run")
    command("predict", folder / "run", "--out", folder / "own.parquet")
    return folder


def reimported(folder, to, *flags):
    tables = ["--edges", folder / "edges.csv", "--nodes", folder / "nodes.parquet", "--label", "y"]
    command("import", *tables, "--to", to, *flags)
    return to


def assert_predicts_alike(trained, graph, out):
    command("predict", trained / "run", "--graph", graph, "--out", out)
    found, own = (pd.read_parquet(path).drop(columns="id") for path in (out, trained / "own.parquet"))
    pd.testing.assert_frame_equal(found, own, atol=1e-5)


def test_predict_reads_a_table_of_edges_as_the_run_did(trained, tmp_path):
    assert_predicts_alike(trained, trained / "edges.csv", tmp_path / "out.parquet")
    EDGES[["from", "to"]].to_csv(tmp_path / "plain.csv", index=False)
    with pytest.raises(OptionError, match=r"trips.*trained on weighted edges"):
        command("predict", trained / "run", "--graph", tmp_path / "plain.csv", "--out", tmp_path / "other.csv")


@pytest.mark.parametrize("like", ["run", "graph"])
def test_like_brings_the_direction_and_the_weights(trained, tmp_path, like):
    graph = reimported(trained, tmp_path / "newer", "--like", trained / like)
    assert_predicts_alike(trained, graph, tmp_path / "out.parquet")
    with pytest.raises(OptionError, match="`like` has weighted edges"):
        sg.datasets.from_tables(EDGES[["from", "to"]], like=trained / like, quiet=True)


@pytest.mark.parametrize(
    ("flags", "lacking"), [([], "directed, weighted"), (["--directed"], "weighted"), (["--weight", "3"], "directed")]
)
def test_a_graph_that_was_imported_otherwise_is_refused(trained, tmp_path, flags, lacking):
    graph = reimported(trained, tmp_path / "newer", *flags)
    with pytest.raises(DataError, match=f"trained on {lacking} edges.*--directed and --weight trips"):
        command("predict", trained / "run", "--graph", graph, "--out", tmp_path / "out.csv")


def test_a_graph_with_no_record_of_its_flags_is_judged_by_its_edges(trained, tmp_path):
    path = reimported(trained, tmp_path / "older", "--directed", "--weight", "trips") / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["node_sets"]["nodes"]["encoding"]["edges"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(OptionError, match="Name their column with --weight"):
        reimported(trained, tmp_path / "newer", "--like", tmp_path / "older")
    graph = reimported(trained, tmp_path / "newer", "--like", tmp_path / "older", "--weight", "trips")
    assert_predicts_alike(trained, graph, tmp_path / "out.parquet")


def test_integer_labels_in_parquet_are_predicted_as_integers(trained):
    predictions = pd.read_parquet(trained / "own.parquet")
    best = predictions[["score_10", "score_20", "score_30"]].to_numpy().argmax(1)
    assert predictions["prediction"].tolist() == (10 + 10 * best).tolist()


@pytest.mark.parametrize(
    ("labels", "features", "kind"),
    [([3, None, 7], np.eye(60), "int64"), ([True, False, True], None, "bool"), (["1", "2", "3"], None, "object")],
)
def test_classes_are_written_in_the_type_of_their_column(tmp_path, labels, features, kind):
    graph = sg.datasets.from_tables(EDGES, NODES.assign(y=labels * 20), label="y", features=features, quiet=True)
    sage_trainer(graph).write_predictions(tmp_path / "out.parquet")
    found = pd.read_parquet(tmp_path / "out.parquet")["prediction"].to_numpy()
    assert found.dtype == kind
    assert set(found) <= set(labels)
