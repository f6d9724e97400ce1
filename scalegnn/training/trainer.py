"""The Trainer: a model, a graph and the techniques that make them fit."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scalegnn.algorithms.cost import Cost, count_cost
from scalegnn.algorithms.label_spreading import LabelSpreading
from scalegnn.checks import parse_fanout
from scalegnn.errors import OptionError
from scalegnn.files import PathLike
from scalegnn.graph.batch import Batch
from scalegnn.hardware.memory import release_idle
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.options import FitOptions, SourceOptions, TrainerOptions, documented, from_keywords
from scalegnn.training.assembly import Assembly
from scalegnn.training.checks import (
    NOTHING_TO_FINISH,
    check_replay,
)
from scalegnn.training.description import announcement, configuration
from scalegnn.training.fit import Fit
from scalegnn.training.result import Result
from scalegnn.training.runs import save_run

_FINISHED = "This Trainer has moved on to the original graph already. To train more there, give `epochs`."


class Trainer(Assembly):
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

    def cost(self) -> Cost:
        """Time and space as formulas, and as FLOPs and bytes for batches drawn from this graph. Nothing is trained."""
        return count_cost(self._executor, self._work.graph, self._sampler, self._schedule, self._options)

    def fit(self, epochs: int | None = None, **options: Any) -> Result:
        """Train, and leave the model in evaluation mode with its best-validation weights.

        A second call goes on from those weights, with new batches, and keeps them unless it does better.

        Options:"""
        chosen = from_keywords(FitOptions, {"epochs": epochs, **options})
        self._stop_requested = False
        if not (chosen.finetune_epochs or chosen.finetune_steps):
            return self._next_fit(chosen)
        if self._pretrained is None:
            if self._work.graph.coarsening is None:
                raise OptionError(_FINISHED if self._results and self._results[0].coarsening else NOTHING_TO_FINISH)
            original = self._scorer()
            assert self._work.original is not None
            len(self._work.original.schedule)  # a sampler that cannot run there is refused now
            result = self._next_fit(chosen)
            if result.stopped_by == "callback":
                return result
            self._pretrained, self._task = result, original.task
            with self._world.together("fit", steady=False):
                self._train_on(self._work.original)
        later = FitOptions(epochs=chosen.finetune_epochs, max_steps=chosen.finetune_steps, eval=chosen.eval)
        first, self.result = self._pretrained, self._pretrained
        try:
            self._next_fit(later)
        finally:
            self.result = first if self.result is first else first._then(self.result)
        self._pretrained = None
        return self.result

    fit.__doc__ = (fit.__doc__ or "") + documented(FitOptions)

    def _next_fit(self, chosen: FitOptions) -> Result:
        checkpoints, number = self._checkpoints, len(self._results)
        saved = checkpoints.saved if checkpoints else None
        if saved and number < len(saved["earlier_fits"]):  # a later call wrote the checkpoint
            self.result = Result._from_state(saved["earlier_fits"][number])
            check_replay(self.result, chosen)
            self.model.eval().load_state_dict(saved["earlier_weights"][number])
        else:
            self.result = self._fit(chosen, saved)
        self._results.append(self.result)
        if checkpoints:
            self._earlier_weights.append(copy.deepcopy(self.model.state_dict()))
        return self.result

    def _fit(self, options: FitOptions, saved: dict[str, Any] | None) -> Result:
        for line in announcement(self):
            self._say(line)
        result = None
        try:
            with self._world.together("fit"):
                return (result := Fit(self, options, saved).run())
        finally:
            release_idle()
            if self._checkpoints:
                self._checkpoints.end_fit(finished=result is not None)

    def stop(self) -> None:
        """From a callback: end `fit` after this step, with a last validation."""
        self._stop_requested = True

    @contextmanager
    def _inference(self, name: str) -> Iterator[None]:
        with self._world.together(name):
            if self._replica:  # a loop of the user's own leaves each rank's batch norm one update apart
                self._replica.share_buffers()
            yield

    def evaluate(self, split: str = "valid", *, fanout: Sequence[int] | None = None) -> dict[str, float]:
        """The metrics and loss on the labelled nodes of "train", "valid" or "test".

        It is exact, unless `fanout` or the Trainer's `eval_fanout` asks for sampling.
        """
        hops = self._options.eval_fanout if fanout is None else parse_fanout(fanout)
        with self._inference("evaluate"):
            return self._scorer().score(split, hops, smoothed=True, show=not self._options.quiet)

    def predict(self, nodes: Any = None, *, fanout: Sequence[int] | None = None) -> Tensor:
        """Exact logits, float32 [nodes, outputs] on the CPU, for numbers, a mask or ids as text; by default all.

        It costs only the nodes' neighbourhoods, and spills to disk what does not fit in `memory`.
        `fanout` samples instead. Label propagation and Correct and Smooth give the logarithms of their scores.
        """
        ids = self._data.select(nodes, "predict")
        hops = None if fanout is None else parse_fanout(fanout)
        with self._inference("predict"):
            return torch.from_numpy(self._predictor.predict_ids(ids, hops, show=not self._options.quiet))

    def embed(self, nodes: Any = None) -> Tensor:
        """Like `predict`, for the last hidden rows: float32 [nodes, width]."""
        ids = self._data.select(nodes, "embed")
        with self._inference("embed"):
            return torch.from_numpy(self._predictor.embed_ids(ids, show=not self._options.quiet))

    def write_predictions(self, path: PathLike, nodes: Any = None, *, embeddings: bool = False) -> None:
        """Write ids, class names and probabilities to a .csv or .parquet file, as `scalegnn predict` does."""
        from scalegnn.training.export import check_format, write_predictions

        check_format(path)
        with self._inference("write_predictions"):
            write_predictions(
                Path(path).expanduser(),
                self._predictor,
                self._data,
                self._data.select(nodes, "write_predictions"),
                task=self._task.name,
                class_names=self._data.class_names,
                embeddings=embeddings,
                show=not self._options.quiet,
                writes=self._world.rank == 0,
            )

    def batches(self) -> Iterator[Batch]:
        """One epoch of training batches, for a loop of your own. Each call gives the next epoch.

        With several ranks each gets its share of every step, which may be empty: take the step all the same.
        """
        self._prepare()
        return self._shares(self._feed.steps(self._next_epoch(), share=self._world.share))

    def _shares(self, steps: Iterator[Iterator[Batch]]) -> Iterator[Batch]:
        for step in steps:
            batch = next(step, None) or self._feed.empty_batch()
            with self._world.together("batches", steady=False):
                mass, seeds = self._world.sum([batch._mass, len(batch.seeds)])
            if seeds:
                yield replace(batch, _share=self._world.size * batch._mass / (mass or 1))

    def forward(self, batch: Batch) -> Tensor:
        """The logits of a batch's seeds, [seeds, outputs], with gradients, in the model's current mode.

        With several ranks, the backward pass of their mean loss gives the gradient of the whole step.
        """
        if not isinstance(batch, Batch) or batch._maker is not self._schedule:
            raise OptionError("`forward` takes a batch from this trainer's `batches()`.")

        def compute() -> Tensor:
            if not len(batch.seeds):
                return torch.zeros(0, self._outputs, device=self.device)
            with self._precision.step():
                return self._forward(batch, Stopwatch())

        return self._replica.forward(compute, batch._share) if self._replica and torch.is_grad_enabled() else compute()

    def save(self, path: PathLike) -> None:
        """Write configuration, history and weights to a folder or an object store. Only another run is replaced.

        With several ranks, only rank 0 writes.
        """
        self._save(path, self.result.to_dict() if self.result else None)

    def _save(
        self, path: PathLike, history: dict[str, Any] | None, patience: float = SourceOptions.retry_seconds
    ) -> None:
        if self._world.rank:
            return
        config = self.result.config if self.result else configuration(self, None)
        graph = config["graph"] | {"fingerprint": self._data.fingerprint()}
        graph |= {"class_names": self._data.class_names, "encoding": (self._data.original or self._data).encoding}
        if self._predictor.spreads_labels:
            graph["training_labels"] = LabelSpreading(self._data).fingerprint()
        save_run(path, self.model, config | {"graph": graph}, history, patience)


Trainer.__doc__ = (Trainer.__doc__ or "") + documented(TrainerOptions)
