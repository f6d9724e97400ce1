"""A newer graph's features, as the graph that a model trained on had them."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from scalegnn.datasets.tables.tfidf import Tfidf
from scalegnn.datasets.typed_encoding import relation_encodings, type_encodings
from scalegnn.errors import DataError
from scalegnn.files import JsonObject, spill_folder, writing
from scalegnn.graph.arrays import checksums, map_array, scratch_array
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import EdgeFeatures, RowSource
from scalegnn.graph.features import ArrayFeatures, LocalFeatures, Rows
from scalegnn.graph.relations import reverse_of
from scalegnn.graph.stored_features import map_features, write_rows


def encoded_like(graph: GraphData, wanted: JsonObject | None, where: object) -> GraphData:
    """Each import scales by its own training nodes and lists its own categories, which a model cannot know."""
    if wanted is None or graph.encoding == wanted:
        return graph
    if ("node_types" in wanted) != (graph.schema is not None):
        theirs, ours = ("typed", "not") if graph.schema is None else ("plain", "typed")
        raise DataError(
            f"{where} trained on a {theirs} graph, and {graph.name} is {ours}. Import it with --like {where}."
        )
    if graph.schema is None:
        features = _edges_like(graph, graph.edge_features, graph.encoding or {}, wanted, where)
        return _nodes_like(graph.with_edge_features(features), graph.target, wanted, where)
    by_relation = dict(graph.edges.features_by_relation)
    own = relation_encodings(graph.encoding, graph.name) if graph.encoding else {}
    for relation, encoding in relation_encodings(wanted, where).items():
        for one in (one for one in (relation, reverse_of(relation)) if one in graph.schema.relations):
            if rows := _edges_like(graph, by_relation.get(one), own.get(relation, {}), encoding, where):
                by_relation[one] = rows
    graph = replace(graph, edges=replace(graph.edges, features_by_relation=by_relation))
    for node_type, encoding in type_encodings(wanted, where).items():
        if node_type in graph.node_sets:
            graph = _nodes_like(graph, node_type, encoding, where)
    return graph


def _edges_like(
    graph: GraphData, features: RowSource | None, encoding: JsonObject, wanted: JsonObject, where: object
) -> RowSource | None:
    from scalegnn.datasets.tables import encoders

    theirs = encoders.read_encoders(wanted, where, of_edges=True)
    ours = encoders.read_encoders(encoding, graph.name, of_edges=True)
    if not theirs or ours == theirs:
        return features
    if not ours or not isinstance(features, EdgeFeatures):
        raise DataError(
            f"{where} trained on edge features from the column {theirs[0].name!r}, and {graph.name} has none from "
            "tables. Import its tables with --like RUN."
        )
    graph.verify("Encoding features anew")
    chunks = encoders.translated(ArrayFeatures(features.array), ours, theirs, graph.name)
    return EdgeFeatures(_mapped(chunks, features.shape[0], sum(one.width for one in theirs)))


def _nodes_like(graph: GraphData, node_type: str, wanted: JsonObject, where: object) -> GraphData:
    from scalegnn.datasets.tables import encoders, features

    nodes, name = graph.node_sets[node_type], f"{graph.name}[{node_type!r}]" if graph.schema else graph.name
    theirs = encoders.read_encoders(wanted, where)
    ours = [] if nodes.encoding is None else encoders.read_encoders(nodes.encoding, name)
    nodes = replace(nodes, encoding=wanted)
    if not theirs or ours == theirs:
        return graph.with_node_set(node_type, nodes)
    graph.verify("Encoding features anew")
    chunks: Iterator[Rows]
    if isinstance(theirs[0], encoders.Encoder) and theirs[0].kind == "structure" and graph.names is not None:
        names = graph.names.texts().take(graph.to_ids(np.arange(graph.num_nodes)))
        raw = features.structure(graph.topology, names, with_positions=features.has_positions(theirs[0]))
        chunks = features.scaled_structure(raw, theirs[0])
    elif not ours:
        raise DataError(
            f"{where} trained on features made from tables, and those of {name} were not. Import its tables."
        )
    else:
        chunks = encoders.translated(nodes.features, ours, theirs, name)
    if any(isinstance(one, Tfidf) for one in theirs):
        nodes = replace(nodes, features=_mapped_sparse(chunks, name), feature_checksums=None)
    else:
        rows = _mapped(chunks, len(nodes), sum(one.width for one in theirs))
        nodes = replace(nodes, features=ArrayFeatures(rows), feature_checksums=checksums(rows))
    return graph.with_node_set(node_type, nodes)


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
