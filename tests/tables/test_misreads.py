"""Tables that are easy to read wrongly, and their look-alikes that must be read as they are."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

import scalegnn as sg
from scalegnn.datasets.tables.ids import read_nodes
from scalegnn.errors import DataError, ScaleGNNWarning
from scalegnn.public_graph import data_of
from tests.tables.frames import command, imported, labels_by_id, named_edges

pytestmark = pytest.mark.filterwarnings("error::scalegnn.errors.ScaleGNNWarning")

PEOPLE = [("ann", "bo"), ("bo", "cy")]
R_NODES = '"","user","group"\n"1",3,"x"\n"2",1,"y"\n"3",2,"y"\n'


def lines(text):
    return text.replace(" / ", "\n") + "\n"


@pytest.mark.parametrize(
    ("table", "edges"),
    [
        ('"V1" "V2" / "1" 10 20 / "2" 20 30', [(10, 20), (20, 30)]),
        ("id,from_user,to_user / 1,ann,bo / 2,bo,cy", PEOPLE),
        ("head,relation,tail / ann,knows,bo", [("ann", "bo")]),
        ("_start,_type,_end / 1,KNOWS,2", [(1, 2)]),
        ("1\t2\t\\N / 2\t3\t0.5 / 3\t1\t0.7", [(1, 2), (2, 3), (3, 1)]),
        ("a,b,NULL / b,c,0.5 / c,a,0.7", [("a", "b"), ("b", "c"), ("c", "a")]),
        (" src | dst / -----+----- /    1 |   2 /    2 |   3 / (2 rows)", [(1, 2), (2, 3)]),
        (",0,1 / 0,0,1 / 1,1,2 / 2,2,0", [(0, 1), (1, 2), (2, 0)]),
        # These only look like the faults above and below.
        ("0,1 / 1,2 / 2,3", [(0, 1), (1, 2), (2, 3)]),
        ("1 2 1 / 2 3 1 / 3 1 1", [(1, 2), (2, 3), (3, 1)]),
        ("f(x),g(x) / g(x),h(x)", [("f(x)", "g(x)"), ("g(x)", "h(x)")]),
        ("user_id,friend_id / 1,2 / 2,3", [(1, 2), (2, 3)]),
        ("user_id,item_id / 1,101 / 2,102", [(1, 101), (2, 102)]),
        ("nodedef> name VARCHAR / edgedef> node1,node2,weight DOUBLE / 1,2,0.5 / 2,3,1.5", [(1, 2), (2, 3)]),
        ("row,col,calls / 0,2,1 / 1,0,2 / 2,0,2", [(0, 2), (1, 0), (2, 0)]),
        ("word,context,count / word,a,3 / a,context,2", [("a", "context"), ("word", "a")]),
    ],
)
def test_the_edges_are_found(tmp_path, table, edges):
    assert named_edges(imported(tmp_path, lines(table), directed=True)) == edges


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a b / b c 2 / c a 3", "line 1, column 3: the row has 2 cells"),
        ("(1, 2) / (2, 3)", "in brackets"),
        ("0,1,2,3,4 / 1,2,3,4,0", "like an edge_index"),
        ("0,1,0 / 1,0,1 / 0,1,0", "adjacency matrix"),
        ("% c / 3 3 2 / 1 2 1 / 2 3 1", "line of sizes.*--header edges"),
        ('{"source": 1, "target": 2} / {"source": 2, "target": 3}', "is JSON lines"),
        ('<?xml version="1.0"?> / <graphml xmlns="x"> / </graphml>', "is GraphML"),
        ("key,a,b / 1,ann,bo / 2,bo,cy", "--src a --dst b"),
        ("no,winner,loser / 1,1,8 / 2,3,9", "--src winner --dst loser"),
    ],
)
def test_a_doubt_stops_the_import_and_names_its_cause(tmp_path, table, message):
    with pytest.raises(DataError, match=message):
        imported(tmp_path, lines(table))
    assert not (tmp_path / "graph").exists()


@pytest.mark.parametrize(
    ("table", "flags", "edges"),
    [
        ("% c / 3 3 2 / 1 2 1 / 2 3 1", {"header": "edges"}, [(1, 2), (2, 3)]),
        ("% c / 3 3 2 / 1 2 1 / 2 3 1", {"header": "none"}, [(1, 2), (2, 3), (3, 3)]),
        ("0,1,0 / 1,0,1 / 0,1,0", {"src": 1, "dst": 2}, [(0, 1), (0, 1), (1, 0)]),
        ("0,1 / 1,2 / 0,1", {"header": "edges"}, [(0, 1), (1, 2)]),
    ],
)
def test_the_flag_in_a_message_settles_the_doubt(tmp_path, table, flags, edges):
    assert named_edges(imported(tmp_path, lines(table), directed=True, **flags)) == edges


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        ("user_id,item_id / 1,1 / 1,2 / 2,1", "'user_id' and 'item_id'.*--bipartite"),
        ("src,dst,timestamp / 1,2,5 / 2,3,6", "'timestamp' looks like a time.*later edges reach earlier"),
        ("1,2,2024-01-31 / 2,3,2024-02-01", "column 3 looks like a time"),
        ("".join(f"2,3,{1289241911 + k} / " for k in range(30)) + "1,2,12 1025", "column 3 looks like a time"),
        ("0,1 / 5,6 / 6,7 / 7,5", "header that pandas writes"),
        ("#REF!,20 / 20,30 / 30,10", "read as a header, though it holds an id"),
    ],
)
def test_a_smaller_doubt_is_a_warning(tmp_path, table, warning):
    with pytest.warns(ScaleGNNWarning, match=warning):
        imported(tmp_path, lines(table))


@pytest.mark.parametrize("key", ["time", "edge_time", "edge_label_index", "pos_edge_label_index"])
def test_what_a_data_has_for_another_task_is_not_ignored_silently(key):
    data = Data(x=torch.ones(2, 1), edge_index=torch.tensor([[0, 1], [1, 0]]))
    sg.load(data)
    data[key] = data.edge_index if "index" in key else torch.arange(2)
    with pytest.warns(ScaleGNNWarning, match=f"Data.{key} is ignored"):
        sg.load(data)


def test_ids_that_differ_only_in_how_an_accent_is_encoded(tmp_path):
    edges, nodes = "from,to\nann,zo\u00eb\n", "id\nann\nzoe\u0308\n"
    with pytest.warns(ScaleGNNWarning, match=r"line 2.*accents.*NFC"):
        graph = imported(tmp_path, edges, nodes)
    assert graph.num_nodes == 3
    with pytest.raises(DataError, match="NFC"):
        imported(tmp_path, edges, nodes, unknown="error")
    with pytest.raises(DataError, match="NFC"):
        read_nodes(pd.DataFrame({"id": ["zoe\u0308"]}), data_of(imported(tmp_path, edges, name="other")).names)


def test_rs_row_numbers_are_not_the_ids(tmp_path):
    graph = imported(tmp_path, "1,2\n2,3\n", R_NODES, label="group")
    assert labels_by_id(graph) == {"3": "x", "1": "y", "2": "y"}


@pytest.mark.parametrize(
    "listed",
    ['"","x" / "1",3 / "2",1', '"x" / "1" 3 / "2" 1', '"","user","group" / "1",3,"x" / "2",1,"y"', ",0 / 0,3 / 1,1"],
)
def test_nor_are_they_in_a_list_of_nodes_to_predict(tmp_path, listed):
    graph = imported(tmp_path, "1,2\n2,3\n", "id\n1\n2\n3\n")
    (tmp_path / "list.csv").write_text(lines(listed))
    assert read_nodes(tmp_path / "list.csv", data_of(graph).names).tolist() == [2, 0]


def test_predict_takes_nodes_from_r(tmp_path):
    imported(tmp_path, "1,2\n2,3\n", R_NODES, label="group")
    (tmp_path / "list.csv").write_text(R_NODES)
    command("train", tmp_path / "graph", "--epochs", 1, "--hidden", 4, "--out", tmp_path / "run")
    command("predict", tmp_path / "run", "--nodes", tmp_path / "list.csv", "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["id"].tolist() == [3, 1, 2]


def test_an_import_shows_its_first_three_edges(tmp_path, capsys):
    table = lines("from,to,w / 9,b c,0.1 / b c,7,2 / 7,9,3 / 7,7,4")
    imported(tmp_path, table, weight="w", directed=True, quiet=False)
    shown = re.search("first edges: (.*)", capsys.readouterr().err)[1]
    assert shown == "'9' -> 'b c' (weight 0.1); 'b c' -> '7' (weight 2); '7' -> '9' (weight 3)"
    found = command("import", "--edges", tmp_path / "edges.csv", "--to", tmp_path / "other")["import"]["first_edges"]
    assert [(edge["source"], edge["target"]) for edge in found] == [("9", "b c"), ("b c", "7"), ("7", "9")]


def test_so_does_an_import_of_a_source_that_is_no_table(tmp_path):
    np.savez(tmp_path / "g.npz", x=np.eye(4), edge_index=[[3, 2, 0, 1], [1, 3, 2, 3]], edge_weight=[0.1, 2, 3, 4])
    found = command("import", tmp_path / "g.npz", "--directed", "--to", tmp_path / "graph")["first_edges"]
    assert [tuple(edge.values()) for edge in found[:2]] == [("3", "1", 0.1), ("0", "2", 3)]
    assert tuple(found[2].values()) in [("2", "3", 2), ("1", "3", 4)]
    imported(tmp_path, "from,to\nann,bo\n", name="named", directed=True)
    found = command("import", tmp_path / "named", "--to", tmp_path / "copy")["first_edges"]
    assert found == [{"source": "ann", "target": "bo", "weight": None}]


def start_of_a_large_graph():
    """Sorted by source, and so sparse that the sources and the targets have no id in common. And other columns."""
    draw, rows = np.random.default_rng(0), np.arange(6000)
    return pd.DataFrame(
        {
            "tf": rows // 40,
            "gene": draw.integers(10**6, 10**7, len(rows)),
            "snapshot": rows // 35,
            "key": rows,
            "kind": draw.integers(3, size=len(rows)),
            "txn": [f"t{3 * row}" for row in rows],
            "at": draw.integers(1_500_000_000, 1_600_000_000, len(rows)),
            "verb": draw.choice(["binds", "blocks"], len(rows)),
        }
    )


@pytest.mark.parametrize("third", ["snapshot", "key", "kind", "txn", "verb"])
@pytest.mark.parametrize("header", [True, False])
def test_a_third_column_that_shares_values_with_sorted_sources_is_no_endpoint(tmp_path, third, header):
    table = start_of_a_large_graph()[["tf", "gene", third]]
    graph = imported(tmp_path, table.to_csv(index=False, header=header), directed=True)
    assert named_edges(graph) == sorted(zip(table["tf"], table["gene"], strict=True))


@pytest.mark.parametrize("columns", [["txn", "tf", "gene"], ["at", "tf", "gene"], ["tf", "verb", "gene"]])
def test_columns_with_no_id_in_common_are_told_by_their_looks(tmp_path, columns):
    with pytest.warns(ScaleGNNWarning, match="--src tf --dst gene"):
        imported(tmp_path, start_of_a_large_graph()[columns].to_csv(index=False))
