import os

import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.testing import MyFeatureStore, MyGraphStore
from torch_geometric.typing import WITH_PYG_LIB

import scalegnn as sg
from scalegnn.errors import DataError, OptionError
from tests.graphs import awkward, edge_list, learnable
from tests.storage.graphs import losses


def pair_of(data, layout="coo", group=None):
    features, edges = MyFeatureStore(), MyGraphStore()
    for key in ("x", "y", "train_mask", "val_mask", "test_mask"):
        features.put_tensor(data[key], group_name=group, attr_name=key, index=None)
    size, kind = (data.num_nodes,) * 2, group and (group, "to", group)
    (plain := MyGraphStore()).put_edge_index(tuple(data.edge_index), edge_type=None, layout="coo", size=size)
    edges.put_edge_index(getattr(plain, layout)()[:2], edge_type=kind, layout=layout, size=size)
    return features, edges


@pytest.mark.parametrize(("layout", "group"), [("coo", None), ("csr", "paper"), ("csc", None)])
def test_any_pair_is_a_source(layout, group):
    data = awkward()
    found = sg.load(pair_of(data, layout, group)).to_pyg()
    assert edge_list(found) == edge_list(data)
    assert all(torch.equal(found[key], data[key]) for key in ("x", "y", "val_mask"))


def test_rows_are_fetched_as_needed_with_the_same_losses():
    data = learnable()
    found, result, _ = losses(sg.load(pair_of(data), cache_size=3200))
    assert found == losses(data)[0]
    assert 0.25 < result.epochs[1].storage["memory_hit_rate"] < 0.5
    assert losses((data, data))[0] == found  # a Data is both kinds of store


def test_a_pair_that_cannot_be_used_says_why():
    data = learnable()
    data.x[5, 2] = torch.nan
    with pytest.raises(DataError, match="node 5, column 2"):
        sg.load(pair_of(data))
    with pytest.raises(DataError, match="named x"):
        sg.load((Data(y=data.y, num_nodes=400), data))
    (mixed := HeteroData())["a"].x, mixed["b"].x = torch.ones(2, 1), torch.ones(2, 1)
    with pytest.raises(DataError, match="groups"):
        sg.load((mixed, mixed))


@pytest.fixture
def offered(tmp_path):
    data = awkward(weighted=True)
    return data, sg.sampling.reorder(sg.load(data), tmp_path / "graph", parts=4).to_pyg_stores()


def test_our_pair_counts_in_the_users_ids(offered):
    data, (features, edges) = offered
    assert torch.equal(features[None, "x", torch.tensor([9, 2])], data.x[[9, 2]])
    assert torch.equal(features.get_tensor(None, "y", slice(3, 8)), data.y[3:8])
    assert features.get_tensor_size(None, "x") == (120, 20)
    assert sorted(zip(*(part.tolist() for part in edges.coo()[:2]), strict=True)) == [
        one[:2] for one in edge_list(data)
    ]
    assert edge_list(sg.load((features, edges)).to_pyg()) == edge_list(data)
    with pytest.raises(OptionError, match="only be read"):
        features.put_tensor(data.x, None, "x", None)


@pytest.mark.skipif(not WITH_PYG_LIB and not os.environ.get("SCALEGNN_TEST_EXTENSIONS"), reason="needs pyg-lib")
def test_pygs_loader_runs_on_our_pair(offered):
    data, pair = offered
    batch = next(iter(NeighborLoader(pair, [-1], input_nodes=torch.tensor([0, 4]), batch_size=2)))
    assert torch.equal(batch.x, data.x[batch.n_id])
    expected = [one[:2] for one in edge_list(data) if one[1] in (0, 4)]
    assert sorted(map(tuple, batch.n_id[batch.edge_index].T.tolist())) == expected
