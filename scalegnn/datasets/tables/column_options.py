"""What the options of an import say about one table and its columns."""

from collections.abc import Sequence

import numpy as np

from scalegnn.datasets.tables.cells import MISSING
from scalegnn.datasets.tables.column_names import folded
from scalegnn.datasets.tables.dialect import Expected
from scalegnn.datasets.tables.reading import Table
from scalegnn.options import TableOptions


def several(given: str | int | Sequence[str | int] | None) -> list[str]:
    """The items of an option that takes one, a list, or several with commas between."""
    if given is None:
        return []
    return given.split(",") if isinstance(given, str) else [str(one) for one in np.atleast_1d(given)]


def columns_named(table: Table, given: str | int | Sequence[str | int] | None) -> list[int]:
    """A name may itself hold a comma."""
    if isinstance(given, str) and folded(given) in map(folded, table.names):
        return [table.column(given)]
    return [table.column(name) for name in several(given)]


def missing_of(options: TableOptions) -> Sequence[str]:
    return MISSING if options.missing is None else several(options.missing)


def expected_of(options: TableOptions, which: str, names: Sequence[object], types: Sequence[str]) -> Expected:
    """For the table of "nodes" or of "edges", of which the user has named the columns `names`.

    A column is often named after one of the graph's node `types`.
    """
    return Expected(
        names=[str(name) for name in names if name is not None and not str(name).isdecimal()],
        likely_names=types,
        header=None if options.header is None else options.header in (which, "both"),
        separator=options.separator,
        encoding=options.encoding,
    )
