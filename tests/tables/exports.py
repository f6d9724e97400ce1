"""The small graph as other programs export it.

pandas, Polars, NumPy and NetworkX write their files during the test. Those of R, psql, DuckDB and Spark were
recorded by record_exports.py. The others are written here, after their documented formats.
"""

import json

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl

from tests.tables.record_exports import RECORDED
from tests.tables.small_graph import IDS, edges_of, nodes_of


class Tables:
    def __init__(self, kind):
        self.edges = pd.DataFrame(edges_of(kind), columns=["source", "target", "weight"])
        self.nodes = pd.DataFrame(nodes_of(kind), columns=["user", "group"])
        self.pairs = self.edges[["source", "target"]]
        self.array = np.array([edge[:2] for edge in edges_of(kind)])
        self.unnamed = self.edges.set_axis(range(3), axis=1)
        self.friends = self.pairs.set_axis(["user", "friend"], axis=1)
        self.polars, self.polars_nodes = (pl.DataFrame(one.to_dict("list")) for one in (self.edges, self.nodes))
        self.network = nx.DiGraph()
        self.network.add_nodes_from(IDS[kind])
        self.network.add_weighted_edges_from(edges_of(kind))


def binary(write):
    def into(tables, path):
        with open(path, "wb") as file:
            write(tables, file)

    return into


# A form called "nodes ..." is of the nodes. Each function takes the Tables and the path to write.
LIVE = {
    "pandas: to_csv": lambda t, f: t.edges.to_csv(f),
    "pandas: to_csv without an index": lambda t, f: t.edges.to_csv(f, index=False),
    "pandas: to_csv without a header": lambda t, f: t.edges.to_csv(f, header=False),
    "pandas: to_csv with neither": lambda t, f: t.edges.to_csv(f, header=False, index=False),
    "pandas: to_csv, read and written again": lambda t, f: (t.friends.to_csv(f), pd.read_csv(f).to_csv(f)),
    "pandas: to_csv after reset_index": lambda t, f: t.edges.reset_index().to_csv(f, index=False),
    "pandas: to_csv after reset_index, other names": lambda t, f: t.friends.reset_index().to_csv(f, index=False),
    "pandas: to_csv of reordered rows": lambda t, f: t.edges.sort_values("weight").to_csv(f),
    "pandas: to_csv of unnamed columns": lambda t, f: t.unnamed.to_csv(f),
    "pandas: to_csv of unnamed columns without an index": lambda t, f: t.unnamed.to_csv(f, index=False),
    "pandas: to_csv of unnamed columns, joined": lambda t, f: (
        t.unnamed[:4].to_csv(f),
        t.unnamed[4:].to_csv(f, mode="a"),
    ),
    "pandas: to_csv with the weight first": lambda t, f: t.edges.iloc[:, [2, 0, 1]].to_csv(f, index=False),
    "pandas: to_csv with the target first": lambda t, f: t.edges.iloc[:, [1, 0, 2]].to_csv(f, index=False),
    "pandas: to_csv with the sources as index": lambda t, f: t.edges.set_index("source").rename_axis(None).to_csv(f),
    "pandas: to_csv of groups": lambda t, f: t.edges.groupby(["source", "target"]).size().to_csv(f),
    "pandas: to_csv for Europe": lambda t, f: t.edges.to_csv(f, sep=";", decimal=",", encoding="utf-8-sig"),
    "pandas: to_csv, packed": lambda t, f: t.edges.to_csv(f, sep="\t", compression="gzip"),
    "pandas: to_csv of a crosstab": lambda t, f: pd.crosstab(t.edges["source"], t.edges["target"]).to_csv(f),
    "pandas: to_csv of an edge_index": lambda t, f: pd.DataFrame(t.array.T).to_csv(f),
    "pandas: to_csv of an edge_index without an index": lambda t, f: pd.DataFrame(t.array.T).to_csv(f, index=False),
    "pandas: to_csv of the transpose": lambda t, f: t.pairs.T.to_csv(f),
    "pandas: to_string": lambda t, f: t.edges.to_string(f),
    "pandas: to_json": lambda t, f: t.edges.to_json(f),
    "pandas: to_json of lines": lambda t, f: t.edges.to_json(f, orient="records", lines=True),
    "pandas: to_json of values": lambda t, f: t.pairs.to_json(f, orient="values"),
    "pandas: to_html": lambda t, f: t.edges.to_html(f),
    "pandas: to_parquet": lambda t, f: t.edges.sort_values("weight").to_parquet(f),
    "pandas: to_feather": lambda t, f: t.edges.to_feather(f),
    "pandas: nodes to_csv": lambda t, f: t.nodes.to_csv(f),
    "pandas: nodes to_csv of reordered rows": lambda t, f: t.nodes.sort_values("group").to_csv(f),
    "pandas: nodes to_csv after reset_index": lambda t, f: t.nodes.reset_index().to_csv(f),
    "pandas: nodes to_csv with the ids as index": lambda t, f: t.nodes.set_index("user").to_csv(f),
    "pandas: nodes to_csv with the ids as unnamed index": lambda t, f: (
        t.nodes.set_index("user").sort_index().rename_axis(None).assign(age=range(30, 36)).iloc[:, ::-1].to_csv(f)
    ),
    "pandas: nodes to_parquet of reordered rows": lambda t, f: t.nodes.sort_values("group").to_parquet(f),
    "Polars: write_csv": lambda t, f: t.polars.write_csv(f),
    "Polars: write_csv without a header": lambda t, f: t.polars.write_csv(f, include_header=False),
    "Polars: write_csv with a row index": lambda t, f: t.polars.with_row_index().write_csv(f),
    "Polars: write_csv of unnamed columns": lambda t, f: pl.DataFrame(t.array.tolist(), orient="row").write_csv(f),
    "Polars: write_parquet with a row index": lambda t, f: t.polars.with_row_index(offset=1).write_parquet(f),
    "Polars: write_ndjson": lambda t, f: t.polars.write_ndjson(f),
    "Polars: printed": lambda t, f: f.write_text(str(t.polars), encoding="utf-8"),
    "Polars: nodes write_csv with a row index": lambda t, f: t.polars_nodes.with_row_index().write_csv(f),
    "NumPy: savetxt": lambda t, f: np.savetxt(f, t.array, **({"fmt": "%s"} if t.array.dtype.kind == "U" else {})),
    "NumPy: savetxt with a header": lambda t, f: np.savetxt(f, t.array, "%s", ",", header="src,dst"),
    "NumPy: savetxt of an edge_index": lambda t, f: np.savetxt(f, t.array.T, "%s", ","),
    "NumPy: savetxt of an adjacency matrix": lambda t, f: np.savetxt(f, nx.to_numpy_array(t.network)),
    "NumPy: printed": lambda t, f: f.write_text(str(t.array)),
    "NumPy: save": binary(lambda t, f: np.save(f, t.array)),
    "NetworkX: write_edgelist": lambda t, f: nx.write_edgelist(t.network, f),
    "NetworkX: write_edgelist with commas": lambda t, f: nx.write_edgelist(t.network, f, delimiter=","),
    "NetworkX: write_edgelist without data": lambda t, f: nx.write_edgelist(t.network, f, data=False),
    "NetworkX: write_weighted_edgelist": lambda t, f: nx.write_weighted_edgelist(t.network, f),
    "NetworkX: write_adjlist": lambda t, f: nx.write_adjlist(t.network, f),
    "NetworkX: write_multiline_adjlist": lambda t, f: nx.write_multiline_adjlist(t.network, f),
    "NetworkX: write_graphml": lambda t, f: nx.write_graphml(t.network, f),
    "NetworkX: write_gexf": lambda t, f: nx.write_gexf(t.network, f),
    "NetworkX: write_gml": lambda t, f: nx.write_gml(t.network, f),
    "NetworkX: write_pajek": lambda t, f: nx.write_pajek(t.network, f),
    "NetworkX: adjacency_data": lambda t, f: f.write_text(json.dumps(nx.adjacency_data(t.network), indent=1)),
    "NetworkX: to_pandas_adjacency": lambda t, f: nx.to_pandas_adjacency(t.network).to_csv(f),
    "NetworkX: printed edges": lambda t, f: f.write_text("".join(f"{edge}\n" for edge in t.network.edges)),
    "NetworkX: printed list of edges": lambda t, f: f.write_text(str(t.network.edges)),
}

# The text before the rows, a row, and the text after. A row has the source, target and weight, and its number from 1.
DOCUMENTED = {
    "Spark: saveAsTextFile of GraphX edges": ("", "Edge({0},{1},{2})\n", ""),
    "Neo4j: the header of neo4j-admin": (":START_ID,weight:float,:END_ID,:TYPE\n", "{0},{2},{1},KNOWS\n", ""),
    "Neo4j: the same with id spaces": (":START_ID(User),:TYPE,:END_ID(User)\n", "{0},KNOWS,{1}\n", ""),
    "Neo4j: APOC's relationships": ('"_start","_end","_type"\n', '"{0}","{1}","KNOWS"\n', ""),
    "Neo4j: APOC's whole database": (
        '"_id","_labels","_start","_end","_type"\n"0",":User",,,\n',
        ',,"{0}","{1}","KNOWS"\n',
        "",
    ),
    "Neo4j: a query from the browser": ("\ufeffa.name,type(r),b.name\n", "{0},KNOWS,{1}\n", ""),
    "Neo4j: cypher-shell": ("a.id, b.id\n", '"{0}", "{1}"\n', ""),
    "Neo4j: nodes for neo4j-admin": ("userId:ID,group,:LABEL\n", "{0},{1},User\n", ""),
    "Gephi: edge table": ("Source,Target,Type,Id,Label,timeset,Weight\n", "{0},{1},Directed,{3},,,{2}\n", ""),
    "Gephi: edge table with the id first": ("Id;Source;Target;Weight\n", "{3};{0};{1};{2}\n", ""),
    "Gephi: GDF": ("nodedef> name VARCHAR\nalone\nedgedef> node1,node2,weight DOUBLE\n", "{0},{1},{2}\n", ""),
    "Gephi: nodes table": ("Id,Label,timeset,group\n", "{0},{0},,{1}\n", ""),
    "SNAP: edge list": ("# Directed graph\n# Nodes: 6 Edges: 8\n# FromNodeId\tToNodeId\n", "{0}\t{1}\r\n", ""),
    "SNAP: temporal": ("", "{0} {1} 108204096{3}\n", ""),
    "SNAP: signed": ("", "{0},{1},-1,128924191{3}.72836\n", ""),
    "SNAP: MUSAE": ("id_1,id_2\n", "{0},{1}\n", ""),
    "KONECT: unweighted": ("% asym unweighted\n% 8 6 6\n", "{0} {1} \n", ""),
    "KONECT: weighted": ("% asym posweighted\n", "{0}\t{1}\t{2}\n", ""),
    "Cytoscape: SIF": ("", "{0}\tpp\t{1}\n", ""),
    "RDF: triples under a header": ("subject,predicate,object\n", "{0},knows,{1}\n", ""),
    "DIMACS: edges": ("p edge 6 8\n", "e {0} {1}\n", ""),
    "Graphviz: DOT": ("digraph G {\n", "  {0} -> {1};\n", "}\n"),
    "Markdown: table": ("| from | to |\n|:---|---:|\n", "| {0} | {1} |\n", ""),
    "SQL Server: sqlcmd": ("src dst\n--- ---\n", "{0} {1}\n", "\n(8 rows affected)\n"),
}
_RECORDED = json.loads(RECORDED.read_text(encoding="utf-8"))
FORMS = [*LIVE, *_RECORDED, *DOCUMENTED]


def is_of_nodes(form):
    return ": nodes " in form


def export(form, kind, path):
    if form in LIVE:
        LIVE[form](Tables(kind), path)
    elif form in DOCUMENTED:
        before, row, after = DOCUMENTED[form]
        rows = nodes_of(kind) if is_of_nodes(form) else edges_of(kind)
        path.write_bytes((before + "".join(row.format(*one, k) for k, one in enumerate(rows, 1)) + after).encode())
    else:
        path.write_bytes(_RECORDED[form][kind].encode())
