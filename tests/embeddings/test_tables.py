"""The tables, their gradients and their update, on their own and under the planner."""

import gc
from itertools import islice

import numpy as np
import pytest
import torch
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import k_hop_subgraph

import scalegnn as sg
from scalegnn.embeddings.gradient import RowGradient
from scalegnn.hardware.memory import release_idle, resident_bytes
from scalegnn.kernels.learned_rows import adam_rows
from scalegnn.public_graph import data_of
from tests.embeddings.models import featureless, trainer_for
from tests.graphs import awkward, learnable
from tests.storage.graphs import communities

MIB = 2**20


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, lambda tensor: tensor], ids=["numba", "torch"])
@pytest.mark.parametrize("width", [1, 37, 128])
def test_the_update_is_sparse_adams(convert, width):
    torch.manual_seed(width)
    values, moments = torch.randn(3000, width), torch.zeros(3000, 2 * width)
    theirs = torch.nn.Parameter(values.clone())
    optimizer = torch.optim.SparseAdam([theirs], lr=0.05)
    for step in range(1, 6):
        rows, gradient = (
            torch.randperm(3000)[:2000],
            torch.randn(2000, width) * 10 ** torch.randint(-9, 2, (2000, 1)).float(),
        )
        gradient[1500:] = 0  # rows that were read in vain
        theirs.grad = torch.sparse_coo_tensor(rows[None, :1500], gradient[:1500], theirs.shape, check_invariants=True)
        optimizer.step()
        adam_rows(*map(convert, (values, moments, rows, gradient)), 0.05, step)
    state = optimizer.state[theirs]
    torch.testing.assert_close(values, theirs.detach())
    torch.testing.assert_close(moments, torch.cat([state["exp_avg"], state["exp_avg_sq"]], dim=1))


def test_gradients_of_repeated_rows_and_of_several_passes_add_up():
    gradient, expected = RowGradient((5000, 64), torch.device("cpu")), torch.zeros(5000, 64)
    torch.manual_seed(0)
    for rows in (torch.randint(5000, (6000,)), torch.arange(0), torch.randperm(5000)[:3000], torch.tensor([7, 7])):
        weights = torch.randn(len(rows), 64)
        first, second = (gradient.tracked(rows.numpy(), torch.zeros(len(rows), 64)) for _ in range(2))
        ((first + second) * weights).sum().backward()  # both get the same tensor from autograd
        expected.index_add_(0, rows, 2 * weights)
    rows, found = gradient.take()
    assert len(np.unique(rows)) == len(rows)
    torch.testing.assert_close(torch.zeros_like(expected).index_copy_(0, torch.from_numpy(rows), found), expected)


def test_first_values_depend_only_on_the_seed_and_the_node():
    def first(nodes, seed):
        return trainer_for("sage", featureless(learnable(nodes)), seed=seed).node_embeddings["nodes"]

    assert torch.equal(first(400, 1), (larger := first(4000, 1))[:400])
    assert not (first(400, 2) == first(400, 1)).any()
    assert (larger.mean().item(), larger.std().item()) == pytest.approx((0, 0.1), abs=0.003)


def first_steps(trainer):
    """Each one's seeds, and the nodes whose embeddings it changed."""
    for batch in islice(trainer.batches(), 3):
        before = trainer.node_embeddings["nodes"]
        trainer.forward(batch).square().sum().backward()
        trainer.optimizer.step()
        yield batch.seeds, (trainer.node_embeddings["nodes"] != before).any(1).nonzero().flatten().tolist()


def reach(data, seeds):
    return k_hop_subgraph(seeds, 2, data.edge_index, num_nodes=data.num_nodes)[0].tolist()


def test_a_step_changes_only_the_rows_within_its_reach():
    data = featureless(awkward(nodes=600))
    trainer = trainer_for("sage", data, sampler=sg.sampling.Neighbor([-1, -1], batch_size=5))
    for seeds, changed in first_steps(trainer):
        assert changed == reach(data, seeds)


@pytest.mark.filterwarnings("ignore:.*a batch draws on only")
@pytest.mark.parametrize("placement", ["host", "cached"])
def test_a_streamed_graph_that_is_stored_by_partition(placement, tmp_path):
    data = communities()
    sg.sampling.reorder(sg.load(data), tmp_path / "graph", parts=40)
    graph = sg.load(tmp_path / "graph", cache_size=400_000)
    assert data_of(graph).why_streamed
    trainer = trainer_for("sage", graph, sampler=sg.sampling.Neighbor([4, 4], batch_size=3), placement=placement)
    assert torch.equal(trainer.node_embeddings["nodes"], trainer_for("sage", data).node_embeddings["nodes"])
    for seeds, changed in first_steps(trainer):
        assert set(seeds.tolist()) < set(changed) <= set(reach(data, seeds))
    x = torch.cat([data.x, trainer.node_embeddings["nodes"]], dim=1)
    torch.testing.assert_close(trainer.predict(), trainer.model(x, data.edge_index), atol=1e-4, rtol=1e-4)


def test_a_budget_below_the_tables_maps_them_and_is_kept():
    data, width = featureless(learnable(200_000)), 128  # with their moments, 293 MiB

    def trainer(**options):
        torch.manual_seed(0)
        sampler = sg.sampling.Neighbor([4, 4], batch_size=256)
        model = GraphSAGE(width, 16, 2, 4)
        return sg.Trainer(model, data, sampler=sampler, node_embeddings=width, quiet=True, device="cpu", **options)

    free = trainer()
    expected, predictions = free.fit(max_steps=20), free.predict([0, 7, 199_999])
    assert not expected.config["setup"]["mapped_embeddings"]
    del free
    gc.collect()
    release_idle()
    held = resident_bytes()[0]
    planned = sg.plan(data, GraphSAGE(width, 16, 2, 4), node_embeddings=width, hardware="A100", placement="cached")
    assert planned.peak_private_bytes > held + 293 * MIB
    budget = round(1.05 * resident_bytes()[0]) + 150 * MIB
    result = (mapped := trainer(memory=budget)).fit(max_steps=20)
    assert result.config["setup"]["mapped_embeddings"]
    assert result.peak_private_bytes < budget
    assert result.loss == pytest.approx(expected.loss, abs=1e-6)
    torch.testing.assert_close(mapped.predict([0, 7, 199_999]), predictions)
