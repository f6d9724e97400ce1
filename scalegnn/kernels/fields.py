"""Cutting UTF-8 text into the fields of a table.

Arrow's reader has no comments, no runs of blanks as a separator and no line numbers, and it takes an unclosed quote
for the start of one long field.
"""

from typing import NamedTuple

import numpy as np

from scalegnn.kernels.jit import inline, kernel
from scalegnn.kernels.simd import lowest_bit
from scalegnn.kernels.words import load_word, marks_of, store_word

BLANKS = 32  # as the separator: any run of spaces and tabs
_TAB, _LF, _CR, _SPACE, _QUOTE, _HASH, _PERCENT = b'\t\n\r "#%'


class Fields(NamedTuple):
    """Field f is `text[offsets[f]:offsets[f + 1]]`, and record r the fields from `firsts[r]` to `firsts[r + 1]`."""

    text: np.ndarray
    offsets: np.ndarray
    firsts: np.ndarray
    lines: np.ndarray  # where each record starts, from 0
    used: int  # bytes; the rest is the start of a record
    lines_used: int
    comments: int
    bad_field: int  # in the record after the last, the field with a stray quote; or -1


@inline
def _is_blank(byte: int, separator: int) -> bool:
    return byte == _SPACE or (byte == _TAB and separator != _TAB)


@inline
def _ends_line(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)


@kernel
def _split(
    data: np.ndarray, separator: int, text: np.ndarray, offsets: np.ndarray, firsts: np.ndarray, lines: np.ndarray
) -> tuple[int, int, int, int, int]:
    """`data` ends with a line break, so no loop over a line can pass its end."""
    size, at, line, records, fields, filled, comments = len(data), 0, 0, 0, 0, 0, 0
    other = _TAB if separator == BLANKS else separator
    offsets[0] = firsts[0] = 0
    while at < size:
        began, lines[records], start = at, line, filled
        while _is_blank(data[at], separator):
            at += 1
        if (data[at] == _HASH or data[at] == _PERCENT) and (
            separator == BLANKS or data[at + 1] == _SPACE or _ends_line(data[at + 1])
        ):
            comments += 1
            while not _ends_line(data[at]):
                at += 1
        while not _ends_line(data[at]):
            if data[at] == _QUOTE:
                at += 1
                while at < size and (data[at] != _QUOTE or data[at + 1] == _QUOTE):
                    line += 1 if data[at] == _LF else 0
                    text[filled], filled, at = data[at], filled + 1, at + (2 if data[at] == _QUOTE else 1)
                if at >= size:
                    return records, began, lines[records], comments, -1
                at += 1
                while separator != BLANKS and _is_blank(data[at], separator):
                    at += 1
                if data[at] != separator and data[at] != other and not _ends_line(data[at]):
                    return records, began, lines[records], comments, fields - firsts[records]
            else:
                while at + 8 <= size:
                    word = load_word(data, at)
                    store_word(text, filled, word)
                    ends = marks_of(word, separator) | marks_of(word, other) | marks_of(word, _LF) | marks_of(word, _CR)
                    count = int(np.int64(lowest_bit(ends))) >> 3 if ends else 8
                    filled, at = filled + count, at + count
                    if ends:
                        break
                byte = data[at]
                while byte != separator and byte != other and not _ends_line(byte):
                    text[filled], filled, at = byte, filled + 1, at + 1
                    byte = data[at]
                while filled > offsets[fields] and _is_blank(text[filled - 1], separator):
                    filled -= 1
            fields += 1
            offsets[fields] = filled
            if not _ends_line(data[at]):
                at += 1
                while _is_blank(data[at], separator):
                    at += 1
                if _ends_line(data[at]) and separator != BLANKS:
                    fields += 1
                    offsets[fields] = filled
        at += 2 if data[at] == _CR and at + 1 < size and data[at + 1] == _LF else 1
        line += 1
        if filled > start:
            records += 1
            firsts[records] = fields
        fields = firsts[records]
    return records, size, line, comments, -1


def split_fields(data: bytes, separator: int) -> Fields:
    """Blanks around a field go, and so do comments and rows with no text. `data` is whole lines, under 2 GiB."""
    if data[-1:] not in b"\r\n":
        raise ValueError("The text must end with a line break.")
    text = np.empty(len(data), np.uint8)
    offsets, firsts, lines = (np.empty(len(data) + 2, np.int32) for _ in range(3))
    records, *rest = _split(np.frombuffer(data, np.uint8), separator, text, offsets, firsts, lines)
    return Fields(text, offsets[: firsts[records] + 1], firsts[: records + 1], lines[:records], *rest)
