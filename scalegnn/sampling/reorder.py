"""`scalegnn.sampling.reorder`."""

from pathlib import Path

from scalegnn.errors import OptionError
from scalegnn.files import PathLike
from scalegnn.partitioning.by_parts import write_by_parts
from scalegnn.public_graph import Graph, data_of


def reorder(graph: Graph, path: PathLike, *, parts: int, partitioner: str = "fast") -> Graph:
    """Store `graph` at `path` with each part's nodes together, and return it mapped.

    Node ids stay as they were: in splits, `predict`, `batch.seeds` and `to_pyg`. `Cluster` uses these parts.
    Memory is that of partitioning, plus a few arrays of one number a node.
    """
    if not isinstance(graph, Graph):
        raise OptionError(f"`reorder` takes a Graph, not a {type(graph).__name__}. Get one from scalegnn.load.")
    return Graph(write_by_parts(data_of(graph), Path(path).expanduser(), parts, partitioner))
