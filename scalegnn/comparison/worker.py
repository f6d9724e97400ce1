"""One variant, in a process of its own. The job comes on standard input, from the process that started this one."""

import json
import os
import pickle
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from scalegnn.errors import BudgetError, ScaleGNNError, ScaleGNNWarning
from scalegnn.options import FitOptions, SourceOptions, take


def _train(graph: object, settings: dict[str, Any]) -> dict[str, Any]:
    from numba.core import event

    from scalegnn.datasets.sources import load
    from scalegnn.distributed.world import current_world
    from scalegnn.hardware.memory import PeakMemory
    from scalegnn.progress import warn
    from scalegnn.training.phases import final_test, prepare
    from scalegnn.training.trainer import Trainer

    loading, fitting = take(settings, SourceOptions), take(settings, FitOptions)
    compiling: list[float] = []
    timer = event.install_timer("numba:compile", compiling.append)
    with PeakMemory() as peak, warnings.catch_warnings(record=True) as caught, timer:
        start = time.perf_counter()
        graph, converting = load(graph, **loading), time.perf_counter() - start
        settings["quiet"] = True
        trainer = Trainer(settings.pop("model"), graph, **settings)
        spent = converting + prepare(trainer)  # now, so that it is not in the time of `fit` as well
        if fitting.get("max_seconds") is not None:
            if spent >= fitting["max_seconds"]:
                warn("Preprocessing took all of its time, so it trained for one step.")
            fitting["max_seconds"] = max(0, fitting["max_seconds"] - spent)
        result = final_test(trainer, trainer.fit(**fitting))[0]
    return result | {
        "compiling_share": sum(compiling) / (time.perf_counter() - start),
        "preprocessing_seconds": result["preprocessing_seconds"] + converting,
        "peak_private_bytes": max(result["peak_private_bytes"], round(current_world().sum([peak.private])[0])),
        "warnings": [str(one.message) for one in caught if issubclass(one.category, ScaleGNNWarning)],
    }


def _outcome(graph: object, settings: dict[str, Any]) -> dict[str, Any]:
    from scalegnn.distributed import launch
    from scalegnn.hardware.devices import is_out_of_memory

    processes, job = settings.pop("nprocs", None) or 1, partial(_train, graph, settings)
    try:
        return {"status": "ok", "result": job() if processes == 1 else launch(job, processes)}
    except Exception as error:
        if isinstance(error, BudgetError) or is_out_of_memory(error):
            return {"status": "out of memory", "note": str(error)}
        if isinstance(error, ScaleGNNError):
            return {"status": "refused", "note": str(error)}
        raise


if __name__ == "__main__":
    sys.path[:] = pickle.load(sys.stdin.buffer)  # a user's model may come from a module beside their script
    Path(sys.argv[1]).write_text(json.dumps(_outcome(*pickle.load(sys.stdin.buffer))))
    os._exit(0)  # taking torch apart costs seconds, and the parent removes this run's files
