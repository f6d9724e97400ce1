"""`scalegnn compare`."""

import json
import signal
import threading
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from scalegnn.cli.output import Json, Overwrite, Processes, Source, claimed_path, quiet_stdout
from scalegnn.cli.recipes import RecipeName
from scalegnn.cli.training_flags import TrainingFlags
from scalegnn.files import JsonObject
from scalegnn.options import ExperimentOptions, FitOptions

if TYPE_CHECKING:
    from torch import nn


def compare(
    source: Source,
    *,
    variants: Annotated[
        str | None, typer.Option("--variants", help="Only these variants or techniques, such as sampling,sgc.")
    ] = None,
    out: Annotated[str | None, typer.Option("--out", help="Also write a report to this HTML file.")] = None,
    recipe: RecipeName = None,
    nprocs: Processes = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    repeats: ExperimentOptions,
    flags: TrainingFlags,
    fitting: FitOptions,
) -> None:
    """Train with these flags, and then with each technique in turn, and tabulate score, time and memory."""
    from scalegnn.comparison.compare import Interrupted, run_comparison
    from scalegnn.comparison.results import report_path
    from scalegnn.datasets.sources import load_data
    from scalegnn.display import check_plotting
    from scalegnn.training.seeds import model_of_seed

    flags.check()
    with ExitStack() as held:
        if out is not None:
            check_plotting()
            held.enter_context(claimed_path(report_path(out), overwrite=overwrite))
        if threading.current_thread() is threading.main_thread():  # a scheduler's SIGTERM then acts as Ctrl-C does
            held.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        is_interrupted = False
        with quiet_stdout():
            flags = flags.for_graph(graph := load_data(source, **vars(flags.loading)))
            options = vars(flags.trainer_options) | vars(fitting)
            options |= {"sampler": flags.sampling, "nprocs": nprocs}

            def model_for(own: JsonObject) -> "nn.Module":
                seeded = replace(flags, training=replace(flags.training, seed=own["seed"]))
                return model_of_seed(seeded.model_for(graph), graph, own)

            try:
                found = run_comparison(graph, model_for, variants, options, repeats)
            except Interrupted as stop:
                found, is_interrupted = stop.comparison, True
        print(json.dumps(found.to_dict()) if as_json else found, flush=True)
        if out is not None:
            found.save(out)
    if is_interrupted:
        raise KeyboardInterrupt
