"""Learned embeddings on a typed graph, against nn.Embedding(sparse=True) and SparseAdam on the whole graph."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import scalegnn as sg
from scalegnn.errors import OptionError
from tests.embeddings.models import LR, WIDTH, LightGCN, typed_data, typed_trainer
from tests.simulated import Simulation

STEPS = 3


def outputs(model, tables, data):
    x = {}
    for name in data.node_types:
        x[name] = torch.cat([one for one in (data[name].get("x"), tables.get(name)) if one is not None], dim=1)
    if not isinstance(model, LightGCN):
        return model(x, data.edge_index_dict)["paper"]
    flat = data.to_homogeneous(node_attrs=[], edge_attrs=[])
    return model(torch.cat(list(x.values())), flat.edge_index)[flat.node_type == data.node_types.index("paper")]


def plain_loop(trainer, data):
    model, papers = copy.deepcopy(trainer.model).train(), data["paper"]
    tables = {name: nn.Parameter(table) for name, table in trainer.node_embeddings.items()}
    optimizers = [torch.optim.SparseAdam(list(tables.values()), LR)]
    if parameters := list(model.parameters()):
        optimizers.append(torch.optim.Adam(parameters, LR))
    for _ in range(STEPS):
        rows = {name: F.embedding(torch.arange(len(table)), table, sparse=True) for name, table in tables.items()}
        F.cross_entropy(outputs(model, rows, data)[papers.train_mask], papers.y[papers.train_mask]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return {name: table.detach() for name, table in tables.items()}, outputs(model.eval(), tables, data).detach()


@pytest.mark.parametrize(
    ("name", "wanted", "options"),
    [
        ("sage", WIDTH, {}),
        ("sage", {"paper": 3, "author": 5, "topic": 2}, {"accumulate": 2}),
        ("sage", WIDTH, {"sampler": "full"}),
        ("sage", WIDTH, {"device": "cuda"}),
        ("sage", {"paper": 3, "author": 5, "topic": 2}, {"device": "cuda", "placement": "cached"}),
        ("lightgcn", WIDTH, {}),
        ("lightgcn", WIDTH, {"sampler": "full"}),
        ("lightgcn", WIDTH, {"device": "cuda"}),
    ],
    ids=str,
)
def test_training_follows_sparse_adam(name, wanted, options):
    data = typed_data(name)
    tables, out = plain_loop(typed_trainer(name, data, node_embeddings=wanted, device="cpu"), data)
    assert len(tables) == (2 if name == "sage" and wanted == WIDTH else 3)
    with Simulation() if "device" in options else nullcontext():
        trainer = typed_trainer(name, data, node_embeddings=wanted, **options)
        trainer.fit(STEPS, eval=False)
        torch.testing.assert_close(trainer.node_embeddings, tables, atol=2e-4, rtol=0)
        torch.testing.assert_close(trainer.predict(), out, atol=1e-3, rtol=0)


def test_each_type_has_first_values_of_its_own():
    tables = typed_trainer("sage", typed_data("sage")).node_embeddings
    assert not (tables["author"][:20] == tables["topic"]).any()


def test_an_unknown_type_is_refused():
    with pytest.raises(OptionError, match="Did you mean 'author'"):
        typed_trainer("sage", sg.load(typed_data("sage")), node_embeddings="authors=4")
