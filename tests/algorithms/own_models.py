"""A module's own forward pass on the whole graph, however it is called, and comparisons with it."""

import copy
import inspect
import warnings

import torch
import torch.nn.functional as F
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

import scalegnn as sg
from tests.algorithms import zoo
from tests.graphs import awkward
from tests.oracles import assert_close


def graph_with(needs="", nodes=150):
    data = awkward(nodes=nodes, edges=3 * nodes, features=zoo.INPUTS, weighted=needs == "weights")
    if needs == "edge_attr":
        data.edge_attr = torch.randn(data.num_edges, zoo.EDGE_WIDTH)
    if needs == "integers":
        data.x = torch.randint(zoo.CODES, (nodes, 2))
    return data


def own_forward(model, data):
    names = list(inspect.signature(model.forward).parameters)
    if names == ["data"]:
        return tree_leaves(model(data.clone()))[0]
    if names == ["input"]:
        return model(data.x)
    extra = {name: data[name] for name in ("edge_weight", "edge_attr") if name in names and name in data}
    return tree_leaves(model(data.x, data.edge_index, **extra))[0]


def quiet_trainer(model, graph, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sg.ScaleGNNWarning)
        return sg.Trainer(model, graph, **{"quiet": True} | options)


def assert_exact_predictions(trainer, data):
    expected = own_forward(copy.deepcopy(trainer.model).cpu().eval(), data).detach()
    assert_close(trainer.predict(), expected)
    some = [data.num_nodes - 1, 7, 0, 1, 7, data.num_nodes - 3]
    assert_close(trainer.predict(some), expected[some])


def assert_exact_step(trainer, data):
    """The next batch's outputs and gradients, in the model's present mode."""
    model = trainer.model
    model.zero_grad()
    twin, batch = copy.deepcopy(model).cpu(), next(trainer.batches())
    ours, theirs = trainer.forward(batch), own_forward(twin, data)[batch.seeds]
    assert_close(ours.cpu(), theirs)
    F.cross_entropy(ours, batch.y).backward()
    F.cross_entropy(theirs, data.y[batch.seeds]).backward()
    for one, other in zip(model.parameters(), twin.parameters(), strict=True):
        if not is_lazy(one):
            assert_close(*(torch.zeros(p.shape) if p.grad is None else p.grad.cpu().to_dense() for p in (one, other)))
