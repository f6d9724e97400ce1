"""Small graphs for the tests of link prediction."""

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.transforms import ToUndirected
from torch_geometric.utils import remove_self_loops, to_undirected

import scalegnn as sg

RATES, REVERSE = ("user", "rates", "item"), ("item", "rev_rates", "user")


def communities(nodes=200, groups=10, degree=4, seed=0):
    """Undirected. Edges stay within a group, and features are a noisy view of it."""
    generator, size = torch.Generator().manual_seed(seed), nodes // groups
    sources = torch.arange(nodes).repeat(degree)
    targets = sources // size * size + torch.randint(size, sources.shape, generator=generator)
    x = torch.randn(nodes, groups, generator=generator) / 2 + torch.eye(groups).repeat_interleave(size, 0)
    return Data(x=x, edge_index=to_undirected(remove_self_loops(torch.stack([sources, targets]))[0]))


def visits(users=120, items=80, groups=4, each=12, seed=0):
    """Distinct pairs [2, P] of a user and an item of the same group."""
    sources = np.arange(users).repeat(each)
    targets = np.random.default_rng(seed).integers(items // groups, size=len(sources)) * groups + sources % groups
    return torch.tensor(np.unique(np.stack([sources, targets]), axis=1))


def shop(features=0, users=120, items=80, each=12):
    data, pairs = HeteroData(), visits(users, items, each=each)
    data[RATES].edge_index = pairs
    for node_type, count in {"user": users, "item": items}.items():
        data[node_type].num_nodes = count
        if features:
            data[node_type].x = torch.randn(count, features, generator=torch.Generator().manual_seed(count))
    return ToUndirected()(data)


def as_set(pairs, *, both_ways=False):
    found = set(zip(*pairs.tolist(), strict=True))
    return found | {pair[::-1] for pair in found} if both_ways else found


class Losses(sg.Callback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, trainer, step, loss):
        self.seen.append(loss)


def encoder(kind=GraphSAGE, inputs=10, **settings):
    torch.manual_seed(0)
    return kind(inputs, 16, 2, **settings)


def losses_of(model, graph, steps=6, **options):
    sg.Trainer(model, graph, callbacks=[losses := Losses()], **{"quiet": True} | options).fit(
        max_steps=steps, eval=False
    )
    return losses.seen
