import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data

import scalegnn as sg
from scalegnn.coarsening import by_features, coarsen, pooling
from scalegnn.errors import DataError, OptionError
from scalegnn.options import COARSENINGS
from scalegnn.public_graph import data_of
from tests.graphs import awkward, edge_list, learnable, with_split


@st.composite
def graphs(draw):
    """Some random edges, a star, many pairs, and isolated nodes."""
    sizes = [draw(st.integers(0, 40)) for _ in range(4)]
    nodes, generator = 5 + sum(sizes), torch.Generator().manual_seed(draw(st.integers(0, 99)))
    leaves, pairs = torch.arange(sizes[1]) + 1 + sizes[0], torch.arange(sizes[2] // 2 * 2) + 1 + sum(sizes[:2])
    star = torch.stack([torch.full_like(leaves, sizes[0]), leaves])
    edges = torch.cat([torch.randint(1 + sizes[0], (2, 3 * sizes[0]), generator=generator), star, pairs.view(2, -1)], 1)
    edges = torch.cat([edges, edges.flip(0)], 1) if draw(st.booleans()) else edges
    x = torch.randn(nodes, 3, generator=generator) * draw(st.sampled_from([0, 1]))
    data = Data(x=x, edge_index=edges, y=torch.randint(4, (nodes,), generator=generator))
    if draw(st.booleans()):
        data.edge_weight = torch.rand(edges.shape[1], generator=generator)
    return with_split(data)


def matrix_of(data):
    weights = np.ones(data.num_edges) if data.edge_weight is None else data.edge_weight.numpy()
    return scipy.sparse.coo_matrix((weights, tuple(data.edge_index.numpy())), (data.num_nodes,) * 2).toarray()


@pytest.mark.parametrize("method", COARSENINGS)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=graphs(), ratio=st.sampled_from([0.001, 0.05, 0.3, 0.5, 0.9, 1]))
def test_the_ratio_is_met_and_everything_is_pooled_by_the_mapping(method, data, ratio, monkeypatch):
    monkeypatch.setattr(pooling, "_EDGES_AT_ONCE", 50)
    monkeypatch.setattr(pooling, "_VALUES_AT_ONCE", 50)
    graph = coarsen(data, ratio, method=method, quiet=True)
    found, tie = graph.to_pyg(), graph.coarsening
    assert graph.num_nodes == max(1, round(ratio * data.num_nodes))
    members = (tie.mapping == np.arange(graph.num_nodes)[:, None]).astype(float)
    assert tie.sizes.tolist() == members.sum(1).tolist()
    assert tie.sizes.min() > 0
    assert method == "random" or tie.mapping.min() >= 0
    np.testing.assert_allclose(found.x, members @ data.x.numpy() / tie.sizes[:, None], atol=1e-5)
    ours, summed = matrix_of(found), members @ matrix_of(data) @ members.T
    np.testing.assert_allclose(ours, summed * (ours != 0) if method == "features" else summed, rtol=1e-5)
    if method in ("matching", "partition"):
        assert ours.sum() == pytest.approx(matrix_of(data).sum(), rel=1e-5)
    votes = members @ (np.eye(graph.num_classes)[data.y] * data.train_mask.numpy()[:, None])
    np.testing.assert_allclose(np.nan_to_num(tie.label_distribution) * tie.label_counts[:, None], votes, atol=1e-4)
    assert found.train_mask.tolist() == (votes.sum(1) > 0).tolist()
    assert tie.report["label_purity"] == pytest.approx(votes.max(1).sum() / votes.sum())


@pytest.mark.parametrize("method", COARSENINGS)
@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_other_labels_than_the_training_ones_change_nothing(method, task, tmp_path, monkeypatch):
    found = []
    for seed in range(2):
        monkeypatch.setenv("SCALEGNN_HOME", str(tmp_path / str(seed)))  # or the second would come from the cache
        data = learnable()
        others = torch.randint(4, (400,), generator=torch.Generator().manual_seed(seed))
        y = torch.where(data.train_mask, data.y, others)
        data.y = {"multiclass": y, "multilabel": torch.eye(4)[y], "regression": y + 0.5}[task]
        graph = coarsen(data, 0.1, method=method, quiet=True)
        found.append({name: file.checksums for name, file in data_of(graph).stored.files.items()})
    assert found[0] == found[1]


def test_matching_follows_heavy_edges():
    edges = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
    ring = Data(edge_index=torch.cat([edges, edges.flip(0)], 1), edge_weight=torch.tensor([1.0, 9] * 4), num_nodes=4)
    assert coarsen(ring, 0.5, method="matching").coarsening.mapping.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("feature_format", ["fp16", "int8", "sparse"])
def test_a_large_graph_is_merged_from_a_pool_with_pure_labels(feature_format, monkeypatch):
    monkeypatch.setattr(by_features, "_LEAST_POOL", 100)
    monkeypatch.setattr(by_features, "_WIDTH", 6)
    graph = coarsen(sg.load(learnable(), feature_format=feature_format), 0.02, quiet=True)
    assert graph.coarsening.report["nodes_mapped"] == 128
    assert (graph.num_nodes, graph.coarsening.report["label_purity"]) == (8, 1)
    lifted = graph.coarsening.lift(torch.eye(8))
    assert lifted.isnan().all(1).tolist() == (graph.coarsening.mapping < 0).tolist()
    assert graph.coarsening.lift(np.arange(8)).tolist() == graph.coarsening.mapping.tolist()
    with pytest.raises(DataError, match="8 coarse nodes"):
        graph.coarsening.lift(torch.eye(9))


def test_it_is_cached_saved_and_reordered_with_its_mapping(tmp_path):
    data = awkward(weighted=True)
    original = sg.sampling.reorder(sg.load(data), tmp_path / "original", parts=3)
    graph = coarsen(original, 0.2, method="matching")
    assert data_of(coarsen(original, 0.2, method="matching")).stored.path == data_of(graph).stored.path
    assert data_of(coarsen(original, 0.2, method="matching", seed=1)).stored.path != data_of(graph).stored.path
    graph.save(tmp_path / "saved")
    for again in (sg.load(tmp_path / "saved"), sg.sampling.reorder(graph, tmp_path / "ordered", parts=2)):
        assert edge_list(again.to_pyg()) == edge_list(graph.to_pyg())
        mapping = torch.tensor(again.coarsening.mapping).long()
        sums = torch.zeros(24, 20).index_add_(0, mapping, data.x)
        torch.testing.assert_close(again.to_pyg().x * mapping.bincount()[:, None], sums, atol=1e-4, rtol=1e-4)


def test_mistakes():
    for ratio in (0, 1.5, 10, "a tenth", float("nan"), True):
        with pytest.raises(OptionError, match="share of the nodes"):
            coarsen(learnable(), ratio)
    with pytest.raises(OptionError, match="matching"):
        coarsen(learnable(), 0.1, method="matchin")
    with pytest.raises(OptionError, match="coarse already"):
        coarsen(coarsen(learnable(), 0.5), 0.5)
