"""Typed models on the device path, against the host's."""

import pytest
import torch
import torch_geometric.nn as pyg

from scalegnn.kernels.index_ops import is_tensor
from scalegnn.sampling import Cluster, Full, Labor, Neighbor
from tests.algorithms.test_typed_models import Rgcn, built
from tests.algorithms.typed_zoo import CITES, TYPED_ZOO
from tests.graphs import awkward
from tests.hardware.test_placement import assert_trains_as_on_the_host, placed  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::scalegnn.ScaleGNNWarning")
# ruff: noqa: F811


def made(name):
    model, data = built(TYPED_ZOO[name])
    model(data) if name in ("WithEdgeFeaturesAndWeights", "AddsTheMeanAuthor") else model(
        data.x_dict, data.edge_index_dict
    )
    return model, data


@pytest.mark.parametrize("name", ["MixedHeteroConv", "WithEdgeFeaturesAndWeights", "Hgt", "Han", "AddsTheMeanAuthor"])
def test_models(name, placed):
    trainer = assert_trains_as_on_the_host(*made(name), placed, sampler=Neighbor([3, 2], batch_size=27))
    if placed["placement"] == "device" and TYPED_ZOO[name].hops and trainer.device.type != "mps":
        assert is_tensor(next(trainer.batches())._work.sample.blocks[0].indices)


@pytest.mark.parametrize("sampler", [Labor, Cluster(4, parts_per_batch=2), Full()], ids=["labor", "cluster", "full"])
def test_samplers(sampler, placed):
    model, data = made("TurnsEdgesAround")
    if sampler is Labor:
        sampler = Labor(dict.fromkeys(data.edge_types, (2, 3)) | {CITES: (1, 0)}, batch_size=27)
    assert_trains_as_on_the_host(model, data, placed, sampler=sampler)


def test_relations_of_a_plain_graph(placed):
    data = awkward(features=12)
    data.edge_type = torch.arange(data.num_edges) % 5
    assert_trains_as_on_the_host(Rgcn(pyg.RGCNConv), data, placed, sampler=Neighbor([3, 2], batch_size=36))
