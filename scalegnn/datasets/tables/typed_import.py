"""From several tables of nodes and of edges to a stored typed graph. Each node type has ids of its own."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from scalegnn.checks import unknown
from scalegnn.datasets.link_graphs import check_link_options, without_link_options
from scalegnn.datasets.tables.column_names import folded, subject_of
from scalegnn.datasets.tables.edge_import import EdgeImport
from scalegnn.datasets.tables.graph_file import GraphTables, TableEntry
from scalegnn.datasets.tables.like import Like, TypedLike, read_typed_like
from scalegnn.datasets.tables.node_import import NodeImport, id_column_name
from scalegnn.datasets.tables.sample import Column
from scalegnn.datasets.tables.summary import Summary
from scalegnn.datasets.tables.table_links import TableLinks
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.edges import Direction
from scalegnn.graph.labels import Labels
from scalegnn.graph.links import SECTION, Links
from scalegnn.graph.relations import reverse_of
from scalegnn.graph.schema import Relation, Schema
from scalegnn.graph.splits import Split
from scalegnn.graph.stored import GraphWriter
from scalegnn.graph.stored_relations import RelationWriter
from scalegnn.kernels.csr import count_ids
from scalegnn.kernels.priority import repeated_entries
from scalegnn.options import SourceOptions, TableOptions

_ENDINGS = re.compile(
    r"(\.(csv|tsv|txt|edges|edgelist|el|mtx|parquet|pq|dat))?(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE
)
_UNNAMED_TYPES = ("source", "target")


@dataclass(frozen=True, eq=False)
class _EdgeTable:
    entry: TableEntry
    job: EdgeImport
    relation: Relation

    @property
    def has_reverse(self) -> bool:
        return not self.job.source.directed and not self.job.source.is_symmetric

    @property
    def relations(self) -> list[Relation]:
        return [self.relation, reverse_of(self.relation)] if self.has_reverse else [self.relation]


def _name_of(table: object) -> str:
    """The file's name without its endings. A dot would not do in the name of a module, nor would a pattern's signs."""
    path = table[0] if isinstance(table, list | tuple) and table else table
    if not isinstance(path, str | os.PathLike):
        return "to"
    stem = _ENDINGS.sub("", Path(path).name)
    if re.search(r"[*?\[]", stem):
        stem = re.sub(r"\[.*\]|[*?]", "", stem).strip("-_. ") or Path(path).parent.name
    return stem.replace(".", "_") or "to"


def _predicted_entry(tables: GraphTables) -> TableEntry:
    """The table of edges whose relation `target` names, or the only one."""
    names, target = [one.naming.get("name") or _name_of(one.table) for one in tables.edges], tables.whole.loading.target
    if target is None and len(names) == 1:
        return tables.edges[0]
    parts = target.split("__") if isinstance(target, str) else list(target or ())
    if names.count(name := parts[1] if len(parts) == 3 else target) != 1:
        raise OptionError(f"Name the one relation to predict, as in target: {names[0]}. There are {', '.join(names)}.")
    return tables.edges[names.index(name)]


class TypedImport:
    """One import of a typed graph. `summary` is complete once `write` has returned."""

    def __init__(self, tables: GraphTables, links: TableLinks | None = None) -> None:
        self._links, self._predicted = links, None
        if tables.whole.file is not None:
            with tables.whole.blamed():
                check_link_options(tables.whole.loading)
                self._predicted = links and _predicted_entry(tables)
            if links is not None:  # its task, split and target are not those of a node type
                tables = replace(
                    tables, whole=replace(tables.whole, loading=without_link_options(tables.whole.loading))
                )
        elif links is not None:
            self._predicted = tables.edges[0]
        self._tables, self._entries = tables, dict(tables.nodes)
        self._like: TypedLike | None = None
        if place := tables.whole.options.like:
            with tables.whole.blamed():
                if (like := read_typed_like(place)) is None:
                    raise OptionError(f"`like` must be a typed graph from tables, or a run on one, and {place} is not.")
            self._like = like
        self.summary = Summary()

    def write(self, writer: GraphWriter) -> tuple[Labels | None, list[Split]]:
        edges = self._open_edges()
        self._complete_types(edges)
        target = self._target()
        nodes = self._read(edges, target, writer.folder)
        schema = Schema(
            counts={name: len(job.ids) for name, job in nodes.items()},
            relations=tuple(one.relations[k] for k in (0, 1) for one in edges if k < len(one.relations)),
            target=target,
            weighted=frozenset(relation for one in edges if one.job.edges.weighted for relation in one.relations),
        )
        if self._links is None:
            renamed, links = {name: job.number() for name, job in nodes.items()}, None
        else:
            renamed, links = self._hold_out(self._links, edges, nodes, writer.folder)
        with writer.relations(schema) as relations:
            for one in edges:
                with one.entry.blamed():
                    _sort(one, relations, renamed, writer.folder)
        if links is not None:
            writer.sections({SECTION: links.as_section()})
        annotations = {}
        for name, job in nodes.items():
            of_type, entry = writer.node_type(name), self._entries[name]
            of_type.feature_format = entry.loading.feature_format or of_type.feature_format
            sent = [{"relation": one.relation, **one.job.encoding()} for one in edges if one.relation[0] == name]
            with entry.blamed():
                annotations[name] = job.write(of_type, None, {"relations": sent})
            if links is not None:
                annotations[name] = None, []
            if name != target:
                of_type.annotations(*annotations[name])
        self._sum_up(nodes, edges, writer)
        return annotations[target]

    def _hold_out(
        self, links: TableLinks, edges: list[_EdgeTable], nodes: dict[str, NodeImport], folder: Path
    ) -> tuple[dict[str, np.ndarray | None], Links]:
        """Number the nodes, and split the predicted relation. Its reverses lose the same edges."""
        (table,) = (one for one in edges if one.entry is self._predicted)
        source, _, target = relation = table.relation
        with table.entry.blamed():
            links.read(table.job, folder, is_bipartite=source != target)
            renamed = {}
            for name, job in nodes.items():
                ends = [k for k, end in enumerate((source, target)) if end == name]
                renamed[name] = job.number(links.first_uses(ends, len(job.ids)) if len(edges) == 1 else None)
            found = links.divide((renamed[source], renamed[target]), nodes[target].trained, relation)
        reverses = table.relations[1:]
        for other in edges:
            is_turned = other is not table and other.relation[::2] == (target, source)
            is_named_so = other.relation == reverse_of(relation)
            if is_turned and links.is_reversed_by(
                other.job.edges, (renamed[target], renamed[source]), is_named_so=is_named_so
            ):
                reverses += other.relations
        return renamed, replace(found, reverses=tuple(reverses))

    def _open_edges(self) -> list[_EdgeTable]:
        found: list[_EdgeTable] = []
        for entry in self._tables.edges:
            with entry.blamed():
                naming, like = {"name": _name_of(entry.table), **entry.naming}, Like([], [], None)
                if self._like is not None:
                    relation, like = self._like.relation(naming if entry.file else None)
                    naming = dict(zip(("src_type", "name", "dst_type"), relation, strict=True))
                options = replace(entry.options, edge_features=None) if like.edge_encoders else entry.options
                job = EdgeImport(entry.table, options, entry.loading, like, Summary())
                types = [*self._entries, *(naming[key] for key in ("src_type", "dst_type") if key in naming)]
                job.open(None, types, self._links.columns if self._links and entry is self._predicted else None)
                source, target = (
                    naming.get(key) or self._type_of(entry, job, k) for k, key in enumerate(("src_type", "dst_type"))
                )
                table = _EdgeTable(entry, job, (source, naming["name"], target))
                if job.source.is_symmetric and source != target:
                    raise DataError(f"{job.source.table.name} is symmetric, so its rows and columns are of one type.")
                for other in found:
                    if twice := set(table.relations) & set(other.relations):
                        raise OptionError(
                            f"line {other.entry.line} has the relation {min(twice)} too. Give one of them another "
                            "`name`, or list both files under one `table`."
                        )
                found.append(table)
        return found

    def _type_of(self, entry: TableEntry, job: EdgeImport, end: int) -> str:
        """The name of that end's column. It is spelled as the file spells the type, or else the column."""
        table = job.source.table
        names = [table.names[k] for k in job.source.columns[:2]]
        if (
            not table.has_header
            or folded(names[0]) == folded(names[1])
            or not all(names)
            or all(map(str.isdecimal, names))
        ):
            if entry.file is None:
                return _UNNAMED_TYPES[end]
            raise OptionError(
                f"{table.name} has no header that names its nodes' types. Give `src_type` and `dst_type`."
            )
        named = [one.naming.get(key, "") for one in self._tables.edges for key in ("src_type", "dst_type")]
        named += [str(column) for one in self._tables.edges for column in (one.options.src, one.options.dst) if column]
        spellings = [name for name in (*self._entries, *named) if folded(name) == folded(names[end])]
        return names[end] if names[end] in self._entries or not spellings else spellings[0]

    def _complete_types(self, edges: list[_EdgeTable]) -> None:
        """Add the types that only the edges name. A type that no edge reaches is more likely a slip than meant."""
        whole, reached = self._tables.whole, list(dict.fromkeys(end for one in edges for end in one.relation[::2]))
        for name in (name for name in self._entries if name not in reached):
            with self._entries[name].blamed():
                raise OptionError(
                    f"no table of edges has the type {name!r}. Their types are {', '.join(map(repr, reached))}, which "
                    f"are their columns' names unless they say otherwise. Add src_type: {name} or dst_type: {name}."
                )
        meant = {*self._entries, *(name for one in edges for name in one.entry.naming.values())}
        for name, other in product((name for name in reached if name not in meant), self._tables.nodes):
            if subject_of(other) and subject_of(other) <= subject_of(name):
                message = (
                    f"{whole.file}: the column {name!r} makes a node type of its own. If it holds the ids of "
                    f"{other!r}, say so with `src_type` or `dst_type`. If not, list the type under `nodes`."
                )
                self.summary.warn([message])
        bare = replace(whole, options=TableOptions(quiet=whole.options.quiet), loading=SourceOptions())
        self._entries |= {name: bare for name in reached if name not in self._entries}
        if (entry := self._tables.unnamed_nodes) is not None:
            self._entries[self._described_type(entry, reached)] = entry

    def _described_type(self, entry: TableEntry, types: list[str]) -> str:
        """Which of a bipartite graph's two types its one table of nodes, or its matrix of features, is about."""
        column = entry.options.id if entry.table is None else id_column_name(entry.table, entry.options, types)
        meant = subject_of(str(column or "")) or folded(str(column or ""))
        if len(named := [name for name in types if (subject_of(name) or folded(name)) == meant]) == 1:
            return named[0]
        if (target := entry.loading.target) in types:
            return target
        if self._like is not None and len(described := self._like.described_types()) == 1:
            return described[0]
        raise OptionError(
            f"The nodes or their features could be those of {types[0]!r} or of {types[1]!r}. Say which, as in --target "
            f"{types[0]}. To give both types a table, describe the graph in a YAML file."
        )

    def _target(self) -> str:
        """The type that was asked for; or the one with labels; or the one of those that names a split."""
        whole, entries = self._tables.whole, self._entries
        labelled = [name for name, entry in entries.items() if entry.options.label is not None]
        with_split = [name for name in labelled if entries[name].loading.split is not None]
        with whole.blamed():
            if (target := whole.loading.target) is not None:
                if target not in entries:
                    raise unknown("node type", target, entries)
                return target
        if len(labelled) > 1 and len(with_split) != 1:
            with entries[labelled[1]].blamed():
                raise OptionError(
                    f"{' and '.join(map(repr, labelled))} each have a `label`. Choose the one to predict, as in "
                    f"target: {labelled[0]} at the top of the file."
                )
        return [*with_split, *labelled, *entries][0]

    def _read(self, edges: list[_EdgeTable], target: str, folder: Path) -> dict[str, NodeImport]:
        """Number every type's ids: first those that are listed, and then those that only the edges have."""
        nodes = {}
        for name, entry in self._entries.items():
            loading, whole = entry.loading, self._tables.whole.loading
            if name == target:
                loading = replace(loading, task=whole.task or loading.task, split=whole.split or loading.split)
            ends = list(_first_endpoints(edges, name))
            with entry.blamed():
                like = [] if self._like is None else self._like.encoders(name)
                options, paths_from = entry.options, entry.file.parent if entry.file else Path()
                if like:  # the file may go on naming the columns that the earlier import was given
                    options = replace(options, features=None)
                nodes[name] = job = NodeImport(entry.table, options, loading, like, Summary(), paths_from)
                job.open(folder, [name])
                job.settle_id_column(ends)
                for one in edges:
                    for end, declared in zip(one.relation[::2], one.job.source.declared or (), strict=False):
                        if end == name and not len(job.ids):
                            job.ids.add(declared)
                job.list_ids(ends, folder)
        for one in edges:
            with one.entry.blamed():
                one.job.read((nodes[one.relation[0]].ids, nodes[one.relation[2]].ids), folder)
        if not len(nodes[target].ids):
            raise DataError(f"{edges[0].job.source.table.name} has no edges, and there is no table of {target!r}.")
        return nodes

    def _sum_up(self, nodes: dict[str, NodeImport], edges: list[_EdgeTable], writer: GraphWriter) -> None:
        for name, job in nodes.items():
            self.summary.include(job.summary, name)
        for one in edges:
            part = one.job.summary
            added = ", and its reverse" if one.has_reverse else ""
            part.tables[0]["notes"].append("the relation ({}, {}, {})".format(*one.relation) + added)
            del part.first_edges[1 if len(edges) > 1 else len(part.first_edges) :]
            self.summary.include(part, one.relation[1], names_notes=len(edges) > 1)
        topology = writer.written_topology()
        degrees = np.diff(topology.indptr) + count_ids(topology.indices, topology.num_nodes)
        self.summary.isolated = int(np.count_nonzero(degrees == 0))
        self.summary.directed = all(one.job.source.directed for one in edges)
        self.summary.is_typed = True


def _first_endpoints(edges: list[_EdgeTable], node_type: str) -> Iterator[Column]:
    for one in edges:
        ends = zip(one.relation[::2], one.job.source.first_endpoints(), strict=False)
        yield from (column for end, column in ends if end == node_type)


def _sort(table: _EdgeTable, writer: RelationWriter, renamed: dict[str, np.ndarray | None], folder: Path) -> None:
    """Repeated edges are merged, as in a plain graph, unless the table is directed."""
    job, (source, _, target), width = table.job, table.relation, table.job.read_features(folder)
    direction: Direction = "symmetrise" if job.source.is_symmetric else "keep" if job.source.directed else "merge"
    with writer.edges(table.relation, direction, with_reverse=table.has_reverse, num_features=width) as sorter:
        job.edges.add_to(sorter, (renamed[source], renamed[target]), job.features)
    written = writer.topologies[table.relation]
    if direction == "merge":
        job.summary.duplicates = len(job.edges) - written.num_edges
    elif direction == "keep":
        square = np.pad(written.indptr, (0, max(0, sorter.forward.num_sources - written.num_nodes)), mode="edge")
        job.summary.duplicates = int.from_bytes(repeated_entries(square, written.indices).data, "little").bit_count()
