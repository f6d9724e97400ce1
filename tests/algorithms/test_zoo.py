"""Each model of the zoo equals its own forward pass on a whole awkward graph."""

import pytest
import torch
import torch_geometric.nn as pyg

import scalegnn as sg
from tests.algorithms.own_models import assert_exact_predictions, assert_exact_step, graph_with, quiet_trainer
from tests.algorithms.zoo import ZOO

each_model = pytest.mark.parametrize("build", ZOO.values(), ids=ZOO)


@each_model
def test_predictions_after_sampled_training(build, request):
    if build.hops is not None:  # a model that runs whole needs room for the whole graph
        request.getfixturevalue("_tiny_chunks_on_disk")
    data = graph_with(build.needs)
    trainer = quiet_trainer(build(0.5), data, sampler=sg.sampling.Neighbor(batch_size=40) if build.hops else None)
    assert trainer._run.program.blocks == build.hops, trainer.explain()
    assert all(layer.kernel.fused for layer in trainer._run.program.layers) == build.fused, trainer.explain()
    trainer.fit(1, eval=False)
    assert_exact_predictions(trainer, data)


@each_model
def test_outputs_and_gradients_at_fanout_all(build):
    data, model = graph_with(build.needs), build(0.0)
    is_local = build.hops and not any(isinstance(part, pyg.GraphNorm) for part in model.modules())
    sampler = sg.sampling.Neighbor([-1] * build.hops, batch_size=7) if is_local else "full"
    trainer = quiet_trainer(model, data, sampler=sampler)
    # In training, a batch norm takes its statistics from the batch.
    model.train(not any(isinstance(part, torch.nn.BatchNorm1d) for part in model.modules()))
    assert_exact_step(trainer, data)
