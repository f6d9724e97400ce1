"""Every layer of PyG's that takes a plain graph is exact: block by block, or whole with the reason.

`python -m tests.algorithms.test_every_layer` prints the table in docs/models.md.
"""

from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch_geometric
import torch_geometric.nn as pyg
from packaging.version import Version
from torch import nn

import scalegnn as sg
from tests.algorithms.own_models import assert_exact_predictions, assert_exact_step, graph_with, quiet_trainer
from tests.algorithms.zoo import CLASSES, EDGE_WIDTH, INPUTS

WIDTH = 8
KERNEL, OWN_CODE, WHOLE = "On a fused kernel", "Its own code, block by block", "Whole, on each sampled subgraph"


def mlp(inputs, outputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, 10), nn.ReLU(), nn.Linear(10, outputs))


def with_edge_attr(layer, x, edge_index, edge_attr):
    return layer(x, edge_index, edge_attr)


def with_first_rows(layer, x, edge_index, edge_attr):
    return layer(x, x.tanh(), edge_index)


def with_positions(layer, x, edge_index, edge_attr):
    return layer(x, x[:, :3], edge_index)


PLAIN = (
    *("SAGEConv", "GCNConv", "GraphConv", "GATConv", "GATv2Conv", "TransformerConv", "TAGConv", "SGConv", "ARMAConv"),
    *("ResGatedGraphConv", "MFConv", "FeaStConv", "LEConv", "ClusterGCNConv", "GENConv", "FiLMConv", "SuperGATConv"),
    *("EGConv", "GeneralConv"),
)
# How to make each other layer, and how to call it if not as layer(x, edge_index).
LAYERS = {name: (lambda kind: kind(WIDTH, WIDTH),) for name in PLAIN} | {
    "SimpleConv": (lambda kind: kind(),),
    "LGConv": (lambda kind: kind(),),
    "WLConvContinuous": (lambda kind: kind(),),
    "AGNNConv": (lambda kind: kind(),),
    "ChebConv": (lambda kind: kind(WIDTH, WIDTH, 3),),
    "GatedGraphConv": (lambda kind: kind(WIDTH, 2),),
    "APPNP": (lambda kind: kind(3, 0.1),),
    "SSGConv": (lambda kind: kind(WIDTH, WIDTH, 0.1, 2),),
    "GINConv": (lambda kind: kind(mlp(WIDTH)),),
    "EdgeConv": (lambda kind: kind(mlp(2 * WIDTH)),),
    "MixHopConv": (lambda kind: kind(WIDTH, WIDTH),),
    "AntiSymmetricConv": (lambda kind: kind(WIDTH, num_iters=2),),
    "DirGNNConv": (lambda kind: kind(pyg.SAGEConv(WIDTH, WIDTH)),),
    "GPSConv": (lambda kind: kind(WIDTH, pyg.SAGEConv(WIDTH, WIDTH), norm=None),),
    "PNAConv": (lambda kind: kind(WIDTH, WIDTH, ["mean", "max"], ["identity", "amplification"], torch.arange(9)),),
    "GINEConv": (lambda kind: kind(mlp(WIDTH), edge_dim=EDGE_WIDTH), with_edge_attr),
    "GMMConv": (lambda kind: kind(WIDTH, WIDTH, EDGE_WIDTH, 2), with_edge_attr),
    "NNConv": (lambda kind: kind(WIDTH, WIDTH, mlp(EDGE_WIDTH, WIDTH * WIDTH)), with_edge_attr),
    "CGConv": (lambda kind: kind(WIDTH, EDGE_WIDTH), with_edge_attr),
    "PDNConv": (lambda kind: kind(WIDTH, WIDTH, EDGE_WIDTH, 10), with_edge_attr),
    "GCN2Conv": (lambda kind: kind(WIDTH, 0.1, 0.5, 1), with_first_rows),
    "FAConv": (lambda kind: kind(WIDTH), with_first_rows),
    "PointNetConv": (lambda kind: kind(mlp(WIDTH + 3)), with_positions),
    "PointTransformerConv": (lambda kind: kind(WIDTH, WIDTH), with_positions),
    "PointGNNConv": (lambda kind: kind(mlp(WIDTH, 3), mlp(WIDTH + 3), mlp(WIDTH)), with_positions),
    "PPFConv": (
        lambda kind: kind(mlp(WIDTH + 4)),
        lambda layer, x, edges, _: layer(x, x[:, :3].detach(), x[:, 3:6].detach(), edges),
    ),
    "DNAConv": (lambda kind: kind(WIDTH, 2), lambda layer, x, edges, _: layer(torch.stack([x, x.tanh()], 1), edges)),
    "SignedConv": (
        lambda kind: kind(WIDTH, WIDTH, first_aggr=True),
        lambda layer, x, edges, attr: layer(x, edges[:, attr[:, 0] > 0], edges[:, attr[:, 0] <= 0]),
    ),
}
LEFT_OUT = {
    "is a base class or another name": ("MessagePassing", "ECConv", "PointConv"),
    "takes types, and is tested with typed graphs": (
        *("HeteroConv", "HGTConv", "HANConv", "HEATConv", "RGCNConv", "FastRGCNConv", "RGATConv"),
    ),
    "takes points, colours, a mesh or hyperedges": (
        *("DynamicEdgeConv", "GravNetConv", "XConv", "WLConv", "MeshCNNConv", "HypergraphConv"),
    ),
    "needs a package that pip does not bring": (
        *("CuGraphSAGEConv", "CuGraphGATConv", "CuGraphRGCNConv", "FusedGATConv", "SplineConv", "PANConv"),
    ),
}


class Around(nn.Module):
    def __init__(self, name):
        super().__init__()
        make, *call = LAYERS[name]
        self.call = call[0] if call else lambda layer, x, edge_index, _: layer(x, edge_index)
        self.first, self.layer, self.last = nn.Linear(INPUTS, WIDTH), make(getattr(pyg, name)), pyg.Linear(-1, CLASSES)

    def forward(self, x, edge_index, edge_attr):
        return self.last(self.call(self.layer, self.first(x), edge_index, edge_attr))


def how_it_runs(trainer):
    program = trainer._run.program
    if program.whole_model:
        return WHOLE
    return KERNEL if all(layer.kernel.fused for layer in program.layers) else OWN_CODE


def documented():
    rows = [line.split("|") for line in (Path(__file__).parents[2] / "docs/models.md").read_text().splitlines()]
    ways = [row for row in rows if len(row) == 4 and row[1].strip() in (KERNEL, OWN_CODE, WHOLE)]
    return {name.strip(" `"): row[1].strip() for row in ways for name in row[2].split(",")}


def test_no_layer_is_forgotten():
    left_out = {name for names in LEFT_OUT.values() for name in names}
    assert set(pyg.conv.__all__) - left_out <= LAYERS.keys()


@pytest.mark.parametrize("name", [name for name in LAYERS if hasattr(pyg, name)])
def test_it_is_exact_and_runs_as_the_manual_says(name):
    data, model = graph_with("edge_attr"), Around(name)
    trainer = quiet_trainer(model, data)
    if how_it_runs(trainer) == WHOLE:
        assert "because" in trainer.explain()
        sampler = "full"
    else:
        sampler = sg.sampling.Neighbor([-1] * trainer._run.program.blocks, batch_size=7)
    assert_exact_predictions(trainer, data)
    exact = quiet_trainer(model, data, sampler=sampler)
    model.train(name not in ("GENConv", "SuperGATConv"))  # in training, one has a batch norm and one draws edges
    assert_exact_step(exact, data)
    if Version(torch_geometric.__version__) >= Version("2.8"):  # older versions of PyG write some layers in other ways
        assert documented()[name] == how_it_runs(trainer), trainer.explain()


if __name__ == "__main__":
    names = defaultdict(list)
    for name in sorted(LAYERS):
        names[how_it_runs(quiet_trainer(Around(name), graph_with("edge_attr")))].append(f"`{name}`")
    for way in (KERNEL, OWN_CODE, WHOLE):
        print(f"| {way} | {', '.join(names[way])} |")
