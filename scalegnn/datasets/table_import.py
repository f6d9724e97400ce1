"""`scalegnn.datasets.from_tables`."""

import os
import shutil
import tempfile
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import xxhash

from scalegnn.datasets.tables.summary import Summary
from scalegnn.errors import OptionError
from scalegnn.files import PathLike, locked, spill_folder
from scalegnn.graph.data import GraphData
from scalegnn.graph.stored import MANIFEST, graph_writer
from scalegnn.options import SourceOptions, TableOptions, documented, from_keywords
from scalegnn.progress import say
from scalegnn.public_graph import Graph
from scalegnn.urls import is_url

_LOADING = ("split", "directed", "task", "target", "time", "holdout", "feature_format")


def import_tables(
    edges: object, nodes: object, options: TableOptions, loading: SourceOptions, to: Path | None
) -> tuple[GraphData, Summary]:
    """The graph, and the summary of its import. Without `to` it is kept in the cache, under a hash of its content."""
    from scalegnn.datasets.tables.importing import start_import

    job = start_import(edges, nodes, options, loading)
    name = Path(edges).name if isinstance(edges, str | os.PathLike) else type(edges).__name__
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        with graph_writer(path := to or Path(scratch, "graph"), name, loading.feature_format) as writer:
            writer.finish(*job.write(writer))
        if to is None:
            key = xxhash.xxh3_128_hexdigest((path / MANIFEST).read_bytes())
            with locked(kept := spill_folder() / "graphs" / f"tables-{key}"):
                path = kept if kept.exists() else Path(shutil.move(path, kept))
    return GraphData.open(path), job.summary


def from_tables(edges: object, nodes: object = None, *, to: PathLike | None = None, **options: Any) -> Graph:
    """Make a graph from a table of edges, and perhaps a table of nodes.

    The edges are written to disk piece by piece, and the graph is mapped. So private memory is about 60 bytes for
    each node, plus the text of the ids, whatever the number of edges. Only a link task holds its edges in memory.

    Args:
        edges: a CSV, TSV, edge-list, Parquet or Matrix Market file, packed or not; a folder, pattern or list of such
            files; a pandas, Polars or Arrow table; a NetworkX graph; or a SciPy matrix. Or a YAML file that lists the
            tables of a typed graph.
        nodes: a table with a row for each node. Its row i becomes node i, whose id is `graph.node_ids[i]`.
        to: the folder or URL to store the graph in.

    It takes these options of `scalegnn.load`: `directed`, `task`, `target`, `time`, `holdout`, `feature_format` and
    `split`, which may also name a column. With task="link", `split`, `time` and `label` name columns of the edges.
    Its own options are below."""
    loading = replace(SourceOptions(), **{name: options.pop(name) for name in _LOADING if name in options})
    if unused := options.keys() & {field.name for field in fields(SourceOptions)}:
        raise OptionError(f"`{unused.pop()}` is for `scalegnn.load`, and not for tables.")
    chosen = from_keywords(TableOptions, options)
    folder = None if to is None or is_url(to) else Path(to).expanduser()
    data, summary = import_tables(edges, nodes, chosen, loading, folder)
    graph = Graph(data)
    if is_url(to):
        graph.save(str(to))
    if not chosen.quiet:
        say(str(summary))
    return graph


from_tables.__doc__ = (from_tables.__doc__ or "") + documented(TableOptions)
