"""Storing a graph part by part, so that a part's edges and features are each one run of bytes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import row_chunks
from scalegnn.graph.layout import Layout
from scalegnn.graph.stored import graph_writer
from scalegnn.kernels.csr import group
from scalegnn.kernels.sample import sample_rows, take
from scalegnn.partitioning.partition import cached_partition

_CHUNK_ELEMENTS = 1 << 22


def write_by_parts(graph: GraphData, path: Path, parts: int, partitioner: str) -> GraphData:
    """Store `graph` at `path` with each part's nodes together, and return it mapped."""
    if graph.schema is not None:
        raise OptionError(
            f"{graph.name} is typed, and keeps each type's nodes together, so it cannot be stored in parts. Leave out "
            "`parts`."
        )
    graph.verify("Partitioning")
    topology, labels = graph.topology, graph.labels
    starts, order = group(cached_partition(topology, parts, partitioner), parts)
    order = order.astype(np.int64)
    new_row = np.empty(graph.num_nodes, topology.indices.dtype)
    new_row[order] = np.arange(graph.num_nodes)
    ends = np.cumsum(topology.degrees(order) + 1)
    chunks = np.split(order, np.searchsorted(ends, np.arange(_CHUNK_ELEMENTS, ends[-1], _CHUNK_ELEMENTS)))
    edges = (replace(chunk, indices=take(new_row, chunk.indices)) for chunk in map(topology.rows, chunks))
    with graph_writer(path, graph.name) as writer:
        writer.topology(edges)
        if (features := graph.edge_features) is not None:
            positions = (sample_rows(topology.indptr, chunk, -1, 0)[1] for chunk in chunks)
            writer.edge_features((rows for some in positions for rows in row_chunks(features, some)), features)
        if (types := graph.edges.types) is not None:
            writer.edge_types(types[sample_rows(topology.indptr, chunk, -1, 0)[1]] for chunk in chunks)
        writer.sections(graph.edges.sections)
        writer.copy_features(graph.features, order)
        writer.integers(graph.integer_features, order)
        writer.extras(graph.nodes)
        writer.layout(Layout(graph.to_ids(order), starts))
        splits = [{part: new_row[rows].astype(np.int64) for part, rows in split.items()} for split in graph.splits]
        writer.finish(labels and replace(labels, values=labels.values[order]), splits)
    return GraphData.open(path)
