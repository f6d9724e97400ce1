"""`scalegnn.load_run`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from torch import nn

from scalegnn import ranks
from scalegnn.distributed.world import current_world
from scalegnn.embeddings.features import with_embeddings
from scalegnn.engine.run import build_run
from scalegnn.errors import DataError, OptionError
from scalegnn.files import JsonObject, PathLike
from scalegnn.hardware.devices import choose_device
from scalegnn.hardware.limits import limit_threads
from scalegnn.hardware.placement import passing_placement
from scalegnn.inference.evaluation import Evaluation
from scalegnn.options import LINK, OF_LINKS, TrainerOptions
from scalegnn.progress import warn
from scalegnn.public_graph import Graph
from scalegnn.tasks.classes import ClassScores
from scalegnn.tasks.links import LinkTask
from scalegnn.tasks.protocol import Loss, Metric
from scalegnn.training.description import layers_of
from scalegnn.training.own_model import Builder, checked_builder, import_builder
from scalegnn.training.run_graphs import RunGraph, graph_for
from scalegnn.training.saved_runs import SavedRun, open_run
from scalegnn.training.state import History
from scalegnn.training.trainer import Trainer
from scalegnn.training.weights import first_mismatch, load_weights

_DOES_NOT_TRAIN = (
    "A loaded run only predicts, embeds and evaluates. To go on with its training, repeat that with `resume`. To train "
    "its weights anew, make sg.Trainer(loaded.model, loaded.graph)."
)


def load_run(
    run: PathLike,
    model: nn.Module | Builder | str | None = None,
    graph: object = None,
    *,
    decoder: nn.Module | None = None,
    split: object = None,
    loss: Loss | None = None,
    metrics: Mapping[str, Metric] | None = None,
    device: str = "auto",
    memory: int | str | None = None,
    cache_dir: PathLike | None = None,
    cache_size: int | str | None = None,
    quiet: bool = False,
) -> Trainer:
    """A saved run, as a Trainer that predicts, embeds and evaluates. The graph needs no labels, except to evaluate.

    The graph's features are encoded and scaled as those that the run trained on, and its classes are the run's.

    Args:
        run: the folder or URL that `trainer.save` or `scalegnn train --out` wrote.
        model: needed for a model of your own, since a run holds no code. It is the module, which gets the run's
            weights; or a function of the graph that returns it; or the name of that function, as "FILE.py:NAME".
        graph: anything that `scalegnn.load` takes. By default, the graph that the run trained on.
        decoder: needed if a link task had a decoder of your own. It gets the run's weights.

    `split`, `cache_dir` and `cache_size` are as for `scalegnn.load`. The other arguments are as for the Trainer.
    """
    if isinstance(run, nn.Module):
        raise OptionError("`load_run` takes the run first: load_run(run, model, graph).")
    options = TrainerOptions(device=device, memory=memory, quiet=quiet, decoder=decoder)  # type: ignore[arg-type]
    caching = {"cache_dir": cache_dir, "cache_size": cache_size}
    return LoadedTrainer(open_run(run), model, graph, split, caching, options, loss, metrics)


class LoadedTrainer(Trainer):
    """It has only the parts of a Trainer that score, so nothing is sampled, partitioned or planned for training."""

    def __init__(
        self,
        saved: SavedRun,
        model: object,
        source: object,
        split: object,
        caching: Mapping[str, object],
        options: TrainerOptions,
        loss: Loss | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        self._world, self._history, self._loop, self._has_loss = current_world(), History(), None, loss is not None
        self._saved_config = saved.config
        limit_threads()
        with self._world.together("load_run", steady=False):
            build = _builder(saved, model)
            saved.decoder.check_given(options.decoder, saved.place)
            self._found = graph_for(saved, source, split, caching)
            self.graph = Graph(self._found.graph)
            self.model = build(Graph(with_embeddings(self._found.graph, saved.options.node_embeddings)))
            if self.model is not saved.model:
                _give_weights(saved, self.model)
            self._options = _as_in_run(options, saved, self._found, has_loss=loss is not None)
            run = build_run(self.model, self._found.graph, self._options, saved.sampler, loss, metrics)
            saved.embeddings.give_to(run.graph, options.memory and options.memory // ranks.local_size())
            self.device = choose_device(options.device if run.program.trains else "cpu", self.model, ranks.local_rank())
            if isinstance(run.task, LinkTask):
                saved.decoder.give_to(run.task.decoder, saved.place)
            run.trained.to(self.device).eval()
            run = self._run = replace(run, device=self.device).with_target_scale(saved.target_scale)
            self._placement = passing_placement(run.program.edges.graph.topology, self.device)
            self._evaluation = Evaluation(run, self._placement, self._world, 0)
            self._predictor_of_given = self._evaluation.on_training_graph

    @property
    def _training(self) -> NoReturn:
        raise OptionError(_DOES_NOT_TRAIN)

    @property
    def config(self) -> JsonObject:
        return self._saved_config

    def fit(self, epochs: int | None = None, **options: object) -> NoReturn:
        raise OptionError(_DOES_NOT_TRAIN)

    def save(self, path: PathLike) -> None:
        raise OptionError("A loaded run has not changed, so there is nothing to save. Copy its folder instead.")

    def _check_scorable(self) -> None:
        if self._found.why_no_scores:
            raise DataError(self._found.why_no_scores)
        if self._run.task.metric_names == ("loss",) and not self._has_loss:
            raise OptionError("This model's outputs suit only its own loss. Give `load_run` that, as `loss=`.")
        for doubt in self._found.doubts:
            warn(doubt)

    def evaluate(self, split: str = "valid", *, fanout: Sequence[int] | None = None) -> dict[str, float]:
        self._check_scorable()
        return super().evaluate(split, fanout=fanout)

    def class_scores(self, split: str = "valid") -> ClassScores:
        self._check_scorable()
        return super().class_scores(split)

    evaluate.__doc__, class_scores.__doc__ = Trainer.evaluate.__doc__, Trainer.class_scores.__doc__


def spilled_bytes(trainer: Trainer) -> int:
    """What its predictions wrote to disk, for the command line."""
    return trainer._predictor.spilled_bytes


def _builder(saved: SavedRun, model: object) -> Builder:
    """Only what the user names is imported."""
    if isinstance(module := saved.model if model is None else model, nn.Module):
        return lambda graph: module
    if model is None:
        raise OptionError(
            f"{saved.place} holds the weights of a {saved.model_class}, and a run holds no code. Name the model again: "
            "--model FILE.py:NAME on the command line, or sg.load_run(run, model) in Python."
        )
    if isinstance(model, str):
        return import_builder(model)
    if not callable(model):
        raise OptionError(
            f"`model` is a module, a function that builds one, or FILE.py:NAME, and not a {type(model).__name__}. "
            "Give a graph as `graph=`."
        )
    return checked_builder(model, getattr(model, "__name__", "`model`"))


def _give_weights(saved: SavedRun, model: nn.Module) -> None:
    problem = f"This {type(model).__name__} is not the {saved.model_class} that was trained in {saved.place}"
    if mismatch := first_mismatch(model, saved.weights):
        raise OptionError(f"{problem}: {mismatch}. Build it with the same layers and sizes.")
    load_weights(model, saved.weights)
    ours = layers_of(model)
    for name, was in saved.layers.items():
        if ours.get(name) != was:
            warn(f"{problem}, although the weights fit: its {name} is {ours.get(name, 'missing')}, and was {was}.")
            break


def _as_in_run(options: TrainerOptions, saved: SavedRun, found: RunGraph, *, has_loss: bool) -> TrainerOptions:
    """With those of the run's options that decide predictions and scores."""
    theirs, class_weights = saved.options, saved.options.class_weights
    if saved.task == LINK:
        of_links = {name: getattr(theirs, name) for name in OF_LINKS}
        options = replace(options, **of_links | {"decoder": options.decoder or theirs.decoder})
    elif has_loss or not len(found.graph.splits[0]["train"]):
        class_weights = None
    return replace(
        options,
        correct_and_smooth=theirs.correct_and_smooth,
        eval_fanout=theirs.eval_fanout,
        seed=theirs.seed,
        node_embeddings=theirs.node_embeddings,
        class_weights=class_weights,
        representation=None if saved.model else theirs.representation,  # a module may take only a matrix
    )
