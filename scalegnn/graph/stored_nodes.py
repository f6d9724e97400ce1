"""One node set of a stored graph: its files, and its entry in the manifest."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from scalegnn.files import JsonObject
from scalegnn.graph import coarse
from scalegnn.graph.arrays import Entry, map_array, write_arrays
from scalegnn.graph.coarse import Coarsening
from scalegnn.graph.edge_features import RowSource, row_chunks
from scalegnn.graph.encoding import dense_chunks, stored_chunks
from scalegnn.graph.features import FeatureSource, Rows, affine_of
from scalegnn.graph.integer_features import IntegerMark, dtype_beside
from scalegnn.graph.labels import Labels
from scalegnn.graph.names import NodeNames
from scalegnn.graph.sets import NodeSet
from scalegnn.graph.splits import PARTS, Split
from scalegnn.graph.stored_arrays import Arrays
from scalegnn.graph.stored_features import map_features, write_features, write_rows
from scalegnn.options import TASKS


class NodeWriter:
    """Writes one node set. The names of its files start with `prefix`, and `entry` describes them."""

    def __init__(self, folder: Path, name: str, feature_format: str | None, prefix: str = "") -> None:
        self.folder, self.feature_format = folder, feature_format
        self.entry: JsonObject = {"labels": None, "splits": []}
        self._name, self._prefix = name, prefix

    def _write(self, prefix: str = "", /, **arrays: np.ndarray) -> dict[str, Entry]:
        return write_arrays(self.folder, [arrays], self._prefix + prefix)

    def features(self, chunks: Iterator[Rows]) -> None:
        """Write checked rows from one or more chunks."""
        format, name = self.feature_format or "fp32", self._name
        self.entry["features"] = write_rows(self.folder, chunks, format, lambda row: f"{name}: row {row}", self._prefix)

    def no_features(self, count: int) -> None:
        self.entry["features"] = self._write(features=np.empty((count, 0), np.float32))["features"]

    def copy_features(self, features: FeatureSource, order: np.ndarray | None = None) -> None:
        """Write the rows of `features`, in its own format unless this writer has one and keeps their order."""
        if order is None and self.feature_format not in (None, features.format):
            self.features(dense_chunks(features))
            return
        chunks, width = stored_chunks(features, order), features.shape[1]
        self.entry["features"] = write_features(self.folder, chunks, width, affine_of(features), self._prefix)

    def integers(self, integers: RowSource | None, order: np.ndarray | None = None) -> None:
        """Call once the features are written. The integers are written too only if those do not hold them."""
        if integers is None:
            return
        written = map_features(self.entry["features"], lambda _, entry, *expected: map_array(self.folder, entry).array)
        self.entry["integers"] = {"is_flat": integers.is_flat, "values": None}
        if (dtype := dtype_beside(written, integers, order)) is not None:
            chunks = ({"integers": rows.astype(dtype)} for rows in row_chunks(integers, order))
            self.entry["integers"]["values"] = write_arrays(self.folder, chunks, self._prefix)["integers"]

    def names(self, names: NodeNames, encoding: JsonObject | None) -> None:
        arrays = self._write("id_", offsets=names.offsets, text=names.text)
        self.entry |= {"ids": {"are_integers": names.are_integers, **arrays}, "encoding": encoding}

    def extras(self, nodes: NodeSet) -> None:
        """Write what counts in ids, and so is the same in any order of rows."""
        if nodes.coarsening is not None:
            self.coarsening(nodes.coarsening, nodes.coarsened_from)
        if nodes.names is not None:
            self.names(nodes.names, nodes.encoding)

    def coarsening(self, coarsening: Coarsening, coarsened_from: JsonObject) -> None:
        arrays = self._write(**{name: getattr(coarsening, name) for name in coarse.ARRAYS})
        self.entry["coarsening"] = {"report": coarsening.report, "original": coarsened_from, **arrays}

    def annotations(self, labels: Labels | None, splits: Sequence[Split]) -> None:
        if labels is not None:
            self.entry["labels"] = {
                "task": labels.task,
                "width": labels.width,
                "class_names": labels.class_names,
                "values": self._write(labels=labels.values)["labels"],
            }
        for k, split in enumerate(splits):
            self.entry["splits"].append(self._write(f"split-{k}-", **{part: split[part] for part in PARTS}))


def map_nodes(nodes: JsonObject, arrays: Arrays) -> NodeSet:
    """The node set that a manifest's entry describes. A malformed entry raises as `check_entry` does."""
    features, labels = map_features(nodes["features"], arrays.open), None
    count, width = features.shape
    if entry := nodes["labels"]:
        if entry["task"] not in TASKS:
            raise ValueError(f"unknown task {entry['task']!r}")
        values = arrays.open("labels", entry["values"], ("int64", "float32"), (1, 2), count)
        class_names = tuple(map(str, entry["class_names"])) if entry["class_names"] else None
        (labels := Labels(values, entry["task"], int(entry["width"]), class_names)).check_shape()
    splits = [
        {part: arrays.open(f"{part}-{k}", split[part], ("int64",)) for part in PARTS}
        for k, split in enumerate(nodes["splits"])
    ]
    coarsening, names, coarsened_from = None, None, {}
    if entry := nodes.get("ids"):
        offsets = arrays.open("id_offsets", entry["offsets"], ("int64",), rows=count + 1)
        names = NodeNames(offsets, arrays.open("id_text", entry["text"], ("uint8",)), bool(entry["are_integers"]))
    if entry := nodes.get("coarsening"):
        lengths = {"mapping": None, "feature_spread": width}
        found = {
            name: arrays.open(name, entry[name], *kind, lengths.get(name, count))
            for name, kind in coarse.ARRAYS.items()
        }
        coarsening, coarsened_from = Coarsening(**found, report=dict(entry["report"])), dict(entry["original"])
        if labels and coarsening.label_distribution.shape[1] != labels.width:
            raise ValueError("the label distribution has another width than the labels")
    integers: RowSource | IntegerMark | None = None
    if (entry := nodes.get("integers")) and entry["values"]:
        integers = arrays.exact_rows("integers", entry, count, may_be_floats=False)
        if integers.shape[1] != width:
            raise ValueError("the integers have another width than the features")
    elif entry:
        integers = IntegerMark(bool(entry["is_flat"]))
    encoding = nodes.get("encoding")
    return NodeSet(features, labels, splits, names, encoding, coarsening, coarsened_from, integers=integers)
