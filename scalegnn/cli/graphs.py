"""`scalegnn import` and `scalegnn info`."""

from pathlib import Path
from typing import Annotated

import typer

from scalegnn.cli.coarsen import coarsening_lines
from scalegnn.cli.output import Destination, Json, Overwrite, Source, claimed_graph, quiet_stdout, report
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject
from scalegnn.options import LINK, SourceOptions, TableOptions, changed, flag
from scalegnn.urls import is_url, shown


def _lines(summary: JsonObject) -> dict[str, object]:
    edge_features = f", with {summary['edge_features']} features each" if "edge_features" in summary else ""
    integers = "integers, as " if "integer_features" in summary else ""
    lines = {
        "name": summary["name"],
        "nodes": f"{summary['nodes']:,}",
        "edges": f"{summary['edges']:,} directed" + (", weighted" if summary["weighted"] else "") + edge_features,
        "features": f"{summary['features']} ({integers}{summary['feature_format']})",
        "classes": f"{summary['classes']} ({summary['task']})" if summary["task"] else "no labels",
        "splits": ", ".join(f"{part} {count:,}" for part, count in summary["splits"].items()) or "none",
    }
    if summary["task"] == LINK:
        del lines["classes"]
        predicted = "links" if "relation" not in summary else "links of ({}, {}, {})".format(*summary["relation"])
        return lines | {"predicts": predicted}
    return lines | ({"target": summary["target"]} if "target" in summary else {})


def info(source: Source, *, loading: SourceOptions, as_json: Json = False) -> None:
    """Describe a graph: its size, degrees, components, homophily and classes, and what could trouble training."""
    from scalegnn.datasets.sources import load_data
    from scalegnn.graph.statistics import statistics
    from scalegnn.public_graph import type_lines

    with quiet_stdout():
        graph = load_data(source, **vars(loading))
        found = graph.summary() | statistics(graph)
    lines = _lines(found) | (coarsening_lines(found["coarsening"]) if graph.coarsening else {})
    lines["degrees"] = "{min:,} to {max:,}, median {median:g}, mean {mean:.1f}".format(**found["degrees"])
    if found["components"] is not None:
        lines["components"] = (
            "{components:,}; the largest has {largest_component:,} nodes; {isolated:,} are single nodes".format(**found)
        )
        lines["self-loops"] = f"{found['self_loops']:,}"
    if found["homophily"] is not None:
        lines["homophily"] = f"{found['homophily']:.1%} of the edges between labelled nodes stay in a class"
    if counts := [count for count in found["class_counts"] or () if count]:
        lines["class balance"] = f"{min(counts):,} to {max(counts):,} nodes a class, of {found['labelled']:,} labelled"
    warnings = [("warning", text) for text in found["warnings"]]
    report(found, [*lines.items(), *type_lines(found), *warnings], as_json=as_json)


def import_(
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="A graph, as for `train`; or give --edges.")
    ] = None,
    *,
    to: Destination,
    edges: Annotated[
        str | None, typer.Option("--edges", help="A table of edges: a file, a folder or a quoted pattern.")
    ] = None,
    nodes: Annotated[str | None, typer.Option("--nodes", help="A table with a row for each node.")] = None,
    parts: Annotated[int | None, typer.Option("--parts", help="Store the nodes in this many parts; ids stay.")] = None,
    partitioner: Annotated[str, typer.Option("--partitioner", help="With --parts: fast or metis.")] = "fast",
    table: TableOptions,
    loading: SourceOptions,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Convert a graph, or your own tables, to the stored format, which opens at once and is mapped, not loaded."""
    from scalegnn.datasets.first_edges import EdgeSummary, edges_in_words, first_stored_edges
    from scalegnn.datasets.sources import import_graph, is_table, load_data
    from scalegnn.datasets.table_import import import_tables
    from scalegnn.hardware.memory import PeakMemory
    from scalegnn.partitioning.by_parts import write_by_parts
    from scalegnn.public_graph import type_lines
    from scalegnn.storage.upload import upload

    if parts is None and partitioner != "fast":
        raise OptionError("--partitioner goes with --parts.")
    if (source is None) == (edges is None):
        raise OptionError("Give either a SOURCE or --edges. Quote a pattern, so that the shell leaves it whole.")
    edges = edges or (source if is_table(source) else None)
    unused = sorted(changed(table).keys() - {"quiet"})
    if nodes:
        unused.append("nodes")
    if edges is None and unused:
        raise OptionError(f"{flag(unused[0])} goes with a table of edges, and {source} is not one.")
    folder, read, lines = None if is_url(to) or parts is not None else Path(to).expanduser(), None, []
    with quiet_stdout(), PeakMemory() as peak, claimed_graph(to, loading, overwrite=overwrite):
        if edges is not None:
            graph, account = import_tables(edges, nodes, table, loading, folder)
            read, lines = vars(account), list(account.lines())
            first: list[EdgeSummary] | None = account.first_edges
        else:
            graph = import_graph(str(source), folder, loading) if folder else load_data(source, **vars(loading))
            if (first := first_stored_edges(graph)) is not None:
                lines = [("first edges", edges_in_words(first, directed=True))]
        if is_url(to):
            patience = loading.retry_seconds
            upload(graph, to, overwrite=overwrite, parts=parts, partitioner=partitioner, retry_seconds=patience)
        elif parts is not None:
            write_by_parts(graph, Path(to).expanduser(), parts, partitioner)
    to, summary = shown(to) if is_url(to) else to, graph.summary()
    document = summary | {"path": to, "peak_private_bytes": peak.private, "first_edges": first, "import": read}
    report(document, [*lines, *_lines(summary).items(), *type_lines(summary), ("stored in", to)], as_json=as_json)
