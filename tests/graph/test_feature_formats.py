import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.nn import GAT, GCN, GIN, MLP, GraphSAGE, SGConv

import scalegnn as sg
from scalegnn.algorithms import SIGN, ResidualGNN
from scalegnn.kernels import products
from scalegnn.kernels.narrow import to_bfloat16
from scalegnn.public_graph import data_of
from tests.graphs import awkward, npz_file, ogb_folder
from tests.oracles import assert_close, assert_same_gradients, oracle

pytestmark = pytest.mark.filterwarnings("ignore:This model sums")

FORMATS = ["fp16", "bf16", "int8", "sparse"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def bag_of_words(features=200):
    data = awkward(features=features)
    data.x *= torch.rand(data.x.shape) < 0.04
    data.x[5] = 0
    return data


def assert_rounded(found, x, name):
    if name == "int8":
        assert ((found - x).abs() <= (x.amax(0) - x.amin(0)) / 510 + 1e-6).all()
    else:
        assert torch.equal(found, x.to({"fp16": torch.half, "bf16": torch.bfloat16}.get(name, torch.float)).float())


@given(st.integers(1, 150), st.sampled_from(["fp16", "bf16", "int8"]), st.integers(0, 99))
def test_kernels_widen_as_torch_does(width, name, seed):
    random = np.random.default_rng(seed)
    x = (random.normal(size=(30, width)) * 10.0 ** random.integers(-6, 3)).astype(np.float32)
    affine = random.normal(size=(2, width)).astype(np.float32) if name == "int8" else np.empty((0, 0), np.float32)
    codes = {
        "fp16": x.astype(np.float16),
        "bf16": to_bfloat16(x),
        "int8": random.integers(-128, 128, x.shape, np.int8),
    }[name]
    wide = torch.from_numpy(x).bfloat16().float().numpy() if name == "bf16" else codes.astype(np.float32)
    wide = wide * affine[0] + affine[1] if name == "int8" else wide
    indptr, indices = np.array([0, 4, 4, 9]), random.integers(30, size=9, dtype=np.int32)
    values, out, rows = random.random(9, np.float32), np.empty((3, width), np.float32), np.empty((9, width), np.float32)
    products.spmm(indptr, indices, values, codes, out, affine)
    products.gather(codes, indices, rows, affine)
    tolerance = {"rtol": 0, "atol": 1e-5 * np.abs(wide).max()}
    np.testing.assert_allclose(rows, wide[indices], **tolerance)
    np.testing.assert_allclose(
        out, [values[a:b] @ wide[indices[a:b]] for a, b in [(0, 4), (4, 4), (4, 9)]], **tolerance
    )


@pytest.mark.parametrize("name", FORMATS)
def test_every_way_to_a_format_gives_the_same_values(name, tmp_path):
    data = bag_of_words()
    sg.load(data).save(tmp_path / "fp32")
    sg.load(data, feature_format=name).save(tmp_path / name)
    sources = [data, npz_file(tmp_path / "g.npz", data), ogb_folder(tmp_path / "ogb", data), tmp_path / "fp32"]
    graphs = [sg.load(source, feature_format=name) for source in sources] + [sg.load(tmp_path / name)]
    graphs.append(sg.sampling.reorder(graphs[-1], tmp_path / "parts", parts=3))
    for graph in graphs:
        assert data_of(graph).summary()["feature_format"] == name
        assert_rounded(graph.to_pyg().x, data.x, name)
    stored = sum(file.stat().st_size for file in (tmp_path / name).glob("feature*"))
    assert stored < {"int8": 0.27, "sparse": 0.1}.get(name, 0.51) * data.x.nbytes


@pytest.mark.usefixtures("_tiny_chunks_on_disk")
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((lambda kind=kind: kind(200, 8, 2, 4), {}) for kind in (GraphSAGE, GCN, GAT, GIN)),
        (lambda: GraphSAGE(200, 512, 2, 4), {}),
        (lambda: GAT(200, 8, 2, 4, v2=True), {}),
        (lambda: GraphSAGE(200, 8, 2, 4, aggr="max"), {}),
        (lambda: GraphSAGE(200, 8, 2, 4), {"preaggregate": True}),
        (lambda: GCN(200, 8, 2, 4), {"representation": "coo"}),
        (lambda: ResidualGNN(200, 8, 2, 4, dropout=0), {}),
        (lambda: MLP([200, 8, 4], norm=None), {}),
        (lambda: SGConv(200, 4, 2), {}),
        (lambda: SIGN(200, 8, 4, hops=2, dropout=0), {}),
    ],
)
def test_models_compute_on_the_stored_values(model, options, name):
    graph = sg.load(bag_of_words(), feature_format=name)
    data = graph.to_pyg()
    for sampler in (sg.sampling.Neighbor([-1, -1], batch_size=3), sg.sampling.Full()):
        trainer = assert_same_gradients(model(), data, sampler, graph, **options)
    assert_close(trainer.predict(), oracle(trainer.model, data))
    assert_close(trainer.predict([5]), oracle(trainer.model, data)[[5]])


def test_sparse_sources_stay_sparse(tmp_path):
    data, width = awkward(), 50_000_000  # 24 GB if dense
    data.x = torch.sparse_coo_tensor([[0, 119], [7, width - 1]], [2.0, 3.0], (120, width), check_invariants=True)
    sg.load(data).save(tmp_path / "graph")
    assert sg.load(tmp_path / "graph").num_features == width
    assert sum(file.stat().st_size for file in (tmp_path / "graph").iterdir()) < 20_000


def test_real_bags_of_words_are_sparse(real_data):
    assert data_of(sg.load(real_data / "amazon-computers/graph.npz")).features.format == "sparse"


def test_values_that_a_format_cannot_hold():
    data = awkward(nodes=500)
    data.x[7, 3] = 1e6
    with pytest.raises(sg.ScaleGNNError, match=r"node 7, column 3 .* too large for fp16"):
        sg.load(data, feature_format="fp16")
    data.x[20:, 3] = 0  # as in a column of counts
    with pytest.warns(sg.ScaleGNNWarning, match="column 3"):
        sg.load(data, feature_format="int8")


def test_a_sparse_column_out_of_range_never_reaches_a_kernel(tmp_path):
    sg.load(bag_of_words(), feature_format="sparse").save(tmp_path / "graph")
    manifest = json.loads((path := tmp_path / "graph/manifest.json").read_text())
    manifest["node_sets"]["nodes"]["features"]["shape"][1] = 10
    path.write_text(json.dumps(manifest))
    with pytest.raises(sg.ScaleGNNError, match="column is not among the 10"):
        sg.load(path.parent).to_pyg()


@pytest.mark.parametrize("name", FORMATS)
def test_the_fixtures_open(name):
    graph = sg.load(FIXTURES / f"graph-v1-{name}")
    assert data_of(graph).features.format == name
    assert_rounded(graph.to_pyg().x, torch.tensor([[0, 0.1], [2.5, 0], [-1, 7]]), name)
