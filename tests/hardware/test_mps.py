"""The path that Apple's GPUs take, on a stand-in that refuses what MPS lacks in torch 2.7."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric.nn import GCN

import scalegnn as sg
from scalegnn.hardware.placement import DevicePlacement
from scalegnn.training import settling
from tests.graphs import awkward
from tests.hardware.test_placement import MODELS, SAMPLERS
from tests.simulated.tensors import DeviceTensor

pytestmark = pytest.mark.filterwarnings("ignore:This model sums")

# These have no MPS entry in torch 2.7.0's native_functions.yaml.
MISSING = {"index_copy", "index_reduce", "segment_reduce", "put", "take", "unique_dim", "_embedding_bag"}


class LikeMps(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, out = function.overloadpacket.__name__.rstrip("_"), function(*args, **kwargs or {})
        dtypes = {x.dtype for x in tree_leaves((args, out)) if isinstance(x, DeviceTensor)}
        if torch.float64 in dtypes:
            raise TypeError(f"MPS has no float64, and {function} uses it")
        if dtypes and name in MISSING:
            raise NotImplementedError(f"MPS has no {name}")
        if dtypes and name == "scatter_reduce" and args[4] in ("amin", "amax") and not args[0].is_floating_point():
            raise NotImplementedError(f"MPS has no {args[4]} of int64, nor of int32 before macOS 15")
        return out


@pytest.fixture
def _mps(monkeypatch, simulation):
    """As on MPS, batches are sampled on the host, and no kernel runs in Triton."""
    monkeypatch.setenv("SCALEGNN_TRITON", "0")
    monkeypatch.setattr(DeviceTensor, "is_mps", True, raising=False)
    monkeypatch.setattr(DevicePlacement, "topology", property(lambda self: self._topology))
    with LikeMps():
        yield


def assert_runs_as_on_the_host(make_model, graph, placement="device", **options):
    found = []
    for where in ({"device": "cuda", "placement": placement}, {"device": "cpu"}):
        torch.manual_seed(0)
        # The refusals hold for this thread only, so nothing is prefetched.
        trainer = sg.Trainer(make_model(), graph, optimizer="sgd", lr=0.001, prefetch=0, quiet=True, **where, **options)
        found.append((trainer.fit(max_steps=2).loss, trainer.predict([119, 4])))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("_mps")
@pytest.mark.parametrize("name", MODELS)
def test_every_model(name):
    make_model, options = MODELS[name]
    assert_runs_as_on_the_host(make_model, awkward(weighted=True), sampler=SAMPLERS[0], **options)


@pytest.mark.usefixtures("_mps")
@pytest.mark.parametrize("sampler", SAMPLERS[2:], ids=repr)
def test_every_sampler_in_micro_batches(sampler):
    assert_runs_as_on_the_host(lambda: GCN(20, 8, 2, 4), awkward(weighted=True), sampler=sampler, accumulate=2)


@pytest.mark.usefixtures("_mps")
@pytest.mark.parametrize("feature_format", ["fp32", "int8"])
def test_features_that_are_partly_cached(feature_format, monkeypatch):
    checked = settling.checked
    monkeypatch.setattr(settling, "checked", lambda fitted: replace(checked(fitted), cached_rows=40))
    graph = sg.load(awkward(), feature_format=feature_format)
    assert_runs_as_on_the_host(lambda: GCN(20, 8, 2, 4), graph, "cached", sampler=SAMPLERS[0])
