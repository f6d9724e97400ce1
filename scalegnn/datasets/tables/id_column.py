"""Which column of a table of nodes holds their ids.

It is the one called id, or else the first. Row numbers look like ids, so where another column could hold the ids too,
the endpoints of the edges decide.
"""

from collections.abc import Callable, Sequence

from scalegnn.datasets.tables.column_names import folded, names_ids, subject_of
from scalegnn.datasets.tables.sample import Column, Sample
from scalegnn.errors import DataError

# The share of the endpoints that a column must have to be taken for the ids against the default.
_NEARLY_ALL = 0.9


def _is_plain_count(column: Column) -> bool:
    return column.holds_row_numbers and column.counts_rows


def _could_be_ids(sample: Sample, reserved: Sequence[int]) -> list[Column]:
    columns = [one for k, one in sample.columns.items() if k not in reserved and one.is_unique]
    return [one for one in columns if not one.holds_fractions and not one.holds_row_numbers]


def default_id_column(sample: Sample, reserved: Sequence[int] = ()) -> int:
    """Before any edge is seen. `reserved` are the columns that have another use."""
    if "id" in (names := [folded(name) for name in sample.table.names]):
        return names.index("id")
    if _is_plain_count(sample.columns[0]):
        after = next((one for one in sample.columns.values() if not one.holds_row_numbers), None)
        # A column that is named like ids holds them even if some repeat, which is then reported.
        if after is not None and (after in _could_be_ids(sample, reserved) or names_ids(after.name)):
            return after.position
    return 0


def settled_id_column(
    sample: Sample, default: int, reserved: Sequence[int], ends: Sequence[Column], share: Callable[[int], float]
) -> tuple[int, list[str]]:
    """The column of ids, given the edges' `ends`, and any warnings. `share(k)` of the endpoints are in column k."""
    if (chosen := sample.columns.get(default)) is None:
        return default, []
    first, found = sample.columns[0], share(default)
    if found == 1 and not (chosen.counts_rows or chosen.holds_row_numbers or _is_plain_count(first)):
        return default, []
    rivals = _could_be_ids(sample, reserved) + ([first] if first.holds_row_numbers else [])
    shares = {one: share(one.position) for one in rivals if one.cells != chosen.cells}
    rival = max(shares, key=lambda one: shares[one], default=None)
    if rival is None or not shares[rival] or shares[rival] < found:
        return default, []
    message = (
        f"{sample.table.name}: the ids could be in column {chosen}, which has {found:.0%} of the first endpoints, "
        f"or in column {rival}, which has {shares[rival]:.0%}. Say which, with --id {chosen.argument} or "
        f"--id {rival.argument}."
    )
    if shares[rival] > found:
        if chosen.holds_row_numbers and shares[rival] >= 0.5:
            return rival.position, []
        if _is_plain_count(first) and found < 0.5 <= shares[rival] and folded(chosen.name) != "id":
            return rival.position, []
        if shares[rival] >= _NEARLY_ALL:
            raise DataError(message)
        return default, []

    # Both columns hold the same ids, in another order.
    if rival is first:
        return (0, []) if chosen.is_measurement and chosen.cells != first.cells else (default, [])
    if rival.is_measurement or not (chosen.counts_rows or chosen.holds_row_numbers):
        return default, []
    if _is_plain_count(chosen):
        return rival.position, []
    is_named_by_edges = any(subject_of(rival.name) & subject_of(end.name) for end in ends)
    if chosen.holds_row_numbers or is_named_by_edges:
        raise DataError(message)
    return default, [message]


def listed_id_column(sample: Sample, is_node: Callable[[list[str]], list[bool]]) -> int:
    """In a table that lists some of a graph's nodes."""
    if "id" in (names := [folded(name) for name in sample.table.names]):
        return names.index("id")
    first, *others = sample.columns.values()
    if not first.holds_row_numbers and not first.counts_rows:
        return 0
    others = [
        one for one in others if not one.holds_row_numbers and not one.is_measurement and one.cells != first.cells
    ]
    rival = next((one for one in others if 2 * sum(is_node(one.cells)) > len(one.cells)), None)
    if rival is None:
        return 0
    if _is_plain_count(first) or not all(is_node(first.cells)):
        return rival.position
    if first.holds_row_numbers or (rival.is_unique and not sample.table.has_header):
        raise DataError(
            f"{sample.table.name}: the ids could be in column {first} or in column {rival}. Give the right one the "
            "header id, or remove the other."
        )
    return 0
