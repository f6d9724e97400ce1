"""The Trainer: a model, a graph and the techniques that make them fit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scalegnn.algorithms.cost import Cost, count_cost
from scalegnn.algorithms.label_spreading import LabelSpreading
from scalegnn.algorithms.models import describe_model
from scalegnn.datasets.sources import load
from scalegnn.errors import OptionError
from scalegnn.files import PathLike
from scalegnn.graph.batch import Batch
from scalegnn.graph.ids import select_nodes
from scalegnn.hardware.devices import choose_device
from scalegnn.hardware.limits import limit_threads
from scalegnn.hardware.memory import release_idle
from scalegnn.hardware.placement import DevicePlacement, Placement
from scalegnn.hardware.precision import Precision
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.hardware.workspace import Workspace
from scalegnn.options import (
    FitOptions,
    TrainerOptions,
    default_fanout,
    documented,
    from_keywords,
    parse_fanout,
    unknown,
)
from scalegnn.planning.choices import automatic, checked, fit_to
from scalegnn.planning.machines import this_machine
from scalegnn.planning.memory import table_row_bytes
from scalegnn.planning.workload import Workload
from scalegnn.progress import format_bytes, say
from scalegnn.sampling import Labor, Neighbor
from scalegnn.training.callbacks import Callback, TensorBoard
from scalegnn.training.checks import check_options, check_representation, warn_of_direction, warn_of_sampled_sums
from scalegnn.training.feed import Feed
from scalegnn.training.fit import Fit
from scalegnn.training.optimization import Optimization
from scalegnn.training.prediction import Predictor
from scalegnn.training.result import Result, jsonable
from scalegnn.training.runs import save_run
from scalegnn.training.steps import Stepper
from scalegnn.training.tasks import LOWER_IS_BETTER, Loss, Metric, NodeTask


class Trainer:
    """Trains a PyG model, in place, on a graph of any size. The model moves to `trainer.device`.

    Args:
        model: PyG's GraphSAGE, GCN, GAT or GIN, or our ResidualGNN, which run on fused kernels; PyG's MLP or
            SGConv, or our SIGN, whose steps need no edges; PyG's LabelPropagation; or any module with
            `forward(x, edge_index)` that returns a row for each node.
        graph: a Graph, or anything that `scalegnn.load` takes.
        sampler: one from `scalegnn.sampling`, or its name; or a NeighborLoader or ClusterLoader, PyG's or
            ours. The default is neighbour sampling.
        loss: replaces the task's. It maps (out, y) of a batch's seeds to their mean loss.
        metrics: more scores by name, each a function of (out, y) for a whole split. The first one
            picks the best epoch.
        callbacks: `scalegnn.Callback` objects.

    Options (`optimizer` and `scheduler` also take an object, or a function that builds one):"""

    def __init__(
        self,
        model: nn.Module,
        graph: Any,
        *,
        sampler: Any = None,
        loss: Loss | None = None,
        metrics: Mapping[str, Metric] | None = None,
        callbacks: Sequence[Callback] = (),
        **options: Any,
    ) -> None:
        chosen = from_keywords(TrainerOptions, options)
        self.model, self.graph = model, load(graph)
        self.result: Result | None = None  # of the latest `fit`, even an interrupted one
        self._preprocessing = Stopwatch()
        limit_threads()
        work = Workload(model, self.graph, sampler, chosen)
        check_options(work)
        self.device = choose_device(chosen.device, model) if work.executor.trains else torch.device("cpu")
        self._executor, self._outputs = work.executor, work.outputs
        self._task = NodeTask(
            self.graph,
            self._outputs,
            class_weights=chosen.class_weights,
            loss=loss,
            extra_metrics=metrics,
            device=self.device,
        )
        self._metric = chosen.monitor or self._task.metric_names[0]
        if self._metric not in self._task.metric_names:
            raise unknown("metric", self._metric, self._task.metric_names)
        self._minimize = self._metric in LOWER_IS_BETTER if chosen.minimize is None else chosen.minimize
        if not isinstance(callbacks, Sequence) or not all(isinstance(one, Callback) for one in callbacks):
            raise OptionError("`callbacks` is a list of objects whose class derives from scalegnn.Callback.")
        self._callbacks = [*callbacks, *([TensorBoard(chosen.tensorboard)] if chosen.tensorboard else [])]
        self._epochs_begun = 0
        self._stop_requested = False
        self._set_up(work)
        if loss is not None and self._schedule.weighs_loss:
            raise OptionError(
                "GraphSAINT weighs each seed's loss, and a custom `loss` gives only their mean. Set coverage=0, "
                "or use `batch.weight` in a loop of your own."
            )

    def _set_up(self, work: Workload) -> None:
        """Take from the plan what the user left open, and build the run on it."""
        executor, graph = self._executor, self.graph
        self._options = work.options  # as they were given
        with self._preprocessing.section("all"):
            work = automatic(work, this_machine(self.device)) if work.options.auto else work
            self._sampler, self._schedule, chosen = work.sampler, work.schedule, work.options
        self._precision = Precision(chosen.precision or "fp32", self.device)
        check_representation(work, self.device)
        self.model.to(self.device)
        if executor.trains:
            self._optimization = Optimization(self.model, chosen, self._precision)
        setup = self._setup = checked(fit_to(work, this_machine(self.device)))
        self._described = setup.describe(graph.num_nodes, table_row_bytes(work))
        self._placement = Placement(graph._topology)
        if setup.placement != "host":
            self._placement = DevicePlacement(
                graph._topology, self.device, setup.placement, setup.cached_rows, chosen.device_memory
            )
        self._feed = Feed(executor, graph, self._placement, self._task, self._schedule, chosen.prefetch)
        self._stepper = Stepper(self, setup.accumulate)
        nearest = Neighbor(default_fanout(max(1, executor.depth)))
        if isinstance(self._sampler, Neighbor | Labor):
            nearest = Neighbor(self._sampler.fanout, batch_size=self._sampler.batch_size)
        self._predictor = Predictor(
            executor,
            graph,
            self._outputs,
            self._placement,
            fallback=nearest,
            memory=chosen.memory,
            seed=chosen.seed,
            smoothing=chosen.correct_and_smooth,
        )
        if chosen.eval_fanout:  # refuse a wrong depth now, not after an epoch
            self._predictor.schedule(self._task.training_seeds, chosen.eval_fanout)
        self._sampled_validation = nearest.fanout if warn_of_sampled_sums(work) else None
        warn_of_direction(work)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if not self._executor.trains:
            raise OptionError("Label propagation has no weights, and so no optimiser.")
        return self._optimization.optimizer

    def cost(self) -> Cost:
        """Time and space as formulas, and as FLOPs and bytes for batches drawn from this graph. Nothing is trained."""
        return count_cost(self._executor, self.graph, self._sampler, self._schedule, self._options)

    def _prepare(self) -> None:
        if self._executor.trains:
            with self._preprocessing.section("all"):
                self._feed.prepare()

    def _announce(self) -> None:
        if self._executor.trains:
            batches = self._sampler if self._executor.blocks != 0 else f"{len(self._schedule):,} steps an epoch"
            self._say(f"{type(self.model).__name__} runs on {self._executor.path}, with {batches}.")
            threads = f" ({torch.get_num_threads()} threads)" if self.device.type == "cpu" else ""
            chunk = format_bytes(self._placement.chunk_bytes(Workspace(self._options.memory, self.graph.num_nodes)))
            self._say(f"On {self.device}{threads}, in {self._described}; inference in chunks of {chunk}.")
        if "edges_kept" in (facts := self._schedule.facts):
            self._say(
                f"{facts['parts']:,} parts hold {facts['edges_inside_parts']:.1%} of the edges, and an epoch's "
                f"batches {facts['edges_kept']:.1%}."
            )

    def fit(self, epochs: int | None = None, **options: Any) -> Result:
        """Train, and leave the model in evaluation mode with its best-validation weights.

        A second call goes on from those weights, with new batches, and keeps them unless it does better.

        Options:"""
        chosen = from_keywords(FitOptions, {"epochs": epochs, **options})
        self._stop_requested = False
        self._announce()
        try:
            return Fit(self, chosen).run()
        finally:
            release_idle()

    fit.__doc__ = (fit.__doc__ or "") + documented(FitOptions)

    def stop(self) -> None:
        """From a callback: end `fit` after this step, with a last validation."""
        self._stop_requested = True

    def evaluate(self, split: str = "valid", *, fanout: Sequence[int] | None = None) -> dict[str, float]:
        """The metrics and loss on the labelled nodes of "train", "valid" or "test".

        It is exact, unless `fanout` or the Trainer's `eval_fanout` asks for sampling.
        """
        hops = self._options.eval_fanout if fanout is None else parse_fanout(fanout)
        return self._score(split, partial(self._predictor.predict, fanout=hops, show=not self._options.quiet))

    def predict(self, nodes: Any = None, *, fanout: Sequence[int] | None = None) -> Tensor:
        """Exact logits, float32 [nodes, outputs] on the CPU, for ids or a mask, in the order asked; by default all.

        It costs only the nodes' neighbourhoods, and spills to disk what does not fit in `memory`.
        `fanout` samples instead. Label propagation and Correct and Smooth give the logarithms of their scores.
        """
        ids = None if nodes is None else select_nodes(nodes, self.graph.num_nodes, "predict")
        hops = None if fanout is None else parse_fanout(fanout)
        return torch.from_numpy(self._predictor.predict_ids(ids, hops, show=not self._options.quiet))

    def batches(self) -> Iterator[Batch]:
        """One epoch of training batches, for a loop of your own. Each call gives the next epoch."""
        return (batch for step in self._feed.steps(self._next_epoch()) for batch in step)

    def forward(self, batch: Batch) -> Tensor:
        """The logits of a batch's seeds, [seeds, outputs], with gradients, in the model's current mode."""
        if not isinstance(batch, Batch) or batch._maker is not self._schedule:
            raise OptionError("`forward` takes a batch from this trainer's `batches()`.")
        with self._precision.step():
            return self._forward(batch, Stopwatch())

    def _forward(self, batch: Batch, watch: Stopwatch) -> Tensor:
        with watch.section("fetch"):
            inputs = self._feed.inputs(batch)
        with self._precision.forward():
            return self._executor(inputs, watch).float()

    def save(self, path: PathLike) -> None:
        """Write configuration, history and weights to the folder `path`. Only another run is replaced."""
        self._save(Path(path).expanduser(), self.result.to_dict() if self.result else None)

    def _save(self, path: Path, history: dict[str, Any] | None) -> None:
        config = self.result.config if self.result else self._config(None)
        graph = config["graph"] | {"fingerprint": self.graph._fingerprint()}
        if self._predictor.spreads_labels:
            graph["training_labels"] = LabelSpreading(self.graph).fingerprint()
        save_run(path, self.model, config | {"graph": graph}, history)

    def _config(self, fit: FitOptions | None) -> dict[str, Any]:
        rebuilt = describe_model(self.model, self.graph.num_features)
        model = {
            "class": type(self.model).__name__,
            "outputs": self._outputs,
            "options": rebuilt and vars(rebuilt),
        }
        return jsonable(
            {
                "graph": self.graph._summary() | {"origin": self.graph._origin},
                "model": model,
                "sampler": {
                    "class": type(self._sampler).__name__,
                    **vars(self._sampler),
                    "facts": dict(self._schedule.facts),
                },
                "trainer": vars(self._options),
                "setup": {"device": str(self.device)} | vars(self._setup) | {"accumulate": self._stepper.parts},
                "fit": fit and vars(fit),
            }
        )

    def _next_epoch(self) -> int:
        self._epochs_begun += 1
        return self._epochs_begun - 1

    def _score(self, split: str, predict: Callable[[np.ndarray], np.ndarray]) -> dict[str, float]:
        nodes = self._task.seeds(split)
        with torch.no_grad():
            return self._task.score(predict(nodes), nodes)

    def _say(self, message: str) -> None:
        if not self._options.quiet:
            say(message)


Trainer.__doc__ = (Trainer.__doc__ or "") + documented(TrainerOptions)
