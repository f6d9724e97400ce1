"""A newer graph's features, as the graph that a model trained on had them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from scalegnn.datasets.tables.tfidf import Tfidf
from scalegnn.errors import DataError
from scalegnn.files import JsonObject, spill_folder, writing
from scalegnn.graph.arrays import checksums, map_array, scratch_array
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import EdgeFeatures
from scalegnn.graph.features import ArrayFeatures, LocalFeatures, Rows
from scalegnn.graph.stored_features import map_features, write_rows


def encoded_like(graph: GraphData, wanted: JsonObject | None, where: object) -> GraphData:
    """Each import scales by its own training nodes and lists its own categories, which a model cannot know."""
    if wanted is None or graph.encoding == wanted:
        return graph
    return _nodes_like(_edges_like(graph, wanted, where), wanted, where).with_nodes(encoding=wanted)


def _edges_like(graph: GraphData, wanted: JsonObject, where: object) -> GraphData:
    from scalegnn.datasets.tables import encoders

    theirs = encoders.read_encoders(wanted, where, of_edges=True)
    ours = encoders.read_encoders(graph.encoding or {}, graph.name, of_edges=True)
    if not theirs or ours == theirs:
        return graph
    if not ours or not isinstance(graph.edge_features, EdgeFeatures):
        raise DataError(
            f"{where} trained on edge features from the column {theirs[0].name!r}, and {graph.name} has none from "
            "tables. Import its tables with --like RUN."
        )
    graph.verify("Encoding features anew")
    chunks = encoders.translated(ArrayFeatures(graph.edge_features.array), ours, theirs, graph.name)
    return graph.with_edge_features(EdgeFeatures(_mapped(chunks, graph.num_edges, sum(one.width for one in theirs))))


def _nodes_like(graph: GraphData, wanted: JsonObject, where: object) -> GraphData:
    from scalegnn.datasets.tables import encoders, features

    theirs = encoders.read_encoders(wanted, where)
    ours = [] if graph.encoding is None else encoders.read_encoders(graph.encoding, graph.name)
    if not theirs or ours == theirs:
        return graph
    graph.verify("Encoding features anew")
    chunks: Iterator[Rows]
    if isinstance(theirs[0], encoders.Encoder) and theirs[0].kind == "structure" and graph.names is not None:
        names = graph.names.texts().take(graph.to_ids(np.arange(graph.num_nodes)))
        raw = features.structure(graph.topology, names, with_positions=features.has_positions(theirs[0]))
        chunks = features.scaled_structure(raw, theirs[0])
    elif not ours:
        raise DataError(
            f"{where} trained on features made from tables, and those of {graph.name} were not. Import its tables."
        )
    else:
        chunks = encoders.translated(graph.features, ours, theirs, graph.name)
    if any(isinstance(one, Tfidf) for one in theirs):
        return graph.with_nodes(features=_mapped_sparse(chunks, graph.name), feature_checksums=None)
    rows = _mapped(chunks, graph.num_nodes, sum(one.width for one in theirs))
    return graph.with_nodes(features=ArrayFeatures(rows), feature_checksums=checksums(rows))


def _mapped(chunks: Iterator[Rows], count: int, width: int) -> np.ndarray:
    rows, done = scratch_array(count * width, np.float32).reshape(-1, width), 0
    for chunk in chunks:
        rows[done : done + chunk.shape[0]] = chunk
        done += chunk.shape[0]
    return rows


def _mapped_sparse(chunks: Iterator[Rows], name: str) -> LocalFeatures:
    """The mappings outlive their files, so the features take no private memory and leave nothing behind."""
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch, writing(folder := Path(scratch)):
        written = write_rows(folder, chunks, "sparse", lambda row: f"{name}: row {row}")
        return map_features(written, lambda _, entry, *expected: map_array(folder, entry).array)
