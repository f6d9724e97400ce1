"""Cutting a graph into parts with few edges between them, and caching the result."""

from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import xxhash

from scalegnn.checks import unknown, whole_number
from scalegnn.errors import BudgetError, OptionError, StorageError
from scalegnn.files import atomic_file, cache_folder, locked, long_hash
from scalegnn.graph.arrays import checksums
from scalegnn.graph.edges import build_topology
from scalegnn.graph.topology import Topology
from scalegnn.hardware.memory import resident_bytes
from scalegnn.kernels import partition as kernels
from scalegnn.options import PARTITIONERS
from scalegnn.progress import format_bytes, say, warn

# A part may be this much larger than the mean.
_IMBALANCE = 1.1
# Part of the cache's key: raise it when a partitioner's result changes.
_REVISION = 1
# Peak memory. The edges count only where a symmetric copy of them is made.
_BYTES_PER_NODE, _BYTES_PER_EDGE = 140, {"fast": 60, "metis": 100}


def _undirected(topology: Topology) -> Topology:
    """Each edge once in each direction, and no self-loop. METIS can crash or hang on anything else."""
    edges = topology.edge_index()
    return build_topology(edges[:, edges[0] != edges[1]], None, topology.num_nodes, "symmetrise", "partitioning")


def _fast(topology: Topology, parts: int) -> np.ndarray:
    if not kernels.is_symmetric(topology.indptr, topology.indices):
        topology = _undirected(topology)
    mean = topology.num_nodes / parts
    return kernels.partition(topology.indptr, topology.indices, parts, max(int(_IMBALANCE * mean), int(np.ceil(mean))))


def _metis(topology: Topology, parts: int, recursive: bool) -> np.ndarray:
    try:
        import pymetis
    except ImportError as error:
        raise OptionError("The METIS partitioner needs its package: pip install pymetis.") from error
    # With no edges, or under two nodes a part, there is nothing to optimise, and METIS prints complaints.
    topology = _undirected(topology)
    if parts == 1 or topology.num_edges == 0 or 2 * parts > topology.num_nodes:
        return _fast(topology, parts)
    adjacency = pymetis.CSRAdjacency(topology.indptr, topology.indices.astype(np.int64))
    part_of = np.asarray(pymetis.part_graph(parts, adjacency, recursive=recursive)[1])
    sizes = np.bincount(part_of, minlength=parts)
    for empty in np.flatnonzero(sizes == 0):  # METIS can leave some
        largest = sizes.argmax()
        part_of[np.argmax(part_of == largest)] = empty
        sizes[largest], sizes[empty] = sizes[largest] - 1, 1
    return part_of


def compute_partition(topology: Topology, parts: int, method: str, *, recursive: bool = False) -> np.ndarray:
    """Each node's part, as int32, for 1 to `num_nodes` parts. No part is empty. Direction and weights play no role."""
    return (_metis(topology, parts, recursive) if method == "metis" else _fast(topology, parts)).astype(np.int32)


def _check_budget(topology: Topology, method: str, memory: int) -> None:
    needed = resident_bytes()[0] + _BYTES_PER_NODE * topology.num_nodes
    if method == "metis" or not kernels.is_symmetric(topology.indptr, topology.indices):
        needed += _BYTES_PER_EDGE[method] * topology.num_edges
    if needed > memory:
        raise BudgetError(
            f"Partitioning needs about {format_bytes(needed)}, and the budget is {format_bytes(memory)}. Raise "
            "`memory`, or partition once without it: the result is cached."
        )


def cached_partition(
    topology: Topology,
    parts: int,
    method: str,
    *,
    recursive: bool = False,
    folder: Path | None = None,
    quiet: bool = False,
    memory: int | None = None,
) -> np.ndarray:
    """`compute_partition`, kept under a hash of the edges and the arguments. A damaged copy is made anew."""
    if method not in PARTITIONERS:
        raise unknown("partitioner", method, PARTITIONERS)
    if whole_number("The number of parts", parts, 1) > topology.num_nodes:
        raise OptionError(f"Cannot cut {topology.num_nodes} nodes into {parts} parts. Use fewer parts.")
    identity = _REVISION, str(parts), method, recursive, checksums(topology.indptr), checksums(topology.indices)
    path = (folder or cache_folder() / "partitions") / f"{long_hash(identity)}.parts"
    with ExitStack() as stack:
        with suppress(StorageError):  # a folder that cannot be written holds no lock, and will hold no result
            stack.enter_context(locked(cache_folder() / "partitions" / path.name))
        with suppress(OSError):
            content = path.read_bytes()  # a checksum, then the int32 values
            if len(content) == 8 + 4 * topology.num_nodes and content[:8] == xxhash.xxh3_64_digest(content[8:]):
                part_of = np.frombuffer(content, "<i4", offset=8).copy()
                if len(part_of) and part_of.min() >= 0 and part_of.max() == parts - 1:
                    return part_of
        if memory is not None:
            _check_budget(topology, method, memory)
        if not quiet:
            say(f"Partitioning {topology.num_nodes:,} nodes into {parts} parts, once.")
        part_of = compute_partition(topology, parts, method, recursive=recursive)
        try:
            with atomic_file(path) as partial:
                values = part_of.astype("<i4").tobytes()
                partial.write_bytes(xxhash.xxh3_64_digest(values) + values)
        except StorageError as error:
            warn(f"The partition is not cached. {error}")
        return part_of


def edges_inside(topology: Topology, labels: np.ndarray) -> float:
    """The share of the edges whose ends have the same label."""
    inside = kernels.count_inside(topology.indptr, topology.indices, labels)
    return inside / topology.num_edges if topology.num_edges else 1.0
