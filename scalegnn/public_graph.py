"""`scalegnn.Graph`, which shows users a small part of a `GraphData`."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from scalegnn.display import html_table
from scalegnn.errors import DataError
from scalegnn.files import PathLike
from scalegnn.graph.coarse import Coarsening
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import as_given
from scalegnn.graph.schema import Relation
from scalegnn.urls import is_url

if TYPE_CHECKING:
    import torch
    from torch_geometric.data import Data, FeatureStore, GraphStore


class Graph:
    """A homogeneous graph with node features, and perhaps labels and splits. Get one from `scalegnn.load`.

    It does not change once made. A stored graph is mapped, and costs no private memory.
    """

    def __init__(self, data: GraphData) -> None:
        self._data = data

    @property
    def name(self) -> str:
        return self._data.name

    @name.setter
    def name(self, name: str) -> None:
        self._data.name = name

    @property
    def num_nodes(self) -> int:
        return self._data.num_nodes

    @property
    def num_edges(self) -> int:
        """Directed edges, as stored: an undirected edge counts twice."""
        return self._data.num_edges

    @property
    def num_features(self) -> int:
        return self._data.num_features

    @property
    def num_edge_features(self) -> int:
        """The width of `edge_attr`, which a PyG layer takes as `edge_dim`. It is 0 if the edges have no features."""
        return self._data.num_edge_features

    @property
    def num_classes(self) -> int:
        """The outputs that a model needs: classes, or targets in multi-label and regression tasks."""
        return self._data.num_classes

    @property
    def task(self) -> str | None:
        """multiclass, binary, multilabel or regression; None without labels."""
        return self._data.task

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self._data.class_names

    def metadata(self) -> tuple[list[str], list[Relation]]:
        """A typed graph's node types and relations, as `to_hetero` and PyG's typed layers take them."""
        if (schema := self._data.schema) is None:
            raise DataError(f"{self.name} has one type of node and one type of edge, and so no metadata.")
        return list(schema.counts), list(schema.relations)

    @property
    def coarsening(self) -> Coarsening | None:
        """For a coarse graph, what ties it to its original."""
        return self._data.coarsening

    @property
    def node_ids(self) -> np.ndarray:
        """What the user's tables called node 0, node 1 and so on. For other graphs, those numbers."""
        names = self._data.names
        return np.arange(self.num_nodes) if names is None else names.typed().to_numpy(zero_copy_only=False)

    def index_of(self, ids: object) -> "torch.Tensor":
        """The int64 number of each node in `ids`, which are as in `node_ids`."""
        import torch

        return torch.from_numpy(self._data.index_of(ids))

    @property
    def splits(self) -> "dict[str, torch.Tensor]":
        """A copy of the int64 node ids under "train", "valid" and "test"; empty if there is no split."""
        import torch

        split = self._data.splits[0] if self._data.splits else {}
        return {part: torch.tensor(self._data.to_ids(rows)) for part, rows in split.items()}

    def save(self, path: PathLike) -> None:
        """Write the stored format to a folder or a store's URL, atomically. Only another stored graph is replaced."""
        if is_url(path):
            from scalegnn.storage.upload import upload

            upload(self._data, str(path), overwrite=True)
        else:
            self._data.save(Path(path).expanduser())

    def to_pyg(self) -> "Data":
        """A copy as a PyG `Data`, with each target's edges together. It takes 16 bytes an edge, and dense features."""
        import torch
        from torch_geometric.data import Data

        graph = self._data
        graph.verify("A PyG Data")
        rows = graph.to_rows(np.arange(self.num_nodes))
        data = Data(
            x=torch.from_numpy(graph.features_as_given(rows)),
            edge_index=torch.from_numpy(graph.to_ids(graph.topology.edge_index())),
        )
        if graph.topology.weights is not None:
            data.edge_weight = torch.tensor(graph.topology.weights)
        if graph.edge_features is not None:
            data.edge_attr = torch.from_numpy(as_given(graph.edge_features, np.arange(graph.num_edges)))
        if graph.labels is not None:
            data.y = torch.from_numpy(graph.labels.read(rows)).squeeze(-1)
        for key, ids in zip(("train_mask", "val_mask", "test_mask"), self.splits.values(), strict=False):
            data[key] = torch.zeros(self.num_nodes, dtype=torch.bool).index_fill_(0, ids, True)
        return data

    def to_pyg_stores(self) -> "tuple[FeatureStore, GraphStore]":
        """A read-only (FeatureStore, GraphStore) pair for PyG's loaders. The edges are copied, at 8 bytes each."""
        from scalegnn.storage.pyg_stores import GraphEdgeStore, GraphFeatureStore

        self._data.verify("PyG's GraphStore")
        return GraphFeatureStore(self._data), GraphEdgeStore(self._data)

    def _repr_html_(self) -> str:
        summary = self._data.summary()
        summary["splits"] = ", ".join(f"{part} {count:,}" for part, count in summary["splits"].items()) or "none"
        shown = [
            (key.replace("_", " "), f"{value:,}" if type(value) is int else value) for key, value in summary.items()
        ]
        return html_table(shown, has_header=False)

    def __repr__(self) -> str:
        return f"Graph({', '.join(f'{key}={value!r}' for key, value in self._data.summary().items())})"


def data_of(graph: Graph) -> GraphData:
    return graph._data
