"""Each typed model equals its own forward pass on a whole awkward typed graph."""

import copy
import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.data import HeteroData

import scalegnn as sg
from scalegnn.errors import DataError, OptionError
from tests.algorithms.own_models import graph_with, quiet_trainer
from tests.algorithms.typed_zoo import CITES, TYPED_ZOO, WRITES, WRITTEN, TwoLayers, awkward_typed, stock_sage, updated
from tests.oracles import assert_close

each_model = pytest.mark.parametrize("build", TYPED_ZOO.values(), ids=TYPED_ZOO)


def built(build):
    data = build.graph(awkward_typed())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # PyG's, of types that no layer updates
        return build(data.metadata()), data


def own_forward(model, data, node_type="paper"):
    if isinstance(data, sg.Graph):
        data = data.to_pyg()
    if not hasattr(data, "node_types"):
        return model(data.x, data.edge_index, data.edge_type)
    takes_data = list(inspect.signature(model.forward).parameters) == ["data"]
    out = model(data.clone()) if takes_data else model(data.x_dict, data.edge_index_dict)
    out = out[0] if isinstance(out, tuple) else out
    return out[node_type] if isinstance(out, dict) else out


def assert_exact_predictions(trainer, data):
    expected = own_forward(copy.deepcopy(trainer.model).cpu().eval(), data).detach()
    assert_close(trainer.predict(), expected)
    for some in ([89, 7, 0, 1, 7, 50], [89]):
        assert_close(trainer.predict(some), expected[some])


def assert_exact_steps(trainer, data):
    model = trainer.model
    for batch, _ in zip(trainer.batches(), range(3), strict=False):
        model.zero_grad()
        twin = copy.deepcopy(model).cpu()
        ours, theirs = trainer.forward(batch), own_forward(twin, data)[batch.seeds]
        assert_close(ours.cpu(), theirs)
        F.cross_entropy(ours, batch.y).backward()
        F.cross_entropy(theirs, batch.y.cpu()).backward()
        for one, other in zip(model.parameters(), twin.parameters(), strict=True):
            if not nn.parameter.is_lazy(one):
                assert_close(*(torch.zeros(p.shape) if p.grad is None else p.grad.cpu() for p in (one, other)))


@each_model
def test_predictions_after_sampled_training(build, request):
    if build.hops is not None:
        request.getfixturevalue("_tiny_chunks_on_disk")
    model, data = built(build)
    trainer = quiet_trainer(model, data, sampler=sg.sampling.Neighbor([2] * (build.hops or 2), batch_size=20))
    assert trainer._run.program.blocks == build.hops, trainer.explain()
    assert all(layer.kernel.fused for layer in trainer._run.program.layers) == build.fused, trainer.explain()
    trainer.fit(1)
    assert_exact_predictions(trainer, data)


@each_model
def test_outputs_and_gradients_at_fanout_all(build):
    model, data = built(build)
    is_local = build.hops and not build.across_nodes
    trainer = quiet_trainer(
        model, data, sampler=sg.sampling.Neighbor([-1] * build.hops, batch_size=3) if is_local else "full"
    )
    model.train(not any(isinstance(part, nn.BatchNorm1d) for part in model.modules()))
    assert_exact_steps(trainer, data)


class Rgcn(nn.Module):
    def __init__(self, layer, relations=5, **options):
        super().__init__()
        self.conv1, self.conv2 = layer(12, 16, relations, **options), layer(16, 4, relations, **options)

    def forward(self, x, edge_index, edge_type):
        return self.conv2(self.conv1(x, edge_index, edge_type).relu(), edge_index, edge_type)


@pytest.mark.parametrize(
    ("layer", "options", "fused"),
    [
        (pyg.RGCNConv, {}, True),
        (pyg.RGCNConv, {"num_bases": 3, "aggr": "add"}, True),
        (pyg.RGCNConv, {"num_blocks": 2, "root_weight": False}, True),
        (pyg.FastRGCNConv, {"num_bases": 2}, True),
        (pyg.RGCNConv, {"aggr": "max"}, False),
        (pyg.RGATConv, {}, False),
    ],
)
def test_relations_of_a_plain_graph(layer, options, fused, _tiny_chunks_on_disk):  # noqa: PT019
    data = graph_with()
    data.edge_type = torch.randint(4, (data.num_edges,))
    data.edge_type[data.edge_type == 2] = 4  # one relation has no edge
    trainer = quiet_trainer(Rgcn(layer, **options), data, sampler=sg.sampling.Neighbor([-1, -1], batch_size=7))
    assert trainer._run.program.blocks == 2, trainer.explain()
    assert all(layer.kernel.fused for layer in trainer._run.program.layers) == fused, trainer.explain()
    assert_exact_steps(trainer, data)
    assert_exact_predictions(trainer, data)


@pytest.mark.parametrize("sampler", ["neighbor", "labor", "full", "cluster", "random-nodes"])
def test_each_sampler_lowers_the_loss(sampler):
    model, data = built(stock_sage)
    result = quiet_trainer(model, data, sampler=sampler, lr=0.01).fit(8, eval=False)
    assert result.epochs[-1].loss < 0.8 * result.epochs[0].loss


@pytest.mark.parametrize("kind", [sg.sampling.Neighbor, sg.sampling.Labor])
def test_fanouts_hold_for_each_relation(kind):
    model, data = built(stock_sage)
    fanout = dict.fromkeys(data.edge_types, (1, 2)) | {CITES: (3, 0), WRITES: (-1, 1)}
    trainer = quiet_trainer(model, data, sampler=kind(fanout, batch_size=54))
    work = next(trainer.batches())._work
    for hop, block in enumerate(work.feed.inputs(work).blocks[::-1]):
        for number, edges in block.relations.items():
            relation = data.edge_types[number]
            senders, receivers = data[relation].edge_index
            degrees = torch.bincount(receivers, minlength=data[relation[2]].num_nodes)[edges.targets]
            limit, counts = fanout[relation][hop], torch.tensor(edges.indptr).diff()
            assert counts.equal(degrees if limit < 0 else degrees.clamp(max=limit))
            sources = edges.indices if edges.sources is None else edges.sources[edges.indices]
            drawn = zip(sources.tolist(), edges.targets.repeat(counts).tolist(), strict=True)
            assert set(drawn) <= set(zip(senders.tolist(), receivers.tolist(), strict=True))


def test_the_order_of_fanouts_by_relation_does_not_matter():
    """A checkpoint is resumed only by an equal sampler."""
    assert sg.sampling.Neighbor({CITES: [1], WRITES: [2]}) == sg.sampling.Neighbor({WRITES: [2], CITES: [1]})


def test_relations_that_cannot_reach_the_target_are_not_sampled():
    model, data = built(TYPED_ZOO["MixedHeteroConv"])
    trainer = quiet_trainer(model, data)
    last = next(trainer.batches())._work.sample.blocks[-1]
    sampled = {data.edge_types[number] for number in trainer._run.graph.edges.types[last.edge_ids]}
    assert sampled == {CITES, WRITES}


@pytest.mark.parametrize(
    ("fanout", "message"),
    [
        ({CITES: [2, 2]}, "leave out the relation"),
        ({"cited": [2, 2]}, "no relation"),
        ({"a": [1], "b": [1, 1]}, "equally"),
    ],
)
def test_wrong_fanouts_by_relation(fanout, message):
    with pytest.raises(OptionError, match=message):
        quiet_trainer(*built(stock_sage), sampler=sg.sampling.Neighbor(fanout))


def test_predictions_and_embeddings_of_any_type():
    model, data = built(stock_sage)
    trainer, hidden = quiet_trainer(model, data), {}
    trainer.fit(1)
    for name in data.node_types:
        assert_close(trainer.predict(node_type=name), own_forward(model, data, name).detach())
    assert_close(trainer.predict([5, 2], node_type="author"), own_forward(model, data, "author")[[5, 2]].detach())
    hook = model.convs[1]["author__writes__paper"].register_forward_pre_hook(lambda _, args: hidden.update(x=args[0]))
    own_forward(model, data)
    hook.remove()
    assert_close(trainer.embed(node_type="author"), hidden["x"][0].detach())
    assert_close(trainer.embed(), hidden["x"][1].detach())
    with pytest.raises(DataError, match="out of range"):
        trainer.predict([70], node_type="author")
    with pytest.raises(OptionError, match="node type"):
        trainer.predict(node_type="editor")


def test_embeddings_of_a_type_that_the_model_does_not_return():
    model, data = built(TYPED_ZOO["Hgt"])
    trainer, hidden = quiet_trainer(model, data), {}
    hook = model.convs[1].register_forward_hook(lambda _, args, out: hidden.update(out))
    own_forward(model, data)
    hook.remove()
    assert_close(trainer.embed(node_type="topic"), hidden["topic"].detach())
    with pytest.raises(OptionError, match="must return"):
        trainer.predict(node_type="topic")


def test_an_entry_for_each_edge_of_a_relation_that_is_listed_by_source():
    data = awkward_typed()
    senders, receivers = data[WRITES].edge_index
    data[WRITES].edge_index = data[WRITES].edge_index[:, (90 * senders + receivers).argsort()]
    assert_exact_predictions(quiet_trainer(TYPED_ZOO["HoldsAWeightForEachEdge"](None), data), data)


class WholeWithTwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.of_papers, self.of_authors = pyg.SAGEConv((-1, -1), 6), nn.Linear(6, 4), nn.Linear(6, 4)

    def hidden(self, x_dict, edge_index_dict):
        return self.conv((x_dict["author"], x_dict["paper"]), edge_index_dict[WRITES]) + x_dict["author"].mean(0)

    def forward(self, x_dict, edge_index_dict):
        papers = self.of_papers(self.hidden(x_dict, edge_index_dict))
        return {"paper": papers, "author": self.of_authors(x_dict["author"])}


def test_a_whole_model_embeds_the_right_type_when_two_have_equally_many_nodes():
    data, model = awkward_typed(), WholeWithTwoHeads()
    data["author"].x = torch.randn(90, 6)
    embeddings = quiet_trainer(model, data).embed()
    assert_close(embeddings, model.hidden(data.x_dict, data.edge_index_dict).detach())


def test_a_model_that_joins_all_types_predicts_and_has_no_embeddings():
    data = updated(awkward_typed())
    del data["author", "likes", "topic"]
    model = pyg.to_hetero_with_bases(
        TwoLayers(lambda _, width: pyg.SAGEConv(16, width)), data.metadata(), num_bases=2, in_channels={"x": 16}
    )
    trainer = quiet_trainer(model, data)
    assert_exact_predictions(trainer, data)
    with pytest.raises(OptionError, match="cannot be told"):
        trainer.embed()


def test_a_model_that_looks_up_node_id_is_told_of_learned_embeddings():
    class LooksUp(nn.Embedding):
        def forward(self, data):
            return super().forward(data["paper"].node_id)

    with pytest.raises(OptionError, match=r"NodeStorage.*node_id.*node_embeddings"):
        quiet_trainer(LooksUp(90, 4), awkward_typed())


@pytest.mark.parametrize("name", ["Hgt", "stock_sage"])
def test_a_saved_run_predicts_on_types_in_another_order(name, tmp_path):
    data, turned = updated(awkward_typed()), HeteroData()
    data["topic"].num_nodes = len(data["topic"].pop("x"))  # it gets means of two widths
    data["author", "likes", "topic"].edge_index = torch.randint(20, (2, 40))
    for key in (*data.node_types[::-1], *data.edge_types[::-1]):
        turned[key].update(data[key].to_dict())
    fanout = dict.fromkeys(data.edge_types, (2, 1)) | {CITES: (0, 3)}
    trainer = quiet_trainer(TYPED_ZOO[name](data.metadata()), data, sampler=sg.sampling.Neighbor(fanout))
    trainer.fit(1)
    trainer.save(tmp_path / "run")

    def predictions():
        return sg.load_run(tmp_path / "run", lambda graph: TYPED_ZOO[name](graph.metadata()), turned).predict()

    assert_close(predictions(), trainer.predict())
    turned["paper", "mentions", "topic"].edge_index = torch.randint(20, (2, 40))
    with pytest.warns(sg.ScaleGNNWarning, match="mentions"):
        assert_close(predictions(), trainer.predict())
    turned["author"].num_nodes = len(turned["author"].pop("x"))
    with pytest.raises(DataError, match="6 features of 'author'"):
        predictions()
    del turned[WRITTEN]
    with pytest.raises(DataError, match=r"written_by.*lacks"):
        predictions()


def test_a_type_without_features_gets_the_mean_of_its_neighbours():
    data = updated(awkward_typed())
    expected = data.clone()
    for name, relation in (("author", ("paper", "written_by", "author")), ("topic", ("paper", "about", "topic"))):
        data[name].num_nodes = len(data[name].pop("x"))
        senders, receivers = data[relation].edge_index
        expected[name].x = pyg.aggr.MeanAggregation()(
            data["paper"].x[senders], receivers, dim_size=data[name].num_nodes
        )
    trainer = quiet_trainer(pyg.to_hetero(pyg.GraphSAGE(12, 16, 2, 4), data.metadata()), data)
    assert_exact_predictions(trainer, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": "shadow"},
        {"sampler": "saint"},
        {"coarsen": 0.5},
        {"preaggregate": True},
        {"correct_and_smooth": True},
    ],
    ids=str,
)
def test_techniques_without_a_meaning_are_refused(options):
    with pytest.raises(OptionError, match="typed graph"):
        quiet_trainer(*built(stock_sage), **options)


def test_a_model_without_types_gets_the_graph_without_them():
    data = updated(awkward_typed())
    with pytest.raises(OptionError, match="to_hetero"):
        quiet_trainer(pyg.GraphSAGE(12, 16, 2, 4), data)
    data["author"].x = torch.randn(70, 12)
    model = Rgcn(pyg.RGCNConv, relations=len(data.edge_types))
    trainer = quiet_trainer(model, data, sampler=sg.sampling.Neighbor([-1, -1], batch_size=7))
    plain = data.to_homogeneous(node_attrs=["x"], edge_attrs=[])
    expected = model(plain.x, plain.edge_index, plain.edge_type)
    authors, papers, _ = expected.detach().split([70, 90, 20])
    assert_close(trainer.forward(batch := next(trainer.batches())), papers[batch.seeds])
    assert_close(trainer.predict(), papers)
    assert_close(trainer.predict(node_type="author"), authors)
    assert trainer.embed(node_type="topic").shape == (20, 16)


@pytest.mark.parametrize("name", ["stock_sage", "Hgt", "TurnsEdgesAround", "AddsTheMeanAuthor", "NoEdges"])
def test_cost_and_a_budget(name):
    trainer = quiet_trainer(*built(TYPED_ZOO[name]), memory="8GiB")
    with FlopCounterMode(display=False) as counter:
        own_forward(trainer.model, TYPED_ZOO[name].graph(awkward_typed())).sum().backward()
    assert 0.1 < trainer.cost().step_flops / counter.get_total_flops() < 3
