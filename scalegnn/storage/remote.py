"""Opening a stored graph that lies elsewhere, in the way that the cache's size allows.

Whole: every array is mirrored in the cache and mapped, and the graph is then like a local one. By rows: the edges
are, and features come from Redis as they are needed. Streamed: only the arrays of a number a node are.

A typed graph has no parts to stream. Its edges are mirrored, and its features come by rows or by chunks.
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
from scalegnn.graph.edge_features import EdgeFeatures
from scalegnn.graph.features import ArrayFeatures, LocalFeatures, SparseFeatures
from scalegnn.graph.stored import FORMAT, MANIFEST, VERSION, StoredGraph, assemble
from scalegnn.graph.stored_arrays import ArrayFile, type_prefix, without_prefix
from scalegnn.options import SourceOptions
from scalegnn.progress import Progress, format_bytes, warn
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
_FEATURES = ("features", "feature_indices", "feature_values")
_BULK = ("indices", "weights", *_FEATURES, "edge_features")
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
    is_typed = "schema" in manifest
    lazy = [] if is_whole else _lazy_arrays(entries, is_by_rows=is_by_rows, is_typed=is_typed)
    held = sum(size for name, size in sizes.items() if name not in lazy)
    # A feature store's cache is for rows first. Edges that do not fit beside them are fetched by each run.
    edges_uncached = is_by_rows and not is_whole and (not lazy or 2 * held > cache.size)
    spare = cache.size if edges_uncached else cache.size - held
    is_streamed = not is_whole and not is_by_rows and not is_typed
    if is_typed and spare < 0:
        raise BudgetError(
            f"A cache of {format_bytes(cache.size)} is too small for {store.url}. A typed graph is not stored in "
            "parts, so its edges cannot be streamed, and without its nodes' features it takes "
            f"{format_bytes(held)}. Raise `cache_size` to that, or to {format_bytes(sum(sizes.values()))} for all."
        )
    if is_streamed and spare < held / 4:
        raise BudgetError(
            f"A cache of {format_bytes(cache.size)} is too small for {store.url}: its offsets, labels and splits "
            f"alone take {format_bytes(held)}. Raise `cache_size` to {format_bytes(2 * held)} or more."
        )
    in_buffer = min(spare, _MOST_BUFFER_BYTES) if is_streamed else 0
    kept = dict(_kept_chunks(entries, lazy, 0 if is_by_rows or not is_url(address) else spare - in_buffer))
    hot_rows = _hot_rows({name: entries[name] for name in lazy}, spare) if is_by_rows else {}
    hot_files = {name: f"{name.removesuffix('features')}hottest-{count}" for name, count in hot_rows.items()}

    def wanted(file: str) -> bool:
        name, suffix = re.findall(r"\.?([^.]*)\.?([^.]*)", file)[0]
        if suffix.isdecimal():
            return int(suffix) < kept.get(name, 0)
        return name in hot_files.values() or (name in sizes and name not in lazy and not edges_uncached)

    in_memory = 0 if local_size() > 1 else in_buffer  # ranks share files
    folder = cache.claim(key, held if is_whole else cache.size - in_memory, wanted)
    home = Path(tempfile.mkdtemp(".edges", dir=spill_folder())) if edges_uncached else folder
    if edges_uncached:
        weakref.finalize(cache, shutil.rmtree, home, ignore_errors=True)

    def array(name: str, entry: Entry) -> ArrayFile:
        if name in lazy or name not in sizes:
            return ChunkedArray(store, entry, folder / name, kept.get(name, 0))
        mirror = Mirror(store, entry, home / f"{name}.bin")
        if without_prefix(name) not in (*_BULK, "edge_types"):
            mirror.verify()
        return mirror

    graph = RemoteGraph(
        **vars(assemble(store.url, manifest, array)), store=store, cache=cache, options=options, address=address
    )
    graph.traffic = store.traffic
    too_large = (
        f"{graph.name} takes {format_bytes(sum(sizes.values()))}, and its cache holds {format_bytes(cache.size)}"
    )
    for node_type, nodes in graph.node_sets.items():
        prefix, features = type_prefix(graph.schema, node_type), nodes.features
        if (name := f"{prefix}features") in hot_rows:
            assert isinstance(store, RedisStore)
            assert isinstance(features, ArrayFeatures)
            fetch, size = partial(store.rows, entries[name]), hot_rows[name] * row_bytes(entries[name])
            first_row = graph.schema.rows(node_type).start if graph.schema else 0
            features = HotRows(
                features, fetch, graph.topology, size, store.traffic, folder / hot_files[name], first_row
            )
        elif any(prefix + name in lazy for name in _FEATURES):
            assert isinstance(features, LocalFeatures)
            if isinstance(features, SparseFeatures):
                features.check_offsets(store.url)
            features = StreamedFeatures(features)
        graph.node_sets[node_type] = replace(nodes, features=features)
    if is_streamed:
        assert graph.edge_features is None or isinstance(graph.edge_features, EdgeFeatures)
        edge_features = None if graph.edge_features is None else StreamedEdgeFeatures(graph.edge_features)
        graph.edges = replace(graph.edges, topology=StreamedTopology(**vars(graph.topology)), features=edge_features)
        graph.buffer = Buffer(graph, in_buffer, folder, store)
        graph.disk_bytes, graph.why_streamed = 0 if options.cache_size else None, too_large
    elif lazy and not is_by_rows:
        warn(
            f"{too_large}. A typed graph is not stored in parts, so each batch may fetch most of the features that the "
            "cache lacks. Raise `cache_size`, store it with a smaller `feature_format`, or keep it in Redis."
        )
    return graph


def _lazy_arrays(entries: dict[str, Entry], *, is_by_rows: bool, is_typed: bool) -> list[str]:
    """The arrays that are read as they are needed, and not mirrored, when the cache cannot hold them all."""
    if is_by_rows:
        return [name for name, entry in entries.items() if entry.get("by_row")]
    if is_typed:
        return [
            name for name, entry in entries.items() if without_prefix(name) in _FEATURES and all(entry["shape"][1:])
        ]
    return [name for name in _BULK if name in entries]


def _hot_rows(entries: dict[str, Entry], room: int) -> dict[str, int]:
    """How many rows of each table of features the cache keeps. Each keeps the same share of its rows."""
    total = max(1, room, sum(map(total_bytes, entries.values())))
    return {name: entry["shape"][0] * room // total for name, entry in entries.items()}


def _kept_chunks(entries: dict[str, Entry], names: list[str], room: int) -> Iterator[tuple[str, int]]:
    """The edges first, since inference reads them once for each layer."""
    for name in names:
        count = min(len(entries[name]["xxh3_64"]), max(0, room) // max(1, chunk_bytes(entries[name])))
        room -= count * chunk_bytes(entries[name])
        yield name, count
