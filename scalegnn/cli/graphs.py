"""`scalegnn import` and `scalegnn info`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from scalegnn.cli.output import Json, Overwrite, Source, check_free, quiet_stdout, report
from scalegnn.options import SourceOptions


def _lines(summary: dict[str, Any]) -> dict[str, object]:
    return {
        "name": summary["name"],
        "nodes": f"{summary['nodes']:,}",
        "edges": f"{summary['edges']:,} directed" + (", weighted" if summary["weighted"] else ""),
        "features": summary["features"],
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
    loading: SourceOptions,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Convert a graph to the stored format, which opens at once and is mapped, not loaded."""
    from scalegnn.datasets.sources import import_graph
    from scalegnn.hardware.memory import PeakMemory

    check_free(to, overwrite=overwrite)
    with quiet_stdout(), PeakMemory() as peak:
        summary = import_graph(source, to, loading)._summary()
    document = summary | {"path": str(to), "peak_private_bytes": peak.private}
    report(document, _lines(summary) | {"stored in": to}, as_json=as_json)
