"""A task owns its seeds, loss and metrics."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scalegnn.checks import unknown
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.splits import KEYS, PARTS
from scalegnn.progress import warn
from scalegnn.training import metrics

Loss = Callable[[Tensor, Tensor], Tensor]
Metric = Callable[[Tensor, Tensor], float | Tensor]

# Each task's scoring function, and the names that it returns. The first picks the best epoch.
_METRICS = {
    "multiclass": (metrics.multiclass, ("accuracy",)),
    "binary": (metrics.binary, ("rocauc", "accuracy")),
    "multilabel": (metrics.multilabel, ("rocauc", "f1")),
    "regression": (metrics.regression, ("r2", "rmse", "mae")),
}
LOWER_IS_BETTER = ("loss", "rmse", "mae")


def probabilities(task: str, out: Tensor) -> Tensor:
    """[nodes, classes] probabilities from logits; in regression, the values themselves."""
    if task == "regression":
        return out
    if task == "multilabel":
        return out.sigmoid()
    return torch.cat([(-out).sigmoid(), out.sigmoid()], dim=1) if out.shape[1] == 1 else out.softmax(1)


class NodeTask:
    """Predicting node labels. Nodes without one are never seeds, and missing targets are masked."""

    def __init__(
        self,
        graph: GraphData,
        outputs: int,
        *,
        class_weights: str | Sequence[float] | None,
        loss: Loss | None,
        extra_metrics: Mapping[str, Metric] | None,
        device: torch.device,
    ) -> None:
        assert graph.labels is not None
        labels = self._labels = graph.labels
        self._graph, self._split, self._custom_loss = graph, graph.splits[0], loss
        if loss is not None and not callable(loss):
            raise OptionError(f"`loss` is a function of (out, y), not {loss!r}.")
        if not isinstance(extra_metrics, Mapping | None) or not all(map(callable, (extra_metrics or {}).values())):
            raise OptionError("`metrics` is a dict of names and functions of (out, y).")
        self._extra_metrics = dict(extra_metrics or {})
        self.name = labels.task
        self.metric_names = tuple(dict.fromkeys([*self._extra_metrics, *_METRICS[self.name][1], "loss"]))
        # More classes than the labels have are harmless; a custom loss may read the outputs any way it likes.
        spare_classes = self.name == "multiclass" and outputs > labels.width
        self._standard = outputs == labels.width or spare_classes or (self.name == "binary" and outputs == 1)
        if not self._standard:
            if loss is None:
                raise OptionError(
                    f"The model has {outputs} outputs, and this {self.name} task needs {labels.width}. "
                    "Set out_channels=graph.num_classes."
                )
            self.metric_names = (*self._extra_metrics, "loss")
        self.training_seeds = self.seeds("train")
        if labels.has_classes and not graph.coarsening and np.ptp(classes := labels.read(self.training_seeds)) == 0:
            warn(
                f"All labelled training nodes have class {classes[0]}, so scores will mean little. "
                "Note that -1 means no label: if it is a class, renumber the classes from 0."
            )
        self._weights = (
            None if class_weights is None else self._class_weights(class_weights, max(outputs, labels.width))
        )
        self._device_weights = None if self._weights is None else self._weights.to(device)
        self._device = device

    def has(self, part: str) -> bool:
        return len(self._labels.labelled(self._split[part])) > 0

    def seeds(self, part: str) -> np.ndarray:
        """The labelled nodes of a split, sorted."""
        if not isinstance(part, str) or part not in KEYS:
            raise unknown("split", part, PARTS)
        nodes = self._split[KEYS[part]]
        if not len(seeds := np.sort(self._labels.labelled(nodes))):
            problem = f"has {len(nodes)} nodes, none with a label" if len(nodes) else "is empty"
            raise DataError(f"The {KEYS[part]} split of {self._graph.name} {problem}.")
        return seeds

    def targets(self, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(self._labels.read(nodes))

    def pooled(self, nodes: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
        """On a coarse graph: the nodes' label distributions, and their training nodes over the mean of those."""
        if (coarsening := self._graph.coarsening) is None or self._custom_loss is not None:
            return None, None
        ids = self._graph.to_ids(nodes)
        return coarsening.label_distribution[ids], (coarsening.label_counts[ids] / self._usual_count).astype(np.float32)

    @cached_property
    def _usual_count(self) -> float:
        assert self._graph.coarsening is not None
        return float(self._graph.coarsening.label_counts[self._graph.to_ids(self.training_seeds)].mean())

    def _class_weights(self, given: str | Sequence[float], outputs: int) -> Tensor:
        if self.name == "regression" or self._custom_loss is not None:
            raise OptionError("class_weights goes with the built-in classification losses only. Leave it out.")
        width, y = self._labels.width, self._labels.read(self.training_seeds)
        pooled, ids = self._graph.coarsening, self._graph.to_ids(self.training_seeds)
        nodes, means = (pooled.label_counts[ids], pooled.label_distribution[ids]) if pooled else (np.ones(len(y)), y)
        if not isinstance(given, str):
            if len(given) != width:
                raise OptionError(f"There are {len(given)} class weights for {width} classes.")
            weights = np.array(given)
        elif self.name == "multilabel":  # the weight of each target's positives
            weights = np.maximum(nodes @ np.nan_to_num(1 - means), 1) / np.maximum(nodes @ np.nan_to_num(means), 1)
        else:
            counts = nodes @ means if pooled else np.bincount(y, minlength=width)
            weights = np.where(counts, nodes.sum() / np.count_nonzero(counts) / np.maximum(counts, 1), 1)
        return F.pad(torch.tensor(weights, dtype=torch.float32), (0, outputs - width))

    def mass(self, y: Tensor) -> float:
        """What the loss of these targets is a mean over, so that parts of a batch can be combined."""
        if self._custom_loss is not None:
            return len(y)
        if not self._labels.has_classes:
            return int((~y.isnan()).sum())
        return len(y) if self._weights is None else float(self._weights[y].sum())

    def loss(self, out: Tensor, y: Tensor, weight: Tensor | None, mass: float) -> Tensor:
        """The mean loss of [n, outputs] against the targets of n seeds, each multiplied by its `weight`."""
        weights = self._weights if out.is_cpu else self._device_weights
        if self._custom_loss is not None:
            loss = self._custom_loss(out, y)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise OptionError("`loss` must return the batch's mean, as a tensor with one element.")
            return loss
        if self._labels.has_classes:
            logits = out if out.shape[1] > 1 else F.pad(out, (1, 0))
            y = F.pad(y, (0, logits.shape[1] - y.shape[1])) if y.dim() == 2 else y
            each = F.cross_entropy(logits, y, weights, reduction="none")
            return (each if weight is None else each * weight).sum() / (mass or 1)
        if self.name == "regression":
            each = (out - y.nan_to_num()) ** 2
        else:
            each = F.binary_cross_entropy_with_logits(out, y.nan_to_num(), pos_weight=weights, reduction="none")
        return (each if weight is None else each * weight[:, None]).masked_fill(y.isnan(), 0).sum() / (mass or 1)

    def score(self, out: np.ndarray, y: Tensor) -> dict[str, float]:
        logits = torch.from_numpy(out)
        total = mass = 0.0
        for rows in metrics.chunks(out):
            part = self.mass(y[rows])
            where = self._device if self._custom_loss else "cpu"  # it may hold tensors of its own there
            loss = self.loss(logits[rows].to(where), y[rows].to(where), None, part)
            total, mass = total + part * float(loss), mass + part
        scores = _METRICS[self.name][0](out, y.numpy()) if self._standard else {}
        scores |= {"loss": total / (mass or 1)}
        for name, metric in self._extra_metrics.items():
            value = metric(logits, y)
            try:
                scores[name] = float(value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise OptionError(f"The metric {name!r} must return one number: {error}") from error
        return {name: scores[name] for name in self.metric_names}
