"""The drop-in LinkNeighborLoader."""

import pytest
import torch
import torch_geometric.loader as pyg
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import NegativeSampling
from torch_geometric.transforms import RandomLinkSplit

import scalegnn as sg
from scalegnn.sampling import LinkNeighborLoader
from tests.graphs import awkward, learnable
from tests.sampling.loader_cases import BUYS, FOLLOWS, by_target, check_cut_from, contents, shop

PAIRS = torch.tensor([[3, 29, 3, 0, 11], [8, 1, 20, 0, 8]])


def pairs_of(batch, relation):
    sources, targets = batch[relation].edge_label_index
    return torch.stack([batch[relation[0]].n_id[sources], batch[relation[2]].n_id[targets]])


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("given", ["data", "stores"])
def test_with_all_neighbours_pairs_get_the_whole_graphs_outputs(disjoint, given):
    data, model, labels = awkward(edges=300), GraphSAGE(20, 8, 2), torch.tensor([4.5, 0, 1, 2, 3])
    graph = data if given == "data" else sg.load(data).to_pyg_stores()
    loader = LinkNeighborLoader(graph, [-1, -1], PAIRS, labels, disjoint=disjoint, batch_size=3, shuffle=True)
    assert (str(loader), len(loader)) == ("LinkNeighborLoader()", 2)
    for batch in loader:
        assert torch.equal(batch.edge_label, labels[batch.input_id])
        expected = model(data.x, data.edge_index)[PAIRS[:, batch.input_id]]
        torch.testing.assert_close(model(batch.x, batch.edge_index)[batch.edge_label_index], expected)


@pytest.mark.parametrize("relation", [BUYS, FOLLOWS])
@pytest.mark.parametrize("disjoint", [False, True])
def test_binary_negatives_on_a_typed_graph(relation, disjoint):
    data = shop()
    loader = LinkNeighborLoader(data, [2, 2], relation, neg_sampling_ratio=2, disjoint=disjoint, batch_size=16)
    seen = []
    for batch in loader:
        count = len(batch[relation].input_id)
        assert batch[relation].edge_label.tolist() == [1] * count + [0] * 2 * count
        check_cut_from(batch, data)
        seen.append(pairs_of(batch, relation)[:, :count])
    assert torch.equal(torch.cat(seen, dim=1), data[relation].edge_index)


def test_negatives_cover_their_own_types_by_weight():
    weights = torch.zeros(45).index_put_((torch.tensor([1, 44]),), torch.tensor([1.0, 3]))
    negatives = NegativeSampling("binary", 800, dst_weight=weights)
    batch = LinkNeighborLoader(shop(), [], (BUYS, PAIRS), neg_sampling=negatives)(range(5))
    sources, targets = pairs_of(batch, BUYS)[:, 5:]
    assert sources.unique().tolist() == list(range(30))
    assert targets.bincount().tolist() == pytest.approx((1000 * weights).tolist(), rel=0.1)


def test_classes_that_start_at_0_make_room_for_the_negatives():
    batch = LinkNeighborLoader(awkward(), [2], PAIRS, torch.tensor([0, 1, 2, 0, 1]), neg_sampling="binary")([1, 3])
    assert batch.edge_label.tolist() == [2, 1, 0, 0]


@pytest.mark.parametrize("relation", [BUYS, FOLLOWS])
@pytest.mark.parametrize(("amount", "shape"), [(1, (5,)), (3, (5, 3))])
@pytest.mark.parametrize("by_time", [False, True])
def test_triplets(relation, amount, shape, by_time):
    data, until = shop("node"), torch.tensor([9, 20, 5, 12, 30])
    data[relation].edge_label_index = PAIRS
    options = {"time_attr": "time", "edge_label_time": until} if by_time else {}
    negatives = {"mode": "triplet", "amount": amount}
    batch = LinkNeighborLoader(data, [2, 2], (relation, PAIRS), neg_sampling=negatives, **options)(range(5))
    check_cut_from(batch, data)
    sources, targets = batch[relation[0]], batch[relation[2]]
    assert torch.equal(torch.stack([sources.n_id[sources.src_index], targets.n_id[targets.dst_pos_index]]), PAIRS)
    assert (targets.dst_neg_index.shape, "edge_label_index" in batch[relation]) == (shape, False)
    if by_time:
        assert torch.equal(sources.seed_time, until)
        assert (targets.time[targets.dst_neg_index.view(5, -1)] <= until[:, None]).all()
        for store in (batch["user"], batch["item"]):
            assert (store.time <= until[store.batch])[store.num_sampled_nodes[0] :].all()


def test_pairs_need_no_edges_of_their_own():
    likes = "user", "likes", "item"
    data = shop()
    assert torch.equal(pairs_of(LinkNeighborLoader(data, [2], (likes, PAIRS))(range(5)), likes), PAIRS)
    assert likes not in data.edge_types
    batch = LinkNeighborLoader(Data(num_nodes=30), [], PAIRS)(range(5))
    assert torch.equal(batch.n_id[batch.edge_label_index], PAIRS)
    assert list(LinkNeighborLoader(awkward(), [2], PAIRS[:, :0], torch.ones(0), neg_sampling="binary")) == []


def test_a_seed_fixes_the_negatives_and_they_leave_torchs_generator_to_the_model():
    loader = LinkNeighborLoader(awkward(), [2], neg_sampling="binary", batch_size=100)

    def epoch(seed):
        torch.manual_seed(seed)
        batches = iter(loader)
        state = torch.get_rng_state()
        drawn = [batch.n_id[batch.edge_label_index[:, -20:]].tolist() for batch in batches]
        assert torch.equal(state, torch.get_rng_state())
        assert drawn[0] != drawn[1]
        return drawn

    assert epoch(1) == epoch(1) != epoch(2)


def test_pygs_recipe_learns():
    from sklearn.metrics import roc_auc_score

    train, _, test = RandomLinkSplit(0, 0.2, add_negative_train_samples=False)(learnable())
    model = GraphSAGE(8, 16, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    def scores(graph):
        return model(graph.x, graph.edge_index)[graph.edge_label_index].prod(0).sum(1)

    options = {"neg_sampling": "binary", "batch_size": 128, "shuffle": True}
    for batch in LinkNeighborLoader(train, [5, 5], train.edge_label_index, train.edge_label, **options):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(scores(batch), batch.edge_label).backward()
        optimizer.step()
    assert roc_auc_score(test.edge_label, scores(test).detach()) > 0.8


def only(node, count):
    """Weights that leave no choice, so that both loaders draw the same negatives."""
    return (torch.arange(count) == node).float()


@pytest.mark.parametrize("relation", [None, BUYS, FOLLOWS])
@pytest.mark.parametrize("mode", [None, "binary", "triplet"])
@pytest.mark.parametrize("kind", ["shared", "disjoint", "by time"])
def test_batches_equal_pygs_in_every_attribute(engine, relation, mode, kind):
    if engine != "pyg-lib":
        pytest.skip("torch-sparse has neither times nor counts by hop")
    data = by_target(shop("edge"))
    targets = 45 if relation == BUYS else 30
    if relation is None:
        data = Data(x=data["user"].x, edge_index=data[FOLLOWS].edge_index, time=data[FOLLOWS].time)
    options = {"disjoint": kind == "disjoint", "batch_size": 3, "is_sorted": True}
    options["neg_sampling"] = mode and NegativeSampling(mode, 2, only(4, 30), only(9, targets))
    options["edge_label"] = None if mode == "triplet" else torch.arange(5)
    if kind == "by time":
        options |= {"time_attr": "time", "edge_label_time": torch.tensor([9, 60, 5, 42, 30])}
    arguments = data, [-1, -1], (relation, PAIRS) if relation else PAIRS
    loaders = (make(*arguments, **options) for make in (LinkNeighborLoader, pyg.LinkNeighborLoader))
    for ours, theirs in zip(*loaders, strict=True):
        assert contents(ours) == contents(theirs)


class OwnNegatives(NegativeSampling):
    def sample(self, num_samples, endpoint, num_nodes=None):
        return torch.zeros(num_samples, dtype=torch.long)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edge_label_index": None}, "edge_label_index is a relation"),
        ({"edge_label_index": PAIRS}, "edge_label_index is a relation"),
        ({"edge_label_index": ("user", "likes", "item")}, "There is no relation"),
        ({"edge_label_index": (("user", "likes", "film"), PAIRS)}, "Unknown node type 'film'"),
        ({"edge_label_index": (BUYS, PAIRS.T)}, r"shape \[2, edges\]"),
        ({"edge_label_index": (BUYS, PAIRS + 1)}, "node id 30"),
        ({"edge_label": torch.ones(4)}, "4 entries, for 5 pairs"),
        ({"edge_label": torch.ones(5), "neg_sampling": "triplet"}, "undefined for triplets"),
        ({"neg_sampling": "uniform"}, "neg_sampling is 'binary'"),
        ({"neg_sampling": {"mode": "triplet", "amount": 0.5}}, "integer"),
        ({"neg_sampling": {"mode": "binary", "dst_weight": torch.ones(30)}}, "each of 45 nodes"),
        ({"neg_sampling": OwnNegatives("binary")}, "a `sample` of its own"),
        ({"time_attr": "time"}, "'edge_label_time' is not set"),
        ({"edge_label_time": torch.ones(5)}, "'time_attr' is not set"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        LinkNeighborLoader(shop("node"), [2], **{"edge_label_index": (BUYS, PAIRS)} | options)
