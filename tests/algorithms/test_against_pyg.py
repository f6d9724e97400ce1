"""The only oracle is PyG's forward pass on the whole edge_index."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.nn import GAT, GCN, GIN, GCNConv, GraphSAGE, GraphSizeNorm, MeanSubtractionNorm, PairNorm

import scalegnn as sg
from scalegnn.algorithms import ResidualGNN
from scalegnn.hardware import workspace
from tests.graphs import awkward, learnable
from tests.oracles import assert_close, assert_same_gradients, oracle

MODELS = [GraphSAGE, GCN, GAT, GIN]
PER_NODE = [
    *((kind, {}) for kind in MODELS),
    *((kind, {"jk": jk}) for kind in MODELS for jk in ("last", "cat", "max", "lstm")),
    *(
        (kind, {"act": "elu", "act_first": True, "norm": "layer_norm", "norm_kwargs": {"mode": "node"}})
        for kind in MODELS
    ),
    *((kind, {"act": act}) for kind in (GraphSAGE, GIN) for act in ("prelu", None)),
    *((GraphSAGE, o) for o in ({"aggr": "sum"}, {"root_weight": False}, {"normalize": True}, {"bias": False})),
    *((GCN, o) for o in ({"improved": True}, {"add_self_loops": False}, {"normalize": False}, {"bias": False})),
    *((GAT, {"heads": 4} | o) for o in ({}, {"concat": False}, {"add_self_loops": False}, {"residual": True})),
    *((GAT, {"heads": 2, "edge_dim": 1} | o) for o in ({}, {"fill_value": 0.3}, {"add_self_loops": False})),
    *(
        (GAT, {"v2": True, "heads": 4} | o)
        for o in ({}, {"concat": False}, {"share_weights": True}, {"residual": True})
    ),
    (GAT, {"v2": True, "add_self_loops": False, "bias": False}),
    *((ResidualGNN, {"conv": conv, "dropout": 0}) for conv in ("sage", "gcn", "gat", "gatv2", "gin")),
    *((GIN, o) for o in ({"eps": 0.4}, {"train_eps": True}, {"aggr": "mean"})),
    *((GraphSAGE, o) for o in ({"aggr": "max"}, {"project": True})),
]
OWN_CODE = [
    (GraphSAGE, {"aggr": "min"}),
    (GAT, {"v2": True, "heads": 2, "edge_dim": 1}),
    (GAT, {"edge_dim": 1, "fill_value": "max"}),
]
ACROSS_NODES = [
    *((kind, {"norm": norm}) for kind in MODELS for norm in ("batch_norm", "layer_norm")),
    *((kind, {"norm": "graph_norm", "jk": "cat"}) for kind in (GCN, GIN)),
    (GraphSAGE, {"norm": "instance_norm"}),
    (ResidualGNN, {"norm": "batch", "dropout": 0}),
    (GraphSAGE, {"norm": "batch_norm", "norm_kwargs": {"track_running_stats": False}, "act_first": True}),
]

pytestmark = pytest.mark.filterwarnings("ignore:This model sums")


def cases(*groups):
    each = [case for group in groups for case in group]
    return pytest.mark.parametrize(
        ("kind", "options"), each, ids=[f"{kind.__name__}{options}" for kind, options in each]
    )


def build(kind, options, inputs=20, hidden=32):
    model = kind(inputs, hidden, 3, 4, **options)
    with torch.no_grad():
        for parameter in model.parameters():  # so that no bias is zero and no gain is one
            parameter += 0.02 * torch.randn_like(parameter)
    return model


@pytest.mark.usefixtures("_tiny_chunks_on_disk")
@pytest.mark.parametrize("weighted", [False, True])
@cases(PER_NODE, OWN_CODE, ACROSS_NODES)
def test_predict(kind, options, weighted):
    data, model = awkward(edges=300, weighted=weighted), build(kind, options)
    oracle(model, data)  # gives batch norm some running statistics
    trainer = sg.Trainer(model, data)
    expected = oracle(model.eval(), data)
    has_own_code = (kind, options) in OWN_CODE and (weighted or kind is not GAT)
    assert trainer._run.program.path.startswith("its layers' own code" if has_own_code else "fused")
    assert_close(trainer.predict(), expected)
    for nodes in ([50], [119, 7, 1, 7, 117]):
        assert_close(trainer.predict(nodes), expected[nodes])
    assert trainer._predictor.spilled_bytes


@pytest.mark.parametrize(("inputs", "weighted"), [(20, False), (100, True)])
@cases(PER_NODE, OWN_CODE)
def test_gradients_at_fanout_all(kind, options, inputs, weighted):
    data = awkward(nodes=300, edges=1200, features=inputs, weighted=weighted)
    assert_same_gradients(build(kind, options, inputs), data, sg.sampling.Neighbor([-1] * 3, batch_size=10))


@cases(PER_NODE, OWN_CODE, ACROSS_NODES)
def test_gradients_on_the_full_graph(kind, options):
    assert_same_gradients(build(kind, options), awkward(weighted=True), sg.sampling.Full())


@pytest.mark.parametrize("kind", MODELS)
def test_no_edges_one_layer_and_lazy_inputs(kind):
    data, model = awkward(), GIN(20, 8, 1, 4) if kind is GIN else kind(-1, 8, 1, 4)
    data.edge_index = torch.empty(2, 0, dtype=torch.long)
    with pytest.warns(sg.ScaleGNNWarning, match="no incoming edge"):
        trainer = sg.Trainer(model, data, quiet=True)
    assert trainer.fit(1).path == "fused kernels"
    assert_close(trainer.predict(), oracle(model, data))


@pytest.mark.parametrize("kind", MODELS)
def test_two_forward_passes_before_one_backward(kind):
    data, model = awkward(nodes=4000, edges=30_000), build(kind, {}, hidden=128)  # large enough for reused buffers
    twin, trainer = (
        copy.deepcopy(model),
        sg.Trainer(model, data, sampler=sg.sampling.Neighbor([-1] * 3, batch_size=900)),
    )
    batches = list(trainer.batches())
    outputs, expected = [trainer.forward(batch) for batch in batches], oracle(twin, data)
    sum(F.cross_entropy(out, batch.y) for out, batch in zip(outputs, batches, strict=True)).backward()
    sum(F.cross_entropy(expected[batch.seeds], batch.y) for batch in batches).backward()
    assert_close(outputs[0], expected[batches[0].seeds])
    for one, other in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad, rtol=0, atol=2e-3 * float(other.grad.abs().max()) + 1e-6)


def test_sampled_gcn_is_unbiased():
    data, model = awkward(weighted=True), GCN(20, 4, 1)
    trainer = sg.Trainer(model, data, sampler=sg.sampling.Neighbor([2], shuffle=False))
    with torch.no_grad():
        draws = torch.stack([trainer.forward(next(trainer.batches())) for _ in range(1500)])
        error = (draws.mean(0) - oracle(model, data)[data.train_mask]).abs()
    assert (error <= 4.5 * draws.std(0) / 1500**0.5 + 1e-5).all()
    assert draws.std(0).max() > 0.1


@pytest.mark.parametrize("kind", MODELS)
def test_evaluation_is_exact_and_repeats_after_training_with_dropout(kind):
    data, model = learnable(), kind(8, 32, 2, 4, dropout=0.5, jk="last")
    trainer = sg.Trainer(model, data, sampler=sg.sampling.Neighbor([8, 8], batch_size=32), lr=0.01, quiet=True)
    trainer.fit(8)
    expected = oracle(model, data)
    model.train()
    assert torch.equal(trainer.predict(), trainer.predict())
    assert_close(trainer.predict(), expected)
    assert trainer.evaluate("test") == trainer.evaluate("test")
    assert trainer.evaluate("test")["accuracy"] > 0.9
    assert model.training


@pytest.mark.parametrize(
    "norm", [PairNorm(), PairNorm(2, scale_individually=True), GraphSizeNorm(), MeanSubtractionNorm()]
)
def test_norms_without_parameters(norm):
    data, model = awkward(), GraphSAGE(20, 16, 3, 4, norm=norm).eval()
    trainer = sg.Trainer(model, data)
    assert trainer._run.program.path == "fused kernels"
    assert_close(trainer.predict([5, 3]), oracle(model, data)[[5, 3]])


class Custom(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(8, 16, cached=True), GCNConv(16, 4, cached=True)

    def forward(self, x, edge_index, edge_weight=None):
        return self.second(self.first(x, edge_index, edge_weight).relu(), edge_index, edge_weight)


def test_a_module_of_cached_layers_learns_on_fused_kernels():
    data, model = learnable(), Custom()
    data.edge_weight = torch.rand(data.num_edges)
    trainer = sg.Trainer(model, data, sampler=sg.sampling.Neighbor([5, 5], batch_size=32), lr=0.02, quiet=True)
    result = trainer.fit(5)
    assert result.path == "fused kernels"
    assert result.valid > 0.9
    assert_close(trainer.predict([9, 2]), model(data.x, data.edge_index, data.edge_weight)[[9, 2]])


def test_a_module_too_large_for_the_whole_graph_samples_and_says_so(monkeypatch):
    data, model = learnable(), GraphSAGE(8, 16, 2, 4).eval()
    model.register_forward_hook(lambda module, inputs, out: out + 1)  # so it runs whole
    monkeypatch.setattr(workspace.Workspace, "fits", lambda self, size: False)
    with pytest.warns(sg.ScaleGNNWarning, match="predictions are sampled"):
        out = sg.Trainer(model, data, sampler=sg.sampling.Neighbor([-1, -1], batch_size=50)).predict()
    assert_close(out, oracle(model, data))


@pytest.mark.parametrize("kind", [GraphSAGE, GCN])
@pytest.mark.parametrize("part", ["", "convs.1", "act"])
def test_hooks_are_never_skipped(kind, part):
    data, model = awkward(), build(kind, {}).eval()
    model.get_submodule(part).register_forward_hook(lambda module, inputs, out: out * 2 + 1)
    assert_close(sg.Trainer(model, data).predict([4, 90]), oracle(model, data)[[4, 90]])


def test_an_unknown_norm_that_looks_across_nodes_is_not_run_in_chunks():
    class ByMaximum(torch.nn.Module):
        def forward(self, x):
            return x / x.abs().max()

    data, model = awkward(edges=150), build(GraphSAGE, {"norm": ByMaximum()}).eval()
    assert_close(sg.Trainer(model, data).predict([4]), oracle(model, data)[[4]])


def norms_of(model):
    return [part for part in model.modules() if isinstance(part, torch.nn.BatchNorm1d)]


def test_batch_norm_survives_a_last_batch_of_one():
    """Only the norm of the last layer gets a single row, and it learns nothing from that."""
    model = GIN(20, 8, 2, 4, norm="batch_norm")
    sampler = sg.sampling.Neighbor([2, 2], batch_size=71)
    assert sg.Trainer(model, awkward(), sampler=sampler, quiet=True).fit(2, eval=False).steps == 4
    assert sorted(int(norm.num_batches_tracked) for norm in norms_of(model)) == [2, 4, 4]


def test_batch_norm_uses_its_running_statistics_for_a_single_row():
    data, model = awkward(), build(GIN, {"norm": "batch_norm"})
    oracle(model, data)  # gives batch norm some running statistics
    twin, sampler = copy.deepcopy(model).eval(), sg.sampling.Neighbor([2, 2, 2], batch_size=2, shuffle=False)
    trainer = sg.Trainer(model, sg.load(data, split={"train": [3, 4, 117]}), sampler=sampler)
    _, isolated = trainer.batches()
    assert_close(trainer.forward(isolated), oracle(twin, data)[[117]])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert all(norm.training for norm in norms_of(model))


def test_sum_layers_warn_and_report_sampled_validation():
    with pytest.warns(sg.ScaleGNNWarning, match="sums its neighbours"):
        trainer = sg.Trainer(GIN(20, 8, 2, 4), awkward(), sampler=sg.sampling.Neighbor([2, 2]), quiet=True)
    assert trainer.fit(1).epochs[0].valid_sampled == trainer.evaluate("valid", fanout=[2, 2])["accuracy"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: GCN(7, 8, 2, 4), "takes 7 features, and the graph has 20"),
        (lambda: GCN(20, 8, 2, 3), "has 3 outputs, and this multiclass task needs 4"),
        (lambda: GCN(20, 8, 2, 4).double(), "float64"),
        (lambda: Wrapper(GCN(7, 8, 2, 4)), r"fails as model\(x, edge_index\)"),
        (lambda: "sage", "must be a torch.nn.Module"),
    ],
)
def test_unusable_models_are_refused(model, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.Trainer(model(), awkward())


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, edge_index, **more):
        return self.inner(x, edge_index, **more)


def test_edge_weights_reach_a_compiled_model_or_their_loss_is_announced():
    data, model = awkward(weighted=True), GCN(20, 8, 2, 4).eval()
    with torch.compiler.set_stance("force_eager"):
        assert_close(sg.Trainer(torch.compile(model), data).predict(), oracle(model, data))
    with pytest.warns(sg.ScaleGNNWarning, match="edge weights are not used"):
        sg.Trainer(Wrapper(model), data)


def test_a_subclass_keeps_its_depth():
    class Mine(GraphSAGE):
        pass

    assert sg.Trainer(Mine(20, 8, 5, 4), awkward())._run.sampler.fanout == (15, 10, 5, 5, 5)
    with pytest.warns(sg.ScaleGNNWarning, match="3 hops far, and the sampler has 1 fan-outs"):
        sg.Trainer(Mine(20, 8, 3, 4), awkward(), sampler=sg.sampling.Neighbor([5]))


def test_batch_norm_in_any_module_survives_a_lone_isolated_seed():
    """A model that runs on whole subgraphs gets the row twice."""

    class AcrossNodes(Wrapper):
        def forward(self, x, edge_index):
            return self.inner(x / x.abs().max(), edge_index)

    data, model = awkward(), AcrossNodes(build(GCN, {"norm": "batch_norm"}))
    twin, sampler = copy.deepcopy(model), sg.sampling.Neighbor([2, 2, 2], batch_size=2, shuffle=False)
    trainer = sg.Trainer(model, sg.load(data, split={"train": [3, 4, 117]}), sampler=sampler, quiet=True)
    _, isolated = trainer.batches()
    assert_close(trainer.forward(isolated), twin(data.x[[117, 117]], data.edge_index[:, :0])[:1])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert trainer.fit(1).steps == 2


def test_a_diverged_model_is_refused():
    model = GCN(20, 8, 2, 4)
    model.convs[0].bias.data[:] = torch.nan
    with pytest.raises(sg.ScaleGNNError, match="not finite"):
        sg.Trainer(model, awkward())


@pytest.mark.parametrize("kind", MODELS)
def test_autocast_around_a_fused_model(kind):
    trainer = sg.Trainer(kind(20, 8, 2, 4), awkward(), sampler="full")
    with torch.autocast("cpu"):
        out = trainer.forward(next(trainer.batches()))
    out.sum().backward()
    exact = trainer.forward(next(trainer.batches()))
    assert 0 < (out - exact).abs().max() < 0.03 * exact.abs().max()
