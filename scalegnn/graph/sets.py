"""The nodes of one type, and a graph's edges."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from scalegnn.files import JsonObject
from scalegnn.graph.coarse import Coarsening
from scalegnn.graph.edge_features import RowSource, as_given
from scalegnn.graph.edge_order import EdgeOrder
from scalegnn.graph.features import FeatureSource
from scalegnn.graph.integer_features import IntegerMark, RoundedFeatures
from scalegnn.graph.labels import Labels
from scalegnn.graph.names import NodeNames
from scalegnn.graph.schema import Relation
from scalegnn.graph.splits import Split
from scalegnn.graph.topology import Topology

# What a graph with one type of node and one type of edge calls its sets.
NODES, EDGES = "nodes", "edges"


@dataclass(frozen=True, eq=False)
class NodeSet:
    """The nodes of one type. Features, labels and splits count in rows; names and the coarsening count in ids."""

    features: FeatureSource
    labels: Labels | None = None
    splits: list[Split] = field(default_factory=list)  # the first is the one in use
    names: NodeNames | None = None  # what the user's tables call each node
    encoding: JsonObject | None = None  # how those tables' columns became the features
    coarsening: Coarsening | None = None
    # For a coarse graph: its original's "fingerprint" and "origin", and as "taught" a hash of its training labels.
    coarsened_from: JsonObject = field(default_factory=dict)
    feature_checksums: list[str] | None = None  # of features that are not at hand, or are not the stored ones
    integers: RowSource | IntegerMark | None = None  # if the user's features were integers

    def __len__(self) -> int:
        return self.features.shape[0]

    @property
    def integer_features(self) -> RowSource | None:
        """The features as exact int64 rows, if the user's were integers. `features` holds them as floats too."""
        if isinstance(self.integers, IntegerMark):
            return RoundedFeatures(self.features, self.integers.is_flat)
        return self.integers

    def features_as_given(self, rows: np.ndarray) -> np.ndarray:
        """The features of `rows`: int64 in the user's shape if the user's were integers, and otherwise float32."""
        integers = self.integer_features
        return self.features.read(rows) if integers is None else as_given(integers, rows)


@dataclass(frozen=True, eq=False)
class Section:
    """Arrays that a task keeps with a graph's edges, such as edges that are held out.

    The task checks them. They name nodes by id and type, since a graph's rows may be put in another order.
    """

    about: JsonObject
    arrays: Mapping[str, np.ndarray]  # their names are letters, digits and underscores


@dataclass(frozen=True, eq=False)
class EdgeSet:
    """All of a graph's edges, among all of its rows."""

    topology: Topology
    features: RowSource | None = None  # a row for each position in the topology
    given_order: EdgeOrder | None = None  # if the topology holds the edges of a PyG Data one for one
    types: np.ndarray | None = None  # each edge's relation, in a typed graph or a Data with `edge_type`
    # In a typed graph, in place of `features`. A relation's rows are in the order that its edges have in the topology.
    features_by_relation: Mapping[Relation, RowSource] = field(default_factory=dict)
    given_orders: Mapping[Relation, EdgeOrder] = field(default_factory=dict)  # a HeteroData's, in place of given_order
    sections: Mapping[str, Section] = field(default_factory=dict)  # stored, uploaded and pickled with the graph

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The topology's arrays and the types, by the names that they are stored under."""
        return self.topology.arrays | ({} if self.types is None else {"edge_types": self.types})
