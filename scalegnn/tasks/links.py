"""The task of predicting links: which pairs of nodes have an edge, or what rating it has."""

import copy
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scalegnn.algorithms.recording.calling import Outputs
from scalegnn.algorithms.recording.probes import copy_on_cpu
from scalegnn.checks import unknown
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.link_edges import LinkEdges
from scalegnn.graph.scored_pairs import scored_pairs
from scalegnn.graph.splits import KEYS, PARTS
from scalegnn.options import LINK, TrainerOptions
from scalegnn.tasks.decoders import Cosine
from scalegnn.tasks.link_metrics import OF_RATINGS, SplitMetrics, is_metric, ranks_all_targets
from scalegnn.tasks.link_settings import Negatives, build_decoder, link_settings
from scalegnn.tasks.pair_items import DrawnPairs, PairItems
from scalegnn.tasks.protocol import Baseline, Loss, Metric, Targets
from scalegnn.tasks.scorers import ByTarget, CommonNeighbours, ModelScorer

# Ranking all targets is a default while it takes no more multiply-adds than this: about a minute on two cores for
# a recommender, whose main score it is, and otherwise a fraction of a second.
_RANKING_WORK, _INCIDENTAL_RANKING_WORK = 2e12, 1e10
_RANKING = ("recall@20", "ndcg@20")
# A split's "loss" is that of at most so many of its pairs, taken in chunks of this size.
_LOSS_PAIRS, _LOSS_CHUNK_BYTES = 1 << 15, 16 << 20
# The score that a void negative gets. No loss has a gradient for it.
_VOID = -1e4
# The copies of a step's scores, and of its pairs' rows, that the loss and its gradient hold.
_SCORE_COPIES, _ROW_COPIES = 4, 8


@dataclass(frozen=True, eq=False, kw_only=True)
class PairTargets(Targets):
    """The arrays of `DrawnPairs`, where the model is."""

    sources: Tensor
    targets: Tensor
    negatives: Tensor | None
    negative_sources: Tensor | None
    is_void: Tensor | None


class LinkTask:
    """Its items are the training pairs. The model is an encoder, whose outputs `decoder` turns into scores."""

    name = LINK

    def __init__(
        self,
        graph: GraphData,
        model: nn.Module,
        width: int,
        options: TrainerOptions,
        *,
        loss: Loss | None = None,
        extra_metrics: Mapping[str, Metric] | Sequence[str] | None = None,
    ) -> None:
        assert graph.links is not None
        if loss is not None and not callable(loss):
            raise OptionError(f"`loss` is a name, or a function of (scores, y), not {loss!r}.")
        self._graph, self._width, self._custom_loss = graph, width, loss
        self.links, self.edges = graph.links, LinkEdges.of(graph)
        self.settings = link_settings(graph, model, options, has_own_loss=loss is not None)
        self.decoder = build_decoder(self.links, width, options)
        temperature = None if self.links.is_rated else self.settings.temperature
        self._cosine = None if temperature is None else Cosine(temperature)  # what the loss takes in its place
        self._items: dict[str, PairItems] = {}
        self._metrics_of = cache(lambda split: SplitMetrics(graph, split))
        self._extra_metrics = dict(extra_metrics) if isinstance(extra_metrics, Mapping) else {}
        self.metric_names = self._metric_names(extra_metrics, options.monitor)
        self._baselines = cache(self._baseline)

    def _metric_names(self, asked: object, monitor: str | None) -> tuple[str, ...]:
        names = [asked] if isinstance(asked, str) else asked or []
        if not isinstance(names, Mapping | Sequence) or not all(map(callable, self._extra_metrics.values())):
            raise OptionError("`metrics` is a list of names, or a dict of names and functions of (scores, y).")
        usual = self._usual_metrics()
        for name in (*names, *([monitor] if monitor else [])):
            is_known = isinstance(name, str) and is_metric(name, is_rated=self.links.is_rated)
            if not (is_known or name == "loss" or name in self._extra_metrics):
                raise unknown("metric", name, dict.fromkeys([*usual, *_RANKING, "loss"]))
        return tuple(dict.fromkeys([*names, *usual, *([monitor] if monitor else []), "loss"]))

    def _usual_metrics(self) -> list[str]:
        links, valid = self.links, self.links.splits["valid"]
        if links.is_rated:
            return list(OF_RATINGS)
        cuts: Sequence[int] = (1, 3, 10)
        if valid.negatives is None:  # with fewer negatives than K, Hits@K is 1 for any model
            given = [len(one) - len(links.true_ends(part)) for part, one in links.splits.items() if part != "train"]
            cuts = [k for k in (20, 50, 100) if all(count == 0 or count >= k for count in given)]
        of_pairs = ["rocauc", "mrr", *(f"hits@{k}" for k in cuts)]
        if links.metric:
            return [links.metric, *of_pairs]
        work = len(self.edges.sources) * len(self.edges.targets) * self._pair_work
        if self.edges.is_bipartite and not valid.has_negatives and work <= _RANKING_WORK:
            return [*_RANKING, *of_pairs]
        return [*of_pairs, *(_RANKING if work <= _INCIDENTAL_RANKING_WORK else ())]

    @property
    def _pair_work(self) -> int:
        """The multiply-adds of one score. A decoder that is no product is taken for a layer of the model's width."""
        return self._width if self.decoder.is_product else 4 * self._width**2

    def scoring_work(self, split: str) -> float:
        pairs, work = self.links.splits[split], 0.0
        if any(map(ranks_all_targets, self.metric_names)):
            work = min(2 * len(pairs), len(self.edges.sources)) * len(self.edges.targets) * self._pair_work
        return work + (2 * len(pairs) if pairs.negatives is None else pairs.negatives.size) * self._pair_work

    def loss_bytes(self, items: int) -> int:
        negatives = self.settings.negatives or Negatives(count=0)
        scores = items * (1 + negatives.count)
        rows = items + negatives.count if negatives.are_shared and self.decoder.is_product else scores
        return 4 * (_SCORE_COPIES * scores + _ROW_COPIES * rows * self._width)

    def check(self) -> None:
        self.items("train")
        state = next(iter(self.decoder.state_dict(keep_vars=True).values()), None)
        with torch.no_grad():  # this also gives a lazy decoder its weights
            rows = torch.ones(3, self._width, device=None if state is None else state.device)
            self.decoder.eval()(rows, rows)

    def with_copy_of_decoder(self) -> "LinkTask":
        """For steps that must leave no trace. It is on the CPU."""
        other = copy.copy(self)
        other.decoder = copy_on_cpu(self.decoder)  # type: ignore[assignment]
        return other

    def has(self, split: str) -> bool:
        return len(self.links.splits[split]) > 0 and (split in self._items or len(self.links.true_ends(split)) > 0)

    def items(self, split: str) -> PairItems:
        if not isinstance(split, str) or split not in KEYS:
            raise unknown("split", split, PARTS)
        if (split := KEYS[split]) not in self._items:
            if not self.has(split):
                raise DataError(
                    f"The {split} split of {self._graph.name} has no link. Split the graph as you want it scored, with "
                    'sg.load(..., task="link"), and pass that.'
                )
            negatives = self.settings.negatives
            if negatives is None and not (self.links.is_rated or self.links.splits[split].has_negatives):
                negatives = Negatives(count=1)
            self._items[split] = PairItems(self.links, self.edges, split, negatives, hides=self.settings.excludes_edges)
        return self._items[split]

    def targets(self, items: Sized, weights: np.ndarray | None, place: Callable[[np.ndarray], Tensor]) -> PairTargets:
        if not isinstance(items, DrawnPairs):  # a rank's share of a step may be empty
            none = np.empty(0, np.int64)
            items = DrawnPairs(seeds=none, sources=none, targets=none, values=np.empty(0, np.float32))
        return PairTargets(
            y=place(items.values),
            total_weight=len(items),
            sources=place(items.sources),
            targets=place(items.targets),
            negatives=None if items.negatives is None else place(items.negatives),
            negative_sources=None if items.negative_sources is None else place(items.negative_sources),
            is_void=None if items.is_void is None else place(items.is_void),
        )

    def _scores(self, out: Tensor, pairs: PairTargets) -> tuple[Tensor, Tensor | None]:
        """Those of the items, [n], and of their negatives, [n, K]."""
        decoder, negatives = self._cosine or self.decoder, pairs.negatives
        scores = decoder.of_rows(out, pairs.sources, pairs.targets)
        if negatives is None:
            return scores, None
        if pairs.negative_sources is None:
            return scores, decoder.all_pairs(out.index_select(0, pairs.sources), out.index_select(0, negatives))
        theirs = decoder.of_rows(out, pairs.negative_sources.reshape(-1), negatives.reshape(-1)).view(negatives.shape)
        return scores, theirs if pairs.is_void is None else theirs.masked_fill(pairs.is_void, _VOID)

    def listed_scores(self, out: Tensor, pairs: Targets) -> Tensor:
        """The items' scores, and then those of their negatives, in one list."""
        assert isinstance(pairs, PairTargets)
        scores, theirs = self._scores(out, pairs)
        return scores if theirs is None else torch.cat([scores, theirs.reshape(-1)])

    def listed_pairs(self, items: Sized) -> np.ndarray:
        """The ids [2, P] of the pairs that `listed_scores` scores."""
        if not isinstance(items, DrawnPairs):
            return np.empty((2, 0), np.int64)
        ends = np.stack([items.sources, items.targets])
        if items.negatives is not None:
            sources = items.sources[:, None] if items.negative_sources is None else items.negative_sources
            others = np.stack(np.broadcast_arrays(sources, items.negatives))
            ends = np.concatenate([ends, others.reshape(2, -1)], axis=1)
        return self._graph.to_ids(items.seeds)[ends] - [[self.edges.sources.start], [self.edges.targets.start]]

    def listed_labels(self, pairs: Targets) -> Tensor:
        assert isinstance(pairs, PairTargets)
        return F.pad(pairs.y, (0, 0 if pairs.negatives is None else len(pairs.y) * pairs.negatives.shape[-1]))

    def loss(self, out: Tensor, targets: Targets, returns: Outputs) -> Tensor:
        self.decoder.train()
        return self._loss(returns.prediction(out), targets)

    def _loss(self, out: Tensor, pairs: Targets) -> Tensor:
        assert isinstance(pairs, PairTargets)
        if self._custom_loss is not None:
            loss = self._custom_loss(self.listed_scores(out, pairs), self.listed_labels(pairs))
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise OptionError("`loss` must return the batch's mean, as a tensor with one element.")
            return loss
        (scores, theirs), name = self._scores(out, pairs), self.settings.loss
        if theirs is None:
            return (F.mse_loss if name == "mse" else F.binary_cross_entropy_with_logits)(scores, pairs.y)
        if name == "bpr":
            return F.softplus(theirs - scores[:, None]).mean()
        if name == "softmax":
            return -torch.cat([scores[:, None], theirs], dim=1).log_softmax(1)[:, 0].mean()
        return (F.softplus(-scores).mean() + F.softplus(theirs).mean()) / 2  # links weigh as much as all negatives

    def scorer(self, out: np.ndarray, nodes: np.ndarray, device: torch.device) -> ModelScorer:
        """From the model's outputs for the sorted rows `nodes`."""
        return ModelScorer(out, nodes, self._width, self.edges, self.decoder, device)

    def score(self, out: np.ndarray, split: str, device: torch.device, returns: Outputs) -> dict[str, float]:
        scorer, split = self.scorer(out, self.edges.rows, device), KEYS[split]
        names = [name for name in self.metric_names if name != "loss" and name not in self._extra_metrics]
        of_split = self._metrics_of(split)
        scores = of_split.of_pairs(scorer, [name for name in names if not ranks_all_targets(name)])
        scores |= of_split.of_rankings(scorer, list(filter(ranks_all_targets, names)))
        scores["loss"] = self._split_loss(scorer, split, device)
        if self._extra_metrics:
            pairs = scored_pairs(self._graph, split)
            listed = torch.from_numpy(scorer.pairs(*pairs.ends.T)), torch.tensor(pairs.values)
        for name, metric in self._extra_metrics.items():
            try:
                scores[name] = float(metric(*listed))
            except (TypeError, ValueError, RuntimeError) as error:
                raise OptionError(f"The metric {name!r} must return one number: {error}") from error
        return {name: scores[name] for name in self.metric_names}

    def _split_loss(self, scorer: ModelScorer, split: str, device: torch.device) -> float:
        """The loss of training, with the same negatives every time."""
        items, total = self.items(split), 0.0
        chosen = items.in_order(np.random.default_rng(0))[:_LOSS_PAIRS]
        step = max(1, len(chosen) * _LOSS_CHUNK_BYTES // self.loss_bytes(len(chosen)))
        self.decoder.eval()
        for start in range(0, len(chosen), step):
            seeds, drawn = items.draw(chosen[start : start + step], 0)
            pairs = self.targets(drawn, None, lambda array: torch.tensor(array).to(device))
            total += len(drawn) * float(self._loss(scorer.outputs_of(seeds), pairs))
        return total / len(chosen)

    def baseline(self, split: str, metric: str) -> Baseline | None:
        return self._baselines(split, metric)

    def _baseline(self, split: str, metric: str) -> Baseline | None:
        links, edges, of_split = self.links, self.edges, self._metrics_of(split)
        if metric in self._extra_metrics or metric == "loss":
            return None
        if ranks_all_targets(metric):
            return Baseline("popularity", of_split.of_rankings(ByTarget.popularity(links, edges), [metric])[metric])
        if links.is_rated:
            return Baseline("mean rating", of_split.of_pairs(ByTarget.mean_rating(links, edges), [metric])[metric])
        if edges.is_bipartite:
            return Baseline("popularity", of_split.of_pairs(ByTarget.popularity(links, edges), [metric])[metric])
        return Baseline("common neighbours", of_split.of_pairs(CommonNeighbours(edges), [metric])[metric])
