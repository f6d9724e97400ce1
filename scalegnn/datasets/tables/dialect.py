"""How a text table is laid out: its separator, the lines above it, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from scalegnn.errors import DataError, OptionError
from scalegnn.kernels.fields import BLANKS, split_fields

SOURCES = {"source", "src", "from", "origin", "head", "start", "sender", "fromnode", "node1", "id1", "u"}
TARGETS = {"target", "dst", "dest", "destination", "to", "tail", "end", "receiver", "tonode", "node2", "id2", "v"}
_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " ", "whitespace": " "}
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_PAIRS = ("01", "12", "AB", "ab")
_SAMPLE_BYTES, _SAMPLE_ROWS, _MOST_TITLE_ROWS = 1 << 20, 2000, 30
Row = tuple[int, list[str]]  # its line, from 1, and its cells


def folded(name: str) -> str:
    """A column's name as it is compared."""
    return " ".join(name.casefold().split())


def role(name: str) -> str:
    """ "Source ID" -> "source" """
    word = re.sub(r"[\W_]", "", name.casefold())
    return word if word in SOURCES | TARGETS else re.sub(r"(?<=.)(node)?(id)?$", "", word, count=1)


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What the caller knows of a table."""

    columns: int = 1  # at least
    names: Sequence[str] = ()  # of columns that it must have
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


def _shape(cell: str) -> str:
    return re.sub(r"(.)\1+", r"\1", re.sub(r"\d", "9", re.sub("[A-Z]", "A", re.sub(r"[^\W\dA-Z]", "a", cell))))


def _names_columns(cells: list[str], expected: Expected) -> bool:
    if expected.names:
        return {folded(name) for name in expected.names} <= set(map(folded, cells))
    roles = set(map(role, cells))
    if expected.columns > 1:
        return bool(roles & SOURCES and roles & TARGETS) and roles & (SOURCES | TARGETS) != {"u", "v"}
    return bool(roles & {"id", "node"})


def _is_header(first: list[str], rest: list[list[str]], expected: Expected) -> bool | None:
    ids = first[: expected.columns]
    if expected.is_id and any(expected.is_id(ids)):
        return False
    if not first[0] and all(first[1:]):  # the unnamed index that pandas writes
        return True
    stems = [re.fullmatch(r"(\D*?)([0-2AaBb])", cell) for cell in ids]
    if len(ids) == 2 and stems[0] and stems[1] and stems[0][1] == stems[1][1] and stems[0][2] + stems[1][2] in _PAIRS:
        alike = re.compile(rf"{re.escape(stems[0][1])}(-?\d+|\w)")
        if rest and not any(alike.fullmatch(cell) for row in rest for cell in row[:2]):
            return True  # protein1,protein2 above names of another kind
    columns = [[row[k] for row in rest if row[k]] for k in range(len(first))]
    numeric = [k for k, cells in enumerate(columns) if cells and all(map(_NUMBER.fullmatch, cells)) and first[k]]
    if numeric:
        return not all(_NUMBER.fullmatch(first[k]) or first[k].casefold() in ("na", "nan", "null") for k in numeric)
    if any(map(_NUMBER.fullmatch, first)) or set(ids) & {cell for row in rest for cell in row[: expected.columns]}:
        return False
    if any(first[k] in columns[k] for k in range(expected.columns, len(first))):
        return False
    if expected.is_id and rest and all(expected.is_id(rest[0][: expected.columns])):
        return True
    shapes = {_shape(cell) for cells in columns[: expected.columns] for cell in cells}
    if shapes and all("9" in shape for shape in shapes) and not shapes & set(map(_shape, ids)):
        return True
    return False if all("9" in _shape(cell) and _shape(cell) in shapes for cell in ids) else None


def _could_be_header(rows: list[Row], place: int, width: int, expected: Expected) -> bool:
    """Data may hold words such as id or start and end. Above a header stand only titles, which look like no data."""
    cells, above = rows[place][1], [cells for _, cells in rows[:place] if sum(map(bool, cells)) == width]
    if expected.is_id and all(expected.is_id(cells[: expected.columns])):
        return False
    words = {cell for _, cells in rows[place + 1 :] for cell in cells[: expected.columns]}
    return len(above) < 4 and all(re.search(r"[\s:]", one[0]) or _is_spaced_title(one, words) for one in above)


def _is_spaced_title(cells: list[str], words: set[str]) -> bool:
    return cells[0][:1].isupper() and cells[-1].islower() and len(cells) > 1 and not words & set(cells)


def find_dialect(sample: bytes, expected: Expected, where: str) -> Dialect:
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
    named = [k for k, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]) if _names_columns(cells, expected)]
    if named and not expected.names and not _could_be_header(rows, named[0], width, expected):
        named = []
    if named and expected.header is not False and sum(map(bool, rows[named[0]][1])) >= min(2, width):
        start, has_header = named[0], True
    else:
        full = [len(cells) == width and sum(map(bool, cells)) >= min(2, width) for _, cells in rows]
        start = full.index(True) if True in full[:_MOST_TITLE_ROWS] else 0
        # A row of numbers above the table is no title, and must not be passed over.
        start = next((k for k in range(start) if _NUMBER.fullmatch(rows[k][1][0])), start)
        (line, first), rest = rows[start], [cells for _, cells in rows[start + 1 :] if len(cells) == width]
        found = expected.header
        if found is None:
            found = len(first) == width and _is_header(first, rest, expected)
        if found is None and not expected.names:
            raise DataError(
                f"{where}, line {line}, column 1: {', '.join(first[:4])!r} could be a header or data. Say which "
                "files have a header, with --header."
            )
        has_header = bool(found) if expected.is_later_part else found is not False
    header = rows[start][1] if has_header else None
    if header and rows[start + 1 : start + 2] and all(re.fullmatch(r"-{2,}[-+]*", cell) for cell in rows[start + 1][1]):
        return Dialect(separator=separator, width=len(header), header=header, first_line=rows[start + 1][0] + 1)
    titles = [" ".join(filter(None, cells)) for _, cells in rows[:start]]
    first_line = rows[start][0] + (1 + "".join(header).count("\n") if header else 0)
    return Dialect(
        separator=separator, width=len(header) if header else width, header=header, first_line=first_line, titles=titles
    )
