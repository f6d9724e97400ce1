"""What the option `like` takes from an earlier graph or run: its features' encoding, its direction and its weights."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from scalegnn.datasets.edge_settings import EdgeSettings, settings_from, settings_of
from scalegnn.datasets.tables.encoders import ColumnEncoder, read_encoders
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject
from scalegnn.graph.sets import NODES
from scalegnn.graph.stored import MANIFEST
from scalegnn.options import SourceOptions, TableOptions
from scalegnn.public_graph import Graph, data_of

_UNREADABLE = (OSError, AttributeError, KeyError, TypeError, ValueError)


@dataclass(frozen=True)
class Like:
    encoders: list[ColumnEncoder]  # none if the features were a matrix
    edge_encoders: list[ColumnEncoder]
    edges: EdgeSettings | None

    def applied(self, options: TableOptions, loading: SourceOptions) -> tuple[TableOptions, SourceOptions]:
        """The options with the earlier direction and column of weights, where they give none."""
        if self.edges is None:
            return options, loading
        weight = self.edges.weight if options.weight is None else options.weight
        return replace(options, weight=weight), replace(loading, directed=loading.directed or self.edges.directed)


def _stored_encoding(folder: Path) -> tuple[JsonObject | None, object]:
    """That of a run or a stored graph, and where that graph is."""
    with suppress(*_UNREADABLE):
        graph = json.loads((folder / "config.json").read_bytes())["graph"]
        return graph["encoding"], (graph.get("origin") or {}).get("source")
    with suppress(*_UNREADABLE):
        return json.loads((folder / MANIFEST).read_bytes())["node_sets"][NODES]["encoding"], folder
    return None, None


def _encoders(encoding: JsonObject, place: object) -> tuple[list[ColumnEncoder], list[ColumnEncoder]]:
    return read_encoders(encoding, place), read_encoders(encoding, place, of_edges=True)


def read_like(place: object) -> Like:
    """`place` is a Graph, a stored graph or a run."""
    if isinstance(place, Graph) and (encoding := data_of(place).encoding):
        return Like(*_encoders(encoding, place), settings_of(data_of(place)))
    if isinstance(place, str | os.PathLike):
        encoding, graph = _stored_encoding(Path(place).expanduser())
        if encoding:
            return Like(*_encoders(encoding, place), settings_from(encoding, graph))
    raise OptionError(
        f"`like` is a graph whose features were made from tables, or the folder of a run on one, and {place} is not."
    )
