"""One small graph, as other programs export it, gives that graph or a message that names the cause."""

import re

import pytest

from tests.tables.exports import FORMS
from tests.tables.outcomes import MESSAGE, SAME, outcome
from tests.tables.small_graph import IDS

# The forms that are refused, by the cause that the message must name. Every other form must give the graph.
REFUSED = {
    "row.names=FALSE": "write.table of an adjacency matrix",
    "adjacency matrix": "adjacency matrix|crosstab|to_pandas_adjacency",
    "edge_index": "edge_index|transpose",
    "adjacency list": "adjlist",
    "JSON": "json|adjacency_data",
    "HTML": "html",
    "Feather": "feather",
    "NumPy array": "NumPy: save$",
    "GraphML": "graphml",
    "GEXF": "gexf",
    "GML": "write_gml",
    "Pajek": "pajek",
    "GDF": "GDF",
    "Graphviz": "DOT",
    "is a dict": "write_edgelist$",
    "table with borders": "(Polars|DuckDB): printed|with borders|show|Markdown",
    "one value a line": "expanded",
    "as Python prints": "(NumPy|NetworkX): printed|rows as values|saveAsTextFile",
    "line of sizes": "DIMACS",
    "a number for each row": (
        "to_csv without a header|reset_index, other names|with a key|without column names|other names and no quotes"
    ),
    "holds fractions": "sources as index",
    "look like them": "whole database",
    "named like a relation": "from the browser",
    "same in every row": "SIF",
}
# With ids of one kind, these can be read in two ways.
UNCLEAR = {
    ("pandas: nodes to_csv of reordered rows", "from 0"): "--id user",
    ("pandas: nodes to_parquet of reordered rows", "from 0"): "--id user",
    ("R: nodes write.csv of reordered rows", "from 1"): "--id user",
    ("R: write.table with other names and no quotes", "words"): "row.names=FALSE",
    ("Neo4j: a query from the browser", "words"): "--header",
    ("Cytoscape: SIF", "words"): "more ids in common",
    ("Neo4j: cypher-shell", "words"): "--header",
}


def cause_of(form, kind):
    causes = (cause for cause, forms in REFUSED.items() if re.search(forms, form))
    return UNCLEAR.get((form, kind)) or next(causes, None)


@pytest.mark.parametrize("form", FORMS)
def test_an_export_gives_the_graph_or_names_the_cause(form, tmp_path):
    for kind in IDS:
        found, text = outcome(form, kind, tmp_path)
        cause = cause_of(form, kind)
        assert found == (MESSAGE if cause else SAME), (kind, text)
        assert (cause or "") in text, kind
        # Where the message proposes columns, one of its proposals gives the graph.
        proposals = [{"src": a, "dst": b} for a, b in re.findall(r"--src (\w+) --dst (\w+),", text)]
        proposals += [{"id": "user"}] if "--id user" in text else []
        if proposals and "whole database" not in form:  # that also has rows for the nodes
            assert outcome(form, kind, tmp_path, **proposals[0])[0] == SAME, kind
