"""A link model's scores for any pairs, and its best targets for any sources. Nodes are ids within their types."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from scalegnn.checks import whole_number
from scalegnn.datasets.given_links import checked_ends
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.ids import as_array
from scalegnn.inference.export import write_tables
from scalegnn.inference.predictor import Predictor
from scalegnn.progress import Progress
from scalegnn.tasks.links import LinkTask
from scalegnn.tasks.ranking import best_targets
from scalegnn.tasks.scorers import ModelScorer

_ROWS_AT_ONCE = 1 << 19
_MOST_PADDING = 1 << 27  # places in lists that are longer than there are targets


class LinkPredictor:
    """Each call computes the outputs of the nodes that it needs once, and then scores them a chunk at a time."""

    def __init__(self, predictor: Predictor, task: LinkTask, device: torch.device, *, show: bool) -> None:
        self._predictor, self._task, self._device, self._show = predictor, task, device, show
        self._edges, self._graph = task.edges, task.edges.graph
        self._node_types = (None, None) if self._graph.schema is None else task.edges.node_types

    def select_pairs(self, pairs: object, names: object, where: str) -> np.ndarray:
        """Checked ends [P, 2], from [2, P] rows or from two lists of the user's ids."""
        if (pairs is None) == (names is None):
            raise OptionError(f"In a link task, {where} takes pairs: rows as [2, pairs], or ids=(sources, targets).")
        given = pairs if names is None else names
        if not isinstance(given, Sequence | np.ndarray | torch.Tensor) or len(given) != 2:
            shape = list(given.shape) if hasattr(given, "shape") else f"a {type(given).__name__} of another length"
            raise DataError(f"{where}: pairs must have the shape [2, pairs], not {shape}.")
        if names is None and any(as_array(side).ndim != 1 for side in given):
            raise DataError(f"{where}: pairs must have the shape [2, pairs]. One pair is [[source], [target]].")
        sides = [
            self._graph.select(side, where, None, kind) if names is None else self._graph.index_of(side, kind)
            for side, kind in zip(given, self._node_types, strict=True)
        ]
        counts = [as_array(side).size for side in sides]
        if counts[0] != counts[1]:
            raise DataError(f"{where}: there are {counts[0]} sources and {counts[1]} targets.")
        return checked_ends(np.array(sides), self._edges.counts, where)

    def select_sources(self, nodes: object, names: object, where: str) -> np.ndarray:
        chosen = self._graph.select(nodes, where, names, self._node_types[0])
        return np.arange(len(self._edges.sources)) if chosen is None else chosen

    def _scorer(self, sources: np.ndarray, targets: np.ndarray, fanout: Sequence[int] | None) -> ModelScorer:
        is_needed = np.zeros(self._graph.num_nodes, bool)
        is_needed[self._edges.source_rows(sources)] = is_needed[self._edges.target_rows(targets)] = True
        rows = np.flatnonzero(is_needed)
        with torch.no_grad():
            return self._task.scorer(self._predictor.predict(rows, fanout, show=self._show), rows, self._device)

    def pairs(self, ends: np.ndarray, fanout: Sequence[int] | None = None) -> np.ndarray:
        """Float32 [P]."""
        sources, targets = ends.T
        return self._scorer(sources, targets, fanout).pairs(sources, targets)

    def _scorer_of_all(self, sources: np.ndarray) -> ModelScorer:
        return self._scorer(sources, np.arange(len(self._edges.targets) if len(sources) else 0), None)

    def _best(
        self, scorer: ModelScorer, sources: np.ndarray, k: int, new_only: bool
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """As `best_targets`. It passes over the training links, or with `new_only` those of all splits."""
        links, k = self._task.links, min(k, len(self._edges.targets))
        without = list(links.splits) if new_only else ["train"]
        with Progress("Ranking", len(sources), unit="node", show=self._show) as progress:
            for found in best_targets(scorer, links, self._edges, sources, k, without):
                yield found
                progress.advance(len(found[1]))

    def recommend(self, sources: np.ndarray, k: int, *, new_only: bool) -> tuple[np.ndarray, np.ndarray]:
        """Targets and scores, [sources, k] each. Sources may repeat."""
        k, (distinct, places) = whole_number("k", k, 1), np.unique(sources, return_inverse=True)
        if len(sources) * (k - len(self._edges.targets)) > _MOST_PADDING:
            raise OptionError(f"k is {k:,}, and there are only {len(self._edges.targets):,} targets to recommend.")
        scorer = self._scorer_of_all(distinct)
        targets, scores = np.full((len(distinct), k), -1), np.full((len(distinct), k), -np.inf, np.float32)
        for some, their_targets, their_scores in self._best(scorer, distinct, k, new_only):
            width = their_targets.shape[1]
            targets[some, :width], scores[some, :width] = their_targets, their_scores
        return (targets, scores) if np.array_equal(distinct, sources) else (targets[places], scores[places])

    def _write(self, path: Path, chunks: Iterator[dict[str, np.ndarray]]) -> int:
        """Each chunk has the columns "source" and "target", which are written as the user's ids."""
        nodes, rows = [self._graph.nodes_of_type(kind) for kind in self._node_types], 0
        names = [pa.array(np.arange(len(one))) if one.names is None else one.names.typed() for one in nodes]

        def tables() -> Iterator[pa.Table]:
            nonlocal rows
            for columns in chunks:
                rows += len(columns["source"])
                ends = {key: ids.take(columns[key]) for key, ids in zip(("source", "target"), names, strict=True)}
                yield pa.table(columns | ends)

        write_tables(path, tables())
        return rows

    def write(
        self,
        path: Path,
        nodes: object,
        names: object,
        *,
        top: int | None,
        new_only: bool,
        embeddings: bool,
        writes: bool,
    ) -> None:
        """For `Trainer.write_predictions`."""
        if embeddings or (new_only and top is None):
            problem = "`embeddings` is for node labels: call `embed`" if embeddings else "`new_only` goes with `top`"
            raise OptionError(f"{problem}.")
        if top is None:
            self.write_pairs(path, self.select_pairs(nodes, names, "write_predictions"), writes=writes)
        else:
            sources = self.select_sources(nodes, names, "write_predictions")
            self.write_best(path, sources, top, new_only=new_only, writes=writes)

    def write_pairs(self, path: Path, ends: np.ndarray, *, writes: bool) -> int:
        """Returns the rows. Every rank must call it, and one `writes`."""
        columns = {"source": ends[:, 0], "target": ends[:, 1], "score": self.pairs(ends)}
        runs = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, max(1, len(ends)), _ROWS_AT_ONCE))
        return self._write(path, ({key: one[run] for key, one in columns.items()} for run in runs)) if writes else 0

    def write_best(self, path: Path, sources: np.ndarray, k: int, *, new_only: bool, writes: bool) -> int:
        """Like `write_pairs`. A source that is listed twice is written once, and one may have fewer than k rows."""
        k, sources = whole_number("top", k, 1), sources[np.sort(np.unique(sources, return_index=True)[1])]
        scorer = self._scorer_of_all(sources)

        def chunks() -> Iterator[dict[str, np.ndarray]]:
            none = np.empty(0, np.int64)
            if not len(sources):
                yield {"source": none, "target": none, "score": np.empty(0, np.float32), "rank": none}
            for some, targets, scores in self._best(scorer, sources, k, new_only):
                found = places, ranks = np.nonzero(targets >= 0)
                ends = {"source": sources[some][places], "target": targets[found]}
                yield ends | {"score": scores[found], "rank": ranks + 1}

        return self._write(path, chunks()) if writes else 0
