"""`scalegnn.sampling.reorder`."""

from pathlib import Path

from scalegnn.errors import OptionError
from scalegnn.files import PathLike
from scalegnn.partitioning.by_parts import write_by_parts
from scalegnn.public_graph import Graph, data_of


def reorder(graph: Graph, path: PathLike, *, parts: int, partitioner: str = "fast") -> Graph:
    """Store a graph with each part's nodes together, and return the stored graph.

    `Cluster` then uses these parts, and reads each from the disk in one piece. The nodes keep their numbers in splits,
    `predict`, `batch.seeds` and `to_pyg`. It takes the memory of partitioning, and a few arrays with one number for
    each node.

    Args:
        graph: a Graph that is not typed.
        path: the folder to write.
        parts: the number of parts.
        partitioner: "fast", or "metis", which needs pymetis.
    """
    if not isinstance(graph, Graph):
        raise OptionError(f"`reorder` takes a Graph, not a {type(graph).__name__}. Get one from scalegnn.load.")
    return Graph(write_by_parts(data_of(graph), Path(path).expanduser(), parts, partitioner))
