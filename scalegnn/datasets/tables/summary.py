"""The account of what an import of tables read, used and left out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypedDict

from scalegnn.datasets.first_edges import EdgeSummary, edges_in_words
from scalegnn.progress import warn

_COLUMNS_SHOWN = 20


class TableSummary(TypedDict):
    name: str
    files: int
    rows: int
    notes: list[str]


@dataclass(kw_only=True)
class Summary:
    """Its fields are the keys under `import` in the JSON that `scalegnn import` prints."""

    tables: list[TableSummary] = field(default_factory=list)
    used: dict[str, str] = field(default_factory=dict)  # each column's role
    left_out: dict[str, str] = field(default_factory=dict)  # each other column's reason
    edge_features: dict[str, str] = field(default_factory=dict)  # the kind of each column that makes some
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # they are also raised as warnings, and so are not in `lines`
    first_edges: list[EdgeSummary] = field(default_factory=list)
    directed: bool = False
    duplicates: int = 0
    self_loops: int = 0
    isolated: int = 0
    unknown_endpoints: int = 0
    edges_dropped: int = 0
    unknown_example: str | None = None
    is_typed: bool = False

    def warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            self.warnings.append(message)
            warn(message)

    def include(self, part: "Summary", name: str, *, names_notes: bool = True) -> None:
        """Add the account of one node type or relation of a typed graph.

        Its `name` goes before its columns, and with `names_notes` before its notes too.
        """
        for columns in ("used", "left_out", "edge_features"):
            getattr(self, columns).update({f"{name}.{key}": what for key, what in getattr(part, columns).items()})
        for total in (
            "tables",
            "warnings",
            "first_edges",
            "duplicates",
            "self_loops",
            "unknown_endpoints",
            "edges_dropped",
        ):
            setattr(self, total, getattr(self, total) + getattr(part, total))
        self.notes += [f"{name}: {note}" if names_notes else note for note in part.notes]
        self.unknown_example = self.unknown_example or part.unknown_example

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each line's title and text."""
        for table in self.tables:
            files = f" in {table['files']:,} files" if table["files"] > 1 else ""
            yield "read", "; ".join([f"{table['name']}: {table['rows']:,} rows{files}", *table["notes"]])
        yield "first edges", edges_in_words(self.first_edges, directed=self.directed or self.is_typed)
        listed = {"columns used": self.used, "left out": self.left_out, "edge features": self.edge_features}
        for title, columns in listed.items():
            shown = [f"{name!r}: {what}" for name, what in columns.items()]
            if len(shown) > _COLUMNS_SHOWN:
                shown[_COLUMNS_SHOWN:] = [f"and {len(shown) - _COLUMNS_SHOWN:,} more"]
            if shown:
                yield title, "; ".join(shown)
        same = "the same edge in their table" if self.is_typed else "the same edge either way round"
        fate = "kept" if self.directed else f"merged with {same}, keeping the largest weight"
        if self.edge_features and not self.directed:
            fate += " and the mean of the features"
        yield "duplicates", f"{self.duplicates:,}, {fate}" if self.duplicates else "0"
        yield "self-loops", f"{self.self_loops:,}"
        yield "isolated nodes", f"{self.isolated:,}"
        unknown = f"{self.edges_dropped:,} edges dropped" if self.edges_dropped else f"{self.unknown_endpoints:,}"
        if self.unknown_endpoints:
            unknown += ", added as nodes with no label"
        if self.unknown_example:
            unknown += f", such as {self.unknown_example}"
        yield "unknown endpoints", unknown
        yield from (("note", " ".join(note.split())) for note in self.notes)

    def __str__(self) -> str:
        return "\n".join(f"{title}: {text}" for title, text in self.lines())
