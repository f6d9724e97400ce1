import csv
import json
import random
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch_geometric.nn import GCN, MLP, GraphSAGE, SGConv

import scalegnn as sg
from scalegnn.datasets.tables.ids import read_nodes
from scalegnn.graph.arrays import checksums
from scalegnn.public_graph import data_of
from tests.graphs import awkward, learnable, sage_trainer
from tests.tables.frames import FUZZ_ROUNDS, command, imported, named_edges


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_ids_are_written_back_as_typed_and_formulas_stay_text(tmp_path):
    ids = ["007", "7", "NA", "0E0", "=1+1", "-5", "@me", "123456789012345678901234567890"]
    nodes = "id,y\n" + "".join(f"{one},{'=A1' if k % 2 else '+b'}\n" for k, one in enumerate(ids))
    trainer = sage_trainer(imported(tmp_path, "from,to\n007,7\nNA,0E0\n", nodes, label="y"))
    for name in ("out.csv", "out.parquet"):
        trainer.write_predictions(tmp_path / name)
    rows, table = rows_of(tmp_path / "out.csv"), pq.read_table(tmp_path / "out.parquet")
    assert [row["id"] for row in rows] == [*ids[:4], "'=1+1", "-5", "'@me", ids[-1]]
    assert [row["prediction"] for row in rows] == ["'" + one for one in table["prediction"].to_pylist()]
    assert (table["id"].to_pylist(), table.column_names[2:]) == (ids, ["score_+b", "score_=A1"])
    assert torch.equal(trainer.predict(["7", "007"]), trainer.predict([1, 0]))


WORDS = st.text("ab07 ,;\"é\n'#", min_size=1, max_size=6).filter(lambda word: word == word.strip())


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(WORDS, min_size=3, max_size=12, unique=True), st.sampled_from(",;\t"), st.randoms(use_true_random=False)
)
def test_tables_survive_import_reordering_and_export(tmp_path, ids, separator, draw):
    edges = [(draw.choice(ids), draw.choice(ids), float(k + 1)) for k in range(10)]
    tables = {
        "e.csv": [("from", "to", "w"), *edges],
        "n.csv": [("id", "y"), *((one, "pq"[k % 2]) for k, one in enumerate(ids))],
    }
    for name, rows in tables.items():
        with open(tmp_path / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    graph = sg.datasets.from_tables(
        tmp_path / "e.csv", tmp_path / "n.csv", weight="w", label="y", directed=True, quiet=True
    )
    graph = sg.sampling.reorder(graph, tmp_path / "ordered", parts=2)
    assert sorted((str(a), str(b), w) for a, b, w in named_edges(graph)) == sorted(edges)
    (trainer := sage_trainer(graph)).write_predictions(tmp_path / "out.csv")
    rows = rows_of(tmp_path / "out.csv")
    assert [row["id"] for row in rows] == ids
    assert [float(row["score_q"]) for row in rows] == pytest.approx(trainer.predict().softmax(1)[:, 1].tolist())
    assert sg.datasets.from_tables(tmp_path / "e.csv", tmp_path / "out.csv", quiet=True).node_ids.tolist() == ids


@pytest.mark.parametrize(
    ("model", "last"),
    [
        (lambda: GraphSAGE(20, 16, 3, 4), lambda model: model.convs[-1]),
        (lambda: GCN(20, 16, 2, 4, jk="cat"), lambda model: model.lin),
        (lambda: MLP([20, 16, 4]), lambda model: model.lins[-1]),
        (lambda: SGConv(20, 4, 2), lambda model: model.lin),
    ],
)
def test_embeddings_are_what_the_last_layer_takes(model, last):
    data, model, seen = awkward(), model().eval(), []
    found = sg.Trainer(model, data, quiet=True).embed([5, 0, 5])
    last(model).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(data.x) if isinstance(model, MLP) else model(data.x, data.edge_index)
    torch.testing.assert_close(found, seen[0][[5, 0, 5]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_columns", [True, False])
def test_a_newer_graph_is_encoded_as_the_training_graph_was(tmp_path, has_columns):
    data = learnable()
    nodes = pd.DataFrame({"id": [f"n{k}" for k in range(400)], "y": np.array(list("pqrs"))[data.y]})
    if has_columns:
        nodes["a"], nodes["b"] = 50 + 9 * data.x[:, 0].numpy(), data.x[:, 1].numpy()
        nodes["c"], nodes.loc[3, "b"] = ["u", "v"] * 200, None
    edges = pd.DataFrame(nodes["id"].to_numpy()[data.edge_index.T], columns=["from", "to"])
    newer = pd.DataFrame({"id": [f"new{k}" for k in range(300)]} | ({"a": 1e3, "c": "a"} if has_columns else {}))
    for name, frame in {"e": edges, "n": nodes, "newer": pd.concat([newer, nodes])[nodes.columns[::-1]]}.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    tables = ["import", "--edges", tmp_path / "e.csv", "--label", "y", "--nodes"]
    command(*tables, tmp_path / "n.csv", "--to", tmp_path / "old")
    run = command(
        "train",
        tmp_path / "old",
        "--hidden",
        16,
        "--layers",
        2,
        "--epochs",
        40,
        "--lr",
        0.02,
        "--out",
        tmp_path / "run",
    )
    assert run["test"] > 0.8
    command(*tables, tmp_path / "newer.csv", "--to", tmp_path / "plain")
    command(*tables, tmp_path / "newer.csv", "--to", tmp_path / "like", "--like", tmp_path / "run")
    found = {}
    for name in ("old", "plain", "like"):
        command("predict", tmp_path / "run", "--graph", tmp_path / name, "--out", tmp_path / f"{name}.parquet")
        found[name] = pd.read_parquet(tmp_path / f"{name}.parquet").set_index("id")
    pd.testing.assert_frame_equal(found["plain"], found["like"], atol=1e-3)
    pd.testing.assert_frame_equal(found["plain"][300:], found["old"], atol=1e-3)

    (tmp_path / "some.txt").write_text("n7\nn2\n")
    command(
        "predict", tmp_path / "run", "--nodes", tmp_path / "some.txt", "--embeddings", "--out", tmp_path / "some.csv"
    )
    some = pd.read_csv(tmp_path / "some.csv").set_index("id")
    pd.testing.assert_frame_equal(some.iloc[:, :5], found["old"].loc[["n7", "n2"]], atol=1e-4, check_dtype=False)
    assert some.columns[-1] == "embedding_15"


def test_airports_from_two_files_to_a_state_for_each(real_data, tmp_path):
    nodes, edges = (real_data / "us-airports" / name for name in ("airports.csv", "flights-airport.csv"))
    read = command(
        "import", "--edges", edges, "--nodes", nodes, "--id", "iata", "--label", "state", "--to", tmp_path / "g"
    )
    assert (read["import"]["isolated"], sorted(read["import"]["left_out"])) == (3376 - 305, ["city", "name"])
    assert command("train", tmp_path / "g", "--epochs", 30, "--out", tmp_path / "run")["test"] > 0.5
    command("predict", tmp_path / "run", "--out", tmp_path / "out.csv")
    rows, truth = rows_of(tmp_path / "out.csv"), rows_of(nodes)
    assert [row["id"] for row in rows] == [row["iata"] for row in truth]
    assert {row["prediction"] for row in rows} <= {row["state"] for row in truth} - {"NA"}


@pytest.mark.parametrize(
    ("content", "nodes"), [("a b\n", [0]), ("x,y\nid\n7\n", [1, 2, 3]), ("who\n7\n", [3]), ("n,id\n1,7\n", None)]
)
def test_a_list_of_nodes(tmp_path, content, nodes):
    graph = sg.datasets.from_tables([("a b", "x,y")], {"key": ["a b", "x,y", "id", "7"]}, quiet=True)
    (tmp_path / "list.txt").write_text(content)
    assert read_nodes(tmp_path / "list.txt", data_of(graph).names).tolist() == (nodes or [3])


def test_info(tmp_path):
    imported(tmp_path, "from,to\na,b\nb,c\nd,d\n", "id,y\na,p\nb,p\nc,q\nd,\ne,p\n", label="y")
    found = command("info", tmp_path / "graph")
    assert found["degrees"] == {"min": 0, "median": 1, "mean": 1, "max": 2}
    keys = ("components", "largest_component", "isolated", "self_loops", "homophily", "class_counts")
    assert [found[key] for key in keys] == [3, 3, 2, 1, 0.5, [3, 1]]
    assert any("no neighbour" in text for text in found["warnings"])


def leaves(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        yield from leaves(value) if isinstance(value, dict | list) else ()


@pytest.mark.filterwarnings("ignore")
def test_a_fuzzed_stored_graph_gives_results_or_our_error(tmp_path):
    """Arrays are spoilt under fresh checksums, as a faulty writer would leave them."""
    nodes = pd.DataFrame({"id": [f"n{k}" for k in range(100)], "y": list("pqrs") * 25, "c": list("uv") * 50})
    edges = [(f"n{k}", f"n{k * 7 % 100}", 1.0 + k) for k in range(100)]
    graph = sg.datasets.from_tables(edges, nodes, label="y", weight=3, feature_format="sparse", quiet=True)
    sg.sampling.reorder(graph, tmp_path / "sound", parts=4)
    draw, outcomes = random.Random(0), set()
    for number in range(FUZZ_ROUNDS):
        shutil.copytree(tmp_path / "sound", folder := tmp_path / str(number))
        manifest = json.loads((folder / "manifest.json").read_text())
        tree, key = draw.choice([(tree, key) for tree, key in leaves(manifest) if number % 2 or key == "file"])
        if number % 2:
            tree[key] = draw.choice([None, -1, 0, 3, 2**40, 2**70, 0.5, "", "x", "../x", [], {}, [1], True])
        elif len(array := np.fromfile(folder / tree["file"], tree["dtype"])):
            array[draw.randrange(len(array))] = np.array(draw.choice([-1, -5, 100, 255, 2**31 - 1])).astype(array.dtype)
            array.tofile(folder / tree["file"])
            tree["xxh3_64"] = checksums(array)
        (folder / "manifest.json").write_text(json.dumps(manifest))
        try:
            trainer = sage_trainer(sg.load(folder, cache_size=draw.choice([None, None, 5000])), 4)
            trainer.fit(1)
            trainer.write_predictions(folder / "out.csv")
            outcomes.add("trained")
        except sg.ScaleGNNError:
            outcomes.add("refused")
    assert outcomes == {"trained", "refused"}
