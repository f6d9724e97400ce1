"""An awkward typed graph, and typed models in the styles that people write."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.utils import degree, scatter

from tests.graphs import with_split

HIDDEN, CLASSES, EDGE_WIDTH = 16, 4, 3
CITES, WRITES, WRITTEN = ("paper", "cites", "paper"), ("author", "writes", "paper"), ("paper", "written_by", "author")
TYPED_ZOO = {}


def awkward_typed(seed=0):
    """It has hubs, repeats, self-loops, isolated nodes, an empty relation, and a type that is only ever a source."""
    generator, data = torch.Generator().manual_seed(seed), HeteroData()
    for name, count, width in (("author", 70, 6), ("paper", 90, 12), ("venue", 4, 5), ("topic", 20, 12)):
        data[name].x = torch.randn(count, width, generator=generator)
    data["paper"].y = torch.randint(CLASSES, (90,), generator=generator)
    with_split(data["paper"])
    counts = {CITES: 200, WRITES: 180, ("venue", "prints", "paper"): 6, ("paper", "about", "topic"): 60}
    counts |= {("topic", "covers", "paper"): 50, ("author", "likes", "topic"): 0, ("author", "knows", "author"): 90}
    for (source, name, target), count in counts.items():
        ends = [torch.randint(data[end].num_nodes - 2, (count,), generator=generator) for end in (source, target)]
        ends[1][: count // 5] = 0
        edges = torch.cat([torch.stack(ends), torch.stack(ends)[:, -7:]], dim=1)
        loops = torch.tensor([[1, 1, 2]] * 2)[:, : 3 if source == target else 0]
        data[source, name, target].edge_index = torch.cat([edges, loops], dim=1)
    data[WRITTEN].edge_index = data[WRITES].edge_index.flip(0)
    for relation in (CITES, WRITES):
        data[relation].edge_attr = torch.randn(data[relation].num_edges, EDGE_WIDTH, generator=generator)
    data[CITES].edge_weight = 0.1 + torch.rand(data[CITES].num_edges, generator=generator)
    return data


def updated(data):
    """Without the type that is only a source, which `to_hetero` and some layers cannot take."""
    data = data.clone()
    del data["venue"], data["venue", "prints", "paper"]
    return data


def model(*, hops, fused=True, graph=lambda data: data, across_nodes=False):
    def register(build):
        build.hops, build.fused, build.graph, build.across_nodes = hops, fused, graph, across_nodes
        TYPED_ZOO[build.__name__] = build
        return build

    return register


class TwoLayers(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.conv1, self.conv2 = layer((-1, -1), HIDDEN, **options), layer((-1, -1), CLASSES, **options)

    def forward(self, x, edge_index):
        return self.conv2(self.conv1(x, edge_index).relu(), edge_index)


@model(hops=2, graph=updated)
def stock_sage(metadata):
    return pyg.to_hetero(pyg.GraphSAGE((-1, -1), HIDDEN, 2, CLASSES), metadata)


@model(hops=3, graph=updated)
def stock_sage_with_batch_norm(metadata):
    return pyg.to_hetero(
        pyg.GraphSAGE((-1, -1), HIDDEN, 3, CLASSES, norm="batch_norm", jk="cat"), metadata, aggr="mean"
    )


@model(hops=2, graph=updated)
def gat(metadata):
    return pyg.to_hetero(TwoLayers(pyg.GATConv, add_self_loops=False, heads=2, concat=False), metadata, aggr="max")


@model(hops=2, graph=updated)
def gat_v2(metadata):
    return pyg.to_hetero(TwoLayers(pyg.GATv2Conv, add_self_loops=False), metadata)


@model(hops=2, graph=updated)
def transformer(metadata):
    return pyg.to_hetero(TwoLayers(pyg.TransformerConv, heads=2, concat=False), metadata)


@model(hops=2, graph=updated)
def graph_conv_by_maximum(metadata):
    return pyg.to_hetero(TwoLayers(pyg.GraphConv, aggr="max"), metadata)


@model(hops=2, graph=updated, fused=False)
def gated(metadata):
    return pyg.to_hetero(TwoLayers(pyg.ResGatedGraphConv), metadata)


@model(hops=2)
class MixedHeteroConv(nn.Module):
    def __init__(self, metadata):
        super().__init__()
        self.convs = nn.ModuleList(
            pyg.HeteroConv(
                {
                    CITES: pyg.GCNConv(-1, HIDDEN),
                    WRITES: pyg.SAGEConv((-1, -1), HIDDEN),
                    WRITTEN: pyg.GATConv((-1, -1), HIDDEN, add_self_loops=False),
                    ("author", "knows", "author"): pyg.GATConv(-1, HIDDEN),
                    **({("venue", "prints", "paper"): pyg.GraphConv((-1, -1), HIDDEN)} if first else {}),
                }
            )
            for first in (True, False)
        )
        self.head = pyg.Linear(HIDDEN, CLASSES)

    def forward(self, x_dict, edge_index_dict):
        for conv in self.convs:
            x_dict = {key: F.leaky_relu(x) for key, x in conv(x_dict, edge_index_dict).items()}
        return self.head(x_dict["paper"])


@model(hops=1, fused=False)
class WithEdgeFeaturesAndWeights(nn.Module):
    def __init__(self, metadata):
        super().__init__()
        self.writes = pyg.TransformerConv((-1, -1), CLASSES, edge_dim=EDGE_WIDTH)
        self.cites, self.features = pyg.GCNConv(-1, CLASSES), pyg.GATv2Conv(-1, CLASSES, edge_dim=EDGE_WIDTH)

    def forward(self, data):
        x, edges = data.x_dict, data.edge_index_dict
        out = self.writes((x["author"], x["paper"]), edges[WRITES], data[WRITES].edge_attr)
        out = out + self.features(x["paper"], edges[CITES], data.edge_attr_dict[CITES])
        return out + self.cites(x["paper"], edges[CITES], data[CITES].edge_weight)


@model(hops=2, graph=updated)
class Hgt(nn.Module):
    def __init__(self, metadata):
        super().__init__()
        self.first = nn.ModuleDict({name: pyg.Linear(-1, HIDDEN) for name in metadata[0]})
        self.convs = nn.ModuleList(pyg.HGTConv(HIDDEN, HIDDEN, metadata, heads=2) for _ in range(2))
        self.head = pyg.Linear(HIDDEN, CLASSES)
        for conv in self.convs:
            for factors in conv.p_rel.values():
                nn.init.uniform_(factors, 0.5, 3)

    def forward(self, x_dict, edge_index_dict):
        for name, x in x_dict.items():
            x_dict[name] = self.first[name](x).relu_()
        for conv in self.convs:
            x_dict = conv(x_dict, edge_index_dict)
        return self.head(x_dict["paper"])


@model(hops=1, across_nodes=True)
class Han(nn.Module):
    def __init__(self, metadata):
        super().__init__()
        self.conv, self.head = pyg.HANConv(-1, HIDDEN, metadata, heads=2), nn.Linear(HIDDEN, CLASSES)

    def forward(self, x_dict, edge_index_dict):
        return self.head(self.conv(x_dict, edge_index_dict)["paper"])


@model(hops=2)
class TurnsEdgesAround(nn.Module):
    def __init__(self, metadata):
        super().__init__()
        self.back, self.forth = pyg.SAGEConv((-1, -1), HIDDEN), pyg.SAGEConv((-1, -1), CLASSES)

    def forward(self, x_dict, edge_index_dict):
        edges = edge_index_dict[WRITES]
        authors = self.back((x_dict["paper"], x_dict["author"]), edges.flip(0)).tanh()
        return {"author": authors, "paper": self.forth((authors, x_dict["paper"]), edges)}


@model(hops=2, fused=False)
class ScattersAndReadsDegrees(nn.Module):
    def __init__(self, metadata):
        super().__init__()
        self.first = nn.ModuleDict({name: pyg.Linear(-1, CLASSES) for name in metadata[0]})

    def forward(self, x_dict, edge_index_dict):
        x_dict = {name: self.first[name](x) for name, x in x_dict.items()}
        for _ in range(2):
            out = dict(x_dict)
            for (source, _, target), (senders, receivers) in edge_index_dict.items():
                x = x_dict[source] / (1 + degree(senders, len(x_dict[source]))).sqrt()[:, None]
                out[target] = out[target] + scatter(
                    x[senders], receivers, dim_size=x_dict[target].size(0), reduce="mean"
                )
            x_dict = out
        return x_dict, out["paper"].square()


@model(hops=0)
class NoEdges(nn.Module):
    def __init__(self, metadata):
        super().__init__()
        self.head = pyg.Linear(-1, CLASSES)

    def forward(self, x_dict, edge_index_dict):
        return self.head(x_dict["paper"])


@model(hops=None)
class AddsTheMeanAuthor(WithEdgeFeaturesAndWeights):
    def forward(self, data):
        return super().forward(data) + data["author"].x.mean(0)[:CLASSES]


@model(hops=None)
class HoldsItsOwnEmbeddings(TurnsEdgesAround):
    def __init__(self, metadata):
        super().__init__(metadata)
        self.authors = nn.Embedding(70, 8)

    def forward(self, x_dict, edge_index_dict):
        return super().forward(x_dict | {"author": self.authors.weight}, edge_index_dict)


@model(hops=None)
class HoldsAWeightForEachEdge(nn.Module):
    def __init__(self, metadata):
        super().__init__()
        self.weights = nn.Parameter(torch.rand(awkward_typed().edge_index_dict[WRITES].size(1), 1))
        self.conv = pyg.TransformerConv((-1, -1), CLASSES, edge_dim=EDGE_WIDTH)

    def forward(self, data):
        rows, edges = (data["author"].x, data["paper"].x), data[WRITES]
        return self.conv(rows, edges.edge_index, self.weights * edges.edge_attr)
