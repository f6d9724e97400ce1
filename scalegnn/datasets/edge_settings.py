"""Whether a graph's edges have a direction and weights, so that a newer graph can be read alike."""

from dataclasses import dataclass, fields
from pathlib import Path

from scalegnn.errors import DataError, ScaleGNNError
from scalegnn.files import JsonObject
from scalegnn.graph.data import GraphData
from scalegnn.kernels.partition import is_symmetric
from scalegnn.progress import warn


@dataclass(frozen=True)
class EdgeSettings:
    """An import of tables keeps these under `edges` in its encoding."""

    directed: bool
    weighted: bool
    weight: str | None = None  # the column of the weights, if that is known


def _recorded(encoding: JsonObject | None) -> EdgeSettings | None:
    if not encoding or "edges" not in encoding:
        return None
    try:
        return EdgeSettings(**{field.name: encoding["edges"][field.name] for field in fields(EdgeSettings)})
    except (KeyError, TypeError) as error:
        raise DataError(f"The record of how the edges were read is damaged ({error!r}).") from error


def settings_of(graph: GraphData) -> EdgeSettings | None:
    """Without a record, the edges themselves tell. None for a remote graph, whose edges would have to be fetched.

    A typed graph has none either: its relations say how it was read.
    """
    if (recorded := _recorded(graph.encoding)) or graph.traffic is not None or graph.schema is not None:
        return recorded
    graph.verify(None)
    topology = graph.topology
    return EdgeSettings(not is_symmetric(topology.indptr, topology.indices), topology.weights is not None)


def settings_from(encoding: JsonObject | None, stored_graph: object) -> EdgeSettings | None:
    """Those in an encoding, or else those of the stored graph that it belongs to, if that is still there."""
    if (recorded := _recorded(encoding)) or not isinstance(stored_graph, str | Path):
        return recorded
    try:
        return settings_of(GraphData.open(Path(stored_graph)))
    except ScaleGNNError:
        return None


def check_read_alike(graph: GraphData, wanted: EdgeSettings, run: object, *, reads_weights: bool) -> None:
    """Between imports of tables, a difference is a forgotten flag. Elsewhere it may be meant."""
    if (found := settings_of(graph)) is None:
        return
    differences = []
    if found.directed != wanted.directed:
        differences.append("directed" if wanted.directed else "undirected")
    if found.weighted != wanted.weighted and reads_weights:
        differences.append("weighted" if wanted.weighted else "unweighted")
    if not differences:
        return
    problem = f"{run} trained on {', '.join(differences)} edges, and those of {graph.name} are not."
    if _recorded(graph.encoding) is None:
        warn(f"{problem} Check --directed and --weight in its import.")
        return
    flags = ["--directed" if wanted.directed else "no --directed"]
    flags.append(f"--weight {wanted.weight or 'COLUMN'}" if wanted.weighted else "no --weight")
    raise DataError(f"{problem} Import its tables again with {' and '.join(flags)}, or with --like {run}.")
