"""Learned embeddings in a saved run, and giving them to the nodes of the graph that it predicts on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalegnn.datasets.tables.ids import counted_names
from scalegnn.embeddings.features import tables_of
from scalegnn.embeddings.table import EmbeddingTable
from scalegnn.errors import DataError
from scalegnn.files import JsonObject
from scalegnn.graph.data import GraphData
from scalegnn.graph.names import NodeNames
from scalegnn.hardware.workspace import Workspace
from scalegnn.progress import warn
from scalegnn.sparse.tensors import to_tensor
from scalegnn.training.large_arrays import Entries, LargeArrays, check_entry, read_pieces
from scalegnn.training.run_store import Bucket, Folder

# The type and the dimensions of each kind of array.
_FORMS = {"values": ("float32", 2), "name_offsets": ("int64", 1), "name_text": ("uint8", 1)}


def arrays_to_save(graph: GraphData) -> LargeArrays:
    """Each table in the order of its nodes' ids, with what the user's tables call those nodes."""
    arrays: dict[str, Tensor] = {}
    for node_type, table in tables_of(graph).items():
        arrays[f"values/{node_type}"] = table.values if table.ids is None else table.snapshot(by_id=True)
        if (names := graph.node_sets[node_type].names) is not None:
            arrays[f"name_offsets/{node_type}"] = to_tensor(names.offsets)
            arrays[f"name_text/{node_type}"] = to_tensor(names.text)
    return LargeArrays(arrays)


@dataclass(frozen=True)
class SavedEmbeddings:
    """Nothing is read until they are given to a graph."""

    store: Folder | Bucket
    entries: Entries

    @property
    def widths(self) -> dict[str, int]:
        tables = [name for name in self.entries if name.startswith("values/")]
        return {name.removeprefix("values/"): self.entries[name]["shape"][1] for name in tables}

    def check(self) -> None:
        """Raise ValueError, KeyError or TypeError if the entries, which a user may have edited, describe none."""
        for name, entry in self.entries.items():
            check_entry(entry)
            kind, node_type = name.split("/", 1)
            if (entry["dtype"], len(entry["shape"])) != _FORMS[kind]:
                raise ValueError(f"{name} is {entry['dtype']} {entry['shape']}")
            if kind == "name_text" and self.entries[f"name_offsets/{node_type}"]["shape"] != [
                self._count(node_type) + 1
            ]:
                raise ValueError(f"{name} does not name every node")

    def _count(self, node_type: str) -> int:
        return self.entries[f"values/{node_type}"]["shape"][0]

    def give_to(self, graph: GraphData, memory: int | None) -> None:
        """A node gets the row that was learned for its id, and zeros if there is none."""
        tables = tables_of(graph)
        if (widths := {node_type: table.shape[1] for node_type, table in tables.items()}) != self.widths:
            raise DataError(
                f"{self.store} learned embeddings of the widths {self.widths}, and {graph.name} needs {widths}. Give "
                "it features for the same node types as the graph that the run trained on."
            )
        if not tables:
            return
        # Inference needs room too, so they stay in memory only if as much again would fit.
        size = sum(table.nbytes for table in tables.values())
        is_mapped = not Workspace(memory, graph.num_nodes).fits(2 * size)
        for node_type, table in tables.items():
            table.is_mapped = is_mapped
            nodes = self._same_nodes(node_type, graph.node_sets[node_type].names, table.shape[0])
            of_type = "" if graph.schema is None else f" of type {node_type!r}"
            if (new := table.shape[0] - np.count_nonzero(nodes >= 0)) == table.shape[0] > 0:
                raise DataError(
                    f"{self.store} learned an embedding for each node{of_type}, and none of those nodes has an id "
                    f"that is in {graph.name}. Embeddings do not carry over to other nodes: train on this graph."
                )
            if new:
                warn(
                    f"{new:,} of the {table.shape[0]:,} nodes{of_type} in {graph.name} are new to {self.store}, so "
                    "their learned embeddings are zeros."
                )
            self._fill(table, self.entries[f"values/{node_type}"], nodes)

    def _whole(self, name: str) -> np.ndarray:
        out = np.empty(self.entries[name]["shape"], self.entries[name]["dtype"])
        for rows, values in read_pieces(self.store, self.entries[name]):
            out[rows] = values.numpy()
        return out

    def _same_nodes(self, node_type: str, names: NodeNames | None, count: int) -> np.ndarray:
        """For each saved row, its node among the `count` here, or -1. A node without a name is called by its number."""
        saved_count, saved = self._count(node_type), None
        if f"name_text/{node_type}" in self.entries:
            saved = NodeNames(self._whole(f"name_offsets/{node_type}"), self._whole(f"name_text/{node_type}"), False)
        if _are_alike(saved, names):
            return np.where(np.arange(saved_count) < count, np.arange(saved_count), -1)
        names = names or NodeNames.of(counted_names(count), are_integers=True)
        return names.find(counted_names(saved_count) if saved is None else saved.texts())

    def _fill(self, table: EmbeddingTable, entry: JsonObject, nodes: np.ndarray) -> None:
        out = table.values_to_write().zero_()
        row_of = np.arange(table.shape[0]) if table.ids is None else np.argsort(table.ids)
        for rows, values in read_pieces(self.store, entry):
            is_here = nodes[rows] >= 0
            out[torch.from_numpy(row_of[nodes[rows][is_here]])] = values[torch.from_numpy(is_here)]


def _are_alike(ours: NodeNames | None, theirs: NodeNames | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    return np.array_equal(ours.offsets, theirs.offsets) and np.array_equal(ours.text, theirs.text)
