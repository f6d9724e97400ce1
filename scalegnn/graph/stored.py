"""The stored format: a folder of plain arrays and a manifest. docs/formats.md specifies it."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from scalegnn.errors import DataError, ScaleGNNError
from scalegnn.files import JsonObject, atomic_folder, read_document
from scalegnn.graph import coarse
from scalegnn.graph.arrays import Entry, MappedArray, check_entry, map_array, write_arrays
from scalegnn.graph.coarse import Coarsening
from scalegnn.graph.edge_features import INTEGER_DTYPES, EdgeFeatures, RowSource, held_dtype, row_chunks
from scalegnn.graph.edges import Direction, EdgeSorter
from scalegnn.graph.encoding import dense_chunks, stored_chunks
from scalegnn.graph.features import FeatureSource, Rows, SparseFeatures, affine_of
from scalegnn.graph.hot import Hot, edges_among, rows_to_copy
from scalegnn.graph.ids import check_ids
from scalegnn.graph.integer_features import IntegerMark, dtype_beside
from scalegnn.graph.labels import Labels
from scalegnn.graph.layout import Layout
from scalegnn.graph.names import NodeNames
from scalegnn.graph.sets import EDGES, NODES, NodeSet
from scalegnn.graph.splits import PARTS, Split
from scalegnn.graph.stored_features import map_features, write_features, write_rows
from scalegnn.graph.topology import Topology
from scalegnn.graph.traffic import Traffic
from scalegnn.options import TASKS

MANIFEST = "manifest.json"
# Version 2 adds edge features and exact integer features. A graph that has neither is written as version 1.
FORMAT, VERSION = "scalegnn-graph", 2
_IDS = ("int32", "int64")


class ArrayFile(Protocol):
    """One array of a stored graph, wherever it lies."""

    @property
    def array(self) -> np.ndarray: ...
    @property
    def checksums(self) -> list[str]: ...
    def verify(self) -> None: ...


# Opens an array, given its name and its checked entry.
_Opener = Callable[[str, Entry], ArrayFile]


class GraphWriter:
    """Fills the folder of a stored graph. It must be given edges and features; the rest is optional."""

    def __init__(self, folder: Path, name: str, feature_format: str | None = None) -> None:
        self.folder, self.feature_format = folder, feature_format
        self._name = name
        self._nodes: JsonObject = {"labels": None, "splits": []}
        self._edges: JsonObject = {"source": NODES, "target": NODES, "weights": None}
        self._format_version = 1

    def _write(self, prefix: str = "", /, **arrays: np.ndarray) -> dict[str, Entry]:
        return write_arrays(self.folder, [arrays], prefix)

    def topology(self, chunks: Iterable[Topology]) -> None:
        """Write the edges, from one or more chunks of consecutive targets."""
        self._edges |= write_arrays(self.folder, (chunk.arrays for chunk in chunks))

    @contextmanager
    def edges(
        self, num_nodes: int, direction: Direction, *, weighted: bool = False, num_features: int = 0
    ) -> Iterator[EdgeSorter]:
        """Yield a sorter to add edges to; they are written when the block ends."""
        sorter = EdgeSorter(num_nodes, direction, weighted=weighted, num_features=num_features, spill=self.folder)
        with closing(sorter):
            yield sorter
            self._edges |= write_arrays(self.folder, sorter.rows())
        if num_features:
            self._note_edge_features(self._edges.pop("edge_features"), is_flat=False)

    def edge_features(self, chunks: Iterable[np.ndarray], like: RowSource) -> None:
        """Write a row for each edge, in the topology's order, from one or more chunks. They are held as `like` is."""
        dtype = held_dtype(like)
        written = write_arrays(self.folder, ({"edge_features": rows.astype(dtype, copy=False)} for rows in chunks))
        self._note_edge_features(written["edge_features"], is_flat=like.is_flat)

    def _note_edge_features(self, values: Entry, *, is_flat: bool) -> None:
        self._edges["features"], self._format_version = {"is_flat": is_flat, "values": values}, 2

    def integers(self, integers: RowSource | None, order: np.ndarray | None = None) -> None:
        """Call once the features are written. The integers are written too only if those do not hold them."""
        if integers is None:
            return
        written = map_features(self._nodes["features"], lambda _, entry, *expected: map_array(self.folder, entry).array)
        self._nodes["integers"] = {"is_flat": integers.is_flat, "values": None}
        if (dtype := dtype_beside(written, integers, order)) is not None:
            chunks = ({"integers": rows.astype(dtype)} for rows in row_chunks(integers, order))
            self._nodes["integers"]["values"], self._format_version = write_arrays(self.folder, chunks)["integers"], 2

    def layout(self, layout: Layout) -> None:
        self._nodes["layout"] = self._write(ids=layout.ids, starts=layout.starts)

    def names(self, names: NodeNames, encoding: JsonObject | None) -> None:
        arrays = self._write("id_", offsets=names.offsets, text=names.text)
        self._nodes |= {"ids": {"are_integers": names.are_integers, **arrays}, "encoding": encoding}

    def written_topology(self) -> Topology:
        return Topology(*(map_array(self.folder, self._edges[name]).array for name in ("indptr", "indices")))

    def extras(self, nodes: NodeSet) -> None:
        """Write what counts in ids, and so is the same in any order of rows."""
        if nodes.coarsening is not None:
            self.coarsening(nodes.coarsening, nodes.coarsened_from)
        if nodes.names is not None:
            self.names(nodes.names, nodes.encoding)

    def coarsening(self, coarsening: Coarsening, coarsened_from: JsonObject) -> None:
        arrays = self._write(**{name: getattr(coarsening, name) for name in coarse.ARRAYS})
        self._nodes["coarsening"] = {"report": coarsening.report, "original": coarsened_from, **arrays}

    def features(self, chunks: Iterator[Rows]) -> None:
        """Write checked rows from one or more chunks."""
        format = self.feature_format or "fp32"
        self._nodes["features"] = write_rows(self.folder, chunks, format, lambda row: f"{self._name}: row {row}")

    def copy_features(self, features: FeatureSource, order: np.ndarray | None = None) -> None:
        """Write the rows of `features`, in its own format unless this writer has one and keeps their order."""
        if order is None and self.feature_format not in (None, features.format):
            self.features(dense_chunks(features))
            return
        chunks = stored_chunks(features, order)
        self._nodes["features"] = write_features(self.folder, chunks, features.shape[1], affine_of(features))

    @property
    def num_nodes(self) -> int:
        """Known once the features are written."""
        return self._nodes["features"]["shape"][0]

    @property
    def num_edges(self) -> int:
        return self._edges["indices"]["shape"][0]

    def finish(self, labels: Labels | None, splits: Sequence[Split]) -> None:
        """Write the labels, the splits and, last of all, the manifest."""
        if labels is not None:
            self._nodes["labels"] = {
                "task": labels.task,
                "width": labels.width,
                "class_names": labels.class_names,
                "values": self._write(labels=labels.values)["labels"],
            }
        for k, split in enumerate(splits):
            self._nodes["splits"].append(self._write(f"split-{k}-", **{part: split[part] for part in PARTS}))
        manifest = {
            "format": FORMAT,
            "version": self._format_version,
            "name": self._name,
            "node_sets": {NODES: self._nodes},
            "edge_sets": {EDGES: self._edges},
        }
        if "layout" in self._nodes:
            self._nodes["layout"]["hot"] = self._hot(assemble(str(self.folder), manifest, _mapper(self.folder)))
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")

    def _hot(self, graph: "StoredGraph") -> JsonObject:
        rows, features = rows_to_copy(graph.topology), graph.nodes.features
        edges = write_arrays(self.folder, (chunk.arrays for chunk in edges_among(graph.topology, rows)), "hot_")
        copied = write_features(self.folder, stored_chunks(features, rows), features.shape[1], prefix="hot_")
        return {**self._write("hot_", rows=rows), **edges, "weights": edges.get("weights"), "features": copied}


@contextmanager
def graph_writer(path: Path, name: str, feature_format: str | None = None) -> Iterator[GraphWriter]:
    """Write a stored graph that appears at `path` whole or not at all, replacing only another one."""
    with atomic_folder(path, owned=_graph_files) as folder:
        yield GraphWriter(folder, name, feature_format)


def _graph_files(folder: Path) -> set[str]:
    try:
        text = json.dumps(read_document(folder / MANIFEST, kind=FORMAT, version=VERSION))
    except ScaleGNNError:
        return set()
    return {MANIFEST} | {file.name for file in folder.iterdir() if f'"file": "{file.name}"' in text}


@dataclass(eq=False)
class StoredGraph:
    """A mapped graph whose files have the right sizes. Nothing else has been read, or may be trusted."""

    path: str
    name: str
    nodes: NodeSet
    topology: Topology
    layout: Layout | None
    hot: Hot | None
    files: dict[str, ArrayFile]
    manifest: JsonObject
    edge_features: EdgeFeatures | None = None
    verified: bool = False
    layout_is_checked: bool = False
    traffic: Traffic | None = None  # of one that lies elsewhere
    why_streamed: str | None = None  # why its edges are not at hand
    disk_bytes: int | None = None  # what inference may spill, if that is bounded

    def opener(self) -> Callable[[], "StoredGraph"]:
        """How another process gets this graph."""
        return partial(open_stored, Path(self.path).resolve())

    def verify(self) -> None:
        """Read everything once: checksums, then the ids, which a faulty writer could have got wrong."""
        self.check_unchanged()
        if self.verified:
            return
        for file in self.files.values():
            file.verify()
        self.topology.check(self.path)
        if isinstance(self.nodes.features, SparseFeatures):
            self.nodes.features.check(self.path)
        self.check_layout()
        if self.nodes.labels is not None:
            self.nodes.labels.check(self.path)
        self._check_splits()
        self.verified = True

    def check_unchanged(self) -> None:
        """Raise if a mapped file no longer shows what it did when the graph was opened. It costs a call a file."""
        for file in self.files.values():
            if isinstance(file, MappedArray):
                file.check_unchanged()

    def check_layout(self) -> None:
        """Enough to translate ids, without reading the edges and features."""
        if self.layout is not None and not self.layout_is_checked:
            for name in ("ids", "starts", *(f"{part}-{k}" for k in range(len(self.nodes.splits)) for part in PARTS)):
                self.files[name].verify()
            self.layout.check(self.path)
            self._check_splits()
            self.layout_is_checked = True

    def _check_splits(self) -> None:
        for split in self.nodes.splits:
            for rows in split.values():
                check_ids(rows, self.topology.num_nodes, self.path)


def open_stored(path: Path) -> StoredGraph:
    """If a writer replaces the folder meanwhile, the files may be of two graphs. Then it is opened again."""
    read_manifest = partial(read_document, path / MANIFEST, kind=FORMAT, version=VERSION)
    while True:
        manifest = read_manifest()
        try:
            graph = assemble(str(path), manifest, lambda name, entry: map_array(path, entry, guarded=True))
        except ScaleGNNError:
            if json.dumps(read_manifest()) == json.dumps(manifest):
                raise
        else:
            if json.dumps(read_manifest()) == json.dumps(manifest):  # as text, since NaN does not equal itself
                return graph


def _mapper(folder: Path) -> _Opener:
    return lambda name, entry: map_array(folder, entry)


def assemble(path: str, manifest: JsonObject, open_array: _Opener) -> StoredGraph:
    try:
        return _assemble(path, manifest, open_array)
    except ScaleGNNError:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise DataError(f"{path}/{MANIFEST} is damaged ({error!r}). Import or copy the graph again.") from error


def _assemble(path: str, manifest: JsonObject, open_array: _Opener) -> StoredGraph:
    nodes, edges = manifest["node_sets"][NODES], manifest["edge_sets"][EDGES]
    files: dict[str, ArrayFile] = {}

    def array(
        name: str, entry: Entry, dtypes: tuple[str, ...], ranks: tuple[int, ...] = (1,), rows: int | None = None
    ) -> np.ndarray:
        check_entry(entry, dtypes, ranks)
        files[name] = open_array(name, entry)
        if rows not in (None, len(files[name].array)):
            raise ValueError(f"{name} has {len(files[name].array)} rows, not {rows}")
        return files[name].array

    def edge_arrays(prefix: str, entry: JsonObject, count: int) -> Topology:
        indptr = array(f"{prefix}indptr", entry["indptr"], ("int64",), rows=count + 1)
        indices = array(f"{prefix}indices", entry["indices"], _IDS)
        if not entry["weights"]:
            return Topology(indptr, indices)
        return Topology(indptr, indices, array(f"{prefix}weights", entry["weights"], ("float32",), rows=len(indices)))

    def exact_rows(name: str, entry: JsonObject, dtypes: tuple[str, ...], count: int) -> EdgeFeatures:
        values = array(name, entry["values"], dtypes, (2,), count)
        if entry["is_flat"] and values.shape[1] != 1:
            raise ValueError(f"{name} is flat, and has {values.shape[1]} columns")
        return EdgeFeatures(values, is_flat=bool(entry["is_flat"]), known_checksums=files[name].checksums)

    features = map_features(nodes["features"], array)
    count = features.shape[0]
    topology, labels = edge_arrays("", edges, count), None
    if entry := nodes["labels"]:
        if entry["task"] not in TASKS:
            raise ValueError(f"unknown task {entry['task']!r}")
        values = array("labels", entry["values"], ("int64", "float32"), (1, 2), count)
        names = tuple(map(str, entry["class_names"])) if entry["class_names"] else None
        (labels := Labels(values, entry["task"], int(entry["width"]), names)).check_shape()
    splits = [
        {part: array(f"{part}-{k}", split[part], ("int64",)) for part in PARTS}
        for k, split in enumerate(nodes["splits"])
    ]
    layout = hot = None
    if entry := nodes.get("layout"):
        ids = array("ids", entry["ids"], ("int64",), rows=count)
        layout = Layout(ids, array("starts", entry["starts"], ("int64",)))
    if entry := entry and entry.get("hot"):
        rows = array("hot_rows", entry["rows"], ("int64",))
        copied = map_features(entry["features"], lambda name, *rest: array(f"hot_{name}", *rest), affine_of(features))
        hot = Hot(rows, edge_arrays("hot_", entry, len(rows)), copied)
        same_features = copied.format == features.format and copied.shape == (len(rows), features.shape[1])
        if not same_features or hot.edges.arrays.keys() != topology.arrays.keys():
            raise ValueError("the hottest nodes are not held as the others are")
    coarsening = node_names = None
    coarsened_from = {}
    if entry := nodes.get("ids"):
        offsets = array("id_offsets", entry["offsets"], ("int64",), rows=count + 1)
        node_names = NodeNames(offsets, array("id_text", entry["text"], ("uint8",)), bool(entry["are_integers"]))
    if entry := nodes.get("coarsening"):
        lengths = {"mapping": None, "feature_spread": features.shape[1]}
        arrays = {
            name: array(name, entry[name], *kind, lengths.get(name, count)) for name, kind in coarse.ARRAYS.items()
        }
        coarsening = Coarsening(**arrays, report=dict(entry["report"]))
        coarsened_from = dict(entry["original"])
        if labels and coarsening.label_distribution.shape[1] != labels.width:
            raise ValueError("the label distribution has another width than the labels")
    integers: EdgeFeatures | IntegerMark | None = None
    if (entry := nodes.get("integers")) and entry["values"]:
        integers = exact_rows("integers", entry, INTEGER_DTYPES, count)
        if integers.shape[1] != features.shape[1]:
            raise ValueError("the integers have another width than the features")
    elif entry:
        integers = IntegerMark(bool(entry["is_flat"]))
    edge_features = None
    if entry := edges.get("features"):
        edge_features = exact_rows("edge_features", entry, ("float32", *INTEGER_DTYPES), topology.num_edges)
    encoding = nodes.get("encoding")
    node_set = NodeSet(features, labels, splits, node_names, encoding, coarsening, coarsened_from, integers=integers)
    return StoredGraph(path, str(manifest["name"]), node_set, topology, layout, hot, files, manifest, edge_features)
