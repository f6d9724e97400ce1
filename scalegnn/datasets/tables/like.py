"""What the option `like` takes from an earlier graph or run: its features' encoding, its direction and its weights."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from scalegnn.datasets.edge_settings import EdgeSettings, settings_from, settings_of
from scalegnn.datasets.tables.encoders import ColumnEncoder, read_encoders
from scalegnn.datasets.typed_encoding import relation_encodings, type_encodings
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject
from scalegnn.graph.schema import Relation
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


@dataclass(frozen=True)
class TypedLike:
    """The same for each node type and each table of edges of a typed graph."""

    place: object
    nodes: dict[str, list[ColumnEncoder]]
    relations: dict[Relation, Like]

    def encoders(self, node_type: str) -> list[ColumnEncoder]:
        return self.nodes.get(node_type, [])

    def described_types(self) -> list[str]:
        return [name for name, encoders in self.nodes.items() if encoders]

    def relation(self, naming: Mapping[str, str] | None) -> tuple[Relation, Like]:
        """The one that has that `name`, and any `src_type` and `dst_type`. With None, the only one."""
        wanted = [(naming or {}).get(key) for key in ("src_type", "name", "dst_type")]
        found = [one for one in self.relations if all(a in (None, b) for a, b in zip(wanted, one, strict=True))]
        if len(found) != 1:
            advice = "Say which with `name`, `src_type` and `dst_type`." if naming else "Describe them in a YAML file."
            raise OptionError(f"{self.place} has the relations {', '.join(map(str, self.relations))}. {advice}")
        return found[0], self.relations[found[0]]


def _stored_encoding(folder: Path) -> tuple[JsonObject | None, object]:
    """That of a run or a stored graph, and where that graph is."""
    with suppress(*_UNREADABLE):
        graph = json.loads((folder / "config.json").read_bytes())["graph"]
        return graph["encoding"], (graph.get("origin") or {}).get("source")
    with suppress(*_UNREADABLE):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if "schema" in manifest:
            return {"node_types": {name: one["encoding"] for name, one in manifest["node_sets"].items()}}, folder
        return manifest["node_sets"][NODES]["encoding"], folder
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


def read_typed_like(place: object) -> TypedLike | None:
    """None unless `place` is a typed graph from tables, or a run on one."""
    encoding = data_of(place).encoding if isinstance(place, Graph) else None
    if isinstance(place, str | os.PathLike):
        encoding = _stored_encoding(Path(place).expanduser())[0]
    if not encoding or "node_types" not in encoding:
        return None
    nodes = {name: read_encoders(one, place) for name, one in type_encodings(encoding, place).items()}
    relations = {
        relation: Like([], read_encoders(one, place, of_edges=True), settings_from(one, None))
        for relation, one in relation_encodings(encoding, place).items()
    }
    return TypedLike(place, nodes, relations)
