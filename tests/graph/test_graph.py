import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData
from torch_geometric.datasets import KarateClub
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

import scalegnn as sg
from scalegnn.graph import arrays, edges
from scalegnn.public_graph import data_of
from tests.graphs import awkward, edge_list, sage_trainer

FIXTURE = Path(__file__).parents[1] / "fixtures/graph-v1"


def assert_same(graph, data):
    ours = graph.to_pyg()
    assert edge_list(ours) == edge_list(data)
    for key in ("x", "y", "train_mask", "val_mask", "test_mask"):
        assert torch.equal(ours[key], data[key])


@pytest.mark.parametrize("weighted", [False, True])
def test_a_data_is_taken_as_it_is_and_survives_saving(tmp_path, weighted, monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 500)
    data = awkward(weighted=weighted)
    graph = sg.load(data)
    assert_same(graph, data)
    graph.save(tmp_path / "graph")
    sg.load(tmp_path / "graph").save(tmp_path / "graph")
    assert_same(sg.load(tmp_path / "graph"), data)
    assert data_of(sg.load(tmp_path / "graph")).fingerprint() == data_of(graph).fingerprint()
    assert [path.name for path in tmp_path.iterdir()] == ["graph"]


@given(
    st.integers(0, 999), st.integers(1, 3000), st.integers(0, 300), st.sampled_from(["keep", "mirror", "symmetrise"])
)
def test_edges_are_sorted_as_pyg_would(seed, nodes, count, direction):
    torch.manual_seed(seed)
    index, weights = torch.randint(nodes, (2, count)) // torch.randint(1, 400, (1,)), torch.rand(count)
    expected = {
        "keep": (index, weights),
        "mirror": (torch.cat([index, index.flip(0)], dim=1), weights.repeat(2)),
        "symmetrise": to_undirected(index, weights, nodes, reduce="max"),
    }[direction]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edges, "_CHUNK_EDGES", 37)
        topology = edges.build_topology(index.numpy(), weights.numpy(), nodes, direction, "test")
    ours = Data(edge_index=topology.edge_index(), edge_weight=topology.weights)
    assert topology.num_nodes == nodes
    assert edge_list(ours) == edge_list(Data(edge_index=expected[0], edge_weight=expected[1]))


def test_datasets_sparse_adjacency_and_other_types():
    data = awkward().coalesce()
    transposed = to_torch_csr_tensor(data.edge_index.flip(0), size=(120, 120))
    graph = sg.load(Data(x=data.x.double().to_sparse(), adj_t=transposed, y=data.y.int(), num_nodes=120))
    assert edge_list(graph.to_pyg()) == edge_list(data)
    assert torch.equal(graph.to_pyg().x, data.x)
    assert {part: len(ids) for part, ids in sg.load(KarateClub()).splits.items()} == {"train": 4, "valid": 0, "test": 0}


def test_without_a_split_a_fixed_one_is_made_and_announced(capsys):
    data = awkward()
    data.y[100:] = -1
    del data.train_mask, data.val_mask, data.test_mask
    split = sg.load(data).splits
    assert "60/20/20" in capsys.readouterr().err
    assert [len(ids) for ids in split.values()] == [60, 20, 20]
    assert sorted(torch.cat(list(split.values())).tolist()) == list(range(100))
    assert torch.equal(sg.load(data).splits["valid"], split["valid"])


@pytest.mark.parametrize(
    ("key", "place", "value", "message"),
    [
        ("edge_index", (0, 5), -1, "node id -1 is out of range"),
        ("edge_index", (1, 5), 120, "node id 120 is out of range"),
        ("x", (17, 3), torch.nan, "node 17, column 3"),
        ("x", (119, 0), torch.inf, "node 119, column 0"),
        ("edge_weight", 4, torch.nan, "has weight nan"),
        ("y", 8, -7, "node 8 has the label -7"),
        ("val_mask", 0, True, "the train and valid splits share 1 nodes, such as node 0"),
        ("train_mask", slice(None), False, "the train split is empty"),
    ],
)
def test_bad_values_are_named(key, place, value, message):
    data = awkward(weighted=True)
    data[key][place] = value
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.load(data)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"train": [0, -1]}, "node id -1"),
        ({"train": [120]}, "node id 120"),
        ({"train": [4, 4]}, "node 4 more than once"),
        ({"train": [True, False]}, "the mask has 2 entries"),
        ({"train": [1], "dev": [2]}, "needs the keys"),
        (3, "There is no split 3"),
    ],
)
def test_bad_splits_are_named(split, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.load(awkward(), split=split)


@pytest.mark.parametrize(
    ("source", "message"),
    [(HeteroData(), "no node types"), (np.eye(3), "Cannot load a ndarray"), (Data(x=torch.eye(3)), "no edge_index")],
)
def test_other_objects_are_refused(source, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.load(source)


def test_a_version_1_graph_opens_whole():
    graph = sg.load(FIXTURE)
    data = graph.to_pyg()
    assert edge_list(data) == [(0, 1, 0.5), (1, 2, 1.0), (1, 2, 2.0), (2, 0, 1.5), (3, 3, 4.0), (4, 5, 1.0)]
    assert torch.equal(data.x, torch.arange(12.0).view(6, 2))
    assert data.y.tolist() == [0, 1, 2, 1, 0, -1]
    assert graph.class_names == ("books", "música", "")
    assert {part: ids.tolist() for part, ids in graph.splits.items()} == {"train": [0, 1], "valid": [2, 3], "test": [4]}
    assert sg.load(FIXTURE, split=1).splits["train"].tolist() == [2, 3]


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FIXTURE, tmp_path / "graph"))


@pytest.mark.parametrize("name", ["indices.bin", "indptr.bin", "features.bin", "labels.bin", "split-0-train.bin"])
def test_damage_is_found_before_any_kernel_runs(stored, name):
    content = (stored / name).read_bytes()
    (stored / name).write_bytes(content[:-1] + b"\x7f")
    with pytest.raises(sg.ScaleGNNError, match=f"{name} is damaged"):
        sage_trainer(sg.load(stored))
    (stored / name).write_bytes(content[:-1])
    with pytest.raises(sg.ScaleGNNError, match=f"{name} has {len(content) - 1} bytes"):
        sg.load(stored)


def test_ids_out_of_range_are_found_even_with_right_checksums(stored):
    indices = np.array([0, 0, 0, 0, 0, 6], np.int32)
    indices.tofile(stored / "indices.bin")
    manifest = json.loads((stored / "manifest.json").read_text())
    manifest["edge_sets"]["edges"]["indices"]["xxh3_64"] = arrays.checksums(indices)
    (stored / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(sg.ScaleGNNError, match="node id 6 is out of range"):
        sage_trainer(sg.load(stored))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 99', "Upgrade scalegnn"),
        ('"indices.bin"', '"../indices.bin"', "is damaged"),
        ('"int32"', '"object"', "is damaged"),
        ('"node_sets"', '"nodes"', "is damaged"),
        ("{", "", "not valid JSON"),
    ],
)
def test_a_bad_manifest_is_refused(stored, old, new, message):
    (stored / "manifest.json").write_text((stored / "manifest.json").read_text().replace(old, new))
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.load(stored)


def test_saving_never_removes_a_file_of_the_users(stored):
    (stored / "notes.txt").write_text("mine")
    with pytest.raises(sg.ScaleGNNError, match=r"notes\.txt"):
        sg.load(awkward()).save(stored)
    assert (stored / "notes.txt").read_text() == "mine"
    assert sg.load(stored).num_nodes == 6


def test_a_given_split_replaces_a_faulty_one():
    data = awkward()
    data.val_mask = data.train_mask
    assert sg.load(data, split={"train": [5], "val": [6]}).splits["valid"].tolist() == [6]
