"""The Trainer: it builds a Run from a model, a graph and options, and drives it."""

import copy
import gc
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from scalegnn import ranks
from scalegnn.algorithms.explaining import explanation
from scalegnn.algorithms.recording.probes import in_mode
from scalegnn.checks import parse_fanout
from scalegnn.datasets.sources import load
from scalegnn.distributed.world import current_world
from scalegnn.embeddings.table import snapshots_of
from scalegnn.engine.loop import Loop
from scalegnn.engine.optimization import Optimization
from scalegnn.engine.run import Run, build_run
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject, PathLike
from scalegnn.hardware.devices import choose_device, claim_device, forked_generators, peak_device_bytes, reset_peak
from scalegnn.hardware.limits import limit_threads
from scalegnn.hardware.memory import PeakMemory, release_idle
from scalegnn.hardware.placement import DevicePlacement, Placement
from scalegnn.hardware.precision import Precision
from scalegnn.inference.evaluation import Evaluation, monitored_metric
from scalegnn.inference.links import LinkPredictor
from scalegnn.inference.predictor import Predictor
from scalegnn.options import FitOptions, SourceOptions, TrainerOptions, changed, documented, from_keywords
from scalegnn.planning.cost import Cost, count_cost
from scalegnn.progress import say
from scalegnn.public_graph import data_of
from scalegnn.tasks.classes import ClassScores
from scalegnn.tasks.links import LinkTask
from scalegnn.tasks.protocol import Loss, Metric
from scalegnn.tasks.scaling import TargetScale
from scalegnn.training import checks
from scalegnn.training.batches import Batch, BatchLoader, batches_of, forward_on
from scalegnn.training.callbacks import Callback, TensorBoard, ending_by
from scalegnn.training.checkpoints import Checkpoints
from scalegnn.training.description import announcement, config_to_save, configuration
from scalegnn.training.fit import Fit
from scalegnn.training.identity import check_same, identity_of, identity_of_objects
from scalegnn.training.result import Result, combined, traffic_of_all
from scalegnn.training.saved_embeddings import arrays_to_save
from scalegnn.training.saved_runs import save_run
from scalegnn.training.serialization import State
from scalegnn.training.settling import fitted_to_machine, must_resume_whole, with_sampler_and_precision
from scalegnn.training.state import History, Position, best_kind, best_weights, earlier_fit, read_embeddings
from scalegnn.training.target_scale import choose_target_scale
from scalegnn.training.weights import load_weights, weights_of

_FINISHED = "This Trainer has moved on to the original graph already. To train more there, give `epochs`."


class Trainer:
    """Trains a PyG model on a graph of any size, and then evaluates it and predicts with it.

    The model is trained in place, and moves to the Trainer's device. Making a Trainer runs the model on two tiny
    graphs to find its layers, and refuses options that do not go together or do not fit in memory.

    Args:
        model: any module that returns a row for each node. If it returns several outputs, the first is the prediction.
            Its `forward` takes `(x, edge_index)`, and may also take `edge_weight` or `edge_attr`; or it takes `(data)`,
            or `(x)`. On a typed graph it may take `(x_dict, edge_index_dict)`. PyG's LabelPropagation works too.
        graph: a Graph, or anything that `scalegnn.load` takes.
        sampler: a sampler from `scalegnn.sampling`, or its name; or a NeighborLoader or ClusterLoader, PyG's or ours.
            The default is neighbour sampling.
        loss: a function that replaces the task's loss. It takes `(out, y)` for a batch's seeds, and returns their mean
            loss. `out` is all that the model returns, or in a link task the scores of the pairs. A link task also takes
            the name of a loss.
        metrics: more scores, as a dict of functions of `(out, y)` for a whole split. The first one picks the best
            epoch. A link task also takes a list of names, such as ["recall@50", "hits@10"].
        callbacks: a list of `scalegnn.Callback` objects.

    Attributes:
        model: your model.
        graph: the Graph.
        device: the torch device that it computes on.

    It takes the options below as keywords. `optimizer` and `scheduler` also take an object, or a function that
    builds one."""

    def __init__(
        self,
        model: nn.Module,
        graph: object,
        *,
        sampler: object = None,
        loss: Loss | str | None = None,
        metrics: Mapping[str, Metric] | None = None,
        callbacks: Sequence[Callback] = (),
        **options: object,
    ) -> None:
        if isinstance(graph, nn.Module):
            raise OptionError("The Trainer takes the model first: Trainer(model, graph).")
        if isinstance(loss, str):
            options, loss = options | {"loss": loss}, None
        chosen = self._options = from_keywords(TrainerOptions, options)
        if not isinstance(callbacks, Sequence) or not all(isinstance(one, Callback) for one in callbacks):
            raise OptionError("`callbacks` is a list of objects whose class derives from scalegnn.Callback.")
        self.model, self._world, self._history = model, current_world(), History()
        self._callbacks: list[Callback[Trainer]] = list(callbacks)
        self._pretrained: Result | None = None  # while the original graph has yet to be finished on
        limit_threads()
        with self._world.together("Trainer", steady=False):
            if chosen.tensorboard and self._world.rank == 0:
                self._callbacks.append(TensorBoard(chosen.tensorboard))
            self.graph = load(graph)
            with self._history.preprocessing.section("all" if chosen.coarsen is not None else None):
                run = build_run(model, data_of(self.graph), chosen, sampler, loss, metrics)
            checks.check_run(run)
            self.device = choose_device(chosen.device if run.program.trains else "cpu", model, ranks.local_rank())
            with self._history.preprocessing.section("all"):
                self._checkpoints = Checkpoints(chosen, self._world) if chosen.checkpoint else None
                if must_resume_whole(run, self._saved):
                    obstacle = "the checkpoint that it resumes was trained so"
                    run = build_run(model, run.given, chosen, sampler, loss, metrics, obstacle)
                run = with_sampler_and_precision(replace(run, device=self.device), self._world, self._saved)
                self._identify(run)
                checks.check_schedule(run, has_custom_loss=loss is not None)
            self._move_model(run)
            with self._history.preprocessing.section("all"):
                scale = choose_target_scale(run, self._world, self._saved, has_custom_loss=loss is not None)
            self._drive(run.with_target_scale(scale))
            self._predictor_of_given = self._evaluation.on_training_graph if run.options.coarsen is None else None
            if self._optimization and (self._checkpoints or run.given.traffic):
                self._history.identity["training"] |= identity_of_objects(
                    self._optimization, monitored_metric(run), loss
                )
            if self._saved:
                self._check_resumable(self._saved)
                load_weights(run.trained, best_weights(self._saved))  # for `evaluate` without `fit`
                self._read_embeddings(best_kind(self._saved))

    @property
    def _saved(self) -> State | None:
        return self._checkpoints.saved if self._checkpoints else None

    def _read_embeddings(self, kind: str) -> None:
        assert self._checkpoints is not None
        read_embeddings(self._run.embeddings, kind, self._checkpoints.read_array)

    def _identify(self, run: Run) -> None:
        """Make sure that the other ranks, and the checkpoint, are of the same run."""
        if self._checkpoints or self._world.size > 1 or run.given.traffic:
            identity = self._history.identity = identity_of(run)
            for other in self._world.every(identity):
                check_same(identity, other, "Another rank", "Give every rank the same.")
        if self._saved:
            self._check_resumable(self._saved)

    def _check_resumable(self, saved: State) -> None:
        advice = "Resume with what it was started with, or use another folder."
        check_same(self._history.identity, saved["identity"], f"The checkpoint in {self._options.checkpoint}", advice)

    def _move_model(self, run: Run) -> None:
        precision = Precision(run.options.precision or "fp32", self.device)
        checks.check_representation(run)
        if self._world.size > 1:
            claim_device(self.device, ranks.local_rank(), ranks.local_size())
        if self.device.type != "cpu":
            gc.collect()  # an earlier Trainer may still hold the device
        run.trained.to(self.device)
        self._optimization = None
        if run.program.trains:
            self._optimization = Optimization(run.trained, run.options, precision, run.embeddings)

    def _drive(self, run: Run) -> None:
        """From now on, train and score this run."""
        run, spare_bytes = fitted_to_machine(run, self._world)
        run.map_embeddings()
        topology = run.program.edges.graph.topology
        self._run, self._placement = run, Placement(topology)
        if run.setup.placement != "host":
            self._placement = DevicePlacement(
                topology, self.device, run.setup.placement, run.setup.cached_rows, run.options.device_memory
            )
        self._loop: Loop | None = None
        if self._optimization:
            self._loop = Loop(run, self._placement, self._world, self._optimization, capture=run.options.capture)
        self._evaluation = Evaluation(run, self._placement, self._world, spare_bytes)
        if run.options.eval_fanout:  # refuse a wrong depth now, not after an epoch
            self._evaluation.on_training_graph.schedule(run.task.items("train").nodes, run.options.eval_fanout)
        checks.warn_of_pitfalls(run)

    @property
    def _predictor(self) -> Predictor:
        """For the graph that the Trainer was given."""
        return self._predictor_of_given or self._evaluation.on_original

    @property
    def _training(self) -> Loop:
        if self._loop is None:
            raise OptionError(
                "Label propagation has no weights, no optimiser and no batches. Call `evaluate` or `predict`."
            )
        return self._loop

    @property
    def _as_it_runs(self) -> Run:
        """The run, with what running out of memory has changed since it was planned."""
        setup = replace(self._run.setup, accumulate=self._loop.micro_batches) if self._loop else self._run.setup
        if self._placement.name == "cached":
            setup = replace(setup, placement="cached", cached_rows=self._placement.cached_rows)
        return replace(self._run, setup=setup)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The torch optimiser. Step this one in a loop of your own, since it also updates learned embeddings."""
        return self._training.optimization.optimizer

    @property
    def decoder(self) -> nn.Module | None:
        """In a link task, the module that maps the outputs for pairs' sources and targets to their scores."""
        return self._run.task.decoder if isinstance(self._run.task, LinkTask) else None

    def _links(self, needed_by: str) -> LinkPredictor:
        if not isinstance(task := self._run.task, LinkTask):
            raise OptionError(f"`{needed_by}` goes with a link task. Load the graph with task='link'.")
        return LinkPredictor(self._predictor, task, self.device, show=not self._options.quiet)

    @property
    def node_embeddings(self) -> dict[str, Tensor]:
        """A copy of what `node_embeddings` has learned, float32 [nodes, width] on the CPU, for each type.

        A plain graph's type is "nodes". A large copy is mapped from disk.
        """
        return {node_type: table.snapshot(by_id=True) for node_type, table in self._run.embeddings.items()}

    @property
    def target_scale(self) -> TargetScale | None:
        """None unless the model learns scaled regression targets. A prediction is then `output * scale + shift`."""
        return self._run.target_scale

    @property
    def config(self) -> JsonObject:
        """All settings as plain JSON values, in the groups "graph", "model", "sampler", "trainer", "setup" and "fit".

        It is complete by the time of a callback's `on_fit_start`. Before the first `fit`, "fit" is None.
        """
        return configuration(self._as_it_runs, self._options, self._history.fit_options)

    @property
    def result(self) -> Result | None:
        """The Result of the latest `fit`, even if that was interrupted. It is None before the first."""
        return self._history.latest

    @result.setter
    def result(self, result: Result | None) -> None:
        self._history.latest = result

    def explain(self) -> str:
        """Describe how the model runs, with a line for each message-passing layer.

        It says how many hops each layer takes, and whether it has a fused kernel. If the model must run whole on each
        sampled subgraph, which is slow, it names the line of your code that is the cause.
        """
        with in_mode(self.model, training=True):
            in_training = self._run.program.current()
        return explanation(in_training, self._evaluation.on_training_graph.follow())

    def cost(self) -> Cost:
        """Count a step's arithmetic and memory, on a few batches drawn from this graph. Nothing is trained."""
        return count_cost(self._run)

    def fit(self, epochs: int | None = None, **options: object) -> Result:
        """Train the model, and leave it in evaluation mode with the weights that had the best validation score.

        A second call goes on from those weights, with new batches, and keeps them unless it does better.

        It takes these options:"""
        chosen, history = from_keywords(FitOptions, {"epochs": epochs, **options}), self._history
        history.stop_requested = False
        if not (chosen.finetune_epochs or chosen.finetune_steps):
            return self._next_fit(chosen)
        if self._pretrained is None:
            if self._run.graph.coarsening is None:
                is_finished = history.results and history.results[0].coarsening
                raise OptionError(_FINISHED if is_finished else checks.NOTHING_TO_FINISH)
            original = self._evaluation.original
            len(original.schedule)  # a sampler that cannot run there is refused now
            result = self._next_fit(chosen)
            if result.stopped_by == "callback":
                return result
            self._pretrained = result
            with self._world.together("fit", steady=False):
                self._drive(original)
        first = history.latest = self._pretrained
        try:
            self._next_fit(FitOptions(epochs=chosen.finetune_epochs, max_steps=chosen.finetune_steps, eval=chosen.eval))
        finally:
            result = history.latest = first if history.latest is first else combined(first, history.latest)
        self._pretrained = None
        return result

    fit.__doc__ = (fit.__doc__ or "") + documented(FitOptions)

    def _next_fit(self, options: FitOptions) -> Result:
        history, result = self._history, None
        if self._saved and (earlier := earlier_fit(self._saved, len(history.results))):
            result = history.latest = earlier[0]
            checks.check_replay(result, options)
            load_weights(self._run.trained.eval(), earlier[1])
            self._read_embeddings(f"fit-{len(history.results)}")
        else:
            if not self._options.quiet:
                chunk_bytes = self._placement.chunk_bytes(self._evaluation.on_training_graph.workspace())
                for line in announcement(self._as_it_runs, self._world.size, chunk_bytes):
                    say(line)
            try:
                with self._world.together("fit"):
                    result = self._measured_fit(options)
            finally:
                release_idle()
                if self._checkpoints:
                    self._checkpoints.end_fit(finished=result is not None)
        history.results.append(result)
        if self._checkpoints:
            history.weights.append(copy.deepcopy(weights_of(self._run.trained)))
            history.embeddings.append(snapshots_of(self._run.embeddings))
        return result

    def _prepare(self) -> None:
        if self._loop:
            with self._history.preprocessing.section("all"):
                self._loop.feed.prepare()

    def _measured_fit(self, options: FitOptions) -> Result:
        """However it ends, the best weights are put back, and there is a result."""
        run, evaluation, world, history = self._run, self._evaluation, self._world, self._history
        fit = self._loop and Fit(self._loop, evaluation, history, self._checkpoints, options, self._callbacks, self)
        if fit is None and (unused := changed(options).keys() - {"eval"}):
            raise OptionError(f"Label propagation has nothing to train, so `{unused.pop()}` does not apply.")
        history.fit_options = options
        for callback in self._callbacks:
            callback.on_fit_start(self)
        start, stopped_by, peak, smoothed, traffic = time.perf_counter(), "error", PeakMemory(), None, None
        baseline = None
        try:
            reset_peak(self.device)
            with peak, forked_generators(self.device), torch.enable_grad():
                self._prepare()
                ended = fit.train(start) if fit else "done"
                if self._predictor.spreading and options.eval and evaluation.has("valid"):
                    if fit:  # score what `predict` will return, which is not the model's own output
                        fit.position.best.restore(run.trained, run.embeddings)
                    smoothed = self.evaluate("valid")[evaluation.metric]
                baseline = evaluation.baseline("valid") if options.eval else None
            peak.private = round(world.sum([peak.private])[0])
            traffic = traffic_of_all(world, run.given.traffic.counts() if run.given.traffic else None)
            stopped_by = ended
        except BaseException as error:
            stopped_by = ending_by(error)
            raise
        finally:
            at = fit.position if fit else Position(options=vars(options))
            seconds = time.perf_counter() - start + (fit.resumed_seconds if fit else 0)
            at.best.restore(run.trained.eval(), run.embeddings)
            if self._optimization:
                self._optimization.end()
            result = history.latest = Result(
                metric=evaluation.metric,
                valid=at.best.score if smoothed is None else smoothed,
                loss=at.epochs[-1].loss if at.epochs else None,
                steps=at.steps,
                epochs=at.epochs,
                best_epoch=at.best.epoch,
                seconds_to_best=at.best.seconds if smoothed is None else seconds,
                seconds=seconds,
                preprocessing_seconds=history.preprocessing.seconds["all"],
                stopped_by=stopped_by,
                path=run.program.path,
                peak_private_bytes=peak.private,
                peak_mapped_bytes=peak.mapped,
                peak_device_bytes=peak_device_bytes(self.device),
                world_size=world.size,
                storage=traffic,
                coarsening=run.graph.coarsening.report if run.graph.coarsening else None,
                baseline=baseline and {"method": baseline.method, "valid": baseline.score},
                config=self.config,
            )
            for callback in self._callbacks:
                callback.on_fit_end(self, result)
        return result

    def stop(self) -> None:
        """End `fit` after the current step, with a last validation. Call it from a callback."""
        self._history.stop_requested = True

    @contextmanager
    def _inference(self, name: str) -> Iterator[None]:
        with self._world.together(name):
            if self._loop and self._loop.replica:  # a loop of the user's own leaves batch norms one update apart
                self._loop.replica.share_buffers()
            yield

    def evaluate(self, split: str = "valid", *, fanout: Sequence[int] | None = None) -> dict[str, float]:
        """Score the model on the labelled nodes of a split, or in a link task on its pairs.

        It costs as much as `predict` does for those nodes.

        Args:
            split: "train", "valid" or "test".
            fanout: sample so many neighbours at each hop. By default it is the Trainer's `eval_fanout`, and without
                that the scores are exact.

        Returns:
            Each metric by its name, and the "loss".
        """
        hops = self._options.eval_fanout if fanout is None else parse_fanout(fanout)
        with self._inference("evaluate"):
            return self._evaluation.score(split, hops, smoothed=True, show=not self._options.quiet)

    def class_scores(self, split: str = "valid") -> ClassScores:
        """Precision, recall and F1 for each class, on the labelled nodes of "train", "valid" or "test".

        The answer prints as a table, and its `plot()` draws the confusion matrix. It costs as much as `evaluate`.
        """
        self._evaluation.task_with_classes()
        with self._inference("class_scores"):
            fanout, show = self._options.eval_fanout, not self._options.quiet
            return self._evaluation.by_class(self._evaluation.predict(split, fanout, smoothed=True, show=show))

    def predict(
        self,
        nodes: object = None,
        *,
        ids: object = None,
        node_type: str | None = None,
        fanout: Sequence[int] | None = None,
    ) -> Tensor:
        """Compute the model's outputs for some nodes, exactly as it would on the whole graph.

        It computes one layer at a time, and only on the neighbourhoods of those nodes. What does not fit in `memory`
        goes to a temporary file.

        Args:
            nodes: rows, counted from 0, or a mask. By default it is all nodes. In a link task, give pairs of rows, as
                [2, P].
            ids: in place of `nodes`, the ids that your tables gave the nodes. In a link task, give `(sources,
                targets)`.
            node_type: in a typed graph, the type of those nodes. By default it is the target type.
            fanout: sample so many neighbours at each hop, so that the result is no longer exact.

        Returns:
            Logits, float32 [nodes, outputs] on the CPU, in the order asked. In regression they are predictions in your
                units. Label propagation and Correct and Smooth give the logarithms of their scores. In a link task they
                are the pairs' scores, float32 [P].
        """
        hops = None if fanout is None else parse_fanout(fanout)
        if self._run.graph.links is not None:
            if node_type is not None:
                raise OptionError("The pairs' types are those of the predicted relation. Leave out `node_type`.")
            ends = (links := self._links("predict")).select_pairs(nodes, ids, "predict")
            with self._inference("predict"):
                return torch.from_numpy(links.pairs(ends, hops))
        chosen = self._run.given.of_type(node_type).select(nodes, "predict", ids)
        with self._inference("predict"):
            return torch.from_numpy(
                self._predictor.predict_ids(chosen, hops, show=not self._options.quiet, node_type=node_type)
            )

    def recommend(
        self, nodes: object = None, k: int = 20, *, ids: object = None, new_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """In a link task, find the best targets for each of some sources.

        Every target is scored exactly, a chunk at a time. So it stays within `memory`, and its time grows as sources *
        targets * width. A target that the source has a training link to is left out.

        Args:
            nodes: the rows of the sources. By default it is all of them.
            k: the number of targets for each source.
            ids: in place of `nodes`, the ids that your tables gave the sources.
            new_only: also leave out the targets of validation and test links.

        Returns:
            The targets' rows, int64 [sources, k], and their scores, float32 [sources, k]. Both are on the CPU, with the
                best first. If fewer than `k` targets are left, the rest are -1, with a score of -inf.
        """
        sources = (links := self._links("recommend")).select_sources(nodes, ids, "recommend")
        with self._inference("recommend"):
            targets, scores = links.recommend(sources, k, new_only=new_only)
        return torch.from_numpy(targets), torch.from_numpy(scores)

    def embed(self, nodes: object = None, *, ids: object = None, node_type: str | None = None) -> Tensor:
        """Compute the last hidden row of some nodes. In a link task, that is the encoder's output.

        The arguments and the cost are those of `predict` on nodes. It returns float32 [nodes, width] on the CPU.
        """
        chosen = self._run.given.of_type(node_type).select(nodes, "embed", ids)
        with self._inference("embed"):
            if self._run.graph.links is not None:
                show = not self._options.quiet
                return torch.from_numpy(self._predictor.predict_ids(chosen, None, show=show, node_type=node_type))
            return torch.from_numpy(
                self._predictor.embed_ids(chosen, show=not self._options.quiet, node_type=node_type)
            )

    def write_predictions(
        self,
        path: PathLike,
        nodes: object = None,
        *,
        ids: object = None,
        node_type: str | None = None,
        embeddings: bool = False,
        top: int | None = None,
        new_only: bool = False,
    ) -> None:
        """Write ids, predicted classes and probabilities to a file, as `scalegnn predict` does.

        Args:
            path: a local file that ends in .csv or .parquet.
            nodes: as for `predict`. In a link task they are the pairs to score, or with `top` the sources.
            ids: as for `predict`.
            node_type: as for `predict`.
            embeddings: also write each node's last hidden row.
            top: in a link task, write so many recommendations for each source.
            new_only: as for `recommend`.
        """
        from scalegnn.inference.export import check_format, write_predictions

        check_format(path)
        if self._run.graph.links is not None or top is not None or new_only:
            with self._inference("write_predictions"):
                asked = {"top": top, "new_only": new_only, "embeddings": embeddings, "writes": self._world.rank == 0}
                self._links("top").write(Path(path).expanduser(), nodes, ids, **asked)  # type: ignore[arg-type]
            return
        with self._inference("write_predictions"):
            write_predictions(
                Path(path).expanduser(),
                self._predictor,
                self._run.given.of_type(node_type).select(nodes, "write_predictions", ids),
                node_type=node_type,
                task=self._run.task.name,
                class_names=self.graph.class_names,
                embeddings=embeddings,
                show=not self._options.quiet,
                writes=self._world.rank == 0,
            )

    def batches(self) -> Iterator[Batch]:
        """Iterate over one epoch of training batches, for a loop of your own. Each call gives the next epoch.

        With several ranks, each gets its share of every step. That share may be empty: take the step all the same.
        """
        with in_mode(self.model, training=True):
            self._training.follow()
        self._prepare()
        return batches_of(self._training, self._history.next_epoch())

    def loader(self) -> BatchLoader:
        """`batches()` for code that expects a DataLoader, such as Lightning.

        Each pass over it is the next epoch, and `len()` gives the steps of one.
        """
        return BatchLoader(self.batches, len(self._training.run.schedule))

    def forward(self, batch: Batch) -> Tensor:
        """Run the model on a batch from `batches()`, with gradients, and in the model's current mode.

        With several ranks, the backward pass of the mean loss gives the gradient of the whole step.

        Returns:
            The logits of the batch's seeds, [seeds, outputs], on the Trainer's device. In regression they are
                predictions in the units of `batch.y`. In a link task they are the scores of `batch.pairs`, [P].
        """
        return forward_on(self._training, batch)

    def save(self, path: PathLike) -> None:
        """Write the run's settings, history and weights, for `scalegnn.load_run`. Only rank 0 writes.

        Args:
            path: a folder, or the URL of an object store. An earlier run that is there is replaced. Anything else that
                is there is left alone, with an error.
        """
        self._save(path, self.result.to_dict() if self.result else None, SourceOptions.retry_seconds)

    def _save(self, path: PathLike, history: State | None, retry_seconds: float) -> None:
        if self._world.rank == 0:
            config = self.result.config if self.result else self.config
            config = config_to_save(config, self._run, self._predictor.spreading)
            save_run(path, self.model, config, history, retry_seconds, arrays_to_save(self._run.graph), self.decoder)


Trainer.__doc__ = (Trainer.__doc__ or "") + documented(TrainerOptions)
