"""`scalegnn import` and `scalegnn info`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from scalegnn.cli.output import Json, Overwrite, Source, check_free, quiet_stdout, report
from scalegnn.errors import OptionError
from scalegnn.options import SourceOptions


def _lines(summary: dict[str, Any]) -> dict[str, object]:
    return {
        "name": summary["name"],
        "nodes": f"{summary['nodes']:,}",
        "edges": f"{summary['edges']:,} directed" + (", weighted" if summary["weighted"] else ""),
        "features": f"{summary['features']} ({summary['feature_format']})",
        "classes": f"{summary['classes']} ({summary['task']})" if summary["task"] else "no labels",
        "splits": ", ".join(f"{part} {count:,}" for part, count in summary["splits"].items()) or "none",
    }


def info(source: Source, *, loading: SourceOptions, as_json: Json = False) -> None:
    """Describe a graph."""
    from scalegnn.datasets.sources import load

    with quiet_stdout():
        summary = load(source, **vars(loading))._summary()
    report(summary, _lines(summary), as_json=as_json)


def import_(
    source: Source,
    *,
    to: Annotated[Path, typer.Option("--to", help="The folder to write.")],
    parts: Annotated[int | None, typer.Option("--parts", help="Store the nodes in this many parts; ids stay.")] = None,
    partitioner: Annotated[str, typer.Option("--partitioner", help="With --parts: fast or metis.")] = "fast",
    loading: SourceOptions,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Convert a graph to the stored format, which opens at once and is mapped, not loaded."""
    from scalegnn.datasets.sources import import_graph, load
    from scalegnn.hardware.memory import PeakMemory

    if parts is None and partitioner != "fast":
        raise OptionError("--partitioner goes with --parts.")
    check_free(to, overwrite=overwrite)
    with quiet_stdout(), PeakMemory() as peak:
        if parts is None:
            summary = import_graph(source, to, loading)._summary()
        else:
            from scalegnn.sampling import reorder

            summary = reorder(load(source, **vars(loading)), to, parts=parts, partitioner=partitioner)._summary()
    document = summary | {"path": str(to), "peak_private_bytes": peak.private}
    report(document, _lines(summary) | {"stored in": to}, as_json=as_json)
