"""What the cells of a column mean: gaps, ids, numbers, truth values and lists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalegnn.errors import DataError

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
# Among numbers these are gaps too. Among words they could be words.
NO_NUMBER = ("-", "?", ".", "None", "none", "na", "NAN", "Null")
_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_END = r"([eE][-+]?\d+)?$"
# For each decimal mark: the numbers that it allows, with the other mark, a space or an apostrophe between thousands.
_FORMS = {
    ".": r"^[-+]?(\d+\.?\d*|\.\d+|[1-9]\d{0,2}(,\d\d)*([,' \x{a0}\x{202f}\x{2019}]\d{3})+(\.\d*)?|(?i:inf(inity)?))"
    + _END,
    ",": r"^[-+]?(\d+,?\d*|,\d+|[1-9]\d{0,2}([.' \x{a0}\x{202f}\x{2019}]\d{3})+(,\d*)?|(?i:inf(inity)?))" + _END,
}
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y")
_NUMBERS_WITH_COMMAS = r"^[-+]?[\d.]+([eE][-+]?\d+)?(\s*,\s*([-+]?[\d.]+([eE][-+]?\d+)?|nan|NaN|NA))*,?$"
# Whole numbers as pandas writes floats, and as NumPy's savetxt does unless it is given a format.
_POINT_ZERO, _SAVETXT = r"^-?\d+\.0+$", r"^-?\d\.\d{18}e\+\d\d$"
_ITEM = r"""^['"](.*)['"]$"""


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or str(kind) == "string_view"


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def all_match(texts: pa.Array, pattern: str) -> bool:
    """Gaps are passed over, but some text must match."""
    return bool(pc.all(pc.match_substring_regex(texts, pattern)).as_py())


def any_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def mask(flags: pa.Array) -> np.ndarray:
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False), bool)


@dataclass(frozen=True, eq=False)
class Cells:
    """A column's values, and the place of each for an error."""

    values: pa.Array
    name: str
    where: Callable[[int], str]

    def error(self, row: int, problem: str) -> DataError:
        return DataError(f"{self.where(int(row))}, column {self.name!r}: {problem}")

    def refuse(self, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            raise self.error(row := int(wrong.argmax()), f"{self.values[row].as_py()!r:.80} {problem}")

    def with_values(self, values: pa.Array) -> "Cells":
        return Cells(values, self.name, self.where)

    def with_gaps(self, missing: Sequence[str]) -> "Cells":
        """Text is trimmed, and what stands for a gap becomes null."""
        values = self.values
        if pa.types.is_floating(values.type):
            values = values.cast(pa.float32()) if pa.types.is_float16(values.type) else values
            return self.with_values(pc.if_else(pc.is_nan(values), None, values))
        if not is_text(values.type):
            return self
        values = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
        return self.with_values(pc.if_else(pc.is_in(values, pa.array(["", *missing], values.type)), None, values))

    def texts(self) -> pa.Array:
        """As Arrow's large strings. A whole number has no decimals, though pandas may hold it as a float."""
        values = self.values
        try:
            if pa.types.is_floating(values.type) and pc.all(pc.equal(pc.floor(values), values)).as_py() is not False:
                values = values.cast(pa.int64())
            if pa.types.is_decimal(values.type):
                return _without_point_zero(values.cast(pa.large_string()))
            if pa.types.is_fixed_size_binary(values.type) or isinstance(values.type, pa.BaseExtensionType):
                items = [one.hex() if isinstance(one, bytes) else one for one in values.to_pylist()]
                return pa.array([None if one is None else str(one) for one in items], pa.large_string())
            return values.cast(pa.large_string())
        except pa.ArrowException as error:
            raise self.error(0, f"its {values.type} values cannot be read as text ({error}).") from error

    def words(self) -> pa.Array:
        """`texts`, where 2.0 is 2: pandas writes a column of whole numbers so once it has had a gap."""
        return _without_point_zero(self.texts())

    def were_floats(self) -> bool:
        """Whether all cells are whole numbers that are written like 2.0, or like 2.000000000000000000e+00."""
        if not is_text(self.values.type):
            return False
        parts = (self.values[:16], self.values)  # the first few settle it quickly for most columns
        if all(all_match(one.cast(pa.large_string()), _POINT_ZERO) for one in parts):
            return True
        return all(_whole_numbers(one.cast(pa.large_string())) is not None for one in parts)

    def ids(self, were_floats: bool | None = None) -> pa.Array:
        if pa.types.is_floating(self.values.type):
            exact = 2.0 ** (53 if pa.types.is_float64(self.values.type) else 24)
            numbers = self.values.cast(pa.float64()).to_numpy(zero_copy_only=False)
            self.refuse(
                ~(np.abs(numbers) < exact), "is missing, or too large to be exact as a float. Use text or integers."
            )
        texts = self.texts() if not pa.types.is_string(self.values.type) else self.values
        if self.were_floats() if were_floats is None else were_floats:
            whole = _whole_numbers(texts)
            texts = _without_point_zero(texts) if whole is None else whole
        sizes = pc.binary_length(texts)
        if texts.null_count or pc.min(sizes).as_py() == 0:
            raise self.error(int(np.argmin(sizes.fill_null(0))), "the id is missing. Fill it in, or remove the row.")
        return texts

    def _numerals(self) -> pa.Array:
        values = pc.replace_substring(self.values, "\u2212", "-")
        return pc.if_else(pc.is_in(values, pa.array(NO_NUMBER, values.type)), None, values)

    def share_of_numbers(self) -> float:
        """Of the cells that are not gaps."""
        if not is_text(self.values.type):
            return 0.0 if is_list(self.values.type) else 1.0
        if _cast(self.values) is not None:
            return 1.0
        values = self._numerals()
        fits = mask(pc.match_substring_regex(values, f"{_FORMS['.']}|{_FORMS[',']}"))
        return fits.sum() / max(1, len(values) - values.null_count)

    def decimal_marks(self) -> set[str]:
        """Those that some number here can only be read with."""
        if not is_text(self.values.type) or not any_match(self.values, "[.,]"):
            return set()
        point, comma = (mask(pc.match_substring_regex(self._numerals(), _FORMS[mark])) for mark in ".,")
        return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}

    def numbers(self, decimal: str | None) -> np.ndarray:
        """float64, with NaN for a gap. `decimal` is the table's mark, if that is known."""
        values = self.values
        if is_text(values.type):
            values = self._parsed(decimal)
        elif pa.types.is_temporal(values.type):
            values = values.cast(pa.timestamp("s") if pa.types.is_date(values.type) else values.type)
            values = pc.divide(
                values.cast(pa.int64() if values.type.bit_width == 64 else pa.int32()).cast(pa.float64(), safe=False),
                {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[values.type.unit],
            )
        try:
            out = np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
        except pa.ArrowException as error:
            raise self.error(0, f"its {values.type} values are not numbers.") from error
        self.refuse(np.abs(out) > 3.4e38, "is too large, or infinite. Leave the cell empty, or cap it.")
        return out

    def _parsed(self, decimal: str | None) -> pa.Array:
        if decimal != "," and (quick := _cast(self.values)) is not None:
            return quick
        values, marks = self._numerals(), self.decimal_marks()
        mark = marks.pop() if len(marks) == 1 else decimal
        if mark is None and not marks:
            unclear = mask(pc.match_substring_regex(values, r"^[-+]?\d+,\d+$"))
            self.refuse(unclear, "could have a decimal comma or a comma between thousands. Say which, with --decimal.")
        fits = pc.match_substring_regex(values, _FORMS[mark or "."])
        self.refuse(mask(pc.invert(fits)), "is not a number like the others. Fix it, or name it with --missing.")
        digits = pc.replace_substring_regex(
            values, r"[%s' \x{a0}\x{202f}\x{2019}]|^\+" % ("." if mark == "," else ","), ""
        )
        return pc.replace_substring(digits, ",", ".")

    def date_forms(self) -> list[str]:
        """The ways to read every cell as a date."""
        if not is_text(self.values.type) or not all_match(self.values, r"\d{4}"):
            return []
        first = self.with_values(self.values.drop_null()[:8])
        forms = [form for form in _DATES if not first._dates(form).null_count]
        return [form for form in forms if self._dates(form).null_count == self.values.null_count]

    def _dates(self, form: str) -> pa.Array:
        values = pc.replace_substring_regex(self.values, r"[T ]\d\d?:\d\d.*", "")
        return pc.strptime(values, form, "s", error_is_null=True)

    def days(self, form: str) -> "Cells":
        """Text as dates, without any time of day."""
        if not is_text(self.values.type):
            return self
        dates = self._dates(form)
        self.refuse(mask(pc.and_(dates.is_null(), self.values.is_valid())), f"is not a date of the form {form}.")
        return self.with_values(dates)

    def booleans(self) -> np.ndarray | None:
        """1, 0 and NaN, if every cell says true or false."""
        if not is_text(self.values.type):
            return None
        places = pc.index_in(pc.utf8_lower(self.values), pa.array(list(_BOOLEANS), self.values.type))
        if places.null_count > self.values.null_count:
            return None
        return np.array([*_BOOLEANS.values(), np.nan])[places.fill_null(-1).to_numpy()]

    def lists(self, separators: str = "|;", *, always: bool = False) -> "tuple[np.ndarray, Cells] | None":
        """Each row's number of items (-1 for a gap), and the items. Text is `[a, b]`, `a|b`, `a;b` or `1,2,3`."""
        values = self.values
        if is_text(values.type):
            if has_brackets := all_match(values, r"(?s)^[\[{].*[\]}]$"):
                values, separators = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(values, 1, -1)), ";,"
            used = [mark for mark in separators if pc.any(pc.match_substring(values, mark)).as_py()]
            numerals = all_match(values, r"^[-+\d.eE\s]*$")
            if not used and has_brackets and any_match(values, r"'\s+'"):  # as NumPy prints
                values, used = pc.replace_substring_regex(values, r"'\s+'", "';'"), [";"]
            if not used and all_match(values, _NUMBERS_WITH_COMMAS) and any_match(values, ","):
                used = [","]
            if used:
                values = pc.split_pattern(values, used[0])
            elif numerals and (has_brackets or any_match(values, r"\d\s+[-+.\d]")):
                values = pc.utf8_split_whitespace(values)
            elif always or has_brackets:
                values = pc.split_pattern(values, "\0")
            else:
                return None
        elif not is_list(values.type):
            return None
        counts, items = pc.list_value_length(values).fill_null(0).to_numpy(), pc.list_flatten(values)
        items = items.dictionary_decode() if pa.types.is_dictionary(items.type) else items
        owners = np.repeat(np.arange(len(counts)), counts)
        if is_text(items.type):
            items = pc.utf8_trim_whitespace(items.cast(pa.large_string()))
            items = pc.replace_substring_regex(items, _ITEM, r"\1") if is_text(self.values.type) else items
            owners, items = owners[kept := mask(pc.not_equal(items, ""))], items.filter(kept)
        counts = np.where(mask(pc.is_null(values)), -1, np.bincount(owners, minlength=len(counts)))
        return counts, Cells(items, self.name, lambda item: self.where(owners[item]))


def _without_point_zero(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$|^(0)E-\d+$", r"\1\2")


def _whole_numbers(texts: pa.Array) -> pa.Array | None:
    """The digits of whole numbers that savetxt wrote; None if the texts are anything else."""
    if not all_match(texts, _SAVETXT):
        return None
    numbers = texts.cast(pa.float64())
    if not pc.all(pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**53))).as_py():
        return None
    return numbers.cast(pa.int64()).cast(texts.type)


def _cast(values: pa.Array) -> pa.Array | None:
    """A failed cast is slow, so a few cells are tried first."""
    try:
        values[:64].cast(pa.float64())
        return values.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
