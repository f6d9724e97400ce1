"""`scalegnn train`."""

import gc
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scalegnn.cli.destination import check_holds_no_run, claimed_out, claimed_picture
from scalegnn.cli.output import Json, Overwrite, Processes, Source, plain_warnings, quiet_stdout, report
from scalegnn.cli.recipes import RecipeName, look_up
from scalegnn.cli.train_lines import lines_of
from scalegnn.cli.training_flags import TrainingFlags
from scalegnn.display import rendered
from scalegnn.errors import OptionError, OutageError, ScaleGNNError
from scalegnn.files import JsonObject, atomic_file
from scalegnn.options import LINK, ExperimentOptions, FitOptions
from scalegnn.ranks import rank

if TYPE_CHECKING:
    from scalegnn.graph.data import GraphData
    from scalegnn.tasks.classes import ClassScores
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
    class_scores: Annotated[
        bool, typer.Option("--class-scores", help="Also give each class's precision, recall and F1 on the test split.")
    ] = False,
    confusion: Annotated[
        str | None, typer.Option("--confusion", help="Draw the test split's confusion matrix in this picture file.")
    ] = None,
    nprocs: Processes = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    repeats: ExperimentOptions,
    flags: TrainingFlags,
    fitting: FitOptions,
) -> None:
    """Train a model, and score its best-validation weights on the test split."""
    from scalegnn.distributed import launch

    out, by_class = out and (out.rstrip("/") or out), class_scores or confusion is not None
    if (by_class or repeats.baselines) and not fitting.eval:
        raise OptionError("Scores by class and baselines need evaluation. Leave out --no-eval.")
    job = _Job(source, recipe, out, overwrite, by_class, confusion is not None, repeats, flags, fitting)
    picture = Path(confusion).expanduser() if confusion is not None and rank() == 0 else None
    with ExitStack() as held:
        if picture:
            held.enter_context(claimed_picture(picture, out, overwrite=overwrite or flags.training.resume))
        document, classes = job.run() if nprocs is None or nprocs == 1 else launch(job.run, nprocs)
        report(document, lines_of(document) | ({"saved in": out} if out else {}), as_json=as_json)
        if class_scores and not as_json and rank() == 0:
            print(f"\n{classes}")
        if picture and classes:
            with atomic_file(picture) as partial:
                partial.write_bytes(rendered(classes.plot(), picture.suffix[1:].lower()))


@dataclass(frozen=True)
class _Job:
    source: str
    recipe: str | None
    out: str | None
    overwrite: bool
    by_class: bool
    draws_confusion: bool
    repeats: ExperimentOptions
    flags: TrainingFlags
    fitting: FitOptions

    def run(self) -> tuple[JsonObject, "ClassScores | None"]:
        """What each rank does. It returns the first seed's result, with what the others and the baselines add."""
        from scalegnn.distributed.world import current_world
        from scalegnn.training.experiment import say_scores, score_baselines
        from scalegnn.training.seeds import spread_of

        plain_warnings()
        self.flags.check()
        seeds, options = self.repeats.seeds_from(self.flags.training.seed), vars(self.flags.training)
        jobs, outcomes = [self._of_seed(seed) for seed in seeds], []
        with ExitStack() as held, quiet_stdout():
            if self.out is not None:
                with current_world().together("load", steady=False):
                    current_world().on_first(lambda: self._claim(jobs, held))
            for seed, job in zip(seeds, jobs, strict=True):
                outcomes.append(job._train())
                if len(jobs) > 1:
                    say_scores(seed, outcomes[-1][0], options)
                    gc.collect()  # or that Trainer would count against the next one's memory
            document, classes = outcomes[0]
            if self.repeats.seeds is not None:
                runs = [{"seed": seed} | run for seed, (run, _) in zip(seeds, outcomes, strict=True)]
                document |= {"runs": runs} | spread_of(runs)
            if self.repeats.baselines:
                with current_world().together("load", steady=False):
                    graph = self._load()
                document["baselines"] = score_baselines(graph, options, self.fitting, seeds)
        return document, classes

    def _of_seed(self, seed: int) -> "_Job":
        """With that seed's own folders, if there is --seeds."""
        from scalegnn.training.seeds import folder_of_seed, options_of_seed

        out, training = self.out, self.flags.training
        if self.repeats.seeds is not None:
            out = out and folder_of_seed(out, seed)
            training = replace(training, **options_of_seed(vars(training), seed))
        checkpoint = training.checkpoint
        if out is not None and not checkpoint and self.flags.network.model != "label-propagation":
            checkpoint = f"{out}/checkpoints"
        training = replace(training, checkpoint=checkpoint, overwrite=self.overwrite and bool(checkpoint))
        return replace(self, out=out, flags=replace(self.flags, training=training))

    def _claim(self, jobs: list["_Job"], held: ExitStack) -> None:
        """Rank 0 is the only writer of all seeds' folders until the end."""
        if self.repeats.seeds is not None:
            check_holds_no_run(str(self.out))
        for job in jobs:
            held.enter_context(claimed_out(str(job.out), job.flags.training, overwrite=self.overwrite))

    def _load(self) -> "GraphData":
        from scalegnn.datasets.link_graphs import lacks_validation
        from scalegnn.datasets.sources import load_data
        from scalegnn.progress import say

        loading = self.flags.loading
        graph = load_data(self.source, **vars(loading))
        if lacks_validation(graph) and self.fitting.open_ended and self.fitting.eval and loading.holdout is None:
            say(f"{graph.name} has no validation links, so {_VALID_SHARE:.0%} of training's are held out.")
            return load_data(self.source, **vars(replace(loading, task=LINK, holdout=(_VALID_SHARE, 0))))
        return graph

    def _train(self) -> tuple[JsonObject, "ClassScores | None"]:
        from scalegnn.distributed.world import current_world
        from scalegnn.hardware.devices import peak_device_bytes
        from scalegnn.hardware.memory import PeakMemory
        from scalegnn.training.phases import check_has_classes, final_test, save_with
        from scalegnn.training.result import traffic_of_all
        from scalegnn.training.trainer import Trainer

        with PeakMemory() as peak:
            world = current_world()
            with world.together("load", steady=False):
                flags = self.flags.for_graph(graph := self._load())
                model = flags.model_for(graph)
                world.sum([0])  # a host that has the graph waits here, under watch, for one that imports it
            trainer = Trainer(model, graph, sampler=flags.sampling, **vars(flags.trainer_options))
            if self.by_class:
                check_has_classes(trainer, one_a_node=self.draws_confusion)
            result = _fit(trainer, self.fitting, self.out, flags.loading.retry_seconds)
            document, classes = final_test(trainer, result, wanted=self.fitting.eval, by_class=self.by_class)
        document |= {
            "peak_private_bytes": max(round(world.sum([peak.private])[0]), result.peak_private_bytes),
            "peak_mapped_bytes": max(peak.mapped, result.peak_mapped_bytes),
            "peak_device_bytes": peak_device_bytes(trainer.device),
            "storage": traffic_of_all(world, graph.traffic.counts() if graph.traffic else None),
        }
        if classes is not None:
            document["class_scores"] = classes.to_dict()
        if self.recipe is not None:
            document["recipe"] = look_up(self.recipe).outcome(*flags.groups, self.fitting)
        if self.out is not None:
            save_with(trainer, self.out, document, flags.loading.retry_seconds)
        return document, classes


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
