"""What each rank runs on a stand-in GPU of its own."""

import os
import signal
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch_geometric.nn import GraphSAGE

import scalegnn as sg
from scalegnn import ranks
from scalegnn.sampling import fixed_shapes
from tests.graphs import learnable, sage_trainer
from tests.simulated import Simulation


def _weights(trainer):
    return torch.cat([one.detach().cpu().flatten() for one in trainer.model.parameters()]).tolist()


def _with_an_unused_layer(**options):
    graph = learnable()
    torch.manual_seed(0)
    model = GraphSAGE(8, 16, 2, 4)
    model.unused = torch.nn.Linear(2, 2)
    return sg.Trainer(model, graph, sampler=sg.sampling.Neighbor([4, 4], batch_size=30), quiet=True, **options)


def _captured_without_margin():
    """Only the last rank's batches outgrow their blocks."""
    room_for = fixed_shapes.room_for if ranks.rank() < ranks.world_size() - 1 else lambda count, seeds: count + 1
    with mock.patch.object(fixed_shapes, "room_for", room_for):
        (trainer := sage_trainer(learnable(), batch_size=30, capture=True)).fit(2, eval=False)
    return _weights(trainer)


def _waits_for_the_host(gpu, trainer):
    """For each reduction on the host, whether a step waited for it in that very step. And the waits for the GPU."""
    steps, waited, reduce = [], [], dist.all_reduce

    def watched(tensor, *arguments, async_op=False, **settings):
        work, started = reduce(tensor, *arguments, async_op=async_op, **settings), len(steps)
        if tensor.is_cuda or not 2 <= started < 7:  # the steady steps of an epoch of 8
            return work
        waited.append(not async_op)
        place = len(waited) - 1

        def wait():
            waited[place] = len(steps) == started
            work.wait()

        return mock.Mock(wait=wait) if async_op else work

    def count(*_):
        steps.append([wait.name for wait in gpu.waits if wait.stream.is_default])

    with mock.patch.object(dist, "all_reduce", watched), register_optimizer_step_post_hook(count):
        trainer.fit(1, eval=False)
    return {"reductions": len(waited), "blocking": sum(waited), "device waits": steps[7][len(steps[2]) :]}


def _interrupted(folder):
    """The last rank gets SIGTERM in the third step. Returns the weights after resuming."""
    calls = []

    def loss(out, y):
        calls.append(None)
        if len(calls) == 3 and ranks.rank() == ranks.world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return F.cross_entropy(out, y)

    options = {"batch_size": 30, "loss": loss, "checkpoint": folder / "checkpoints", "resume": True}
    try:
        (trainer := sage_trainer(learnable(), **options)).fit(2, eval=False)
    except SystemExit:
        stopped_at = trainer.result.steps
    (trainer := sage_trainer(learnable(), **options)).fit(2, eval=False)
    return stopped_at, _weights(trainer)


def findings(folder):
    found = {}
    with Simulation(devices=ranks.local_size()) as gpu:
        trainer = sage_trainer(learnable(), batch_size=30)
        result = trainer.fit(2, eval=False)
        found["losses"], found["weights"] = [epoch.loss for epoch in result.epochs], _weights(trainer)
        found["scores"] = list(trainer.evaluate("valid").values())
        # With one seed a step, the second rank never has any.
        trainer = sage_trainer(learnable(), batch_size=1, precision="fp16", optimizer="sgd")
        trainer.fit(max_steps=4, eval=False)
        found["fp16"] = _weights(trainer)
        stopped_at, found["resumed"] = _interrupted(folder)
        found["captured"], recordings = _captured_without_margin(), len(gpu.graphs) // 2
        own = {"stopped at": stopped_at, "device": str(trainer.device), "recordings": recordings}
        own["steps"] = []
        for capture in (False, True):
            own["steps"].append(
                _waits_for_the_host(gpu, trainer := _with_an_unused_layer(weight_decay=0.1, capture=capture))
            )
            found[f"with an unused layer, capture={capture}"] = _weights(trainer)
    return found | {"each": own | {"contexts": sorted(gpu.contexts)}}
