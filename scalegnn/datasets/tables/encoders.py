"""From a column to features, in a way that is stored and can be repeated on other rows."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from scalegnn.datasets.tables import limits
from scalegnn.datasets.tables.cells import MISSING, Cells, any_match, is_list, is_text
from scalegnn.datasets.tables.column_names import folded
from scalegnn.datasets.tables.text_models import Embedded
from scalegnn.datasets.tables.tfidf import Tfidf
from scalegnn.errors import DataError
from scalegnn.graph.features import FeatureSource, Rows, SparseFeatures, checked_rows, checked_sparse

# A column with a smaller share of numbers is one of words. With a larger, the words are mistakes.
_MOSTLY = 0.8
# Unless it is asked for, a column of words is left out if it has more values than this, or nearly one a row.
_USUAL_CATEGORIES, _FEW_ROWS = 1000, 20
# Features are translated so many values at a time. A row of sparse ones counts as a long text.
_VALUES_AT_ONCE, _WORDS_A_ROW = 1 << 23, 1024
_NUMERIC = ("number", "vector", "structure")


class Unusable(Exception):
    """Why a column makes no feature."""


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """Numbers become (value - shift) / scale, with `fill` in a gap; words, a 0 or 1 for each of `values`.

    With `marks_gaps` one more feature is 1 where the row had none. `kind` is number, vector, structure, category
    or tags.
    """

    name: str
    kind: str
    shift: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    fill: list[float] = field(default_factory=list)
    marks_gaps: bool = False
    date_form: str | None = None  # of dates as text
    values: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        return len(self.shift) + len(self.values) + (1 if self.marks_gaps else 0)

    def is_valid(self) -> bool:
        numbers = np.array([self.shift, self.scale, self.fill], float)
        are_words = all(isinstance(text, str) for text in self.values)
        return are_words and bool(np.isfinite(numbers).all() and numbers[1].all())

    def scaled(self, raw: np.ndarray) -> np.ndarray:
        gaps = np.isnan(raw)
        out = (np.where(gaps, self.fill, raw) - self.shift) / self.scale
        return np.hstack([out, gaps.all(1, keepdims=True)] if self.marks_gaps else [out]).astype(np.float32)

    def encode(self, cells: Cells, decimal: str | None) -> np.ndarray:
        if self.kind in _NUMERIC:
            cells = cells.days(self.date_form) if self.date_form else cells
            return self.scaled(numbers_in(cells, decimal, len(self.shift) if self.kind == "vector" else None))
        owners, words = _words(cells, as_lists=self.kind == "tags")
        places = pc.index_in(words, pa.array(self.values, words.type)).fill_null(-1).to_numpy()
        out = np.zeros((len(cells.values), self.width), np.float32)
        out[owners[places >= 0], places[places >= 0]] = 1
        return out


ColumnEncoder: TypeAlias = Encoder | Tfidf | Embedded
# One column's features, for some rows.
Part: TypeAlias = "np.ndarray | scipy.sparse.csr_matrix"


def numbers_in(cells: Cells, decimal: str | None, width: int | None) -> np.ndarray:
    """[rows, width] with NaN for gaps; one column if `width` is None."""
    if cells.values.null_count == len(cells.values):
        return np.full((len(cells.values), width or 1), np.nan)
    if width is None:
        booleans = cells.booleans()
        return (cells.numbers(decimal) if booleans is None else booleans)[:, None]
    if (found := cells.lists(always=True)) is None:
        raise cells.error(0, f"it must hold lists of {width} numbers.")
    cells.refuse((found[0] > 0) & (found[0] != width), f"is not a list of {width} numbers, as the others are.")
    out = np.full((len(found[0]), width), np.nan)
    out[found[0] > 0] = found[1].with_gaps(MISSING).numbers(decimal or ".").reshape(-1, width)
    return out


def _words(cells: Cells, *, as_lists: bool) -> tuple[np.ndarray, pa.Array]:
    """Each word's row, and the words."""
    if not as_lists or (found := cells.lists(always=True)) is None:
        return np.arange(len(cells.values)), cells.words()
    return np.repeat(np.arange(len(found[0])), found[0].clip(min=0)), found[1].words()


class Moments:
    """Of the training rows of a matrix that comes in chunks."""

    def __init__(self, width: int) -> None:
        self._count, self._mean, self._squares = np.zeros(width), np.zeros(width), np.zeros(width)
        self._is_flag, self._has_gaps = np.ones(width, bool), False

    def add(self, raw: np.ndarray, is_training: np.ndarray) -> None:
        self._has_gaps |= bool(np.isnan(raw).all(1).any())
        known = ~np.isnan(rows := raw[is_training].astype(np.float64))
        self._is_flag &= ((rows == 0) | (rows == 1) | ~known).all(0)
        count = known.sum(0)
        mean = np.nansum(rows, 0) / count.clip(min=1)
        total, gap = (self._count + count).clip(min=1), mean - self._mean
        self._squares += np.nansum((rows - mean) ** 2, 0) + gap**2 * self._count * count / total
        self._mean, self._count = self._mean + gap * count / total, self._count + count

    def encoder(self, name: str, kind: str) -> Encoder:
        """Columns of 0 and 1 stay as they are: scaling would blow up the rare ones."""
        spread = np.sqrt(self._squares / self._count.clip(min=1))
        scale = np.where(self._is_flag | (spread <= 1e-12 * np.abs(self._mean)), 1, spread)
        shift = np.where(self._is_flag, 0, self._mean)
        return Encoder(
            name=name,
            kind=kind,
            shift=shift.tolist(),
            scale=scale.tolist(),
            fill=self._mean.tolist(),
            marks_gaps=self._has_gaps,
        )


def holds_numbers(cells: Cells) -> bool:
    """Codes such as 00501 are words."""
    has_codes = is_text(cells.values.type) and any_match(cells.values, r"^0\d+$")
    return not has_codes and cells.share_of_numbers() >= _MOSTLY


def kind_of(cells: Cells) -> tuple[str, int | None]:
    """And the length of a vector. For dates as text, the kind is their form."""
    kind = cells.values.type
    if cells.values.null_count == len(cells.values):
        raise Unusable("it is empty")
    if not is_list(kind) and (pa.types.is_nested(kind) or re.search("binary|<|interval", str(kind))):
        raise Unusable(f"it holds {kind}")
    if cells.booleans() is not None or holds_numbers(cells):
        return "number", None
    if forms := cells.date_forms():
        if len(forms) > 1:
            raise Unusable("its dates could have the day or the month first: write them as 2024-01-31")
        return forms[0], None
    if (found := cells.lists()) is None:
        return "category", None
    lengths, items = found[0][found[0] > 0], found[1]
    if not len(lengths) or pa.types.is_nested(items.values.type) or "binary" in str(items.values.type):
        raise Unusable("its lists are empty, nested or binary")
    numeric = items.share_of_numbers() >= _MOSTLY
    whole = pa.types.is_integer(items.values.type) or (is_text(items.values.type) and not items.decimal_marks())
    if numeric and (lengths.min() == lengths.max() or not whole):
        return "vector", int(np.bincount(lengths).argmax())
    return "tags", None


def fit_numbers(
    chunks: Iterator[Cells], name: str, width: int | None, is_training: np.ndarray, decimal: str | None
) -> Encoder:
    moments, done = Moments(width or 1), 0
    for cells in chunks:
        moments.add(numbers_in(cells, decimal, width), is_training[done : done + len(cells.values)])
        done += len(cells.values)
    return moments.encoder(name, "number" if width is None else "vector")


def fit_words(cells: Cells, kind: str, *, is_asked: bool) -> Encoder:
    """The words of all rows count, so that a run which knows other words can still read the features."""
    distinct = pc.unique(words := _words(cells, as_lists=kind == "tags")[1].drop_null())
    if not is_asked and (len(distinct) > _USUAL_CATEGORIES or len(distinct) > max(_FEW_ROWS, len(words) / 2)):
        raise Unusable(f"it is text with {len(distinct):,} different values")
    if len(distinct) > limits.CATEGORIES:
        raise Unusable(f"it has {len(distinct):,} different values, and the limit is {limits.CATEGORIES:,}")
    return Encoder(name=cells.name, kind=kind, values=sorted(distinct.to_pylist()))


def read_encoders(
    stored: Mapping[str, Iterable[dict]], where: object, *, of_edges: bool = False
) -> list[ColumnEncoder]:
    """Those of the nodes' columns in a stored encoding, or those of the edges', which may be none."""
    classes: dict[str, type[ColumnEncoder]] = {Tfidf.kind: Tfidf, Embedded.kind: Embedded}
    try:
        if of_edges:
            found: list[ColumnEncoder] = [Encoder(**one) for one in stored.get("edge_columns", ())]
        else:
            found = [classes.get(one["kind"], Encoder)(**one) for one in stored["columns"]]
        for one in found:
            if not (isinstance(one.name, str) and one.is_valid()):
                raise ValueError(one.name)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{where} has a damaged encoding of features ({error!r}).") from error
    return found


def joined(parts: Sequence[Part], where: str, first_node: int) -> Rows:
    """The features of several columns side by side. They are sparse if those of any column are."""
    if not any(map(scipy.sparse.issparse, parts)):
        return checked_rows(np.hstack(parts), where, first_node)
    checked = [checked_rows(one, where, first_node) if isinstance(one, np.ndarray) else one for one in parts]
    matrix = scipy.sparse.hstack([scipy.sparse.csr_matrix(one) for one in checked], format="csr")
    matrix.sort_indices()
    return checked_sparse(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1], where)


def _obstacle(wanted: ColumnEncoder, other: ColumnEncoder | None) -> str | None:
    """Why what `other` encoded cannot be turned into what `wanted` would have, if it cannot."""
    if other is None:
        return "lacks it"
    if isinstance(wanted, Tfidf) and isinstance(other, Tfidf):
        return None if wanted.can_translate(other) else "has another vocabulary for it"
    if isinstance(wanted, Embedded) and isinstance(other, Embedded):
        return None if wanted.has_same_model(other) else f"has it from another model than {wanted.model}"
    if isinstance(wanted, Encoder) and isinstance(other, Encoder):
        has_same_numbers = len(other.shift) == len(wanted.shift)
        if has_same_numbers and (wanted.kind, other.kind) != ("category", "tags"):
            return None
    return f"has it as {other.kind}"


def _again(wanted: ColumnEncoder, other: ColumnEncoder, part: Part) -> Part:
    if isinstance(wanted, Tfidf) and isinstance(other, Tfidf):
        return wanted.translate(scipy.sparse.csr_matrix(part), other)
    rows = part if isinstance(part, np.ndarray) else part.toarray()
    if not (isinstance(wanted, Encoder) and isinstance(other, Encoder)):  # one model's embeddings
        return rows
    if wanted.kind not in _NUMERIC:
        places = {word: k for k, word in enumerate(other.values)}
        return np.pad(rows, ((0, 0), (0, 1)))[:, [places.get(word, -1) for word in wanted.values]]
    raw = rows[:, : len(other.shift)].astype(np.float64) * other.scale + other.shift
    if not other.marks_gaps:
        return wanted.scaled(raw)
    # An edge that was merged from several rows has the share of them with a gap as its mark, and that share of `fill`.
    share = rows[:, -1:]
    out = wanted.scaled(np.where(share > 0.999, np.nan, raw + share * np.subtract(wanted.fill, other.fill)))
    if wanted.marks_gaps:
        out[:, -1:] = share
    return out


def translated(
    features: FeatureSource, current: Sequence[ColumnEncoder], wanted: Sequence[ColumnEncoder], name: str
) -> Iterator[Rows]:
    """Features that `current` encoded, as `wanted` would have."""
    starts = np.cumsum([0, *(one.width for one in current)])
    if starts[-1] != features.shape[1]:
        raise DataError(f"The encoding of {name} does not fit its features. Import its tables with --like RUN.")
    by_name = {folded(one.name): (one, start) for one, start in zip(current, starts, strict=False)}
    for one in wanted:
        if obstacle := _obstacle(one, by_name.get(folded(one.name), (None,))[0]):
            raise DataError(
                f"The run reads {one.name!r} as {one.kind}, and {name} {obstacle}. Import its tables with --like RUN."
            )
    dense_width = sum(one.width for one in (*current, *wanted) if not isinstance(one, Tfidf))
    is_sparse = isinstance(features, SparseFeatures)
    step = max(1, _VALUES_AT_ONCE // (dense_width + (_WORDS_A_ROW if is_sparse else features.shape[1])))
    for first in range(0, features.shape[0], step):
        ids, parts = np.arange(first, min(first + step, features.shape[0])), []
        if isinstance(chunk := features.rows(ids), SparseFeatures):
            rows = scipy.sparse.csr_matrix((chunk.values, chunk.indices, chunk.indptr), shape=chunk.shape)
        else:
            rows = chunk.read(np.arange(len(ids)))
        for one in wanted:
            other, start = by_name[folded(one.name)]
            parts.append(_again(one, other, rows[:, start : start + other.width]))
        yield joined(parts, name, first)
