"""A table that lists pairs of a graph's nodes by the user's ids."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from scalegnn.datasets.tables import endpoints
from scalegnn.datasets.tables.cells import Cells
from scalegnn.datasets.tables.column_names import folded, named_pairs, role
from scalegnn.datasets.tables.dialect import Expected
from scalegnn.datasets.tables.ids import counted_names, nodes_of
from scalegnn.datasets.tables.reading import Table, place_of_row
from scalegnn.datasets.tables.sample import Sample
from scalegnn.errors import DataError
from scalegnn.graph.link_edges import LinkEdges
from scalegnn.graph.names import NodeNames
from scalegnn.progress import say


def _named_columns(names: Sequence[str], node_types: Sequence[str]) -> list[int] | None:
    """Those of the sources and the targets, if their names say so. The type user is also found as user_id."""
    for simplified in (folded, role):
        header, wanted = list(map(simplified, names)), list(map(simplified, node_types))
        if len(set(wanted)) == 2 and all(name in header for name in wanted):
            return [header.index(name) for name in wanted]
    pairs = named_pairs(names)
    return list(pairs[0]) if len(pairs) == 1 else None


def read_pairs(source: object, edges: LinkEdges) -> np.ndarray:
    """Int64 [2, P]. The columns are those named after the two node types, or are found as a table of edges' are."""
    nodes = [edges.graph.node_sets[node_type] for node_type in edges.node_types]
    names = [one.names or NodeNames.of(counted_names(len(one)), are_integers=True) for one in nodes]

    def is_id(cells: list[str]) -> list[bool]:
        texts = [pa.array(cells, pa.string()), pa.array([cell.removeprefix("'") for cell in cells], pa.string())]
        return np.any([one.find(written) >= 0 for one in names for written in texts], axis=0).tolist()

    types = edges.node_types if edges.is_bipartite else ()
    table = Table(source, "the pairs", Expected(columns=2, likely_names=types, is_id=is_id))
    if (columns := _named_columns(table.names, types)) is None:
        columns = endpoints.choose_endpoints(Sample(table), [None, None], [], directed=True, is_node=is_id)[0]
    say(f"{table.name}: sources are in column {table.names[columns[0]]!r}, and targets in {table.names[columns[1]]!r}.")
    if not (chunks := list(table.chunks(columns))):
        raise DataError(f"{table.name} lists no pair.")
    sides = (pa.concat_arrays([chunk.columns[k] for chunk in chunks]) for k in (0, 1))
    cells = (Cells(side, table.names[k], partial(place_of_row, chunks)) for side, k in zip(sides, columns, strict=True))
    return np.stack(list(map(nodes_of, cells, names)))
