"""The graph that everything else takes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from scalegnn.display import html_table
from scalegnn.errors import BudgetError, DataError
from scalegnn.files import PathLike
from scalegnn.graph.arrays import checksums
from scalegnn.graph.coarse import Coarsening
from scalegnn.graph.features import FeatureSource
from scalegnn.graph.ids import as_array, select_nodes
from scalegnn.graph.labels import Labels
from scalegnn.graph.layout import Layout
from scalegnn.graph.names import NodeNames
from scalegnn.graph.splits import PARTS, Split
from scalegnn.graph.stored import GraphWriter, StoredGraph, graph_writer
from scalegnn.graph.topology import Topology
from scalegnn.graph.traffic import Traffic
from scalegnn.urls import is_url

if TYPE_CHECKING:
    import torch
    from torch_geometric.data import Data


def _reopened(reopen: Callable[..., StoredGraph], arguments: tuple[Any, ...]) -> "Graph":
    return Graph._mapped(reopen(*arguments))


class Graph:
    """A homogeneous graph with node features, and perhaps labels and splits. Get one from `scalegnn.load`.

    It does not change once made. A stored graph is mapped, and costs no private memory.
    """

    def __init__(
        self,
        topology: Topology,
        features: FeatureSource,
        labels: Labels | None,
        splits: Sequence[Split],
        *,
        name: str,
    ) -> None:
        if features.shape[0] != topology.num_nodes:
            raise DataError(f"{name}: there are {features.shape[0]} feature rows for {topology.num_nodes} nodes.")
        self.name = name
        self._topology, self._features, self._labels = topology, features, labels
        self._splits = list(splits)  # the first is the one in use
        self._origin: dict[str, Any] | None = None  # the arguments of `load` that give this graph again
        self._stored: StoredGraph | None = None
        self.coarsening: Coarsening | None = None  # for a coarse graph, what ties it to its original
        self._source: Graph | None = None  # that original, once it is at hand
        self._names: NodeNames | None = None
        self._encoding: dict[str, Any] | None = None  # how columns became its features
        self._traffic: Traffic | None = None
        self._feature_sums: dict[
            str, list[str]
        ] = {}  # checksums of arrays that are not at hand, or not the stored ones

    @classmethod
    def _mapped(cls, stored: StoredGraph) -> "Graph":
        graph = cls(stored.topology, stored.features, stored.labels, stored.splits, name=stored.name)
        graph._stored, graph._traffic, graph.coarsening = stored, stored.traffic, stored.coarsening
        graph._names, graph._encoding = stored.names, stored.encoding
        return graph

    def _with(self, labels: Labels | None, splits: Sequence[Split]) -> "Graph":
        graph = object.__new__(type(self))
        vars(graph).update(vars(self))
        graph._labels, graph._splits = labels, list(splits)
        return graph

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A stored graph goes to another process as its path, and is mapped there."""
        if (stored := self._stored) is None:
            return super().__reduce_ex__(protocol)
        state: dict[str, Any] = {"_splits": self._splits, "_origin": self._origin}
        state |= {"_source": self._source, "coarsening": self.coarsening} if self._source else {}
        return (
            _reopened,
            stored.reopening(),
            state | ({} if self._labels is stored.labels else {"_labels": self._labels}),
        )

    @property
    def _shortfall(self) -> str | None:
        """Why the edges are streamed, if they are."""
        return self._stored.shortfall if self._stored else None

    def _verify(self, needed_by: str | None = "This") -> None:
        """Call before a kernel sees the graph. Opening a stored one reads nothing, so this is its check.

        A caller that can do with streamed edges passes None.
        """
        if needed_by and self._shortfall:
            raise BudgetError(f"{needed_by} needs the whole graph at hand. {self._shortfall}. Raise `cache_size`.")
        if self._stored is not None:
            self._stored.verify()

    @property
    def _layout(self) -> Layout | None:
        if self._stored is None or self._stored.layout is None:
            return None
        self._stored.check_layout()
        return self._stored.layout

    def _to_ids(self, rows: np.ndarray) -> np.ndarray:
        """The user's ids of `rows`. They differ only if the graph is stored by partition."""
        return rows if self._layout is None else self._layout.ids[rows]

    def _to_rows(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._layout is None else self._layout.rows[ids]

    def _fingerprint(self) -> str:
        """A hash of the edges and features, the same in memory and stored."""
        sums = [
            self._feature_sums.get(name) or (self._stored.files[name].checksums if self._stored else checksums(array))
            for name, array in self._arrays.items()
        ]
        return xxhash.xxh3_128_hexdigest(repr((self._features.shape, sums)).encode())

    def _contents(self) -> object:
        """Equal for graphs that would be stored alike."""
        labels, layout = self._labels, self._layout
        arrays = [rows for split in self._splits for rows in split.values()]
        arrays += ([labels.values] if labels else []) + ([layout.ids, layout.starts] if layout else [])
        arrays += [self._names.offsets, self._names.text] if self._names else []
        described = (
            labels and (labels.task, labels.width, labels.class_names),
            self.coarsening and self.coarsening._original,
        )
        return self._fingerprint(), described, self._encoding, list(map(checksums, arrays))

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        return self._topology.arrays | self._features.arrays

    @property
    def _bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    @property
    def num_nodes(self) -> int:
        return self._topology.num_nodes

    @property
    def num_edges(self) -> int:
        """Directed edges, as stored: an undirected edge counts twice."""
        return self._topology.num_edges

    @property
    def num_features(self) -> int:
        return self._features.shape[1]

    @property
    def num_classes(self) -> int:
        """The outputs that a model needs: classes, or targets in multi-label and regression tasks."""
        return self._labels.width if self._labels else 0

    @property
    def task(self) -> str | None:
        """multiclass, binary, multilabel or regression; None without labels."""
        return self._labels.task if self._labels else None

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self._labels.class_names if self._labels else None

    @property
    def node_ids(self) -> np.ndarray:
        """What the user's tables called node 0, node 1 and so on. For other graphs, those numbers."""
        return np.arange(self.num_nodes) if self._names is None else self._names.typed().to_numpy(zero_copy_only=False)

    def index_of(self, ids: Any) -> "torch.Tensor":
        """The int64 number of each node in `ids`, which are as in `node_ids`."""
        import torch

        if self._names is None:
            return torch.from_numpy(select_nodes(ids, self.num_nodes, "index_of"))
        import pyarrow as pa

        texts = [
            str(one)
            for one in (ids.tolist() if hasattr(ids, "tolist") else [ids] if isinstance(ids, str | int) else ids)
        ]
        if ((nodes := self._names.find(pa.array(texts, pa.string()))) < 0).any():
            raise DataError(f"{self.name} has no node {texts[nodes.argmin()]!r}.")
        return torch.from_numpy(nodes)

    def _select(self, nodes: Any, where: str) -> np.ndarray | None:
        """From numbers, a mask, or ids as text."""
        if nodes is not None and self._names is not None and as_array(nodes).dtype.kind in "OUT":
            return self.index_of(nodes).numpy()
        return None if nodes is None else select_nodes(nodes, self.num_nodes, where)

    @property
    def splits(self) -> "dict[str, torch.Tensor]":
        """A copy of the int64 node ids under "train", "valid" and "test"; empty if there is no split."""
        import torch

        return {part: torch.tensor(self._to_ids(rows)) for split in self._splits[:1] for part, rows in split.items()}

    def save(self, path: PathLike) -> None:
        """Write the stored format to a folder or a store's URL, atomically. Only another stored graph is replaced."""
        if is_url(path):
            from scalegnn.storage.upload import upload

            upload(self, str(path), overwrite=True)
            return
        self._verify("Saving")
        with graph_writer(Path(path).expanduser(), self.name) as writer:
            self._write(writer)
            writer.finish(self._labels, self._splits)

    def _write(self, writer: GraphWriter) -> None:
        writer.topology(self._topology)
        if self._layout is not None:
            writer.layout(self._layout)
        writer.copy_features(self._features)
        self._write_extras(writer)

    def _write_extras(self, writer: GraphWriter) -> None:
        """What counts in ids, and so is the same in any order of rows."""
        if self.coarsening is not None:
            writer.coarsening(self.coarsening)
        if self._names is not None:
            writer.names(self._names, self._encoding)

    def to_pyg(self) -> "Data":
        """A copy as a PyG `Data`, with each target's edges together. It takes 16 bytes an edge, and dense features."""
        import torch
        from torch_geometric.data import Data

        self._verify("A PyG Data")
        rows = self._to_rows(np.arange(self.num_nodes))
        data = Data(
            x=torch.from_numpy(self._features.read(rows)),
            edge_index=torch.from_numpy(self._to_ids(self._topology.edge_index())),
        )
        if self._topology.weights is not None:
            data.edge_weight = torch.tensor(self._topology.weights)
        if self._labels is not None:
            data.y = torch.from_numpy(self._labels.read(rows)).squeeze(-1)
        for key, ids in zip(("train_mask", "val_mask", "test_mask"), self.splits.values(), strict=False):
            data[key] = torch.zeros(self.num_nodes, dtype=torch.bool).index_fill_(0, ids, True)
        return data

    def to_pyg_stores(self) -> tuple[Any, Any]:
        """A read-only (FeatureStore, GraphStore) pair for PyG's loaders. The edges are copied, at 8 bytes each."""
        from scalegnn.storage.pyg_stores import GraphEdgeStore, GraphFeatureStore

        self._verify("PyG's GraphStore")
        return GraphFeatureStore(self), GraphEdgeStore(self)

    def _summary(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "nodes": self.num_nodes,
            "edges": self.num_edges,
            "features": self.num_features,
            "feature_format": self._features.format,
            "classes": self.num_classes,
            "task": self.task,
            "weighted": self._topology.weights is not None,
            "splits": {part: len(split[part]) for split in self._splits[:1] for part in PARTS},
        } | ({"coarsening": self.coarsening.report} if self.coarsening else {})

    def _repr_html_(self) -> str:
        summary = self._summary()
        summary["splits"] = ", ".join(f"{part} {count:,}" for part, count in summary["splits"].items()) or "none"
        shown = [
            (key.replace("_", " "), f"{value:,}" if type(value) is int else value) for key, value in summary.items()
        ]
        return html_table(shown, has_header=False)

    def __repr__(self) -> str:
        return f"Graph({', '.join(f'{key}={value!r}' for key, value in self._summary().items())})"
