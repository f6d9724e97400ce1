"""Models in the styles that people write. Each takes its dropout rate, and maps 12 features to 4 classes."""

import itertools

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import add_self_loops, degree, remove_self_loops, scatter, softmax

INPUTS, HIDDEN, CLASSES, EDGE_WIDTH, CODES = 12, 16, 4, 3, 9
ZOO = {}


def model(*, hops, needs="", fused=True):
    """`hops` is None for a model that must run whole. The graph `needs` "weights", "edge_attr" or "integers"."""

    def register(build):
        build.hops, build.needs, build.fused = hops, needs, fused
        ZOO[build.__name__] = build
        return build

    return register


class Net(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p = p
        self.build()

    def drop(self, x):
        return F.dropout(x, self.p, self.training)


def stack(layer, depth=2, **options):
    widths = [INPUTS, *[HIDDEN] * (depth - 1), CLASSES]
    return nn.ModuleList(layer(a, b, **options) for a, b in itertools.pairwise(widths))


@model(hops=2)
class TwoGcn(Net):
    def build(self):
        self.conv1, self.conv2 = stack(pyg.GCNConv)

    def forward(self, x, edge_index):
        return self.conv2(self.drop(self.conv1(self.drop(x), edge_index).relu()), edge_index)


@model(hops=2, needs="weights")
class WeightedCachedGcn(Net):
    def build(self):
        self.conv1, self.conv2 = stack(pyg.GCNConv, cached=True)

    def forward(self, x, edge_index, edge_weight=None):
        return self.conv2(self.drop(F.relu(self.conv1(x, edge_index, edge_weight))), edge_index, edge_weight)


@model(hops=3)
class SageInALoop(Net):
    def build(self):
        self.convs = stack(pyg.SAGEConv, 3)

    def forward(self, x, adj_t):
        for i, conv in enumerate(self.convs):
            x = conv(x, adj_t)
            if i < len(self.convs) - 1:
                x = self.drop(x.relu_())
        return torch.log_softmax(x, dim=-1)


@model(hops=3)
class GcnWithBatchNorm(Net):
    def build(self):
        self.convs, self.norms = stack(pyg.GCNConv, 3), nn.ModuleList(nn.BatchNorm1d(HIDDEN) for _ in range(2))

    def forward(self, x, edge_index):
        for conv, norm in zip(self.convs, self.norms, strict=False):
            x = self.drop(F.relu(norm(conv(x, edge_index))))
        return self.convs[-1](x, edge_index).log_softmax(dim=-1)


@model(hops=2)
class GatWithSkips(Net):
    def build(self):
        self.convs = nn.ModuleList(
            [pyg.GATConv(INPUTS, 4, heads=4, dropout=self.p), pyg.GATConv(HIDDEN, CLASSES, heads=2, concat=False)]
        )
        self.skips = stack(nn.Linear)

    def forward(self, x, edge_index):
        x = self.drop(F.elu(self.convs[0](x, edge_index) + self.skips[0](x)))
        return self.convs[1](x, edge_index) + self.skips[1](x)


@model(hops=2)
class TakesData(Net):
    def build(self):
        self.conv1, self.conv2 = pyg.GATv2Conv(INPUTS, 8, heads=2), pyg.GATv2Conv(HIDDEN, CLASSES)

    def forward(self, data):
        x, edge_index = data.x, data.edge_index
        return F.log_softmax(self.conv2(self.drop(self.conv1(x, edge_index).tanh()), edge_index), dim=1)


@model(hops=2)
class SeveralOutputs(Net):
    def build(self):
        self.conv1, self.conv2 = stack(pyg.SAGEConv)

    def forward(self, x, edge_index):
        hidden = self.conv1(x, edge_index).relu()
        return self.conv2(self.drop(hidden), edge_index), hidden


@model(hops=2)
class ReturnsADict(SeveralOutputs):
    def forward(self, x, edge_index):
        logits, hidden = super().forward(x, edge_index)
        return {"logits": logits, "hidden": hidden}


@model(hops=3)
class JumpingByLstm(Net):
    def build(self):
        self.convs = nn.ModuleList(pyg.GCNConv(width, HIDDEN) for width in (INPUTS, HIDDEN, HIDDEN))
        self.jump, self.out = pyg.JumpingKnowledge("lstm", HIDDEN, 3), nn.Linear(HIDDEN, CLASSES)

    def forward(self, x, edge_index):
        xs = []
        for conv in self.convs:
            xs += [x := self.drop(conv(x, edge_index).relu())]
        return self.out(self.jump(xs))


@model(hops=2)
class JumpingByHand(Net):
    def build(self):
        self.conv1, self.conv2 = pyg.SAGEConv(INPUTS, HIDDEN), pyg.GraphConv(HIDDEN, HIDDEN, aggr="mean")
        self.out = nn.Linear(INPUTS + 2 * HIDDEN, CLASSES)

    def forward(self, x, edge_index):
        one = self.conv1(x, edge_index).relu()
        two = self.conv2(self.drop(one), edge_index).relu()
        largest, _ = torch.stack([one, two], dim=0).max(dim=0)
        return self.out(torch.cat([x, largest, two], dim=-1))


@model(hops=3)
class OneSharedLayer(Net):
    def build(self):
        self.into, self.out = stack(nn.Linear)
        self.conv, self.cell = pyg.SAGEConv(HIDDEN, HIDDEN), nn.GRUCell(HIDDEN, HIDDEN)

    def forward(self, x, edge_index):
        state = self.into(x)
        for _ in range(3):
            state = self.cell(self.drop(self.conv(state, edge_index)), state)
        return self.out(state)


@model(hops=2)
def pyg_sequential(p):
    layers = [
        (nn.Dropout(p), "x -> x"),
        (pyg.GCNConv(INPUTS, HIDDEN), "x, edge_index -> x1"),
        nn.ReLU(inplace=True),
        (pyg.GCNConv(HIDDEN, HIDDEN), "x1, edge_index -> x2"),
        (lambda x1, x2: [x1, x2], "x1, x2 -> xs"),
        (pyg.JumpingKnowledge("cat"), "xs -> x"),
        nn.Linear(2 * HIDDEN, CLASSES),
    ]
    return pyg.Sequential("x, edge_index", layers)


@model(hops=2)
class SubclassOfAStockModel(pyg.GraphSAGE):
    def __init__(self, p):
        super().__init__(INPUTS, HIDDEN, 2, dropout=p)
        self.head = nn.Sequential(nn.LayerNorm(HIDDEN), nn.GELU(), nn.Linear(HIDDEN, CLASSES))

    def forward(self, x, edge_index):
        return self.head(super().forward(F.normalize(x), edge_index))


@model(hops=2)
class LazyLayers(Net):
    def build(self):
        self.conv1, self.conv2 = pyg.SAGEConv((-1, -1), HIDDEN), pyg.GATConv(-1, HIDDEN)
        self.out, self.never_called = nn.LazyLinear(CLASSES), pyg.Linear(-1, 7)

    def forward(self, x, edge_index):
        return self.out(self.drop(self.conv2(self.conv1(x, edge_index).relu(), edge_index)))


@model(hops=2, needs="integers")
class EmbedsCodes(Net):
    def build(self):
        self.tables = nn.ModuleList(nn.Embedding(CODES, INPUTS) for _ in range(2))
        self.conv1, self.conv2 = stack(pyg.SAGEConv)

    def forward(self, x, edge_index):
        h = 0
        for column in range(x.shape[1]):
            h += self.tables[column](x[:, column])
        return self.conv2(self.drop(self.conv1(h, edge_index).relu()), edge_index)


@model(hops=4)
class MlpThenAppnp(Net):
    def build(self):
        self.mlp, self.spread = pyg.MLP([INPUTS, HIDDEN, CLASSES], dropout=self.p, norm=None), pyg.APPNP(4, 0.1)

    def forward(self, x, edge_index):
        return self.spread(self.mlp(x), edge_index)


@model(hops=3)
class Gcn2(Net):
    def build(self):
        self.lins = stack(nn.Linear)
        self.convs = nn.ModuleList(pyg.GCN2Conv(HIDDEN, 0.1, 0.5, k + 1, shared_weights=k == 1) for k in range(3))

    def forward(self, x, edge_index):
        x = x_0 = self.lins[0](self.drop(x)).relu()
        for conv in self.convs:
            x = conv(self.drop(x), x_0, edge_index).relu()
        return self.lins[1](x)


@model(hops=4)
class Tag(TwoGcn):
    def build(self):
        self.conv1, self.conv2 = stack(pyg.TAGConv, K=2)


@model(hops=4, needs="weights")
class Chebyshev(WeightedCachedGcn):
    def build(self):
        self.conv1, self.conv2 = stack(pyg.ChebConv, K=3)


@model(hops=3)
class LinearThenSg(Net):
    def build(self):
        self.into, self.conv = nn.Linear(INPUTS, HIDDEN), pyg.SGConv(HIDDEN, CLASSES, K=3)

    def forward(self, x, edge_index):
        return self.conv(self.drop(self.into(x).relu()), edge_index)


@model(hops=2)
class SageByMaximum(TwoGcn):
    def build(self):
        self.conv1, self.conv2 = stack(pyg.SAGEConv, aggr="max", project=True)


@model(hops=2, needs="weights")
class WeightedGraphConv(WeightedCachedGcn):
    def build(self):
        self.conv1, self.conv2 = stack(pyg.GraphConv)


@model(hops=2)
class GinWithMlps(Net):
    def build(self):
        self.convs = nn.ModuleList(
            pyg.GINConv(nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN)), train_eps=True)
            for width in (INPUTS, HIDDEN)
        )
        self.out = nn.Linear(HIDDEN, CLASSES)

    def forward(self, x, edge_index, batch=None):
        for conv in self.convs:
            x = self.drop(conv(x, edge_index).tanh())
        return self.out(x)


@model(hops=2, needs="edge_attr")
class Gine(Net):
    def build(self):
        self.conv1, self.conv2 = (pyg.GINEConv(linear, edge_dim=EDGE_WIDTH) for linear in stack(nn.Linear))

    def forward(self, x, edge_index, edge_attr):
        return self.conv2(self.drop(self.conv1(x, edge_index, edge_attr).tanh()), edge_index, edge_attr)


@model(hops=2)
class Transformer(Net):
    def build(self):
        self.conv1 = pyg.TransformerConv(INPUTS, 8, heads=2, beta=True, dropout=self.p)
        self.conv2, self.norm = pyg.TransformerConv(HIDDEN, CLASSES, heads=3, concat=False), nn.LayerNorm(HIDDEN)

    def forward(self, x, edge_index):
        return self.conv2(self.norm(self.conv1(x, edge_index)).relu(), edge_index)


@model(hops=2, needs="edge_attr", fused=False)
class AttentionWithEdgeFeatures(Gine):
    def build(self):
        self.conv1 = pyg.GATConv(INPUTS, 8, heads=2, edge_dim=EDGE_WIDTH)
        self.conv2 = pyg.TransformerConv(HIDDEN, CLASSES, edge_dim=EDGE_WIDTH)


@model(hops=2, needs="edge_attr", fused=False)
class DeeperGcn(Net):
    def build(self):
        self.of_nodes, self.of_edges = nn.Linear(INPUTS, HIDDEN), nn.Linear(EDGE_WIDTH, HIDDEN)
        self.layers, self.out = nn.ModuleList(), nn.Linear(HIDDEN, CLASSES)
        for _ in range(2):
            conv = pyg.GENConv(HIDDEN, HIDDEN, aggr="softmax", learn_t=True, norm="layer")
            self.layers.append(pyg.DeepGCNLayer(conv, nn.LayerNorm(HIDDEN), nn.ReLU(inplace=True), dropout=self.p))

    def forward(self, x, edge_index, edge_attr):
        x, edge_attr = self.of_nodes(x), self.of_edges(edge_attr)
        x = self.layers[1](self.layers[0].conv(x, edge_index, edge_attr), edge_index, edge_attr)
        return self.out(self.layers[0].act(self.layers[0].norm(x)))


@model(hops=2, fused=False)
class Pna(TwoGcn):
    def build(self):
        options = {"aggregators": ["mean", "min", "max", "std"], "scalers": ["identity", "amplification"]}
        self.conv1, self.conv2 = stack(pyg.PNAConv, deg=torch.tensor([5, 20, 30, 10]), **options)


@model(hops=2)
class AgainstTheEdges(TwoGcn):
    def build(self):
        self.conv1, self.conv2 = stack(pyg.GraphConv, flow="target_to_source")


@model(hops=2)
class BothDirections(TwoGcn):
    def build(self):
        self.conv1, self.conv2 = map(pyg.DirGNNConv, stack(pyg.SAGEConv))


class OwnGcnConv(pyg.MessagePassing):
    def __init__(self, inputs, outputs):
        super().__init__(aggr="add")
        self.lin, self.bias = nn.Linear(inputs, outputs, bias=False), nn.Parameter(torch.zeros(outputs))

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=x.size(0))
        senders, receivers = edge_index
        factor = degree(receivers, x.size(0), dtype=x.dtype).pow(-0.5)
        factor[factor == float("inf")] = 0
        return self.propagate(edge_index, x=self.lin(x), norm=factor[senders] * factor[receivers]) + self.bias

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


@model(hops=2)
class OwnLayerThatReadsDegrees(TwoGcn):
    def build(self):
        self.conv1, self.conv2 = stack(OwnGcnConv)


class OwnEdgeConv(pyg.MessagePassing):
    def __init__(self, inputs, outputs):
        super().__init__(aggr="max")
        self.mlp = nn.Sequential(nn.Linear(2 * inputs, outputs), nn.Tanh(), nn.Linear(outputs, outputs))
        self.own = nn.Linear(inputs, outputs)

    def forward(self, x, edge_index):
        return self.propagate(remove_self_loops(edge_index)[0], x=x)

    def message(self, x_i, x_j):
        return self.mlp(torch.cat([x_i, x_j - x_i], dim=1))

    def update(self, gathered, x):
        return gathered + self.own(x)


@model(hops=2, fused=False)
class OwnLayerWithAnMlpOnEdges(TwoGcn):
    def build(self):
        self.conv1, self.conv2 = stack(OwnEdgeConv)


class OwnAttentionConv(pyg.MessagePassing):
    def __init__(self, inputs, outputs):
        super().__init__(aggr="add", node_dim=0)
        self.lin, self.score = nn.Linear(inputs, outputs), nn.Parameter(torch.randn(2, outputs // 2))

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=self.lin(x).view(len(x), 2, -1)).flatten(1)

    def message(self, x_i, x_j, index, ptr, size_i):
        return softmax(((x_i + x_j).tanh() * self.score).sum(-1), index, ptr, size_i).unsqueeze(-1) * x_j


@model(hops=2, fused=False)
class OwnAttention(TwoGcn):
    def build(self):
        self.conv1, self.conv2 = stack(OwnAttentionConv)


@model(hops=2, fused=False)
class NoMessagePassingAtAll(Net):
    def build(self):
        self.lin1, self.lin2 = stack(nn.Linear)

    def forward(self, x, edge_index):
        row, col = edge_index
        x = self.lin1(x + scatter(x[row], col, dim=0, dim_size=x.size(0), reduce="mean")).relu()
        x = self.lin2(self.drop(x))
        return x + 0.1 * torch.zeros_like(x).index_add_(0, col, x[row])


@model(hops=2)
class GatedBranches(Net):
    def build(self):
        self.wide, self.deep = pyg.GCNConv(INPUTS, CLASSES), stack(pyg.SAGEConv)
        self.gate, self.temperature = nn.Linear(INPUTS, 1), nn.Parameter(torch.ones(()))

    def forward(self, x, edge_index):
        if x.dim() == 1:
            x = x.unsqueeze(-1)
        gate = self.gate(x).sigmoid()
        deep = self.deep[1](self.drop(self.deep[0](x, edge_index)), edge_index)
        return (gate * deep + (1 - gate) * self.wide(x, edge_index)) / self.temperature.exp()


@model(hops=2)
class AttentionOverHops(Net):
    def build(self):
        self.into, self.out = stack(nn.Linear)
        self.hop, self.attention = pyg.LGConv(), nn.MultiheadAttention(HIDDEN, 2, dropout=self.p)

    def forward(self, x, edge_index):
        hops = [self.into(x)]
        for _ in range(2):
            hops.append(self.hop(hops[-1], edge_index))
        tokens = torch.stack(hops)
        return self.out(self.attention(tokens, tokens, tokens, need_weights=False)[0].mean(0))


@model(hops=2)
class ChangesRowsInPlace(Net):
    def build(self):
        self.conv1, self.conv2, self.skip = *stack(pyg.SAGEConv), nn.Linear(INPUTS, HIDDEN)

    def forward(self, x, edge_index):
        h = self.conv1(x, edge_index)
        h += self.skip(x)
        h[:, 0] = 1.0
        return self.conv2(F.leaky_relu(h, 0.1, inplace=True), edge_index)


@model(hops=2)
class NormOverTheGraph(TwoGcn):
    def build(self):
        self.conv1, self.conv2, self.norm = *stack(pyg.SAGEConv), pyg.GraphNorm(HIDDEN)

    def forward(self, x, edge_index):
        return self.conv2(self.drop(self.norm(self.conv1(x, edge_index)).relu()), edge_index)


@model(hops=0)
def only_features(p):
    return nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.ReLU(), nn.Dropout(p), nn.Linear(HIDDEN, CLASSES))


@model(hops=None)
class VirtualNode(TwoGcn):
    def forward(self, x, edge_index):
        x = self.conv1(x, edge_index).relu()
        return self.conv2(x + pyg.global_mean_pool(x, None), edge_index)


@model(hops=None)
def graph_u_net(p):
    return pyg.GraphUNet(INPUTS, HIDDEN, CLASSES, depth=1)
