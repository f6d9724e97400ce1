"""The buffer of a streamed graph: a few runs of its parts and its hottest nodes, as a graph of their own."""

import os
import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from scalegnn.errors import DataError
from scalegnn.files import atomic_folder, locked, short_hash
from scalegnn.graph.blocks import Window
from scalegnn.graph.edge_features import EdgeFeatures
from scalegnn.graph.features import FeatureSource, SparseFeatures, affine_of, from_arrays, row_arrays
from scalegnn.graph.hot import Hot
from scalegnn.graph.ids import check_ids, check_offsets
from scalegnn.graph.integer_features import IntegerMark, RoundedFeatures
from scalegnn.graph.stored import StoredGraph
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import index_dtype, keep_known
from scalegnn.kernels.sample import offsets_of, sample_rows
from scalegnn.ranks import local_size
from scalegnn.storage.stores import Store
from scalegnn.storage.streamed import StreamedFeatures, StreamedTopology, joined, joined_offsets
from scalegnn.storage.streamed_edges import HeldRows, StreamedEdgeFeatures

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
    with_edge_ids: bool  # whether a window knows its edges' positions in the graph, and holds their features


@dataclass(frozen=True, eq=False)
class _Hottest:
    """As many of the stored hottest nodes as fit."""

    nodes: Hot
    edge_ids: np.ndarray | None
    held_edges: HeldRows | None


class Buffer:
    """Holds two windows: the one in use and the next. Ranks on a host map one copy of each."""

    def __init__(self, graph: StoredGraph, size: int, folder: Path, store: Store) -> None:
        assert isinstance(graph.topology, StreamedTopology)
        assert isinstance(graph.nodes.features, StreamedFeatures)
        self._topology, self._features = graph.topology, graph.nodes.features
        assert graph.edge_features is None or isinstance(graph.edge_features, StreamedEdgeFeatures)
        self._edge_features, self._integers = graph.edge_features, graph.nodes.integers
        self._edge_id_dtype = index_dtype(graph.topology.num_edges)
        self._layout, self._all_hot = graph.layout, graph.hot
        self._size, self._folder, self._store = size, folder, store
        self._hot: tuple[tuple[int, bool], _Hottest | None] | None = None
        self._windows: dict[str, Future[Window]] = {}
        self._lock = threading.Lock()

    def _bytes_with_id(self, with_edge_ids: bool) -> int:
        """What an edge takes beyond its source and weight: its position, and its features under that position."""
        if not with_edge_ids:
            return 0
        if self._edge_features is None:
            return self._edge_id_dtype.itemsize
        return (
            2 * self._edge_id_dtype.itemsize + self._edge_features.shape[1] * self._edge_features.array.dtype.itemsize
        )

    def _bytes_before(self, rows: np.ndarray, with_edge_ids: bool) -> np.ndarray:
        topology = self._topology
        edge_bytes = sum(array.dtype.itemsize for array in (topology.indices, topology.weights) if array is not None)
        edge_bytes += self._bytes_with_id(with_edge_ids)
        return topology.indptr[rows] * edge_bytes + self._features.offsets(rows) + _NODE_BYTES * rows

    def divide(self, memory: int | None, *, with_edge_ids: bool = False) -> Division:
        """It depends on the sizes that the user gave, and not on the machine."""
        nodes = self._topology.num_nodes
        size = min(self._size, int(_BUDGET_SHARE * memory)) if memory else self._size
        hot = int(_HOT_SHARE * size) if self._all_hot else 0
        window = max(1, (max(size - 4 * nodes, size // 2) - 3 * hot) // 2)
        run = max(1, min(window // 3, max(_LEAST_RUN_BYTES, window // _RUNS_A_WINDOW)))
        places = np.arange(0, nodes + 1) if nodes < 1 << 16 else np.r_[0 : nodes : nodes >> 16, nodes]
        if (layout := self._layout) and np.diff(self._bytes_before(layout.starts, with_edge_ids)).max() <= window // 2:
            places = layout.starts
        before = self._bytes_before(places, with_edge_ids)
        nearest = np.rint(np.interp(np.arange(0, before[-1], run), before, np.arange(len(places)))).astype(np.int64)
        cuts = np.union1d(places[nearest], [nodes])
        sizes = np.diff(self._bytes_before(cuts, with_edge_ids))
        return Division(cuts, sizes, max(1, window - run // 2), hot, size, with_edge_ids)

    def start(self, runs: np.ndarray, division: Division) -> "Future[Window]":
        """Begin to load a window, unless it is one of the last two."""
        key = short_hash((runs.tolist(), division.hot_bytes, division.with_edge_ids))
        with self._lock:
            found = self._windows.pop(key, None)
            for old in list(self._windows)[:-1]:
                del self._windows[old]
            if found is None or (found.done() and found.exception()):
                thread = ThreadPoolExecutor(1, thread_name_prefix="scalegnn-window")
                found = thread.submit(self._shared if local_size() > 1 else self._load, runs, division, key)
                thread.shutdown(wait=False)
            self._windows[key] = found
        return found

    def window(self, runs: np.ndarray, division: Division) -> Window:
        with self._store.traffic.waiting():
            return self.start(runs, division).result()

    def _hottest(self, division: Division) -> _Hottest | None:
        wanted = division.hot_bytes, division.with_edge_ids
        if self._hot is None or self._hot[0] != wanted:
            stored = self._all_hot
            self._hot = wanted, self._read_hot(stored, *wanted) if stored and len(stored.rows) else None
        elif (hot := self._hot[1]) is not None:
            self._store.traffic.add(memory_hit_bytes=sum(array.nbytes for array in hot.nodes.features.arrays.values()))
        return self._hot[1]

    def _read_hot(self, stored: Hot, size: int, with_edge_ids: bool) -> _Hottest:
        """The arrays of `stored` are ChunkedArrays, so a slice fetches them."""
        url, edges, features = self._store.url, stored.edges, stored.features
        check_offsets(indptr := edges.indptr[:], edges.num_edges, f"{url}: the edge offsets")
        if isinstance(features, SparseFeatures):
            (features := replace(features, indptr=features.indptr[:])).check_offsets(url)
        streamed = StreamedFeatures(features)
        before = (8 + self._bytes_with_id(with_edge_ids)) * indptr + streamed.offsets(np.arange(len(indptr)))
        count = int(np.searchsorted(before, size, "right")) - 1
        weights = None if edges.weights is None else edges.weights[: indptr[count]]
        edges = Topology(indptr[: count + 1], edges.indices[: indptr[count]], weights)
        rows = check_ids(stored.rows[:count], self._topology.num_nodes, url)
        hot = Hot(rows, edges, streamed.runs(np.array([[0, count]])))
        if not with_edge_ids:
            return _Hottest(hot, None, None)
        # The stored copy does not say where its edges lie in the graph, so one pass over the edges finds them.
        order, senders = np.argsort(rows), check_ids(stored.rows[:], self._topology.num_nodes, url)
        rising = self._topology.positions_from(senders, rows[order]).astype(self._edge_id_dtype)
        if len(rising) != edges.num_edges:
            raise DataError(f"{url}: the copy of the hottest nodes has other edges than the graph. Import it again.")
        _, places, _ = sample_rows(offsets_of(edges.degrees(order)), np.argsort(order), -1, 0)
        return _Hottest(hot, rising[places], self._hold(rising))

    def _hold(self, edge_ids: np.ndarray) -> HeldRows | None:
        return None if self._edge_features is None else self._edge_features.hold(np.sort(edge_ids, kind="stable"))

    def _load(self, runs: np.ndarray, division: Division, key: str) -> Window:
        """The hottest nodes come first. One that is in a run too is reached there, where it has all its edges."""
        topology, hottest = self._topology, self._hottest(division)
        hot = hottest.nodes if hottest else None
        rows = np.concatenate([hot.rows if hot else runs[:0, 0], *(np.arange(start, stop) for start, stop in runs)])
        first = len(rows) - int(np.diff(runs).sum())
        place = np.full(topology.num_nodes, -1, index_dtype(topology.num_nodes))
        place[rows[:first]], place[rows[first:]] = np.arange(first), np.arange(first, len(rows))
        spans = topology.indptr[runs]
        sources = topology.checked(joined(hot.edges.indices if hot else None, topology.indices, spans))
        edge_ids = held = None
        if division.with_edge_ids:
            pieces = [hottest.edge_ids] if hottest and hottest.edge_ids is not None else []
            pieces += [np.arange(start, stop, dtype=self._edge_id_dtype) for start, stop in spans]
            edge_ids = np.concatenate(pieces)[place[sources] >= 0]
            del pieces
            held = self._hold(edge_ids)
        edges = keep_known(
            joined_offsets(hot.edges.indptr if hot else None, topology.indptr, runs),
            sources,
            None if topology.weights is None else joined(hot.edges.weights if hot else None, topology.weights, spans),
            place,
        )
        del place
        features = self._features.runs(runs, hot.features if hot else None)
        return self._window(Topology(*edges), features, rows, first, edge_ids, held)

    def _window(
        self,
        edges: Topology,
        features: FeatureSource,
        rows: np.ndarray,
        first: int,
        edge_ids: np.ndarray | None,
        held: HeldRows | None,
    ) -> Window:
        integers = self._integers
        if isinstance(integers, IntegerMark):
            integers = RoundedFeatures(features, integers.is_flat)
        elif isinstance(integers, EdgeFeatures):  # these are not streamed
            integers = EdgeFeatures(integers.array[rows], is_flat=integers.is_flat)
        return Window(edges, features, rows, first, self._topology.indptr, integers, edge_ids, held)

    def _shared(self, runs: np.ndarray, division: Division, key: str) -> Window:
        """The ranks of a host have one parent. The first to ask loads the window."""
        group = self._folder / f"windows-{os.getppid()}"
        with locked(group):
            if not (group / key).exists():
                for old in sorted(group.glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns)[:-1]:
                    shutil.rmtree(old, ignore_errors=True)
                window = self._load(runs, division, key)
                arrays = window.topology.arrays | row_arrays(window.features) | {"rows": window.rows}
                if window.edge_ids is not None:
                    arrays["edge_ids"] = window.edge_ids
                if isinstance(window.held_edges, HeldRows):
                    arrays |= {"held_positions": window.held_edges.positions, "held_rows": window.held_edges.rows}
                with atomic_folder(group / key, owned=lambda _: set()) as folder:
                    for name in arrays:
                        np.save(folder / name, arrays[name])
                del window, arrays
            found = {path.stem: np.asarray(np.load(path, "r")) for path in (group / key).iterdir()}
        features = from_arrays(found, self._features.shape[1], affine_of(self._features))
        edges, first = Topology(found["indptr"], found["indices"], found.get("weights")), len(found["rows"])
        held = None
        if self._edge_features is not None and "held_rows" in found:
            held = self._edge_features.hold(found["held_positions"], found["held_rows"])
        return self._window(
            edges, features, found["rows"], first - int(np.diff(runs).sum()), found.get("edge_ids"), held
        )
