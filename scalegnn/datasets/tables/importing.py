"""From a table of edges and one of nodes to a stored graph, with an account of what was read."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from scalegnn.datasets.tables import features, prose, splits, text_options
from scalegnn.datasets.tables.cells import MISSING
from scalegnn.datasets.tables.column_names import folded
from scalegnn.datasets.tables.dialect import Expected
from scalegnn.datasets.tables.edge_columns import EdgeColumns
from scalegnn.datasets.tables.edges import Edges, EdgeSource
from scalegnn.datasets.tables.encoders import ColumnEncoder, Encoder
from scalegnn.datasets.tables.feature_table import is_feature_table, read_feature_table
from scalegnn.datasets.tables.id_column import default_id_column, settled_id_column
from scalegnn.datasets.tables.ids import Ids, counted_names, text_hashes
from scalegnn.datasets.tables.labels import class_type, read_labels
from scalegnn.datasets.tables.like import Like, read_like
from scalegnn.datasets.tables.networks import is_network, tables_of
from scalegnn.datasets.tables.nodes import NodeTable
from scalegnn.datasets.tables.reading import Table
from scalegnn.datasets.tables.sample import Sample
from scalegnn.datasets.tables.summary import Summary
from scalegnn.datasets.tables.times import doubts_about_node_times
from scalegnn.errors import DataError, OptionError
from scalegnn.files import JsonObject
from scalegnn.graph.features import Rows, SparseFeatures
from scalegnn.graph.labels import Labels
from scalegnn.graph.names import NodeNames
from scalegnn.graph.splits import Split
from scalegnn.graph.stored import GraphWriter
from scalegnn.graph.topology import Topology
from scalegnn.kernels import structure
from scalegnn.kernels.csr import count_ids
from scalegnn.kernels.priority import repeated_entries
from scalegnn.options import SourceOptions, TableOptions
from scalegnn.progress import warn

# Features that are wider than this, and mostly zero, are stored sparse.
_WIDE, _BAG_OF_WORDS = 256, 0.1


def _several(given: str | int | Sequence[str | int] | None) -> list[str]:
    """The items of an option that takes one, a list, or several with commas between."""
    if given is None:
        return []
    return given.split(",") if isinstance(given, str) else [str(one) for one in np.atleast_1d(given)]


def _columns(table: Table, given: str | int | Sequence[str | int] | None) -> list[int]:
    """A name may itself hold a comma."""
    if isinstance(given, str) and folded(given) in map(folded, table.names):
        return [table.column(given)]
    return [table.column(name) for name in _several(given)]


class Import:
    """One import. `summary` is complete once `write` has returned."""

    def __init__(self, edges: object, nodes: object, options: TableOptions, loading: SourceOptions) -> None:
        if is_network(edges):
            loading = replace(loading, directed=loading.directed or edges.is_directed())
            links, attributes = tables_of(edges)
            if options.weight is None and "weight" in links.column_names and not links["weight"].null_count:
                options = replace(options, weight="weight")
            edges, nodes = links, attributes if nodes is None else nodes
        like = read_like(options.like) if options.like else Like([], [], None)
        self._like, self._edges_like = like.encoders, like.edge_encoders
        self._is_weight_from_like = options.weight is None and like.edges is not None and like.edges.weighted
        if hasattr(edges, "tocoo"):  # its values are the weights
            loading = like.applied(options, loading)[1]
        else:
            options, loading = like.applied(options, loading)
        self._edges, self._nodes, self._options, self._loading = edges, nodes, options, loading
        self._array = features.feature_array(options.features)
        self._missing = MISSING if options.missing is None else _several(options.missing)
        has_matrix = self._array is not None or is_feature_table(options.features)
        self.summary = Summary()
        naming = ["id", "label", "text", "features"] if not has_matrix else ["id", "label"]
        if nodes is None and (asked := [name for name in naming if getattr(options, name) is not None]):
            raise OptionError(f"`{asked[0]}` names a column of the nodes. Give their table too, as --nodes.")
        if self._like and options.features is not None:
            raise OptionError("`like` decides the features. Leave out `features`.")
        if self._edges_like and options.edge_features is not None:
            raise OptionError("`like` decides the edge features. Leave out `edge_features`.")
        if options.like and not self._like and not has_matrix:
            raise OptionError(f"The features of {options.like} were a matrix. Give the newer one as --features.")
        text_options.check(options, self._like, has_matrix=has_matrix)
        self._text_model = text_options.model_for(options, self._like)  # a wrong name is refused before any reading

    def write(self, writer: GraphWriter) -> tuple[Labels | None, list[Split]]:
        ids, nodes, source = self._open(writer.folder)
        edges = self._read_edges(source, ids, writer.folder)
        texts, renamed = ids.texts(), None
        for a, b, weight in edges.first:
            self.summary.first_edges.append({"source": texts[a].as_py(), "target": texts[b].as_py(), "weight": weight})
        has_order = nodes is not None or source.declared is not None or self._array is not None
        if not has_order and (order := ids.numeric_order()) is not None:
            texts, renamed = texts.take(order), np.argsort(order).astype(np.int32)
        names = NodeNames.of(texts, are_integers=ids.are_integers)
        if gaps := [word for word, has in zip(MISSING, ids.has(list(MISSING)), strict=True) if has]:
            self.summary.notes.append(f"{gaps[0]!r} is read as a node's id, and not as a gap")
        del ids  # frees its hash table before the edges are sorted
        edge_columns = self._edge_columns(source, writer.folder)
        edges.write(writer, len(texts), renamed, edge_columns, directed=source.directed)
        topology = writer.written_topology()
        self._count(topology, edges, directed=source.directed)

        columns, labels = None, None
        if nodes is not None:
            self.summary.unknown_endpoints = len(texts) - len(nodes)
            columns = features.Columns(nodes, self._options.decimal)
            labels = self._labels(nodes, len(texts), columns.decimal)
        split = self._split(nodes, labels, names, len(texts))
        is_training = np.full(len(texts), split is None)
        if split is not None:
            is_training[split["train"]] = True
        if columns is not None:
            self._choose_columns(columns, is_training)
        encoders, chunks = self._features(columns, topology, texts, is_training, has_labels=labels is not None)
        first = next(chunks)
        is_sparse = isinstance(first, SparseFeatures) or (
            first.shape[1] > _WIDE and np.count_nonzero(first) < _BAG_OF_WORDS * first.size
        )
        if writer.feature_format is None and is_sparse:
            writer.feature_format = "sparse"
        writer.features(itertools.chain([first], chunks))
        encoding: JsonObject = {"columns": [vars(one) for one in encoders], "edges": vars(source.settings())}
        if edge_columns is not None:
            encoding["edge_columns"] = [vars(one) for one in edge_columns.encoders]
        if nodes is not None and labels is not None:
            encoding["class_type"] = class_type(nodes.raw(_columns(nodes.table, self._options.label)[0], 0, 1), labels)
        writer.names(names, encoding)
        return labels, [] if split is None else [split]

    def _expected(self, which: str, names: Sequence[object]) -> Expected:
        options = self._options
        return Expected(
            names=[str(name) for name in names if name is not None and not str(name).isdecimal()],
            header=None if options.header is None else options.header in (which, "both"),
            separator=options.separator,
            encoding=options.encoding,
        )

    def _warn(self, messages: list[str]) -> None:
        self.summary.warnings += messages
        for message in messages:
            warn(message)

    def _open(self, folder: Path) -> tuple[Ids, NodeTable | None, EdgeSource]:
        """Read the nodes and the first edges. Each table helps to tell which columns of the other hold ids."""
        options, ids = self._options, Ids()
        if self._nodes is None:
            return ids, None, self._open_edges(ids)
        label = [options.label] if len(_several(options.label)) == 1 else []
        table = Table(self._nodes, "the nodes", self._expected("nodes", [options.id, *label]))
        sample, labels = Sample(table), _columns(table, options.label)
        column = default_id_column(sample, labels) if options.id is None else table.column(options.id)
        nodes = NodeTable(table, column, self._missing, folder, show=not options.quiet)
        nodes.number(ids)
        source = self._open_edges(ids)
        if options.id is None and (ends := source.first_endpoints()):
            share = partial(nodes.share_in, ids={*ends[0].cells, *ends[1].cells})
            nodes.id_column, warnings = settled_id_column(sample, column, labels, ends, share)
            self._warn(warnings)
            if nodes.id_column != column:
                nodes.number(ids := Ids())
        self._warn(list(doubts_about_node_times(sample, [nodes.id_column, *labels])))
        self.summary.tables.append(table.describe())
        self.summary.used[table.names[nodes.id_column]] = "id"
        return ids, nodes, source

    def _open_edges(self, ids: Ids) -> EdgeSource:
        options = self._options
        named = [one.name for one in self._edges_like] or options.edge_features
        expected = self._expected("edges", [options.src, options.dst, options.weight, *_several(named)])
        expected = replace(expected, columns=2, is_id=ids.has if len(ids) else None)
        features_of = (lambda table: list(dict.fromkeys(_columns(table, named)))) if _several(named) else None
        reason = "`like` has weighted edges, and so these need weights too. Name their column with --weight."
        try:
            source = EdgeSource(self._edges, options, expected, features_of, directed=self._loading.directed)
        except OptionError as error:
            raise OptionError(f"{error} {reason}") if self._is_weight_from_like else error from None
        if self._is_weight_from_like and not source.settings().weighted:
            raise OptionError(reason)
        self._warn(source.warnings)
        return source

    def _edge_columns(self, source: EdgeSource, folder: Path) -> EdgeColumns | None:
        if not source.feature_columns:
            return None
        wanted = [*source.columns[:2], *source.feature_columns]  # with the endpoints, the same rows are passed over
        table = NodeTable(source.table, 0, self._missing, folder, show=not self._options.quiet, columns=wanted)
        columns = EdgeColumns(table, self._options.decimal, self._edges_like)
        for one in columns.encoders:
            self.summary.edge_features[one.name] = f"{one.kind} ({one.width})" if one.width > 1 else one.kind
        return columns

    def _read_edges(self, source: EdgeSource, ids: Ids, folder: Path) -> Edges:
        if not len(ids) and source.declared is not None:
            ids.add(source.declared)
        if is_feature_table(self._options.features):
            had_nodes = len(ids) > 0
            self._array, about = read_feature_table(self._options, ids, source.first_endpoints(), folder)
            self.summary.tables.append(about)
            if not had_nodes:
                source.refusal = f"has no row of features in {about['name']}."
        if not len(ids) and self._array is not None:  # row i is then the node called i
            ids.add(counted_names(self._array.shape[0]))
            source.refusal = f"has no row of features. Without a table of nodes, ids count from 0 to {len(ids) - 1}."
        if self._array is not None and self._array.shape[0] != len(ids):
            raise DataError(f"The features have {self._array.shape[0]:,} rows, and there are {len(ids):,} nodes.")
        last = ids.texts()[-1].as_py() if len(ids) else ""
        if folded(last).rstrip(":") in ("total", "totals", "grand total", "sum"):
            self.summary.notes.append(f"the last row is read as a node called {last!r}; if it is a sum, remove it")
        edges, table = source.read(ids, folder), source.table
        self._warn(edges.warnings)
        if not len(ids):
            raise DataError(f"{table.name} has no edges, and there is no table of nodes.")
        about = table.describe()
        roles = dict(zip(source.columns, ("source", "target", "weight"), strict=False))
        about["notes"] += [f"{role}: column {table.names[k]!r}" for k, role in roles.items()]
        if others := [repr(name) for k, name in enumerate(table.names) if k not in [*roles, *source.feature_columns]]:
            hint = "" if edges.weighted else "; --weight names a weight"
            hint += "" if source.feature_columns else "; --edge-features names features"
            about["notes"].append(f"left out: {', '.join(others[:10])}{hint}")
        self.summary.tables.append(about)
        return edges

    def _count(self, topology: Topology, edges: Edges, *, directed: bool) -> None:
        summary, indptr, indices = self.summary, topology.indptr, topology.indices
        degrees = np.diff(indptr)
        if directed:
            summary.duplicates = int.from_bytes(repeated_entries(indptr, indices).data, "little").bit_count()
            degrees = degrees + count_ids(indices, topology.num_nodes)
        else:
            loops = structure.tally(indptr, indices, np.empty(0, np.int32))[0] if edges.loops else 0
            summary.duplicates = len(edges) - (topology.num_edges + loops) // 2
        summary.directed, summary.isolated = directed, int(np.count_nonzero(degrees == 0))
        summary.self_loops, summary.edges_dropped, summary.unknown_example = edges.loops, edges.dropped, edges.example

    def _labels(self, nodes: NodeTable, num_nodes: int, decimal: str | None) -> Labels | None:
        if not (targets := _columns(nodes.table, self._options.label)):
            return None
        labels, notes = read_labels([nodes.cells(k) for k in targets], num_nodes, self._loading.task, decimal)
        nodes.reserved.update(targets)
        self.summary.used |= {nodes.names[k]: f"label ({labels.task})" for k in targets}
        gaps = len(nodes) - len(labels.labelled(np.arange(num_nodes)))
        if gaps == len(nodes) and not self._like:
            raise DataError(f"{nodes.table.name}: column {nodes.names[targets[0]]!r} holds no label.")
        if gaps:
            notes.append(f"{gaps:,} rows have no label: empty, or {', '.join(nodes.missing[:3])} and the like")
        self.summary.notes += notes
        return labels

    def _split(self, nodes: NodeTable | None, labels: Labels | None, names: NodeNames, num_nodes: int) -> Split | None:
        given, seed = self._loading.split, self._options.seed
        if nodes is not None:
            found = [k for k, name in enumerate(nodes.names) if folded(name) == folded(str(given or "split"))]
            if found and (given is not None or splits.is_split_column(nodes.cells(found[0]))):
                nodes.reserved.add(found[0])
                self.summary.used[nodes.names[found[0]]] = "split"
                return splits.from_column(nodes.cells(found[0]), np.arange(len(nodes)), num_nodes)
        if given is not None:
            return splits.from_files(given, names)
        if labels is None or not len(labels.labelled(np.arange(num_nodes))):
            return None
        by_class = ", by class" if labels.has_classes else ""
        self.summary.notes.append(f"the split is a random 60/20/20 one{by_class} (seed {seed})")
        return splits.stratified(labels, text_hashes(names.texts())[:, 0], seed)

    def _choose_columns(self, columns: features.Columns, is_training: np.ndarray) -> None:
        nodes, given = columns.nodes, self._options.features
        others = [k for k in range(len(nodes.names)) if k != nodes.id_column and k not in nodes.reserved]
        texts, columns.text_model = _columns(nodes.table, self._options.text or None), self._text_model
        text_options.check_columns(nodes, texts, self._like)
        if self._like:
            columns.encoders = {nodes.table.column(one.name): one for one in self._like if one.kind != "structure"}
        elif given is None:
            columns.fit([k for k in others if k not in texts], is_training, are_asked=False)
        elif self._array is None:
            asked = _columns(nodes.table, given or None)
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
        self,
        columns: features.Columns | None,
        topology: Topology,
        texts: pa.Array,
        is_training: np.ndarray,
        *,
        has_labels: bool,
    ) -> tuple[list[ColumnEncoder], Iterator[Rows]]:
        if columns is not None and columns.encoders:
            return list(columns.encoders.values()), columns.chunks(len(texts), show=not self._options.quiet)
        if self._array is not None:
            return [], features.array_chunks(self._array, len(texts))
        if self._like:
            encoder = self._like[0]
            if not isinstance(encoder, Encoder) or encoder.kind != "structure":
                raise OptionError(f"`like` has features from the column {encoder.name!r}. Give the table of nodes too.")
            raw = features.structure(topology, texts, with_positions=features.has_positions(encoder))
        else:
            raw = features.structure(topology, texts, with_positions=has_labels)
            encoder = features.fit_structure(raw, is_training)
        self.summary.notes.append(
            f"with no column to make features of, the nodes get {raw.shape[1]} from the graph's structure"
        )
        return [encoder], features.scaled_structure(raw, encoder)
