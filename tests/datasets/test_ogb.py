import gzip
import json
import os
import shutil
import signal
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

import scalegnn as sg
from scalegnn.datasets import npz_file, numeric_csv
from scalegnn.public_graph import data_of
from tests.graphs import awkward, edge_list, ogb_folder, write_csv
from tests.processes import http_server, python


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(numeric_csv, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(npz_file, "_CHUNK_BYTES", 700)


@pytest.fixture
def folder(tmp_path):
    return ogb_folder(tmp_path / "products", awkward())


def zipped(folder):
    return shutil.make_archive(str(folder), "zip", folder.parent, folder.name)


def lines(path):
    return gzip.decompress(path.read_bytes()).decode().splitlines(keepends=True)


@pytest.mark.parametrize("as_zip", [False, True])
def test_csv_equals_ogbs_reader(folder, as_zip, monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)
    from ogb.io.read_graph_raw import read_csv_graph_raw

    (expected,) = read_csv_graph_raw(str(folder / "raw"), add_inverse_edge=True)
    ours, data = sg.load(zipped(folder) if as_zip else folder).to_pyg(), awkward()
    assert edge_list(ours) == edge_list(Data(edge_index=expected["edge_index"]))
    assert np.array_equal(ours.x, expected["node_feat"])
    assert torch.equal(ours.y, data.y)
    assert torch.equal(ours.val_mask, data.val_mask)


@pytest.mark.parametrize("fortran", [False, True])
def test_binary_form_with_unlabelled_nodes(tmp_path, fortran):
    data = awkward()
    data.y = data.y.float().masked_fill(torch.arange(120) % 7 == 0, torch.nan)
    if fortran:
        data.edge_index, data.x = data.edge_index.T.contiguous().T, data.x.T.contiguous().T
    folder = ogb_folder(tmp_path / "papers", data, binary=True, split="time")
    ours = sg.load(folder).to_pyg()
    assert edge_list(ours) == edge_list(Data(edge_index=to_undirected(data.edge_index)))
    assert torch.equal(ours.x, data.x)
    assert torch.equal(ours.y, data.y.nan_to_num(-1).long())
    assert edge_list(sg.load(folder, directed=True).to_pyg()) == edge_list(data)


def test_edge_features_are_kept_and_also_become_node_features(tmp_path):
    data = awkward()
    data.y = torch.randint(2, (120, 112))
    folder, values = ogb_folder(tmp_path / "proteins", data, split="species"), torch.rand(data.num_edges, 3)
    (folder / "raw/node-feat.csv.gz").unlink()
    write_csv(folder / "raw/edge-feat.csv.gz", values.numpy())
    graph = sg.load(folder)
    expected = torch.zeros(120, 3).index_reduce(
        0, data.edge_index.ravel(), values.repeat(2, 1), "mean", include_self=False
    )
    assert (graph.task, graph.num_classes) == ("multilabel", 112)
    torch.testing.assert_close(graph.to_pyg().x, expected)
    both_ways = torch.cat([data.edge_index, data.edge_index.flip(0)], dim=1)  # as ogb adds them, with none merged
    ours = graph.to_pyg()
    assert sorted(zip(ours.edge_index.T.tolist(), ours.edge_attr.tolist(), strict=True)) == sorted(
        zip(both_ways.T.tolist(), values.repeat(2, 1).tolist(), strict=True)
    )


def test_by_name_from_a_server_and_then_from_the_cache(folder, monkeypatch):
    with open(zipped(folder), "rb") as file, http_server({"/products.zip": file.read()}) as server:
        monkeypatch.setenv("SCALEGNN_OGB_URL", server.url)
        server.cuts = [3000]
        first, second = sg.load("ogbn-products"), sg.load("ogbn-products")
        assert server.ranges == [None, "bytes=3000-"]
    assert data_of(first).fingerprint() == data_of(second).fingerprint() == data_of(sg.load(folder)).fingerprint()
    assert first.num_classes == 47


def test_proteins_by_name_has_the_edge_features_that_ogb_reads(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)
    from ogb.io.read_graph_raw import read_csv_graph_raw

    data = awkward()
    data.y = torch.randint(2, (120, 112))
    folder = ogb_folder(tmp_path / "proteins", data, split="species")
    (folder / "raw/node-feat.csv.gz").unlink()
    write_csv(folder / "raw/edge-feat.csv.gz", torch.rand(data.num_edges, 8).numpy())
    (expected,) = read_csv_graph_raw(str(folder / "raw"), add_inverse_edge=True)
    with open(zipped(folder), "rb") as file, http_server({"/proteins.zip": file.read()}) as server:
        monkeypatch.setenv("SCALEGNN_OGB_URL", server.url)
        ours = sg.load("ogbn-proteins").to_pyg()
    assert sorted(zip(ours.edge_index.T.tolist(), ours.edge_attr.tolist(), strict=True)) == sorted(
        zip(expected["edge_index"].T.tolist(), expected["edge_feat"].tolist(), strict=True)
    )


@pytest.mark.parametrize(
    ("rows", "value", "cause"),
    [(-1, 1.0, "has 699 rows for 700 edges"), (1, 1.0, "more rows than"), (0, np.inf, "edge 650, column 1")],
)
def test_edge_features_that_do_not_fit_are_refused(tmp_path, rows, value, cause):
    data = awkward()
    data.edge_index, values = data.edge_index[:, :700], np.ones((700 + rows, 2))
    folder = ogb_folder(tmp_path / "graph", data)
    values[650, 1] = value
    write_csv(folder / "raw/edge-feat.csv.gz", values)
    with pytest.raises(sg.ScaleGNNError, match=f"edge-feat.*{cause}"):
        sg.load(folder)


def test_by_name_from_the_folder_that_ogb_left(folder):
    folder.rename(folder.with_name("ogbn_products"))
    assert sg.load("ogbn-products", root=folder.parent).num_nodes == 120


@pytest.mark.cold
def test_twice_offline_with_no_prompt_socket_or_pickle(folder):
    (folder / "processed").mkdir()
    (folder / "processed/data_processed").write_bytes(b"not even a pickle")
    before = sorted(folder.rglob("*"))
    script = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "builtins.input"):
        raise SystemExit(event)
    if event == "open" and "processed" in str(arguments[0]):
        raise SystemExit("opened the pickle")
sys.addaudithook(refuse)
import scalegnn as sg
from scalegnn.public_graph import data_of
print(len({data_of(sg.load(sys.argv[1])).fingerprint() for _ in range(2)}), "ogb" in sys.modules)
"""
    done = python("-c", script, folder)
    assert done.stdout.split() == ["1", "False"], done.stderr
    assert done.stderr.count("Preparing") == 1
    assert sorted(folder.rglob("*")) == before


def test_a_changed_folder_is_read_again(folder):
    sg.load(folder)
    write_csv(folder / "raw/node-label.csv.gz", [2] * 120)
    assert set(sg.load(folder).to_pyg().y.tolist()) == {2}


@pytest.mark.parametrize(
    "change", [str, lambda t: t.replace("\n", "\r\n"), lambda t: "\ufeff" + t + "\n\n", str.rstrip]
)
def test_plain_csv_as_editors_save_it(folder, change):
    expected = sg.load(folder).to_pyg()
    for path in list(folder.rglob("*.gz")):
        path.with_suffix("").write_bytes(change("".join(lines(path))).encode())
        path.unlink()
    ours = sg.load(folder).to_pyg()
    assert all(torch.equal(ours[key], value) for key, value in expected.items())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "raw/node-label",
            lambda r: [*r[:5], "\n", *r[6:]],
            "line 6 is blank: there are 119 labels on 120 lines, for 120",
        ),
        ("raw/node-label", lambda r: [*r[:5], "\n", *r[5:]], "120 labels on 121 lines"),
        ("raw/node-label", lambda r: [line.strip() + ",\n" for line in r], "trailing commas"),
        ("raw/edge", lambda r: ["1.5,3\n", *r[1:]], "'1.5' is not a whole number"),
        ("raw/node-label", lambda r: r[1:], "119 labels for 120 nodes"),
        ("raw/node-feat", lambda r: r + r[:2], "122 feature rows, and the graph has 120 nodes"),
        ("raw/node-feat", lambda r: [*r[:90], "1," * 19 + "nan\n", *r[91:]], "node 90, column 19"),
        ("raw/node-feat", lambda r: [*r[:90], "1,2\n", *r[91:]], "Row #91: Expected 20 columns, got 2"),
        ("raw/edge", lambda r: [*r[:-1], "3,120\n"], "node id 120 is out of range"),
        ("raw/edge", lambda r: ["-1,3\n", *r[1:]], "node id -1 is out of range"),
        ("raw/edge", lambda r: [*r[:400], "3,x\n", *r[401:]], "Row #401: .* invalid value 'x'"),
        ("raw/edge", lambda r: r[:-1], "has 724 edges, and the folder's edge count says 725"),
        ("split/sales_ranking/test", lambda r: [*r, "0\n"], "train and test splits share"),
    ],
)
def test_faults_are_named(folder, name, change, message):
    path = folder / f"{name}.csv.gz"
    write_csv(path, "".join(change(lines(path))))
    with pytest.raises(sg.ScaleGNNError, match=message) as caught:
        sg.load(folder)
    assert str(path.parent) in str(caught.value)


def test_a_truncated_gzip_is_named_and_never_cached(folder):
    path = folder / "raw/edge.csv.gz"
    path.write_bytes(path.read_bytes()[:-5])
    for _ in range(2):
        with pytest.raises(sg.ScaleGNNError, match=r"edge\.csv\.gz"):
            sg.load(folder)


def import_under_a_file_size_limit(folder, destination, on_excess):
    """The limit makes the features' write fail as a full disk does, or kills the process at that point."""
    script = f"""
import resource, signal, sys
from scalegnn import load
from scalegnn.cli.app import main
load(sys.argv[2], directed=True)  # compiles the kernels, whose cache the limit would hit too
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGXFSZ, signal.{on_excess})
main()
"""
    return python("-c", script, "import", folder, "--to", destination)


@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_nothing_that_opens(tmp_path, killed):
    folder, destination = ogb_folder(tmp_path / "products", awkward(features=300)), tmp_path / "out" / "graph"
    done = import_under_a_file_size_limit(folder, destination, "SIG_DFL" if killed else "SIG_IGN")
    assert done.returncode == (-signal.SIGXFSZ if killed else 2), done.stderr
    assert killed or f"Cannot write {destination}" in done.stderr
    assert not destination.exists()
    assert len(os.listdir(destination.parent)) == killed
    again = python("-m", "scalegnn", "import", folder, "--to", destination, "--json")
    assert json.loads(again.stdout)["features"] == 300
    assert os.listdir(destination.parent) == ["graph"]


@pytest.mark.parametrize("name", ["../raw/escaped", "products/raw/../../../../escaped", "ABSOLUTE"])
def test_a_zip_cannot_write_outside_its_folder(folder, tmp_path, name):
    with zipfile.ZipFile(path := zipped(folder), "a") as bundle:
        bundle.writestr(name.replace("ABSOLUTE", str(tmp_path / "raw/escaped")), "x")
    with pytest.raises(sg.ScaleGNNError, match="outside its folder"):
        sg.load(path)
    assert not list(tmp_path.rglob("escaped"))


def test_an_unknown_name():
    with pytest.raises(sg.ScaleGNNError, match="not one of OGB's"):
        sg.load("ogbn-magazine")


def test_the_real_labels_and_splits_of_products(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(numeric_csv, "_BLOCK_BYTES", 1 << 20)
    folder = tmp_path / "ogbn_products"
    for path in (real_data / "ogb-partial/ogbn_products").rglob("*.*"):
        copy = folder / path.relative_to(real_data / "ogb-partial/ogbn_products")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes())
    write_csv(folder / "raw/edge.csv.gz", [[0, 2_449_028]])
    write_csv(folder / "raw/num-edge-list.csv.gz", [1])
    write_csv(folder / "raw/node-feat.csv.gz", "0.5\n" * 2_449_029)
    graph = sg.load(folder)
    assert (graph.num_nodes, graph.num_edges, graph.num_classes) == (2_449_029, 2, 47)
    assert [len(ids) for ids in graph.splits.values()] == [196_615, 39_323, 0]
    assert graph.class_names[23:26] == ("Baby Products", "", "Appliances")


def test_a_folder_of_quantities(folder):
    write_csv(folder / "raw/node-label.csv.gz", range(-60, 60))
    assert sg.load(folder, task="regression").to_pyg().y.tolist() == list(range(-60, 60))


def test_a_split_folder_as_numpy_saves_it(tmp_path):
    np.savetxt(tmp_path / "train.csv", [7, 100])
    (tmp_path / "valid.csv").write_text("3\n  \n4\n ")
    split = sg.load(awkward(), split=tmp_path).splits
    assert [ids.tolist() for ids in split.values()] == [[7, 100], [3, 4], []]
