"""Scores of a link task's split. ROC AUC, MRR and Hits@K are those of ogb's Evaluator."""

import math
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from scalegnn.graph.data import GraphData
from scalegnn.graph.link_edges import LinkEdges, is_among, pair_keys
from scalegnn.graph.scored_pairs import given_or_drawn_negatives
from scalegnn.graph.splits import PARTS
from scalegnn.tasks import metrics
from scalegnn.tasks.ranking import best_targets
from scalegnn.tasks.scorers import PairScorer, Scorer

OF_RATINGS = ("rmse", "mae", "r2")
_OF_PAIRS, _OF_RANKINGS = re.compile(r"rocauc|mrr|hits@[1-9]\d{0,8}"), re.compile(r"(recall|ndcg)@[1-9]\d{0,8}")
_CHUNK_PAIRS = 1 << 19


def ranks_all_targets(name: str) -> bool:
    return _OF_RANKINGS.fullmatch(name) is not None


def is_metric(name: str, *, is_rated: bool) -> bool:
    return ranks_all_targets(name) or (name in OF_RATINGS if is_rated else _OF_PAIRS.fullmatch(name) is not None)


def _k_of(name: str) -> int:
    return int(name.partition("@")[2])


def _count_below(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each value, how many of `ordered` are lower. An equal one counts half."""
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2


class SplitMetrics:
    def __init__(self, graph: GraphData, split: str) -> None:
        assert graph.links is not None
        self._graph, self._links, self._split, self._edges = graph, graph.links, split, LinkEdges.of(graph)
        self._pairs = graph.links.splits[split]

    @cached_property
    def negatives(self) -> np.ndarray:
        return given_or_drawn_negatives(self._graph, self._split)

    def of_pairs(self, scorer: PairScorer, names: Sequence[str]) -> dict[str, float]:
        if not names:
            return {}
        scores = scorer.pairs(*self._links.true_ends(self._split).T)
        if self._links.is_rated:
            assert self._pairs.values is not None
            found = metrics.regression(scores[:, None], self._pairs.values[:, None])
        elif not len(scores) or np.isnan(scores).any():
            found = {}
        elif self._pairs.negatives is None:
            found = _against_shared(scores, scorer.pairs(*self.negatives.T), names)
        else:
            found = self._against_own(scorer, scores, self._pairs.negatives, names)
        return {name: found.get(name, math.nan) for name in names}

    def _against_own(
        self, scorer: PairScorer, scores: np.ndarray, negatives: np.ndarray, names: Sequence[str]
    ) -> dict[str, float]:
        """Each link is ranked among its own negatives, which may be many gigabytes of scores."""
        ranks, ordered, lost, count = np.empty(len(scores)), np.sort(scores), 0.0, negatives.shape[1]
        step = max(1, _CHUNK_PAIRS // max(1, count))
        for some in (slice(start, start + step) for start in range(0, len(scores), step)):
            theirs = scorer.pairs(self._pairs.ends[some, 0].repeat(count), negatives[some].reshape(-1))
            lost += _count_below(ordered, theirs).sum()
            theirs, own = theirs.reshape(len(scores[some]), count), scores[some, None]
            ranks[some] = 1 + ((theirs > own).sum(1) + (theirs >= own).sum(1)) / 2
        hits = {name: float((ranks <= _k_of(name)).mean()) for name in names if name.startswith("hits@")}
        return hits | {"rocauc": 1 - lost / max(1, len(scores) * negatives.size), "mrr": float((1 / ranks).mean())}

    @cached_property
    def _relevant(self) -> np.ndarray:
        """source << 32 | target for each of the split's links, sorted and distinct."""
        ends = self._links.true_ends(self._split)
        ends = np.concatenate([ends, ends[:, ::-1]]) if self._links.is_symmetric else ends
        return np.unique(pair_keys(ends[:, 0], ends[:, 1], is_bipartite=True))

    def of_rankings(self, scorer: Scorer, names: Sequence[str]) -> dict[str, float]:
        """Means over the sources that have a link in this split. Links of the earlier splits are not ranked."""
        if not names:
            return {}
        sources, counts = np.unique(self._relevant >> 32, return_counts=True)
        k, sums = min(max(map(_k_of, names)), len(self._edges.targets)), dict.fromkeys(names, 0.0)
        gains, earlier = 1 / np.log2(np.arange(k) + 2), PARTS[: PARTS.index(self._split)]
        for some, targets, _ in best_targets(scorer, self._links, self._edges, sources, k, earlier):
            hits = is_among((sources[some, None] << 32 | targets).reshape(-1), self._relevant).reshape(targets.shape)
            for name in names:
                cut = min(k, _k_of(name))
                if name.startswith("recall"):
                    sums[name] += (hits[:, :cut].sum(1) / counts[some]).sum()
                else:
                    ideal = gains.cumsum()[np.minimum(counts[some], cut) - 1]
                    sums[name] += (hits[:, :cut] @ gains[:cut] / ideal).sum()
        return {name: float(total) / len(sources) if len(sources) else math.nan for name, total in sums.items()}


def _against_shared(scores: np.ndarray, negatives: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Every link is ranked against the same negatives. A tie counts half for the rank, and is no hit."""
    if not len(negatives) or np.isnan(negatives).any():
        return {}
    negatives = np.sort(negatives)
    beaten = _count_below(negatives, np.sort(scores))
    found = {"rocauc": float(beaten.mean()) / len(negatives), "mrr": float((1 / (1 + len(negatives) - beaten)).mean())}
    for name in names:
        if name.startswith("hits@"):
            found[name] = 1.0 if len(negatives) < _k_of(name) else float((scores > negatives[-_k_of(name)]).mean())
    return found
