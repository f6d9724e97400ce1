"""From a table of edges and one of nodes to a stored graph, with an account of what was read."""

from dataclasses import replace

import numpy as np

from scalegnn.datasets.link_graphs import check_link_options, without_link_options
from scalegnn.datasets.tables.edge_import import EdgeImport
from scalegnn.datasets.tables.edges import Edges
from scalegnn.datasets.tables.graph_file import bipartite_tables, is_graph_file, read_graph_file
from scalegnn.datasets.tables.like import Like, read_like, read_typed_like
from scalegnn.datasets.tables.networks import is_network, tables_of
from scalegnn.datasets.tables.node_import import NodeImport
from scalegnn.datasets.tables.reading import says_bipartite
from scalegnn.datasets.tables.summary import Summary
from scalegnn.datasets.tables.table_links import TableLinks
from scalegnn.datasets.tables.typed_import import TypedImport
from scalegnn.errors import DataError, OptionError, RelationError
from scalegnn.graph.labels import Labels
from scalegnn.graph.links import SECTION
from scalegnn.graph.splits import Split
from scalegnn.graph.stored import GraphWriter
from scalegnn.graph.topology import Topology
from scalegnn.kernels import structure
from scalegnn.kernels.csr import count_ids
from scalegnn.kernels.priority import repeated_entries
from scalegnn.options import LINK, SourceOptions, TableOptions


def start_import(edges: object, nodes: object, options: TableOptions, loading: SourceOptions) -> "Import | TypedImport":
    """A YAML file makes a typed graph, and so do edges between two sets of nodes."""
    if not is_graph_file(edges):
        check_link_options(loading)
    else:
        if nodes is not None:
            raise OptionError(f"{edges} names its own tables of nodes. Leave out --nodes.")
        tables = read_graph_file(edges, options, loading)
        links = TableLinks(tables.whole.options, tables.whole.loading) if tables.whole.loading.task == LINK else None
        return TypedImport(tables, links)
    links = None
    if loading.task == LINK:
        links, options = TableLinks(options, loading), replace(options, label=None)
        loading = replace(without_link_options(loading), target=loading.target)
    if options.bipartite or says_bipartite(edges, options.encoding) or (options.like and read_typed_like(options.like)):
        if is_network(edges):
            raise OptionError("`bipartite` needs a table of edges with a column for each set of nodes, or a matrix.")
        return TypedImport(bipartite_tables(edges, nodes, options, loading), links)
    return Import(edges, nodes, options, loading, links)


class Import:
    """One import of a plain graph. `summary` is complete once `write` has returned."""

    def __init__(
        self,
        edges: object,
        nodes: object,
        options: TableOptions,
        loading: SourceOptions,
        links: TableLinks | None = None,
    ) -> None:
        self._links = links
        if loading.target is not None:
            raise RelationError("These tables have one type of node, so there is no `target` to choose. Leave it out.")
        if is_network(edges):
            loading = replace(loading, directed=loading.directed or edges.is_directed())
            table, attributes = tables_of(edges)
            if options.weight is None and "weight" in table.column_names and not table["weight"].null_count:
                options = replace(options, weight="weight")
            edges, nodes = table, attributes if nodes is None else nodes
        like = read_like(options.like) if options.like else Like([], [], None)
        self.summary = Summary()
        self._nodes = NodeImport(nodes, options, loading, like.encoders, self.summary)
        self._edges = EdgeImport(edges, options, loading, like, self.summary)
        if options.like and not like.encoders and not self._nodes.has_matrix:
            raise OptionError(f"The features of {options.like} were a matrix. Give the newer one as --features.")

    def write(self, writer: GraphWriter) -> tuple[Labels | None, list[Split]]:
        nodes, folder = self._nodes, writer.folder
        nodes.open(folder)  # each table helps to tell which columns of the other hold ids
        source = self._edges.open(nodes.ids, of_links=self._links.columns if self._links else None)
        nodes.settle_id_column(source.first_endpoints())
        if not len(nodes.ids) and source.declared is not None:
            nodes.ids.add(source.declared[0])
        nodes.list_ids(source.first_endpoints(), folder)
        edges = self._edges.read((nodes.ids, nodes.ids), folder)
        if not (count := len(nodes.ids)):
            raise DataError(f"{source.table.name} has no edges, and there is no table of nodes.")
        if links := self._links:
            links.read(self._edges, folder, is_bipartite=False)
        renamed = nodes.number(links.first_uses([0, 1], count) if links else None)
        pairs = links.divide((renamed, renamed), nodes.trained) if links else None
        width = self._edges.read_features(folder)
        with writer.edges(
            count, "keep" if source.directed else "symmetrise", weighted=edges.weighted, num_features=width
        ) as sorter:
            edges.add_to(sorter, (renamed, renamed), self._edges.features)
        self._count(topology := writer.written_topology(), edges, directed=source.directed)
        if pairs is None:
            return nodes.write(writer, topology, self._edges.encoding())
        writer.sections({SECTION: pairs.as_section()})
        nodes.write(writer, None, self._edges.encoding())  # features of the structure would tell of a step's own links
        if "features" not in writer.entry:
            writer.no_features(count)
        return None, []

    def _count(self, topology: Topology, edges: Edges, *, directed: bool) -> None:
        summary, indptr, indices = self.summary, topology.indptr, topology.indices
        degrees = np.diff(indptr)
        if directed:
            summary.duplicates = int.from_bytes(repeated_entries(indptr, indices).data, "little").bit_count()
            degrees = degrees + count_ids(indices, topology.num_nodes)
        else:
            loops = structure.tally(indptr, indices, np.empty(0, np.int32))[0] if edges.loops else 0
            summary.duplicates = len(edges) - (topology.num_edges + loops) // 2
        summary.isolated = int(np.count_nonzero(degrees == 0))
