"""A run in words, and as the configuration that is saved with it."""

from collections.abc import Iterator

import torch
from torch import nn

from scalegnn.algorithms.label_spreading import LabelSpreading
from scalegnn.algorithms.models import describe_model
from scalegnn.algorithms.typed_module import TypedGNN
from scalegnn.engine.run import Run
from scalegnn.options import FitOptions
from scalegnn.planning.work import Work
from scalegnn.progress import format_bytes
from scalegnn.training.result import jsonable
from scalegnn.training.saved_runs import hash_of_training_nodes
from scalegnn.training.serialization import State


def announcement(run: Run, ranks: int, chunk_bytes: int) -> Iterator[str]:
    program, graph, facts = run.program, run.graph, run.schedule.facts
    if graph.coarsening:
        yield f"Training on {graph.num_nodes:,} coarse nodes. Scores come from the original graph."
    if run.target_scale:
        yield "The model learns scaled targets. Losses, scores and predictions are in your own units."
    if program.trains:
        batches = run.sampler if program.blocks != 0 else f"{len(run.schedule):,} steps an epoch"
        yield f"{type(run.model).__name__} runs on {program.path}, with {batches}."
        threads = f" (threads: {torch.get_num_threads()})" if run.device.type == "cpu" else ""
        where = f"{ranks} ranks, each on {run.device.type}" if ranks > 1 else f"On {run.device}"
        setup = run.setup.describe(graph.num_nodes, Work(run).node_bytes if run.setup.cached_rows else 0)
        yield f"{where}{threads}, in {setup}; inference in chunks of {format_bytes(chunk_bytes)}."
    if "windows" in facts:
        yield (
            f"{graph.why_streamed}: an epoch goes through {facts['windows']:,} windows of parts, with "
            f"{facts['resident_nodes']:,} hot nodes in each, and keeps about "
            f"{facts['edges_in_window']:.0%} of the edges."
        )
    if "edges_kept" in facts:
        yield (
            f"{facts['parts']:,} parts hold {facts['edges_inside_parts']:.1%} of the edges, and an epoch's "
            f"batches {facts['edges_kept']:.1%}."
        )


def layers_of(model: nn.Module) -> dict[str, str]:
    """The class of each module by its name, which tells apart some models whose weights fit each other."""
    return {name: type(part).__name__ for name, part in model.named_modules() if name}


def configuration(run: Run, options: object, fit: FitOptions | None) -> State:
    """`options` are the Trainer's as the user gave them, without the planner's choices."""
    graph, sampler = run.given, run.sampler
    rebuilt = describe_model(run.model, run.graph.num_features)
    return jsonable(
        {
            "graph": graph.summary() | {"origin": graph.origin},
            "model": {
                "class": type(run.model).__name__,
                "inputs": run.graph.num_features,
                "outputs": run.program.outputs,
                "options": rebuilt and vars(rebuilt),
                "path": run.program.path,
                **({"typed_inputs": run.model.inputs._asdict()} if isinstance(run.model, TypedGNN) else {}),
                "target_scale": run.target_scale and run.target_scale.stored(),
            },
            "sampler": {"class": type(sampler).__name__, **vars(sampler), "facts": dict(run.schedule.facts)},
            "trainer": vars(options),
            "setup": {"device": str(run.device)} | vars(run.setup),
            "fit": fit and vars(fit),
        }
    )


def config_to_save(config: State, run: Run, spreading: LabelSpreading | None) -> State:
    """With what lets a loaded run check its graph and its model."""
    given = run.given
    graph = config["graph"] | {"fingerprint": given.fingerprint(), "training_nodes": hash_of_training_nodes(given)}
    graph |= {"class_names": given.class_names, "encoding": (given.original or given).encoding}
    if spreading:
        graph["training_labels"] = spreading.fingerprint()
    return config | {"graph": graph, "model": config["model"] | {"layers": layers_of(run.model)}}
