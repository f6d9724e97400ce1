"""A link task from a table of edges: its rows are split, and only those for training become the graph's edges."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from scalegnn.datasets.annotation import is_index
from scalegnn.datasets.link_graphs import check_trainable
from scalegnn.datasets.link_splits import TRAIN, Splitter, are_ratings
from scalegnn.datasets.tables import splits
from scalegnn.datasets.tables.cells import Cells, is_text
from scalegnn.datasets.tables.column_names import folded
from scalegnn.datasets.tables.column_options import missing_of
from scalegnn.datasets.tables.edge_import import EdgeImport
from scalegnn.datasets.tables.edges import Edges
from scalegnn.datasets.tables.encoders import holds_numbers
from scalegnn.datasets.tables.nodes import NodeTable
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.link_edges import is_among
from scalegnn.graph.links import Links, Pairs
from scalegnn.graph.schema import Relation
from scalegnn.options import DEFAULT_HOLDOUT, SourceOptions, TableOptions

# The place of a node's first training edge, if it has none.
NEVER = np.iinfo(np.int64).max
_Renamed = tuple[np.ndarray | None, np.ndarray | None]


class TableLinks:
    """Call `read` once the edges are read, and `divide` once the nodes are numbered. It holds all rows in memory."""

    def __init__(self, options: TableOptions, loading: SourceOptions) -> None:
        split, self._options, self._holdout = loading.split, options, loading.holdout
        self._seed = options.seed
        if is_index(split):
            self._seed, split = int(split), None
        if not isinstance(split, str | None) or not isinstance(options.label, str | int | None):
            raise OptionError("In a link task, `split` and `label` each name one column of the edges.")
        if split is not None and loading.time is not None:
            raise OptionError("Give `split` or `time`, and not both.")
        named = {"split": split, "time": loading.time, "label": options.label}
        self.columns = {role: name for role, name in named.items() if name is not None}

    def read(self, job: EdgeImport, folder: Path, *, is_bipartite: bool) -> None:
        self._job, cells = job, self._cells(job, folder)
        ends, rows = job.edges.listed()
        values = _numbers(cells["label"], self._options.decimal)[rows].astype(np.float32) if "label" in cells else None
        self._pairs, self._parts, self._is_given = Pairs(ends, values), None, "split" in cells
        self._splitter = Splitter(
            is_bipartite=is_bipartite, is_rated=are_ratings(values), holdout=self._holdout, seed=self._seed
        )
        valid, test = self._holdout or DEFAULT_HOLDOUT
        if "split" in cells:
            self._parts, how = splits.parts_in(cells["split"])[rows], f"by the column {cells['split'].name!r}"
            if blank := int((self._parts < 0).sum()):
                job.summary.notes.append(f"{blank:,} edges have no split, and are left out")
        elif "time" in cells:
            times = _times(cells["time"], self._options.decimal)[rows]
            self._parts = self._splitter.by_time(times, job.source.table.name)
            how = f"by time, the latest {test:.0%} for testing and the {valid:.0%} before them for validation"
        else:
            how = f"at random (seed {self._seed}), {valid:.0%} for validation and {test:.0%} for testing"
        job.summary.notes.append(f"the links are split {how}")
        if values is not None:
            meaning = "ratings to predict" if self._splitter.is_rated else "1 for a link, and 0 for a pair that is none"
            job.summary.notes.append(f"the column {cells['label'].name!r} holds {meaning}")
        if not is_bipartite and len(ends) > 2 and not np.isin(ends[:, 0], ends[:, 1], kind="table").any():
            problem = "no id is in both of its columns, so they may be two sets of nodes, such as users and items"
            remedy = "Import it with --bipartite, so that only items are recommended."
            job.summary.warn([f"{job.source.table.name}: {problem}. {remedy}"])

    def _cells(self, job: EdgeImport, folder: Path) -> dict[str, Cells]:
        """A column that is called split is taken for one, as it is among the nodes, if it says train or test."""
        source, options, columns = job.source, self._options, dict(job.source.link_columns)
        called_split = [k for k, name in enumerate(source.table.names) if folded(name) == "split"]
        if is_guess := bool(called_split) and not columns.keys() & {"split", "time"}:
            columns["split"] = called_split[0]
        if not columns:
            return {}
        wanted = list(dict.fromkeys([*source.columns[:2], *columns.values()]))  # so the same rows are passed over
        table = NodeTable(source.table, 0, missing_of(options), folder, show=not options.quiet, columns=wanted)
        cells = {role: table.cells(wanted.index(column)) for role, column in columns.items()}
        if is_guess and not splits.is_split_column(cells["split"]):
            del cells["split"]
        return cells

    def _is_message(self, parts: np.ndarray) -> np.ndarray:
        values = self._pairs.values
        return (parts == TRAIN) & (True if values is None or self._splitter.is_rated else values > 0)

    def first_uses(self, ends: list[int], count: int) -> np.ndarray | None:
        """For each node at those `ends`, where training first meets it. None if the user has not chosen the split."""
        if self._parts is None:
            return None
        nodes, firsts = self._pairs.ends[self._parts == TRAIN][:, ends].reshape(-1), np.full(count, NEVER)
        np.minimum.at(firsts, nodes, np.arange(len(nodes)))
        return firsts

    def divide(self, renamed: _Renamed, trained_targets: int | None, relation: Relation | None = None) -> Links:
        """From now on, the table's edges are only those for training."""
        job, splitter = self._job, self._splitter
        pairs = self._pairs = replace(self._pairs, ends=_renumbered(self._pairs.ends, renamed))
        if self._parts is None:
            parts = splitter.drawn(splitter.keys(pairs.ends))
            parts[(pairs.ends[:, 0] == pairs.ends[:, 1]) & (not splitter.is_bipartite)] = TRAIN
        else:
            parts = splitter.completed(pairs, self._parts) if self._is_given else self._parts
        report = (lambda text: job.summary.warn([text])) if self._is_given else job.summary.notes.append
        is_symmetric = not (splitter.is_bipartite or splitter.is_rated or job.source.directed)
        links = Links(
            splits=splitter.without_repeats(splitter.divided(pairs, parts, report), is_symmetric=is_symmetric),
            relation=relation,
            is_symmetric=is_symmetric,
            is_rated=splitter.is_rated,
            trained_targets=trained_targets,
        )
        check_trainable(links, job.source.table.name)
        job.edges.keep_only(is_message := self._is_message(parts))
        self._message_keys = splitter.keys(pairs.ends[is_message])
        return links

    def is_reversed_by(self, other: Edges, renamed: _Renamed, *, is_named_so: bool) -> bool:
        """Whether another table holds these edges turned around. If so, it too keeps only those for training."""
        keys = self._splitter.keys(_renumbered(other.listed()[0], renamed)[:, ::-1])
        if not (is_named_so or np.array_equal(np.unique(keys), np.unique(self._splitter.keys(self._pairs.ends)))):
            return False
        other.keep_only(is_among(keys, np.sort(self._message_keys)))
        return True


def _renumbered(ends: np.ndarray, renamed: _Renamed) -> np.ndarray:
    return np.stack([ids if new is None else new[ids] for ids, new in zip(ends.T, renamed, strict=True)], axis=1)


def _numbers(cells: Cells, decimal: str | None) -> np.ndarray:
    numbers = cells.booleans()
    numbers = cells.numbers(decimal) if numbers is None else numbers
    cells.refuse(np.isnan(numbers), "is missing. Fill it in, or remove the row.")
    return numbers


def _times(cells: Cells, decimal: str | None) -> np.ndarray:
    """Numbers in the order of time. Only dates that are written as in ISO 8601 keep their time of day."""
    if not is_text(cells.values.type) or holds_numbers(cells):
        return _numbers(cells, decimal)
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return _numbers(cells.with_values(cells.values.cast(pa.timestamp("us", zone))), None)
    if len(forms := cells.date_forms()) != 1:
        problem = "could have the day or the month first" if forms else "are neither all numbers nor all dates"
        raise DataError(f"The times in column {cells.name!r} {problem}. Write them as 2024-01-31 or 2024-01-31T09:30.")
    return _numbers(cells.days(forms[0]), None)
