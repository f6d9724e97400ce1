"""Modules with sparse gradients, and with lazy layers that are never called, on one rank and on two."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from safetensors.torch import load_file
from torch import nn
from torch.nn.parameter import is_lazy

import scalegnn as sg
from tests.graphs import learnable


class Codes(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(400, 4, sparse=True) for _ in range(2))
        self.unused = nn.Embedding(3, 4, sparse=True)
        self.conv = pyg.SAGEConv(8, 4)

    def forward(self, x, edge_index):
        return self.conv(torch.cat([table(x[:, k]) for k, table in enumerate(self.tables)], dim=1), edge_index)


class OnlyCodes(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(400, 4, sparse=True), pyg.SimpleConv("mean")

    def forward(self, x, edge_index):
        return self.conv(self.table(x[:, 0]), edge_index)


class WithSpareLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.spare = nn.ModuleList([pyg.SAGEConv(-1, 4), nn.LazyLinear(4), nn.LazyBatchNorm1d()])
        self.conv = pyg.SAGEConv(-1, 4)
        self.spare[0].lin_l.bias.data.fill_(torch.nan)  # PyG leaves it as whatever the memory held

    def forward(self, x, edge_index):
        return self.conv(x.float() / 400, edge_index)


CASES = {
    "sgd": (Codes, {"optimizer": "sgd", "lr": 0.1}),
    "adam, clipped": (Codes, {"lr": 0.01, "clip": 0.05}),
    "sgd, clipped": (Codes, {"optimizer": "sgd", "lr": 0.1, "clip": 0.05}),
    "sparse adam": (OnlyCodes, {"optimizer": torch.optim.SparseAdam, "lr": 0.1}),
    "lazy": (WithSpareLayers, {"lr": 0.01, "clip": 1.0}),
}


def trainer_for(case, **more):
    (build, options), data = CASES[case], learnable()
    data.x = torch.stack([torch.arange(400), torch.arange(400) % 7], dim=1)
    torch.manual_seed(sg.distributed.rank())
    # The last of the 240 training nodes is a step of its own, in which one rank has nothing to do.
    sampler = sg.sampling.Neighbor([3], batch_size=239)
    return sg.Trainer(build(), data, sampler=sampler, quiet=True, **options | more)


def fitted(case, epochs=3, **more):
    trainer = trainer_for(case, **more)
    return [epoch.loss for epoch in trainer.fit(epochs).epochs], trainer.predict()


def in_a_loop_of_ones_own(case):
    trainer = trainer_for(case)
    for batch in itertools.chain(trainer.batches(), trainer.batches()):
        trainer.optimizer.zero_grad()
        (F.cross_entropy(trainer.forward(batch), batch.y, reduction="sum") / max(1, len(batch.y))).backward()
        trainer.optimizer.step()
    return trainer.predict()


def everything(folder):
    found = {case: fitted(case) for case in CASES}
    found |= {f"own loop, {case}": in_a_loop_of_ones_own(case) for case in ("sgd", "sparse adam", "lazy")}
    fitted("lazy", 1, checkpoint=folder)
    return found | {"resumed": fitted("lazy", checkpoint=folder, resume=True)}


def test_two_ranks_give_the_losses_of_one(tmp_path):
    alone = everything(tmp_path / "one")
    torch.testing.assert_close(
        sg.distributed.launch(partial(everything, tmp_path / "two"), 2), alone, atol=1e-5, rtol=1e-4
    )
    assert all(losses[-1] != losses[0] for losses, _ in map(alone.get, CASES))


@pytest.mark.parametrize("case", CASES)
def test_resuming_and_micro_batches(case, tmp_path):
    unbroken = fitted(case)
    fitted(case, 1, checkpoint=tmp_path / "checkpoints")
    torch.testing.assert_close(fitted(case, checkpoint=tmp_path / "checkpoints", resume=True), unbroken)
    torch.testing.assert_close(fitted(case, accumulate=3), unbroken, atol=1e-5, rtol=1e-4)


def test_a_lazy_layer_that_is_never_called_is_not_saved(tmp_path):
    trainer = trainer_for("lazy", memory="8GiB")
    trainer.fit(1)
    trainer.save(tmp_path / "run")
    saved = load_file(tmp_path / "run/model.safetensors")
    assert is_lazy(trainer.model.spare[1].weight)
    assert "spare.1.weight" not in saved
    assert torch.equal(saved["conv.lin_l.weight"], trainer.model.conv.lin_l.weight)
    assert trainer.cost().step_flops > 0
