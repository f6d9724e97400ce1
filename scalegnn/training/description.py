"""A Trainer in words, and as the configuration of a saved run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from scalegnn.algorithms.models import describe_model
from scalegnn.hardware.workspace import Workspace
from scalegnn.options import FitOptions
from scalegnn.planning.memory import table_row_bytes
from scalegnn.progress import format_bytes
from scalegnn.training.result import jsonable

if TYPE_CHECKING:
    from scalegnn.training.trainer import Trainer


def announcement(trainer: "Trainer") -> Iterator[str]:
    executor, graph, ranks = trainer._executor, trainer._work.graph, trainer._world.size
    if graph.coarsening:
        yield f"Training on {graph.num_nodes:,} coarse nodes. Scores come from the original graph."
    if executor.trains:
        batches = trainer._sampler if executor.blocks != 0 else f"{len(trainer._schedule):,} steps an epoch"
        yield f"{type(trainer.model).__name__} runs on {executor.path}, with {batches}."
        threads = f" (threads: {torch.get_num_threads()})" if trainer.device.type == "cpu" else ""
        where = f"{ranks} ranks, each on {trainer.device.type}" if ranks > 1 else f"On {trainer.device}"
        setup = trainer._setup.describe(graph.num_nodes, table_row_bytes(trainer._work))
        chunk = format_bytes(trainer._placement.chunk_bytes(Workspace(trainer._memory, graph.num_nodes)))
        yield f"{where}{threads}, in {setup}; inference in chunks of {chunk}."
    if "windows" in (facts := trainer._schedule.facts):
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


def configuration(trainer: "Trainer", fit: FitOptions | None) -> dict[str, Any]:
    graph, sampler = trainer._data, trainer._sampler
    rebuilt = describe_model(trainer.model, graph.num_features)
    return jsonable(
        {
            "graph": graph.summary() | {"origin": graph.origin},
            "model": {
                "class": type(trainer.model).__name__,
                "outputs": trainer._outputs,
                "options": rebuilt and vars(rebuilt),
            },
            "sampler": {"class": type(sampler).__name__, **vars(sampler), "facts": dict(trainer._schedule.facts)},
            "trainer": vars(trainer._options),
            "setup": {"device": str(trainer.device)} | vars(trainer._setup) | {"accumulate": trainer._stepper.parts},
            "fit": fit and vars(fit),
        }
    )
