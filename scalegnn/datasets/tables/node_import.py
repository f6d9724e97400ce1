"""One set of nodes in an import: its ids, labels, split and features."""

import itertools
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from scalegnn.datasets.tables import features, prose, splits, text_options
from scalegnn.datasets.tables.cells import MISSING
from scalegnn.datasets.tables.column_names import folded
from scalegnn.datasets.tables.column_options import columns_named, expected_of, missing_of, several
from scalegnn.datasets.tables.encoders import ColumnEncoder, Encoder
from scalegnn.datasets.tables.feature_table import is_feature_table, read_feature_table
from scalegnn.datasets.tables.id_column import default_id_column, settled_id_column
from scalegnn.datasets.tables.ids import Ids, counted_names, text_hashes
from scalegnn.datasets.tables.labels import class_type, read_labels
from scalegnn.datasets.tables.nodes import NodeTable
from scalegnn.datasets.tables.reading import Table
from scalegnn.datasets.tables.sample import Column, Sample
from scalegnn.datasets.tables.summary import Summary
from scalegnn.datasets.tables.table_links import NEVER
from scalegnn.datasets.tables.times import doubts_about_node_times
from scalegnn.errors import DataError, OptionError
from scalegnn.files import JsonObject
from scalegnn.graph.features import Rows, SparseFeatures
from scalegnn.graph.labels import Labels
from scalegnn.graph.names import NodeNames
from scalegnn.graph.splits import Split
from scalegnn.graph.stored_nodes import NodeWriter
from scalegnn.graph.topology import Topology
from scalegnn.options import SourceOptions, TableOptions

# Features that are wider than this, and mostly zero, are stored sparse.
_WIDE, _BAG_OF_WORDS = 256, 0.1


def _opened(source: object, options: TableOptions, types: Sequence[str]) -> tuple[Sample, list[int], int]:
    """The table's first rows, the columns of its labels, and the column that seems to hold its ids."""
    label = [options.label] if len(several(options.label)) == 1 else []
    table = Table(source, "the nodes", expected_of(options, "nodes", [options.id, *label], types))
    sample, labels = Sample(table), columns_named(table, options.label)
    return sample, labels, default_id_column(sample, labels) if options.id is None else table.column(options.id)


def id_column_name(source: object, options: TableOptions, types: Sequence[str]) -> str:
    sample, _, column = _opened(source, options, types)
    return sample.table.names[column]


class NodeImport:
    """Call `open`, `settle_id_column` and `list_ids`; read the edges into `ids`; then call `number` and `write`.

    `like` has an earlier import's encoders. A split that is a file is looked for from `paths_from`.
    """

    def __init__(
        self,
        table: object,
        options: TableOptions,
        loading: SourceOptions,
        like: Sequence[ColumnEncoder],
        summary: Summary,
        paths_from: Path = Path(),
    ) -> None:
        self._table, self._options, self._loading, self._like = table, options, loading, like
        self._paths_from, self.summary = paths_from, summary
        self._array = features.feature_array(options.features)
        self.has_matrix = self._array is not None or is_feature_table(options.features)
        naming = ["id", "label"] if self.has_matrix else ["id", "label", "text", "features"]
        if table is None and (asked := [name for name in naming if getattr(options, name) is not None]):
            raise OptionError(f"`{asked[0]}` names a column of the nodes. Give their table too, as --nodes.")
        if like and options.features is not None:
            raise OptionError("`like` decides the features. Leave out `features`.")
        text_options.check(options, like, has_matrix=self.has_matrix)
        self._text_model = text_options.model_for(options, like)  # a wrong name is refused before any reading
        self.ids = Ids()
        self.nodes: NodeTable | None = None

    def open(self, folder: Path, types: Sequence[str] = ()) -> None:
        """Read the table, if there is one, and number its ids. Its header may have the name of one of `types`."""
        if self._table is None:
            return
        options = self._options
        self._sample, self._label_columns, column = _opened(self._table, options, types)
        table = self._sample.table
        self.nodes = NodeTable(table, column, missing_of(options), folder, show=not options.quiet)
        self.nodes.number(self.ids)

    def settle_id_column(self, ends: Sequence[Column]) -> None:
        """The first rows of the edges' columns that hold these nodes help to tell which column has the ids."""
        if (nodes := self.nodes) is None:
            return
        if self._options.id is None and ends:
            column, share = nodes.id_column, partial(nodes.share_in, ids={cell for end in ends for cell in end.cells})
            nodes.id_column, warnings = settled_id_column(self._sample, column, self._label_columns, ends, share)
            self.summary.warn(warnings)
            if nodes.id_column != column:
                self.ids = Ids()
                nodes.number(self.ids)
        self.summary.warn(doubts_about_node_times(self._sample, [nodes.id_column, *self._label_columns]))
        self.summary.tables.append(nodes.table.describe())
        self.summary.used[nodes.names[nodes.id_column]] = "id"

    def list_ids(self, ends: Sequence[Column], folder: Path) -> None:
        """Take the ids from a matrix of features, if nothing else has listed them. Any later id is an unknown one."""
        ids = self.ids
        if is_feature_table(self._options.features):
            had_nodes = len(ids) > 0
            self._array, about = read_feature_table(self._options, ids, ends, folder)
            self.summary.tables.append(about)
            if not had_nodes:
                ids.refusal = f"has no row of features in {about['name']}."
        if not len(ids) and self._array is not None:  # row i is then the node called i
            ids.add(counted_names(self._array.shape[0]))
            ids.refusal = f"has no row of features. Without a table of nodes, ids count from 0 to {len(ids) - 1}."
        if self._array is not None and self._array.shape[0] != len(ids):
            raise DataError(f"The features have {self._array.shape[0]:,} rows, and there are {len(ids):,} nodes.")
        last = ids.texts()[-1].as_py() if len(ids) else ""
        if folded(last).rstrip(":") in ("total", "totals", "grand total", "sum"):
            self.summary.notes.append(f"the last row is read as a node called {last!r}; if it is a sum, remove it")
        ids.listed = len(ids)

    def number(self, first_uses: np.ndarray | None = None) -> np.ndarray | None:
        """Fix the nodes' order: as listed, or else by rising id. Returns each node's new number, if that differs.

        In a link task, `first_uses` has the place of each node's first training edge. Nodes that only held-out edges
        name come last, after the `trained` ones, so that those edges change no other node's number.
        """
        ids, renamed = self.ids, None
        self.texts, order = ids.texts(), None if ids.listed else ids.numeric_order()
        self.trained: int | None = None
        if first_uses is not None:
            first_uses[: ids.listed] = -1
            is_last = first_uses == NEVER
            order = (
                np.argsort(first_uses, kind="stable") if order is None else order[is_last[order].argsort(kind="stable")]
            )
            self.trained = len(ids) - int(is_last.sum()) if is_last.any() else None
        if order is not None:
            self.texts, renamed = self.texts.take(order), np.argsort(order).astype(np.int32)
        self._names = NodeNames.of(self.texts, are_integers=ids.are_integers)
        if gaps := [word for word, has in zip(MISSING, ids.has(list(MISSING)), strict=True) if has]:
            self.summary.notes.append(f"{gaps[0]!r} is read as a node's id, and not as a gap")
        self.ids = Ids()  # frees the hash table before the edges are sorted
        return renamed

    def write(
        self, writer: NodeWriter, topology: Topology | None, of_edges: JsonObject
    ) -> tuple[Labels | None, list[Split]]:
        """Write the features and the ids, and add `of_edges` to their encoding. Returns the labels and the splits.

        Nodes with nothing to make features of get them from the `topology`. Without one, they have none.
        """
        nodes, count, columns, labels = self.nodes, len(self.texts), None, None
        if nodes is not None:
            self.summary.unknown_endpoints = count - len(nodes)
            columns = features.Columns(nodes, self._options.decimal)
            labels = self._labels(nodes, count, columns.decimal)
        split = self._split(labels, count)
        is_training = np.full(count, split is None)
        if split is not None:
            is_training[split["train"]] = True
        if columns is not None:
            self._choose_columns(columns, is_training)
        encoders, chunks = self._features(columns, topology, is_training, has_labels=labels is not None)
        if (first := next(chunks, None)) is not None:
            is_sparse = isinstance(first, SparseFeatures) or (
                first.shape[1] > _WIDE and np.count_nonzero(first) < _BAG_OF_WORDS * first.size
            )
            if writer.feature_format is None and is_sparse:
                writer.feature_format = "sparse"
            writer.features(itertools.chain([first], chunks))
        encoding: JsonObject = {"columns": [vars(one) for one in encoders], **of_edges}
        if nodes is not None and labels is not None:
            encoding["class_type"] = class_type(nodes.raw(self._label_columns[0], 0, 1), labels)
        writer.names(self._names, encoding)
        return labels, [] if split is None else [split]

    def _labels(self, nodes: NodeTable, num_nodes: int, decimal: str | None) -> Labels | None:
        if not (targets := self._label_columns):
            return None
        labels, notes = read_labels([nodes.cells(k) for k in targets], num_nodes, self._loading.task, decimal)
        nodes.reserved.update(targets)
        self.summary.used |= {nodes.names[k]: f"label ({labels.task})" for k in targets}
        gaps = len(nodes) - len(labels.labelled(np.arange(num_nodes)))
        if gaps == len(nodes) and not self._options.like:
            raise DataError(f"{nodes.table.name}: column {nodes.names[targets[0]]!r} holds no label.")
        if gaps:
            notes.append(f"{gaps:,} rows have no label: empty, or {', '.join(nodes.missing[:3])} and the like")
        self.summary.notes += notes
        return labels

    def _split(self, labels: Labels | None, num_nodes: int) -> Split | None:
        nodes, given, seed = self.nodes, self._loading.split, self._options.seed
        if nodes is not None:
            found = [k for k, name in enumerate(nodes.names) if folded(name) == folded(str(given or "split"))]
            if found and (given is not None or splits.is_split_column(nodes.cells(found[0]))):
                nodes.reserved.add(found[0])
                self.summary.used[nodes.names[found[0]]] = "split"
                return splits.from_column(nodes.cells(found[0]), np.arange(len(nodes)), num_nodes)
        if isinstance(given, str | os.PathLike) and (path := self._paths_from / Path(given).expanduser()).exists():
            return splits.from_files(path, self._names)
        if given is not None:
            return splits.from_files(given, self._names)
        if labels is None or not len(labels.labelled(np.arange(num_nodes))):
            return None
        by_class = ", by class" if labels.has_classes else ""
        self.summary.notes.append(f"the split is a random 60/20/20 one{by_class} (seed {seed})")
        return splits.stratified(labels, text_hashes(self._names.texts())[:, 0], seed)

    def _choose_columns(self, columns: features.Columns, is_training: np.ndarray) -> None:
        nodes, given = columns.nodes, self._options.features
        others = [k for k in range(len(nodes.names)) if k != nodes.id_column and k not in nodes.reserved]
        texts, columns.text_model = columns_named(nodes.table, self._options.text or None), self._text_model
        text_options.check_columns(nodes, texts, self._like)
        if self._like:
            columns.encoders = {nodes.table.column(one.name): one for one in self._like if one.kind != "structure"}
        elif given is None:
            columns.fit([k for k in others if k not in texts], is_training, are_asked=False)
        elif self._array is None:
            asked = columns_named(nodes.table, given or None)
            if clash := [nodes.names[k] for k in asked if k in nodes.reserved and k != nodes.id_column]:
                raise OptionError(f"Column {clash[0]!r} is the label or the split, so it cannot be a feature.")
            columns.fit([k for k in asked if k not in texts], is_training, are_asked=True)
        if not self._like:
            columns.fit_text(texts, self._options.vocabulary, show=not self._options.quiet)
        if self._text_model is not None:
            self.summary.notes.append(f"embeddings are kept for later imports in {self._text_model.folder}")
        for one in columns.encoders.values():
            self.summary.used[one.name] = f"{one.kind} ({one.width})" if one.width > 1 else one.kind
        unasked = [nodes.names[k] for k in others if k not in columns.encoders and nodes.names[k]]
        self.summary.left_out = dict.fromkeys(unasked, "it was not asked for") | columns.left_out
        for k in others:
            if k not in columns.encoders and nodes.names[k] and not self._like:
                self.summary.left_out[nodes.names[k]] += prose.hint(nodes, k)

    def _features(
        self, columns: features.Columns | None, topology: Topology | None, is_training: np.ndarray, *, has_labels: bool
    ) -> tuple[list[ColumnEncoder], Iterator[Rows]]:
        if columns is not None and columns.encoders:
            return list(columns.encoders.values()), columns.chunks(len(self.texts), show=not self._options.quiet)
        if self._array is not None:
            return [], features.array_chunks(self._array, len(self.texts))
        encoder = self._like[0] if self._like else None
        if encoder is not None and (not isinstance(encoder, Encoder) or encoder.kind != "structure"):
            raise OptionError(f"`like` has features from the column {encoder.name!r}. Give the table of nodes too.")
        if topology is None:
            return [], iter(())
        if encoder is None:
            raw = features.structure(topology, self.texts, with_positions=has_labels)
            encoder = features.fit_structure(raw, is_training)
        else:
            raw = features.structure(topology, self.texts, with_positions=features.has_positions(encoder))
        self.summary.notes.append(
            f"with no column to make features of, the nodes get {raw.shape[1]} from the graph's structure"
        )
        return [encoder], features.scaled_structure(raw, encoder)
