"""Which two columns of a table hold the endpoints of its edges.

They are the first two, unless the names or the values say otherwise. Other columns are chosen only where the names
leave no doubt. Where the first two are probably wrong the import stops, and where they may be, it warns.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations

from scalegnn.datasets.tables import column_names
from scalegnn.datasets.tables.column_names import is_index, names_ids, names_relation, names_row_numbers, role, words_of
from scalegnn.datasets.tables.edge_layouts import check_rows_are_edges
from scalegnn.datasets.tables.sample import Column, Sample
from scalegnn.errors import DataError

# Words that name a source whatever stands beside them. Others, such as start and head, have other uses.
_PLAIN_SOURCES = {"source", "src", "from"}
# Ratings, counts and codes are small whole numbers, as ids often are. Up to this many of them may match by chance.
_FEW_VALUES = 10
_Pair = tuple[Column, Column]
_IsNode = Callable[[list[str]], list[bool]]


@dataclass(frozen=True)
class _Doubt:
    """A reason to think that `better` are the endpoints."""

    reason: str
    better: _Pair
    stops: bool = True

    def message(self, table: str, ends: _Pair) -> str:
        flags = [f"--src {source.argument} --dst {target.argument}" for source, target in (self.better, ends)]
        return (
            f"{table}: the endpoints are columns {ends[0]} and {ends[1]} by default, but {self.reason}. Name them "
            f"with --src and --dst: {flags[0]}, or {flags[1]}."
        )


def _in_order(first: Column, second: Column) -> _Pair:
    return (first, second) if first.position < second.position else (second, first)


def _names_the_edge(name: str) -> bool:
    """Such as edge_id. A plain id could be a node's."""
    subject = column_names.subject_of(name)
    return names_ids(name) and bool(subject) and subject <= {"edge", "link", "uuid", "eid"}


def _describes_edges(column: Column) -> bool:
    """Whether a column is about the edge itself: its number, its relation, its weight or its time."""
    name = column.name
    is_edge_id = _names_the_edge(name) or words_of(name) in (["id"], ["key"])
    return is_edge_id or names_row_numbers(name) or names_relation(name) or column.is_measurement


def _by_names(ends: _Pair, pairs: list[_Pair]) -> _Pair | _Doubt | None:
    """The pair that the names settle on, or a doubt. None if the names are no reason to leave the default."""
    source, target = named = pairs[0]
    displaced = [column for column in ends if column not in named]
    is_plain = bool(_PLAIN_SOURCES & {role(source.name), *words_of(source.name)})
    if not displaced and not is_plain:  # tail and head are the ends of an arc in either order
        return None
    is_triple = len(displaced) == 1 and names_relation(displaced[0].name)
    if len(pairs) == 1 and all(map(_describes_edges, displaced)) and (is_triple or source.overlap(target) > 0):
        return named
    reason = f"{source} and {target} look like them"
    if role(source.name) in _PLAIN_SOURCES or len(displaced) < 2 or any(map(_describes_edges, displaced)):
        return _Doubt(reason, named)
    if is_plain and not ends[0].overlap(ends[1]):
        return _Doubt(reason, named, stops=False)
    return None


def _row_counter(ends: _Pair, other: Column) -> _Doubt | None:
    """In a path or a tree, too, the sources count the rows. There they share more ids with the targets."""
    counter, second = ends
    is_named = names_row_numbers(counter.name) or words_of(counter.name) in (["id"], ["edge", "id"])
    if not counter.counts_rows and not (is_named and counter.is_unique):
        return None
    default, instead = counter.overlap(second), second.overlap(other)
    reason = f"column {counter} has a number for each row, as an index does"
    are_alike = second.holds_numbers == other.holds_numbers
    if instead > default or (is_named and names_ids(other.name)):
        return _Doubt(reason, (second, other))
    if instead < default >= 0.9:  # a path
        return None
    if len(other.values) > 2 * _FEW_VALUES and are_alike:
        has_own_name = not is_named and not column_names.is_placeholder(counter.name)
        return _Doubt(reason, (second, other), stops=not (has_own_name and default) or names_ids(other.name))
    if not default and are_alike:
        return _Doubt(reason, (second, other), stops=is_named or not second.holds_numbers)
    if instead == default > 0 or (is_named and instead > 0):
        return _Doubt(reason, (second, other), stops=is_named or counter.cells == second.cells)
    if is_named and second.looks_like(other):
        return _Doubt(reason, (second, other), stops=names_row_numbers(counter.name))
    return None


def _no_endpoint(kept: Column, odd: Column, other: Column) -> _Doubt | None:
    """Whether `odd` holds relations, weights or times, by its own looks, where `other` could be an endpoint."""
    better = _in_order(kept, other)
    if (odd.holds_fractions and not kept.holds_fractions) or (odd.holds_dates and not kept.holds_dates):
        reason = f"column {odd} holds {'dates' if odd.holds_dates else 'fractions'}"
        return _Doubt(reason, better, stops=odd.holds_fractions or kept.overlap(other) > 0)
    if names_relation(odd.name) and not names_relation(kept.name) and not names_relation(other.name):
        return _Doubt(f"column {odd} is named like a relation", better)
    is_between = kept.position < odd.position < other.position
    is_one_word = len(odd.values) == 1 < len(other.values) and not odd.holds_numbers
    if is_between and is_one_word and kept.holds_numbers == other.holds_numbers:
        return _Doubt(f"column {odd} is the same in every row", better, stops=kept.holds_numbers)
    return None


def _better_fit(kept: Column, odd: Column, other: Column) -> _Doubt | None:
    """Whether `kept` draws on the same ids as `other`, rather than as `odd`."""
    default, instead = kept.overlap(odd), kept.overlap(other)
    if instead <= 2 * default:
        return None
    if odd.position < other.position and other.is_sorted and (kept.is_sorted or other.counts_rows):
        return None  # a last column of steps or of the edges' numbers
    better = _in_order(kept, other)
    reason = f"columns {better[0]} and {better[1]} have more ids in common"
    if not other.holds_numbers or names_ids(other.name):
        return _Doubt(reason, better, stops=not default)
    # The first rows of a sorted column have few values too, and that says nothing about the column.
    if odd.is_sorted and odd.position < kept.position and 2 * len(odd.values & kept.values) > len(odd.values) > 1:
        return None
    has_few = len(odd.values) < min(len(kept.values), len(other.values)) / 2 and not odd.is_sorted
    if len(other.values) > _FEW_VALUES:
        # Counts have values in common with the few ids that the first rows of a sorted column have.
        is_chance = kept.is_sorted and odd.looks_like(kept) and not odd.is_unique
        return _Doubt(reason, better, stops=has_few or not is_chance) if has_few or instead >= 0.5 else None
    if not odd.holds_numbers and len(odd.values) < len(other.values):
        return _Doubt(reason, better, stops=has_few or len(odd.values) == 1 or instead >= 0.5)
    return _Doubt(reason, better, stops=False) if instead >= 0.5 else None


def _by_looks(kept: Column, odd: Column, other: Column) -> _Doubt | None:
    """The first rows of a large graph may have no id twice. Names, and the way that ids are written, still tell."""
    better = _in_order(kept, other)
    if not kept.looks_like(other):
        return None
    if column_names.name_one_kind(better[0].name, better[1].name, [odd.name]):
        reason = f"columns {better[0]} and {better[1]} are named like a pair"
        return _Doubt(reason, better, stops=not kept.looks_like(odd) and kept.overlap(other) > 0)
    is_key = odd.position < kept.position and odd.is_unique and len(odd.cells) > _FEW_VALUES
    is_code = odd.position > kept.position and len(odd.values) <= _FEW_VALUES < len(other.values)
    if not kept.looks_like(odd) and (is_key or is_code or odd.holds_times):
        return _Doubt(f"the values in column {other} look more like those in column {kept}", better, stops=False)
    if is_code and not kept.is_sorted and not odd.is_sorted and kept.overlap(odd) < kept.overlap(other):
        return _Doubt(f"column {odd} has only {len(odd.values)} different values", better, stops=False)
    return None


def _by_nodes(kept: Column, odd: Column, other: Column, is_node: _IsNode) -> _Doubt | None:
    def share(column: Column) -> float:
        return sum(is_node(list(column.values))) / max(1, len(column.values))

    could_be_chance = other.holds_numbers and len(other.values) <= _FEW_VALUES and not odd.counts_rows
    if could_be_chance or share(other) < 0.9 or share(odd) >= (1 if odd.counts_rows else 0.5):
        return None
    return _Doubt(f"the ids in column {other} are nodes, and many in column {odd} are not", _in_order(kept, other))


def _by_values(ends: _Pair, others: list[Column], is_node: _IsNode | None) -> Iterator[_Doubt | None]:
    for other in others:
        if other.position > ends[1].position:
            yield _row_counter(ends, other)
        for kept, odd in (ends, ends[::-1]):
            if other.position > ends[0].position or odd.is_measurement:  # an index is a last resort
                yield _no_endpoint(kept, odd, other)
                yield _better_fit(kept, odd, other)
                yield _by_looks(kept, odd, other)
                if is_node is not None:
                    yield _by_nodes(kept, odd, other, is_node)
    if not ends[0].overlap(ends[1]) or ends[0].counts_rows:
        for first, second in combinations(others, 2):
            if first.overlap(second) >= 0.25 and (len(first.values) > _FEW_VALUES or not first.holds_numbers):
                stops = any(column.counts_rows or _describes_edges(column) for column in ends)
                stops &= ends[0].overlap(ends[1]) < 0.9  # in a path, the sources count the rows
                yield _Doubt(f"columns {first} and {second} have more ids in common", (first, second), stops)


def choose_endpoints(
    sample: Sample, given: list[int | None], reserved: list[int], *, directed: bool, is_node: _IsNode | None
) -> tuple[list[int], list[str]]:
    """The positions of the source and the target, and any warnings.

    `given` has those that the user named, and `reserved` the columns that have another use.
    """
    table, columns = sample.table, sample.columns
    indexes = next((k for k, name in enumerate(table.names) if not is_index(name)), len(table.names))
    free = (k for k in range(indexes, len(table.names)) if k not in given and k not in reserved)
    places = [next(free, -1) if k is None else k for k in given]
    if -1 in places or places[0] == places[1]:
        raise DataError(f"{table.name} needs two columns of ids. Name them with --src and --dst.")
    if None not in given or not sample.rows:
        return places, []
    ends = columns[places[0]], columns[places[1]]
    named = [(columns[a], columns[b]) for a, b in column_names.named_pairs(table.names) if {a, b} <= columns.keys()]
    named = [pair for pair in named if all(k in (None, one.position) for k, one in zip(given, pair, strict=True))]
    is_named = ends in named or (ends[::-1] in named and not directed)
    if is_named and not table.has_row_names:
        return places, []
    if given == [None, None] and not reserved and not is_named:
        check_rows_are_edges(sample)
    verdict = _by_names(ends, named) if named and not is_named else None
    if isinstance(verdict, tuple):
        return [column.position for column in verdict], []
    others = [one for k, one in columns.items() if k not in places + reserved and one.values and not one.is_measurement]
    others = [one for one in others if not _names_the_edge(one.name)]
    # After a column that is called id, the next two may be the endpoints whatever their names.
    could_be_key = names_ids(ends[0].name) and any(ends[1].overlap(one) > ends[1].overlap(ends[0]) for one in others)
    if not could_be_key and column_names.name_one_kind(ends[0].name, ends[1].name, [one.name for one in others]):
        others = []
    doubts = [doubt for doubt in (verdict, *_by_values(ends, others, is_node)) if doubt is not None]
    doubts = [doubt for doubt in doubts if all(k is None or columns[k] in doubt.better for k in given)]
    if stop := next((doubt for doubt in doubts if doubt.stops), None):
        raise DataError(stop.message(table.name, ends))
    return places, [doubt.message(table.name, ends) for doubt in doubts[:1]]


def doubts_about_one_node_set(sample: Sample, source: int, target: int) -> Iterator[str]:
    """Users and items are often both numbered from 1, and one set of ids would merge them."""
    ends = sample.columns[source], sample.columns[target]
    if not all(column.holds_integers for column in ends):
        return
    numbers = [list(map(int, column.values)) for column in ends]
    if max(map(min, numbers)) > min(map(max, numbers)):
        return
    if column_names.name_two_kinds(ends[0].name, ends[1].name):
        yield (
            f"{sample.table.name}: columns {ends[0]} and {ends[1]} may hold two sets of nodes, but the same number in "
            f"both is read as one node. To keep them apart, give --bipartite."
        )
