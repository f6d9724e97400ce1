"""Graphs, runs and checkpoints: how each is written, and how to read it by docs/formats.md alone."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch_geometric.nn as pyg
from safetensors import safe_open
from safetensors.numpy import load_file
from torch.optim import lr_scheduler

import scalegnn as sg
from scalegnn.sampling import Cluster, Labor
from tests.release.commands import run_command
from tests.release.inputs import Losses, make_data, make_graph, make_tables, make_trainer, stock
from tests.release.records import steady
from tests.release.training_cases import SAINT, SEEDS_ONLY, gat, gcn, mlp, outcome, own, sign

SMALL = 40  # nodes


def _save_graph(path, task="multiclass", **options):
    sg.load(make_data(task, nodes=SMALL, weighted=True), **options).save(path)


def _save_parts(path):
    sg.sampling.reorder(make_graph(nodes=SMALL, weighted=True), path, parts=4)


def _save_coarse(path):
    sg.coarsening.coarsen(make_graph(nodes=SMALL), 0.5, method="matching", quiet=True).save(path)


def _save_tables(path):
    edges, nodes = map(pd.DataFrame, make_tables())
    sg.datasets.from_tables(edges, nodes, label="kind", weight="trips", to=path, quiet=True)


GRAPHS = {
    "weighted": _save_graph,
    "multilabel-int8": partial(_save_graph, task="multilabel", feature_format="int8"),
    "regression-sparse": partial(_save_graph, task="regression", feature_format="sparse"),
    "parts": _save_parts,
    "coarse": _save_coarse,
    "tables": _save_tables,
}


def read_graph(folder):
    """The manifest, with each array's values in its entry. Checksums follow a float's last bit, so they are counted."""

    def with_values(entry):
        if "file" not in entry:
            return entry
        return entry | {"values": np.fromfile(folder / entry["file"], entry["dtype"]), "xxh3_64": len(entry["xxh3_64"])}

    manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"), object_hook=with_values)
    return {"files": sorted(path.name for path in folder.iterdir()), "manifest": steady(manifest)}


def opened_graph(folder):
    return contents(sg.load(folder))


def contents(graph):
    names = ("name", "num_nodes", "num_edges", "num_features", "num_classes", "task", "class_names", "node_ids")
    found = {name: getattr(graph, name) for name in names} | {"splits": graph.splits, "data": graph.to_pyg().to_dict()}
    if graph.coarsening is not None:
        found["mapping"] = graph.coarsening.mapping
    return found


def _save_run(path, model, graph=make_graph, **options):
    trainer = make_trainer(model(), graph(), **options)
    trainer.fit(2)
    trainer.save(path)


def _train_command(path):
    flags = "--model gcn --hidden 4 --layers 2 --fanout 3,2 --batch-size 64 --optimizer sgd --lr 0.05 --epochs 2"
    run_command(f"train synthetic:products:0.001 {flags} --device cpu --out {path}")


RUNS = {
    "sage": partial(_save_run, model=partial(stock, norm="batch_norm", jk="cat")),
    "gat-multilabel": partial(_save_run, model=gat, graph=partial(make_graph, "multilabel")),
    "sign": partial(_save_run, model=sign, sampler=SEEDS_ONLY),
    "smoothed": partial(_save_run, model=mlp, sampler=SEEDS_ONLY, correct_and_smooth=True),
    "command": _train_command,
}


def read_run(folder):
    documents = {name: json.loads((folder / f"{name}.json").read_text()) for name in ("config", "history")}
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return steady(documents) | {"files": files, "weights": load_file(folder / "model.safetensors")}


def predicted_by_run(folder):
    """Some rows of what `scalegnn predict` writes. Only the command's run knows where its graph is."""
    Path("nodes.txt").write_text("31\n0\n149\n")
    graph = ""
    if folder.name != "command":
        make_graph("multilabel" if folder.name == "gat-multilabel" else "multiclass").save("own.graph")
        graph = "--graph own.graph"
    shutil.copytree(folder, "opened")
    run_command(f"predict opened {graph} --nodes nodes.txt --embeddings --device cpu --out rows.csv")
    table = pd.read_csv("rows.csv", keep_default_na=False)
    return {"columns": list(table.columns), "rows": table.to_numpy(dtype=object)}


def _fits(model, *fits, graph=make_graph, **options):
    """A user's script, which makes a Trainer and calls `fit` once for each dict of options."""

    def script(**more):
        trainer = make_trainer(model(), graph(), checkpoint="checkpoints", checkpoint_steps=1, **options, **more)
        results = [trainer.fit(**one) for one in fits]
        return outcome(trainer, results[-1]) | {"valid of each fit": [result.valid for result in results]}

    return script


_DROPOUT = partial(stock, dropout=0.3)
_COARSE = _fits(gcn, {"epochs": 3, "finetune_epochs": 2}, coarsen="matching:0.5", scheduler="cosine")
_HALVING = partial(lr_scheduler.StepLR, step_size=1, gamma=0.5)
# A script, and the steps after which its checkpoint is kept. An epoch of the usual sampler has three.
CHECKPOINTS = {
    "first-epoch": (_fits(_DROPOUT, {"epochs": 2}, optimizer="adam", lr=0.01), 2),
    # The highest loss counts as best, so the weights that the run ends with are those from before the checkpoint.
    "best-weights": (
        _fits(stock, {"epochs": 9, "patience": 3}, monitor="loss", minimize=False, scheduler="plateau"),
        10,
    ),
    "cosine": (_fits(partial(stock, pyg.GCN, norm="batch_norm"), {"epochs": 3}, scheduler="cosine", sampler=SAINT), 4),
    "own-scheduler": (_fits(gat, {"epochs": 3}, scheduler=_HALVING, sampler=Labor([3, 2], batch_size=32)), 4),
    "own-module": (_fits(own, {"epochs": 3}, sampler=Cluster(8, parts_per_batch=3), accumulate=2), 5),
    "second-fit": (_fits(_DROPOUT, {"max_steps": 4}, {"epochs": 2}, class_weights="balanced"), 6),
    "on-the-coarse-graph": (_COARSE, 3),
    "fine-tuning": (_COARSE, 8),
    "two-ranks": (_fits(stock, {"epochs": 3}, optimizer="adam", lr=0.01), 4),
}


class _KeepCheckpoint(Losses):
    """When a step ends, the newest checkpoint is that of the step before."""

    def __init__(self, steps, destination):
        super().__init__()
        self.steps, self.destination = steps, destination

    def on_step_end(self, trainer, step, loss):
        if len(self.losses) == self.steps and sg.distributed.rank() == 0:
            self.destination.mkdir(parents=True)
            shutil.copy(max(Path("checkpoints").glob("checkpoint-*.safetensors")), self.destination)
        super().on_step_end(trainer, step, loss)


def unbroken(name, destination):
    """Run a script to its end, and keep one checkpoint. Of the losses, return those that came after it."""
    script, steps = CHECKPOINTS[name]
    log = _KeepCheckpoint(steps, destination)
    return script(callbacks=[log]) | {"losses": log.losses[steps:]}


def resumed(name, source):
    if sg.distributed.rank() == 0:
        shutil.copytree(source, "checkpoints")
    script, _ = CHECKPOINTS[name]
    return script(callbacks=[log := Losses()], resume=True) | {"losses": log.losses}


def read_checkpoint(folder):
    (path,) = folder.iterdir()
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    state = _decoded(json.loads(metadata["state"]), load_file(path))
    position, optimization = state["position"], state["optimization"]
    # Lists may not grow, so these keys are exact. Options, results and the identity may gain keys.
    parts = {"state": state, "best": state["best"], "choices": state["choices"], "optimization": optimization}
    parts |= {"position": position, "open epoch": position["open"] or {}}
    exact_keys = {name: sorted(part) for name, part in parts.items()}
    # What else torch keeps for an optimiser or a scheduler changes with its version.
    groups = optimization["optimizer"]["param_groups"]
    groups[:] = [{key: group[key] for key in ("lr", "weight_decay", "params")} for group in groups]
    if optimization["scheduler"]:
        optimization["scheduler"] = {"last_epoch": optimization["scheduler"]["last_epoch"]}
    state["random"] = [str(state["random"].dtype), len(state["random"])]
    header = {"file": path.name, "metadata": sorted(metadata), "format": [metadata["format"], metadata["version"]]}
    return header | {"exact keys": exact_keys, "state": steady(state, also=["agents"])}


def _decoded(value, tensors):
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _decoded(item, tensors) for key, item in content}
    assert kind in ("list", "tuple"), kind
    return [_decoded(item, tensors) for item in content]
