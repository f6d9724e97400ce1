"""Typed graphs on several ranks. `python -m tests.distributed.typed_job FOLDER` writes FOLDER/RANK.json."""

import json
import os
import signal
import sys
import warnings
from pathlib import Path

import torch

import scalegnn as sg
from scalegnn.sampling import Labor, Neighbor
from tests.algorithms.typed_zoo import TYPED_ZOO, awkward_typed
from tests.storage.graphs import Losses


def fitted(name, at_step=lambda step: None, sampler=Neighbor, **options):
    """With batches of 13, an epoch ends with two seeds: some ranks then lack a type, a relation, or any seed."""
    data = TYPED_ZOO[name].graph(awkward_typed())
    data["author"].num_nodes = len(data["author"].pop("x"))
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, callbacks = TYPED_ZOO[name](data.metadata()), [Losses(at_step)]
        options |= {"node_embeddings": 8, "callbacks": callbacks, "device": "cpu", "quiet": True}
        trainer = sg.Trainer(model, data, sampler=sampler([2, 2], batch_size=13), **options)
    losses = [epoch.loss for epoch in trainer.fit(2).epochs]
    rows = trainer.node_embeddings["author"], trainer.predict(), trainer.embed([3], node_type="author")
    return [*losses, *torch.cat([one.flatten() for one in rows]).tolist()]


def findings(folder=None):
    """With a folder, a rank is killed once in the first run, which torchrun then starts again."""

    def kill_once(step):
        if folder and step == 7 and sg.distributed.rank() == 1 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    keeping = {"checkpoint": folder / "checkpoints", "checkpoint_steps": 1} if folder else {}
    return {
        "resumed": fitted("stock_sage", kill_once, **keeping),
        "micro-batches": fitted("MixedHeteroConv", sampler=Labor, accumulate=2, optimizer="sgd"),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / f"{sg.distributed.rank()}.json").write_text(json.dumps(findings(folder)))
