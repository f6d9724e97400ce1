"""The parts of a typed graph's encoding, which a run keeps: one for each node type, and one for each table of edges."""

from scalegnn.errors import DataError
from scalegnn.files import JsonObject
from scalegnn.graph.schema import Relation

_DAMAGED = (AttributeError, KeyError, TypeError, ValueError)


def type_encodings(encoding: JsonObject, where: object) -> dict[str, JsonObject]:
    try:
        return {name: dict(one) for name, one in encoding["node_types"].items()}
    except _DAMAGED as error:
        raise DataError(f"{where} has a damaged encoding of features ({error!r}).") from error


def relation_encodings(encoding: JsonObject, where: object) -> dict[Relation, JsonObject]:
    """A relation's is kept with its source type. A reverse that the import added has none."""
    listed = type_encodings(encoding, where).values()
    try:
        by_parts = {tuple(map(str, one["relation"])): one for of_type in listed for one in of_type["relations"]}
        return {(source, name, target): one for (source, name, target), one in by_parts.items()}
    except _DAMAGED as error:
        raise DataError(f"{where} has a damaged encoding of features ({error!r}).") from error
