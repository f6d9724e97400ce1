"""Small runs with learned embeddings."""

import torch
from torch import nn
from torch_geometric.nn import GAT, GCN, MLP, GraphSAGE, LGConv, SGConv, to_hetero

import scalegnn as sg
from tests.algorithms.typed_zoo import awkward_typed, updated

LR, WIDTH = 0.02, 4


class LightGCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([LGConv(), LGConv()])

    def forward(self, x, edge_index):
        total = x
        for conv in self.convs:
            x = conv(x, edge_index)
            total = total + x
        return total / 3


MODELS = {
    "sage": lambda inputs: GraphSAGE(inputs, 8, 2, 4),
    "gcn": lambda inputs: GCN(inputs, 8, 2, 4),
    "gat": lambda inputs: GAT(inputs, 8, 2, 4),
    "sgc": lambda inputs: SGConv(inputs, 4, K=2),
    "mlp": lambda inputs: MLP([inputs, 8, 4], norm=None),
    "lightgcn": lambda inputs: LightGCN(),
}


def featureless(data):
    data.num_nodes, data.x = data.num_nodes, None
    return data


def trainer_for(name, data, **options):
    torch.manual_seed(0)
    model = MODELS[name](WIDTH + data.num_features)
    wanted = WIDTH if data.num_features == 0 else {"nodes": WIDTH}
    options.setdefault("sampler", None if name == "mlp" else sg.sampling.Neighbor([-1, -1]))
    return sg.Trainer(model, data, **{"node_embeddings": wanted, "lr": LR, "quiet": True} | options)


def typed_data(name):
    """Only papers have features; and for LightGCN, no type has."""
    data = updated(awkward_typed())
    for node_type in data.node_types if name == "lightgcn" else ("author", "topic"):
        data[node_type].num_nodes = data[node_type].num_nodes
        del data[node_type].x
    for store in data.edge_stores:
        store.edge_attr = store.edge_weight = None
    return data


def typed_trainer(name, data, **options):
    torch.manual_seed(0)
    model = LightGCN() if name == "lightgcn" else to_hetero(GraphSAGE((-1, -1), 8, 2, 4), data.metadata())
    options.setdefault("sampler", sg.sampling.Neighbor([-1, -1]))
    return sg.Trainer(model, data, **{"node_embeddings": WIDTH, "lr": LR, "quiet": True} | options)
