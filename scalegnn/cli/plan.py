"""`scalegnn plan`."""

import json
from typing import Annotated

import typer

from scalegnn.cli.output import Json, Processes, quiet_stdout
from scalegnn.cli.recipes import RecipeName
from scalegnn.cli.training_flags import TrainingFlags
from scalegnn.options import (
    CountOptions,
    FitOptions,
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
    flags: TrainingFlags,
    fitting: FitOptions,
) -> None:
    """Say whether `train` would fit with these flags, how long an epoch would take, and what would be better."""
    from scalegnn.engine.run import build_run
    from scalegnn.planning.plan import graph_or_counts, make_plan
    from scalegnn.planning.work import Work
    from scalegnn.training.checks import check_planned

    flags.check()
    with quiet_stdout():
        graph, imagined = graph_or_counts(source, counts, flags.loading, coarsens=flags.training.coarsen is not None)
        flags = flags.for_graph(graph)
        run = build_run(flags.model_for(graph), graph, flags.trainer_options, flags.sampling)
        check_planned(run, fitting)
        typed = changed(fitting) | (changed(flags.network) if flags.network.is_own else {})
        found = make_plan(Work(run, imagined), hardware, nprocs, evaluates=fitting.eval, flags=typed)
    print(json.dumps(found.to_dict()) if as_json else found)
