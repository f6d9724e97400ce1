"""`scalegnn predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scalegnn.cli.output import Json, Overwrite, claimed_path, quiet_stdout, report
from scalegnn.errors import DataError, OptionError
from scalegnn.files import JsonObject
from scalegnn.options import SourceOptions, TableOptions, TrainerOptions
from scalegnn.urls import is_url

if TYPE_CHECKING:
    import numpy as np

    from scalegnn.datasets.edge_settings import EdgeSettings
    from scalegnn.graph.data import GraphData
    from scalegnn.training.saved_runs import SavedRun


def _read_like(source: str, edges: "EdgeSettings | None") -> "str | GraphData":
    """A table of edges is imported with the direction and the weights that the run trained on."""
    from scalegnn.datasets.sources import is_table
    from scalegnn.datasets.table_import import import_tables
    from scalegnn.progress import say

    if edges is None or not is_table(source) or not (edges.directed or edges.weight):
        return source
    try:
        options, loading = TableOptions(weight=edges.weight), SourceOptions(directed=edges.directed)
        graph, summary = import_tables(source, None, options, loading, None)
    except OptionError as error:
        raise OptionError(f"{error} The run trained on weighted edges: import this table with --weight.") from None
    say(str(summary))
    return graph


def _graph_for(saved: "SavedRun", run: str, source: str | None, split: str | None, caching: JsonObject) -> "GraphData":
    from scalegnn.algorithms.label_spreading import LabelSpreading
    from scalegnn.coarsening.build import original_of
    from scalegnn.datasets.edge_settings import check_read_alike, settings_from
    from scalegnn.datasets.reencoding import encoded_like
    from scalegnn.datasets.sources import load_data
    from scalegnn.training.saved_runs import loading_its_graph

    origin, caching = saved.origin or {}, {name: value for name, value in caching.items() if value is not None}
    if split is not None and not (saved.labels and source):
        raise OptionError("--split goes with --graph, for a run that spreads its training labels. Leave it out.")
    if source is None and not origin:
        raise OptionError(f"{run} trained on a graph in memory. Store that with graph.save(), and pass --graph.")
    if source is None:
        with loading_its_graph(run, origin):
            graph = load_data(**origin | caching | ({} if saved.labels else {"split": None}))
        if graph.fingerprint() != saved.fingerprint:
            raise DataError(f"{origin['source']} has changed since {run} trained on it. To use it, pass --graph.")
        if graph.coarsening is not None:
            if (original := original_of(graph)) is None:
                raise DataError(f"{run} trained on a coarse graph. Name the graph to predict on, with --graph.")
            graph = original
    else:
        from_columns = bool(saved.encoding and saved.encoding.get("columns"))
        kept: JsonObject = {name: origin[name] for name in ("directed", "feature_format") if name in origin}
        kept = {name: value for name, value in kept.items() if not from_columns and value}
        kept |= {name: origin.get(name) for name in ("cache_dir", "cache_size") if is_url(source)}
        edges = settings_from(saved.encoding, origin.get("source"))
        graph = load_data(_read_like(source, edges), split=split, **kept | caching)
        if edges is not None:
            reads_weights = bool(saved.smoothing or getattr(saved.model, "supports_edge_weight", True))
            check_read_alike(graph, edges, run, reads_weights=reads_weights)
        graph = encoded_like(graph, saved.encoding, run)
        if saved.labels and saved.class_names and list(graph.class_names or ()) != saved.class_names:
            raise DataError(f"{run} spreads training labels, and {graph.name} has other classes than it had.")
    graph.verify(None)
    same = graph.fingerprint() == saved.fingerprint
    if saved.labels and same and split is None and saved.labels != LabelSpreading(graph).fingerprint():
        raise DataError(
            f"{run} predicts from its training labels, and {graph.name} has others. Say which to use, with --graph "
            "and --split."
        )
    return graph


def _listed(path: str, graph: "GraphData") -> "np.ndarray":
    from scalegnn.datasets.tables.ids import counted_names, read_nodes
    from scalegnn.graph.names import NodeNames

    return read_nodes(path, graph.names or NodeNames.of(counted_names(graph.num_nodes), are_integers=True))


def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A folder or URL that `train --out` wrote.")],
    *,
    out: Annotated[str, typer.Option("--out", help="The .csv or .parquet file to write.")],
    source: Annotated[
        str | None, typer.Option("--graph", help="The graph to predict on (default: the one trained on).")
    ] = None,
    nodes: Annotated[
        str | None, typer.Option("--nodes", help="A file of ids: predict only those, in its order.")
    ] = None,
    node_type: Annotated[
        str | None, typer.Option("--node-type", help="On a typed graph: whose nodes (default: the labelled type).")
    ] = None,
    embeddings: Annotated[bool, typer.Option("--embeddings", help="Also write each node's last hidden row.")] = False,
    memory: Annotated[str | None, typer.Option("--memory", help="Private memory to stay within, such as 4GiB.")] = None,
    split: Annotated[
        str | None, typer.Option("--split", help="With --graph: the split whose training labels to spread.")
    ] = None,
    device: Annotated[str, typer.Option("--device", help="Where to compute: cpu, cuda, cuda:N or mps.")] = "auto",
    cache_dir: Annotated[str | None, typer.Option("--cache-dir", help="As for `train` (default: the run's).")] = None,
    cache_size: Annotated[str | None, typer.Option("--cache-size", help="As for `train` (default: the run's).")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write each node's id, exact prediction and scores."""
    from scalegnn.hardware.memory import PeakMemory
    from scalegnn.inference.export import check_format, write_predictions
    from scalegnn.inference.predictor import Predictor
    from scalegnn.training.saved_runs import open_run

    check_format(out)
    with claimed_path(path := Path(out).expanduser(), overwrite=overwrite), quiet_stdout(), PeakMemory() as peak:
        saved = open_run(run)
        graph = _graph_for(saved, run, source, split, {"cache_dir": cache_dir, "cache_size": cache_size})
        options = TrainerOptions(device=device, memory=memory, correct_and_smooth=saved.smoothing)  # type: ignore[arg-type]
        predictor = Predictor.for_model(saved.model, graph, options, saved.target_scale)
        asked, names = None if nodes is None else _listed(nodes, graph.of_type(node_type)), saved.class_names
        count = write_predictions(
            path,
            predictor,
            asked,
            node_type=node_type,
            task=saved.task,
            class_names=names,
            embeddings=embeddings,
            show=True,
        )
    document = {
        "path": str(out),
        "nodes": count,
        "peak_private_bytes": peak.private,
        "peak_mapped_bytes": peak.mapped,
        "spilled_bytes": predictor.spilled_bytes,
    }
    report(document, {"nodes": f"{count:,}", "written to": out}, as_json=as_json)
