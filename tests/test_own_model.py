"""A hand-written model has all that the stock classes have."""

import json
from inspect import getsource

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import scalegnn as sg
from scalegnn.kernels.index_ops import is_tensor
from tests.graphs import learnable
from tests.oracles import assert_close
from tests.processes import python, with_repository
from tests.simulated import Simulation

pytestmark = pytest.mark.filterwarnings("error::scalegnn.ScaleGNNWarning")


class Gated(pyg.MessagePassing):
    def __init__(self, width):
        super().__init__(aggr="mean")
        self.gate = nn.Linear(2 * width, 1)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.gate(torch.cat([x_i, x_j], dim=1)).sigmoid() * x_j


class Net(nn.Module):
    """A layer with a kernel, a layer of its own, a skip connection, a lazy layer and two outputs."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gated = pyg.GCNConv(8, 16), nn.LayerNorm(16), Gated(16)
        self.head = nn.LazyLinear(4)

    def forward(self, x, edge_index):
        x = self.norm(self.conv(x, edge_index)).relu()
        hidden = torch.cat([x, self.gated(x, edge_index)], dim=1)
        return F.log_softmax(self.head(hidden), dim=1), hidden


def trainer_for(graph=None, **options):
    torch.manual_seed(0)
    usual = {"sampler": sg.sampling.Neighbor([4, 4], batch_size=100), "optimizer": "sgd", "lr": 0.1, "quiet": True}
    trainer = sg.Trainer(Net(), graph or learnable(), **{"device": "cpu"} | usual | options)
    assert trainer._run.program.blocks == 2, trainer.explain()
    return trainer


def outcome(trainer, epochs=3, **fitting):
    """Its losses and predictions, which must be those of the module's own forward pass on the whole graph."""
    losses, data = [epoch.loss for epoch in trainer.fit(epochs, **fitting).epochs], learnable()
    predictions, model = trainer.predict(), Net().eval()
    model.load_state_dict({name: tensor.cpu() for name, tensor in trainer.model.state_dict().items()})
    for ours, theirs in zip((predictions, trainer.embed()), model(data.x, data.edge_index), strict=True):
        assert_close(ours, theirs.detach())
    return losses, predictions


def assert_as_usual(found):
    torch.testing.assert_close(found, outcome(trainer_for()), atol=1e-4, rtol=1e-4)


def test_ranks():
    assert_as_usual(sg.distributed.launch(lambda: outcome(trainer_for()), 2))


def test_resuming(tmp_path):
    trainer_for(checkpoint=tmp_path).fit(1)
    assert_as_usual(outcome(trainer_for(checkpoint=tmp_path, resume=True)))


def test_micro_batches_and_a_memory_budget():
    assert_as_usual(outcome(trainer_for(accumulate=3, memory="8GiB")))


def test_a_remote_graph(s3):
    sg.load(learnable()).save(s3.url)
    assert_as_usual(outcome(trainer := trainer_for(s3.url)))
    assert trainer.result.storage["fetched_bytes"] > 0


def test_a_streamed_graph(tmp_path):
    sg.sampling.reorder(sg.load(learnable()), tmp_path / "parts", parts=16)
    with pytest.warns(sg.ScaleGNNWarning, match="Raise `cache_size`"):
        trainer = trainer_for(sg.load(tmp_path / "parts", cache_size=25_000))
    outcome(trainer)
    assert trainer._run.graph.why_streamed
    assert trainer.result.valid > 0.9


def test_coarsening():
    outcome(trainer := trainer_for(coarsen=0.3), 6, finetune_epochs=1)
    assert trainer.result.coarsening is not None
    assert trainer.result.valid > 0.9


@pytest.mark.parametrize("placement", ["device", "cached"])
def test_sampling_on_the_device(placement):
    with Simulation():
        trainer = trainer_for(device="cuda", placement=placement)
        found = outcome(trainer)
        blocks = next(trainer.batches())._work.sample.blocks
        assert placement == "cached" or all(is_tensor(block.indices) for block in blocks)
    assert_as_usual(found)


def test_plan_and_cost():
    trainer = trainer_for()
    cost, wider = trainer.cost(), trainer_for(sampler=sg.sampling.Neighbor([8, 8], batch_size=100)).cost()
    assert len(cost.layers) == 2
    assert 0 < cost.step_flops < wider.step_flops
    here = sg.plan(learnable(), Net(), sampler=trainer._run.sampler)
    assert here.fits
    assert here.steps == cost.steps == 3
    small, large = (sg.plan(model=Net(), nodes=n, edges=20 * n, features=8, hardware="T4") for n in (10**5, 10**7))
    assert small.peak_device_bytes < large.peak_device_bytes


SCRIPT = """
import json, torch, scalegnn as sg
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from tests.graphs import learnable

{classes}

found = sg.compare(learnable(), Net(), variants={{"two ranks": {{"nprocs": 2}}}}, epochs=3, lr=0.03, quiet=True)
print(json.dumps(found.to_dict()))
"""


def test_compare_with_classes_that_are_defined_in_a_script(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(classes="\n".join(map(getsource, (Gated, Net)))))
    done = python(script, env=with_repository())
    assert done.returncode == 0, done.stderr
    baseline, on_ranks = rows = json.loads(done.stdout)["rows"]
    assert baseline["status"] == on_ranks["status"] == "ok", rows
    assert [score for _, score in baseline["curve"]] == [score for _, score in on_ranks["curve"]]
    assert baseline["valid"] > 0.9
