import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from typer.testing import CliRunner

import scalegnn as sg
from scalegnn.cli.app import app
from scalegnn.datasets.reencoding import encoded_like
from scalegnn.datasets.tables import edge_columns
from scalegnn.public_graph import data_of
from tests.tables.frames import imported

ROUTES = "from,to,km,by,note\na,b,10,bus,x\nb,c,30,rail,y\nb,a,,rail,z\nc,d,20,bus,w\n"


def features_of(graph):
    data, ids = graph.to_pyg(), graph.node_ids.tolist()
    return {(ids[a], ids[b]): row for (a, b), row in zip(data.edge_index.T.tolist(), data.edge_attr, strict=True)}


def assert_features(graph, expected):
    ours = features_of(graph)
    assert ours.keys() == expected.keys()
    for edge, row in expected.items():
        np.testing.assert_allclose(ours[edge], row, atol=1e-5)


def test_numbers_are_scaled_gaps_are_marked_and_merged_edges_get_the_mean(tmp_path):
    z = 10 / np.std([10, 20, 30])
    rows = {"ab": [-z, 0, 1, 0], "bc": [z, 0, 0, 1], "ba": [0, 1, 0, 1], "cd": [0, 0, 1, 0]}
    graph = imported(tmp_path, ROUTES, edge_features="km,by", directed=True)
    assert_features(graph, {tuple(edge): row for edge, row in rows.items()})
    rows["ab"] = rows["ba"] = np.mean([rows["ab"], rows["ba"]], axis=0)
    expected = {tuple(ends): row for edge, row in rows.items() for ends in (edge, edge[::-1])}
    assert_features(imported(tmp_path, ROUTES, name="undirected", edge_features=["KM", 4]), expected)


@pytest.mark.parametrize("form", ["csv", "parquet", "frame"])
def test_features_stay_with_their_edges_across_parts_chunks_and_dropped_rows(form, tmp_path, monkeypatch):
    monkeypatch.setattr(edge_columns, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(edge_columns, "_VALUES_AT_ONCE", 50)
    pairs = np.random.default_rng(0).permutation(400)[:150]
    edges = pd.DataFrame({"source": pairs // 20, "target": pairs % 20, "pair": pairs})
    edges["kind"] = [None] * 100 + ["odd" if pair % 2 else "even" for pair in pairs[100:]]
    (parts := tmp_path / "parts").mkdir()
    for k in range(3 if form != "frame" else 0):
        getattr(edges[50 * k : 50 * k + 50], f"to_{form}")(parts / f"{k}.{form}", index=False)
    options = {"edge_features": edges.columns[2:], "weight": "pair", "unknown": "drop", "directed": True, "quiet": True}
    graph = sg.datasets.from_tables(edges if form == "frame" else parts, pd.DataFrame({"id": range(17)}), **options)
    expected = {
        (row.source, row.target): [(row.pair - pairs.mean()) / pairs.std(), row.kind == "even", row.kind == "odd"]
        for row in edges.itertuples()
        if max(row.source, row.target) < 17
    }
    assert_features(graph, expected)


@pytest.mark.parametrize("features", [None, np.eye(4)], ids=["structure", "matrix"])
def test_a_newer_graph_is_encoded_alike_at_import_or_afterwards(features, tmp_path):
    nodes = "id\na\nb\nc\nd\n"
    old = imported(tmp_path, ROUTES, nodes, name="old", edge_features="km,by", features=features)
    newer = "from,to,by,km\na,c,air,500\nc,a,bus,\nd,b,rail,40\n"
    alike = imported(tmp_path, newer, nodes, name="alike", like=old, features=features)
    z = 1 / np.std([10, 20, 30])
    expected = {"ac": [240 * z, 0.5, 0.5, 0], "bd": [20 * z, 0, 0, 1]}
    expected = {tuple(ends): row for edge, row in expected.items() for ends in (edge, edge[::-1])}
    assert_features(alike, expected)
    apart = imported(tmp_path, newer, nodes, name="apart", edge_features="by,km", features=features)
    assert_features(sg.Graph(encoded_like(data_of(apart), data_of(old).encoding, "the run")), expected)
    plain = imported(tmp_path, newer, nodes, name="plain", features=features)
    with pytest.raises(sg.ScaleGNNError, match=r"edge features from the column 'km'.*--like"):
        encoded_like(data_of(plain), data_of(old).encoding, "the run")


def test_the_command_says_what_it_made(tmp_path):
    (tmp_path / "routes.csv").write_text(ROUTES)
    words = ["import", "--edges", f"{tmp_path}/routes.csv", "--edge-features", "km,by", "--to", f"{tmp_path}/graph"]
    printed = json.loads(CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False).stdout)
    assert printed["edge_features"] == 4
    assert printed["import"]["edge_features"] == {"km": "number (2)", "by": "category (2)"}
    assert "left out: 'note'; --weight names a weight" in printed["import"]["tables"][0]["notes"]


@pytest.mark.parametrize(
    ("edges", "options", "cause"),
    [
        (ROUTES, {"edge_features": "kms"}, "'kms'.*'km'"),
        (ROUTES, {"edge_features": "to", "src": "from", "dst": "to"}, "'to' holds the edges' endpoints"),
        ("from,to,km\na,b,\nb,c,NA\n", {"edge_features": "km"}, "'km' makes no edge feature, since it is empty"),
        ("from,to,km\n" + "a,b,1\n" * 9 + "b,c,far\n", {"edge_features": "km"}, "line 11, column 'km': 'far'"),
        ("from,to,code\n" + "".join(f"a,b,c{k}\n" for k in range(5000)), {"edge_features": "code"}, "over 4,096"),
    ],
    ids=["misspelt", "endpoint", "empty", "word", "too many words"],
)
def test_a_column_that_makes_no_features_is_named(edges, options, cause, tmp_path):
    with pytest.raises(sg.ScaleGNNError, match=cause):
        imported(tmp_path, edges, **options)
    assert not (tmp_path / "graph").exists()


def test_a_matrix_has_no_columns():
    with pytest.raises(sg.ScaleGNNError, match="no columns to make edge features of"):
        sg.datasets.from_tables(scipy.sparse.eye(3), edge_features="value")
