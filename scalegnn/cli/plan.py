"""`scalegnn plan`."""

import json
from typing import Annotated

import typer

from scalegnn.cli.assembly import build_network, check_together, trainer_options
from scalegnn.cli.output import Json, Processes, quiet_stdout
from scalegnn.cli.recipes import RecipeName
from scalegnn.options import (
    CountOptions,
    FitOptions,
    ModelOptions,
    SamplerOptions,
    SmoothingOptions,
    SourceOptions,
    TrainerOptions,
    changed,
)


def plan(
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="A graph, as for `train`; or give its counts.")
    ] = None,
    *,
    hardware: Annotated[
        str | None,
        typer.Option(
            "--hardware", help="T4, L4, A10, A100, A100-80GB or H100, or several as in 4xA100 (default: this machine)."
        ),
    ] = None,
    nprocs: Processes = None,
    recipe: RecipeName = None,
    as_json: Json = False,
    counts: CountOptions,
    loading: SourceOptions,
    network: ModelOptions,
    sampling: SamplerOptions,
    training: TrainerOptions,
    smoothing: SmoothingOptions,
    fitting: FitOptions,
) -> None:
    """Say whether `train` would fit with these flags, how long an epoch would take, and what would be better."""
    from scalegnn.engine.run import build_run
    from scalegnn.planning.plan import graph_or_counts, make_plan
    from scalegnn.planning.work import Work
    from scalegnn.training.checks import check_planned

    check_together(network, sampling, training, smoothing)
    with quiet_stdout():
        graph, imagined = graph_or_counts(source, counts, loading, coarsens=training.coarsen is not None)
        options = TrainerOptions(**trainer_options(training, smoothing))
        run = build_run(build_network(network, graph, training.seed), graph, options, sampling)
        check_planned(run, fitting)
        found = make_plan(Work(run, imagined), hardware, nprocs, evaluates=fitting.eval, flags=changed(fitting))
    print(json.dumps(found.to_dict()) if as_json else found)
