"""An OGB folder or zip, in CSV or binary form, streamed into the stored format."""

import csv
import io
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath

import numpy as np

from scalegnn.datasets import ogb_catalogue
from scalegnn.datasets.download import unpack
from scalegnn.datasets.npz_file import NpzFile
from scalegnn.datasets.numeric_csv import find_csv, read_all, read_chunks, read_text
from scalegnn.datasets.ogb_links import link_split_in, read_links
from scalegnn.datasets.ogb_typed import TypedLayout
from scalegnn.datasets.split_files import read_splits
from scalegnn.errors import DataError
from scalegnn.graph.edge_features import check_edge_features
from scalegnn.graph.edges import Direction, EdgeSorter
from scalegnn.graph.features import checked_rows
from scalegnn.graph.labels import Labels, make_labels
from scalegnn.graph.links import SECTION
from scalegnn.graph.relations import reverse_of
from scalegnn.graph.schema import Schema
from scalegnn.graph.splits import Split
from scalegnn.graph.stored import GraphWriter
from scalegnn.graph.stored_relations import RelationSorter
from scalegnn.kernels.csr import group
from scalegnn.kernels.products import spmm
from scalegnn.progress import say
from scalegnn.threads import prefetched

PARTS = ("raw", "split", "mapping")
# Where a table is, for messages, and its rows in chunks.
_Table = tuple[str, Iterator[np.ndarray]]


def find_folder(path: Path) -> Path | None:
    """The folder with OGB's `raw` in it: `path`, or its only child that has one."""
    if (path / "raw").is_dir():
        return path
    children = [raw.parent for raw in path.glob("*/raw") if raw.parent.name != "__MACOSX"]
    return children[0] if len(children) == 1 else None


def has_edge_features(files: list[Path]) -> bool:
    """Whether `files`, which are those of a folder or one zip, include a table of edge features."""
    names = [file.name for file in files]
    if len(files) == 1:
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(files[0]) as archive:  # the import reports these
            names = [PurePosixPath(name).name for name in archive.namelist()]
    return any(name.startswith("edge-feat.") for name in names)


def _is_needed(name: PurePosixPath) -> bool:
    if name.parent.name == "mapping":
        return name.name.startswith("labelidx2")
    return name.name.startswith("RELEASE_v") or "raw" in name.parts or "split" in name.parts


class _Raw:
    """The tables in `raw`, whichever form they have."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._binary = NpzFile(folder / "data.npz") if (folder / "data.npz").exists() else None

    @property
    def has_edges(self) -> bool:
        return self._binary is not None or find_csv(self.folder, "edge") is not None

    def _find(self, stem: str, key: str, dtype: type, width: int | None = None) -> _Table | None:
        if self._binary is None:
            path = find_csv(self.folder, stem)
            return (str(path), prefetched(read_chunks(path, dtype, width), 2)) if path else None
        read = self._binary.pairs if key == "edge_index" else self._binary.rows
        return (f"{self._binary.path}, {key}", read(key)) if key in self._binary else None

    def _require(self, stem: str, key: str, width: int) -> _Table:
        if (table := self._find(stem, key, np.int64, width)) is None:
            raise DataError(f"{self.folder} lacks {key + ' in data.npz' if self._binary else stem + '.csv.gz'}.")
        return table

    def count(self, what: str) -> int:
        where, chunks = self._require(f"num-{what}-list", f"num_{what}s_list", 1)
        counts = [int(count) for chunk in chunks for count in chunk.ravel()]
        if len(counts) != 1 or counts[0] < 0:
            raise DataError(f"{where} should hold the {what} count of one graph, and holds {str(counts)[:60]}.")
        return counts[0]

    def edges(self) -> _Table:
        return self._require("edge", "edge_index", 2)

    def features(self, what: str) -> _Table | None:
        return self._find(f"{what}-feat", f"{what}_feat", np.float32)

    def labels(self, num_nodes: int) -> tuple[str, np.ndarray] | None:
        if (path := self.folder / "node-label.npz").exists():
            return str(path), NpzFile(path)["node_label"]
        if (text := find_csv(self.folder, "node-label")) is None:
            return None
        values, lines = read_all(text, np.float32), read_text(text).rstrip()
        # A label's line is its node, so a blank one is either a missing label or a shift of all that follow.
        if blank := re.search(rb"(?m)^[ \t\r]*\n", lines):
            number, count = (1 + lines.count(b"\n", 0, stop) for stop in (blank.start(), None))
            raise DataError(
                f"{text}, line {number} is blank: there are {len(values)} labels on {count} lines, for {num_nodes} "
                "nodes. Remove the line, or write -1 or nan for no label."
            )
        if values.shape[1] > 1 and np.isnan(values[:, -1]).all():
            raise DataError(f"{text}: the last of its {values.shape[1]} columns is empty. Remove the trailing commas.")
        whole = np.isfinite(values).all() and (values == np.floor(values)).all()
        return str(text), values.astype(np.int64) if whole else values


def write_ogb(
    writer: GraphWriter, path: Path, *, directed: bool, task: str | None
) -> tuple[Labels | None, list[Split]]:
    """`path` is a folder or a zip. Memory is a few chunks, plus the labels and splits."""
    unpacked = writer.folder / "unpacked"
    if path.is_file():
        unpacked.mkdir()
        unpack(path, unpacked, _is_needed)
    if (folder := find_folder(unpacked if path.is_file() else path)) is None:
        raise DataError(f"{path} holds no OGB data set: there is no `raw` folder in it.")
    try:
        result = _write_folder(writer, folder, directed, task)
    except DataError as error:  # name the file that the user has, not its temporary copy
        raise DataError(str(error).replace(str(unpacked), str(path))) from error
    shutil.rmtree(unpacked, ignore_errors=True)
    return result


def _write_folder(
    writer: GraphWriter, folder: Path, directed: bool, task: str | None
) -> tuple[Labels | None, list[Split]]:
    raw, entry = _Raw(folder / "raw"), ogb_catalogue.recognise(folder)
    if (raw.folder / "relations").is_dir():
        return _write_typed(writer, folder, entry, directed, task)
    if not raw.has_edges:
        raise DataError(f"{raw.folder} has no edges: an OGB folder has raw/edge.csv.gz, raw/data.npz or raw/relations.")
    num_nodes = raw.count("node")

    # The small files come first, so that a fault in one shows at once.
    labels = _labels(raw, num_nodes, entry, task, _class_names(folder / "mapping"))
    links = None
    if link_split := link_split_in(folder, entry):
        links = read_links(link_split, num_nodes, *raw.edges(), entry)
    split_folders = sorted(path for path in folder.glob("split/*") if path.is_dir() and not links)
    split_folders.sort(key=lambda path: entry is None or path.name != entry.split)
    splits = [split for path in split_folders for split in read_splits(path, num_nodes)]

    # Where OGB itself adds the reverse edges it merges none, and its published edge counts say so.
    direction: Direction = "keep" if directed else "mirror" if entry and entry.lists_edges_once else "symmetrise"
    _write_edges(raw, partial(writer.edges, num_nodes, direction))
    if links is not None:
        writer.sections({SECTION: links.as_section()})
    where, chunks = raw.features("node") or _features_from_edges(raw, num_nodes)
    writer.features(_checked(chunks, num_nodes, where))
    return labels, splits


def _labels(
    raw: _Raw, num_nodes: int, entry: ogb_catalogue.Entry | None, task: str | None, names: list[str] | None
) -> Labels | None:
    if (found := raw.labels(num_nodes)) is None:
        return None
    where, values = found
    task, classes = (entry.task, entry.classes) if entry and task in (None, entry.task) else (task, 0)
    return make_labels(values, num_nodes, where, task=task, class_names=names, least_classes=classes)


def _write_typed(
    writer: GraphWriter, folder: Path, entry: ogb_catalogue.Entry | None, directed: bool, task: str | None
) -> tuple[Labels | None, list[Split]]:
    """Each relation also gets its reverse, unless `directed`. The target is the first type that has a split."""
    layout = TypedLayout(folder)
    counts, given = layout.node_counts(), layout.relations()
    splits = {name: layout.splits(name, count, entry.split if entry else None) for name, count in counts.items()}
    labelled = [name for name in counts if layout.labels_of(name).is_dir()]
    target = next(chain(filter(splits.get, labelled), labelled, counts))
    labels = {
        name: _labels(_Raw(layout.labels_of(name)), counts[name], None, None, None)
        for name in labelled
        if name != target
    }
    labels[target] = _labels(
        _Raw(layout.labels_of(target)), counts[target], entry, task, _class_names(folder / "mapping")
    )
    reversed_too = [] if directed else [relation for relation in given if reverse_of(relation) not in given]
    schema = Schema(counts=counts, relations=(*given, *map(reverse_of, reversed_too)), target=target)
    with writer.relations(schema) as relations:
        for relation in given:
            raw = _Raw(layout.edges_of(relation))
            _write_edges(raw, partial(relations.edges, relation, with_reverse=relation in reversed_too))
    for name, count in counts.items():
        if table := _Raw(layout.features_of(name)).features("node"):
            writer.node_type(name).features(_checked(table[1], count, table[0]))
        if name != target:
            writer.node_type(name).annotations(labels.get(name), splits[name])
    return labels[target], splits[target]


def _write_edges(raw: _Raw, sorting: Callable[..., AbstractContextManager[EdgeSorter | RelationSorter]]) -> None:
    """`sorting(num_features=...)` opens the sorter that takes them."""
    num_edges, (where, edges) = raw.count("edge"), raw.edges()
    chunks: Iterator[tuple[np.ndarray, np.ndarray | None]] = ((pairs, None) for pairs in edges)
    width = 0
    if (table := raw.features("edge")) and (first := next(featured := _with_features(raw, table, edges), None)):
        chunks, width = chain([first], featured), first[1].shape[1]
    with sorting(num_features=width) as sorter:
        count = 0
        for pairs, rows in chunks:
            sorter.add(pairs[:, 0], pairs[:, 1], None, where, rows)
            count += len(pairs)
        if count != num_edges:
            raise DataError(f"{where} has {count} edges, and the folder's edge count says {num_edges}.")


def _with_features(raw: _Raw, table: _Table, edges: Iterator[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Chunks of `edges`, each with its checked rows of `table`. The two files' own chunks differ in length."""
    (where, chunks), pairs, count = table, np.empty((0, 2), np.int64), 0
    for chunk in chunks:
        while len(pairs) < len(chunk):
            if (more := next(edges, None)) is None:
                raise DataError(f"{where} has more rows than the graph's {raw.count('edge')} edges.")
            pairs = np.concatenate([pairs, more])
        check_edge_features(chunk, len(chunk), where, count)
        yield pairs[: len(chunk)], np.ascontiguousarray(chunk.reshape(len(chunk), -1), np.float32)
        pairs, count = pairs[len(chunk) :], count + len(chunk)
    if len(pairs) or next(edges, None) is not None:
        raise DataError(f"{where} has {count} rows for {raw.count('edge')} edges.")


def _checked(chunks: Iterator[np.ndarray], num_nodes: int, where: str) -> Iterator[np.ndarray]:
    count = 0
    for chunk in chunks:
        yield checked_rows(chunk, where, count)
        count += len(chunk)
    if count != num_nodes or count == 0:
        raise DataError(f"{where} has {count} feature rows, and the graph has {num_nodes} nodes.")


def _features_from_edges(raw: _Raw, num_nodes: int) -> _Table:
    """ogbn-proteins has features on its edges only; its baselines give each node the mean of its edges'."""
    if (table := raw.features("edge")) is None:
        return str(raw.folder), iter([np.empty((num_nodes, 0), np.float32)])
    say(f"{raw.folder} has no node features: each node gets the mean of its edges' features.")
    sums, counts = np.zeros((num_nodes, 1)), np.zeros(num_nodes)
    for pairs, rows in _with_features(raw, table, raw.edges()[1]):
        indptr, order = group(pairs.astype(np.int64, copy=False).ravel(), num_nodes)
        part = np.empty((num_nodes, rows.shape[1]), np.float32)
        spmm(indptr, order // 2, np.ones(len(order), np.float32), rows, part)
        sums, counts = sums + part, counts + np.diff(indptr)
    return table[0], iter([sums / np.maximum(counts, 1)[:, None]])


def _class_names(mapping: Path) -> list[str] | None:
    for path in mapping.glob("labelidx2*.csv.gz"):
        try:
            rows = list(csv.reader(io.StringIO(read_text(path).decode(), newline="")))
            names = {int(row[0]): row[1] for row in rows[1:] if row}
        except (IndexError, ValueError) as error:
            raise DataError(f"Cannot read the class names in {path}: {error}. Fix or remove it.") from error
        return [names.get(label, "") for label in range(max(names, default=-1) + 1)]
    return None
