"""Files that split into rows and columns, but whose rows are not edges: matrices, an edge_index, printed pairs."""

import re
from collections.abc import Iterator

from scalegnn.datasets.tables.column_names import is_index, is_placeholder
from scalegnn.datasets.tables.sample import Column, Sample
from scalegnn.errors import DataError

_OR_SAY_SO = "If each row is an edge after all, say so with --src 1 --dst 2."
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
# A count of rows above this is no coincidence.
_FEW_ROWS = 10


def _grid(sample: Sample) -> list[list[str]]:
    """The rows, without the numbers that pandas puts above and beside them."""
    first = 1 if is_index(sample.table.names[0]) else 0
    rows = [sample.row(k)[first:] for k in range(min(sample.rows, len(sample.columns) + 1))]
    width = len(sample.table.names) - first
    if not sample.table.has_header and sample.rows in (3, width + 1) and _counts_columns(rows[0]) and width > 3:
        return rows[1:]
    return rows


def _counts_columns(row: list[str]) -> bool:
    return row == [str(k) for k in range(len(row))]


def _is_edge_index(sample: Sample) -> bool:
    """Whether the first row holds the sources and the second the targets. A third may hold the weights."""
    if not 2 <= sample.rows <= 3 or not all(map(is_placeholder, sample.table.names)):
        return False
    rows = _grid(sample)
    sources, targets = (Column(k, "", row) for k, row in enumerate(rows[:2]))
    width = len(sources.cells)
    if len(rows) == 2 and width == 3:
        return sources.is_unique and sources.overlap(targets) == 1
    if width < 2 * len(rows) or any(column.holds_times for column in sample.columns.values()):
        return False
    return (sources.holds_integers and targets.holds_integers) or sources.overlap(targets) >= 0.5


def _is_matrix(sample: Sample) -> bool:
    names, columns = sample.table.names, list(sample.columns.values())
    if len(names) < 3 or sample.rows < 2 or not all(column.holds_numbers for column in columns[1:]):
        return False
    # pandas numbers both the rows and the columns of any table, so there the shape must fit too.
    is_square = sample.rows == len(names) - 1 > 2
    has_same_names = sample.table.has_header and set(names[1 : len(columns)]) <= columns[0].values
    if has_same_names and (is_square or not (_counts_columns(names) or _counts_columns(names[1:]))):
        return True  # the rows and the columns have the same names
    corner = [sample.row(k) for k in range(min(sample.rows, len(columns)))]
    if len(corner) == len(columns) > 3 and corner[0][1:] == [row[0] for row in corner[1:]]:
        return True  # the same, where the names are numbers and were not taken for a header
    if sample.rows > 2 and all(column.values <= {"0", "1"} for column in columns):
        return True
    zeros = [column.cells.count("0") + column.cells.count("0.0") for column in columns[1:]]
    if len(names) > 3 and min(zeros) > 0 and min(zeros[0], sum(zeros) / len(zeros)) >= sample.rows / 2:
        return True  # mostly zeros, also where the targets would be
    rows = _grid(sample)
    if not sample.is_whole or not 2 < len(rows) == len(rows[0]) or not columns[0].holds_numbers:
        return False
    is_symmetric = rows == [list(column) for column in zip(*rows, strict=True)]
    if is_symmetric and (len(rows) > 3 or columns[0].holds_fractions or any("0" in row for row in rows)):
        return True
    return all(re.fullmatch(r"0([.,]0*)?(e\+0+)?", row[k]) for k, row in enumerate(rows))


def _is_bracketed(sample: Sample) -> bool:
    """Whether each row opens a bracket in its first cell, and closes it in a later one."""
    rows = map(sample.row, range(min(sample.rows, _FEW_ROWS)))
    for first, *others in rows:
        cell = re.sub(r"^[A-Za-z]+(?=\()", "", first)
        if (closing := _BRACKETS.get(cell[:1])) is None or closing in cell or closing not in "".join(others):
            return False
    return sample.rows > 0


def check_rows_are_edges(sample: Sample) -> None:
    name = sample.table.name
    if _is_bracketed(sample):
        raise DataError(
            f"{sample.first_place}: the rows are in brackets, as Python prints them, so {sample.row(0)[0]!r} would be "
            f"an id. Remove the brackets. {_OR_SAY_SO}"
        )
    if _is_edge_index(sample):
        raise DataError(
            f"{name} has {sample.rows} rows of {len(sample.table.names):,} columns, like an edge_index, and a table "
            f"needs a row for each edge. Transpose it: save edge_index.T. {_OR_SAY_SO}"
        )
    if _is_matrix(sample):
        raise DataError(
            f"{name} looks like an adjacency matrix, and a table needs a row for each edge. Save its non-zero "
            f"entries, as np.argwhere(matrix) gives them, or pass it as a SciPy sparse matrix. {_OR_SAY_SO}"
        )


def check_first_row_is_an_edge(sample: Sample, rows: int) -> None:
    """Some formats start with the numbers of nodes and edges. `rows` is the length of the whole table."""
    columns = list(sample.columns.values())
    if sample.table.has_header or rows < 2 or len(columns) > 3 or not all(map(str.isdecimal, first := sample.row(0))):
        return
    if not (columns[0].holds_integers and columns[1].holds_integers) or first[-1] != str(rows - 1):
        return
    sizes = [int(first[0]), int(first[-2])]
    largest = [max(map(int, column.values & set(column.cells[1:])), default=0) for column in columns[:2]]
    is_square = len(columns) == 3 and sizes[0] == sizes[1]
    fits = largest[0] <= sizes[0] and largest[1] <= sizes[1]
    if fits and (
        is_square or rows > _FEW_ROWS or sample.table.name.endswith(".mtx") or _has_size(columns[:2], sizes[0])
    ):
        raise DataError(
            f"{sample.first_place}: {' '.join(first)!r} could be an edge, or a line of sizes, since {rows - 1:,} rows "
            "follow it. To pass over it, give --header edges. If it is an edge, give --header none."
        )


def _has_size(ends: list[Column], nodes: int) -> bool:
    return len({cell for column in ends for cell in column.cells[1:]}) == nodes


def doubts_about_first_row(sample: Sample) -> Iterator[str]:
    """A damaged first edge can look like a header, and pandas' header 0,1 for unnamed columns looks like an edge."""
    sources, targets = sample.columns[0], sample.columns[1]
    if sample.table.has_header:
        names = [sources.name, targets.name]
        is_id = [name.isdecimal() and int(name) > 2 and name in sources.values | targets.values for name in names]
        if sample.table.is_text and any(is_id):
            yield (
                f"{sample.table.name}: {', '.join(names)!r} is read as a header, though it holds an id. If it is an "
                "edge, give --header none."
            )
        return
    if sample.rows < 3 or not sample.first_row_counts_columns:
        return
    others = list(zip(sources.cells[1:], targets.cells[1:], strict=True))
    is_only_repeat = ("0", "1") in others and len(set(others)) == len(others)
    if is_only_repeat or not (sources.counts_rows or any("0" in edge for edge in others)):
        yield (
            f"{sample.first_place}: {', '.join(sample.row(0))!r} is read as an edge. If it is the header that "
            "pandas writes for unnamed columns, give --header edges."
        )
