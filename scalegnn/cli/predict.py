"""`scalegnn predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scalegnn.cli.output import Json, Overwrite, claimed_path, quiet_stdout, report
from scalegnn.errors import OptionError
from scalegnn.options import LINK, TrainerOptions

if TYPE_CHECKING:
    import torch

    from scalegnn.graph.data import GraphData


def _listed(path: str, graph: "GraphData") -> "torch.Tensor":
    import torch

    from scalegnn.datasets.tables.ids import counted_names, read_nodes
    from scalegnn.graph.names import NodeNames

    names = graph.names or NodeNames.of(counted_names(graph.num_nodes), are_integers=True)
    return torch.tensor(read_nodes(path, names))


def _check_flags(task: str, top: int | None, pairs: str | None, others: dict[str, str | None]) -> None:
    if task != LINK:
        if top is not None or pairs is not None:
            raise OptionError(f"--top and --pairs go with a run that predicts links, and this one's task is {task}.")
    elif (top is None) == (pairs is None):
        raise OptionError("This run predicts links. Give --top K for recommendations, or --pairs FILE to score pairs.")
    elif others["node_type"] is not None or (pairs is not None and others["nodes"] is not None):
        clash = "--nodes goes with --top" if others["node_type"] is None else "--node-type is for node labels"
        raise OptionError(f"{clash}. Leave it out.")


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
    top: Annotated[
        int | None, typer.Option("--top", help="For links: write so many recommendations for each source.")
    ] = None,
    new_only: Annotated[
        bool, typer.Option("--new-only", help="With --top: pass over the held-out links too, and not only training's.")
    ] = False,
    pairs: Annotated[str | None, typer.Option("--pairs", help="For links: a table of pairs of ids to score.")] = None,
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
    """Write each node's id, exact prediction and scores; or for links, recommendations or pairs' scores."""
    import torch

    from scalegnn.datasets.tables.pair_lists import read_pairs
    from scalegnn.graph.link_edges import LinkEdges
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
        _check_flags(saved.task, top, pairs, {"nodes": nodes, "node_type": node_type})
        caching = {"cache_dir": cache_dir, "cache_size": cache_size}
        trainer = LoadedTrainer(saved, model, source, split, caching, options)
        graph, what = data_of(trainer.graph), "nodes" if pairs is None else "pairs"
        asked: torch.Tensor | None
        if pairs is not None:
            asked = torch.from_numpy(read_pairs(pairs, LinkEdges.of(graph)))
            count = asked.shape[1]
        else:
            graph = graph.of_type(graph.links.relation[0] if graph.links and graph.links.relation else node_type)
            asked = None if nodes is None else _listed(nodes, graph)
            count = graph.num_nodes if asked is None else len(asked)
        trainer.write_predictions(out, asked, node_type=node_type, embeddings=embeddings, top=top, new_only=new_only)
    document = {
        "path": str(out),
        what: count,
        "peak_private_bytes": peak.private,
        "peak_mapped_bytes": peak.mapped,
        "spilled_bytes": spilled_bytes(trainer),
    }
    report(document, {what: f"{count:,}", "written to": out}, as_json=as_json)
