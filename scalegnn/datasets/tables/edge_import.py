"""One table of edges in an import: its endpoints, weights and features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from scalegnn.datasets.tables.column_options import columns_named, expected_of, missing_of, several
from scalegnn.datasets.tables.edge_columns import EdgeColumns
from scalegnn.datasets.tables.edges import Edges, EdgeSource
from scalegnn.datasets.tables.ids import Ids
from scalegnn.datasets.tables.like import Like
from scalegnn.datasets.tables.nodes import NodeTable
from scalegnn.datasets.tables.summary import Summary
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject
from scalegnn.options import SourceOptions, TableOptions


class EdgeImport:
    """Call `open`, `read` and `read_features`, in that order."""

    def __init__(
        self, table: object, options: TableOptions, loading: SourceOptions, like: Like, summary: Summary
    ) -> None:
        self._is_weight_from_like = options.weight is None and like.edges is not None and like.edges.weighted
        with_weight, loading = like.applied(options, loading)
        self._options = options if hasattr(table, "tocoo") else with_weight  # a matrix's values are its weights
        self._table, self._directed, self._like, self.summary = table, loading.directed, like.edge_encoders, summary
        if self._like and options.edge_features is not None:
            raise OptionError("`like` decides the edge features. Leave out `edge_features`.")
        self.features: EdgeColumns | None = None

    def open(
        self, ids: Ids | None, types: Sequence[str] = (), of_links: Mapping[str, str | int] | None = None
    ) -> EdgeSource:
        """Find the endpoints' columns, with the help of any known `ids`. A typed graph passes None, and its `types`.

        `of_links` names the columns that a link task reads.
        """
        options = self._options
        named = [one.name for one in self._like] or options.edge_features
        others = [options.weight, *several(named), *(of_links or {}).values()]
        expected = expected_of(options, "edges", [options.src, options.dst, *others], types)
        expected = replace(expected, columns=2, is_id=ids.has if ids else None)
        features_of = (lambda table: list(dict.fromkeys(columns_named(table, named)))) if several(named) else None
        reason = "`like` has weighted edges, and so these need weights too. Name their column with --weight."
        try:
            source = EdgeSource(
                self._table,
                options,
                expected,
                features_of,
                directed=self._directed,
                is_typed=ids is None,
                of_links=of_links,
            )
        except OptionError as error:
            raise OptionError(f"{error} {reason}") if self._is_weight_from_like else error from None
        if self._is_weight_from_like and not source.settings().weighted:
            raise OptionError(reason)
        self.summary.warn(source.warnings)
        self.source = source
        return source

    def read(self, ids: tuple[Ids, Ids], folder: Path) -> Edges:
        """`ids` are those of the sources and of the targets. They are one and the same in a plain graph."""
        source, table, summary = self.source, self.source.table, self.summary
        self.edges = edges = source.read(ids, folder)
        summary.warn(edges.warnings)
        about = table.describe()
        roles = dict(zip(source.columns, ("source", "target", "weight"), strict=False))
        roles |= {column: role for role, column in source.link_columns.items() if column not in roles}
        about["notes"] += [f"{role}: column {table.names[k]!r}" for k, role in roles.items()]
        if others := [repr(name) for k, name in enumerate(table.names) if k not in [*roles, *source.feature_columns]]:
            hint = "" if edges.weighted else "; --weight names a weight"
            hint += "" if source.feature_columns else "; --edge-features names features"
            about["notes"].append(f"left out: {', '.join(others[:10])}{hint}")
        summary.tables.append(about)
        sources, targets = ids[0].texts(), ids[1].texts()
        for a, b, weight in edges.first:
            summary.first_edges.append({"source": sources[a].as_py(), "target": targets[b].as_py(), "weight": weight})
        summary.directed, summary.self_loops = source.directed, edges.loops if ids[0] is ids[1] else 0
        summary.edges_dropped, summary.unknown_example = edges.dropped, edges.example
        return edges

    def read_features(self, folder: Path) -> int:
        """Returns their width."""
        source, options = self.source, self._options
        if not source.feature_columns:
            return 0
        wanted = [*source.columns[:2], *source.feature_columns]  # with the endpoints, the same rows are passed over
        table = NodeTable(source.table, 0, missing_of(options), folder, show=not options.quiet, columns=wanted)
        self.features = EdgeColumns(table, options.decimal, self._like, self.edges.used_rows(len(table)))
        for one in self.features.encoders:
            self.summary.edge_features[one.name] = f"{one.kind} ({one.width})" if one.width > 1 else one.kind
        return self.features.width

    def encoding(self) -> JsonObject:
        """How the edges were read, so that a newer table can be read alike."""
        columns = {} if self.features is None else {"edge_columns": [vars(one) for one in self.features.encoders]}
        return {"edges": vars(self.source.settings()), **columns}
