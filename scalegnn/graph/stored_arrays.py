"""Opening the arrays that a manifest describes, wherever they lie, and keeping them by name."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from scalegnn.files import JsonObject
from scalegnn.graph.arrays import Entry, check_entry
from scalegnn.graph.edge_features import INTEGER_DTYPES, EdgeFeatures
from scalegnn.graph.schema import Schema
from scalegnn.graph.topology import Topology


class ArrayFile(Protocol):
    """One array of a stored graph, wherever it lies."""

    @property
    def array(self) -> np.ndarray: ...
    @property
    def checksums(self) -> list[str]: ...
    def verify(self) -> None: ...


# Opens an array, given its name and its checked entry.
Opener = Callable[[str, Entry], ArrayFile]


def type_prefix(schema: Schema | None, node_type: str) -> str:
    """What the names of a node type's arrays start with. A type's own name is the user's text, so its place serves."""
    return "" if schema is None or node_type == schema.target else f"type{schema.by_row.index(node_type)}-"


def without_prefix(name: str) -> str:
    """The name of an array within its node type or its relation."""
    return name.partition("-")[2] if name.startswith(("type", "relation")) else name


@dataclass(frozen=True, eq=False)
class Arrays:
    """For a malformed entry, each method raises as `check_entry` does."""

    opener: Opener
    files: dict[str, ArrayFile] = field(default_factory=dict)
    prefix: str = ""

    def under(self, prefix: str) -> "Arrays":
        """The same collection, for arrays whose names start with `prefix`."""
        return replace(self, prefix=prefix)

    def open(
        self, name: str, entry: Entry, dtypes: tuple[str, ...], ranks: tuple[int, ...] = (1,), rows: int | None = None
    ) -> np.ndarray:
        check_entry(entry, dtypes, ranks)
        name = self.prefix + name
        self.files[name] = file = self.opener(name, entry)
        if rows not in (None, len(file.array)):
            raise ValueError(f"{name} has {len(file.array)} rows, not {rows}")
        return file.array

    def topology(self, entry: JsonObject, count: int) -> Topology:
        indptr = self.open("indptr", entry["indptr"], ("int64",), rows=count + 1)
        indices = self.open("indices", entry["indices"], ("int32", "int64"))
        if not entry["weights"]:
            return Topology(indptr, indices)
        return Topology(indptr, indices, self.open("weights", entry["weights"], ("float32",), rows=len(indices)))

    def exact_rows(self, name: str, entry: JsonObject, count: int, *, may_be_floats: bool = True) -> EdgeFeatures:
        dtypes = ("float32", *INTEGER_DTYPES) if may_be_floats else INTEGER_DTYPES
        values = self.open(name, entry["values"], dtypes, (2,), count)
        if entry["is_flat"] and values.shape[1] != 1:
            raise ValueError(f"{name} is flat, and has {values.shape[1]} columns")
        checksums = self.files[self.prefix + name].checksums
        return EdgeFeatures(values, is_flat=bool(entry["is_flat"]), known_checksums=checksums)
