"""Uses the architecture page's sampler in every way, and prints what came of it. It runs on a copy of the package."""

import json
import sys
from contextlib import suppress

import scalegnn as sg
from scalegnn.options import SamplerOptions
from tests.graphs import learnable, sage_trainer

# What the command line makes of `--sampler walks --batch-size 32 --walk-length 2`.
FLAGS = SamplerOptions(sampler="walks", batch_size=32, walk_length=2)


class Losses(sg.Callback):
    def __init__(self, last_step=None):
        self.by_step, self.last_step = {}, last_step

    def on_step_end(self, trainer, step, loss):
        self.by_step[step] = loss
        if step == self.last_step:
            raise KeyboardInterrupt


def train(last_step=None, **options):
    losses = Losses(last_step)
    trainer = sage_trainer(learnable(), sampler=FLAGS, lr=0.02, device="cpu", callbacks=[losses], **options)
    with suppress(KeyboardInterrupt):
        trainer.fit(3)
    return {"losses": losses.by_step, "valid": trainer.result.valid, "ranks": trainer.result.world_size}


if __name__ == "__main__":
    checkpoints = {"checkpoint": sys.argv[1], "checkpoint_steps": 5, "resume": True}
    found = {
        "unbroken": train(),
        "broken": train(last_step=12, **checkpoints),
        "resumed": train(**checkpoints),
        "two ranks": sg.distributed.launch(train, 2),
        "plan": sg.plan(learnable(), sampler=FLAGS, hardware="T4").to_dict(),
        "plan from counts": sg.plan(nodes=10**6, edges=10**7, features=8, sampler="walks", hardware="T4").to_dict(),
    }
    print(json.dumps(found))
