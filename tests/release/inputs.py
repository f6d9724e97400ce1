"""Small graphs and models whose numbers come from NumPy's RandomState, which is the same in every version."""

import zlib

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Data

import scalegnn as sg

FEATURES, HIDDEN, CLASSES = 6, 8, 3


def make_data(task="multiclass", *, nodes=150, weighted=False, directed=False):
    """Features and weights are multiples of 1/16, so that their sums are exact in any order, on any CPU.

    The graph has hubs, and its last node is isolated. The directed one also has self-loops and repeated edges.
    """
    random = np.random.RandomState(0)
    classes = np.arange(nodes) % CLASSES
    x = random.normal(size=(CLASSES, FEATURES))[classes] + 1.5 * random.normal(size=(nodes, FEATURES))
    x[random.uniform(size=x.shape) < 0.3] = 0
    sources = ((nodes - 1) * random.uniform(size=4 * nodes) ** 2).astype(np.int64)
    near = (sources + CLASSES * random.randint(8, size=len(sources))) % (nodes - 1)
    targets = np.where(random.uniform(size=len(sources)) < 0.7, near, random.randint(nodes - 1, size=len(sources)))
    edges = np.stack([sources, targets])
    if not directed:
        edges = edges[:, sources != targets]
        edges = np.unique(np.concatenate([edges, edges[::-1]], axis=1), axis=1)
    labels = {
        "multiclass": classes,
        "binary": (classes == 0).astype(np.int64),
        "multilabel": (x[:, :CLASSES] > 0).astype(np.float32),
        "regression": (np.round(8 * x[:, :CLASSES]) / 16 + 0.25).astype(np.float32),
    }
    data = Data(
        x=torch.tensor(np.round(16 * x) / 16, dtype=torch.float32),
        edge_index=torch.tensor(edges),
        y=torch.tensor(labels[task]),
    )
    if weighted:
        data.edge_weight = torch.tensor((1 + edges.sum(axis=0) % 7) / 4, dtype=torch.float32)
    place = torch.tensor(random.permutation(nodes) / nodes)
    data.train_mask, data.val_mask, data.test_mask = place < 0.5, (place >= 0.5) & (place < 0.8), place >= 0.8
    return data


def make_graph(*arguments, **settings):
    return sg.load(make_data(*arguments, **settings))


def seeded(model):
    """The model, with weights that depend only on their names and shapes."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, tuple(parameter.shape))
            if parameter.dim() > 1:
                values = 1.5 * values / np.sqrt(parameter.shape[-1])
            elif name.endswith("weight"):  # a norm's gain
                values = 1 + values / 10
            else:
                values = values / 10
            parameter.copy_(torch.tensor(values))
    return model


def stock(kind=pyg.GraphSAGE, *, layers=2, outputs=CLASSES, **settings):
    return seeded(kind(FEATURES, HIDDEN, layers, outputs, **settings))


class OwnModule(nn.Module):
    """Checkpoints hold its name and those of its layers."""

    def __init__(self):
        super().__init__()
        self.first = pyg.GraphConv(FEATURES, HIDDEN, aggr="mean")
        self.second = pyg.GraphConv(HIDDEN, HIDDEN, aggr="mean")
        self.head = nn.Linear(HIDDEN, CLASSES)

    def forward(self, x, edge_index, edge_weight=None):
        x = self.first(x, edge_index, edge_weight).tanh()
        return self.head(x + self.second(x, edge_index, edge_weight).tanh())


class Losses(sg.Callback):
    def __init__(self):
        self.losses = []

    def on_step_end(self, trainer, step, loss):
        self.losses.append(loss)


def make_trainer(model, graph, **options):
    """SGD is the default here: Adam hides a gradient's scale, and magnifies the rounding of one that should be zero."""
    usual = {"sampler": sg.sampling.Neighbor([3, 2], batch_size=32), "optimizer": "sgd", "lr": 0.05}
    return sg.Trainer(model, graph, device="cpu", quiet=True, **usual | options)


def make_tables():
    """Edges and nodes, with text for ids, a gap among numbers, and a column of words."""
    names = [f"shop-{number}" for number in range(24)]
    edges = {"source": names[:-3], "target": names[3:], "trips": [1 + number % 4 for number in range(21)]}
    nodes = {
        "id": names,
        "area": [None, *(1.5 * number for number in range(23))],
        "street": ["north", "south"] * 12,
        "kind": ["cafe", "bar", "inn"] * 8,
    }
    return edges, nodes
