"""Typed graphs from tables: a YAML file, `bipartite`, and KONECT's files."""

import csv
import gzip
import json
import os

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch_geometric.nn import GraphSAGE, to_hetero

import scalegnn as sg
from scalegnn.datasets import from_tables
from scalegnn.datasets.reencoding import encoded_like
from scalegnn.errors import DataError, OptionError, ScaleGNNError, ScaleGNNWarning
from scalegnn.public_graph import data_of

WRITTEN, ABOUT = ("paper", "written_by", "author"), ("paper", "about", "topic")
YAML = """\
nodes:
  paper: {table: papers.csv, id: paper, label: area, split: split}
edges:
  - {table: written_by.csv, src: paper, dst: author}
  - {table: about.csv, src: paper, dst: subject, src_type: paper, dst_type: topic, name: about}
"""
FILES = {
    "papers.csv": "paper,area,split,pages\n7,db,train,10\n007,ml,train,30\n1,db,test,20\n2,,,50\n",
    "written_by.csv": "paper,author,share\n7,10,0.5\n007,7,1\n7,10,0.75\n1,2,1\n",
    "about.csv": "subject,paper\nNA,7\né,1\n",
    "graph.yaml": YAML,
}


@pytest.fixture
def write(tmp_path):
    """Writes the files, in a folder whose name a pattern would misread, and returns the path of the YAML file."""

    def write(yaml=YAML, **changes):
        folder = tmp_path / "my [tables]"
        for name, text in (
            FILES | {"graph.yaml": yaml} | {k.replace("_csv", ".csv"): v for k, v in changes.items()}
        ).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return folder / "graph.yaml"

    return write


def named(graph, relation, *attributes):
    """A relation's edges under the user's ids."""
    edges = graph.to_pyg()[relation]
    ends = [
        graph.node_ids_of(end)[ids].tolist() for end, ids in zip(relation[::2], edges.edge_index.numpy(), strict=True)
    ]
    return sorted(zip(*ends, *(edges[name].tolist() for name in attributes), strict=True))


def test_each_type_has_ids_of_its_own(write):
    graph = sg.load(write())
    assert graph.metadata() == (
        ["paper", "author", "topic"],
        [WRITTEN, ABOUT, ("author", "rev_written_by", "paper"), ("topic", "rev_about", "paper")],
    )
    assert graph.node_ids.tolist() == ["7", "007", "1", "2"]
    assert graph.node_ids_of("author").tolist() == ["2", "7", "10"]
    assert (graph.index_of([7]).tolist(), graph.index_of([7], node_type="author").tolist()) == ([0], [1])
    assert named(graph, WRITTEN) == [("007", "7"), ("1", "2"), ("7", "10")]
    assert named(graph, ("topic", "rev_about", "paper")) == [("NA", "7"), ("é", "1")]
    assert graph.num_features_dict == {"paper": 1, "author": 0, "topic": 0}
    assert graph.to_pyg()["paper"].x.flatten().tolist() == [-1, 1, 0, 3]
    assert (graph.class_names, graph.to_pyg()["paper"].y.tolist()) == (("db", "ml"), [0, 1, 0, -1])
    assert [ids.tolist() for ids in graph.splits.values()] == [[0, 1], [], [2]]
    with pytest.raises(DataError, match=r"\['topic'\] has no node '7'"):
        graph.index_of([7], node_type="topic")


def test_random_tables_against_pandas(tmp_path, monkeypatch):
    monkeypatch.setattr("scalegnn.graph.edges._CHUNK_EDGES", 100)
    monkeypatch.setattr("scalegnn.graph.relations._CHUNK_EDGES", 100)
    random, sizes, tables = np.random.default_rng(0), {"a": 30, "b": 200, "c": 7}, {}
    for source, target in ("ab", "ba", "aa", "cb"):
        ends = {
            "from": random.integers(sizes[source], size=600) * 3,
            "to": random.integers(sizes[target], size=600) * 3,
        }
        tables[source, source + target, target] = pd.DataFrame(ends | {"w": random.integers(1, 99, 600)})
        tables[source, source + target, target].to_parquet(tmp_path / f"{source}{target}.parquet")
    edges = [
        {"table": f"{name}.parquet", "src_type": a, "dst_type": b, "weight": "w", "directed": name == "ba"}
        for a, name, b in tables
    ]
    (tmp_path / "graph.yml").write_text(json.dumps({"edges": edges}))  # JSON is YAML
    graph = sg.load(tmp_path / "graph.yml")
    assert len(graph.edge_types) == 7
    for (a, name, b), table in tables.items():
        merged = table if name == "ba" else table.groupby(["from", "to"], as_index=False).max()
        assert named(graph, (a, name, b), "edge_weight") == sorted(map(tuple, merged.to_numpy().tolist()))
        if name != "ba":
            backwards = merged[["to", "from", "w"]].to_numpy().tolist()
            assert named(graph, (b, f"rev_{name}", a), "edge_weight") == sorted(map(tuple, backwards))
    assert graph.node_ids.dtype == np.int64


def test_every_table_has_its_own_options_and_scalars_are_text(write):
    path = write(
        """\
target: author
missing: [n/a, ""]
nodes:
  paper: {table: papers.csv, label: area, features: words.npz, feature_format: fp16, split: {train: lists/a.txt}}
  author:
    table: [people/1.csv, people/2.csv]
    separator: ";"
    decimal: ","
    encoding: cp1251
    id: no
    label: null
    task: regression
    features: [007, on]
    text: bio
    vocabulary: 2
  topic:
edges:
  - {table: written_by.csv, weight: share, directed: yes}
  - table: parts/about-*.gz
    header: false
    src_type: topic
    dst_type: paper
    edge_features: 3
    unknown: drop
""",
        **{
            "people/1.csv": "no;007;on;null;bio\n2;0,5;n/a;3;да да\n".encode("cp1251"),
            "people/2.csv": "no;007;on;null;bio\n7;1,5;1;4;да нет\n".encode("cp1251"),
            "parts/about-1.gz": gzip.compress(b"x,7,big\ny,1,small\nz,99,big\n"),
            "lists/a.txt": "007\n",
        },
    )
    scipy.sparse.save_npz(path.parent / "words.npz", scipy.sparse.csr_matrix(np.eye(4, 3)))
    graph, about = sg.load(path), ("topic", "about", "paper")
    data = graph.to_pyg()
    assert (graph.target, graph.task, graph.node_ids.tolist()) == ("author", "regression", ["2", "7", "10"])
    assert graph.edge_types == [WRITTEN, about, ("paper", "rev_about", "topic")]
    torch.testing.assert_close(data["author"].y, torch.tensor([3, 4, torch.nan]), equal_nan=True)
    columns = data_of(graph).nodes.encoding["columns"]
    assert [one["name"] for one in columns] == ["007", "on", "bio"]
    assert sorted(columns[2]["words"]) == ["да", "нет"]
    assert torch.equal(data["paper"].x, torch.eye(4, 3))
    assert data_of(graph).node_sets["paper"].features.format == "fp16"
    assert data["paper"].train_mask.tolist() == [False, True, False, False]
    assert named(graph, WRITTEN, "edge_weight") == [("007", "7", 1), ("1", "2", 1), ("7", "10", 0.5), ("7", "10", 0.75)]
    assert named(graph, about, "edge_attr") == [("x", "7", [1, 0]), ("y", "1", [0, 1])]
    assert sg.load(path, target="paper").class_names == ("db", "ml")


def test_the_types_names_tell_a_header(write):
    text = "nodes: {author: authors.csv}\nedges: [about.csv]"
    graph = sg.load(write(text, authors_csv="Author,land\nann,fr\nbo,de\n", about_csv="AUTHOR,topic\nbo,x\nann,y\n"))
    assert named(graph, ("author", "about", "topic")) == [("ann", "y"), ("bo", "x")]


def test_a_changed_file_is_imported_again(write):
    path = write()
    first = data_of(sg.load(path)).stored.path
    assert data_of(sg.load(path)).stored.path == first
    with open(path.parent / "about.csv", "a") as file:
        file.write("new,2\n")
    assert sg.load(path).num_nodes_dict["topic"] == 3


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("label: area", "lable: area", 2, "Did you mean 'label'"),
        ("label: area", "label: area, label: pages", 2, "given twice"),
        ("label: area", "label: ", 2, "`label` has no value"),
        ("label: area", "weight: area", 2, "'weight' does not belong here"),
        ("label: area", "task: many", 2, "Unknown task 'many'"),
        ("label: area", "seed: -1", 2, "seed must be a whole number"),
        ("id: paper,", "id: [paper],", 2, "`id` takes one value"),
        ("label: area,", "\n    label: are,\n   ", 3, "Unknown column 'are'. Did you mean 'area'"),
        ("id: paper,", "id: area,", 2, "papers.csv, line 5"),
        ("table: papers.csv, id: paper, ", "", 2, "Give their table too, as `table`"),
        ("  paper: {", "  papers: {", 2, "no table of edges has the type 'papers'"),
        ("table: written_by.csv, ", "", 4, "need a `table`"),
        ("written_by.csv", "writen_by.csv", 4, "writen_by.csv is no file"),
        ("dst: author", "dst: writer", 4, "Unknown column 'writer'"),
        ("dst: author", "dst: author, directed: maybe", 4, "directed is True or False"),
        ("src: paper, dst: author", "src: share, dst: author, src_type: paper, unknown: error", 4, "line 2.*'0.5'"),
        ("src: paper, dst: author", "header: no", 4, "Give `src_type` and `dst_type`"),
        ("dst_type: topic, name: about", "dst_type: author, name: written_by", 5, "line 4 has the relation"),
        ("dst: author}", "dst: author", 5, "not YAML.*from line 4"),
        ("  - {table: about", "\t- {table: about", 5, "Indent with spaces"),
        ("edges:", "edge:", 3, "Did you mean 'edges'"),
        ("nodes:", "target: book\nnodes:", 1, "Unknown node type 'book'"),
        (
            "edges:",
            "  author: {table: about.csv, id: paper, label: subject, split: a}\nedges:",
            3,
            "each have a `label`",
        ),
    ],
)
def test_a_mistake_names_its_line(write, old, new, line, message):
    assert old in YAML
    with pytest.raises(ScaleGNNError, match=f"graph.yaml, line {line}: .*{message}"):
        sg.load(write(YAML.replace(old, new)))


@pytest.mark.parametrize(
    "text", ["", "just text", "- a", "edges: []", "edges: &a [*a]", "[" * 5000, b"edges: \xe9", "a: 1\n---\nb: 2"]
)
def test_other_files_are_refused(write, text):
    with pytest.raises(ScaleGNNError, match=r"graph\.yaml"):
        sg.load(write(text))


def test_a_tag_runs_no_code(write, tmp_path):
    with pytest.raises(ScaleGNNError, match="is no file"):
        sg.load(write(f"edges:\n  - table: !!python/object/apply:os.mkdir ['{tmp_path}/made']"))
    assert not (tmp_path / "made").exists()


def test_a_column_that_is_named_like_a_type_is_doubted(write):
    text, about = (
        YAML.replace("src: paper, dst: subject, src_type: paper", "src: paper_id, dst: subject"),
        "subject,paper_id\nx,7\n",
    )
    with pytest.warns(ScaleGNNWarning, match="'paper_id' makes a node type of its own"):
        sg.load(write(text, about_csv=about))


def test_a_newer_graph_is_encoded_like_the_first(write, tmp_path):
    text = YAML.replace("dst: author", "dst: author, edge_features: share")
    text = text.replace("edges:", "  author: authors.csv\nedges:")
    first = from_tables(write(text, authors_csv="author,land\n10,fr\n7,de\n2,de\n"), to=tmp_path / "first")
    newer = {
        "authors_csv": "author,land\n10,fr\n7,us\n2,fr\n",
        "papers_csv": FILES["papers.csv"].replace("train,30", "train,900"),
        "written_by_csv": FILES["written_by.csv"] + "2,2,40\n",
    }
    path = write(text, **newer)
    translated = sg.Graph(encoded_like(data_of(sg.load(path)), json.loads(json.dumps(data_of(first).encoding)), "run"))
    for graph in (from_tables(path, like=first), from_tables(path, like=tmp_path / "first"), translated):
        data = graph.to_pyg()
        assert data["author"].x.tolist() == [[0, 1], [0, 0], [0, 1]]
        torch.testing.assert_close(data["paper"].x.flatten(), torch.tensor([-1.0, 88, 0, 3]))
        for relation in (WRITTEN, ("author", "rev_written_by", "paper")):
            rows = {(a, b): values for a, b, values in named(graph, relation, "edge_attr")}
            for a, b, values in named(first, relation, "edge_attr"):
                assert rows[a, b] == pytest.approx(values, abs=1e-4)
    with pytest.raises(OptionError, match=r"line 5: .*has the relations"):
        from_tables(write(text.replace("dst: author", "dst: author, name: by"), **newer), like=first)


@pytest.mark.parametrize(
    ("text", "options", "relation"),
    [
        ("user_id,item_id\n1,1\n1,2\n2,1\n", {"bipartite": True}, ("user_id", "ratings", "item_id")),
        ("% bip unweighted\n1 1\n1 2\n2 1\n", {}, ("source", "ratings", "target")),
        (
            "%%MatrixMarket matrix coordinate pattern general\n3 2 3\n1 1\n1 2\n2 1\n",
            {"bipartite": True},
            ("source", "ratings", "target"),
        ),
    ],
)
def test_two_sets_of_nodes(tmp_path, text, options, relation):
    (path := tmp_path / "ratings.txt").write_text(text)
    graph = from_tables(path, **options) if options else sg.load(path)
    assert graph.num_nodes_dict == {relation[0]: 3 if "Matrix" in text else 2, relation[2]: 2}
    for one in (relation, (relation[2], "rev_ratings", relation[0])):
        assert [(int(a), int(b)) for a, b in named(graph, one)] == [(1, 1), (1, 2), (2, 1)]
    assert from_tables(path, like=graph).metadata() == graph.metadata()
    assert from_tables(path, directed=True, **options).edge_types == [relation]


def test_a_rectangular_matrix():
    matrix = scipy.sparse.csr_matrix([[0, 2, 0], [3, 0, 0]])
    assert named(from_tables(matrix, bipartite=True), ("row", "to", "column"), "edge_weight") == [(0, 1, 2), (1, 0, 3)]
    with pytest.raises(DataError, match="--bipartite"):
        from_tables(matrix)


def test_the_nodes_of_one_side():
    edges = {"user_id": [1, 1, 2], "item_id": [1, 2, 3]}
    items = {"item": [3, 2, 1], "kind": ["a", "b", "a"], "price": [1, 2, 3]}
    graph = from_tables(edges, items, bipartite=True, label="kind")
    assert (graph.target, graph.node_ids.tolist(), graph.num_features_dict) == (
        "item_id",
        [3, 2, 1],
        {"user_id": 0, "item_id": 1},
    )
    assert from_tables(edges, items, bipartite=True, target="user_id").num_features_dict["user_id"] == 0
    items = {"id": items.pop("item"), **items}
    with pytest.raises(OptionError, match="--target u"):
        from_tables({"u": [1], "item": [1]}, items, bipartite=True)
    with pytest.raises(OptionError, match="--target user_id"):
        from_tables(edges, items, bipartite=True, label="kind")
    assert (
        data_of(from_tables(edges, items, bipartite=True, label="kind", target="item_id")).fingerprint()
        == data_of(graph).fingerprint()
    )


def test_acm(real_data, tmp_path):
    for file in (real_data / "acm").iterdir():
        os.symlink(file, tmp_path / file.name)
    (tmp_path / "graph.yaml").write_text(YAML.replace("split: split", "split: split, features: paper-words.npz"))
    graph = sg.load(tmp_path / "graph.yaml")
    assert (graph.num_classes, [len(ids) for ids in graph.splits.values()]) == (3, [180, 1000, 1000])
    assert np.allclose(graph.to_pyg()["paper"].x, scipy.sparse.load_npz(tmp_path / "paper-words.npz").toarray())
    for relation, name in ((WRITTEN, "written_by.csv"), (ABOUT, "about.csv")):
        assert named(graph, relation) == sorted(map(tuple, list(csv.reader((tmp_path / name).read_text().split()))[1:]))


def test_a_run_predicts_on_newer_tables_under_their_ids(write, tmp_path):
    def build(graph):
        return to_hetero(GraphSAGE(-1, 8, 2, 2), graph.metadata())

    graph = from_tables(write(), to=tmp_path / "graph")
    trainer = sg.Trainer(build(graph), graph)
    trainer.fit(max_steps=2, eval=False)
    trainer.save(tmp_path / "run")
    # A paper far from the others changes the scaling that the newer tables would get by themselves.
    path = write(papers_csv=FILES["papers.csv"].replace("pages\n", "pages\nnew,ml,train,9000\n"))
    for newer in (path, from_tables(path, like=tmp_path / "run")):
        loaded = sg.load_run(tmp_path / "run", build, newer)
        torch.testing.assert_close(
            loaded.predict(ids=["007", "7"]), trainer.predict(ids=["007", "7"]), atol=1e-3, rtol=0
        )


def test_notes_name_their_relation_only_if_there_are_several(tmp_path, capsys):
    visits = {"user": [k % 10 for k in range(100)], "item": [k // 10 for k in range(100)], "day": list(range(100))}
    from_tables(visits, bipartite=True, task="link", time="day")
    note = "the links are split by time, the latest 10% for testing and the 5% before them for validation"
    assert f"note: {note}" in capsys.readouterr().err

    pd.DataFrame(visits).to_csv(tmp_path / "visits.csv", index=False)
    (tmp_path / "made.csv").write_text("maker,item\na,0\nb,1\n")
    described = "{task: link, target: visits, time: day, edges: [{table: visits.csv}, {table: made.csv}]}"
    (tmp_path / "graph.yaml").write_text(described)
    sg.load(tmp_path / "graph.yaml")
    assert f"note: visits: {note}" in capsys.readouterr().err
