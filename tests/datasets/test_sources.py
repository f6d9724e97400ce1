import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import scipy.sparse
import torch
import torch_geometric.datasets
from torch_geometric.data import Data
from torch_geometric.utils import to_scipy_sparse_matrix, to_undirected

import scalegnn as sg
from scalegnn.files import cache_folder, short_hash
from tests.graphs import awkward, edge_list, learnable, npz_file
from tests.processes import http_server


def benchmark_layout(data):
    matrices = {"adj": to_scipy_sparse_matrix(data.edge_index, data.edge_weight, data.num_nodes).tocsr()}
    matrices["attr"] = scipy.sparse.csr_matrix(data.x.numpy())
    parts = ("data", "indices", "indptr", "shape")
    return {f"{name}_{part}": getattr(m, part) for name, m in matrices.items() for part in parts} | {"labels": data.y}


@pytest.mark.parametrize("layout", ["benchmark", "heterophilous", "pyg"])
def test_npz_layouts_are_symmetrised_unless_directed(tmp_path, layout):
    data, path = awkward().coalesce(), tmp_path / "graph.npz"
    if layout == "benchmark":
        np.savez(path, **benchmark_layout(data), metadata={"pickled": True}, class_names=np.array(list("abcd"), object))
    elif layout == "heterophilous":
        np.savez(path, edges=data.edge_index.T, node_features=data.x, node_labels=data.y)
    else:
        npz_file(path, data)
    ours = sg.load(path).to_pyg()
    assert edge_list(ours) == edge_list(Data(edge_index=to_undirected(data.edge_index)))
    assert edge_list(sg.load(path, directed=True).to_pyg()) == edge_list(data)
    assert torch.equal(ours.x, data.x)
    assert torch.equal(ours.y, data.y)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.savez(tmp_path / "graph.npz", edge_index=np.array([trap], object))
    (tmp_path / "graph.pt").write_bytes(pickle.dumps(trap))
    (tmp_path / "Cora/raw").mkdir(parents=True)
    for part in ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index"):
        (tmp_path / f"Cora/raw/ind.cora.{part}").write_bytes(pickle.dumps(trap))
    for source, options, message in [
        (tmp_path / "graph.npz", {}, "pickled Python objects"),
        (tmp_path / "graph.pt", {}, "is a pickle"),
        (awkward(), {"split": tmp_path / "graph.pt"}, "Pickles are not read"),
        ("cora", {"root": tmp_path}, "not a Planetoid file"),
    ]:
        with pytest.raises(sg.ScaleGNNError, match=message):
            sg.load(source, **options)
    assert not (tmp_path / "sprung").exists()


def test_unreadable_sources_are_named(tmp_path):
    np.savez(tmp_path / "split.npz", train=[1])
    (tmp_path / "cut.npz").write_bytes(npz_file(tmp_path / "whole.npz", awkward()).read_bytes()[:900])
    np.savez(tmp_path / "range.npz", **benchmark_layout(awkward()) | {"adj_shape": (120, 100)})
    for source, message in {
        tmp_path / "split.npz": "holds no graph",
        tmp_path / "cut.npz": r"cut\.npz is not a readable",
        tmp_path / "range.npz": "100 columns, and holds the index",
        tmp_path / "absent": "does not exist",
        tmp_path: "is not a stored graph",
        "coro": "neither an existing path nor a known data set",
        "synthetic:products:tiny": "Write synthetic:products",
    }.items():
        with pytest.raises(sg.ScaleGNNError, match=message):
            sg.load(source)


@pytest.mark.parametrize(
    ("name", "kind", "file"),
    [("amazon-photo", "Amazon", "amazon_electronics_photo.npz"), ("Coauthor/CS", "Coauthor", "ms_academic_cs.npz")],
)
def test_pyg_names_download_once(name, kind, file, monkeypatch):
    content = io.BytesIO()
    np.savez(content, **benchmark_layout(learnable()))
    with http_server({f"/{file}": content.getvalue()}) as server:
        monkeypatch.setattr(getattr(torch_geometric.datasets, kind), "url", server.url + "/")
        graphs = [sg.load(name), sg.load(name)]
        assert len(server.ranges) == 1
    assert [(graph.num_nodes, graph.num_classes) for graph in graphs] == [(400, 4)] * 2


@pytest.mark.parametrize("name", ["flickr", "amazon-products", "reddit"])
def test_pyg_names_from_raw_files(tmp_path, name):
    data, raw = learnable().coalesce(), tmp_path / "raw"
    raw.mkdir()
    adjacency = to_scipy_sparse_matrix(data.edge_index)
    if name == "reddit":
        types = 1 + data.val_mask + 2 * data.test_mask
        np.savez(raw / "reddit_data.npz", feature=data.x, label=data.y, node_types=types)
        scipy.sparse.save_npz(raw / "reddit_graph.npz", adjacency)
    else:
        labels = data.y if name == "flickr" else torch.nn.functional.one_hot(data.y)
        scipy.sparse.save_npz(raw / "adj_full.npz", adjacency.tocsr())
        np.save(raw / "feats.npy", data.x)
        (raw / "class_map.json").write_text(json.dumps(dict(enumerate(labels.tolist()))))
        roles = {"tr": data.train_mask, "va": data.val_mask, "te": data.test_mask}
        (raw / "role.json").write_text(json.dumps({key: np.flatnonzero(mask).tolist() for key, mask in roles.items()}))
    graph = sg.load(name, root=tmp_path)
    assert graph.task == ("multilabel" if name == "amazon-products" else "multiclass")
    assert edge_list(graph.to_pyg()) == edge_list(data)
    assert torch.equal(graph.to_pyg().test_mask, data.test_mask)
    assert not (tmp_path / "processed").exists()


def test_the_synthetic_graph_has_its_stated_shape_and_is_frozen():
    graph = sg.load("synthetic:products:0.02")
    data = graph.to_pyg()
    degree = data.edge_index[1].bincount(minlength=graph.num_nodes).float()
    assert (graph.num_nodes, graph.num_edges, graph.num_features, graph.num_classes) == (48_981, 2_474_366, 100, 47)
    assert [len(ids) for ids in graph.splits.values()] == [3932, 786, 44_263]
    assert 24 <= degree.median() <= 29
    assert 120 < degree[data.train_mask].mean() < 155
    assert 0.77 < (data.y[data.edge_index[0]] == data.y[data.edge_index[1]]).float().mean() < 0.84
    assert (data.y[1:] == data.y[:-1]).float().mean() < 0.2
    assert (int(data.edge_index.prod(0).sum()), int(data.y.sum())) == (1490097531484032, 329158)
    assert data.x[-1, -1].item() == pytest.approx(0.3976307)


def test_cora_by_name_equals_pygs(real_data, tmp_path):
    shutil.copytree(real_data / "planetoid", tmp_path / "copy", copy_function=shutil.copyfile)
    (tmp_path / "copy/Cora").chmod(0o755)
    ours = sg.load("Cora", root=tmp_path / "copy").to_pyg()
    assert edge_list(sg.load(tmp_path / "copy").to_pyg()) == edge_list(ours)
    theirs = torch_geometric.datasets.Planetoid(str(tmp_path / "copy"), "Cora")[0]
    assert edge_list(ours) == edge_list(theirs)
    assert all(torch.equal(ours[key], theirs[key]) for key in ("x", "y", "train_mask", "val_mask", "test_mask"))


def test_a_table_that_the_last_release_cached_is_read_again(tmp_path):
    (table := tmp_path / "edges.csv").write_text("id,from_user,to_user\n1,ann,bo\n2,bo,cy\n")
    (misread := tmp_path / "misread.csv").write_text("src,dst\n1,ann\n2,bo\n")
    stamps = [(str(table.resolve()), table.stat().st_size, table.stat().st_mtime_ns)]
    sg.load(misread).save(cache_folder() / "graphs" / f"edges.csv-{short_hash((1, (stamps, False), None))}")
    assert sorted(sg.load(table).node_ids) == ["ann", "bo", "cy"]


def test_real_npz_files(real_data):
    amazon = sg.load(real_data / "amazon-computers/graph.npz", split=real_data / "amazon-computers/split.npz")
    assert (amazon.num_nodes, amazon.num_edges, amazon.num_features, amazon.num_classes) == (13_752, 491_722, 767, 10)
    assert [len(ids) for ids in amazon.splits.values()] == [8251, 2750, 2751]
    assert sg.load(real_data / "cora-npz/cora.npz", directed=True).num_edges == 5429
    tolokers = sg.load(real_data / "tolokers/tolokers.npz", split=3)
    assert (tolokers.num_edges, tolokers.task) == (1_038_000, "binary")
    assert np.array_equal(tolokers.to_pyg().val_mask, np.load(real_data / "tolokers/tolokers.npz")["val_masks"][3])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"edges": [["a", "b"]]}, "must be whole numbers"),
        ({"edges": [[0, 10**13]]}, "Number the nodes from 0"),
        ({"edges": [[0, 1]], "edge_weight": ["heavy"]}, "weights must be numbers"),
    ],
)
def test_bare_edge_lists_are_checked(tmp_path, arrays, message):
    np.savez(tmp_path / "graph.npz", **arrays)
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.load(tmp_path / "graph.npz")
