"""Putting a graph in a store, so that it appears whole, and an upload that was cut off goes on where it stopped."""

import json
import shutil
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

from scalegnn.errors import DataError, StorageError
from scalegnn.files import locked, long_hash, short_hash, spill_folder
from scalegnn.graph.data import GraphData
from scalegnn.graph.stored import MANIFEST, StoredGraph, open_stored
from scalegnn.graph.stored_arrays import without_prefix
from scalegnn.options import SourceOptions
from scalegnn.partitioning.by_parts import write_by_parts
from scalegnn.progress import Progress
from scalegnn.storage.lease import Lease, leased
from scalegnn.storage.redis_store import RedisStore
from scalegnn.storage.remote import entries_of, read_manifest
from scalegnn.storage.schemes import open_store
from scalegnn.storage.stores import WritableStore, total_bytes

# Larger parts keep more edges, but a part is mostly of one class, and a window must mix dozens to train well.
_PART_BYTES, _LEAST_PARTS, _LEAST_PART_NODES = 3 << 19, 256, 100
# A smaller graph fits any cache.
_LEAST_BYTES_TO_ORDER = 16 << 20


def parts_for_streaming(graph: GraphData) -> int:
    size = graph.nbytes + graph.edge_feature_bytes
    return min(-(-graph.num_nodes // _LEAST_PART_NODES), max(_LEAST_PARTS, size // _PART_BYTES))


def stored_copy(graph: GraphData, parts: int | None, partitioner: str = "fast", folder: str = "ordered") -> Path:
    """A stored copy on this machine, made once; with `parts`, by partition."""
    graph.verify()
    key = long_hash((graph.name, graph.contents(), parts, partitioner))
    with locked(path := spill_folder() / folder / key):
        if not path.exists() and parts:
            write_by_parts(graph, path, parts, partitioner)
        elif not path.exists():
            graph.save(path)
    return path


def check_destination(store: WritableStore, *, overwrite: bool) -> set[str]:
    """The arrays of the graph that will be replaced."""
    taken, others = store.get(MANIFEST) is not None, store.foreign_names()
    if taken and not overwrite:
        raise StorageError(f"{store.url} already exists. Choose another name, or pass --overwrite.")
    files: set[str] = set()
    with suppress(DataError):  # there is none, or a damaged one
        files = {entry["file"] for entry in read_manifest(store)[1].values()} if taken else files
    if others := [name for name in others if name not in files]:
        raise StorageError(f"{store.url} holds {others[0]!r}, which is no part of a graph. Choose a new name.")
    return files


def upload(
    graph: GraphData,
    url: str,
    *,
    overwrite: bool,
    parts: int | None = None,
    partitioner: str = "fast",
    retry_seconds: float = SourceOptions.retry_seconds,
) -> None:
    """An object store gets all but a small graph by partition, so that a cache of any size can serve it.

    Arrays are named by their content. So one that is there need not be sent, and an earlier graph stays whole until
    the manifest is replaced. While one upload runs, another to the same name is refused.
    """
    store = open_store(url, retry_seconds)
    with leased(store) as lease:
        earlier = store.get(MANIFEST)
        replaced = check_destination(store, overwrite=overwrite)
        graph.verify()
        is_large = graph.nbytes + graph.edge_feature_bytes > _LEAST_BYTES_TO_ORDER
        if parts is None and graph.layout is None and is_large and not isinstance(store, RedisStore):
            parts = None if graph.schema else parts_for_streaming(graph)
        if parts == 1:
            parts = None
        if graph.stored and not graph.traffic and not parts and graph.is_as_stored():
            _send(graph.stored, store, lease, earlier, replaced)
            return
        copy = open_stored(stored_copy(graph, parts, partitioner, "uploads"))
        copy.verify()
        _send(copy, store, lease, earlier, replaced)
    shutil.rmtree(copy.path, ignore_errors=True)  # after a failure it stays, so the next try need not make it again


def _send(graph: StoredGraph, store: WritableStore, lease: Lease, earlier: bytes | None, replaced: set[str]) -> None:
    """`earlier` is the manifest that was there when the lease was taken, and `replaced` are its files."""
    manifest = deepcopy(graph.manifest)
    entries = entries_of(graph.path, manifest)
    for name, entry in entries.items():  # in place, and so in the manifest
        entry.update(
            store.stored_entry(entry, short_hash((name, entry)), is_features=without_prefix(name) == "features")
        )
    with Progress("Uploading", sum(map(total_bytes, entries.values())), unit="B") as progress:
        for name, entry in entries.items():  # an array of the earlier graph may be why it is being replaced
            store.send(entry, graph.files[name].array, progress.advance, again=entry["file"] in replaced)
    graph.check_unchanged()
    lease.confirm()
    if not store.swap(MANIFEST, earlier, json.dumps(manifest, separators=(",", ":")).encode()):
        raise lease.lost()
    store.keep_only(entries.values(), replaced, lease.confirm)
