"""`scalegnn predict`."""

from pathlib import Path
from typing import Annotated

import typer

from scalegnn.cli.output import Json, Overwrite, check_free, quiet_stdout, report
from scalegnn.errors import DataError, OptionError
from scalegnn.options import parse_bytes


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A folder that `train --out` wrote.")],
    *,
    out: Annotated[Path, typer.Option("--out", help="The CSV file to write.")],
    source: Annotated[
        str | None, typer.Option("--graph", help="The graph to predict on (default: the one trained on).")
    ] = None,
    memory: Annotated[str | None, typer.Option("--memory", help="Private memory to stay within, such as 4GiB.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write every node's exact prediction and scores."""
    from scalegnn.algorithms.executors import Execution, make_executor
    from scalegnn.algorithms.label_spreading import LabelSpreading
    from scalegnn.datasets.sources import load
    from scalegnn.hardware.memory import PeakMemory
    from scalegnn.sampling import Neighbor
    from scalegnn.training.export import write_predictions
    from scalegnn.training.prediction import Predictor
    from scalegnn.training.runs import open_run

    if out.suffix.lower() in (".parquet", ".gz", ".npy", ".npz", ".json", ".tsv", ".xlsx"):
        raise OptionError(f"Predictions are written as CSV, and {out} says otherwise. End the name with .csv.")
    check_free(out, overwrite=overwrite)
    budget = None if memory is None else parse_bytes(memory)
    with quiet_stdout(), PeakMemory() as peak:
        saved = open_run(run)
        origin = saved.origin or {}
        if source is not None:
            graph = load(source, directed=origin.get("directed", False), feature_format=origin.get("feature_format"))
        elif origin:
            graph = load(**origin | ({} if saved.labels else {"split": None}))
            if graph._fingerprint() != saved.fingerprint:
                raise DataError(f"{origin['source']} has changed since {run} trained on it. To use it, pass --graph.")
            graph._verify()
            if saved.labels and saved.labels != LabelSpreading(graph).fingerprint():
                raise DataError(
                    f"{run} predicts from its training labels, and {origin['source']} now has others. Store the graph "
                    "with the split that you mean, and pass --graph."
                )
        else:
            raise OptionError(f"{run} trained on a graph in memory. Store that with graph.save(), and pass --graph.")
        graph._verify()
        executor, outputs = make_executor(saved.model, graph, Execution())
        predictor = Predictor(
            executor, graph, outputs, fallback=Neighbor(), memory=budget, seed=0, smoothing=saved.smoothing
        )
        write_predictions(out, saved.task, predictor.predict_ids(None, None, show=True))
    document = {
        "path": str(out),
        "nodes": graph.num_nodes,
        "peak_private_bytes": peak.private,
        "peak_mapped_bytes": peak.mapped,
        "spilled_bytes": predictor.spilled_bytes,
    }
    report(document, {"nodes": f"{graph.num_nodes:,}", "written to": out}, as_json=as_json)
