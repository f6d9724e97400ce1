"""PyG's own forward pass on the whole edge_index, and comparisons with it."""

import copy
import importlib.util
import os

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.nn import MLP

import scalegnn as sg

# CI's second lane sets the variable, so that a missing package fails there.
needs_torch_sparse = pytest.mark.skipif(
    not os.environ.get("SCALEGNN_TEST_EXTENSIONS") and importlib.util.find_spec("torch_sparse") is None,
    reason="needs torch-sparse",
)


def oracle(model, data):
    if isinstance(model, MLP):
        return model(data.x)
    extra = {"edge_attr": data.edge_weight} if any(getattr(m, "edge_dim", None) for m in model.modules()) else {}
    return model(data.x, data.edge_index, edge_weight=data.edge_weight, **extra)


def assert_close(ours, theirs):
    """Within 1e-4, relative to the largest value where that is above 1, as GIN's sums are."""
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * max(1.0, float(theirs.detach().abs().max())))


def assert_same_gradients(model, data, sampler, graph=None, **options):
    twin, trainer = copy.deepcopy(model), sg.Trainer(model, graph or data, sampler=sampler, **options)
    batch = next(trainer.batches())
    ours, theirs = trainer.forward(batch), oracle(twin, data)[batch.seeds]
    assert_close(ours.cpu(), theirs)
    F.cross_entropy(ours, batch.y).backward()
    F.cross_entropy(theirs, data.y[batch.seeds]).backward()
    for one, other in zip(model.parameters(), twin.parameters(), strict=True):
        assert (one.grad is None) == (other.grad is None)
        if other.grad is not None:
            assert_close(one.grad.cpu(), other.grad)
    return trainer
