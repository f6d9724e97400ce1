"""Edge features and integer node features stay with their edges and nodes, whatever is done to the graph."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, sort_edge_index, to_undirected
from typer.testing import CliRunner

import scalegnn as sg
from scalegnn.cli.app import app
from scalegnn.datasets.sources import load_data
from scalegnn.graph import edges
from scalegnn.graph.data import GraphData
from scalegnn.graph.stored import graph_writer
from scalegnn.public_graph import data_of
from tests.graphs import awkward, numbered, sage_trainer

LOOPS = torch.tensor([[0, 1, 2], [0, 1, 2]])


def rows_of(data):
    return sorted(zip(data.edge_index.T.tolist(), data.edge_attr.tolist(), strict=True))


def version_of(folder):
    return json.loads((folder / "manifest.json").read_text())["version"]


@pytest.mark.parametrize("is_sorted", [False, True])
def test_edge_order_finds_each_of_the_users_edges(is_sorted):
    data = numbered(awkward())
    if is_sorted:
        data.edge_index, data.edge_attr = sort_edge_index(data.edge_index, data.edge_attr)
    graph = load_data(data)
    positions = graph.edge_order()
    assert np.array_equal(graph.topology.edge_index()[:, positions], data.edge_index)
    assert np.array_equal(graph.edge_features.read(positions), data.edge_attr)


def test_they_survive_saving_reordering_pickling_and_pygs_stores(tmp_path):
    data = numbered(awkward(weighted=True))
    data.x = 2**40 + torch.arange(240).view(120, 2)
    graph = sg.load(data)
    graph.save(tmp_path / "saved")
    saved, ordered = sg.load(tmp_path / "saved"), sg.sampling.reorder(graph, tmp_path / "ordered", parts=5)
    copies = [graph, saved, ordered, sg.load(ordered.to_pyg_stores()), sg.load(saved, feature_format="bf16")]
    for copy in copies + [pickle.loads(pickle.dumps(one)) for one in copies[:3]]:
        assert rows_of(copy.to_pyg()) == rows_of(data)
        assert torch.equal(copy.to_pyg().x, data.x)
        assert copy.num_edge_features == 3
    assert version_of(tmp_path / "saved") == 2
    assert data_of(saved).contents() == data_of(graph).contents()
    assert len(pickle.dumps(saved)) < 2000


@pytest.mark.parametrize("feature_format", [None, "bf16", "int8", "sparse"])
@pytest.mark.parametrize("largest", [7, 1001, 16_777_217, -(2**62) - 1])
@pytest.mark.filterwarnings("ignore:int8 leaves")
def test_integers_stay_exact_and_small_ones_take_no_room(largest, feature_format, tmp_path):
    codes = torch.tensor([largest, largest - 1, 0])
    graph = sg.load(Data(x=codes, edge_index=LOOPS), feature_format=feature_format)
    graph.save(tmp_path / "graph")
    for copy in (graph, sg.load(tmp_path / "graph")):
        assert (copy.to_pyg().x.dtype, copy.to_pyg().x.tolist()) == (torch.int64, codes.tolist())
    is_held = largest == 7 or (largest == 1001 and feature_format in (None, "sparse"))
    assert version_of(tmp_path / "graph") == (1 if is_held else 2)
    assert (tmp_path / "graph/integers.bin").exists() != is_held


@pytest.mark.parametrize("values", [[3, -2, 100], [2**53 + 1, 0, 1], [0.5, 1.0, 2.0]])
def test_a_flat_edge_attr_keeps_its_shape_and_type(values, tmp_path):
    sg.load(Data(edge_index=LOOPS, edge_attr=torch.tensor(values), num_nodes=3)).save(tmp_path / "graph")
    torch.testing.assert_close(sg.load(tmp_path / "graph").to_pyg().edge_attr, torch.tensor(values), atol=0, rtol=0)


def test_a_graph_without_edges_keeps_their_width(tmp_path):
    sg.load(Data(edge_index=LOOPS[:, :0], edge_attr=torch.empty(0, 4), num_nodes=3)).save(tmp_path / "graph")
    assert sg.load(tmp_path / "graph").to_pyg().edge_attr.shape == (0, 4)


@pytest.mark.parametrize(
    ("edge_attr", "cause"),
    [
        (torch.ones(2, 2), r"shape \[3\]"),
        (torch.ones(3, 2, 2), r"\[3, 2, 2\]"),
        (torch.tensor([1, 1e30, 1]) ** 2, "edge 1"),
    ],
)
def test_an_unusable_edge_attr_is_left_out_with_the_cause(edge_attr, cause):
    with pytest.warns(UserWarning, match=f"left out.*{cause}"):
        assert sg.load(Data(edge_index=LOOPS, edge_attr=edge_attr, num_nodes=3)).num_edge_features == 0


@pytest.mark.parametrize("direction", ["keep", "mirror", "symmetrise"])
def test_sorting_in_chunks_on_disk_and_in_memory_agree_with_pyg(direction, tmp_path, monkeypatch):
    monkeypatch.setattr(edges, "_CHUNK_EDGES", 37)
    data = numbered(awkward())
    index, values = data.edge_index.numpy(), data.edge_attr.numpy()
    with graph_writer(tmp_path / "graph", "graph") as writer:
        with writer.edges(120, direction, weighted=True, num_features=3) as sorter:
            sorter.add(*index, values[:, 2], "test", values)
        writer.features(iter([data.x.numpy()]))
        writer.finish(None, [])
    stored = GraphData.open(tmp_path / "graph")
    in_memory = edges.build_edge_features(values, index, stored.topology, direction)
    assert np.array_equal(in_memory.array, stored.edge_features.array)

    if direction == "mirror":
        data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], dim=1)
        data.edge_attr = data.edge_attr.repeat(2, 1)
    elif direction == "symmetrise":
        data.edge_index, data.edge_attr = to_undirected(data.edge_index, data.edge_attr, reduce="mean")
    ours, theirs = rows_of(sg.load(tmp_path / "graph").to_pyg()), rows_of(data)
    torch.testing.assert_close(ours, theirs)


def test_merged_edges_of_a_npz_file_keep_the_first_code_in_both_directions(tmp_path):
    np.savez(tmp_path / "graph.npz", edge_index=[[0, 1, 1], [1, 0, 2]], edge_attr=[5, 8, 3])
    assert rows_of(sg.load(tmp_path / "graph.npz").to_pyg()) == [([0, 1], 5), ([1, 0], 5), ([1, 2], 3), ([2, 1], 3)]


@pytest.mark.parametrize("method", ["features", "matching", "partition", "random"])
def test_a_coarse_edge_has_the_weighted_mean_of_its_edges_features(method, monkeypatch):
    monkeypatch.setattr("scalegnn.coarsening.pooling._VALUES_AT_ONCE", 500)
    data = numbered(awkward(weighted=True))
    coarse = sg.coarsening.coarsen(data, 0.3, method=method, quiet=True)
    ends = torch.tensor(coarse.coarsening.mapping).long()[data.edge_index]
    kept = (ends >= 0).all(0)
    weighted = torch.cat([data.edge_attr * data.edge_weight[:, None], data.edge_weight[:, None]], dim=1)
    pairs, sums = coalesce(ends[:, kept], weighted[kept])
    expected = dict(zip(map(tuple, pairs.T.tolist()), (sums[:, :3] / sums[:, 3:]).tolist(), strict=True))
    ours = coarse.to_pyg()
    assert ours.num_edges > 0
    torch.testing.assert_close(
        ours.edge_attr, torch.tensor([expected[tuple(one)] for one in ours.edge_index.T.tolist()])
    )


def test_a_coarse_graph_has_the_codes_of_representatives():
    data = awkward(weighted=True)
    data.x, data.edge_attr = 2**30 + torch.arange(120), torch.arange(data.num_edges)
    coarse = sg.coarsening.coarsen(data, 0.3, method="matching", quiet=True)
    mapping, ours = torch.tensor(coarse.coarsening.mapping).long(), coarse.to_pyg()
    degrees = data.edge_index[1].bincount(minlength=120)
    for group, code in enumerate(ours.x - 2**30):
        assert (mapping[code], degrees[code]) == (group, degrees[mapping == group].max())
    ends = mapping[data.edge_index]
    for pair, code in zip(ours.edge_index.T, ours.edge_attr, strict=True):
        merged = (pair[:, None] == ends).all(0)
        assert merged[code]
        assert data.edge_weight[code] == data.edge_weight[merged].max()


def test_the_fingerprint_ignores_them_and_a_checkpoint_does_not(tmp_path):
    plain, data = awkward(), numbered(awkward())
    assert load_data(plain).fingerprint() == load_data(data).fingerprint()
    assert load_data(plain).extra_fingerprint() is None
    # A version that left edge_attr out wrote the checkpoint that the plain graph writes now.
    sage_trainer(plain, checkpoint=tmp_path / "run").fit(1)
    assert len(sage_trainer(data, checkpoint=tmp_path / "run", resume=True).fit(2).epochs) == 2
    data.edge_attr = data.edge_attr + 1
    with pytest.raises(sg.ScaleGNNError, match="edge features or integer features differ"):
        sage_trainer(data, checkpoint=tmp_path / "run", resume=True).fit(3)


def test_info_names_them(tmp_path):
    sg.load(Data(x=torch.arange(3), edge_index=LOOPS, edge_attr=torch.ones(3, 2))).save(tmp_path / "graph")
    printed = CliRunner().invoke(app, ["info", str(tmp_path / "graph")]).output
    assert "3 directed, with 2 features each" in printed
    assert "1 (integers, as fp32)" in printed


def test_a_damaged_file_of_edge_features_is_named(tmp_path):
    sg.load(numbered(awkward())).save(tmp_path / "graph")
    with open(tmp_path / "graph/edge_features.bin", "r+b") as file:
        file.write(b"spoilt")
    with pytest.raises(sg.ScaleGNNError, match=r"edge_features\.bin is damaged"):
        sg.load(tmp_path / "graph").to_pyg()
