"""How a text table is laid out: its separator, the lines above it, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from scalegnn.datasets.tables.cells import MISSING, NO_NUMBER
from scalegnn.datasets.tables.column_names import (
    SOURCES,
    TARGETS,
    folded,
    name_user_and_item,
    named_pairs,
    names_quantity,
    names_time,
    role,
)
from scalegnn.datasets.tables.formats import ROW_COUNT, refuse_text_formats
from scalegnn.errors import DataError, OptionError
from scalegnn.kernels.fields import BLANKS, split_fields

_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " ", "whitespace": " "}
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_GAPS = {word.casefold() for word in ("", *MISSING, *NO_NUMBER, "inf", "-inf", "infinity", "-infinity")}
# R quotes the names of the columns, and the name of the row that starts each further line.
_QUOTED_ROW_NAMES = re.compile(rb'"[^\n]*"\r?\n"[^"\n]*"([ \t,;])')
_PAIRS = ("01", "12", "AB", "ab")
_SAMPLE_BYTES, _SAMPLE_ROWS, _MOST_TITLE_ROWS = 1 << 20, 2000, 30
Row = tuple[int, list[str]]  # its line, from 1, and its cells


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_gap(cell: str) -> bool:
    """Whether a cell could stand among numbers for one that is missing or infinite."""
    return cell.casefold() in _GAPS


def counts_rows(cells: Sequence[str]) -> bool:
    """Whether the cells count up from 0 or from 1."""
    if not cells or cells[0] not in ("0", "1"):
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, int(cells[0])))


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What the caller knows of a table."""

    columns: int = 1  # at least
    names: Sequence[str] = ()  # of columns that it must have
    likely_names: Sequence[str] = ()  # a first row that has one of them is a header, if it can be
    header: bool | None = None
    is_later_part: bool = False  # then a first row that could be either is data
    separator: str | None = None
    encoding: str | None = None
    is_id: Callable[[list[str]], list[bool]] | None = None  # whether each is a node


@dataclass(frozen=True, kw_only=True)
class Dialect:
    separator: int
    width: int
    header: list[str] | None
    first_line: int  # of the data
    titles: list[str] = field(default_factory=list)
    has_row_names: bool = False  # the header has no cell for the first column, as R writes it


def _rows(sample: bytes, separator: int) -> list[Row]:
    """A stray quote in a title must not hide the table, so reading goes on after it."""
    rows: list[Row] = []
    line = 1
    for _ in range(_MOST_TITLE_ROWS):
        found = split_fields(sample, separator)
        text, offsets = found.text.tobytes(), found.offsets.tolist()
        for number, (first, stop) in zip(
            found.lines[:_SAMPLE_ROWS].tolist(), pairwise(found.firsts.tolist()), strict=False
        ):
            rows.append((line + number, [text[a:b].decode() for a, b in pairwise(offsets[first : stop + 1])]))
        if found.used == len(sample) or len(rows) > _MOST_TITLE_ROWS:
            break
        bad, sample = re.split(rb"\r\n|\r|\n", sample[found.used :], maxsplit=1)
        rows.append((line + found.lines_used, [cell.strip() for cell in bad.decode().split(chr(separator))]))
        line += found.lines_used + 1
    return rows


def _fit(rows: list[Row]) -> tuple[float, int]:
    """The share of the rows that have the usual number of cells, and that number."""
    counts = Counter(len(cells) for _, cells in rows)
    width = max((width for width in counts if width > 1), key=lambda width: (counts[width], width), default=1)
    return (counts[width] / len(rows) if width > 1 else 0.0), width


def _separator(sample: bytes, expected: Expected) -> tuple[int, list[Row]]:
    declared = re.match(rb'"?sep=(.)"?[\r\n]', sample)
    if given := _NAMES.get(expected.separator or "", expected.separator) or (declared and declared[1].decode()):
        if len(given.encode()) != 1 or given in '"\r\n':
            raise OptionError(f"A separator is one ASCII character, `tab` or `space`, not {given!r}.")
        rows = _rows(sample, ord(given))
        return ord(given), rows[1:] if declared else rows
    if (quoted := _QUOTED_ROW_NAMES.match(sample)) and quoted[1] == b" ":
        rows = _rows(sample, BLANKS)
        if _has_row_names(rows, expected, is_quoted=True):
            return BLANKS, rows
    candidates = [separator for separator in b"\t\x01;,|" if separator in sample] or [ord(",")]
    tried = {separator: _rows(sample, separator) for separator in candidates}
    best = max(tried, key=lambda separator: _fit(tried[separator])[0])
    share, blanks = _fit(tried[best])[0], _rows(sample, BLANKS)
    weighted = all(
        re.fullmatch(r"[^\s,]+ [^\s,]+ -?\d+,\d+", " ".join(cells)) for _, cells in blanks[-50:][1:] or blanks
    )
    is_doubtful = weighted or share < (0.9 if best == ord("\t") else 0.3)
    if is_doubtful and _fit(blanks)[0] >= max(share, 0.5 if expected.columns > 1 else 0.9):
        return BLANKS, blanks
    return best, tried[best]


def shape_of(cell: str) -> str:
    """The kinds of a cell's characters: User-17 has the shape Aa-9."""
    return re.sub(r"(.)\1+", r"\1", re.sub(r"\d", "9", re.sub("[A-Z]", "A", re.sub(r"[^\W\dA-Z]", "a", cell))))


def _names_columns(cells: list[str], expected: Expected) -> bool:
    if expected.names:
        return {folded(name) for name in expected.names} <= set(map(folded, cells))
    if set(map(folded, expected.likely_names)) & set(map(folded, cells)):
        return True
    roles = set(map(role, cells))
    if expected.columns > 1:
        return bool(roles & SOURCES and roles & TARGETS) and roles & (SOURCES | TARGETS) != {"u", "v"}
    return bool(roles & {"id", "node"})


def _are_floats(cells: list[str]) -> bool:
    """Whether all have a decimal point, even the whole numbers among them."""
    return all(re.fullmatch(r"-?\d+\.\d+", cell) for cell in cells) and any(cell.endswith(".0") for cell in cells)


def _is_header(first: list[str], rest: list[list[str]], expected: Expected) -> bool | None:
    ids = first[: expected.columns]
    if expected.is_id and any(known := expected.is_id(ids)):
        # pandas calls unnamed columns 0 and 1, and node 1 may well exist.
        return ids == ["0", "1"] and not known[0] and not any("0" in row[:2] for row in rest)
    if not first[0] and all(first[1:]):  # the unnamed index that pandas writes
        return True
    stems = [re.fullmatch(r"(\D*?)([0-2AaBb])", cell) for cell in ids]
    if len(ids) == 2 and stems[0] and stems[1] and stems[0][1] == stems[1][1] and stems[0][2] + stems[1][2] in _PAIRS:
        alike = re.compile(rf"{re.escape(stems[0][1])}(-?\d+|\w)")
        if rest and not any(alike.fullmatch(cell) for row in rest for cell in row[:2]):
            return True  # protein1,protein2 above names of another kind
    columns = [[row[k] for row in rest if row[k]] for k in range(len(first))]
    if first[0] == "0" and counts_rows(first) and any(map(_are_floats, columns)):
        return True  # pandas' numbers for unnamed columns: as a value, 2 would have been written 2.0
    recurs = bool(set(ids) & {cell for row in rest for cell in row[: expected.columns]})
    numeric = [k for k, cells in enumerate(columns) if cells and all(map(is_number, cells)) and first[k]]
    if numeric:
        words = [k for k in numeric if not is_number(first[k]) and not is_gap(first[k])]
        if not words or min(words) < expected.columns or ids == ["0", "1"][: len(ids)]:
            return bool(words)
        if any(names_quantity(first[k]) or names_time(first[k]) for k in words):
            return True
        # A word stands above numbers. If the ids beside it look like those below, it may be a stray value.
        return None if recurs or all(k in numeric for k in range(len(ids))) else True
    if any(map(is_number, first)) or recurs:
        return False
    if any(first[k] in columns[k] for k in range(expected.columns, len(first))):
        return False
    if expected.is_id and rest and all(expected.is_id(rest[0][: expected.columns])):
        return True
    shapes = {shape_of(cell) for cells in columns[: expected.columns] for cell in cells}
    if shapes and all("9" in shape for shape in shapes) and not shapes & set(map(shape_of, ids)):
        return True
    if all("9" in shape_of(cell) and shape_of(cell) in shapes for cell in ids):
        return False
    return True if expected.columns > 1 and (named_pairs(first) or name_user_and_item(ids)) else None


def _could_be_header(rows: list[Row], place: int, width: int, expected: Expected) -> bool:
    """Data may hold words such as id or start and end. Above a header stand only titles, which look like no data."""
    cells, above = rows[place][1], [cells for _, cells in rows[:place] if sum(map(bool, cells)) == width]
    if expected.is_id and all(expected.is_id(cells[: expected.columns])):
        return False
    words = {cell for _, cells in rows[place + 1 :] for cell in cells[: expected.columns]}
    return len(above) < 4 and all(re.search(r"[\s:]", one[0]) or _is_spaced_title(one, words) for one in above)


def _is_spaced_title(cells: list[str], words: set[str]) -> bool:
    return cells[0][:1].isupper() and cells[-1].islower() and len(cells) > 1 and not words & set(cells)


def _has_row_names(rows: list[Row], expected: Expected, *, is_quoted: bool) -> bool:
    """Whether the first row is a header with no cell for the first column, which names the rows."""
    header, below = rows[0][1], [cells for _, cells in rows[1:]]
    if not below or len(header) < expected.columns or any(len(cells) != len(header) + 1 for cells in below):
        return False
    if not any(cells[-1] for cells in below) or set(header) & {cell for cells in below for cell in cells}:
        return False
    names = [cells[0] for cells in below]
    if is_quoted and len(set(names)) == len(names) and (len(header) > 1 or all(map(is_number, names))):
        return not _names_columns(below[0], expected) and (len(header) > 1 or len(header[0].split()) == 1)
    is_made_up = all(re.fullmatch(rf"[VX]{k + 1}", name) for k, name in enumerate(header))
    return counts_rows(names) and (is_made_up or _names_columns(header, expected))


def _is_data(cells: list[str], below: list[list[str]], expected: Expected) -> bool:
    """Whether a row that is longer or shorter than those below starts with ids like theirs, and so is no title."""
    if is_number(cells[0]):
        return True
    ids = {cell for row in below for cell in row[: expected.columns]}
    starts = [cell for cell in cells[: expected.columns] if cell]
    if not starts or set(starts) <= ids or (expected.is_id and all(expected.is_id(starts))):
        return bool(starts)
    shapes = set(map(shape_of, starts))
    if not shapes <= set(map(shape_of, ids)):
        return False
    return all("9" in shape for shape in shapes) or (len(starts) > 1 and (len(cells) == 2 or is_number(cells[-1])))


def _first_row(rows: list[Row], width: int, expected: Expected, where: str) -> tuple[int, bool]:
    """The place of the first row below any titles, and whether it is a header."""
    named = [k for k, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]) if _names_columns(cells, expected)]
    if named and not expected.names and not _could_be_header(rows, named[0], width, expected):
        named = []
    if named and expected.header is not False and sum(map(bool, rows[named[0]][1])) >= min(2, width):
        return named[0], True
    full = [len(cells) == width and sum(map(bool, cells)) >= min(2, width) for _, cells in rows]
    start = full.index(True) if True in full[:_MOST_TITLE_ROWS] else 0
    if start and not rows[start - 1][1][0] and len(rows[start - 1][1]) == width == 2:
        start -= 1  # the header of one column and an unnamed index
    # A row of numbers above the table is no title, and must not be passed over.
    start = next((k for k in range(start) if is_number(rows[k][1][0])), start)
    (line, first), rest = rows[start], [cells for _, cells in rows[start + 1 :] if len(cells) == width]
    found = expected.header
    if found is None:
        found = len(first) == width and _is_header(first, rest, expected)
    if not found:
        for k in range(start):
            if _is_data(rows[k][1], [first, *rest], expected):
                return k, False
    if found is None and not expected.names:
        is_wide = expected.columns > 1 and len(rest) == 1 and width > 3
        advice = " If the two rows are an edge_index, transpose it." if is_wide else ""
        raise DataError(
            f"{where}, line {line}, column 1: {', '.join(first[:4])!r} could be a header or data. Say which "
            f"files have a header, with --header.{advice}"
        )
    return start, bool(found) if expected.is_later_part else found is not False


def find_dialect(sample: bytes, expected: Expected, where: str) -> Dialect:
    refuse_text_formats(sample, where)
    if footer := ROW_COUNT.search(sample, max(0, len(sample) - 100)):
        sample = sample[: footer.start()]
    if len(sample) > _SAMPLE_BYTES and (lines := sample.count(b"\n", 0, _SAMPLE_BYTES)) > _MOST_TITLE_ROWS:
        sample = b"\n".join(sample.split(b"\n", min(lines, _SAMPLE_ROWS))[:-1]) + b"\n"
    if re.match(rb"\S+ \S+ \{('|\})", sample):
        raise DataError(
            f"{where}, line 1, column 3 is a dict, as NetworkX writes. Write it with data=False or data=['weight']."
        )
    separator, rows = _separator(sample, expected)
    share, width = _fit(rows)
    width = 1 if share < 0.3 and expected.columns == 1 and not expected.names[1:] else width
    if not rows:
        return Dialect(separator=separator, width=0, header=None, first_line=1)
    is_quoted = _QUOTED_ROW_NAMES.match(sample) is not None
    if expected.header is not False and _has_row_names(rows, expected, is_quoted=is_quoted):
        names = ["", *rows[0][1]]
        return Dialect(separator=separator, width=len(names), header=names, first_line=rows[1][0], has_row_names=True)
    start, has_header = _first_row(rows, width, expected, where)
    header = rows[start][1] if has_header else None
    if header and rows[start + 1 : start + 2] and all(re.fullmatch(r"-{2,}[-+]*", cell) for cell in rows[start + 1][1]):
        return Dialect(separator=separator, width=len(header), header=header, first_line=rows[start + 1][0] + 1)
    titles = [" ".join(filter(None, cells)) for _, cells in rows[:start]]
    first_line = rows[start][0] + (1 + "".join(header).count("\n") if header else 0)
    return Dialect(
        separator=separator,
        width=len(header) if header else width,
        header=header,
        first_line=first_line,
        titles=titles,
    )
