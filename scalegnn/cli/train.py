"""`scalegnn train`."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from scalegnn.cli.coarsen import coarsening_lines
from scalegnn.cli.destination import claimed_out
from scalegnn.cli.output import Json, Overwrite, Processes, Source, plain_warnings, quiet_stdout, report
from scalegnn.cli.recipes import RecipeName, look_up
from scalegnn.cli.training_flags import TrainingFlags
from scalegnn.errors import OutageError, ScaleGNNError
from scalegnn.files import JsonObject
from scalegnn.options import (
    LINK,
    FitOptions,
    flag,
)

if TYPE_CHECKING:
    from scalegnn.training.result import Result
    from scalegnn.training.trainer import Trainer

_VALID_SHARE = 0.02


def train(
    source: Source,
    *,
    recipe: RecipeName = None,
    out: Annotated[
        str | None,
        typer.Option("--out", help="Save configuration, history, weights and checkpoints in this folder or URL."),
    ] = None,
    nprocs: Processes = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    flags: TrainingFlags,
    fitting: FitOptions,
) -> None:
    """Train a model, and score its best-validation weights on the test split."""
    from scalegnn.distributed import launch

    out = out and (out.rstrip("/") or out)
    checkpoint = flags.training.checkpoint
    if out is not None and not checkpoint and flags.network.model != "label-propagation":
        checkpoint = f"{out}/checkpoints"
    training = replace(flags.training, checkpoint=checkpoint, overwrite=overwrite and bool(checkpoint))
    job = partial(_run, source, recipe, out, overwrite, replace(flags, training=training), fitting)
    document = job() if nprocs is None or nprocs == 1 else launch(job, nprocs)
    report(document, _lines(document) | ({"saved in": out} if out else {}), as_json=as_json)


def _run(
    source: str, recipe: str | None, out: str | None, overwrite: bool, flags: TrainingFlags, fitting: FitOptions
) -> JsonObject:
    """What each rank does. Rank 0 is the only writer of `out` until the end."""
    from scalegnn.distributed.world import current_world

    plain_warnings()
    flags.check()
    with ExitStack() as held:
        if out is not None:
            claim = claimed_out(out, flags.training, overwrite=overwrite)
            with quiet_stdout(), current_world().together("load", steady=False):
                current_world().on_first(lambda: held.enter_context(claim))
        return _train(source, recipe, out, flags, fitting)


def _train(source: str, recipe: str | None, out: str | None, flags: TrainingFlags, fitting: FitOptions) -> JsonObject:
    from scalegnn.datasets.link_graphs import lacks_validation
    from scalegnn.datasets.sources import load_data
    from scalegnn.distributed.world import current_world
    from scalegnn.hardware.devices import peak_device_bytes
    from scalegnn.hardware.memory import PeakMemory
    from scalegnn.progress import say
    from scalegnn.training.phases import final_test, save_with
    from scalegnn.training.result import traffic_of_all
    from scalegnn.training.trainer import Trainer

    with quiet_stdout(), PeakMemory() as peak:
        world = current_world()
        with world.together("load", steady=False):
            graph = load_data(source, **vars(flags.loading))
            if lacks_validation(graph) and fitting.open_ended and fitting.eval and flags.loading.holdout is None:
                say(f"{graph.name} has no validation links, so {_VALID_SHARE:.0%} of training's are held out.")
                graph = load_data(source, **vars(replace(flags.loading, task=LINK, holdout=(_VALID_SHARE, 0))))
            flags = flags.for_graph(graph)
            model = flags.model_for(graph)
            world.sum([0])  # a host that has the graph waits here, under watch, for one that imports it
        trainer = Trainer(model, graph, sampler=flags.sampling, **vars(flags.trainer_options))
        result = _fit(trainer, fitting, out, flags.loading.retry_seconds)
        document = final_test(trainer, result, wanted=fitting.eval)[0]
    document |= {
        "peak_private_bytes": max(round(world.sum([peak.private])[0]), result.peak_private_bytes),
        "peak_mapped_bytes": max(peak.mapped, result.peak_mapped_bytes),
        "peak_device_bytes": peak_device_bytes(trainer.device),
        "storage": traffic_of_all(world, graph.traffic.counts() if graph.traffic else None),
    }
    if recipe is not None:
        document["recipe"] = look_up(recipe).outcome(*flags.groups, fitting)
    if out is not None:
        save_with(trainer, out, document, flags.loading.retry_seconds)
    return document


def _holds_run(out: str) -> bool:
    from scalegnn.training.run_store import CONFIG, run_store_at

    try:
        return run_store_at(out).get(CONFIG) is not None
    except OutageError:  # then the weights are saved on this machine instead
        return False


def _fit(trainer: "Trainer", fitting: FitOptions, out: str | None, retry_seconds: float) -> "Result":
    from scalegnn.progress import say
    from scalegnn.training.phases import save_with

    try:
        result = trainer.fit(**vars(fitting))
    except (KeyboardInterrupt, SystemExit, ScaleGNNError):
        # After an error only validated weights are worth keeping, and never in place of an earlier run.
        ended = trainer.result
        interrupted = ended is not None and ended.stopped_by == "interruption" and ended.steps
        if out is not None and ended is not None and (interrupted or (ended.best_epoch and not _holds_run(out))):
            trainer.save(out)
            say(f"Saved the {'best' if ended.best_epoch else 'last'} weights so far in {out}.")
        raise
    if out is not None:  # now, so that a failure in testing cannot lose the weights
        save_with(trainer, out, result.to_dict(), retry_seconds)
    return result


def _lines(run: JsonObject) -> dict[str, object]:
    from scalegnn.progress import format_bytes
    from scalegnn.training.result import format_peaks

    lines: dict[str, object] = {"graph": run["config"]["graph"]["name"]}
    lines |= coarsening_lines(run["coarsening"]) if run["coarsening"] else {}
    if run["valid"] is not None:
        epoch = f"epoch {run['best_epoch']}, " if run["epochs"] else ""
        lines[f"valid {run['metric']}"] = f"{run['valid']:.4f} ({epoch}after {run['seconds_to_best']:.1f} s)"
    if run["test"] is not None:
        lines[f"test {run['metric']}"] = f"{run['test']:.4f}" + (" (sampled)" if run["sampled_evaluation"] else "")
    if baseline := run["baseline"]:
        scores = [f"{part} {baseline[part]:.4f}" for part in ("valid", "test") if baseline.get(part) is not None]
        lines["baseline"] = f"{', '.join(scores)} ({baseline['method']})"
    if recipe := run.get("recipe"):
        changes = f"; this run changed {', '.join(map(flag, recipe['changed']))}" if recipe["changed"] else ""
        lines["published test"] = f"{recipe['published']:.4f} ({recipe['method']} on {recipe['graph']}{changes})"
    if epochs := run["epochs"]:
        seconds = sum(epoch["seconds"] for epoch in epochs)
        seeds = sum(epoch["seconds"] * epoch["nodes_per_second"] for epoch in epochs)
        shares = ", ".join(
            f"{part} {sum(epoch[f'{part}_seconds'] for epoch in epochs) / seconds:.0%}"
            for part in ("sampling", "fetching", "compute")
        )
        lines["trained"] = f"{len(epochs)} epochs, {run['steps']:,} steps, last loss {run['loss']:.4f}, {seconds:.1f} s"
        items = "links" if run["config"]["graph"]["task"] == LINK else "nodes"
        lines["an epoch"] = f"{seconds / len(epochs):.2f} s ({shares}), {seeds / seconds:,.0f} {items}/s"
    if traffic := run["storage"]:
        lines["storage"] = (
            f"{format_bytes(traffic['fetched_bytes'])} fetched in {traffic['requests']:,} requests; hits: memory "
            f"{traffic['memory_hit_rate']:.0%}, disk {traffic['disk_hit_rate']:.0%}; "
            f"waited {traffic['waiting_seconds']:.1f} s"
        )
    peaks = format_peaks(run["peak_private_bytes"], run["peak_mapped_bytes"], run["peak_device_bytes"])
    return lines | {"peak memory": peaks}
