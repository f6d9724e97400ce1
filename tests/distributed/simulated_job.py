"""What each rank runs on a stand-in GPU of its own."""

import os
import signal
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

from scalegnn import ranks
from tests.graphs import learnable, sage_trainer
from tests.simulated import Simulation


def _weights(trainer):
    return torch.cat([one.detach().cpu().flatten() for one in trainer.model.parameters()]).tolist()


def _waits_for_the_host(gpu):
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
        sage_trainer(learnable(), batch_size=30).fit(1, eval=False)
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
        own = {"stopped at": stopped_at, "device": str(trainer.device), **_waits_for_the_host(gpu)}
    return found | {"each": own | {"contexts": sorted(gpu.contexts)}}
