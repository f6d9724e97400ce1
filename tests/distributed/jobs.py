"""What each rank runs. `python -m tests.distributed.jobs NAME FOLDER` writes its findings to FOLDER/RANK.json."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch_geometric.nn import GAT, GCN, GraphSAGE

import scalegnn as sg
from scalegnn.inference.exact import ExactInference
from scalegnn.inference.plan import InferencePlan
from scalegnn.options import SAMPLERS
from scalegnn.partitioning import partition as partitioning
from scalegnn.public_graph import data_of
from scalegnn.sampling import Cluster, Neighbor, NeighborLoader
from tests.distributed import simulated_job
from tests.graphs import awkward, learnable, sage_trainer


class Losses(sg.Callback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, trainer, step, loss):
        self.seen.append(loss)


class Own(GCN):
    pass


def losses(model, data, steps, **options):
    torch.manual_seed(sg.distributed.rank())  # rank 0's weights must win
    callback = Losses()
    trainer = sg.Trainer(model(), data, callbacks=[callback], device="cpu", quiet=True, **options)
    trainer.fit(max_steps=steps, eval=False)
    return trainer, callback.seen


def sage():
    return GraphSAGE(8, 16, 2, 4)


def own_loop(data):
    trainer, seen = sage_trainer(data, batch_size=4, class_weights=None, device="cpu"), []
    for batch in trainer.batches():
        trainer.optimizer.zero_grad()
        F.cross_entropy(trainer.forward(batch), batch.y).backward()
        trainer.optimizer.step()
        seen.append(batch.seeds.tolist())
    return seen, trainer.predict([0, 399]).flatten().tolist()


def agreement(folder):
    """All but "each" must come out the same on any number of ranks."""
    data, found = learnable(), {}
    trainer, found["neighbor"] = losses(
        sage, data, 20, sampler=Neighbor([4, 4], batch_size=50), class_weights=[1, 5, 2, 1]
    )
    for name in SAMPLERS:
        found[f"with {name}"] = losses(lambda: GCN(8, 16, 2, 4), data, 4, sampler=name, accumulate=2)[1]
    found["sign"] = losses(lambda: sg.algorithms.SIGN(8, 16, 4, dropout=0), data, 4)[1]
    found["preaggregated"] = losses(sage, data, 4, preaggregate=True, placement="cached")[1]
    found["loader"] = losses(
        sage, data, 4, sampler=NeighborLoader(data, [3, 3], data.train_mask, batch_size=50, shuffle=True)
    )[1]

    def partly_frozen():
        model = Own(8, 16, 2, 4)
        model.spare = torch.nn.Linear(2, 2)
        model.convs[0].requires_grad_(False)
        return model

    trainer = losses(partly_frozen, data, 2, sampler="full", weight_decay=0.01)[0]
    trainer.model.requires_grad_(True)
    trainer.fit(2, eval=False)
    found["thawed and unused"] = torch.cat([one.flatten() for one in trainer.model.parameters()]).tolist()

    nine = sg.load(data, split={"train": list(range(0, 360, 40)), "valid": [5, 105, 205]})
    trainer, found["nine seeds"] = losses(sage, nine, 6, sampler=Neighbor([4, 4], batch_size=4))
    found["their scores"] = list(trainer.evaluate("valid").values())
    seeds, found["own loop"] = own_loop(nine)
    one_cluster = sg.load(data, split={"train": [0, 1, 2]})
    found["one cluster"] = losses(sage, one_cluster, 3, sampler=Cluster(20, parts_per_batch=1))[1]

    for name, model in {
        "jk": lambda: GAT(20, 16, 3, 4, heads=2, jk="cat"),
        "norm": lambda: GCN(20, 16, 2, 4, norm="layer_norm"),
        "own": lambda: Own(20, 16, 2, 4),
    }.items():
        trainer = losses(model, awkward(), 1, lr=0, sampler=Neighbor([2] * model().num_layers, batch_size=16))[0]
        found[f"logits of {name}"] = trainer.predict().flatten().tolist() + trainer.predict([7, 3]).flatten().tolist()
        found[f"sampled scores of {name}"] = list(
            trainer.evaluate("train", fanout=trainer._run.sampler.fanout).values()
        )

    options = {"checkpoint": folder.parent / "checkpoints", "resume": True, "dropout": 0.5, "device": "cpu"}
    trainer = sage_trainer(data, **options)
    result = trainer.fit(3)  # the first launch trains, and later ones find it finished
    found["one checkpoint"] = [result.steps, result.valid, *trainer.evaluate("test").values()]
    run, space = trainer._run, trainer._predictor.workspace()
    plan = InferencePlan(run.program, torch.arange(400).numpy())
    rows = ExactInference(plan, trainer._placement, trainer._world, space).rows
    own = trainer.predict([sg.distributed.rank()])  # each asks for another node
    torch.testing.assert_close(own, trainer.predict()[[sg.distributed.rank()]])

    trainer = losses(lambda: GCN(8, 16, 2, 4, norm="batch_norm"), nine, 6, sampler=Neighbor([4, 4], batch_size=4))[0]
    state = [value.flatten().tolist() for value in trainer.model.state_dict().values()]
    return found | {"each": {"seeds": seeds, "rows": rows, "batch norm": state, "threads": torch.get_num_threads()}}


def once(folder):
    compute = partitioning.compute_partition

    def slowly(*arguments, **settings):
        (folder / f"partitioned-{os.getpid()}").touch()
        time.sleep(1)
        return compute(*arguments, **settings)

    partitioning.compute_partition = slowly
    graph = sg.load(folder / "graph.npz")
    sage_trainer(graph, sampler=Cluster(7), device="cpu").fit(1)
    return {"mapped": str(data_of(graph).stored.path)}


class Fault(sg.Callback):
    """On the first attempt, rank 1 fails in its seventh step."""

    def __init__(self, folder, kind):
        self.mark, self.kind = folder / "failed", kind

    def on_step_end(self, trainer, step, loss):
        if step == 7 and sg.distributed.rank() == 1 and not self.mark.exists():
            self.mark.write_text(str(time.time()))
            if self.kind == "raise":
                raise ValueError("the seventh step")
            os.kill(os.getpid(), getattr(signal, self.kind))


def faulty(folder, kind="none"):
    if (folder / "failed").exists() and sg.distributed.rank() == 1:
        time.sleep(3)  # it is late to rejoin
    callbacks = [] if kind == "none" else [Fault(folder, kind)]
    trainer = sage_trainer(
        learnable(),
        dropout=0.5,
        checkpoint=folder / "checkpoints",
        checkpoint_steps=2,
        overwrite=True,
        callbacks=callbacks,
        device="cpu",
        quiet=False,
    )
    result = trainer.fit(4)
    return {"world_size": result.world_size, "weights": [one.flatten().tolist() for one in trainer.model.parameters()]}


def on_gpus(folder):
    return simulated_job.findings(folder)


if __name__ == "__main__":
    name, folder, *rest = sys.argv[1:]
    findings = globals()[name](Path(folder), *rest)
    Path(folder, f"{sg.distributed.rank()}.json").write_text(json.dumps(findings))
