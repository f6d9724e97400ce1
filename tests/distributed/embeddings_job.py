"""Learned embeddings on several ranks. `python -m tests.distributed.embeddings_job FOLDER` writes FOLDER/RANK.json."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.nn.functional as F

import scalegnn as sg
from scalegnn.sampling import Neighbor
from tests.embeddings.models import featureless, trainer_for, typed_data, typed_trainer
from tests.graphs import awkward
from tests.storage.graphs import Losses


def outcome(trainer, losses=()):
    learned = [value for table in trainer.node_embeddings.values() for value in table.flatten().tolist()]
    return [*losses, *learned, *trainer.predict([0, 50]).flatten().tolist()]


def fitted(name, data, at_step=lambda step: None, **options):
    options.setdefault("sampler", Neighbor([3, 3], batch_size=35))  # an epoch ends with two seeds
    trainer = trainer_for(name, data, callbacks=[Losses(at_step)], device="cpu", **options)
    return outcome(trainer, [epoch.loss for epoch in trainer.fit(3).epochs])


def typed(name):
    trainer = typed_trainer(name, typed_data(name), sampler=Neighbor([2, 2], batch_size=26), device="cpu")
    return outcome(trainer, [epoch.loss for epoch in trainer.fit(2).epochs])


def own_loop(name):
    trainer = trainer_for(name, featureless(awkward()), sampler=Neighbor([3, 3], batch_size=35), device="cpu")
    for batch in trainer.batches():
        trainer.optimizer.zero_grad()
        F.cross_entropy(trainer.forward(batch), batch.y).backward()
        trainer.optimizer.step()
    return outcome(trainer)


def findings(folder=None):
    """With a folder, the last rank is killed once in the first run, which torchrun then starts again."""

    def kill_once(step):
        if folder and step == 6 and sg.distributed.rank() == 1 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    keeping = {"checkpoint": folder / "checkpoints", "checkpoint_steps": 1} if folder else {}
    return {
        "resumed": fitted("sage", featureless(awkward()), kill_once, scheduler="cosine", **keeping),
        "joined": fitted("sage", awkward(), accumulate=2, clip=0.01),
        "tensors": fitted("sage", awkward(), placement="device"),
        "no parameters": fitted("lightgcn", featureless(awkward())),
        "full": fitted("lightgcn", featureless(awkward()), sampler="full"),
        "typed": typed("sage"),
        "typed without parameters": typed("lightgcn"),
        "own loop": own_loop("sage"),
        "own loop without parameters": own_loop("lightgcn"),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / f"{sg.distributed.rank()}.json").write_text(json.dumps(findings(folder)))
