"""The Trainer: a model, a graph and the techniques that make them fit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import MLP, LabelPropagation

from scalegnn.algorithms.cost import Cost, count_cost, drawn_size
from scalegnn.algorithms.executors import Execution, make_executor, request_for, sums_neighbours
from scalegnn.algorithms.label_spreading import LabelExecutor, LabelSpreading
from scalegnn.algorithms.models import describe_model
from scalegnn.datasets.sources import load
from scalegnn.errors import OptionError
from scalegnn.files import PathLike
from scalegnn.graph.batch import Batch, Sample
from scalegnn.graph.ids import select_nodes
from scalegnn.hardware.memory import release_idle
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.options import (
    FitOptions,
    SamplerOptions,
    TrainerOptions,
    default_fanout,
    documented,
    from_keywords,
    parse_fanout,
    unknown,
)
from scalegnn.progress import say, warn
from scalegnn.sampling import Labor, Neighbor
from scalegnn.sampling.adapters import Loader, is_loader
from scalegnn.sampling.named import build_sampler
from scalegnn.sampling.protocol import Sampler
from scalegnn.training.callbacks import Callback, TensorBoard
from scalegnn.training.fit import Fit
from scalegnn.training.optimization import Optimization
from scalegnn.training.prediction import Predictor
from scalegnn.training.result import Result, jsonable
from scalegnn.training.runs import save_run
from scalegnn.training.tasks import LOWER_IS_BETTER, Loss, Metric, NodeTask, check_trainable


class Trainer:
    """Trains a PyG model, in place, on a graph of any size.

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
        sampler: Any = "neighbor",
        loss: Loss | None = None,
        metrics: Mapping[str, Metric] | None = None,
        callbacks: Sequence[Callback] = (),
        **options: Any,
    ) -> None:
        chosen = self._options = from_keywords(TrainerOptions, options)
        self.model, self.graph = model, load(graph)
        self.result: Result | None = None  # of the latest `fit`, even an interrupted one
        check_trainable(self.graph, needs_features=not isinstance(model, LabelPropagation))
        self.graph._verify()
        self._execution = Execution(chosen.representation, chosen.preaggregate)
        self._executor, self._outputs = make_executor(model, self.graph, self._execution)
        self._preprocessing = Stopwatch()
        if self._executor.tables is not None:
            self._executor.tables.quiet = chosen.quiet
        self._task = NodeTask(
            self.graph, self._outputs, class_weights=chosen.class_weights, loss=loss, extra_metrics=metrics
        )
        self._metric = chosen.monitor or self._task.metric_names[0]
        if self._metric not in self._task.metric_names:
            raise unknown("metric", self._metric, self._task.metric_names)
        self._minimize = self._metric in LOWER_IS_BETTER if chosen.minimize is None else chosen.minimize
        if self._executor.trains:
            self._optimization = Optimization(model, chosen)
        if not isinstance(callbacks, Sequence) or not all(isinstance(one, Callback) for one in callbacks):
            raise OptionError("`callbacks` is a list of objects whose class derives from scalegnn.Callback.")
        self._callbacks = [*callbacks, *([TensorBoard(chosen.tensorboard)] if chosen.tensorboard else [])]
        self._epochs_begun = 0
        self._stop_requested = False
        self._set_up_sampling(sampler)
        if loss is not None and self._schedule.weighs_loss:
            raise OptionError(
                "GraphSAINT weighs each seed's loss, and a custom `loss` gives only their mean. Set coverage=0, "
                "or use `batch.weight` in a loop of your own."
            )

    def _set_up_sampling(self, sampler: Any) -> None:
        executor, chosen, seeds = self._executor, self._options, self._task.training_seeds
        if isinstance(sampler, str):
            sampler = build_sampler(SamplerOptions(sampler=sampler), max(1, executor.depth))
        if is_loader(sampler):
            sampler = Loader(sampler)
        if not isinstance(sampler, Sampler) or isinstance(sampler, type):
            raise OptionError(
                "`sampler` is a name, an object such as sampling.Neighbor(), or a NeighborLoader or ClusterLoader, "
                f"not {sampler!r}."
            )
        self._sampler = sampler
        with self._preprocessing.section("all"):
            self._schedule = sampler._schedule(request_for(executor, self.graph, seeds, chosen.seed))
        if chosen.representation not in (None, "csr") and not isinstance(executor, LabelExecutor):
            executor.check_representation(drawn_size(self._schedule, self.graph).blocks, chosen.memory)
        if chosen.accumulate > 1 and not self._schedule.divisible:
            raise OptionError(f"`accumulate` splits a step into micro-batches, and {sampler} has no parts to split.")
        nearest = Neighbor(default_fanout(max(1, executor.depth)))
        if isinstance(sampler, Neighbor | Labor):
            nearest = Neighbor(sampler.fanout, batch_size=sampler.batch_size)
        self._predictor = Predictor(
            executor,
            self.graph,
            self._outputs,
            fallback=nearest,
            memory=chosen.memory,
            seed=chosen.seed,
            smoothing=chosen.correct_and_smooth,
        )
        if chosen.eval_fanout:
            self._predictor.schedule(seeds, chosen.eval_fanout)  # refuse a wrong depth now, not after an epoch

        self._sampled_validation = None
        if sums_neighbours(self.model) and not self._schedule.exact and not chosen.eval_fanout:
            self._sampled_validation = nearest.fanout
            warn(
                "This model sums its neighbours, so exact evaluation sees larger sums than sampled training did. "
                "Sampled validation is reported too; if it is much better, set `eval_fanout`."
            )
        alone = np.count_nonzero(self.graph._topology.degrees(seeds) == 0)
        if 2 * alone > len(seeds) and not isinstance(self.model, MLP):
            warn(
                f"{alone} of the {len(seeds)} training nodes have no incoming edge. Messages flow from source to "
                "target: if the graph is undirected, give it each edge in both directions."
            )

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if not self._executor.trains:
            raise OptionError("Label propagation has no weights, and so no optimiser.")
        return self._optimization.optimizer

    def cost(self) -> Cost:
        """Time and space as formulas, and as FLOPs and bytes for batches drawn from this graph. Nothing is trained."""
        return count_cost(self._executor, self._execution, self.graph, self._sampler, self._schedule)

    def _prepare(self) -> None:
        if self._executor.tables is not None:
            with self._preprocessing.section("all"):
                _ = self._executor.tables.sources

    def fit(self, epochs: int | None = None, **options: Any) -> Result:
        """Train, and leave the model in evaluation mode with its best-validation weights.

        A second call goes on from those weights, with new batches, and keeps them unless it does better.

        Options:"""
        chosen = from_keywords(FitOptions, {"epochs": epochs, **options})
        self._stop_requested = False
        if self._executor.trains:
            self._say(f"{type(self.model).__name__} runs on {self._executor.path}, with {self._sampler}.")
        if "edges_kept" in (facts := self._schedule.facts):
            self._say(
                f"{facts['parts']:,} parts hold {facts['edges_inside_parts']:.1%} of the edges, and an epoch's "
                f"batches {facts['edges_kept']:.1%}."
            )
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
        """Exact logits, float32 [nodes, outputs], for ids or a mask, in the order asked; by default all nodes.

        It costs only the nodes' neighbourhoods, and spills to disk what does not fit in `memory`.
        `fanout` samples instead. Label propagation and Correct and Smooth give the logarithms of their scores.
        """
        ids = None if nodes is None else select_nodes(nodes, self.graph.num_nodes, "predict")
        hops = None if fanout is None else parse_fanout(fanout)
        return torch.from_numpy(self._predictor.predict_ids(ids, hops, show=not self._options.quiet))

    def batches(self) -> Iterator[Batch]:
        """One epoch of training batches, for a loop of your own. Each call gives the next epoch."""
        steps = self._schedule.epoch(self._next_epoch(), prefetch=self._options.prefetch)
        return (self._batch(sample) for (sample,) in steps if len(sample.seeds))

    def forward(self, batch: Batch) -> Tensor:
        """The logits of a batch's seeds, [seeds, outputs], with gradients, in the model's current mode."""
        if not isinstance(batch, Batch) or batch._maker is not self._schedule:
            raise OptionError("`forward` takes a batch from this trainer's `batches()`.")
        return self._executor(batch._sample, self.graph._features, Stopwatch())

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
                "fit": fit and vars(fit),
            }
        )

    def _next_epoch(self) -> int:
        self._epochs_begun += 1
        return self._epochs_begun - 1

    def _batch(self, sample: Sample) -> Batch:
        seeds = torch.tensor(self.graph._to_ids(sample.seeds), dtype=torch.int64)
        weight = None if sample.loss_weights is None else torch.tensor(sample.loss_weights)
        return Batch(seeds, self._task.targets(sample.seeds), weight, sample, self._schedule)

    def _score(self, split: str, predict: Callable[[np.ndarray], np.ndarray]) -> dict[str, float]:
        nodes = self._task.seeds(split)
        with torch.no_grad():
            return self._task.score(predict(nodes), nodes)

    def _say(self, message: str) -> None:
        if not self._options.quiet:
            say(message)


Trainer.__doc__ = (Trainer.__doc__ or "") + documented(TrainerOptions)
