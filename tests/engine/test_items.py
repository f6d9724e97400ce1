"""The loop trains a task whose items are not nodes."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_geometric.nn import GraphSAGE

import scalegnn as sg
from scalegnn.distributed.world import ALONE
from scalegnn.engine.loop import Loop
from scalegnn.engine.optimization import Optimization
from scalegnn.engine.run import build_run, request_for
from scalegnn.engine.setup import Setup
from scalegnn.hardware.placement import Placement
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.options import TrainerOptions
from scalegnn.public_graph import data_of
from scalegnn.sampling import Cluster, Labor, Neighbor, RandomNodes, Saint, Shadow
from scalegnn.sampling.streaming import schedule_for
from scalegnn.tasks.protocol import Targets
from tests.graphs import learnable

DATA = learnable(80)
PAIRS = np.random.default_rng(0).integers(80, size=(50, 2))
SAME_CLASS = (DATA.y[PAIRS[:, 0]] == DATA.y[PAIRS[:, 1]]).float()


class PairItems:
    """Item i is the pair of nodes `PAIRS[i]`."""

    nodes = np.unique(PAIRS)

    def __len__(self):
        return len(PAIRS)

    def in_order(self, random):
        return np.arange(len(PAIRS)) if random is None else random.permutation(len(PAIRS))

    def nodes_of(self, items):
        return np.unique(PAIRS[items])

    def draw(self, items, key):
        return self.nodes_of(items), items

    def edges_to_hide(self, items, topology):
        return None


def pair_loss(out, ends, same_class):
    return F.binary_cross_entropy_with_logits((out[ends[:, 0]] * out[ends[:, 1]]).sum(1), same_class)


class PairTask:
    """Are two nodes of the same class? It has only what the loop needs of a task."""

    def items(self, split):
        return PairItems()

    def targets(self, items, weights, place):
        ends = np.searchsorted(PairItems().nodes_of(items), PAIRS[items])
        return Targets(y=place(np.column_stack([ends, SAME_CLASS[items].long()])), total_weight=len(items))

    def loss(self, out, targets, returns):
        return pair_loss(out, targets.y[:, :2], targets.y[:, 2].float())


def run_on_pairs(model, sampler, micro_batches=1):
    run = build_run(model, data_of(sg.load(DATA)), TrainerOptions(optimizer="sgd", lr=0.1), sampler)
    request = request_for(run.program, PairItems(), seed=0)
    schedule = cache(lambda: schedule_for(run.sampler, request))
    return replace(run, task=PairTask(), make_schedule=schedule, setup=Setup(accumulate=micro_batches))


class OwnModel(torch.nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.inner = GraphSAGE(*widths)

    def forward(self, x, edge_index):
        return self.inner(x, edge_index)


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("sampler", [Neighbor, Labor, Shadow])
@pytest.mark.parametrize("kind", [GraphSAGE, OwnModel])
def test_steps_on_pairs_are_those_of_a_plain_pyg_loop(kind, sampler, micro_batches):
    model = kind(8, 16, 2, 6)
    twin, run = copy.deepcopy(model), run_on_pairs(model, sampler([-1, -1], batch_size=20), micro_batches)
    optimizer = Optimization(twin, run.options, run.precision).optimizer
    loop = Loop(run, Placement(run.graph.topology), ALONE, Optimization(model, run.options, run.precision))
    batches = run.schedule.steps(0)
    assert sorted(np.concatenate(batches)) == list(range(50))
    for step, items in zip(loop.steps(0, 0, 0, Stopwatch()), batches, strict=True):
        optimizer.zero_grad()
        loss = pair_loss(twin(DATA.x, DATA.edge_index), PAIRS[items], SAME_CLASS[items])
        loss.backward()
        optimizer.step()
        assert step.counts.tolist() == [len(items), len(items)]
        assert float(step.loss_sum) == pytest.approx(len(items) * loss.item(), rel=1e-4)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("sampler", [Cluster(4), RandomNodes(), Saint()], ids=repr)
def test_a_sampler_that_chooses_its_own_nodes_refuses_pairs(sampler):
    with pytest.raises(sg.ScaleGNNError, match="only for node labels"):
        len(run_on_pairs(GraphSAGE(8, 16, 2, 6), sampler).schedule)
