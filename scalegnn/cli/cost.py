"""`scalegnn cost`."""

import dataclasses
import re

from scalegnn.cli.output import Json, Source, quiet_stdout, report
from scalegnn.cli.recipes import RecipeName
from scalegnn.cli.training_flags import TrainingFlags


def cost(source: Source, *, recipe: RecipeName = None, as_json: Json = False, flags: TrainingFlags) -> None:
    """Count the FLOPs and bytes of a model and sampler on this graph, and of each representation."""
    from scalegnn.datasets.sources import load_data
    from scalegnn.engine.run import build_run
    from scalegnn.planning.cost import LEGEND, count_cost
    from scalegnn.progress import format_bytes
    from scalegnn.public_graph import Graph
    from scalegnn.sparse import footprint

    flags.check()
    with quiet_stdout():
        flags = flags.for_graph(graph := load_data(source, **vars(flags.loading)))
        run = build_run(flags.model_for(graph), graph, flags.trainer_options, flags.sampling)
        found = count_cost(run)
        width = run.program.hidden_width if flags.network.is_own else None
        sizes = footprint(Graph(graph), width=width or flags.network.hidden)
    letters = set(re.findall(r"\b\w\b", " ".join([found.time, found.space, found.batch])))
    lines: dict[str, object] = {
        "time": found.time,
        "space": found.space,
        "batch": found.batch,
        "where": ", ".join(f"{letter}: {meaning}" for letter, meaning in LEGEND.items() if letter in letters),
    }
    for number, (sources, targets, edges) in enumerate(found.layers, 1):
        lines[f"block {number}"] = f"{sources:,} sources, {targets:,} targets, {edges:,} edges"
    if found.steps:
        lines["a step"] = f"{found.step_flops / 1e9:,.3f} GFLOP for {found.seeds:,} seeds"
        lines["an epoch"] = f"{found.epoch_flops / 1e9:,.3f} GFLOP in {found.steps:,} steps"
    if found.once_flops:
        lines["once"] = f"{found.once_flops / 1e9:,.3f} GFLOP, and {format_bytes(found.table_bytes)} on disk"
    for name, count in {"activations": found.activation_bytes, "spread scores": found.score_bytes}.items():
        if count:
            lines[name] = format_bytes(count)
    for name, size in sizes.items():
        messages = f", and {format_bytes(size['messages'])} of messages in a layer" if size["messages"] else ""
        lines[f"whole graph, {name}"] = format_bytes(size["edges"]) + messages
    report(dataclasses.asdict(found) | {"representations": sizes}, lines, as_json=as_json)
