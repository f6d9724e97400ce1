"""A text file, packed or not and in any usual encoding, as blocks of whole lines in UTF-8."""

import bz2
import codecs
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from scalegnn.datasets.tables import limits
from scalegnn.errors import DataError, OptionError, StorageError
from scalegnn.progress import format_bytes

_BLOCK_BYTES = 4 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_OPENERS: dict[bytes, Callable] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.input_stream(file, compression="zstd"),
}
_SAVE = "Save it as CSV or Parquet."


def _unpacked(file: IO[bytes], path: Path) -> IO[bytes]:
    """It goes by the content, since a browser may unpack a download and keep its name."""
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"PK\3\4"):
        archive = zipfile.ZipFile(file)
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise DataError(f"{path} is a spreadsheet or a zip of {len(names)} files, and not one table. {_SAVE}")
        return archive.open(names[0])
    return next((opener(file) for magic, opener in _OPENERS.items() if re.match(magic, start)), file)


class Text:
    """Without a byte-order mark or a given `encoding`, text is UTF-8 if it can be, and otherwise Windows-1252."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding = path, encoding
        try:
            if encoding is not None:
                b"\0\0\0\0".decode(encoding)
        except (LookupError, ValueError):
            raise OptionError(f"Unknown encoding {encoding!r}. Use a name such as utf-8 or cp1251.") from None

    def _bytes(self, advance: Callable[[int], None]) -> Iterator[bytes]:
        try:
            with open(self.path, "rb") as file:
                stream, done, total = _unpacked(file, self.path), 0, 0
                while block := stream.read(_BLOCK_BYTES):
                    advance(file.tell() - done)
                    done, total = file.tell(), total + len(block)
                    if total > max(limits.UNPACKED_FREE_BYTES, limits.UNPACKED_RATIO * done):
                        raise DataError(
                            f"{self.path} unpacks to over {limits.UNPACKED_RATIO} times its size, which is the limit. "
                            "If that is right, unpack it first."
                        )
                    yield block
        except (EOFError, OSError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            if isinstance(error, OSError) and error.errno:
                raise StorageError(f"Cannot read {self.path}: {error.strerror}.") from error
            raise DataError(f"{self.path} is cut short or damaged ({error}). Copy or export it again.") from error

    def _utf8(self, advance: Callable[[int], None]) -> Iterator[bytes]:
        """ASCII is the same in both candidates, so the choice can wait for the first other character.

        charset-normalizer judges by how much a text looks like prose, and so misreads or refuses some tables of ids.
        """
        decoder, lines = None, 0
        for number, block in enumerate(self._bytes(advance)):
            if number == 0:
                marked = next((name for mark, name in _MARKS.items() if block.startswith(mark)), None)
                even, odd = (block[k:400:2].count(0) > len(block[:400]) / 4 for k in (0, 1))
                self.encoding = marked or self.encoding or ("utf-16-be" if even else "utf-16-le" if odd else None)
            if self.encoding is None and not block.isascii():
                guess = codecs.getincrementaldecoder("utf-8")("replace").decode(block)
                wrong = guess.count("\ufffd") - block.count("\ufffd".encode())
                self.encoding = "cp1252" if 2 * wrong > len(guess) - len(guess.encode("ascii", "ignore")) else "utf-8"
            if self.encoding is not None:
                decoder = decoder or codecs.getincrementaldecoder(self.encoding)()
                block = self._decoded(decoder, block, lines)
            if b"\0" in block:
                line = 1 + lines + block.count(b"\n", 0, block.index(b"\0"))
                raise DataError(f"{self.path}, line {line} holds a zero byte, so it is not text. {_SAVE}")
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == 10))
            yield block
        if decoder is not None:
            yield self._decoded(decoder, b"", lines)

    def _decoded(self, decoder: codecs.IncrementalDecoder, block: bytes, lines: int) -> bytes:
        try:
            return decoder.decode(block, not block).encode()
        except UnicodeError as error:
            line = 1 + lines + block.count(b"\n", 0, getattr(error, "start", 0))
            raise DataError(
                f"{self.path}, line {line} is not {self.encoding} text. Name its encoding, as in --encoding cp1251."
            ) from error

    def blocks(self, advance: Callable[[int], None] = lambda size: None) -> Generator[bytes, None, None]:
        held = b""
        for block in self._utf8(advance):
            held += block
            cut = 1 + max(held.rfind(b"\n"), held.rfind(b"\r", 0, -1))  # a last CR may be half of a CRLF
            if cut:
                yield held[:cut]
                held = held[cut:]
            if len(held) > limits.LINE_BYTES:
                raise DataError(
                    f"{self.path} has a line of over {format_bytes(limits.LINE_BYTES)}, which is the limit."
                )
        if held := held.rstrip(b"\x1a"):  # the end-of-file mark of DOS
            yield held + b"\n"
