"""From a table of edges and one of nodes to a stored graph, with an account of what was read."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from scalegnn.datasets.tables import features, splits
from scalegnn.datasets.tables.cells import MISSING
from scalegnn.datasets.tables.dialect import Expected, plain
from scalegnn.datasets.tables.edges import Edges, EdgeSource
from scalegnn.datasets.tables.encoders import Encoder, read_encoders
from scalegnn.datasets.tables.ids import Ids, counted_names, text_hashes
from scalegnn.datasets.tables.labels import read_labels
from scalegnn.datasets.tables.networks import is_network, tables_of
from scalegnn.datasets.tables.nodes import NodeTable, is_index
from scalegnn.datasets.tables.reading import Table
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.labels import Labels
from scalegnn.graph.names import NodeNames
from scalegnn.graph.splits import Split
from scalegnn.graph.stored import GraphWriter
from scalegnn.graph.topology import Topology
from scalegnn.kernels import structure
from scalegnn.kernels.csr import count_ids
from scalegnn.kernels.priority import repeated_entries
from scalegnn.options import SourceOptions, TableOptions
from scalegnn.progress import Progress
from scalegnn.public_graph import Graph, data_of

# Features that are wider than this, and mostly zero, are stored sparse.
_WIDE, _BAG_OF_WORDS = 256, 0.1


def _several(given: Any) -> list[Any]:
    return [] if given is None else given.split(",") if isinstance(given, str) else list(np.atleast_1d(given))


def encoding_of(place: Any) -> list[Encoder]:
    """That of a Graph, a stored graph or a run."""
    stored = data_of(place).encoding if isinstance(place, Graph) else None
    if isinstance(place, str | os.PathLike):
        for name, keys in (("config.json", ("graph",)), ("manifest.json", ("node_sets", "nodes"))):
            try:
                stored = json.loads((Path(place).expanduser() / name).read_bytes())
                for key in (*keys, "encoding"):
                    stored = stored[key]
                break
            except (OSError, KeyError, TypeError, ValueError):
                stored = None
    if not stored:
        raise OptionError(
            "`like` is a graph whose features were made from tables, or the folder of a run on one, and "
            f"{place} is not."
        )
    return read_encoders(stored, place)


class Import:
    """One import. `summary` is complete once `write` has returned."""

    def __init__(self, edges: Any, nodes: Any, options: TableOptions, loading: SourceOptions) -> None:
        self._directed = loading.directed
        if is_network(edges):
            self._directed |= edges.is_directed()
            edges, own = tables_of(edges)
            nodes, weights = (
                own if nodes is None else nodes,
                dict(zip(edges.column_names, edges.columns, strict=True)).get("weight"),
            )
            options = (
                replace(options, weight="weight")
                if options.weight is None and weights and not weights.null_count
                else options
            )
        self._edges, self._nodes, self._options, self._loading = edges, nodes, options, loading
        self._array, self._like = features.feature_array(options.features), options.like and encoding_of(options.like)
        self._show, self._ids = not options.quiet, Ids()
        self._table: NodeTable | None = None
        self._taken: set[int] = set()  # the columns of id, label and split
        self.summary: dict[str, Any] = {"tables": [], "used": {}, "left_out": {}, "notes": []}
        asked = [name for name in ("id", "label") if getattr(options, name) is not None]
        if nodes is None and (asked := asked + ["features"] * (options.features is not None and self._array is None)):
            raise OptionError(f"`{asked[0]}` names a column of the nodes. Give their table too, as --nodes.")
        if self._like and options.features is not None:
            raise OptionError("`like` decides the features. Leave out `features`.")

    def _expected(self, which: str, names: list[Any], **more: Any) -> Expected:
        options = self._options
        return Expected(
            names=[str(name) for name in names if name is not None and not str(name).isdecimal()],
            header=None if options.header is None else options.header in (which, "both"),
            separator=options.separator,
            encoding=options.encoding,
            **more,
        )

    def _columns(self, given: Any) -> list[int]:
        """A name may itself hold a comma."""
        assert self._table is not None
        table = self._table.table
        whole = isinstance(given, str) and plain(given) in map(plain, table.names)
        return [table.column(name) for name in ([given] if whole else _several(given))]

    def _read_nodes(self, folder: Path) -> None:
        options = self._options
        labels = [options.label] if len(_several(options.label)) == 1 else []
        table = Table(self._nodes, "the nodes", self._expected("nodes", [options.id, *labels]))
        named = [k for k, name in enumerate(table.names) if plain(name) == "id"] or [
            int(is_index(table.names[0]) and len(table.names) > 1)
        ]
        column = named[0] if options.id is None else table.column(options.id)
        if options.id is None and column == 1 and is_index(table.names[0]) and plain(table.names[1]) != "id":
            some = next(table.chunks([0]), None)  # an unnamed index holds the ids, unless it only counts the rows
            column, table.rows = (
                int(some is None or some.columns[0][:3].to_pylist() == ["0", "1", "2"][: len(some.numbers)]),
                0,
            )
        missing = MISSING if options.missing is None else _several(options.missing)
        self._table = NodeTable(table, column, missing, folder, show=self._show)
        self._table.number(self._ids)
        self.summary["tables"].append(table.describe())
        self.summary["used"][table.names[column]] = "id"
        if plain(last := self._ids.texts()[-1].as_py()).rstrip(":") in ("total", "totals", "grand total", "sum"):
            self.summary["notes"].append(f"the last row is read as a node called {last!r}; if it is a sum, remove it")

    def _read_edges(self, folder: Path) -> tuple[EdgeSource, Edges]:
        options, ids = self._options, self._ids
        named = [options.src, options.dst, options.weight]
        expected = self._expected("edges", named, columns=2, is_id=ids.has if len(ids) else None)
        source = EdgeSource(self._edges, options, expected, directed=self._directed)
        if not len(ids) and source.declared is not None:
            ids.add(source.declared)
        elif not len(ids) and self._array is not None:  # row i is then the node called i
            ids.add(counted_names(self._array.shape[0]))
            source.refuse_new_ids(
                f"has no row of features. Without a table of nodes, ids count from 0 to {len(ids) - 1}."
            )
        if self._array is not None and self._array.shape[0] != len(ids):
            raise DataError(f"The features have {self._array.shape[0]:,} rows, and there are {len(ids):,} nodes.")
        edges, table = source.read(ids, folder, show=self._show), source.table
        if not len(ids):
            raise DataError(f"{table.name} has no edges, and there is no table of nodes.")
        about = table.describe()
        roles = dict(zip(source.columns, ("source", "target", "weight"), strict=False))
        about["notes"] += [f"{role}: column {table.names[k]!r}" for k, role in roles.items()]
        if others := [repr(name) for k, name in enumerate(table.names) if k not in roles]:
            about["notes"].append(
                f"left out: {', '.join(others[:10])}" + "; --weight names a weight" * (len(roles) < 3)
            )
        self.summary["tables"].append(about)
        return source, edges

    def write(self, writer: GraphWriter) -> tuple[Labels | None, list[Split]]:
        if self._nodes is not None:
            self._read_nodes(writer.folder)
        (source, edges), ids = self._read_edges(writer.folder), self._ids
        listed = len(self._table) if self._table else len(ids)
        texts, renamed = ids.texts(), None
        if self._table is None and source.declared is None and (order := ids.numeric_order()) is not None:
            texts, renamed = texts.take(order), np.argsort(order).astype(np.int32)
        names = NodeNames.of(texts, are_integers=ids.are_integers)
        if gaps := [word for word, has in zip(MISSING, ids.has(list(MISSING)), strict=True) if has]:
            self.summary["notes"].append(f"{gaps[0]!r} is read as a node's id, and not as a gap")
        self._ids = ids = Ids()  # its table is not needed again
        edges.write(writer, len(texts), renamed, directed=source.directed)
        topology = writer.written_topology()
        self._count(topology, edges, len(texts) - listed, directed=source.directed)
        columns = features.Columns(self._table, self._options.decimal) if self._table else None
        labels, found = self._labels_and_split(columns, names)
        is_training = np.full(len(texts), not found)
        for split in found:
            is_training[split["train"]] = True
        encoders, chunks = self._features(columns, topology, texts, is_training, has_labels=labels is not None)
        first = next(chunks)
        if (
            writer.feature_format is None
            and first.shape[1] > _WIDE
            and np.count_nonzero(first) < _BAG_OF_WORDS * first.size
        ):
            writer.feature_format = "sparse"
        writer.features(itertools.chain([first], chunks))
        writer.names(names, {"columns": [vars(one) for one in encoders]} if encoders else None)
        return labels, found

    def _count(self, topology: Topology, edges: Edges, added: int, *, directed: bool) -> None:
        degrees = np.diff(topology.indptr)
        if directed:
            repeats = int.from_bytes(repeated_entries(topology.indptr, topology.indices).data, "little").bit_count()
            degrees = degrees + count_ids(topology.indices, topology.num_nodes)
        else:
            loops = structure.tally(topology.indptr, topology.indices, np.empty(0, np.int32))[0] if edges.loops else 0
            repeats = len(edges) - (topology.num_edges + loops) // 2
        self.summary |= {"directed": directed, "duplicates": repeats, "self_loops": edges.loops}
        self.summary |= {
            "isolated": int((degrees == 0).sum()),
            "unknown_endpoints": added,
            "edges_dropped": edges.dropped,
        }
        self.summary["unknown_example"] = edges.example

    def _labels_and_split(
        self, columns: features.Columns | None, names: NodeNames
    ) -> tuple[Labels | None, list[Split]]:
        table, given, count, used = self._table, self._loading.split, len(names.offsets) - 1, self.summary["used"]
        labels, column = None, None
        if table is not None and columns is not None:
            self._taken = {table.id_column, *(targets := self._columns(self._options.label))}
            columns.settle_decimal([k for k in range(len(table.table.names)) if k != table.id_column])
            if targets:
                labels, notes = read_labels(
                    [table.cells(k) for k in targets], count, self._loading.task, columns.decimal
                )
                used |= {table.table.names[k]: f"label ({labels.task})" for k in targets}
                gaps = len(table) - len(labels.labelled(np.arange(count)))
                if gaps == len(table) and not self._like:
                    raise DataError(f"{table.table.name}: column {table.table.names[targets[0]]!r} holds no label.")
                words = [f"{gaps:,} rows have no label: empty, or {', '.join(table.missing[:3])} and the like"] * bool(
                    gaps
                )
                self.summary["notes"] += notes + words
            found = [k for k, name in enumerate(table.table.names) if plain(name) == plain(str(given or "split"))]
            if found and (given is not None or splits.names_parts(table.cells(found[0]))):
                column = found[0]
        if table is not None and column is not None:
            self._taken.add(column)
            used[table.table.names[column]] = "split"
            return labels, [splits.from_column(table.cells(column), np.arange(len(table)), count)]
        if given is not None:
            return labels, [splits.from_files(given, names)]
        if labels is None or not len(labels.labelled(np.arange(count))):
            return labels, []
        self.summary["notes"].append(
            f"the split is a random 60/20/20 one{', by class' * labels.has_classes} (seed {self._options.seed})"
        )
        return labels, [splits.stratified(labels, text_hashes(names.texts())[:, 0], self._options.seed)]

    def _features(
        self,
        columns: features.Columns | None,
        topology: Topology,
        texts: Any,
        is_training: np.ndarray,
        *,
        has_labels: bool,
    ) -> tuple[list[Encoder], Iterator[np.ndarray]]:
        like, table = self._like, self._table
        made = like[0] if like and like[0].kind == "structure" else None
        if table is not None and columns is not None:
            others = [k for k in range(len(table.table.names)) if k not in self._taken]
            if like and not made:
                columns.reuse(like)
            elif self._array is None and not made:
                asked = self._columns(self._options.features or None)
                if clash := set(asked) & self._taken - {table.id_column}:
                    raise OptionError(
                        f"Column {table.table.names[clash.pop()]!r} is the label or the split, so it cannot be a "
                        "feature."
                    )
                columns.fit(
                    asked if self._options.features is not None else others,
                    is_training,
                    are_asked=self._options.features is not None,
                )
            self.summary["used"] |= {
                one.name: one.kind + f" ({one.width})" * (one.width > 1) for one in columns.encoders.values()
            }
            unasked = {
                table.table.names[k]: "it was not asked for"
                for k in others
                if k not in columns.encoders and table.table.names[k]
            }
            self.summary["left_out"] = unasked | columns.left_out
            if columns.encoders:
                return list(columns.encoders.values()), self._shown(columns, len(texts))
        if self._array is not None:
            return [], features.array_chunks(self._array, len(texts))
        if like and not made:
            raise OptionError(f"`like` has features from the column {like[0].name!r}. Give the table of nodes too.")
        raw = features.structure(topology, texts, with_places=features.has_places(made) if made else has_labels)
        self.summary["notes"].append(
            f"with no column to make features of, the nodes get {raw.shape[1]} from the graph's structure"
        )
        encoder, chunks = features.scaled_structure(raw, is_training, made)
        return [encoder], chunks

    def _shown(self, columns: features.Columns, count: int) -> Iterator[np.ndarray]:
        with Progress("Encoding features", count, unit="node", show=self._show) as progress:
            yield from columns.chunks(count, progress.advance)


def summary_lines(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for table in summary["tables"]:
        files = f" in {table['files']:,} files" * (table["files"] > 1)
        yield "read", "; ".join([f"{table['name']}: {table['rows']:,} rows{files}", *table["notes"]])
    for title, columns in (("columns used", summary["used"]), ("left out", summary["left_out"])):
        shown = [f"{name!r}: {what}" for name, what in itertools.islice(columns.items(), 20)]
        if shown:
            yield title, "; ".join(shown) + f"; and {len(columns) - 20:,} more" * (len(columns) > 20)
    fate = "kept" if summary["directed"] else "merged with the same edge either way round, keeping the largest weight"
    yield "duplicates", f"{summary['duplicates']:,}" + f", {fate}" * bool(summary["duplicates"])
    yield "self-loops", f"{summary['self_loops']:,}"
    yield "isolated nodes", f"{summary['isolated']:,}"
    unknown = (
        f"{summary['edges_dropped']:,} edges dropped"
        if summary["edges_dropped"]
        else f"{summary['unknown_endpoints']:,}"
    )
    added = ", added as nodes with no label" * bool(summary["unknown_endpoints"])
    yield (
        "unknown endpoints",
        unknown + added + f", such as {summary['unknown_example']}" * bool(summary["unknown_example"]),
    )
    yield from (("note", re.sub(r"\s+", " ", note)) for note in summary["notes"])
