"""Imports each export of the small graph, and says what came of it.

python -m tests.tables.outcomes

prints the outcome of every form, and the count of each outcome.
"""

import tempfile
import warnings
from collections import Counter
from pathlib import Path

import scalegnn as sg
from tests.tables.exports import FORMS, export, is_of_nodes
from tests.tables.frames import labels_by_id, named_edges
from tests.tables.small_graph import IDS, edges_of, nodes_of

SAME, MESSAGE, MISREAD = "same graph", "message", "misread"


def outcome(form, kind, folder, **options):
    """The outcome, and the text of any error or warning. A wrong graph is a misread even if a warning came with it."""
    export(form, kind, path := folder / "table.csv")
    edges = [edge[:2] for edge in edges_of(kind)]
    tables = (edges, path) if is_of_nodes(form) else (path,)
    label = "group" if is_of_nodes(form) else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            graph = sg.datasets.from_tables(*tables, to=folder / "g", label=label, directed=True, quiet=True, **options)
        except sg.ScaleGNNError as error:
            return MESSAGE, str(error)
    is_same = named_edges(graph) == sorted(edges) and graph.num_nodes == len(IDS[kind])
    if label:
        is_same &= labels_by_id(graph) == {str(user): group for user, group in nodes_of(kind)}
    return SAME if is_same else MISREAD, " ".join(str(one.message) for one in caught)


def main():
    counts = Counter()
    for form in FORMS:
        for kind in IDS:
            with tempfile.TemporaryDirectory() as folder:
                found, text = outcome(form, kind, Path(folder))
            print(f"{form}, ids {kind}: {found}. {text.replace(folder, '')}")
            counts[found] += 1
    print(f"{len(FORMS)} forms under {len(IDS)} kinds of ids: {dict(counts)}")


if __name__ == "__main__":
    main()
