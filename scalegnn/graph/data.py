"""A graph as the other packages see it: sets of nodes, and sets of edges between them. Users get `sg.Graph`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import SupportsIndex

import numpy as np

from scalegnn.errors import BudgetError, DataError, OptionError
from scalegnn.files import JsonObject, long_hash
from scalegnn.graph.arrays import checksums
from scalegnn.graph.coarse import Coarsening
from scalegnn.graph.edge_features import RowSource, as_given, held_bytes, row_chunks
from scalegnn.graph.edge_order import EdgeOrder
from scalegnn.graph.features import FeatureSource
from scalegnn.graph.ids import as_array
from scalegnn.graph.integer_features import IntegerMark, RoundedFeatures
from scalegnn.graph.labels import Labels
from scalegnn.graph.layout import Layout
from scalegnn.graph.names import NodeNames
from scalegnn.graph.schema import Schema
from scalegnn.graph.selection import nodes_called, nodes_numbered
from scalegnn.graph.sets import NODES, EdgeSet, NodeSet
from scalegnn.graph.splits import PARTS, Split
from scalegnn.graph.stored import GraphWriter, StoredGraph, graph_writer, open_stored
from scalegnn.graph.topology import Topology
from scalegnn.graph.traffic import Traffic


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
        edges = EdgeSet(stored.topology, stored.edge_features)
        return cls(stored.name, {NODES: stored.nodes}, edges, stored=stored, traffic=stored.traffic)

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
        as_stored = vars(self.stored.nodes)
        changes = {name: value for name, value in vars(self.nodes).items() if value is not as_stored[name]}
        state: dict[str, object] = {"origin": self.origin, "original": self.original}
        arguments = self.stored.opener(), long_hash(self.stored.manifest), changes
        if self.edge_features is self.stored.edge_features:
            return _reopened, arguments, state
        return _reopened_with_edge_features, (*arguments, self.edge_features), state

    @property
    def target(self) -> str:
        """The type of the first rows, whose labels are predicted."""
        return NODES if self.schema is None else self.schema.target

    @property
    def nodes(self) -> NodeSet:
        return self.node_sets[self.target]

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
        integers = self.nodes.integers
        if isinstance(integers, IntegerMark):
            return RoundedFeatures(self.features, integers.is_flat)
        return integers

    def features_as_given(self, rows: np.ndarray) -> np.ndarray:
        """The features of `rows`: int64 in the user's shape if the user's were integers, and otherwise float32."""
        integers = self.integer_features
        return self.features.read(rows) if integers is None else as_given(integers, rows)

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
        return self.nodes.encoding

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
        tables = [self.topology.arrays, *(nodes.features.arrays for nodes in self.node_sets.values())]
        return sum(array.nbytes for table in tables for array in table.values())

    @property
    def edge_feature_bytes(self) -> int:
        return held_bytes(self.edge_features)

    @property
    def num_nodes(self) -> int:
        """Of all types."""
        return self.topology.num_nodes

    @property
    def num_edges(self) -> int:
        return self.topology.num_edges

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
        return self.labels.task if self.labels else None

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
            self.stored.verify()

    def check_unchanged(self) -> None:
        """Call around long reads. It raises if another program has written into the files of a stored graph."""
        if self.stored is not None:
            self.stored.check_unchanged()

    def to_ids(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.layout is None else self.layout.ids[rows]

    def to_rows(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.layout is None else self.layout.rows[ids]

    def index_of(self, names: object) -> np.ndarray:
        """The int64 id of each node that the user's tables call by one of `names`."""
        return nodes_called(names, self.names, self.num_nodes, self.name)

    def select(self, nodes: object, where: str, names: object = None) -> np.ndarray | None:
        """The ids of `nodes` (ids, a mask, or names as text), or of `names`. `where` is their place, for an error."""
        if names is not None and nodes is not None:
            raise OptionError(f"{where} takes rows or `ids=`, and not both.")
        if names is not None or (nodes is not None and self.names is not None and as_array(nodes).dtype.kind in "OUT"):
            return self.index_of(nodes if names is None else names)
        return None if nodes is None else nodes_numbered(nodes, self.names, self.num_nodes, where)

    def fingerprint(self) -> str:
        """A hash of the edges and the table of node features, the same in memory and stored."""
        sums = []
        for name, array in (self.topology.arrays | self.features.arrays).items():
            if name == "features" and self.nodes.feature_checksums:
                sums.append(self.nodes.feature_checksums)
            elif self.stored and (name in self.topology.arrays or self.features is self.stored.nodes.features):
                sums.append(self.stored.files[name].checksums)
            else:
                sums.append(checksums(array))
        return long_hash((self.features.shape, sums))

    def extra_fingerprint(self) -> str | None:
        """A hash of what `fingerprint` leaves out: edge features, and integers that floats do not hold. Or None.

        It is kept apart so that a run which was saved without it still knows its graph.
        """
        edges, integers = self.edge_features, self.integer_features
        sums = [[] if source is None else source.checksums() for source in (edges, integers)]
        return long_hash((self.num_edge_features, sums)) if any(sums) else None

    def contents(self) -> object:
        """Equal for graphs that would be stored alike."""
        labels = self.labels
        arrays = [rows for split in self.splits for rows in split.values()]
        if labels:
            arrays.append(labels.values)
        if self.layout:
            arrays += [self.layout.ids, self.layout.starts]
        if self.names:
            arrays += [self.names.offsets, self.names.text]
        described = labels and (labels.task, labels.width, labels.class_names), self.nodes.coarsened_from or None
        return self.fingerprint(), described, self.encoding, list(map(checksums, arrays)), *self.extra_contents()

    def extra_contents(self) -> tuple[object, ...]:
        """Equal for graphs whose edge features and integer features would be stored alike. Empty without those."""
        are_flat = [None if rows is None else rows.is_flat for rows in (self.edge_features, self.integer_features)]
        return () if are_flat == [None, None] else (self.extra_fingerprint(), are_flat)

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
        if self.edge_features is not None:
            summary["edge_features"] = self.num_edge_features
        if self.integer_features is not None:
            summary["integer_features"] = True
        if self.coarsening:
            summary["coarsening"] = self.coarsening.report
        return summary

    def save(self, folder: Path) -> None:
        self.verify("Saving")
        with graph_writer(folder, self.name) as writer:
            writer.finish(*self.write(writer))

    def write(self, writer: GraphWriter) -> tuple[Labels | None, list[Split]]:
        """Write all but the labels and splits, and return those for `writer.finish`."""
        writer.topology([self.topology])
        if self.edge_features is not None:
            writer.edge_features(row_chunks(self.edge_features), self.edge_features)
        if self.layout is not None:
            writer.layout(self.layout)
        writer.copy_features(self.features)
        writer.integers(self.integer_features)
        writer.extras(self.nodes)
        self.check_unchanged()
        return self.labels, self.splits


def _reopened(open_again: Callable[[], StoredGraph], manifest_hash: str, changes: dict[str, object]) -> GraphData:
    if long_hash((stored := open_again()).manifest) != manifest_hash:
        raise DataError(f"{stored.path} was replaced by another graph after it was loaded. Load it again.")
    return GraphData.from_stored(stored).with_nodes(**changes)


def _reopened_with_edge_features(
    open_again: Callable[[], StoredGraph],
    manifest_hash: str,
    changes: dict[str, object],
    edge_features: RowSource | None,
) -> GraphData:
    return _reopened(open_again, manifest_hash, changes).with_edge_features(edge_features)
