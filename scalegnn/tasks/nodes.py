"""The task of predicting node labels: classes, several labels a node, or numbers."""

import copy
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scalegnn.algorithms.recording.calling import Outputs
from scalegnn.checks import unknown
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.items import NodeItems
from scalegnn.graph.splits import KEYS, PARTS
from scalegnn.progress import warn
from scalegnn.tasks import metrics
from scalegnn.tasks.classes import ClassScores, of_classes, of_targets
from scalegnn.tasks.protocol import Loss, Metric, Targets
from scalegnn.tasks.scaling import TargetScale

# Each task's scoring function, and the names that are reported unasked. The first picks the best epoch.
_METRICS = {
    "multiclass": (metrics.multiclass, ("accuracy",)),
    "binary": (metrics.binary, ("rocauc", "accuracy")),
    "multilabel": (metrics.multilabel, ("rocauc", "f1")),
    "regression": (metrics.regression, ("r2", "rmse", "mae")),
}
_LABELS_AT_ONCE = 1 << 20


def probabilities(task: str, out: Tensor) -> Tensor:
    """[nodes, classes] probabilities from logits; in regression, the values themselves."""
    if task == "regression":
        return out
    if task == "multilabel":
        return out.sigmoid()
    return torch.cat([(-out).sigmoid(), out.sigmoid()], dim=1) if out.shape[1] == 1 else out.softmax(1)


def _mean_where_known(each: Tensor, y: Tensor, targets: Targets) -> Tensor:
    each = each if targets.weights is None else each * targets.weights[:, None]
    return each.masked_fill(y.isnan(), 0).sum() / (targets.total_weight or 1)


class NodeTask:
    """Its items are the labelled nodes. Missing targets of a node that has others are masked."""

    def __init__(
        self,
        graph: GraphData,
        outputs: int,
        *,
        class_weights: str | Sequence[float] | None = None,
        loss: Loss | None = None,
        extra_metrics: Mapping[str, Metric] | None = None,
        monitor: str | None = None,
    ) -> None:
        assert graph.labels is not None
        if loss is not None and not callable(loss):
            raise OptionError(f"`loss` is a function of (out, y), not {loss!r}.")
        if not isinstance(extra_metrics, Mapping | None) or not all(map(callable, (extra_metrics or {}).values())):
            raise OptionError("`metrics` is a dict of names and functions of (out, y).")
        labels = self._labels = graph.labels
        self._graph, self._outputs, self._custom_loss = graph, outputs, loss
        self._extra_metrics, self._asked_weights = dict(extra_metrics or {}), class_weights
        self._items: dict[str, NodeItems] = {}
        self._placed_weights: dict[torch.device, Tensor] = {}
        self._scale: TargetScale | None = None
        self.name = labels.task
        # More classes than the labels have are harmless; a custom loss may read the outputs any way it likes.
        spare_classes = self.name == "multiclass" and outputs > labels.width
        self._standard = outputs == labels.width or spare_classes or (self.name == "binary" and outputs == 1)
        usual: tuple[str, ...] = _METRICS[self.name][1] if self._standard else ()
        if monitor == "macro_f1" and self.predicts_classes:
            usual = (*usual, monitor)
        self.metric_names = tuple(dict.fromkeys([*self._extra_metrics, *usual, "loss"]))

    def with_scale(self, scale: TargetScale | None) -> "NodeTask":
        """The same for a model whose outputs are scaled targets. Losses and scores stay in the user's units."""
        task = copy.copy(self)
        task._scale = scale
        return task

    def check(self) -> None:
        labels = self._labels
        if not self._standard and self._custom_loss is None:
            raise OptionError(
                f"The model has {self._outputs} outputs, and this {self.name} task needs {labels.width}. "
                "Set out_channels=graph.num_classes."
            )
        seeds = self.items("train").nodes
        if labels.has_classes and not self._graph.coarsening and np.ptp(classes := labels.read(seeds)) == 0:
            warn(
                f"All labelled training nodes have class {classes[0]}, so scores will mean little. "
                "Note that -1 means no label: if it is a class, renumber the classes from 0."
            )
        _ = self.class_weights

    def scoring_work(self, split: str) -> float:
        return 0

    def loss_bytes(self, items: int) -> int:
        return 0

    def baseline(self, split: str, metric: str) -> None:
        return None

    def has(self, split: str) -> bool:
        return split in self._items or len(self._labels.labelled(self._graph.splits[0][split])) > 0

    def items(self, split: str) -> NodeItems:
        if not isinstance(split, str) or split not in KEYS:
            raise unknown("split", split, PARTS)
        if (split := KEYS[split]) not in self._items:
            nodes = self._graph.splits[0][split]
            if not len(labelled := np.sort(self._labels.labelled(nodes))):
                problem = f"has {len(nodes)} nodes, none with a label" if len(nodes) else "is empty"
                raise DataError(f"The {split} split of {self._graph.name} {problem}.")
            self._items[split] = NodeItems(self._graph, labelled)
        return self._items[split]

    def targets(self, items: Sized, weights: np.ndarray | None, place: Callable[[np.ndarray], Tensor]) -> Targets:
        assert isinstance(items, np.ndarray)
        y, distributions = self._labels.read(items), None
        if (coarsening := self._graph.coarsening) is not None and self._custom_loss is None:
            # A coarse node counts for as many training nodes as it holds, and has all their labels.
            ids = self._graph.to_ids(items)
            counts = (coarsening.label_counts[ids] / self._usual_count).astype(np.float32)
            weights = counts if weights is None else weights * counts
            distributions = place(coarsening.label_distribution[ids])
        return Targets(
            y=place(y),
            total_weight=self._total_weight(y),
            weights=None if weights is None else place(weights),
            distributions=distributions,
        )

    @cached_property
    def _usual_count(self) -> float:
        assert self._graph.coarsening is not None
        return float(self._graph.coarsening.label_counts[self._graph.to_ids(self.items("train").nodes)].mean())

    @cached_property
    def class_weights(self) -> Tensor | None:
        if (given := self._asked_weights) is None:
            return None
        if self.name == "regression" or self._custom_loss is not None:
            raise OptionError("class_weights goes with the built-in classification losses only. Leave it out.")
        width, seeds = self._labels.width, self.items("train").nodes
        if not isinstance(given, str):
            if len(given) != width:
                raise OptionError(f"There are {len(given)} class weights for {width} classes.")
            weights = np.array(given)
        elif self.name == "multilabel":  # the weight of each target's positives
            weights = np.maximum(self._counted(lambda means: 1 - means), 1) / np.maximum(self._counted(np.asarray), 1)
        else:
            is_coarse = self._graph.coarsening is not None
            counts = self._counted(np.asarray) if is_coarse else np.bincount(self._labels.read(seeds), minlength=width)
            weights = np.where(counts, counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1), 1)
        return F.pad(torch.tensor(weights, dtype=torch.float32), (0, max(0, self._outputs - width)))

    def _counted(self, what: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The sum over the training nodes of `what` of their rows of labels. A coarse node counts for its members."""
        seeds, pooled, total = self.items("train").nodes, self._graph.coarsening, np.zeros(self._labels.width)
        for some in np.array_split(seeds, 1 + len(seeds) * len(total) // _LABELS_AT_ONCE):
            ids = self._graph.to_ids(some)
            means = pooled.label_distribution[ids] if pooled else self._labels.read(some)
            total += (pooled.label_counts[ids] if pooled else np.ones(len(ids))) @ np.nan_to_num(what(means))
        return total

    def _weights_on(self, device: torch.device) -> Tensor | None:
        if self.class_weights is not None and device not in self._placed_weights:
            self._placed_weights[device] = self.class_weights.to(device)
        return self._placed_weights.get(device)

    def _total_weight(self, y: np.ndarray) -> float:
        if self._custom_loss is not None:
            return len(y)
        if not self._labels.has_classes:
            return int(np.count_nonzero(~np.isnan(y)))
        return len(y) if self.class_weights is None else float(self.class_weights[torch.from_numpy(y)].sum())

    def _in_user_units(self, out: Tensor) -> Tensor:
        return out if self._scale is None else self._scale.to_user_units(out)

    def _scores(self, out: Tensor, returns: Outputs) -> Tensor:
        """Logits, even of a model that ends with a softmax or a sigmoid; or in regression, the values."""
        if self.name == "regression":
            return self._in_user_units(returns.prediction(out))
        return returns.logits(out, independent=self.name == "multilabel")

    def loss(self, out: Tensor, targets: Targets, returns: Outputs) -> Tensor:
        y = targets.y if targets.distributions is None else targets.distributions
        if self._custom_loss is not None:
            loss = self._custom_loss(returns.unpacked(self._in_user_units(out)), y)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise OptionError("`loss` must return the batch's mean, as a tensor with one element.")
            return loss
        if self.name == "regression":
            return self._squared_error(returns.prediction(out), y, targets)
        out, class_weights, weights = self._scores(out, returns), self._weights_on(out.device), targets.weights
        if self._labels.has_classes:
            logits = out if out.shape[1] > 1 else F.pad(out, (1, 0))
            y = F.pad(y, (0, logits.shape[1] - y.shape[1])) if y.dim() == 2 else y
            each = F.cross_entropy(logits, y, class_weights, reduction="none")
            return (each if weights is None else each * weights).sum() / (targets.total_weight or 1)
        each = F.binary_cross_entropy_with_logits(out, y.nan_to_num(), pos_weight=class_weights, reduction="none")
        return _mean_where_known(each, y, targets)

    def _squared_error(self, out: Tensor, y: Tensor, targets: Targets) -> Tensor:
        """Its value is in the user's units, and its gradient is that of the error in the model's."""
        if self._scale is None:
            return _mean_where_known((out - y.nan_to_num()) ** 2, y, targets)
        scaled = _mean_where_known((out - self._scale.to_model_units(y).nan_to_num()) ** 2, y, targets)
        reported = _mean_where_known((self._scale.to_user_units(out.detach()) - y.nan_to_num()) ** 2, y, targets)
        return reported + (scaled - scaled.detach())

    @cached_property
    def _validation_labels(self) -> np.ndarray:
        return self._labels.read(self.items("valid").nodes)

    def score(self, out: np.ndarray, split: str, device: torch.device, returns: Outputs) -> dict[str, float]:
        y = self._validation_labels if split == "valid" else self._labels.read(self.items(split).nodes)
        where = device if self._custom_loss else "cpu"  # it may hold tensors of its own there
        loss_sum = total_weight = 0.0
        for rows in metrics.chunks(out):
            targets = Targets(y=torch.tensor(y[rows], device=where), total_weight=self._total_weight(y[rows]))
            loss_sum += targets.total_weight * float(self.loss(torch.from_numpy(out[rows]).to(where), targets, returns))
            total_weight += targets.total_weight
        scores = (
            _METRICS[self.name][0](self._scores(torch.from_numpy(out), returns).numpy(), y) if self._standard else {}
        )
        scores |= {"loss": loss_sum / (total_weight or 1)}
        for name, metric in self._extra_metrics.items():
            value = metric(self._in_user_units(returns.prediction(torch.from_numpy(out))), torch.tensor(y))
            try:
                scores[name] = float(value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise OptionError(f"The metric {name!r} must return one number: {error}") from error
        return {name: scores[name] for name in self.metric_names}

    @property
    def predicts_classes(self) -> bool:
        return self._standard and self.name != "regression"

    def by_class(self, out: np.ndarray, split: str, returns: Outputs) -> ClassScores:
        y, names = self._labels.read(self.items(split).nodes), self._graph.class_names or ()
        logits = self._scores(torch.from_numpy(out), returns).numpy()
        if self.name == "multilabel":
            return of_targets(logits > 0, y, names, split)
        predicted = metrics.predicted_classes(logits)
        return of_classes(predicted, y, max(self._labels.width, int(predicted.max()) + 1), names, split)
