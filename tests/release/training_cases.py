"""Short runs over the models, samplers, tasks and techniques, and what each of them gives."""

import dataclasses
from functools import partial

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch.optim import lr_scheduler

import scalegnn as sg
from scalegnn.algorithms import SIGN, ResidualGNN
from scalegnn.sampling import (
    Cluster,
    ClusterData,
    ClusterLoader,
    Labor,
    Neighbor,
    NeighborLoader,
    RandomNodes,
    Saint,
    Shadow,
)
from tests.release.inputs import (
    CLASSES,
    FEATURES,
    HIDDEN,
    Losses,
    OwnModule,
    make_data,
    make_graph,
    make_trainer,
    seeded,
    stock,
)

NODES = [149, 0, 31]  # an isolated node, a hub and an ordinary one


def outcome(trainer, result):
    """What a fit has left behind."""
    return {
        "path": result.path,
        "metric": result.metric,
        "valid": result.valid,
        "best_epoch": result.best_epoch,
        "steps": result.steps,
        "stopped_by": result.stopped_by,
        "world_size": result.world_size,
        "epochs": [[one.epoch, one.steps, one.lr, one.loss, one.valid, one.valid_sampled] for one in result.epochs],
        "test": trainer.evaluate("test"),
        "predictions": trainer.predict([0, 31, trainer.graph.num_nodes - 1]),
    }


def run(model=stock, graph=make_graph, *, fit=None, **options):
    """`model` and `graph` are functions that make them."""
    log = Losses()
    trainer = make_trainer(model(), graph(), callbacks=[log], **options)
    found = {"cost": dataclasses.asdict(trainer.cost())} if sg.distributed.world_size() == 1 else {}
    result = trainer.fit(**({"epochs": 2} if fit is None else fit))
    found |= outcome(trainer, result) | {"losses": log.losses, "facts": result.config["sampler"]["facts"]}
    if not isinstance(trainer.model, OwnModule):
        found["embeddings"] = trainer.embed([31])[:, :HIDDEN]
    return found


def case(*arguments, **settings):
    return partial(run, *arguments, **settings)


def sage(**settings):
    return partial(stock, pyg.GraphSAGE, **settings)


def residual(conv, **settings):
    return partial(stock, ResidualGNN, conv=conv, **{"dropout": 0.0} | settings)


def own():
    """The release ran every module of the user's own whole. A hook still makes it run so."""
    model = seeded(OwnModule())
    model.register_forward_hook(lambda module, inputs, out: out)
    return model


def wide():
    """Wide enough for the matrix kernels, which only some CPUs use. So its allocations are not compared."""
    found = run(lambda: seeded(pyg.GraphSAGE(FEATURES, 32, 3, CLASSES, dropout=0.3)), sampler="full")
    del found["cost"]["activation_bytes"]
    return found


def mlp(**settings):
    return seeded(pyg.MLP([FEATURES, HIDDEN, CLASSES], **settings))


def sgc():
    return seeded(pyg.SGConv(FEATURES, CLASSES, K=2))


def sign(**settings):
    return seeded(SIGN(FEATURES, HIDDEN, CLASSES, hops=2, num_layers=2, **settings))


gcn, gin = partial(stock, pyg.GCN), partial(stock, pyg.GIN)
gat, gatv2 = partial(stock, pyg.GAT, heads=2), partial(stock, pyg.GAT, heads=2, v2=True)
spreading = partial(pyg.LabelPropagation, num_layers=4, alpha=0.8)
weighted, directed = partial(make_graph, weighted=True), partial(make_graph, weighted=True, directed=True)
SEEDS_ONLY = Neighbor(batch_size=32)
CLUSTER = Cluster(8, parts_per_batch=3)
SAINT = Saint(budget=15, walk_length=2, steps=3, coverage=10)


def in_format(feature_format):
    return lambda: sg.load(make_data(), feature_format=feature_format)


def by_partition():
    return sg.sampling.reorder(weighted(), "parts.graph", parts=8)


def streamed():
    sg.sampling.reorder(make_graph(nodes=1200), "streamed.graph", parts=40)
    return sg.load("streamed.graph", cache_size=66_000)


def stored_coarse():
    make_graph().save("original.graph")
    sg.coarsening.coarsen("original.graph", 0.4, method="matching", quiet=True).save("coarse.graph")
    trainer = make_trainer(stock(), "coarse.graph")
    return outcome(trainer, trainer.fit(epochs=2))


def label_propagation(graph):
    trainer = sg.Trainer(spreading(), graph(), device="cpu", quiet=True)
    return outcome(trainer, trainer.fit()) | {"cost": dataclasses.asdict(trainer.cost())}


def own_loop(model=stock, **options):
    trainer, losses, seeds = make_trainer(model(), make_graph(), **options), [], []
    trainer.model.train()
    for _ in range(2):
        for batch in trainer.batches():
            each = F.cross_entropy(trainer.forward(batch), batch.y, reduction="none")
            loss = each.mean() if batch.weight is None else (each * batch.weight).mean()
            trainer.optimizer.zero_grad()
            loss.backward()
            trainer.optimizer.step()
            losses.append(loss.item())
            seeds.append(batch.seeds[:4])
    return {"losses": losses, "seeds": seeds, "valid": trainer.evaluate(), "predictions": trainer.predict(NODES)}


def two_fits():
    trainer = make_trainer(stock(), make_graph(), callbacks=[log := Losses()], scheduler="cosine")
    first = outcome(trainer, trainer.fit(max_steps=4))
    return {"first": first, "second": outcome(trainer, trainer.fit(2)), "losses": log.losses}


def stopped_by_callback():
    class Stop(Losses):
        def on_step_end(self, trainer, step, loss):
            super().on_step_end(trainer, step, loss)
            if step == 5:
                trainer.stop()

    trainer = make_trainer(stock(), make_graph(), callbacks=[log := Stop()])
    return outcome(trainer, trainer.fit(4)) | {"losses": log.losses}


def defaults():
    trainer = sg.Trainer(stock(layers=3), make_data(), device="cpu", callbacks=[log := Losses()])
    return outcome(trainer, trainer.fit(3)) | {"losses": log.losses, "sampled": trainer.predict(NODES, fanout=[2] * 3)}


def neighbor_loader():
    data = make_data()
    return run(graph=lambda: data, sampler=NeighborLoader(data, [3, 2], input_nodes=data.train_mask, batch_size=32))


def cluster_loader():
    data = make_data()
    return run(graph=lambda: data, sampler=ClusterLoader(ClusterData(data, 8, log=False), batch_size=3))


def mean_margin(out, y):
    return float((out.gather(1, y[:, None]) - out.mean(dim=1, keepdim=True)).mean())


MODELS = {
    "defaults": defaults,
    "sage": case(),
    "sage-three-layers": case(sage(layers=3), sampler=Neighbor([3, -1, 2], batch_size=32)),
    "sage-wide": wide,
    "sage-max": case(sage(aggr="max")),
    "sage-sum": case(sage(aggr="sum"), lr=0.01),
    "sage-project": case(sage(project=True, normalize=True)),
    "sage-jk-cat": case(sage(jk="cat")),
    "sage-jk-max": case(sage(jk="max", act="elu")),
    "sage-jk-lstm": case(sage(jk="lstm")),
    "sage-batch-norm": case(sage(norm="batch_norm")),
    "sage-layer-norm": case(sage(norm="layer_norm", norm_kwargs={"mode": "node"}, act_first=True)),
    "sage-graph-wide-norm": case(sage(norm="layer_norm")),
    "sage-dropout": case(sage(dropout=0.4), seed=3),
    "sage-directed": case(stock, directed),
    "gcn": case(gcn),
    "gcn-weighted": case(gcn, weighted),
    "gcn-directed": case(gcn, directed),
    "gcn-dropout": case(partial(gcn, dropout=0.4, act="tanh")),
    "gat": case(gat),
    "gat-weighted": case(partial(gat, edge_dim=1), directed),
    "gat-dropout": case(partial(gat, dropout=0.3)),
    "gatv2": case(gatv2),
    "gin": case(gin, lr=0.01),
    "residual-sage": case(residual("sage", norm="layer", dropout=0.2)),
    "residual-gcn": case(residual("gcn", norm="batch"), weighted),
    "residual-gat": case(residual("gat", heads=2)),
    "mlp": case(mlp, sampler=SEEDS_ONLY),
    "mlp-dropout": case(partial(mlp, norm=None, dropout=0.3), sampler=SEEDS_ONLY),
    "sgc": case(sgc, weighted, sampler=SEEDS_ONLY),
    "sign": case(partial(sign, dropout=0.2, input_dropout=0.1), sampler=SEEDS_ONLY),
    "label-propagation": partial(label_propagation, weighted),
    "own": case(own),
    "own-weighted": case(own, directed),
}
SAMPLERS = {
    "in-order": case(sampler=Neighbor([3, 2], batch_size=32, shuffle=False), prefetch=0),
    "weighted-draws": case(gcn, weighted, sampler=Neighbor([3, 2], batch_size=32, weighted=True)),
    "labor": case(sampler=Labor([3, 2], batch_size=32)),
    "labor-gcn": case(gcn, sampler=Labor([3, 2], batch_size=32)),
    "shadow": case(partial(gcn, layers=3), sampler=Shadow([3, 2], batch_size=32)),
    "shadow-own": case(own, sampler=Shadow([3, 2], batch_size=32)),
    "cluster": case(sampler=CLUSTER),
    "cluster-gcn": case(gcn, weighted, sampler=CLUSTER),
    "cluster-own": case(own, sampler=CLUSTER),
    "saint-walk": case(sampler=SAINT),
    "saint-edge": case(gcn, sampler=Saint("edge", budget=30, steps=3, coverage=10)),
    "saint-node": case(gat, sampler=Saint("node", budget=60, steps=3, coverage=10)),
    "saint-own": case(own, sampler=SAINT),
    "random-nodes": case(gcn, sampler=RandomNodes(3)),
    "full": case(sampler="full", fit={"epochs": 4}),
    "full-own": case(own, sampler="full", fit={"epochs": 4}),
    "neighbor-loader": neighbor_loader,
    "cluster-loader": cluster_loader,
}
TASKS = {
    "binary": case(sage(outputs=2), partial(make_graph, "binary")),
    "binary-one-output": case(sage(outputs=1), partial(make_graph, "binary"), class_weights="balanced"),
    "multilabel": case(stock, partial(make_graph, "multilabel")),
    "multilabel-class-weights": case(stock, partial(make_graph, "multilabel"), class_weights=[1.0, 2.0, 0.5]),
    "regression": case(stock, partial(make_graph, "regression")),
    "class-weights": case(class_weights=[1.0, 3.0, 0.5]),
    "class-weights-balanced": case(class_weights="balanced"),
    "custom-loss": case(loss=partial(F.cross_entropy, label_smoothing=0.2)),
    "custom-metric": case(metrics={"margin": mean_margin}),
    "monitor-loss": case(monitor="loss"),
    "sampled-evaluation": case(eval_fanout=[2, 2]),
}
OPTIMISATION = {
    "adam": case(optimizer="adam", lr=0.01, weight_decay=0.01),
    "adamw": case(optimizer="adamw", lr=0.01, weight_decay=0.1),
    "optimizer-class": case(optimizer=torch.optim.Adagrad),
    "clip": case(clip=0.2),
    "accumulate": case(accumulate=3, class_weights=[1.0, 3.0, 0.5]),
    "accumulate-dropout": case(sage(dropout=0.4), accumulate=2),
    "accumulate-own": case(own, accumulate=2),
    "accumulate-saint": case(sampler=SAINT, accumulate=2),
    "cosine": case(scheduler="cosine"),
    "plateau": case(scheduler="plateau", monitor="loss", minimize=False, fit={"epochs": 8, "patience": 4}),
    "own-scheduler": case(scheduler=partial(lr_scheduler.StepLR, step_size=1, gamma=0.5)),
    "own-scheduler-by-step": case(scheduler=partial(lr_scheduler.ExponentialLR, gamma=0.8), scheduler_interval="step"),
    "max-steps": case(fit={"max_steps": 7, "eval_every": 2}),
    "no-eval": case(fit={"epochs": 2, "eval": False}),
    "two-fits": two_fits,
    "stopped-by-callback": stopped_by_callback,
    "own-loop": own_loop,
    "own-loop-own-module": partial(own_loop, own),
    "own-loop-saint": partial(own_loop, sampler=SAINT),
}
TECHNIQUES = {
    "preaggregate": case(preaggregate=True),
    "preaggregate-gcn": case(gcn, weighted, preaggregate=True),
    "coo": case(gcn, directed, representation="coo"),
    "coo-gat": case(gat, representation="coo"),
    "dense": case(stock, directed, representation="dense"),
    "csr-own": case(own, representation="csr"),
    **{f"features-{name}": case(stock, in_format(name)) for name in ("fp16", "bf16", "int8", "sparse")},
    "correct-and-smooth": case(mlp, sampler=SEEDS_ONLY, correct_and_smooth=True),
    "correct-and-smooth-scaled": case(
        gcn, weighted, correct_and_smooth={"correct_scale": 1.5, "smooth_steps": 5, "smooth_norm": "mean"}
    ),
    "coarsen-features": case(coarsen=0.4, sampler=None),
    "coarsen-finetune": case(gcn, coarsen="matching:0.4", fit={"epochs": 2, "finetune_steps": 4}),
    "coarsen-no-jitter": case(coarsen="partition:0.3", jitter=False, fit={"epochs": 2, "finetune_epochs": 1}),
    "coarsen-random": case(own, coarsen="random:0.5"),
    "coarsen-stored": stored_coarse,
    "by-partition": case(gcn, by_partition),
    "by-partition-cluster": case(stock, by_partition, sampler=Cluster(parts_per_batch=3)),
    "streamed": case(gcn, streamed, sampler=Neighbor([3, 2], batch_size=128)),
    "streamed-cluster": case(stock, streamed, sampler=Cluster(parts_per_batch=8)),
    "placement-device": case(gcn, weighted, placement="device"),
    "placement-device-cluster": case(sampler=CLUSTER, placement="device"),
    "placement-cached": case(placement="cached"),
}
CASES = MODELS | SAMPLERS | TASKS | OPTIMISATION | TECHNIQUES

ON_SEVERAL_RANKS = [
    *("sage", "sage-dropout", "sage-batch-norm", "gcn-weighted", "gat", "sgc", "own", "label-propagation"),
    *("labor", "shadow", "cluster", "saint-walk", "full", "full-own", "multilabel", "accumulate", "own-loop"),
    *("preaggregate", "correct-and-smooth", "coarsen-finetune", "placement-device"),
]
