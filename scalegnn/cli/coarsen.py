"""`scalegnn coarsen`."""

from pathlib import Path

from scalegnn.cli.output import Destination, Json, Overwrite, Source, claimed_graph, quiet_stdout, report
from scalegnn.errors import OptionError
from scalegnn.files import JsonObject
from scalegnn.options import CoarseningOptions, SourceOptions
from scalegnn.urls import is_url, shown


def coarsening_lines(found: JsonObject) -> dict[str, object]:
    from scalegnn.progress import format_bytes

    purity = "" if found["label_purity"] is None else f", label purity {found['label_purity']:.1%}"
    return {
        "coarsened": f"by the {found['method']} method in {found['seconds']:.1f} s{purity}",
        "nodes": "{:,} to {:,}".format(*found["nodes"]),
        "edges": "{:,} to {:,}".format(*found["edges"]),
        "size": " to ".join(map(format_bytes, found["bytes"])),
    }


def coarsen(
    source: Source,
    *,
    to: Destination,
    coarsening: CoarseningOptions,
    loading: SourceOptions,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Store a smaller graph to train on. `train` scores its models on the original."""
    from scalegnn.coarsening import build
    from scalegnn.datasets.sources import load
    from scalegnn.hardware.memory import PeakMemory
    from scalegnn.public_graph import data_of

    if coarsening.ratio is None:
        raise OptionError("Give the share of the nodes to keep, as in --ratio 0.1.")
    if source.rstrip("/") == to.rstrip("/") or Path(source).expanduser().resolve() == Path(to).expanduser().resolve():
        raise OptionError("The coarse graph would replace its original, which scores come from. Choose another name.")
    with quiet_stdout(), PeakMemory() as peak, claimed_graph(to, loading, overwrite=overwrite):
        (graph := build.coarsen(load(source, **vars(loading)), **vars(coarsening))).save(to)
    to, summary = shown(to) if is_url(to) else to, data_of(graph).summary()
    document = summary | {"path": to, "peak_private_bytes": peak.private}
    report(document, coarsening_lines(summary["coarsening"]) | {"stored in": to}, as_json=as_json)
