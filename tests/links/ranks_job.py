"""What each rank runs. `python -m tests.links.ranks_job FOLDER [KILL_AT]` writes its findings to FOLDER/RANK.json."""

import json
import os
import signal
import sys
from pathlib import Path

from torch_geometric.nn import GCN, to_hetero

import scalegnn as sg
from scalegnn.sampling import Full, Labor, Neighbor
from tests.links.graphs import Losses, communities, encoder, shop


def trainers(**options):
    plain, typed = sg.load(communities(), task="link"), sg.load(shop(), task="link")
    options |= {"quiet": True, "device": "cpu"}
    sampled = {"sampler": Neighbor([3, 3], batch_size=64), "decoder": "mlp", "negatives": 2}
    shared = {"sampler": Labor([3, 3], batch_size=100), "node_embeddings": 10, "negative_sampling": "shared-degree"}
    return {
        "mlp": lambda **more: sg.Trainer(encoder(GCN), plain, **sampled, **options, **more),
        "typed": lambda: sg.Trainer(to_hetero(encoder(), typed.metadata()), typed, **shared, **options),
        "lightgcn": lambda: sg.Trainer(sg.algorithms.LightGCN(2), typed, node_embeddings=8, **options),
        "one link a step": lambda: sg.Trainer(encoder(), plain, sampler=Full(batch_size=1), loss="bpr", **options),
    }


def findings():
    found, losses = {}, Losses()
    for name, make in trainers(callbacks=[losses]).items():
        result = (trainer := make()).fit(max_steps=5)
        found[name] = [*losses.seen[-5:], result.valid, *trainer.recommend([0, 7], k=3)[1].flatten().tolist()]
    return found


class Killed(Losses):
    def on_step_end(self, trainer, step, loss):
        super().on_step_end(trainer, step, loss)
        if sys.argv[2:] == [str(step)]:
            os.kill(os.getpid(), signal.SIGKILL)


def resumable(folder):
    """The losses of the steps that this process took, and then the best weights' test scores."""
    trainer = trainers(callbacks=[losses := Killed()])["mlp"](checkpoint=folder, checkpoint_steps=4, resume=True)
    trainer.fit(3)
    return losses.seen, trainer.evaluate("test")


if __name__ == "__main__":
    found = resumable(sys.argv[1]) if sys.argv[2:] else findings()
    Path(sys.argv[1], f"{sg.distributed.rank()}.json").write_text(json.dumps(found))
