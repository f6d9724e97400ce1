"""`scalegnn predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scalegnn.cli.output import Json, Overwrite, check_free, quiet_stdout, report
from scalegnn.errors import DataError, OptionError
from scalegnn.options import TrainerOptions

if TYPE_CHECKING:
    from scalegnn.graph.graph import Graph
    from scalegnn.training.runs import Run


def _graph_for(saved: "Run", run: str, source: str | None, split: str | None) -> "Graph":
    from scalegnn.algorithms.label_spreading import LabelSpreading
    from scalegnn.datasets.sources import load

    origin = saved.origin or {}
    if split is not None and not (saved.labels and source):
        raise OptionError("--split goes with --graph, for a run that spreads its training labels. Leave it out.")
    if source is None and not origin:
        raise OptionError(f"{run} trained on a graph in memory. Store that with graph.save(), and pass --graph.")
    if source is None:
        graph = load(**origin | ({} if saved.labels else {"split": None}))
        if graph._fingerprint() != saved.fingerprint:
            raise DataError(f"{origin['source']} has changed since {run} trained on it. To use it, pass --graph.")
    else:
        kept = {name: origin[name] for name in ("directed", "feature_format") if name in origin}
        graph = load(source, split=split, **kept)
    graph._verify(None)
    same = graph._fingerprint() == saved.fingerprint
    if saved.labels and same and split is None and saved.labels != LabelSpreading(graph).fingerprint():
        raise DataError(
            f"{run} predicts from its training labels, and {graph.name} has others. Say which to use, with --graph "
            "and --split."
        )
    return graph


def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A folder or URL that `train --out` wrote.")],
    *,
    out: Annotated[Path, typer.Option("--out", help="The CSV file to write.")],
    source: Annotated[
        str | None, typer.Option("--graph", help="The graph to predict on (default: the one trained on).")
    ] = None,
    memory: Annotated[str | None, typer.Option("--memory", help="Private memory to stay within, such as 4GiB.")] = None,
    split: Annotated[
        str | None, typer.Option("--split", help="With --graph: the split whose training labels to spread.")
    ] = None,
    device: Annotated[str, typer.Option("--device", help="Where to compute: cpu, cuda, cuda:N or mps.")] = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write every node's exact prediction and scores."""
    from scalegnn.hardware.memory import PeakMemory
    from scalegnn.training.export import write_predictions
    from scalegnn.training.prediction import predictor_for
    from scalegnn.training.runs import open_run

    if out.suffix.lower() in (".parquet", ".gz", ".npy", ".npz", ".json", ".tsv", ".xlsx"):
        raise OptionError(f"Predictions are written as CSV, and {out} says otherwise. End the name with .csv.")
    check_free(out, overwrite=overwrite)
    with quiet_stdout(), PeakMemory() as peak:
        saved = open_run(run)
        graph = _graph_for(saved, run, source, split)
        options = TrainerOptions(device=device, memory=memory, correct_and_smooth=saved.smoothing)  # type: ignore[arg-type]
        predictor = predictor_for(saved.model, graph, options)
        write_predictions(out, saved.task, predictor.predict_ids(None, None, show=True))
    document = {
        "path": str(out),
        "nodes": graph.num_nodes,
        "peak_private_bytes": peak.private,
        "peak_mapped_bytes": peak.mapped,
        "spilled_bytes": predictor.spilled_bytes,
    }
    report(document, {"nodes": f"{graph.num_nodes:,}", "written to": out}, as_json=as_json)
