"""Features that are learned, wholly or in part. To the compiler and to inference they are features like any."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from scalegnn.checks import unknown
from scalegnn.embeddings.table import EmbeddingTable
from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.graph.sets import NODES, NodeSet
from scalegnn.kernels.index_ops import Array
from scalegnn.kernels.random import derive_key


@dataclass(frozen=True, eq=False)
class LearnedFeatures:
    """Each node's stored features, if it has any, and then its row of `table`.

    `read` gives the values as they are now. Training reads with `lookup`, in the step itself: the step before changes
    the values, so they cannot be fetched ahead or propagated once.
    """

    stored: FeatureSource | None
    table: EmbeddingTable
    table_rows: np.ndarray | None = None  # each node's row of the table, if these are only some of the graph's nodes

    format = "fp32"

    @property
    def shape(self) -> tuple[int, ...]:
        nodes, width = self.table.shape
        if self.table_rows is not None:
            nodes = len(self.table_rows)
        return nodes, width + (0 if self.stored is None else self.stored.shape[1])

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """What is learned is no part of the stored graph."""
        return {} if self.stored is None else self.stored.arrays

    def read(self, ids: np.ndarray) -> np.ndarray:
        learned = self.table.read(ids if self.table_rows is None else self.table_rows[ids])
        return learned if self.stored is None else np.concatenate([self.stored.read(ids), learned], axis=1)

    def rows(self, ids: np.ndarray) -> ArrayFeatures:
        return ArrayFeatures(self.read(ids))

    def rows_in_table(self, ids: Array) -> Array:
        return self.table.beside_values(ids if self.table_rows is None else self.table_rows[ids])

    def joined(self, stored: Tensor | None, rows: Array, learned: Tensor) -> Tensor:
        """Both parts of some nodes' features. `learned` holds the table's `rows`, which get its gradient."""
        if torch.is_grad_enabled():
            learned = self.table.gradient.tracked(rows, learned)
        return learned if stored is None else torch.cat([stored, learned], dim=1)

    def lookup(self, ids: np.ndarray) -> Tensor:
        """Like `read`, for a model on the host: the rows' gradient goes to the table."""
        stored, rows = None if self.stored is None else torch.from_numpy(self.stored.read(ids)), self.rows_in_table(ids)
        return self.joined(stored, rows, self.table.gather(rows))

    @property
    def is_read_in_place(self) -> bool:
        """Whether kernels may read the table itself, as in inference."""
        return self.stored is None and self.table_rows is None and not torch.is_grad_enabled()


def tables_of(graph: GraphData) -> dict[str, EmbeddingTable]:
    """By node type."""
    features = {node_type: nodes.features for node_type, nodes in graph.node_sets.items()}
    return {node_type: one.table for node_type, one in features.items() if isinstance(one, LearnedFeatures)}


def has_own_features(nodes: NodeSet) -> bool:
    """Those that an import made from the graph's structure, for want of others, do not count."""
    columns = (nodes.encoding or {}).get("columns") or [{}]
    return nodes.features.shape[1] > 0 and columns[0].get("kind") != "structure"


def _widths(graph: GraphData, wanted: int | Mapping[str, int]) -> Mapping[str, int]:
    if isinstance(wanted, Mapping):
        for node_type in wanted:
            if node_type not in graph.node_sets:
                if graph.schema is None:
                    raise OptionError(f"{graph.name} has no node type {node_type!r}. Its only type is {NODES!r}.")
                raise unknown("node type", node_type, graph.node_sets)
        return wanted
    if not (bare := [node_type for node_type, nodes in graph.node_sets.items() if not has_own_features(nodes)]):
        raise OptionError(
            f"node_embeddings={wanted} is for nodes without features, and all nodes of {graph.name} have some. To "
            f"learn {wanted} numbers beside them, name the type: node_embeddings={{{graph.target!r}: {wanted}}}, or "
            f"--node-embeddings {graph.target}={wanted}."
        )
    return dict.fromkeys(bare, wanted)


def with_embeddings(graph: GraphData, wanted: int | Mapping[str, int] | None, seed: int = 0) -> GraphData:
    """The graph as a model sees it under `node_embeddings=wanted`. The tables take no memory until they are used."""
    for node_type, width in _widths(graph, wanted).items() if wanted else ():
        nodes = graph.node_sets[node_type]
        ids = graph.layout.ids if graph.schema is None and graph.layout else None
        table = EmbeddingTable(len(nodes), width, derive_key(seed, "embeddings", node_type), ids)
        is_joined = isinstance(wanted, Mapping) and nodes.features.shape[1] > 0
        features = LearnedFeatures(nodes.features if is_joined else None, table)
        graph = graph.with_node_set(node_type, replace(nodes, features=features, integers=None))
    return graph
