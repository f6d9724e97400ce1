import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric.utils
from hypothesis import given
from hypothesis import strategies as st

import scalegnn as sg
from scalegnn.graph.edges import build_topology
from scalegnn.partitioning import partition
from scalegnn.partitioning.partition import compute_partition, edges_inside
from scalegnn.public_graph import data_of
from scalegnn.sampling import Cluster, ClusterData, ClusterLoader, reorder
from tests.graphs import awkward, edge_list, learnable, npz_file, sage_trainer
from tests.processes import python

METHODS = ["fast", "metis"]


def odd_graph(kind):
    data = awkward(nodes=60, edges=150)
    data.edge_index = {
        "directed": data.edge_index,
        "triple": data.edge_index.repeat(1, 3),
        "loops": torch.arange(60).repeat(2, 1),
        "star": torch.stack([torch.zeros(59, dtype=torch.long), torch.arange(1, 60)]),
        "none": torch.empty(2, 0, dtype=torch.long),
    }[kind]
    return data


@pytest.mark.filterwarnings("ignore:.*no incoming edge")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("parts", [1, 7, 30, 60])
@pytest.mark.parametrize("kind", ["directed", "triple", "loops", "star", "none"])
def test_each_node_in_one_part_direction_kept_and_no_empty_batch(kind, parts, method, capfd):
    data = odd_graph(kind)
    clusters = ClusterData(data, parts, partitioner=method, log=False)
    assert sorted(torch.cat([part.n_id for part in clusters]).tolist()) == list(range(60))
    assert all(part.num_nodes for part in clusters)
    (everything,) = ClusterLoader(clusters, batch_size=parts)
    everything.edge_index = everything.n_id[everything.edge_index]
    assert edge_list(everything) == edge_list(data)
    trainer = sage_trainer(data, sampler=Cluster(parts, parts_per_batch=1, partitioner=method))
    assert len(list(trainer.batches())) == trainer.fit(1).steps
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("method", METHODS)
def test_more_parts_than_nodes(method):
    with pytest.raises(sg.ScaleGNNError, match="Cannot cut 120 nodes into 121 parts"):
        sage_trainer(awkward(), sampler=Cluster(121, partitioner=method))


@given(st.integers(0, 999), st.integers(1, 400), st.integers(0, 2000), st.floats(0, 1))
def test_the_fast_partitioner_is_balanced(seed, nodes, edges, share):
    rng, parts = np.random.default_rng(seed), max(1, round(share**3 * nodes))
    edge_index = (nodes * rng.random((2, edges)) ** rng.integers(1, 5)).astype(int)
    sizes = np.bincount(compute_partition(build_topology(edge_index, None, nodes, "keep", ""), parts, "fast"))
    assert len(sizes) == parts
    assert sizes.min() >= 1
    assert sizes.max() <= max(1.1 * nodes / parts, np.ceil(nodes / parts))


def test_the_fast_partitioner_keeps_nearly_as_many_edges_as_metis():
    grid = torch_geometric.utils.grid(100, 100)[0].numpy()
    topology = build_topology(np.random.default_rng(0).permutation(10_000)[grid], None, 10_000, "keep", "")
    ours, theirs = (edges_inside(topology, compute_partition(topology, 50, method)) for method in METHODS)
    assert ours > 0.9 * theirs > 0.7


def test_training_labels_in_one_cluster_of_twenty():
    data = learnable()
    nodes = ClusterData(data, 20)[3].n_id
    data.y[nodes[0]] = (data.y[nodes[1]] + 1) % 4
    result = sage_trainer(sg.load(data, split={"train": nodes}), sampler=Cluster(20, parts_per_batch=1)).fit(3)
    assert result.steps == 3
    assert all(0 < epoch.loss < 10 for epoch in result.epochs)


def test_the_cache_follows_content_not_paths(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        partition, "compute_partition", lambda *a, **k: calls.append(a[1]) or compute_partition(*a, **k)
    )

    def parts_of(data, parts):
        sg.load(data).save(tmp_path / "graph")
        return sage_trainer(tmp_path / "graph", sampler=Cluster(parts))._run.schedule._nodes.tolist()

    first = parts_of(learnable(), 8)
    assert parts_of(learnable(), 8) == first != parts_of(learnable(seed=1), 8)
    assert calls == [8, 8]
    for path in (tmp_path / "home/partitions").iterdir():
        path.write_bytes(path.read_bytes()[:-4] + bytes([1, 0, 0, 1]))
    assert parts_of(learnable(), 8) == first
    assert calls == [8, 8, 8]


def test_reordering_keeps_every_id(tmp_path):
    data = awkward(weighted=True)
    reorder(reorder(sg.load(data), tmp_path / "once", parts=3), tmp_path / "twice", parts=6).save(tmp_path / "graph")
    graph = sg.load(tmp_path / "graph")
    assert not np.array_equal(data_of(graph).layout.ids, np.arange(120))
    ours = graph.to_pyg()
    assert edge_list(ours) == edge_list(data)
    assert all(torch.equal(ours[key], data[key]) for key in ("x", "y", "train_mask", "val_mask", "test_mask"))
    assert sg.load(graph, split={"train": [9, 4]}).splits["train"].tolist() == [9, 4]

    plain, trainer = sage_trainer(data), sage_trainer(graph, sampler=Cluster(parts_per_batch=1))
    torch.testing.assert_close(trainer.predict(), plain.predict())
    torch.testing.assert_close(trainer.predict([7, 99, 7]), plain.predict([7, 99, 7]))
    assert trainer.evaluate("test") == pytest.approx(plain.evaluate("test"))
    for batch in trainer.batches():
        assert torch.equal(batch.y, data.y[batch.seeds])
        assert len(set(data_of(graph).layout.part_of_rows()[data_of(graph).to_rows(batch.seeds.numpy())])) == 1
    assert trainer._run.schedule.facts["parts"] == 6


def test_a_version_1_graph_stored_by_partition_opens_whole():
    ours, plain = (sg.load(Path(__file__).parents[1] / "fixtures" / name) for name in ("graph-v1-parts", "graph-v1"))
    assert data_of(ours).layout.ids.tolist() != list(range(6))
    assert edge_list(ours.to_pyg()) == edge_list(plain.to_pyg())
    assert all(torch.equal(ours.to_pyg()[key], plain.to_pyg()[key]) for key in ("x", "y", "val_mask"))


def test_from_the_command_line(tmp_path):
    data = learnable()
    for arguments in (
        ["import", npz_file(tmp_path / "graph.npz", data), "--to", "graph", "--parts", 12],
        [
            "train",
            "graph",
            "--sampler",
            "cluster",
            "--parts-per-batch",
            4,
            "--hidden",
            32,
            "--epochs",
            15,
            "--out",
            "run",
        ],
        ["predict", "run", "--out", "out.csv"],
    ):
        done = python("-m", "scalegnn", *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "run/config.json").read_text())["sampler"]["facts"]["parts"] == 12
    assert (np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[:, 1] == data.y.numpy()).mean() > 0.9
