"""A model of the user's own that reads `edge_attr`, from the stored graph to its predictions."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GINEConv

import scalegnn as sg
from scalegnn.public_graph import data_of
from scalegnn.sampling import Cluster, Full, Labor, Neighbor, RandomNodes, Saint, Shadow
from tests.graphs import with_split
from tests.oracles import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:This model sums", "ignore:.*window")

NODES, GROUPS, FIRST_CODE = 1200, 40, 16_777_216
STREAMING = [Neighbor([4, 4], batch_size=100), Labor([4, 4], batch_size=100), Shadow([4, 4], batch_size=100), Cluster()]
WHOLE_GRAPH = [Cluster(12, parts_per_batch=2), Saint(budget=200, steps=6, coverage=5), RandomNodes(2), Full()]


class Gine(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2, 16)
        self.convs = nn.ModuleList(GINEConv(nn.Linear(16, 16), edge_dim=4) for _ in range(2))
        self.head = nn.Linear(16, 4)

    def forward(self, x, edge_index, edge_attr):
        h = self.embedding(x - FIRST_CODE)
        for conv in self.convs:
            h = conv(h, edge_index, edge_attr).relu() / 4
        return self.head(h)


def told_by_edges():
    """Directed, with repeats and self-loops. Only the features of a node's incoming edges tell its class.

    A node's feature is one of two codes that float32 cannot tell apart. Edges stay within groups of shuffled nodes.
    """
    torch.manual_seed(0)
    size, order, y = NODES // GROUPS, torch.randperm(NODES), torch.randint(4, (NODES,))
    targets = torch.arange(NODES).repeat(6)
    edge_index = order[torch.stack([targets // size * size + torch.randint(size, targets.shape), targets])]
    edge_attr = 2 * F.one_hot(y[edge_index[1]]) + torch.randn(len(targets), 4) / 2
    return with_split(Data(x=FIRST_CODE + torch.randint(2, (NODES,)), edge_index=edge_index, edge_attr=edge_attr, y=y))


def opened(data, folder, *, streamed):
    sg.sampling.reorder(sg.load(data), folder / "graph", parts=GROUPS)
    graph = sg.load(folder / "graph", cache_size=130_000 if streamed else None)
    assert bool(data_of(graph).why_streamed) == streamed
    return graph


@pytest.mark.parametrize(
    ("sampler", "streamed"),
    [(one, True) for one in STREAMING] + [(one, False) for one in STREAMING[:3] + WHOLE_GRAPH],
    ids=lambda value: {True: "streamed", False: "stored"}[value] if isinstance(value, bool) else type(value).__name__,
)
def test_it_learns_from_the_edges_and_predicts_what_its_forward_pass_gives(sampler, streamed, tmp_path):
    data, model = told_by_edges(), Gine()
    trainer = sg.Trainer(model, opened(data, tmp_path, streamed=streamed), sampler=sampler, lr=0.02, quiet=True)
    trainer.fit(max_steps=40, eval=False)
    with torch.no_grad():
        expected = model.eval()(data.x, data.edge_index, data.edge_attr)
    assert_close(trainer.predict(), expected)
    assert (expected.argmax(1) == data.y)[data.test_mask].float().mean() > 0.9


@pytest.mark.parametrize("streamed", [False, True])
def test_a_step_with_all_neighbours_has_the_gradients_of_its_forward_pass(streamed, tmp_path):
    data, model = told_by_edges(), Gine()
    twin, sampler = copy.deepcopy(model), Neighbor([-1, -1], batch_size=50)
    trainer = sg.Trainer(model, opened(data, tmp_path, streamed=streamed), sampler=sampler, quiet=True)
    batch = next(trainer.batches())
    ours, theirs = trainer.forward(batch), twin(data.x, data.edge_index, data.edge_attr)[batch.seeds]
    assert_close(ours, theirs)
    for outputs in (ours, theirs):
        F.cross_entropy(outputs, batch.y).backward()
    for one, other in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(one.grad, other.grad)
