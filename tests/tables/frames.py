import io
import json
import os
from contextlib import redirect_stdout

import scalegnn as sg
from scalegnn.cli.app import app
from tests.graphs import edge_list

FUZZ_ROUNDS = int(os.environ.get("SCALEGNN_FUZZ_ROUNDS", 100))


def command(*words):
    with redirect_stdout(io.StringIO()) as printed:  # before click 8.2, CliRunner mixes the messages in
        app([*map(str, words), "--json"], standalone_mode=False)
    return json.loads(printed.getvalue())


def imported(folder, edges, nodes=None, *, name="graph", **options):
    paths = []
    for title, content in (("edges", edges), ("nodes", nodes)):
        if content is not None:
            paths.append(folder / f"{title}.csv")
            paths[-1].write_bytes(content.encode() if isinstance(content, str) else content)
    return sg.datasets.from_tables(*paths, to=folder / name, **{"quiet": True} | options)


def named_edges(graph):
    ids = graph.node_ids.tolist()
    ids = list(map(int, ids)) if all(str(one).isdigit() and str(int(one)) == str(one) for one in ids) else ids
    return sorted((ids[a], ids[b], *rest) for a, b, *rest in edge_list(graph.to_pyg()))


def labels_by_id(graph):
    classes = zip(graph.node_ids.tolist(), graph.to_pyg().y.tolist(), strict=True)
    return {str(node): graph.class_names[k] for node, k in classes if k >= 0}
