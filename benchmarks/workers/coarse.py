"""scalegnn on coarse graphs."""

import copy
import time
from typing import Any

import torch
from torch_geometric.nn import GraphSAGE

import scalegnn as sg
from benchmarks.workers import workload as w
from scalegnn.algorithms.models import build_model
from scalegnn.options import ModelOptions
from scalegnn.public_graph import data_of


def scores(source: str, split: str, model: str, coarsen: str, seeds: str) -> dict[str, Any]:
    """Test scores of `scalegnn train` with no flag but these."""
    graph, found = sg.load(source, split=split or None), []
    for seed in range(int(seeds)):
        network = build_model(ModelOptions(model=model), graph.num_features, graph.num_classes, seed)
        trainer = sg.Trainer(network, graph, coarsen=coarsen or None, seed=seed, quiet=True)
        metric = trainer.fit().metric
        found.append(100 * trainer.evaluate("test")[metric])
    return {"scores": found}


def race(folder: str, goal: str, coarsen: str, steps: str, checks: str) -> dict[str, Any]:
    """The reference model takes `steps` on the coarse graph, if there is one, and then goes on on the original.

    Its weights are kept after the coarse steps and at each of `checks`, and validated once the clock has stopped.
    """
    graph, marks, kept = sg.load(folder), [int(one) for one in checks.split(",")], []
    data_of(graph).verify()

    def trainer_on(graph: sg.Graph, coarsen: str, **options: Any) -> sg.Trainer:
        torch.manual_seed(0)
        model = GraphSAGE(graph.num_features, w.HIDDEN, w.LAYERS, graph.num_classes, dropout=w.DROPOUT)
        return sg.Trainer(model, graph, coarsen=coarsen or None, lr=w.LR, quiet=True, **options)

    class Keep(sg.Callback):
        def on_step_end(self, trainer: sg.Trainer, step: int, loss: float) -> None:
            is_coarse = trainer._run.graph.coarsening is not None
            if step == int(steps) if is_coarse else step in marks:
                kept.append(
                    (0 if is_coarse else step, time.perf_counter() - start, copy.deepcopy(trainer.model.state_dict()))
                )

    later = {"max_steps": int(steps), "finetune_steps": marks[-1]} if coarsen else {"max_steps": marks[-1]}
    small = sg.load("synthetic:products:0.03")  # every contender loads its compiled code before the clock starts
    trainer_on(small, coarsen).fit(**dict.fromkeys(later, 2), eval=False)
    start = time.perf_counter()
    (trainer := trainer_on(graph, coarsen, callbacks=[Keep()])).fit(**later, eval=False)
    curve = []
    for step, seconds, weights in kept:
        trainer.model.load_state_dict(weights)
        curve.append((step, seconds, trainer.evaluate("valid")["accuracy"]))
        if curve[-1][2] >= float(goal):
            break
    return {"curve": curve, "preprocessing": trainer.result.preprocessing_seconds}


if __name__ == "__main__":
    w.serve(scores, race)
