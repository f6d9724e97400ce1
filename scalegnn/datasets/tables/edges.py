"""The edges of a table, a Matrix Market file or a matrix, as pairs of node numbers."""

import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from scalegnn.datasets.edge_settings import EdgeSettings
from scalegnn.datasets.first_edges import EDGES_SHOWN, as_typed
from scalegnn.datasets.tables import edge_layouts, endpoints, limits
from scalegnn.datasets.tables.cells import MISSING, Cells
from scalegnn.datasets.tables.dialect import Dialect, Expected
from scalegnn.datasets.tables.edge_columns import EdgeColumns
from scalegnn.datasets.tables.ids import Ids, accent_hint, counted_names
from scalegnn.datasets.tables.reading import Table, files_of
from scalegnn.datasets.tables.sample import Column, Sample
from scalegnn.datasets.tables.text import Text
from scalegnn.datasets.tables.times import doubts_about_edge_times
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.edges import EdgeSorter
from scalegnn.graph.stored_relations import RelationSorter
from scalegnn.kernels.fields import BLANKS
from scalegnn.kernels.sample import take
from scalegnn.options import TableOptions
from scalegnn.threads import prefetched

if TYPE_CHECKING:
    import scipy.sparse

_MATRIX_MARKET = re.compile(rb"%+MatrixMarket\s+matrix\s+(\w+)\s+(\w+)\s+([\w-]+)", re.IGNORECASE)
_SIZES = re.compile(rb"^[ \t]*(\d{1,18})[ \t]+(\d{1,18})[ \t]+(\d{1,18})[ \t]*\r?$", re.MULTILINE)


class EdgeSource:
    """`declared` has the ids of all sources and of all targets, if the source lists them.

    `features_of` picks a table's edge features. In a typed graph, the sources may be other nodes than the targets.
    """

    def __init__(
        self,
        source: object,
        options: TableOptions,
        expected: Expected,
        features_of: Callable[[Table], list[int]] | None = None,
        *,
        directed: bool,
        is_typed: bool = False,
        of_links: Mapping[str, str | int] | None = None,
    ) -> None:
        self._of_links, self._predicts_links = of_links or {}, of_links is not None
        self.link_columns: dict[str, int] = {}  # those of a link task's split, time and label
        self.feature_columns: list[int] = []
        self._features_of = features_of
        self.declared: tuple[pa.Array, pa.Array] | None = None
        self.is_symmetric = False  # a matrix that lists only half of its entries
        self.refusal: str | None = None  # what to say of a new id, if none is allowed
        self._entries: int | None = None
        self._sample: Sample | None = None
        self.warnings: list[str] = []
        self.directed, self._options, self._is_typed = directed, options, is_typed
        if hasattr(source, "tocoo"):
            self._from_matrix(source.tocoo())
        elif not self._from_matrix_market(files_of(source) or []):
            self._from_table(Table(source, "the edges", expected), expected)

    def _from_table(self, table: Table, expected: Expected) -> None:
        options = self._options
        given = [None if name is None else table.column(name) for name in (options.src, options.dst)]
        weight = [] if options.weight is None else [table.column(options.weight)]
        self.feature_columns = features = [] if self._features_of is None else self._features_of(table)
        self.link_columns = {role: table.column(name) for role, name in self._of_links.items()}
        if self.link_columns.get("label") in (*weight, *features):
            raise OptionError("The edges' `label` is what is predicted, so it cannot be a weight or a feature too.")
        others = [*weight, *features, *self.link_columns.values()]
        sample = Sample(table, tuple(k for k in given if k is not None))
        ends, self.warnings = endpoints.choose_endpoints(
            sample, given, others, directed=self.directed, is_node=expected.is_id
        )
        if clash := [table.names[k] for k in features if k in ends]:
            raise OptionError(f"Column {clash[0]!r} holds the edges' endpoints, so it cannot be an edge feature.")
        self.table, self.columns, self._sample = table, ends + weight, sample
        if not self._is_typed:
            self.warnings += endpoints.doubts_about_one_node_set(sample, *ends)
        self.warnings += doubts_about_edge_times(sample, ends + others, predicts_links=self._predicts_links)
        if options.header is None and expected.is_id is None:
            self.warnings += edge_layouts.doubts_about_first_row(sample)

    def settings(self) -> EdgeSettings:
        weight = None if self._options.weight is None else self.table.names[self.columns[2]]
        return EdgeSettings(self.directed, len(self.columns) > 2, weight)

    def first_endpoints(self) -> list[Column]:
        """The sources and the targets in the first rows of a table. A matrix gives none."""
        return [] if self._sample is None else [self._sample.columns[k] for k in self.columns[:2]]

    def _check_matrix(self, name: object, rows: int, columns: int, entries: int) -> None:
        if given := [flag for flag in ("src", "dst", "weight") if getattr(self._options, flag) is not None]:
            raise OptionError(f"{name} is a matrix, which has no named columns. Leave out `{given[0]}`.")
        if self._of_links:
            raise OptionError(f"{name} is a matrix, which has no named columns. Leave out `{min(self._of_links)}`.")
        if self._features_of is not None:
            raise OptionError(f"{name} is a matrix, which has no columns to make edge features of. Give a table.")
        if rows != columns and not self._is_typed:
            raise DataError(
                f"{name} has {rows:,} rows and {columns:,} columns. A graph's matrix is square. If its rows and its "
                "columns are two sets of nodes, give --bipartite."
            )
        if (nodes := max(rows, columns)) > max(limits.DECLARED_NODES, limits.DECLARED_NODES_AN_ENTRY * entries):
            raise DataError(f"{name} declares {nodes:,} nodes for {entries:,} entries, which is over the limit.")

    def _from_matrix(self, matrix: "scipy.sparse.coo_matrix") -> None:
        self._check_matrix("The matrix", matrix.shape[0], matrix.shape[1], matrix.nnz)
        if matrix.dtype.kind == "c":
            raise DataError("The matrix is complex. Pass its real part or its magnitudes.")
        (matrix := matrix.copy()).sum_duplicates()
        matrix.eliminate_zeros()
        columns = {"row": matrix.row, "column": matrix.col}
        if not (matrix.data == 1).all():
            columns["value"] = matrix.data
        self.table, self.columns = Table(pa.table(columns), "the matrix", Expected()), list(range(len(columns)))
        self.declared = counted_names(matrix.shape[0]), counted_names(matrix.shape[1])

    def _from_matrix_market(self, files: list[Path]) -> bool:
        if len(files) != 1 or files[0].suffix == ".parquet":
            return False
        try:
            with closing(Text(path := files[0], None).blocks()) as blocks:
                start = next(blocks, b"")
        except DataError:  # the table's own reader says what is wrong
            return False
        if not (kind := _MATRIX_MARKET.match(start)):
            return False
        layout, field, symmetry = (word.decode().lower() for word in kind.groups())
        if layout != "coordinate" or field == "complex" or symmetry not in ("general", "symmetric"):
            raise DataError(
                f"{path} is {layout}, {field}, {symmetry}. A graph is in coordinate form, real, and not skew."
            )
        if not (sizes := _SIZES.search(start)) or re.search(rb"(?m)^[ \t]*[^%\s]", start[: sizes.start()]):
            raise DataError(f"{path} has no line of three sizes after its comments.")
        rows, columns, entries = map(int, sizes.groups())
        self._entries = entries
        self._check_matrix(path, rows, columns, min(entries, limits.UNPACKED_RATIO * path.stat().st_size))
        self.columns, line = [0, 1] if field == "pattern" else [0, 1, 2], 2 + start.count(b"\n", 0, sizes.start())
        dialect = Dialect(separator=BLANKS, width=len(self.columns), header=None, first_line=line)
        self.table = Table(path, "", Expected(), dialect)
        self.declared = counted_names(rows, 1), counted_names(columns, 1)
        self.is_symmetric = symmetry == "symmetric"
        self.directed &= not self.is_symmetric
        last = rows if rows == columns else f"{rows} and from 1 to {columns}"
        self.refusal = f"is not among the nodes, which the file numbers from 1 to {last}."
        return True

    def read(self, ids: tuple[Ids, Ids], folder: Path) -> "Edges":
        """New sources and targets are added to their `ids`, unless the options say otherwise."""
        options, table = self._options, self.table
        edges, decimal, matched = Edges(folder, weighted=len(self.columns) > 2), options.decimal, [0, 0]
        names = [table.names[k] for k in self.columns]
        floats: list[bool] = []
        for chunk in prefetched(table.chunks(self.columns, show=not options.quiet), 2):
            cells = [Cells(values, name, chunk.where) for values, name in zip(chunk.columns, names, strict=True)]
            floats = floats or [one.were_floats() for one in cells[:2]]  # decided once, so that chunks agree
            ends = [self._numbers(cells[k], floats[k], ids[k], edges) for k in (0, 1)]
            for k in (0, 1):
                matched[k] += int(np.count_nonzero((ends[k] >= 0) & (ends[k] < ids[k].listed)))
            weights = None
            if edges.weighted:
                given = cells[2].with_gaps(MISSING)
                if decimal is None and len(marks := given.decimal_marks()) == 1:
                    decimal = marks.pop()
                weights = given.numbers(decimal)
                cells[2].refuse(np.isnan(weights), "is no weight. Fill it in, or remove the row.")
            edges.add(ends[0], ends[1], weights)
        if self._sample is not None and options.header is None:
            edge_layouts.check_first_row_is_an_edge(self._sample, table.rows)
        for sides in ([0, 1],) if ids[0] is ids[1] else ([0], [1]):
            found, count = sum(matched[k] for k in sides), len(sides) * table.rows
            if ids[sides[0]].listed and found < count / 10:
                raise DataError(
                    f"Only {found:,} of the {count:,} endpoints in {table.name} are among the nodes; {edges.example} "
                    "is not. Check --id, --src and --dst, and that both tables write ids alike."
                )
        if self._entries not in (None, table.rows):
            raise DataError(f"{table.name} declares {self._entries:,} entries, and has {table.rows:,}.")
        return edges

    def _numbers(self, cells: Cells, were_floats: bool, ids: Ids, edges: "Edges") -> np.ndarray:
        """The nodes at one end of some edges; -1 for an unknown one that is not added."""
        refusal, known = ids.refusal or self.refusal, ids.listed
        policy = "error" if refusal else self._options.unknown if known else "add"
        ids.are_integers &= bool(known) or pa.types.is_integer(cells.values.type)
        numbers = (ids.add if policy == "add" else ids.find)(cells.ids(were_floats))
        if (
            known
            and (unknown := (numbers < 0) | (numbers >= known)).any()
            and (edges.example is None or policy == "error")
        ):
            example = cells.values[row := int(unknown.argmax())].as_py()
            edges.example = f"{example!r:.80} ({cells.where(row)})"
            hint = accent_hint(str(example), lambda texts: np.where((k := ids.find(texts)) < known, k, -1))
            if policy == "error":
                cells.refuse(unknown, (refusal or "is not among the nodes.") + hint)
            edges.warnings += [f"{edges.example} is not among the nodes.{hint}"] if hint else []
        return numbers


class Edges:
    """They wait in an unnamed file until the number of nodes is known."""

    def __init__(self, folder: Path, *, weighted: bool) -> None:
        self._file, self._counts = tempfile.TemporaryFile(dir=folder), [0]  # noqa: SIM115
        self.weighted, self.dropped, self.loops = weighted, 0, 0
        self._kept: list[tuple[int, np.ndarray | None]] = [(0, None)]  # each chunk's first row, and bits for those kept
        self.example: str | None = None  # of an endpoint that is not among the nodes
        self.warnings: list[str] = []
        self.first: list[tuple[int, int, float | None]] = []  # the source, target and weight of the first few
        self._is_used: np.ndarray | None = None  # for each edge, if some are held out

    def __len__(self) -> int:
        return sum(self._counts) if self._is_used is None else int(np.count_nonzero(self._is_used))

    def add(self, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> None:
        columns = [sources, targets, *([] if weights is None else [weights.astype(np.float32)])]
        bits = None
        if min(sources.min(initial=0), targets.min(initial=0)) < 0:
            is_kept = (sources >= 0) & (targets >= 0)
            columns, bits = [column[is_kept] for column in columns], np.packbits(is_kept)
        self._kept.append((len(self) + self.dropped, bits))
        self.dropped += len(sources) - len(columns[0])
        self.loops += int(np.count_nonzero(columns[0] == columns[1]))
        self._counts.append(len(columns[0]))
        for row in range(min(len(columns[0]), EDGES_SHOWN - len(self.first))):
            weight = None if weights is None else as_typed(columns[2][row])
            self.first.append((int(columns[0][row]), int(columns[1][row]), weight))
        for column in columns:
            self._file.write(column.data)

    def _chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray]]:
        """The sources, targets and weights of the edges that are used, and their rows in the table."""
        self._file.seek(0)
        done = 0
        for count, (first, bits) in zip(self._counts, self._kept, strict=True):
            sources, targets = (np.frombuffer(self._file.read(4 * count), np.int32) for _ in range(2))
            weights = np.frombuffer(self._file.read(4 * count), np.float32) if self.weighted else None
            rows = first + (np.arange(count) if bits is None else np.flatnonzero(np.unpackbits(bits)))
            used, done = slice(None) if self._is_used is None else self._is_used[done : done + count], done + count
            yield sources[used], targets[used], None if weights is None else weights[used], rows[used]

    def listed(self) -> tuple[np.ndarray, np.ndarray]:
        """Those edges in memory, as [edges, 2], and their rows in the table."""
        found = [(np.stack([sources, targets], axis=1), rows) for sources, targets, _, rows in self._chunks()]
        return np.concatenate([ends for ends, _ in found]), np.concatenate([rows for _, rows in found])

    def keep_only(self, is_used: np.ndarray) -> None:
        self._is_used = is_used
        self.loops = sum(int(np.count_nonzero(sources == targets)) for sources, targets, _, _ in self._chunks())

    def used_rows(self, count: int) -> np.ndarray | None:
        """For each of the table's `count` rows, whether it is used. None unless some are held out."""
        if self._is_used is None:
            return None
        is_used = np.zeros(count, bool)
        is_used[self.listed()[1]] = True
        return is_used

    def add_to(
        self,
        sorter: EdgeSorter | RelationSorter,
        renamed: tuple[np.ndarray | None, np.ndarray | None],
        features: EdgeColumns | None,
    ) -> None:
        """`renamed` has the new numbers of the sources and of the targets, if they have any."""
        with self._file:
            for sources, targets, weights, rows in self._chunks():
                sources = sources if renamed[0] is None else take(renamed[0], sources)
                targets = targets if renamed[1] is None else take(renamed[1], targets)
                if features is None:
                    sorter.add(sources, targets, weights, "The edges")
                    continue
                for start in range(0, len(rows), features.rows_at_once):
                    some = slice(start, start + features.rows_at_once)
                    their_weights = None if weights is None else weights[some]
                    sorter.add(sources[some], targets[some], their_weights, "The edges", features.read(rows[some]))
