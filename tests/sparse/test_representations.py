import numpy as np
import pytest
import scipy.sparse
import torch
from torch.profiler import ProfilerActivity, profile
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN, GIN, MLP, DenseGraphConv, GraphSAGE, SAGEConv
from torch_geometric.utils import coalesce, remove_self_loops, to_dense_adj, to_scipy_sparse_matrix

import scalegnn as sg
from scalegnn.algorithms import ResidualGNN
from scalegnn.sparse import convert, footprint
from tests.graphs import awkward, edge_list, with_split
from tests.oracles import assert_close, assert_same_gradients, needs_torch_sparse, oracle

pytestmark = pytest.mark.filterwarnings("ignore:This model sums")

SPARSE_TENSOR = pytest.param("sparse-tensor", marks=needs_torch_sparse)
REPRESENTATIONS = ["csr", "coo", "dense", SPARSE_TENSOR]
FORMS = [*REPRESENTATIONS, "torch-coo", "scipy"]
MODELS = {
    "sage": lambda: GraphSAGE(20, 16, 2, 4),
    "gcn": lambda: GCN(20, 16, 2, 4),
    "gat": lambda: GAT(20, 16, 2, 4, heads=2),
    "gatv2": lambda: GAT(20, 16, 2, 4, heads=2, v2=True),
    "gin": lambda: GIN(20, 16, 2, 4),
    "residual": lambda: ResidualGNN(20, 16, 2, 4, conv="gcn", dropout=0),
}


@pytest.mark.usefixtures("_tiny_chunks_on_disk")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_all_give_pygs_logits_and_gradients(representation, name, weighted):
    data, model = awkward(weighted=weighted), MODELS[name]()
    sampler = sg.sampling.Full() if weighted else sg.sampling.Neighbor([-1, -1], batch_size=20)
    trainer = assert_same_gradients(model, data, sampler, representation=representation)
    assert representation in trainer._run.program.path or representation == "csr"
    assert_close(trainer.predict(), oracle(model, data))
    assert_close(trainer.predict([119, 3]), oracle(model, data)[[119, 3]])


@pytest.mark.parametrize("to", FORMS)
@pytest.mark.parametrize("via", FORMS)
@pytest.mark.parametrize("rows", ["targets", "sources"])
def test_every_conversion_keeps_direction_and_summed_weights(via, to, rows):
    data = awkward(weighted=True)
    first = convert((data.edge_index, data.edge_weight), via, num_nodes=120, rows=rows)
    dense = convert(convert(first, to, num_nodes=120, rows=rows), "dense", num_nodes=120, rows=rows)
    by_source = to_dense_adj(data.edge_index, edge_attr=data.edge_weight, max_num_nodes=120)[0]
    torch.testing.assert_close(dense, by_source if rows == "sources" else by_source.t())


def test_repeats_survive_where_the_form_can_hold_them(tmp_path):
    data = awkward(weighted=True)
    for source in (sg.load(data), sg.sampling.reorder(sg.load(data), tmp_path / "parts", parts=4)):
        edge_index, weights = convert(convert(source, "scipy"), "coo")
        assert edge_list(Data(edge_index=edge_index, edge_weight=weights)) == edge_list(data)
    edge_index, weights = convert(to_scipy_sparse_matrix(data.edge_index), "coo", rows="sources")
    assert weights is None
    assert sorted(edge_index.t().tolist()) == sorted(data.edge_index.t().tolist())


@pytest.mark.parametrize("to", ["coo", "csr", "torch-coo", "scipy", SPARSE_TENSOR])
def test_no_conversion_passes_through_a_dense_matrix(to):
    huge = scipy.sparse.coo_array(([2.0], ([1], [2_999_999])), shape=(3_000_000,) * 2)  # 33 TiB if dense
    edge_index, weights = convert(convert(huge, to), "coo")
    assert (edge_index.tolist(), weights.tolist()) == ([[2_999_999], [1]], [2.0])


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        (torch.ones(3, 4), {}, "is square"),
        (torch.tensor([[0], [7]]), {"num_nodes": 5}, "node id 7"),
        (torch.ones(3, 3), {"num_nodes": 5}, "among 3 nodes"),
        ("edges", {}, "Cannot convert a str"),
        (torch.ones(3, 3), {"rows": "left"}, "Unknown value of rows"),
    ],
)
def test_bad_edges_are_refused(edges, options, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        convert(edges, "csr", **options)


def simple(nodes=2000, edges=60_000, weighted=False):
    edge_index = coalesce(remove_self_loops(torch.randint(nodes, (2, edges)))[0])
    data = Data(x=torch.randn(nodes, 20), edge_index=edge_index, y=torch.randint(4, (nodes,)))
    if weighted:
        data.edge_weight = torch.rand(data.num_edges)
    return with_split(data)


def tensors_of(form):
    if isinstance(form, tuple):
        return form
    if not isinstance(form, torch.Tensor):
        return [value for value in vars(form.storage).values() if isinstance(value, torch.Tensor)]
    return [form] if form.layout == torch.strided else [form.crow_indices(), form.col_indices(), form.values()]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", REPRESENTATIONS)
def test_predicted_bytes_are_those_held(name, weighted):
    graph = sg.load(simple(weighted=weighted))
    held = sum(part.untyped_storage().nbytes() for part in tensors_of(convert(graph, name)) if part is not None)
    assert footprint(graph)[name]["edges"] == pytest.approx(held, rel=0.1)


def test_predicted_messages_are_those_that_torch_allocates():
    graph = sg.load(simple(nodes=600))
    trainer = sg.Trainer(GCN(20, 128, 3, 4), graph, sampler="full", representation="coo")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        trainer.forward(next(trainer.batches())).sum().backward()
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()
    assert footprint(graph, width=128)["coo"]["messages"] == pytest.approx(peak, rel=0.1)


def test_what_cannot_fit_is_refused_before_it_is_allocated():
    nodes = 1_000_000
    data = Data(x=torch.ones(nodes, 1), edge_index=torch.arange(nodes).repeat(2, 1), y=torch.arange(nodes) % 3)
    graph = sg.load(with_split(data))
    with pytest.raises(
        sg.ScaleGNNError, match=r"dense representation needs 3725\.29 GiB.*csr representation takes 11 MiB"
    ):
        convert(graph, "dense")
    with pytest.raises(sg.ScaleGNNError, match=r"dense representation needs .* GiB.*csr representation takes"):
        sg.Trainer(GCN(1, 8, 2, 3), graph, sampler="full", representation="dense")


class Own(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edges):
        return self.conv(x, edges)


class Whole(Own):
    def forward(self, x, edges):
        return self.conv(x - 0 * x.mean(0), edges)


@pytest.mark.parametrize("name", ["csr", SPARSE_TENSOR])
def test_a_model_that_runs_whole_gets_the_matrix(name):
    data, model = simple(200, 900), Whole(SAGEConv(20, 4))
    trainer = sg.Trainer(model, data, representation=name)
    assert_close(trainer.predict(), model(data.x, data.edge_index))
    assert trainer.cost().step_flops > 0


def test_a_dense_module_gets_a_dense_matrix():
    data, model = simple(200, 900), Own(DenseGraphConv(20, 4))
    trainer = sg.Trainer(model, data, representation="dense", sampler=sg.sampling.Neighbor([3]), quiet=True)
    assert trainer.fit(1).steps == 1
    assert_close(trainer.predict(), model(data.x, to_dense_adj(data.edge_index)[0].t())[0])


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (lambda: Own(DenseGraphConv(20, 4, aggr="max")), "dense", "would change this model's result.*repeated edges"),
        (lambda: Whole(SAGEConv(20, 4)), "csr", "would change this model's result.*repeated edges"),
        (lambda: GraphSAGE(20, 8, 2, 4, aggr="max"), "dense", "needs each edge's own message"),
        (lambda: MLP([20, 4]), "dense", "has no edges in its steps"),
        (lambda: GCN(20, 8, 2, 4), "csc", "Did you mean 'csr'"),
    ],
)
def test_a_representation_that_would_change_the_result_is_refused(model, name, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.Trainer(model(), awkward(), representation=name)
