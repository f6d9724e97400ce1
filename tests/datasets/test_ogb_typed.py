"""ogbn-mag's layout, with ogb's own reader as the oracle."""

import shutil
import sys

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, InMemoryDataset

import scalegnn as sg
from scalegnn.datasets import numeric_csv
from scalegnn.errors import DataError
from scalegnn.public_graph import data_of
from tests.graph.typed_data import edge_rows
from tests.graphs import write_csv
from tests.processes import http_server

COUNTS = {"author": 70, "field_of_study": 9, "institution": 4, "paper": 50}
RELATIONS = [
    ("author", "affiliated_with", "institution"),
    ("author", "writes", "paper"),
    ("paper", "cites", "paper"),
    ("paper", "has_topic", "field_of_study"),
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """As in mag.zip."""
    monkeypatch.setattr(numeric_csv, "_BLOCK_BYTES", 700)
    random, raw = np.random.default_rng(0), tmp_path / "mag" / "raw"
    flags = ",".join(COUNTS) + "\nFalse,False,False,True\n"
    write_csv(raw / "num-node-dict.csv.gz", [list(COUNTS), list(COUNTS.values())])
    write_csv(raw / "triplet-type-list.csv.gz", RELATIONS)
    write_csv(raw / "nodetype-has-label.csv.gz", flags)
    write_csv(raw / "node-feat/paper/node-feat.csv.gz", random.normal(size=(50, 128)).round(5))
    write_csv(raw / "node-feat/paper/node_year.csv.gz", random.integers(2010, 2020, 50))
    write_csv(raw / "node-label/paper/node-label.csv.gz", random.integers(300, size=50))
    for k, relation in enumerate(RELATIONS):
        edges, place = random.integers([COUNTS[relation[0]], COUNTS[relation[2]]], size=(200, 2)), "___".join(relation)
        for name, rows in {"edge": edges, "num-edge-list": [200], "edge_reltype": [k] * 200}.items():
            write_csv(raw / "relations" / place / f"{name}.csv.gz", rows)
    write_csv(raw.parent / "split/time/nodetype-has-split.csv.gz", flags)
    for part, ids in zip(("train", "valid", "test"), np.split(random.permutation(50), [30, 42]), strict=True):
        write_csv(raw.parent / f"split/time/paper/{part}.csv.gz", ids)
    write_csv(
        raw.parent / "mapping/labelidx2venue_name.csv.gz",
        [["label idx", "venue name"], *((k, f"v{k}") for k in range(349))],
    )
    (raw.parent / "RELEASE_v2.txt").write_text("This is the second release of ogbn-mag dataset.\n")
    return raw.parent


def test_it_equals_ogbs_reader(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)
    from ogb.io.read_graph_raw import read_csv_heterograph_raw, read_node_label_hetero, read_nodesplitidx_split_hetero

    rows = np.arange(400).reshape(200, 2) / 4  # ogb's reader returns none of a typed graph's edge features
    write_csv(folder / "raw/relations/author___writes___paper/edge-feat.csv.gz", rows)
    (expected,) = read_csv_heterograph_raw(str(folder / "raw"), False, ["node_year"], ["edge_reltype"])
    graph = sg.load(folder)
    ours = graph.to_pyg()
    assert graph.num_nodes_dict == expected["num_nodes_dict"]
    assert graph.edge_types == RELATIONS + [(b, f"rev_{name}", a) for a, name, b in RELATIONS]
    for (a, name, b), edges in expected["edge_index_dict"].items():
        features = [rows.tolist()] if name == "writes" else []
        assert edge_rows(ours[a, name, b]) == sorted(zip(*edges.tolist(), *features, strict=True))
        assert edge_rows(ours[b, f"rev_{name}", a]) == sorted(zip(*edges[::-1].tolist(), *features, strict=True))
    assert list(ours.x_dict) == ["paper"]
    assert np.array_equal(ours["paper"].x, expected["node_feat_dict"]["paper"])
    assert np.array_equal(ours["paper"].y, read_node_label_hetero(str(folder / "raw"))["paper"][:, 0])
    for found, by_type in zip(
        graph.splits.values(), read_nodesplitidx_split_hetero(str(folder / "split/time")), strict=True
    ):
        assert np.array_equal(found, by_type["paper"])
    assert (graph.num_classes, graph.class_names[7]) == (349, "v7")
    assert sg.load(folder, directed=True).edge_types == RELATIONS


def test_by_name_from_a_server_and_from_the_folders_that_ogb_and_pyg_leave(folder, tmp_path, monkeypatch):
    expected = data_of(sg.load(folder)).contents()
    archive = shutil.make_archive(str(folder), "zip", folder.parent, folder.name)
    with open(archive, "rb") as file, http_server({"/mag.zip": file.read()}) as server:
        monkeypatch.setenv("SCALEGNN_OGB_URL", server.url)
        assert data_of(sg.load("ogbn-mag")).contents() == expected
    assert sg.load("ogbn-mag", target="author").target == "author"
    shutil.copytree(folder, tmp_path / "dataset/ogbn_mag")
    assert data_of(sg.load("ogbn-mag", root=tmp_path / "dataset")).contents() == expected

    (folder / "raw/triplet-type-list.csv.gz").unlink()
    (folder / "split").rename(folder / "raw/split")
    assert data_of(sg.load(folder)).contents() == expected


def test_ogbs_pyg_dataset(folder):
    """PygNodePropPredDataset holds a Data of dicts, and keeps the split beside it."""
    graph = sg.load(folder, directed=True)
    typed = graph.to_pyg()

    class Dataset(InMemoryDataset):
        def len(self):
            return 1

        def get(self, index):
            dicts = {"x_dict": typed.x_dict, "edge_index_dict": typed.edge_index_dict}
            return Data(num_nodes_dict=COUNTS, y_dict={"paper": typed["paper"].y[:, None]}, **dicts)

        def get_idx_split(self):
            return {part: {"paper": ids} for part, ids in graph.splits.items()}

    found = sg.load(Dataset())
    assert data_of(found).fingerprint() == data_of(graph).fingerprint()
    assert torch.equal(found.splits["test"], graph.splits["test"])
    assert torch.equal(found.to_pyg()["paper"].y, typed["paper"].y)


@pytest.mark.parametrize(
    ("file", "rows", "message"),
    [
        ("relations/author___writes___paper/edge", [[0, 50]] * 200, "writes.*type 'paper': node id 50"),
        ("relations/paper___cites___paper/edge", [[0, 1]], "cites.*has 1 edges"),
        ("node-feat/paper/node-feat", [[0.5]] * 49, "49 feature rows"),
        ("node-label/paper/node-label", [1, 2], "2 labels for 50 nodes"),
        ("num-node-dict", [list(COUNTS)], "one line with the node types"),
        ("num-node-dict", [["../paper"], [3]], "one line with the node types"),
        ("triplet-type-list", [["paper", "in", "book"]], "'paper, in, book' is not"),
        ("triplet-type-list", [["paper", "likes", "paper"]], "paper___likes___paper lacks"),
    ],
)
def test_a_fault_names_its_file(folder, file, rows, message):
    write_csv(folder / "raw" / f"{file}.csv.gz", rows)
    with pytest.raises(DataError, match=message):
        sg.load(folder)
