"""The bytes that each representation takes."""

from scalegnn.checks import whole_number
from scalegnn.errors import BudgetError, OptionError
from scalegnn.hardware.memory import available_bytes
from scalegnn.options import REPRESENTATIONS
from scalegnn.progress import format_bytes
from scalegnn.public_graph import Graph, data_of

# Asking the system what is free takes longer than allocating less than this.
_ALWAYS_FITS = 1 << 24


def held_bytes(name: str, rows: int, columns: int, entries: int, *, weighted: bool) -> int:
    index = 4 if max(columns, entries) < 2**31 else 8
    weight = 4 if weighted else 0
    return {
        "dense": 4 * rows * columns,
        "coo": (16 + weight) * entries,
        "torch-coo": 20 * entries,
        "csr": index * (rows + 1) + (index + 4) * entries,
        "scipy": index * (rows + 1) + (index + 4) * entries,
        "sparse-tensor": 8 * (rows + 1) + (8 + weight) * entries,
    }[name]


def message_bytes(name: str, entries: int, width: int) -> int:
    """COO gathers a row for each edge, and scales it into a second one."""
    return 2 * 4 * entries * width if name == "coo" else 0


def footprint(graph: Graph, *, width: int = 256) -> dict[str, dict[str, int]]:
    """Work out the bytes that the whole graph would take in each representation. Nothing is allocated.

    Args:
        graph: a Graph.
        width: the width of a hidden layer.

    Returns:
        For each representation, a dict of two sizes. "edges" is the size of what `convert` returns, though CSR takes
            less if edges repeat. "messages" is what one layer of that width adds at its peak in training.
    """
    if not isinstance(graph, Graph):
        raise OptionError(f"`footprint` takes a Graph, not a {type(graph).__name__}. Get one from scalegnn.load.")
    nodes, edges, weighted = graph.num_nodes, graph.num_edges, data_of(graph).topology.weights is not None
    return {
        name: {
            "edges": held_bytes(name, nodes, nodes, edges, weighted=weighted),
            "messages": message_bytes(name, edges, whole_number("width", width, 1)),
        }
        for name in REPRESENTATIONS
    }


def check_fits(name: str, needed: int, in_csr: int, free: int | None = None) -> None:
    if free is None and needed < _ALWAYS_FITS:
        return
    if needed > (free := available_bytes() if free is None else free):
        advice = "Use smaller batches." if name == "csr" else f"The csr representation takes {format_bytes(in_csr)}."
        raise BudgetError(
            f"The {name} representation needs {format_bytes(needed)} here, and {format_bytes(max(free, 0))} is "
            f"free. {advice}"
        )
