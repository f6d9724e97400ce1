"""`scalegnn.Graph`, which shows users a small part of a `GraphData`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from scalegnn.checks import unknown
from scalegnn.display import html_table
from scalegnn.errors import DataError
from scalegnn.files import JsonObject, PathLike
from scalegnn.graph.coarse import Coarsening
from scalegnn.graph.data import GraphData
from scalegnn.graph.schema import Relation, Schema
from scalegnn.graph.splits import KEYS, PARTS
from scalegnn.urls import is_url

if TYPE_CHECKING:
    import torch
    from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData


class Graph:
    """A graph with node features, and perhaps labels and splits. Get one from `scalegnn.load`.

    It does not change once it is made. A stored graph is mapped from disk, so it takes no private memory.

    In a typed graph, `num_nodes` and `num_edges` count all types. The features, classes, splits and ids are those of
    the `target` type, and each type's nodes are numbered from 0.
    """

    def __init__(self, data: GraphData) -> None:
        self._data = data

    @property
    def name(self) -> str:
        """What messages and reports call the graph. You can set it."""
        return self._data.name

    @name.setter
    def name(self, name: str) -> None:
        self._data.name = name

    @property
    def num_nodes(self) -> int:
        """The number of nodes, of all types together."""
        return self._data.num_nodes

    @property
    def num_edges(self) -> int:
        """The number of directed edges, so an undirected edge counts twice."""
        return self._data.num_edges

    @property
    def num_features(self) -> int:
        """The width of a node's features, which is the number of inputs that a model needs."""
        return self._data.num_features

    @property
    def num_edge_features(self) -> int:
        """The width of `edge_attr`, which a PyG layer takes as `edge_dim`. It is 0 if the edges have no features."""
        return self._data.num_edge_features

    @property
    def num_classes(self) -> int:
        """The number of outputs that a model needs. In multi-label and regression tasks, it counts the targets."""
        return self._data.num_classes

    @property
    def task(self) -> str | None:
        """One of multiclass, binary, multilabel, regression and link. It is None if the graph has no labels."""
        return self._data.task

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The name of each class or target, in the order of a model's outputs. It is None if they have no names."""
        return self._data.class_names

    @property
    def target(self) -> str | None:
        """The node type whose labels are predicted. None if the graph has no types."""
        return None if self._data.schema is None else self._data.target

    def _schema(self) -> Schema:
        if (schema := self._data.schema) is None:
            raise DataError(f"{self.name} has one type of node and one type of edge, and so no metadata.")
        return schema

    def metadata(self) -> tuple[list[str], list[Relation]]:
        """A typed graph's node types and relations, as `to_hetero` and PyG's typed layers take them."""
        return list(self._schema().counts), list(self._schema().relations)

    @property
    def node_types(self) -> list[str]:
        """The names of the node types. In a plain graph this is empty, as are `edge_types` and the counts by type."""
        return list(self.num_nodes_dict)

    @property
    def edge_types(self) -> list[Relation]:
        """The relations, each as (source type, name, target type)."""
        return list(self._data.schema.relations) if self._data.schema else []

    @property
    def num_nodes_dict(self) -> dict[str, int]:
        """The number of nodes of each type."""
        return dict(self._data.schema.counts) if self._data.schema else {}

    @property
    def num_edges_dict(self) -> dict[Relation, int]:
        """The number of edges of each relation."""
        return self._data.edges_by_relation()

    @property
    def num_features_dict(self) -> dict[str, int]:
        """The width of each node type's features. It is 0 for a type that has none."""
        return {name: self._data.node_sets[name].features.shape[1] for name in self.node_types}

    @property
    def num_edge_features_dict(self) -> dict[Relation, int]:
        """The width of each relation's `edge_attr`. It is 0 for a relation that has none."""
        features = self._data.edges.features_by_relation
        return {relation: features[relation].shape[1] if relation in features else 0 for relation in self.edge_types}

    @property
    def coarsening(self) -> Coarsening | None:
        """For a coarse graph, what ties it to its original. It is None for any other graph."""
        return self._data.coarsening

    @property
    def node_ids(self) -> np.ndarray:
        """The id that your tables gave each node, as an array [nodes]. In other graphs, a node's id is its row."""
        return self.node_ids_of(None)

    def node_ids_of(self, node_type: str | None) -> np.ndarray:
        """Like `node_ids`, for the nodes of one type."""
        nodes = self._data.nodes_of_type(node_type)
        return np.arange(len(nodes)) if nodes.names is None else nodes.names.typed().to_numpy(zero_copy_only=False)

    def index_of(self, ids: object, *, node_type: str | None = None) -> "torch.Tensor":
        """Translate your ids into rows. This is the inverse of `node_ids`.

        Args:
            ids: a list, an array or a column of ids.
            node_type: in a typed graph, the type of those nodes. By default it is the target type.

        Returns:
            The row of each node within its type, int64 [len(ids)].
        """
        import torch

        return torch.from_numpy(self._data.index_of(ids, node_type))

    @property
    def splits(self) -> "dict[str, torch.Tensor]":
        """A copy of the rows of the nodes in each split, as int64 tensors under "train", "valid" and "test".

        It is empty if the graph has no split. In a link task, each tensor holds that split's links, as [2, links].
        """
        import torch

        if (links := self._data.links) is not None:
            return {part: _as_edge_index(links.true_ends(part)) for part in links.splits}
        split = self._data.splits[0] if self._data.splits else {}
        return {part: torch.tensor(self._data.to_ids(rows)) for part, rows in split.items()}

    def pairs(self, split: str) -> "tuple[torch.Tensor, torch.Tensor]":
        """The pairs of nodes that a split of a link task is scored on.

        Args:
            split: "train", "valid" or "test".

        Returns:
            PyG's `edge_label_index`, int64 [2, P], and its `edge_label`, [P]. The links come first, with the label 1,
                and then their negatives, with 0. If the pairs have ratings, those are the labels.
        """
        import torch

        from scalegnn.graph.scored_pairs import scored_pairs

        if self._data.links is None:
            raise DataError(f"{self.name} has no pairs to predict. Load it with task='link'.")
        if not isinstance(split, str) or split not in KEYS:
            raise unknown("split", split, PARTS)
        self._data.verify("Drawing negatives")
        pairs = scored_pairs(self._data, KEYS[split])
        return _as_edge_index(pairs.ends), torch.tensor(pairs.values)

    def save(self, path: PathLike) -> None:
        """Write the graph in the stored format, which `scalegnn.load` maps and does not read into memory.

        Args:
            path: a folder, or the URL of a remote store. A stored graph that is there is replaced in one step. Anything
                else that is there is left alone, with an error.
        """
        if is_url(path):
            from scalegnn.storage.upload import upload

            upload(self._data, str(path), overwrite=True)
        else:
            self._data.save(Path(path).expanduser())

    def to_pyg(self) -> "Data | HeteroData":
        """A copy in memory as a PyG `Data`, or as a `HeteroData` if the graph is typed.

        The edges are grouped by their targets. The copy takes 16 bytes for each edge, and holds the features densely.
        """
        from scalegnn.graph.to_pyg import to_pyg

        return to_pyg(self._data)

    def to_pyg_stores(self) -> "tuple[FeatureStore, GraphStore]":
        """A read-only (FeatureStore, GraphStore) pair for PyG's loaders. The graph must not be typed.

        The features stay where they are. The edges are copied into memory, at 8 bytes each.
        """
        from scalegnn.storage.pyg_stores import GraphEdgeStore, GraphFeatureStore

        if self._data.schema is not None:
            raise DataError(f"{self.name} is typed, and these stores hold one type. Use to_pyg() for a HeteroData.")
        self._data.verify("PyG's GraphStore")
        return GraphFeatureStore(self._data), GraphEdgeStore(self._data)

    def _repr_html_(self) -> str:
        summary = self._data.summary()
        summary["splits"] = ", ".join(f"{part} {count:,}" for part, count in summary["splits"].items()) or "none"
        shown = [
            (key.replace("_", " "), f"{value:,}" if type(value) is int else value)
            for key, value in summary.items()
            if key not in ("node_types", "relations")
        ]
        return html_table([*shown, *type_lines(summary)], has_header=False)

    def __repr__(self) -> str:
        summary = self._data.summary()
        if self._data.schema is not None:
            summary |= {"node_types": self.num_nodes_dict, "relations": self.num_edges_dict}
        return f"Graph({', '.join(f'{key}={value!r}' for key, value in summary.items())})"


def _as_edge_index(ends: np.ndarray) -> "torch.Tensor":
    import torch

    return torch.from_numpy(np.array(ends.T, np.int64, order="C"))


def type_lines(summary: JsonObject) -> Iterator[tuple[str, str]]:
    """A title and a text for each node type and each relation in a graph's summary."""
    for name, nodes in summary.get("node_types", {}).items():
        features = f"{nodes['features']} features ({nodes['feature_format']})" if nodes["features"] else "no features"
        labels = f", {nodes['task']} labels" if nodes["task"] else ""
        yield "node type", f"{name}: {nodes['nodes']:,} nodes, {features}{labels}"
    for one in summary.get("relations", ()):
        extras = (", weighted" if one["weighted"] else "") + (
            f", {one['features']} features" if one["features"] else ""
        )
        yield "relation", f"({one['source']}, {one['name']}, {one['target']}): {one['edges']:,} edges{extras}"


def data_of(graph: Graph) -> GraphData:
    return graph._data
