import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import scalegnn as sg
from scalegnn.datasets.table_import import import_tables
from scalegnn.errors import DataError, OptionError
from scalegnn.options import SourceOptions, TableOptions
from tests.tables.frames import imported

EDGES = "from,to\na,b\nb,c\n"
NODES = """id,size,open,colour,zip,vector,tags,split,label
a,1,yes,red,00501,"[1, 10]",x|y,train,cat
b,3,no,blue,00501,"[3, 10]",y,TRAIN,dog
c,NA,,red,10001,,,val,
d,100,yes,,10001,"[5, 20]",z,test,cat
"""


def test_each_kind_of_column_is_fitted_on_training_nodes(tmp_path):
    graph = imported(tmp_path, EDGES, NODES, label="label")
    data = graph.to_pyg()
    assert data.x.tolist() == [
        [-1, 0, 1, 0, 0, 1, 1, 0, -1, 0, 0, 1, 1, 0],
        [1, 0, 0, 0, 1, 0, 1, 0, 1, 0, 0, 0, 1, 0],
        [0, 1, 0.5, 1, 0, 1, 0, 1, 0, 0, 1, 0, 0, 0],
        [98, 0, 1, 0, 0, 0, 0, 1, 3, 10, 0, 0, 0, 1],
    ]
    assert (data.y.tolist(), graph.class_names) == ([0, 1, -1, 0], ("cat", "dog"))
    assert {part: ids.tolist() for part, ids in graph.splits.items()} == {"train": [0, 1], "valid": [2], "test": [3]}

    typed = pd.read_csv(tmp_path / "nodes.csv", dtype={"zip": str, "colour": "category"}).set_index("id")
    typed["vector"], typed["tags"] = [[1, 10], [3, 10], None, [5, 20]], [["x", "y"], ["y"], [], ["z"]]
    typed["open"] = [True, False, None, True]
    assert torch.equal(sg.datasets.from_tables(tmp_path / "edges.csv", typed, label="label").to_pyg().x, data.x)


@pytest.mark.parametrize("form", [None, "%Y-%m-%dT00:00:00Z", "%d.%m.%Y", "%m/%d/%Y", "%d %B %Y"])
def test_dates_are_numbers(tmp_path, form):
    dates = [datetime.date(2020, 1, day) for day in (11, 12, 13)]
    days = pa.table({"id": list("abc"), "day": [one.strftime(form) if form else one for one in dates]})
    (tmp_path / "edges.csv").write_text(EDGES)
    assert sg.datasets.from_tables(tmp_path / "edges.csv", days).to_pyg().x[:, 0].tolist() == pytest.approx(
        [-1.2247, 0, 1.2247], abs=1e-3
    )


@pytest.mark.parametrize(
    ("cells", "options", "task", "names", "y"),
    [
        ("10 2 2 -1 0", {}, "multiclass", ("0", "2", "10"), [2, 1, 1, -1, 0]),
        ("1.0 -1.0 1 NA 1", {}, "binary", ("-1", "1"), [1, 0, 1, -1, 1]),
        ("NA EU NA AS ?", {"missing": "?"}, "multiclass", ("AS", "EU", "NA"), [2, 1, 2, 0, -1]),
        ("0.5 1 2 3 4", {}, "regression", ("y",), [0.5, 1, 2, 3, 4]),
        ("5 1 2 3 4", {"task": "regression"}, "regression", ("y",), [5, 1, 2, 3, 4]),
        ("p|q q p [] p", {}, "multilabel", ("[]", "p", "q"), [[0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 0], [0, 1, 0]]),
        ("0|1 1|1 0|0 1|0 0|1", {}, "multilabel", None, [[0, 1], [1, 1], [0, 0], [1, 0], [0, 1]]),
        ("p|q q q q q", {"task": "multiclass"}, "multiclass", ("p|q", "q"), [0, 1, 1, 1, 1]),
    ],
)
def test_labels(tmp_path, cells, options, task, names, y):
    nodes = "id,y\n" + "".join(f"{node},{cell}\n" for node, cell in zip("abcde", cells.split(), strict=True))
    graph = imported(tmp_path, EDGES, nodes, label="y", **options)
    assert (graph.task, graph.class_names, graph.to_pyg().y.tolist()) == (task, names, y)


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ("id,x\na,1\nb,2\na,3\n", {}, "line 4, column 'id'.*also on line 2"),
        ("id,x\na,1\nb,2\nc,3\nd,4\ne,5\nf,1O\n", {}, "line 7, column 'x': '1O'"),
        ("id,x\na,1\nb,inf\n", {}, "line 3, column 'x'.*infinite"),
        ('id,x\na,"[1.5,2]"\nb,"[1,2]"\nc,[3]\n', {}, "line 4, column 'x'.*list of 2"),
        ("id,s\na,train\nb,later\n", {"split": "s"}, "line 3, column 's': 'later'"),
        ("id,x,X\na,1,2\nb,1,2\n", {"label": "x", "features": "x"}, "cannot be a feature"),
        ("id,x\np,1\nq,2\n", {}, "endpoints.*Check --id"),
        ("id,x\na,1\nb,2\n", {"unknown": "error"}, "line 3, column 'to': 'c'"),
    ],
)
def test_mistakes(tmp_path, nodes, options, message):
    with pytest.raises((DataError, OptionError), match=message):
        imported(tmp_path, EDGES, nodes, **options)


@pytest.mark.parametrize(
    ("directed", "unknown", "counts"), [(False, "add", (2, 1, 2, 1, 0)), (True, "drop", (1, 1, 2, 0, 1))]
)
def test_the_summary(directed, unknown, counts):
    edges = [("a", "b"), ("b", "a"), ("a", "b"), ("c", "c"), ("a", "new")]
    nodes = pd.DataFrame({"key": list("abcde"), "empty": None, "n": range(5)})
    _, summary = import_tables(edges, nodes, TableOptions(unknown=unknown), SourceOptions(directed=directed), None)
    keys = ("duplicates", "self_loops", "isolated", "unknown_endpoints", "edges_dropped")
    assert tuple(getattr(summary, key) for key in keys) == counts
    assert (summary.used, summary.left_out) == ({"key": "id", "n": "number"}, {"empty": "it is empty"})
    assert "'new'" in summary.unknown_example


def test_a_drawn_split_is_stratified_seeded_and_the_same_in_any_order():
    nodes = pd.DataFrame({"id": range(101), "y": ["a"] * 80 + ["b"] * 20 + ["rare"]})

    def parts(frame, **options):
        graph = sg.datasets.from_tables([(0, 1)], frame, label="y", **options)
        return {part: sorted(graph.node_ids[ids]) for part, ids in graph.splits.items()}

    found = parts(nodes)
    assert [nodes["y"][ids].value_counts().tolist() for ids in found.values()] == [[48, 12, 1], [16, 4], [16, 4]]
    assert parts(nodes[::-1]) == found != parts(nodes, seed=1)


def test_splits_from_files_count_in_the_users_ids(tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/train.txt").write_text("d\nb\n")
    (tmp_path / "lists/val.csv").write_text("node\na\n")
    (tmp_path / "parts.csv").write_text("id;part\nb;train\nd;train\na;validation\nc;\n")
    imported(tmp_path, EDGES, NODES, label="label", name="stored")
    for split in (tmp_path / "lists", tmp_path / "parts.csv", {"train": ["b", "d"], "valid": ["a"]}):
        for graph in (
            imported(tmp_path, EDGES, NODES, label="label", split=split),
            sg.load(tmp_path / "stored", split=split),
        ):
            assert [ids.tolist() for ids in graph.splits.values()] == [[1, 3], [0], []]


def test_features_from_an_array(tmp_path):
    np.save(path := tmp_path / "x.npy", x := np.arange(8.0).reshape(4, 2))
    assert imported(tmp_path, EDGES, NODES, features=str(path)).to_pyg().x.tolist() == x.tolist()
    graph = imported(tmp_path, "3,1\n", features=path)
    assert (graph.to_pyg().x.tolist(), graph.node_ids.tolist()) == (x.tolist(), [0, 1, 2, 3])
    with pytest.raises(DataError, match="'4' has no row"):
        imported(tmp_path, "3,4\n", features=path)
    with pytest.raises(DataError, match="3 rows, and there are 4"):
        imported(tmp_path, EDGES, NODES, features=x[:3])
    np.save(path, np.array([{}] * 4))
    with pytest.raises(DataError, match=r"x\.npy"):
        imported(tmp_path, EDGES, NODES, features=path)
