"""The buffer of a streamed graph: a few runs of its parts and its hottest nodes, as a graph of their own."""

import os
import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from scalegnn.files import atomic_folder, locked, short_hash
from scalegnn.graph.blocks import Window
from scalegnn.graph.features import SparseFeatures, affine_of, from_arrays, row_arrays
from scalegnn.graph.hot import Hot
from scalegnn.graph.ids import check_ids, check_offsets
from scalegnn.graph.stored import StoredGraph
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import index_dtype, keep_known
from scalegnn.ranks import local_size
from scalegnn.storage.stores import Store
from scalegnn.storage.streamed import StreamedFeatures, StreamedTopology, joined, joined_offsets

# A window mixes this many runs, so that a batch is not all of one region. Each run wastes a chunk of every array.
_RUNS_A_WINDOW, _LEAST_RUN_BYTES = 8, 8 << 20
# The hottest nodes are held three times: by themselves, and in both windows.
_HOT_SHARE = 0.08
# What a window adds for each node: its offset and its row.
_NODE_BYTES = 16
# Of a memory budget, the buffer takes no more than this.
_BUDGET_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Division:
    """Run k is the rows `cuts[k]` to `cuts[k + 1]`."""

    cuts: np.ndarray
    run_bytes: np.ndarray
    window_bytes: int  # without the hottest nodes, and exceeded by one run at most
    hot_bytes: int
    total_bytes: int


class Buffer:
    """Holds two windows: the one in use and the next. Ranks on a host map one copy of each."""

    def __init__(self, graph: StoredGraph, size: int, folder: Path, store: Store) -> None:
        assert isinstance(graph.topology, StreamedTopology)
        assert isinstance(graph.nodes.features, StreamedFeatures)
        self._topology, self._features = graph.topology, graph.nodes.features
        self._layout, self._all_hot = graph.layout, graph.hot
        self._size, self._folder, self._store = size, folder, store
        self._hot: tuple[int, Hot | None] | None = None
        self._windows: dict[str, Future[Window]] = {}
        self._lock = threading.Lock()

    def _bytes_before(self, rows: np.ndarray) -> np.ndarray:
        topology = self._topology
        edge_bytes = sum(array.dtype.itemsize for array in (topology.indices, topology.weights) if array is not None)
        return topology.indptr[rows] * edge_bytes + self._features.offsets(rows) + _NODE_BYTES * rows

    def divide(self, memory: int | None) -> Division:
        """It depends on the sizes that the user gave, and not on the machine."""
        nodes = self._topology.num_nodes
        size = min(self._size, int(_BUDGET_SHARE * memory)) if memory else self._size
        hot = int(_HOT_SHARE * size) if self._all_hot else 0
        window = max(1, (max(size - 4 * nodes, size // 2) - 3 * hot) // 2)
        run = max(1, min(window // 3, max(_LEAST_RUN_BYTES, window // _RUNS_A_WINDOW)))
        places = np.arange(0, nodes + 1) if nodes < 1 << 16 else np.r_[0 : nodes : nodes >> 16, nodes]
        if self._layout is not None and np.diff(self._bytes_before(self._layout.starts)).max() <= window // 2:
            places = self._layout.starts
        before = self._bytes_before(places)
        nearest = np.rint(np.interp(np.arange(0, before[-1], run), before, np.arange(len(places)))).astype(np.int64)
        cuts = np.union1d(places[nearest], [nodes])
        sizes = np.diff(self._bytes_before(cuts))
        return Division(cuts, sizes, max(1, window - run // 2), hot, size)

    def start(self, runs: np.ndarray, hot_bytes: int) -> "Future[Window]":
        """Begin to load a window, unless it is one of the last two."""
        key = short_hash((runs.tolist(), hot_bytes))
        with self._lock:
            found = self._windows.pop(key, None)
            for old in list(self._windows)[:-1]:
                del self._windows[old]
            if found is None or (found.done() and found.exception()):
                thread = ThreadPoolExecutor(1, thread_name_prefix="scalegnn-window")
                found = thread.submit(self._shared if local_size() > 1 else self._load, runs, hot_bytes, key)
                thread.shutdown(wait=False)
            self._windows[key] = found
        return found

    def window(self, runs: np.ndarray, hot_bytes: int) -> Window:
        with self._store.traffic.waiting():
            return self.start(runs, hot_bytes).result()

    def _hottest(self, size: int) -> Hot | None:
        """As many of the stored ones as fit."""
        if self._hot is None or self._hot[0] != size:
            stored = self._all_hot
            self._hot = size, self._read_hot(stored, size) if stored and len(stored.rows) else None
        elif (hot := self._hot[1]) is not None:
            self._store.traffic.add(memory_hit_bytes=sum(array.nbytes for array in hot.features.arrays.values()))
        return self._hot[1]

    def _read_hot(self, stored: Hot, size: int) -> Hot:
        """The arrays of `stored` are ChunkedArrays, so a slice fetches them."""
        url, edges, features = self._store.url, stored.edges, stored.features
        check_offsets(indptr := edges.indptr[:], edges.num_edges, f"{url}: the edge offsets")
        if isinstance(features, SparseFeatures):
            (features := replace(features, indptr=features.indptr[:])).check_offsets(url)
        streamed = StreamedFeatures(features)
        before = 8 * indptr + streamed.offsets(np.arange(len(indptr)))
        count = int(np.searchsorted(before, size, "right")) - 1
        weights = None if edges.weights is None else edges.weights[: indptr[count]]
        edges = Topology(indptr[: count + 1], edges.indices[: indptr[count]], weights)
        rows = check_ids(stored.rows[:count], self._topology.num_nodes, url)
        return Hot(rows, edges, streamed.runs(np.array([[0, count]])))

    def _load(self, runs: np.ndarray, hot_bytes: int, key: str) -> Window:
        """The hottest nodes come first. One that is in a run too is reached there, where it has all its edges."""
        topology, hot = self._topology, self._hottest(hot_bytes)
        rows = np.concatenate([hot.rows if hot else runs[:0, 0], *(np.arange(start, stop) for start, stop in runs)])
        first = len(rows) - int(np.diff(runs).sum())
        place = np.full(topology.num_nodes, -1, index_dtype(topology.num_nodes))
        place[rows[:first]], place[rows[first:]] = np.arange(first), np.arange(first, len(rows))
        spans = topology.indptr[runs]
        edges = keep_known(
            joined_offsets(hot.edges.indptr if hot else None, topology.indptr, runs),
            topology.checked(joined(hot.edges.indices if hot else None, topology.indices, spans)),
            None if topology.weights is None else joined(hot.edges.weights if hot else None, topology.weights, spans),
            place,
        )
        del place
        features = self._features.runs(runs, hot.features if hot else None)
        return Window(Topology(*edges), features, rows, first, topology.indptr)

    def _shared(self, runs: np.ndarray, hot_bytes: int, key: str) -> Window:
        """The ranks of a host have one parent. The first to ask loads the window."""
        group = self._folder / f"windows-{os.getppid()}"
        with locked(group):
            if not (group / key).exists():
                for old in sorted(group.glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns)[:-1]:
                    shutil.rmtree(old, ignore_errors=True)
                window = self._load(runs, hot_bytes, key)
                arrays = window.topology.arrays | row_arrays(window.features) | {"rows": window.rows}
                with atomic_folder(group / key, owned=lambda _: set()) as folder:
                    for name in arrays:
                        np.save(folder / name, arrays[name])
                del window, arrays
            found = {path.stem: np.asarray(np.load(path, "r")) for path in (group / key).iterdir()}
        features = from_arrays(found, self._features.shape[1], affine_of(self._features))
        edges, first = Topology(found["indptr"], found["indices"], found.get("weights")), len(found["rows"])
        return Window(edges, features, found["rows"], first - int(np.diff(runs).sum()), self._topology.indptr)
