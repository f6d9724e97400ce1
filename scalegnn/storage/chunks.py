"""An array in a store, read in checksummed chunks: through memory, then the disk, then the store."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np
import xxhash

from scalegnn.errors import DataError
from scalegnn.files import locked, writing
from scalegnn.graph.arrays import Entry, map_array
from scalegnn.storage.stores import Store, chunk_bytes, place_of, span_bytes, total_bytes

_REQUEST_BYTES = 4 << 20
# Reads in rising order meet again the chunks at their ends.
_RECENT_CHUNKS = 2


def _is_intact(entry: Entry, chunk: int, data: bytes | memoryview) -> bool:
    return xxhash.xxh3_64_hexdigest(data) == entry["xxh3_64"][chunk]


def _requests(entry: Entry, chunks: Iterable[int]) -> list[range]:
    """Runs of the sorted `chunks`, each in one file."""
    runs: list[range] = []
    for chunk in chunks:
        joins = runs and runs[-1].stop == chunk and place_of(entry, chunk)[1] > 0
        if joins and (len(runs[-1]) + 1) * chunk_bytes(entry) <= _REQUEST_BYTES:
            runs[-1] = range(runs[-1].start, chunk + 1)
        else:
            runs.append(range(chunk, chunk + 1))
    return runs


def _fetched(store: Store, entry: Entry, run: range) -> list[memoryview]:
    """Bytes can also be spoilt on the way, so a bad chunk gets a second try."""
    size = chunk_bytes(entry)
    for _ in range(2):
        data = memoryview(store.read(entry, run) if span_bytes(entry, run) else b"")
        store.traffic.add(fetched_bytes=len(data))
        pieces = [data[k * size : (k + 1) * size] for k in range(len(run))]
        bad = [chunk for chunk, piece in zip(run, pieces, strict=True) if not _is_intact(entry, chunk, piece)]
        if not bad:
            return pieces
    raise DataError(
        f"{store.name_of(entry, bad[0])} is damaged or was replaced: chunk {bad[0]} fails its checksum. Load the "
        "graph again; if this stays, import it again."
    )


def fetch(store: Store, entry: Entry, chunks: Iterable[int], use: Callable[[int, memoryview], None]) -> None:
    """Call `use` with each chunk, on several threads and in any order."""
    pending = _requests(entry, chunks)[::-1]

    def drain(number: int) -> None:
        try:
            while number < store.parallel:
                try:
                    run = pending.pop()
                except IndexError:
                    return
                for chunk, data in zip(run, _fetched(store, entry, run), strict=True):
                    use(chunk, data)
        except BaseException:
            pending.clear()
            raise

    more_threads = min(store.parallel, len(pending)) - 1
    with ThreadPoolExecutor(max(1, more_threads), thread_name_prefix="scalegnn-fetch") as pool:
        others = [pool.submit(drain, 1 + number) for number in range(more_threads)]
        with store.given_up_on_interrupt():
            drain(0)
            for other in others:
                other.result()


class Mirror:
    """The whole array in a file of the cache, mapped. It holds anything until `verify` has run."""

    def __init__(self, store: Store, entry: Entry, path: Path) -> None:
        self._store, self._entry, self._path = store, entry, path
        with locked(path), writing(path), open(path, "ab") as file:
            if file.tell() != total_bytes(entry):
                file.truncate(total_bytes(entry))
        self.array = map_array(path.parent, entry | {"file": path.name}).array
        self.checksums, self.is_full = entry["xxh3_64"], False

    def verify(self, advance: Callable[[int], None] = lambda size: None) -> None:
        """Fetch the chunks that are absent or damaged. A byte for each tells which are worth checking."""
        if self.is_full:
            return
        entry, size, traffic = self._entry, chunk_bytes(self._entry), self._store.traffic
        data, marks = self.array.reshape(-1).view(np.uint8), self._path.with_suffix(".have")
        one_writer = threading.Lock()
        with locked(self._path), writing(self._path), traffic.waiting():
            marks.touch()
            have, missing = marks.read_bytes().ljust(len(self.checksums), b"\0"), []
            for chunk in range(len(self.checksums)):
                if have[chunk] and _is_intact(entry, chunk, (piece := data[chunk * size : (chunk + 1) * size]).data):
                    traffic.add(disk_hit_bytes=len(piece))
                    advance(len(piece))
                else:
                    missing.append(chunk)
            with open(self._path, "r+b") as file, open(marks, "r+b") as marking:

                def use(chunk: int, piece: memoryview) -> None:
                    with one_writer:
                        for stream, offset, content in ((file, chunk * size, piece), (marking, chunk, b"\1")):
                            stream.seek(offset)
                            stream.write(content)
                            stream.flush()
                        advance(len(piece))

                fetch(self._store, entry, missing, use)
        self.is_full = True


class ChunkedArray:
    """Stands where an array would, and gives its rows on request. No kernel can read it.

    Its first `kept` chunks stay on the disk, as `stem.N`. An epoch goes round all chunks, so a cache that dropped
    the oldest would never hold the next.
    """

    def __init__(self, store: Store, entry: Entry, stem: Path, kept: int) -> None:
        self._store, self.entry, self._stem, self._kept = store, entry, stem, kept
        self.shape, self.dtype = tuple(entry["shape"]), np.dtype(entry["dtype"]).newbyteorder("<")
        self.nbytes, self.checksums = total_bytes(entry), list(entry["xxh3_64"])
        self._recent: dict[int, bytes] = {}

    @property
    def array(self) -> np.ndarray:
        return cast(np.ndarray, self)

    def __len__(self) -> int:
        return self.shape[0]

    def verify(self) -> None:
        """Each chunk is checked when it is read."""

    def _each(self, chunks: Sequence[int], use: Callable[[int, np.ndarray], None]) -> None:
        """Call `use` with the first row and the rows of each of the sorted `chunks`."""
        entry, traffic, missing = self.entry, self._store.traffic, []

        def hand_over(chunk: int, data: bytes | memoryview) -> None:
            use(chunk * entry["chunk_rows"], np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:]))
            if chunk == chunks[-1]:
                self._recent[chunk] = bytes(data)

        def arrived(chunk: int, data: memoryview) -> None:
            if chunk < self._kept:  # a reader that meets half of it fails the checksum, and fetches it too
                with suppress(OSError):
                    Path(f"{self._stem}.{chunk}").write_bytes(data)
            hand_over(chunk, data)

        for chunk in chunks:
            if (data := self._recent.get(chunk)) is not None:
                traffic.add(memory_hit_bytes=len(data))
            elif chunk < self._kept and (data := self._from_disk(chunk)) is not None:
                traffic.add(disk_hit_bytes=len(data))
            if data is None:
                missing.append(chunk)
            else:
                hand_over(chunk, data)
        fetch(self._store, entry, missing, arrived)
        for old in list(self._recent)[:-_RECENT_CHUNKS]:
            self._recent.pop(old, None)

    def _from_disk(self, chunk: int) -> bytes | None:
        with suppress(OSError):
            if _is_intact(self.entry, chunk, data := Path(f"{self._stem}.{chunk}").read_bytes()):
                return data
        return None

    def read_runs(self, runs: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with the rows of each of the sorted `runs`, [runs, 2] of start and stop, one after another."""
        runs, chunk_rows = runs[runs[:, 1] > runs[:, 0]], self.entry["chunk_rows"]
        ends = np.cumsum(runs[:, 1] - runs[:, 0])

        def use(first: int, rows: np.ndarray) -> None:
            for k in np.flatnonzero((runs[:, 0] < first + len(rows)) & (runs[:, 1] > first)):
                low, high, shift = max(runs[k, 0], first), min(runs[k, 1], first + len(rows)), ends[k] - runs[k, 1]
                out[low + shift : high + shift] = rows[low - first : high - first]

        if self.nbytes:
            chunks = {
                chunk for start, stop in runs.tolist() for chunk in range(start // chunk_rows, -(-stop // chunk_rows))
            }
            self._each(sorted(chunks), use)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        """A run of rows, or the rows of some numbers. It costs every chunk that holds one of them."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            self.read_runs(np.array([[start, stop]]), out := np.empty((stop - start, *self.shape[1:]), self.dtype))
            return out
        order = np.argsort(rows, kind="stable") if (rows[1:] < rows[:-1]).any() else None
        rows, out = rows if order is None else rows[order], np.empty((len(rows), *self.shape[1:]), self.dtype)

        def use(first: int, found: np.ndarray) -> None:
            run = slice(*np.searchsorted(rows, [first, first + len(found)]))
            out[run if order is None else order[run]] = found[rows[run] - first]

        bounds = np.searchsorted(rows, np.arange(len(self.checksums) + 1) * self.entry["chunk_rows"])
        if self.nbytes:
            with self._store.traffic.waiting():
                self._each(np.flatnonzero(np.diff(bounds)).tolist(), use)
        return out
