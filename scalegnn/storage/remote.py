"""Opening a stored graph that lies elsewhere, in the way that the cache's size allows.

Whole: every array is mirrored in the cache and mapped, and the graph is then like a local one. By rows: the edges
are, and features come from Redis as they are needed. Streamed: only the arrays of a number a node are.
"""

import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from scalegnn.errors import BudgetError, DataError
from scalegnn.files import JsonObject, parse_document, spill_folder
from scalegnn.graph.arrays import Entry, MappedArray
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures, LocalFeatures, SparseFeatures
from scalegnn.graph.stored import FORMAT, MANIFEST, VERSION, ArrayFile, StoredGraph, assemble
from scalegnn.options import SourceOptions
from scalegnn.progress import Progress, format_bytes
from scalegnn.ranks import local_size
from scalegnn.storage.buffer import Buffer
from scalegnn.storage.cache import Cache
from scalegnn.storage.chunks import ChunkedArray, Mirror
from scalegnn.storage.hot_rows import HotRows
from scalegnn.storage.redis_store import RedisStore
from scalegnn.storage.schemes import open_store
from scalegnn.storage.stores import FolderStore, Store, chunk_bytes, row_bytes, total_bytes
from scalegnn.storage.streamed import StreamedFeatures, StreamedTopology
from scalegnn.storage.streamed_edges import StreamedEdgeFeatures
from scalegnn.urls import is_url

# The arrays that grow with the edges or with the features' width.
_BULK = ("indices", "weights", "features", "feature_indices", "feature_values", "edge_features")
# Of a larger cache, the rest keeps chunks on the disk.
_MOST_BUFFER_BYTES = 2 << 30


@dataclass(eq=False, kw_only=True)
class RemoteGraph(StoredGraph):
    store: Store
    cache: Cache  # holds the claim on the folder
    options: SourceOptions
    address: str  # with any credentials
    buffer: Buffer | None = None

    def verify(self) -> None:
        if not self.verified:
            mirrors = [file for file in self.files.values() if isinstance(file, Mirror) and not file.is_full]
            with Progress(f"Fetching {self.name}", sum(one.array.nbytes for one in mirrors), unit="B") as progress:
                for mirror in mirrors:
                    mirror.verify(progress.advance)
        super().verify()

    def opener(self) -> Callable[[], StoredGraph]:
        return partial(open_remote, self.address, self.options)


def read_manifest(store: Store) -> tuple[JsonObject, dict[str, Entry], str]:
    """The manifest, its arrays' entries by name, and a hash of it."""
    if (content := store.get(MANIFEST)) is None:
        raise DataError(
            f"{store.url} holds no stored graph: it has no {MANIFEST}. If an import to it was cut off, run that again."
        )
    manifest = parse_document(content, f"{store.url}/{MANIFEST}", kind=FORMAT, version=VERSION)
    return manifest, entries_of(store.url, manifest), xxhash.xxh3_128_hexdigest(content)


def entries_of(place: str, manifest: JsonObject) -> dict[str, Entry]:
    """The entry of each array, by name. They are parts of `manifest`, and not copies."""
    entries: dict[str, Entry] = {}

    def note(name: str, entry: Entry) -> ArrayFile:
        entries[name] = entry
        return MappedArray(Path(), np.broadcast_to(np.zeros((), entry["dtype"]), entry["shape"]), 1, [])  # only a shape

    assemble(place, manifest, note)
    return entries


def load_remote(address: str, options: SourceOptions) -> GraphData:
    return GraphData.from_stored(open_remote(address, options))


def open_remote(address: str, options: SourceOptions) -> RemoteGraph:
    """Only the manifest and the arrays of a number a node are read. The rest comes on first use."""
    store = open_store(address, options.retry_seconds) if is_url(address) else FolderStore(address)
    manifest, entries, key = read_manifest(store)
    cache = Cache(options.cache_dir, options.cache_size)
    sizes = {name: total_bytes(entry) for name, entry in entries.items() if not name.startswith("hot_")}
    is_whole, is_by_rows = sum(sizes.values()) <= cache.size, isinstance(store, RedisStore)
    lazy = []  # the arrays that are read as they are needed, and not mirrored
    if not is_whole:
        lazy = [name for name in _BULK if name in sizes and (entries[name].get("by_row") or not is_by_rows)]
    held = sum(size for name, size in sizes.items() if name not in lazy)
    # A feature store's cache is for rows first. Edges that do not fit beside them are fetched by each run.
    edges_uncached = is_by_rows and not is_whole and (not lazy or 2 * held > cache.size)
    spare = cache.size if edges_uncached else cache.size - held
    if not is_whole and not is_by_rows and spare < held / 4:
        raise BudgetError(
            f"A cache of {format_bytes(cache.size)} is too small for {store.url}: its offsets, labels and splits "
            f"alone take {format_bytes(held)}. Raise `cache_size` to {format_bytes(2 * held)} or more."
        )
    kept = dict(_kept_chunks(entries, lazy, 0 if is_by_rows or not is_url(address) else spare - _MOST_BUFFER_BYTES))
    hot_rows = 0
    if is_by_rows and lazy:
        hot_rows = min(entries["features"]["shape"][0], spare // row_bytes(entries["features"]))

    def wanted(file: str) -> bool:
        name, suffix = re.findall(r"\.?([^.]*)\.?([^.]*)", file)[0]
        if suffix.isdecimal():
            return int(suffix) < kept.get(name, 0)
        return name == f"hottest-{hot_rows}" or (name in sizes and name not in lazy and not edges_uncached)

    in_memory = 0 if is_by_rows or local_size() > 1 else min(spare, _MOST_BUFFER_BYTES)  # ranks share files
    folder = cache.claim(key, held if is_whole else cache.size - in_memory, wanted)
    home = Path(tempfile.mkdtemp(".edges", dir=spill_folder())) if edges_uncached else folder
    if edges_uncached:
        weakref.finalize(cache, shutil.rmtree, home, ignore_errors=True)

    def array(name: str, entry: Entry) -> ArrayFile:
        if name in lazy or name not in sizes:
            return ChunkedArray(store, entry, folder / name, kept.get(name, 0))
        mirror = Mirror(store, entry, home / f"{name}.bin")
        if name not in _BULK:
            mirror.verify()
        return mirror

    graph = RemoteGraph(
        **vars(assemble(store.url, manifest, array)), store=store, cache=cache, options=options, address=address
    )
    graph.traffic = store.traffic
    features = graph.nodes.features
    if lazy and isinstance(store, RedisStore):
        assert isinstance(features, ArrayFeatures)
        fetch = partial(store.rows, entries["features"])
        features = HotRows(features, fetch, graph.topology, spare, store.traffic, folder / f"hottest-{hot_rows}")
        graph.nodes = replace(graph.nodes, features=features)
    elif lazy:
        assert isinstance(features, LocalFeatures)
        if isinstance(features, SparseFeatures):
            features.check_offsets(store.url)
        graph.topology = StreamedTopology(**vars(graph.topology))
        graph.nodes = replace(graph.nodes, features=StreamedFeatures(features))
        if graph.edge_features is not None:
            graph.edge_features = StreamedEdgeFeatures(graph.edge_features)
        graph.buffer = Buffer(graph, min(spare, _MOST_BUFFER_BYTES), folder, store)
        graph.disk_bytes = 0 if options.cache_size else None
        graph.why_streamed = (
            f"{graph.name} takes {format_bytes(sum(sizes.values()))}, and its cache holds {format_bytes(cache.size)}"
        )
    return graph


def _kept_chunks(entries: dict[str, Entry], names: list[str], room: int) -> Iterator[tuple[str, int]]:
    """The edges first, since inference reads them once for each layer."""
    for name in names:
        count = min(len(entries[name]["xxh3_64"]), max(0, room) // max(1, chunk_bytes(entries[name])))
        room -= count * chunk_bytes(entries[name])
        yield name, count
