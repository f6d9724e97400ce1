"""`scalegnn predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scalegnn.cli.output import Json, Overwrite, claimed_path, quiet_stdout, report
from scalegnn.errors import OptionError
from scalegnn.options import TrainerOptions

if TYPE_CHECKING:
    import torch

    from scalegnn.graph.data import GraphData


def _listed(path: str, graph: "GraphData") -> "torch.Tensor":
    import torch

    from scalegnn.datasets.tables.ids import counted_names, read_nodes
    from scalegnn.graph.names import NodeNames

    names = graph.names or NodeNames.of(counted_names(graph.num_nodes), are_integers=True)
    return torch.tensor(read_nodes(path, names))


def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A folder or URL that `train --out` wrote.")],
    *,
    out: Annotated[str, typer.Option("--out", help="The .csv or .parquet file to write.")],
    model: Annotated[
        str | None, typer.Option("--model", help="For a model of your own: FILE.py:NAME or package.module:NAME again.")
    ] = None,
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
    from scalegnn.inference.export import check_format
    from scalegnn.public_graph import data_of
    from scalegnn.training.loading import LoadedTrainer, spilled_bytes
    from scalegnn.training.saved_runs import open_run

    check_format(out)
    options = TrainerOptions(device=device, memory=memory)  # type: ignore[arg-type]
    with claimed_path(Path(out).expanduser(), overwrite=overwrite), quiet_stdout(), PeakMemory() as peak:
        saved = open_run(run)
        if split is not None and not (saved.labels and source):
            raise OptionError("--split goes with --graph, for a run that spreads its training labels. Leave it out.")
        caching = {"cache_dir": cache_dir, "cache_size": cache_size}
        trainer = LoadedTrainer(saved, model, source, split, caching, options)
        graph = data_of(trainer.graph).of_type(node_type)
        asked = None if nodes is None else _listed(nodes, graph)
        trainer.write_predictions(out, asked, node_type=node_type, embeddings=embeddings)
    count = graph.num_nodes if asked is None else len(asked)
    document = {
        "path": str(out),
        "nodes": count,
        "peak_private_bytes": peak.private,
        "peak_mapped_bytes": peak.mapped,
        "spilled_bytes": spilled_bytes(trainer),
    }
    report(document, {"nodes": f"{count:,}", "written to": out}, as_json=as_json)
