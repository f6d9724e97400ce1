"""A graph as the other packages see it: sets of nodes, and sets of edges between them. Users get `sg.Graph`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import SupportsIndex

import numpy as np

from scalegnn.errors import BudgetError, DataError, OptionError
from scalegnn.files import JsonObject, long_hash
from scalegnn.graph.arrays import checksums
from scalegnn.graph.coarse import Coarsening
from scalegnn.graph.edge_features import RowSource, held_bytes, row_chunks
from scalegnn.graph.edge_order import EdgeOrder
from scalegnn.graph.features import FeatureSource
from scalegnn.graph.ids import as_array
from scalegnn.graph.integer_features import IntegerMark
from scalegnn.graph.labels import Labels
from scalegnn.graph.layout import Layout
from scalegnn.graph.links import SECTION, Links
from scalegnn.graph.names import NodeNames
from scalegnn.graph.relations import count_edge_types
from scalegnn.graph.schema import Relation, Schema
from scalegnn.graph.selection import nodes_called, nodes_numbered
from scalegnn.graph.sets import NODES, EdgeSet, NodeSet
from scalegnn.graph.splits import PARTS, Split
from scalegnn.graph.stored import GraphWriter, StoredGraph, graph_writer, open_stored
from scalegnn.graph.stored_arrays import type_prefix
from scalegnn.graph.topology import Topology
from scalegnn.graph.traffic import Traffic
from scalegnn.options import LINK


@dataclass(eq=False, repr=False)
class GraphData:
    """A plain graph has one node set. A typed graph has one for each type, and a `schema` that says how they share
    the rows of the one topology. Its `nodes`, and so its features, labels, splits and names, are the target type's.

    A node's id is its number for the user, and its row is its place in the arrays. The two differ only if the graph
    is stored by partition.
    """

    name: str
    node_sets: dict[str, NodeSet]
    edges: EdgeSet
    schema: Schema | None = None
    origin: JsonObject | None = None  # the arguments of `load` that give this graph again
    stored: StoredGraph | None = None
    traffic: Traffic | None = None  # what was fetched, if the graph lies elsewhere
    original: "GraphData | None" = None  # what a coarse graph was made from, once that is at hand

    @classmethod
    def of(
        cls,
        topology: Topology,
        features: FeatureSource,
        labels: Labels | None = None,
        splits: Sequence[Split] = (),
        *,
        name: str,
        edge_features: RowSource | None = None,
        integer_features: RowSource | IntegerMark | None = None,
        given_order: EdgeOrder | None = None,
        edge_types: np.ndarray | None = None,
    ) -> "GraphData":
        if features.shape[0] != topology.num_nodes:
            raise DataError(f"{name}: there are {features.shape[0]} feature rows for {topology.num_nodes} nodes.")
        nodes = NodeSet(features, labels, list(splits), integers=integer_features)
        return cls(name, {NODES: nodes}, EdgeSet(topology, edge_features, given_order, edge_types))

    @classmethod
    def from_stored(cls, stored: StoredGraph) -> "GraphData":
        node_sets = dict(stored.node_sets)
        return cls(stored.name, node_sets, stored.edges, stored.schema, stored=stored, traffic=stored.traffic)

    @classmethod
    def open(cls, folder: Path) -> "GraphData":
        """Map the graph that is stored in `folder`. Its origin is that folder."""
        graph = cls.from_stored(open_stored(folder))
        graph.origin = {"source": str(folder.resolve())}
        return graph

    def with_nodes(self, **changes: object) -> "GraphData":
        """A copy in which some fields of `nodes` are replaced. It shares all other arrays."""
        return self.with_node_set(self.target, replace(self.nodes, **changes))  # type: ignore[arg-type]

    def with_node_set(self, node_type: str, nodes: NodeSet) -> "GraphData":
        return replace(self, node_sets=self.node_sets | {node_type: nodes})

    def with_edge_features(self, features: RowSource | None) -> "GraphData":
        return replace(self, edges=replace(self.edges, features=features))

    def with_topology(self, topology: Topology) -> "GraphData":
        """The same nodes with other edges, which have no features."""
        return replace(self, edges=EdgeSet(topology))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """A stored graph goes to another process as its path and what differs from it, and is mapped there."""
        if self.stored is None:
            return super().__reduce_ex__(protocol)
        nodes = {name: _changes(one, self.stored.node_sets[name]) for name, one in self.node_sets.items()}
        state: dict[str, object] = {"origin": self.origin, "original": self.original}
        edges = _changes(self.edges, self.stored.edges)
        return _reopened, (self.stored.opener(), long_hash(self.stored.manifest), nodes, edges), state

    @property
    def target(self) -> str:
        """The type of the first rows, whose labels are predicted."""
        return NODES if self.schema is None else self.schema.target

    @property
    def nodes(self) -> NodeSet:
        return self.node_sets[self.target]

    def nodes_of_type(self, node_type: str | None) -> NodeSet:
        """The type that a user has named, or by default the target."""
        if node_type is None:
            return self.nodes
        if self.schema is None:
            raise OptionError(f"{self.name} has one type of node. Leave out `node_type`.")
        self.schema.rows(node_type)
        return self.node_sets[node_type]

    def of_type(self, node_type: str | None) -> "GraphData":
        """A plain graph of one type's nodes without edges, for their ids and names. None: this graph's own `nodes`."""
        nodes = self.nodes_of_type(node_type)
        if self.schema is None:
            return self
        edges = EdgeSet(Topology(np.broadcast_to(np.int64(0), len(nodes) + 1), np.empty(0, np.int32)))
        return GraphData(f"{self.name}'s type {node_type or self.target!r}", {NODES: nodes}, edges)

    def rows_of_type(self, node_type: str) -> range:
        return range(self.num_nodes) if self.schema is None else self.schema.rows(node_type)

    @property
    def topology(self) -> Topology:
        return self.edges.topology

    @property
    def features(self) -> FeatureSource:
        return self.nodes.features

    @property
    def integer_features(self) -> RowSource | None:
        """The features as exact int64 rows, if the user's were integers. `features` holds them as floats too."""
        return self.nodes.integer_features

    def features_as_given(self, rows: np.ndarray) -> np.ndarray:
        """The features of `rows`: int64 in the user's shape if the user's were integers, and otherwise float32."""
        return self.nodes.features_as_given(rows)

    @property
    def edge_features(self) -> RowSource | None:
        """A row for each edge, read by the edge's position in `topology`."""
        return self.edges.features

    def edge_order(self) -> np.ndarray | None:
        """The position in `topology` of each edge of the PyG Data that this graph was loaded from, if it was."""
        order = self.edges.given_order
        return None if order is None else order.positions(self.topology)

    @property
    def labels(self) -> Labels | None:
        return self.nodes.labels

    @property
    def splits(self) -> list[Split]:
        return self.nodes.splits

    @property
    def names(self) -> NodeNames | None:
        return self.nodes.names

    @property
    def encoding(self) -> JsonObject | None:
        """How tables became the features. That of a typed graph has each type's under "node_types"."""
        if self.schema is None or self.nodes.encoding is None:
            return self.nodes.encoding
        by_type = {name: nodes.encoding for name, nodes in self.node_sets.items()}
        return {"node_types": by_type, "class_type": self.nodes.encoding.get("class_type")}

    @property
    def coarsening(self) -> Coarsening | None:
        return self.nodes.coarsening

    @property
    def layout(self) -> Layout | None:
        if self.stored is None:
            return None
        self.stored.check_layout()
        return self.stored.layout

    @property
    def why_streamed(self) -> str | None:
        """Why the edges are streamed, if they are."""
        return self.stored.why_streamed if self.stored else None

    @property
    def nbytes(self) -> int:
        """The size of the edges and node features, which every run reads."""
        tables = [self.edges.arrays, *(nodes.features.arrays for nodes in self.node_sets.values())]
        return sum(array.nbytes for table in tables for array in table.values())

    @property
    def edge_feature_bytes(self) -> int:
        return sum(map(held_bytes, [self.edge_features, *self.edges.features_by_relation.values()]))

    @property
    def num_nodes(self) -> int:
        """Of all types."""
        return self.topology.num_nodes

    @property
    def num_edges(self) -> int:
        return self.topology.num_edges

    def edges_by_relation(self) -> dict[Relation, int]:
        """The number of edges of each relation. A stored graph knows them without reading its edges."""
        if self.schema is None or self.edges.types is None:
            return {}
        if self.stored and self.edges.types is self.stored.edges.types:
            return dict(zip(self.schema.relations, self.stored.edge_counts, strict=True))
        counts = count_edge_types(self.edges.types, len(self.schema.relations))
        return dict(zip(self.schema.relations, counts, strict=True))

    @property
    def num_features(self) -> int:
        return self.features.shape[1]

    @property
    def num_edge_features(self) -> int:
        return 0 if self.edge_features is None else self.edge_features.shape[1]

    @property
    def num_classes(self) -> int:
        return self.labels.width if self.labels else 0

    @property
    def task(self) -> str | None:
        return self.labels.task if self.labels else LINK if self.links else None

    @cached_property
    def links(self) -> Links | None:
        """The pairs to train on and to score, if the graph is one for link prediction."""
        if (section := self.edges.sections.get(SECTION)) is None:
            return None
        return Links.from_section(section, self.schema.relations if self.schema else (), self.name)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.labels.class_names if self.labels else None

    def verify(self, needed_by: str | None = "This") -> None:
        """Call before a kernel sees the graph. Opening a stored one reads nothing, so this is its check.

        A caller that can do with streamed edges passes None.
        """
        if needed_by and self.why_streamed:
            raise BudgetError(f"{needed_by} needs the whole graph at hand. {self.why_streamed}. Raise `cache_size`.")
        if self.stored is not None:
            is_first = not self.stored.verified
            self.stored.verify()
            if is_first and (links := self.links) is not None:
                self.stored.verified = False  # until they have passed too
                ends = (self.target,) * 2 if links.relation is None else links.relation[::2]
                links.check(len(self.node_sets[ends[0]]), len(self.node_sets[ends[1]]), self.stored.path)
                self.stored.verified = True

    def check_unchanged(self) -> None:
        """Call around long reads. It raises if another program has written into the files of a stored graph."""
        if self.stored is not None:
            self.stored.check_unchanged()

    def to_ids(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.layout is None else self.layout.ids[rows]

    def to_rows(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.layout is None else self.layout.rows[ids]

    def index_of(self, names: object, node_type: str | None = None) -> np.ndarray:
        """The int64 id of each node that the user's tables call by one of `names`. It counts within its type."""
        nodes = self.nodes_of_type(node_type)
        where = self.name if self.schema is None else f"{self.name}[{node_type or self.target!r}]"
        return nodes_called(names, nodes.names, len(nodes), where)

    def select(
        self, nodes: object, where: str, names: object = None, node_type: str | None = None
    ) -> np.ndarray | None:
        """The ids of `nodes` (ids, a mask, or names as text), or of `names`. `where` is their place, for an error."""
        if names is not None and nodes is not None:
            raise OptionError(f"{where} takes rows or `ids=`, and not both.")
        among = self.nodes_of_type(node_type)
        if names is not None or (nodes is not None and among.names is not None and as_array(nodes).dtype.kind in "OUT"):
            return self.index_of(nodes if names is None else names, node_type)
        return None if nodes is None else nodes_numbered(nodes, among.names, len(among), where)

    def _checksums(self, name: str, array: np.ndarray) -> list[str]:
        """Those in the manifest, if this is the stored array of that name."""
        file = self.stored.files.get(name) if self.stored else None
        return file.checksums if file is not None and file.array is array else checksums(array)

    def _feature_checksums(self, node_type: str) -> list[list[str]]:
        nodes, prefix, sums = self.node_sets[node_type], type_prefix(self.schema, node_type), []
        for name, array in nodes.features.arrays.items():
            if name == "features" and nodes.feature_checksums:
                sums.append(nodes.feature_checksums)
            else:
                sums.append(self._checksums(prefix + name, array))
        return sums

    def fingerprint(self) -> str:
        """A hash of the edges and the tables of node features, the same in memory and stored."""
        if self.schema is None:
            sums = [self._checksums(name, array) for name, array in self.topology.arrays.items()]
            return long_hash((self.features.shape, sums + self._feature_checksums(NODES)))
        sums = [self._checksums(name, array) for name, array in self.edges.arrays.items()]
        nodes = [(name, one.features.shape, self._feature_checksums(name)) for name, one in self.node_sets.items()]
        return long_hash((self.target, self.schema.relations, sorted(self.schema.weighted), nodes, sums))

    def _exact_rows(self) -> list[RowSource | None]:
        """The edge features, of the graph or of each relation, and then each node type's integer features."""
        by_relation = map(self.edges.features_by_relation.get, self.schema.relations if self.schema else ())
        return [self.edge_features, *by_relation, *(nodes.integer_features for nodes in self.node_sets.values())]

    def extra_fingerprint(self) -> str | None:
        """A hash of what `fingerprint` leaves out, or None: edge features, a plain graph's edge types, and integers
        that floats do not hold.

        It is kept apart so that a run which was saved without it still knows its graph.
        """
        sums = [[] if source is None else source.checksums() for source in self._exact_rows()]
        if self.schema is None and self.edges.types is not None:
            sums.append(self._checksums("edge_types", self.edges.types))
        return long_hash((self.num_edge_features, sums)) if any(sums) else None

    def _annotations(self, nodes: NodeSet) -> tuple[object, ...]:
        labels = nodes.labels
        arrays = [rows for split in nodes.splits for rows in split.values()]
        if labels:
            arrays.append(labels.values)
        if self.layout:
            arrays += [self.layout.ids, self.layout.starts]
        if nodes.names:
            arrays += [nodes.names.offsets, nodes.names.text]
        described = labels and (labels.task, labels.width, labels.class_names), nodes.coarsened_from or None
        return described, nodes.encoding, list(map(checksums, arrays))

    def contents(self) -> object:
        """Equal for graphs that would be stored alike."""
        annotations = [one for nodes in self.node_sets.values() for one in self._annotations(nodes)]
        sections = [
            (name, section.about, {key: checksums(np.ascontiguousarray(one)) for key, one in section.arrays.items()})
            for name, section in self.edges.sections.items()
        ]
        return self.fingerprint(), *annotations, *self.extra_contents(), *sections

    def extra_contents(self) -> tuple[object, ...]:
        """Equal for graphs in which all that `extra_fingerprint` covers would be stored alike. Empty without any."""
        are_flat, extra = (
            [None if rows is None else rows.is_flat for rows in self._exact_rows()],
            self.extra_fingerprint(),
        )
        return () if extra is None and set(are_flat) == {None} else (extra, are_flat)

    def is_as_stored(self) -> bool:
        """False if it is in memory, or if another task, split or encoding has replaced the stored one."""
        return self.stored is not None and self.contents() == GraphData.from_stored(self.stored).contents()

    def summary(self) -> JsonObject:
        summary = {
            "name": self.name,
            "nodes": self.num_nodes,
            "edges": self.num_edges,
            "features": self.num_features,
            "feature_format": self.features.format,
            "classes": self.num_classes,
            "task": self.task,
            "weighted": self.topology.weights is not None,
            "splits": {part: len(split[part]) for split in self.splits[:1] for part in PARTS},
        }
        if self.links is not None:
            summary["splits"] = {part: len(pairs) for part, pairs in self.links.splits.items()}
            summary |= {"relation": self.links.relation} if self.schema else {}
        if self.edge_features is not None:
            summary["edge_features"] = self.num_edge_features
        if self.integer_features is not None:
            summary["integer_features"] = True
        if self.coarsening:
            summary["coarsening"] = self.coarsening.report
        if self.schema is not None:
            summary |= {"target": self.target, **self._types_summary(self.schema)}
        elif self.edges.types is not None:
            summary["has_edge_types"] = True
        return summary

    def _types_summary(self, schema: Schema) -> JsonObject:
        node_types = {
            name: {
                "nodes": len(nodes),
                "features": nodes.features.shape[1],
                "feature_format": nodes.features.format,
                "task": nodes.labels and nodes.labels.task,
            }
            for name, nodes in self.node_sets.items()
        }
        widths = {relation: rows.shape[1] for relation, rows in self.edges.features_by_relation.items()}
        relations = [
            dict(zip(("source", "name", "target"), relation, strict=True))
            | {"edges": count, "weighted": relation in schema.weighted, "features": widths.get(relation, 0)}
            for relation, count in self.edges_by_relation().items()
        ]
        return {"node_types": node_types, "relations": relations}

    def save(self, folder: Path) -> None:
        self.verify("Saving")
        with graph_writer(folder, self.name) as writer:
            writer.finish(*self.write(writer))

    def write(self, writer: GraphWriter) -> tuple[Labels | None, list[Split]]:
        """Write all but the labels and splits, and return those for `writer.finish`."""
        if self.schema is not None:
            writer.typed(self.schema)
        writer.topology([self.topology])
        if self.edges.types is not None:
            writer.edge_types([self.edges.types])
        if self.edge_features is not None:
            writer.edge_features(row_chunks(self.edge_features), self.edge_features)
        for relation, features in self.edges.features_by_relation.items():
            writer.edge_features(row_chunks(features), features, relation)
        writer.sections(self.edges.sections)
        if self.layout is not None:
            writer.layout(self.layout)
        for node_type, nodes in self.node_sets.items():
            node_writer = writer.node_type(node_type)
            if self.schema is None or nodes.features.shape[1]:
                node_writer.copy_features(nodes.features)
                node_writer.integers(nodes.integer_features)
            node_writer.extras(nodes)
            if node_type != self.target:
                node_writer.annotations(nodes.labels, nodes.splits)
        self.check_unchanged()
        return self.labels, self.splits


def _changes(ours: NodeSet | EdgeSet, stored: NodeSet | EdgeSet) -> JsonObject:
    return {name: value for name, value in vars(ours).items() if value is not vars(stored)[name]}


def _reopened(
    open_again: Callable[[], StoredGraph], manifest_hash: str, nodes: dict[str, JsonObject], edges: JsonObject
) -> GraphData:
    if long_hash((stored := open_again()).manifest) != manifest_hash:
        raise DataError(f"{stored.path} was replaced by another graph after it was loaded. Load it again.")
    graph = GraphData.from_stored(stored)
    node_sets = {name: replace(one, **nodes[name]) for name, one in graph.node_sets.items()}
    return replace(graph, node_sets=node_sets, edges=replace(graph.edges, **edges))
