"""Features in a table of their own. Its rows go to the nodes by a column of ids, or else in order."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from scalegnn.datasets.tables import limits
from scalegnn.datasets.tables.cells import MISSING
from scalegnn.datasets.tables.column_names import folded, is_index, names_ids
from scalegnn.datasets.tables.dialect import Expected
from scalegnn.datasets.tables.encoders import Unusable, kind_of, numbers_in
from scalegnn.datasets.tables.features import Columns
from scalegnn.datasets.tables.ids import Ids, accent_hint
from scalegnn.datasets.tables.nodes import NodeTable
from scalegnn.datasets.tables.reading import Table
from scalegnn.datasets.tables.sample import Column, Sample
from scalegnn.datasets.tables.summary import TableSummary
from scalegnn.errors import DataError
from scalegnn.graph.arrays import scratch_array
from scalegnn.options import TableOptions

_ENDING = re.compile(r"\.(csv|tsv|txt|parquet|pq)(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)
_IDS_TRIED, _VALUES_AT_ONCE = 5000, 1 << 23
_NO_COLUMN = -1


def is_feature_table(given: object) -> bool:
    """Whether the option `features` is the path of a table, and not the names of columns."""
    return isinstance(given, str | os.PathLike) and _ENDING.search(os.fspath(given)) is not None


def _opened(path: object, expected: Expected) -> Sample:
    sample = Sample(Table(path, "the features", expected))
    if not sample.table.has_header and sample.rows and len(sample.columns) > 2 and sample.first_row_counts_columns:
        return Sample(Table(path, "the features", replace(expected, header=True)))
    return sample


def _id_column(sample: Sample, rows: NodeTable, some_nodes: set[str]) -> Column | None:
    """The one called id, or one of the first two if it holds the nodes."""
    if named := [one for one in sample.columns.values() if folded(one.name) == "id"]:
        return named[0]
    first = list(sample.columns.values())[: min(2, len(sample.columns) - 1)]
    candidates = [one for one in first[1:] if first[0].holds_row_numbers] + first[:1]
    for column in candidates:
        has_nodes = column.is_unique and not column.is_measurement and rows.share_in(column.position, some_nodes) >= 0.5
        if has_nodes or names_ids(column.name):
            return column
    return None


def _rows_of_nodes(rows: NodeTable, column: Column, ids: Ids) -> np.ndarray:
    """Each node's row. If there are no nodes yet, the rows become the nodes."""
    if not len(ids):
        rows.number(ids)
        return np.arange(len(ids))
    rows.number(listed := Ids())
    order = listed.find(ids.texts())
    if column.holds_row_numbers and len(rows) == len(ids) and (order != np.arange(len(ids))).any():
        raise DataError(
            f"{rows.table.name}: column {column} could hold ids, or only number the rows. Call it id; or remove it, "
            "and the rows are taken in the order of the nodes."
        )
    if (order < 0).any():
        example = ids.texts()[int(order.argmin())].as_py()
        raise DataError(
            f"{rows.table.name}: column {column} lacks {(order < 0).sum():,} of the nodes, such as "
            f"{example!r:.80}. Give each node a row.{accent_hint(example, listed.find)}"
        )
    return order


def _vector_length(rows: NodeTable, column: int) -> int | None:
    """None for a column of single numbers."""
    try:
        kind, length = kind_of(rows.first_cells(column))
    except Unusable:
        kind, length = "unusable", None
    if kind not in ("number", "vector"):
        raise DataError(
            f"{rows.table.name}: column {rows.names[column]!r} holds neither numbers nor the nodes' ids. A table of "
            "features is taken as it is, so move other columns to the table of nodes."
        )
    return length


def _matrix(rows: NodeTable, columns: Sequence[int], order: np.ndarray, decimal: str | None) -> np.ndarray:
    lengths = [_vector_length(rows, column) for column in columns]
    starts = np.cumsum([0, *(length or 1 for length in lengths)])
    if not 0 < (width := int(starts[-1])) <= limits.FEATURES:
        raise DataError(f"{rows.table.name} has {width:,} features, and must have from 1 to {limits.FEATURES:,}.")
    node_of_row = np.full(len(rows), -1)
    node_of_row[order] = np.arange(len(order))
    matrix = scratch_array(len(order) * width, np.float32).reshape(-1, width)
    step = max(1, _VALUES_AT_ONCE // width)
    for first in range(0, len(rows), step):
        nodes = node_of_row[first : first + step]
        chunk = np.empty((len(nodes), width), np.float32)
        for column, length, start in zip(columns, lengths, starts, strict=False):
            cells = rows.cells(column, first, first + step)
            numbers = numbers_in(cells, decimal, length)
            if (gaps := np.isnan(numbers).any(axis=1) & (nodes >= 0)).any():
                raise cells.error(int(gaps.argmax()), "a feature is missing. Fill it in, or give the table as --nodes.")
            chunk[:, start : start + numbers.shape[1]] = numbers
        matrix[nodes[nodes >= 0]] = chunk[nodes >= 0]
    return matrix


def read_feature_table(
    options: TableOptions, ids: Ids, endpoints: Sequence[Column], folder: Path
) -> tuple[np.ndarray, TableSummary]:
    """A float32 row for each node. If `ids` is empty and the table has ids, they are added to it."""
    some_nodes = set(ids.texts()[:_IDS_TRIED].to_pylist()) or {cell for end in endpoints for cell in end.cells}

    def is_id(cells: list[str]) -> list[bool]:
        return ids.has(cells) if len(ids) else [cell in some_nodes for cell in cells]

    sample = _opened(options.features, Expected(encoding=options.encoding, is_id=is_id))
    rows = NodeTable(sample.table, _NO_COLUMN, MISSING, folder, show=not options.quiet)
    if (column := _id_column(sample, rows, some_nodes)) is not None:
        rows.id_column = column.position
        order = _rows_of_nodes(rows, column, ids)
    else:
        order = np.arange(len(rows))
    wanted = [k for k, name in enumerate(rows.names) if k != rows.id_column and not is_index(name)]
    matrix = _matrix(rows, wanted, order, Columns(rows, options.decimal).decimal)
    about = sample.table.describe()
    about["notes"].append(f"the ids are in column {column}" if column else "the rows are in the order of the nodes")
    about["notes"].append(f"{matrix.shape[1]:,} features, taken as they are")
    if len(order) < len(rows):
        about["notes"].append(f"{len(rows) - len(order):,} rows are of no node, and are left out")
    return matrix, about
