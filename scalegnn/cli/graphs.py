"""`scalegnn import` and `scalegnn info`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from scalegnn.cli.output import Json, Overwrite, Source, check_free, quiet_stdout, report
from scalegnn.errors import OptionError
from scalegnn.options import SourceOptions
from scalegnn.urls import is_url, shown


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
    to: Annotated[str, typer.Option("--to", help="The folder to write, or a URL: s3://, gs://, az:// or redis://.")],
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
    if not is_url(to):
        check_free(Path(to).expanduser(), overwrite=overwrite)
    with quiet_stdout(), PeakMemory() as peak:
        if is_url(to):
            from scalegnn.storage.stores import open_store
            from scalegnn.storage.upload import check_destination, upload

            check_destination(open_store(to, loading.retry_seconds), overwrite=overwrite)
            graph, settings = load(source, **vars(loading)), {"partitioner": partitioner, "parts": parts}
            upload(graph, to, overwrite=overwrite, retry_seconds=loading.retry_seconds, **settings)  # type: ignore[arg-type]
            summary, to = graph._summary(), shown(to)
        elif parts is None:
            summary = import_graph(source, Path(to).expanduser(), loading)._summary()
        else:
            from scalegnn.sampling import reorder

            summary = reorder(load(source, **vars(loading)), to, parts=parts, partitioner=partitioner)._summary()
    document = summary | {"path": str(to), "peak_private_bytes": peak.private}
    report(document, _lines(summary) | {"stored in": to}, as_json=as_json)
