import copy

import numpy as np
import pytest
import torch
from torch_geometric.nn import GAT, GCN, GraphSAGE

import scalegnn as sg
from scalegnn.algorithms import SIGN
from scalegnn.algorithms.program import Program
from scalegnn.hardware import features
from scalegnn.hardware.workspace import Workspace
from scalegnn.options import SAMPLERS
from scalegnn.sampling import Neighbor, neighbor
from tests.graphs import awkward, learnable, sage_trainer
from tests.oracles import assert_close

MODELS = {
    "sage": lambda: GraphSAGE(20, 16, 3, 4, jk="cat", norm="layer_norm", norm_kwargs={"mode": "node"}),
    "gcn": lambda: GCN(20, 16, 2, 4),
    "gat": lambda: GAT(20, 16, 2, 4, heads=2),
    "sign": lambda: SIGN(20, 16, 4, dropout=0),
}


def on_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of ...")


def in_torch(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def in_numpy(*_):
    np.empty(1 << 60, np.uint8)


def fail_above(monkeypatch, seeds, fail):
    """The backward pass of a larger batch fails, after the last layer has its gradient."""
    forward = Program.forward

    def limited(self, inputs, watch):
        out = forward(self, inputs, watch)
        if len(out) > seeds and out.requires_grad:
            hooks.append(hook := next(self.model.parameters()).register_hook(lambda _: hook.remove() or fail()))
        return out

    hooks = []
    monkeypatch.setattr(Program, "forward", limited)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(("name", "placement"), [*((name, "host") for name in MODELS), ("gcn", "device")])
def test_a_recovered_step_has_the_whole_steps_gradient(name, placement, sampler, monkeypatch):
    model, data = MODELS[name](), awkward(weighted=True)
    options = {
        "sampler": sampler,
        "class_weights": [1, 5, 2, 1],
        "device": "cpu",
        "placement": placement,
        "quiet": True,
    }
    whole, split = (sg.Trainer(one, data, **options) for one in (model, copy.deepcopy(model)))
    expected = whole.fit(max_steps=1, eval=False)
    fail_above(monkeypatch, 8, {"sage": in_torch, "gat": in_numpy}.get(name, on_gpu))
    with pytest.warns(sg.ScaleGNNWarning, match="ran out of memory"):
        result = split.fit(max_steps=1, eval=False)
    assert result.config["setup"]["accumulate"] >= 4
    assert (result.steps, result.loss) == (1, pytest.approx(expected.loss, rel=1e-5))
    for one, other in zip(split.model.parameters(), whole.model.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad, rtol=1e-4, atol=1e-6)


def test_a_sampler_that_runs_out_in_mid_epoch_loses_no_step(monkeypatch):
    expected, around = sage_trainer(learnable()).fit(2, eval=False), neighbor._Hops.around

    def limited(self, seeds, epoch, step, left_out):
        return in_numpy() if step == 2 and len(seeds) > 40 else around(self, seeds, epoch, step, left_out)

    trainer = sage_trainer(learnable())
    monkeypatch.setattr(neighbor._Hops, "around", limited)
    with pytest.warns(sg.ScaleGNNWarning, match="2 micro-batches"):
        result = trainer.fit(2, eval=False)
    assert [epoch.loss for epoch in result.epochs] == pytest.approx([epoch.loss for epoch in expected.epochs], rel=1e-4)


@pytest.mark.filterwarnings("ignore:A step ran out")
def test_when_no_split_helps_there_is_one_message(monkeypatch):
    trainer = sage_trainer(learnable())
    fail_above(monkeypatch, 0, on_gpu)
    with pytest.raises(
        sg.ScaleGNNError, match=r"64 micro-batches.* needed 2\.50 GiB, and .* free.* smaller fan-outs"
    ) as caught:
        trainer.fit(1)
    assert caught.value.__context__ is None


def test_other_errors_are_not_taken_for_it():
    def loss(out, y):
        raise RuntimeError("mine")

    with pytest.raises(RuntimeError, match="mine"):
        sage_trainer(learnable(), loss=loss).fit(1)


def test_inference_tries_again_on_disk(monkeypatch):
    trainer, matrices = sage_trainer(learnable(), sampler=Neighbor([2, 2])), Workspace.matrices
    expected = trainer.predict()
    monkeypatch.setattr(
        Workspace, "matrices", lambda self, *shape: (matrices if self.is_frugal else in_numpy)(self, *shape)
    )
    assert_close(trainer.predict(), expected)
    monkeypatch.setattr(Workspace, "matrices", in_torch)
    with pytest.raises(sg.ScaleGNNError, match="Inference, even in its smallest chunks"):
        trainer.predict()


def test_a_graph_that_finds_no_room_on_the_device_is_cached_unless_the_user_said_otherwise(monkeypatch):
    fetch = features._fetch
    monkeypatch.setattr(
        features, "_fetch", lambda source, ids, link: on_gpu() if len(ids) == 400 else fetch(source, ids, link)
    )
    with pytest.raises(sg.ScaleGNNError, match=r"The graph does not fit.*placement='cached'"):
        sage_trainer(learnable(), device="cpu", placement="device").fit(1)
    with pytest.warns(sg.ScaleGNNWarning, match="fewer features are cached"):
        result = sage_trainer(learnable(), device="cpu", placement="cached", batch_size=4).fit(max_steps=2, eval=False)
    assert result.config["setup"]["cached_rows"] == 100
