"""The stored format: a folder of plain arrays and a manifest. docs/formats.md specifies it."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from scalegnn.errors import DataError, ScaleGNNError
from scalegnn.files import JsonObject, atomic_folder, read_document
from scalegnn.graph.arrays import MappedArray, map_array, write_arrays
from scalegnn.graph.edge_features import INTEGER_DTYPES, RowSource, held_dtype
from scalegnn.graph.edges import Direction, EdgeSorter
from scalegnn.graph.encoding import stored_chunks
from scalegnn.graph.features import FeatureSource, SparseFeatures, affine_of
from scalegnn.graph.hot import Hot, edges_among, rows_to_copy
from scalegnn.graph.ids import check_ids
from scalegnn.graph.labels import Labels
from scalegnn.graph.layout import Layout
from scalegnn.graph.relations import check_relations, count_edge_types, joined_relations
from scalegnn.graph.schema import Relation, Schema
from scalegnn.graph.sets import EDGES, NODES, EdgeSet, NodeSet, Section
from scalegnn.graph.splits import PARTS, Split
from scalegnn.graph.stored_arrays import ArrayFile, Arrays, Opener, type_prefix
from scalegnn.graph.stored_features import map_features, write_features
from scalegnn.graph.stored_nodes import NodeWriter, map_nodes
from scalegnn.graph.stored_relations import RelationWriter, read_schema, relation_prefix, schema_entry
from scalegnn.graph.topology import Topology
from scalegnn.graph.traffic import Traffic

MANIFEST = "manifest.json"
# Version 2 adds types, edge features, exact integer features and sections. A graph with none is written as version 1.
FORMAT, VERSION = "scalegnn-graph", 2
_SECTION_DTYPES = ("bool", "uint8", *INTEGER_DTYPES, "float32", "float64")


class GraphWriter(NodeWriter):
    """Fills the folder of a stored graph. It must be given edges and features; the rest is optional.

    As a NodeWriter, it writes the nodes of a plain graph, or those of a typed graph's target. For a typed graph, call
    `relations` or `typed` first. A type that is given no features then has none.
    """

    def __init__(self, folder: Path, name: str, feature_format: str | None = None) -> None:
        super().__init__(folder, name, feature_format)
        self._edges: JsonObject = {"source": NODES, "target": NODES, "weights": None}
        self._schema: Schema | None = None
        self._node_writers: dict[str, NodeWriter] = {NODES: self}
        self._relation_features: dict[Relation, JsonObject] = {}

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
            self._edges["features"] = {"is_flat": False, "values": self._edges.pop("edge_features")}

    def edge_features(self, chunks: Iterable[np.ndarray], like: RowSource, relation: Relation | None = None) -> None:
        """Write a row for each edge, or for each of one `relation`, in the topology's order, from one or more chunks.

        They are held as `like` is.
        """
        held = ({"edge_features": rows.astype(held_dtype(like), copy=False)} for rows in chunks)
        prefix = relation_prefix(self._schema.relations.index(relation)) if self._schema and relation else ""
        entry = {"is_flat": like.is_flat, "values": write_arrays(self.folder, held, prefix)["edge_features"]}
        if relation is None:
            self._edges["features"] = entry
        else:
            self._relation_features[relation] = entry

    def edge_types(self, chunks: Iterable[np.ndarray]) -> None:
        """Write each edge's relation, in the topology's order, from one or more chunks."""
        self._edges["types"] = write_arrays(self.folder, ({"edge_types": types} for types in chunks))["edge_types"]

    def sections(self, sections: Mapping[str, Section]) -> None:
        for name, section in sections.items():
            arrays = self._write(f"section-{name}-", **section.arrays)
            self._edges.setdefault("sections", {})[name] = {"about": section.about, "arrays": arrays}

    def typed(self, schema: Schema) -> None:
        """Make this a typed graph, whose edges are written by `topology` and `edge_types`."""
        self._schema, self._edges = schema, {"weights": None}
        self._node_writers = {
            name: NodeWriter(self.folder, f"{self._name}[{name!r}]", self.feature_format, type_prefix(schema, name))
            for name in schema.counts
        } | {schema.target: self}

    @contextmanager
    def relations(self, schema: Schema) -> Iterator[RelationWriter]:
        """Make this a typed graph, and yield a writer that must be given each relation. Memory is that of a chunk."""
        self.typed(schema)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            yield (writer := RelationWriter(schema, self.folder, Path(scratch)))
            self._edges |= write_arrays(self.folder, joined_relations(schema, writer.topologies))
            writer.topologies.clear()  # Windows deletes no file that is mapped
        self._edges["types"] = self._edges.pop("edge_types")
        self._relation_features = {one: {"is_flat": False, "values": entry} for one, entry in writer.features.items()}

    def node_type(self, name: str) -> NodeWriter:
        """The writer of one type's nodes. The target's labels and splits are left to `finish`."""
        return self._node_writers[name]

    def layout(self, layout: Layout) -> None:
        self.entry["layout"] = self._write(ids=layout.ids, starts=layout.starts)

    def written_topology(self) -> Topology:
        return Topology(*(map_array(self.folder, self._edges[name]).array for name in ("indptr", "indices")))

    @property
    def num_nodes(self) -> int:
        """Of a typed graph's target, or else known once the features are written."""
        return self._schema.counts[self._schema.target] if self._schema else self.entry["features"]["shape"][0]

    @property
    def num_edges(self) -> int:
        return self._edges["indices"]["shape"][0]

    def finish(self, labels: Labels | None, splits: Sequence[Split]) -> None:
        """Write the labels, the splits and, last of all, the manifest."""
        self.annotations(labels, splits)
        has_integers = (self.entry.get("integers") or {}).get("values")
        is_version_2 = has_integers or self._edges.keys() & {"features", "types", "sections"}
        manifest = {
            "format": FORMAT,
            "version": 2 if is_version_2 else 1,
            "name": self._name,
            "node_sets": {name: writer.entry for name, writer in self._node_writers.items()},
            "edge_sets": {EDGES: self._edges},
        }
        if (schema := self._schema) is not None:
            for name, writer in self._node_writers.items():
                if "features" not in writer.entry:
                    writer.no_features(schema.counts[name])
            counts = count_edge_types(map_array(self.folder, self._edges["types"]).array, len(schema.relations))
            manifest["schema"] = schema_entry(schema, counts, self._relation_features)
        if "layout" in self.entry:
            self.entry["layout"]["hot"] = self._hot(assemble(str(self.folder), manifest, _mapper(self.folder)))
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
    node_sets: dict[str, NodeSet]
    edges: EdgeSet
    layout: Layout | None
    hot: Hot | None
    files: dict[str, ArrayFile]
    manifest: JsonObject
    schema: Schema | None = None
    edge_counts: Sequence[int] = ()  # of each of the schema's relations
    verified: bool = False
    layout_is_checked: bool = False
    traffic: Traffic | None = None  # of one that lies elsewhere
    why_streamed: str | None = None  # why its edges are not at hand
    disk_bytes: int | None = None  # what inference may spill, if that is bounded

    @property
    def nodes(self) -> NodeSet:
        return self.node_sets[NODES if self.schema is None else self.schema.target]

    @property
    def topology(self) -> Topology:
        return self.edges.topology

    @property
    def edge_features(self) -> RowSource | None:
        return self.edges.features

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
        if (types := self.edges.types) is not None and self.schema is not None:
            check_relations(self.schema, self.topology, types, self.edge_counts, self.path)
        elif types is not None and types.min(initial=0) < 0:
            raise DataError(f"{self.path}: an edge has the type {types.min()}. Import or copy the graph again.")
        self.check_layout()
        for nodes in self.node_sets.values():
            if isinstance(nodes.features, SparseFeatures):
                nodes.features.check(self.path)
            if nodes.labels is not None:
                nodes.labels.check(self.path)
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
        for nodes in self.node_sets.values():
            for rows in (rows for split in nodes.splits for rows in split.values()):
                check_ids(rows, len(nodes), self.path)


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


def _mapper(folder: Path) -> Opener:
    return lambda name, entry: map_array(folder, entry)


def assemble(path: str, manifest: JsonObject, open_array: Opener) -> StoredGraph:
    try:
        return _assemble(path, manifest, open_array)
    except ScaleGNNError:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise DataError(f"{path}/{MANIFEST} is damaged ({error!r}). Import or copy the graph again.") from error


def _assemble(path: str, manifest: JsonObject, open_array: Opener) -> StoredGraph:
    arrays, listed = Arrays(open_array), manifest["node_sets"]
    schema, edge_counts = read_schema(manifest["schema"], listed) if "schema" in manifest else (None, [])
    node_sets = {
        name: map_nodes(listed[name], arrays.under(type_prefix(schema, name)))
        for name in (schema.counts if schema else [NODES])
    }
    edges = _map_edges(manifest["edge_sets"][EDGES], arrays, sum(map(len, node_sets.values())))
    layout = hot = None
    if schema is not None:
        if edges.types is None or edges.features is not None or (edges.topology.weights is None and schema.weighted):
            raise ValueError("the edges do not agree with the schema")
        features = {
            relation: arrays.under(relation_prefix(k)).exact_rows("edge_features", entry, edge_counts[k])
            for k, relation in enumerate(schema.relations)
            if (entry := manifest["schema"]["relations"][k]["features"])
        }
        edges = replace(edges, features_by_relation=features)
    elif entry := listed[NODES].get("layout"):
        ids = arrays.open("ids", entry["ids"], ("int64",), rows=edges.topology.num_nodes)
        layout = Layout(ids, arrays.open("starts", entry["starts"], ("int64",)))
        if entry.get("hot"):
            hot = _map_hot(entry["hot"], arrays.under("hot_"), edges.topology, node_sets[NODES].features)
    name = str(manifest["name"])
    return StoredGraph(path, name, node_sets, edges, layout, hot, arrays.files, manifest, schema, edge_counts)


def _map_edges(entry: JsonObject, arrays: Arrays, num_nodes: int) -> EdgeSet:
    topology, features, types, sections = arrays.topology(entry, num_nodes), None, None, {}
    if entry.get("features"):
        features = arrays.exact_rows("edge_features", entry["features"], topology.num_edges)
    if entry.get("types"):
        types = arrays.open("edge_types", entry["types"], ("uint8", "int32"), rows=topology.num_edges)
    for name, section in entry.get("sections", {}).items():
        if not all(word.isidentifier() for word in (name, *section["arrays"])):
            raise ValueError(f"the section {name!r} has an invalid name in it")
        opened = partial(arrays.under(f"section-{name}-").open, dtypes=_SECTION_DTYPES, ranks=(1, 2))
        sections[name] = Section(
            dict(section["about"]), {key: opened(key, one) for key, one in section["arrays"].items()}
        )
    return EdgeSet(topology, features, types=types, sections=sections)


def _map_hot(entry: JsonObject, arrays: Arrays, topology: Topology, features: FeatureSource) -> Hot:
    rows = arrays.open("rows", entry["rows"], ("int64",))
    copied = map_features(entry["features"], arrays.open, affine_of(features))
    hot = Hot(rows, arrays.topology(entry, len(rows)), copied)
    same_features = copied.format == features.format and copied.shape == (len(rows), features.shape[1])
    if not same_features or hot.edges.arrays.keys() != topology.arrays.keys():
        raise ValueError("the hottest nodes are not held as the others are")
    return hot
