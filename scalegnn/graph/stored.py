"""The stored format: a folder of plain arrays and a manifest. docs/formats.md specifies it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from scalegnn.errors import DataError, ScaleGNNError
from scalegnn.files import atomic_folder, read_document
from scalegnn.graph.arrays import ArrayWriter, MappedArray, map_array
from scalegnn.graph.edges import Direction, EdgeSorter
from scalegnn.graph.encoding import dense_chunks, row_chunks, stored_rows
from scalegnn.graph.features import FeatureSource, SparseFeatures
from scalegnn.graph.ids import check_ids
from scalegnn.graph.labels import Labels
from scalegnn.graph.layout import Layout
from scalegnn.graph.splits import PARTS, Split
from scalegnn.graph.stored_features import map_features, write_encoded, write_rows
from scalegnn.graph.topology import Topology
from scalegnn.kernels.narrow import NO_AFFINE
from scalegnn.options import TASKS

MANIFEST = "manifest.json"
FORMAT, VERSION = "scalegnn-graph", 1
_IDS = ("int32", "int64")


class GraphWriter:
    """Fills the folder of a stored graph. It must be given edges and features; the rest is optional."""

    def __init__(self, folder: Path, name: str, feature_format: str | None = None) -> None:
        self.folder, self.feature_format = folder, feature_format
        self._name = name
        self._nodes: dict[str, Any] = {"labels": None, "splits": []}
        self._edges: dict[str, Any] = {"source": "nodes", "target": "nodes", "weights": None}

    def _write(self, name: str, array: np.ndarray) -> dict[str, Any]:
        writer = ArrayWriter(self.folder / f"{name}.bin", array.dtype, array.shape[1:])
        writer.append(array)
        return writer.entry()

    def topology(self, topology: Topology) -> None:
        for name in ("indptr", "indices", "weights"):
            if (array := getattr(topology, name)) is not None:
                self._edges[name] = self._write(name, array)

    @contextmanager
    def edges(self, num_nodes: int, direction: Direction, *, weighted: bool = False) -> Iterator[EdgeSorter]:
        """Yield a sorter to add edges to; they are written when the block ends."""
        with closing(EdgeSorter(num_nodes, direction, weighted=weighted, spill=self.folder)) as sorter:
            yield sorter
            self.rows(sorter.rows(), sorter.dtype, weighted=weighted)

    def rows(self, chunks: Iterator[tuple[np.ndarray, ...]], dtype: np.dtype, *, weighted: bool) -> None:
        """Write edges from (degrees, sources, weights) of consecutive targets."""
        types: dict[str, Any] = {"indptr": np.int64, "indices": dtype} | ({"weights": np.float32} if weighted else {})
        out = {name: ArrayWriter(self.folder / f"{name}.bin", kind) for name, kind in types.items()}
        out["indptr"].append(np.zeros(1))
        for degrees, sources, weights in chunks:
            out["indptr"].append(out["indices"].rows + np.cumsum(degrees))
            out["indices"].append(sources)
            if weighted:
                out["weights"].append(weights)
        self._edges.update({name: writer.entry() for name, writer in out.items()})

    def layout(self, layout: Layout) -> None:
        self._nodes["layout"] = {"ids": self._write("ids", layout.ids), "starts": self._write("starts", layout.starts)}

    def features(self, chunks: Iterator[np.ndarray]) -> None:
        """Write checked rows from one or more chunks."""
        format = self.feature_format or "fp32"
        self._nodes["features"] = write_rows(self.folder, chunks, format, lambda row: f"{self._name}: row {row}")

    def copy_features(self, features: FeatureSource, order: np.ndarray | None = None) -> None:
        """Write the rows of `features`, in its own format unless this writer has one and keeps their order."""
        if order is None and self.feature_format not in (None, features.format):
            self.features(dense_chunks(features))
            return
        chunks = (stored_rows(features, ids) for ids in row_chunks(features, order))
        affine = features.arrays.get("feature_affine", NO_AFFINE)
        self._nodes["features"] = write_encoded(self.folder, chunks, features.shape[1], affine)

    @property
    def num_nodes(self) -> int:
        """Known once the features are written."""
        return self._nodes["features"]["shape"][0]

    def finish(self, labels: Labels | None, splits: Sequence[Split]) -> None:
        """Write the labels, the splits and, last of all, the manifest."""
        if labels is not None:
            self._nodes["labels"] = {
                "task": labels.task,
                "width": labels.width,
                "class_names": labels.class_names,
                "values": self._write("labels", labels.values),
            }
        for k, split in enumerate(splits):
            self._nodes["splits"].append({part: self._write(f"split-{k}-{part}", split[part]) for part in PARTS})
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "name": self._name,
            "node_sets": {"nodes": self._nodes},
            "edge_sets": {"edges": self._edges},
        }
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


@contextmanager
def graph_writer(path: Path, name: str, feature_format: str | None = None) -> Iterator[GraphWriter]:
    """Write a stored graph that appears at `path` whole or not at all, replacing only another one."""
    with atomic_folder(path, owned=_own_files) as folder:
        yield GraphWriter(folder, name, feature_format)


def _own_files(folder: Path) -> set[str]:
    try:
        text = json.dumps(read_document(folder / MANIFEST, kind=FORMAT, version=VERSION))
    except ScaleGNNError:
        return set()
    return {MANIFEST} | {file.name for file in folder.iterdir() if f'"file": "{file.name}"' in text}


@dataclass(eq=False)
class StoredGraph:
    """A mapped graph whose files have the right sizes. Nothing else has been read, or may be trusted."""

    path: Path
    name: str
    topology: Topology
    features: FeatureSource
    labels: Labels | None
    splits: list[Split]
    layout: Layout | None
    files: dict[str, MappedArray]
    verified: bool = False

    def verify(self) -> None:
        """Read everything once: checksums, then the ids, which a faulty writer could have got wrong."""
        if self.verified:
            return
        for file in self.files.values():
            file.verify()
        self.topology.check(str(self.path))
        if isinstance(self.features, SparseFeatures):
            self.features.check(str(self.path))
        if self.layout is not None:
            self.layout.check(str(self.path))
        for split in self.splits:
            for ids in split.values():
                check_ids(ids, self.topology.num_nodes, str(self.path))
        self.verified = True


def open_stored(path: Path) -> StoredGraph:
    manifest = read_document(path / MANIFEST, kind=FORMAT, version=VERSION)
    try:
        return _map(path, manifest)
    except ScaleGNNError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path / MANIFEST} is damaged ({error!r}). Import or copy the graph again.") from error


def _map(path: Path, manifest: dict[str, Any]) -> StoredGraph:
    nodes, edges = manifest["node_sets"]["nodes"], manifest["edge_sets"]["edges"]
    files: dict[str, MappedArray] = {}

    def array(
        name: str, entry: Any, dtypes: tuple[str, ...], ranks: tuple[int, ...] = (1,), rows: int | None = None
    ) -> np.ndarray:
        files[name] = map_array(path, entry, dtypes, ranks)
        if rows not in (None, len(files[name].array)):
            raise ValueError(f"{name} has {len(files[name].array)} rows, not {rows}")
        return files[name].array

    features = map_features(nodes["features"], array)
    count = features.shape[0]
    indptr = array("indptr", edges["indptr"], ("int64",), rows=count + 1)
    indices = array("indices", edges["indices"], _IDS)
    weights = array("weights", edges["weights"], ("float32",), rows=len(indices)) if edges["weights"] else None
    labels = None
    if entry := nodes["labels"]:
        if entry["task"] not in TASKS:
            raise ValueError(f"unknown task {entry['task']!r}")
        values = array("labels", entry["values"], ("int64", "float32"), (1, 2), count)
        names = tuple(map(str, entry["class_names"])) if entry["class_names"] else None
        labels = Labels(values, entry["task"], int(entry["width"]), names)
    splits = [
        {part: array(f"{part}-{k}", split[part], ("int64",)) for part in PARTS}
        for k, split in enumerate(nodes["splits"])
    ]
    layout = None
    if entry := nodes.get("layout"):
        layout = Layout(
            array("ids", entry["ids"], ("int64",), rows=count), array("starts", entry["starts"], ("int64",))
        )
    topology = Topology(indptr, indices, weights)
    return StoredGraph(path, str(manifest["name"]), topology, features, labels, splits, layout, files)
