"""A newer graph's features, as the graph that a model trained on had them."""

import numpy as np

from scalegnn.errors import DataError
from scalegnn.files import JsonObject
from scalegnn.graph.arrays import checksums, scratch_array
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures


def encoded_like(graph: GraphData, wanted: JsonObject | None, where: object) -> GraphData:
    """Each import scales by its own training nodes and lists its own categories, which a model cannot know."""
    if wanted is None or graph.encoding == wanted:
        return graph
    from scalegnn.datasets.tables import encoders, features

    theirs = encoders.read_encoders(wanted, where)
    graph.verify("Encoding features anew")
    if theirs[0].kind == "structure" and graph.names is not None:
        names = graph.names.texts().take(graph.to_ids(np.arange(graph.num_nodes)))
        raw = features.structure(graph.topology, names, with_positions=features.has_positions(theirs[0]))
        chunks = features.scaled_structure(raw, theirs[0])
    elif graph.encoding is None:
        raise DataError(
            f"{where} trained on features made from tables, and those of {graph.name} were not. Import its tables."
        )
    else:
        ours = encoders.read_encoders(graph.encoding, graph.name)
        chunks = encoders.translated(graph.features, ours, theirs, graph.name)
    width, done = sum(one.width for one in theirs), 0
    rows = scratch_array(graph.num_nodes * width, np.float32).reshape(-1, width)
    for chunk in chunks:
        rows[done : done + len(chunk)] = chunk
        done += len(chunk)
    return graph.with_nodes(features=ArrayFeatures(rows), encoding=wanted, feature_checksums=checksums(rows))
