"""Whether `train --out` may write to its folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from scalegnn import ranks
from scalegnn.cli.output import check_free
from scalegnn.errors import OptionError, StorageError
from scalegnn.options import TrainerOptions
from scalegnn.urls import is_url


def _resolved(path: str) -> Any:
    return path if is_url(path) else Path(path).expanduser().resolve()


def _check_remote(out: str, training: TrainerOptions, *, overwrite: bool) -> None:
    from scalegnn.training.run_store import Bucket
    from scalegnn.training.saved_runs import check_destination

    check_destination(out)
    if Bucket(out).names() and not (overwrite or training.resume or ranks.may_restart()):
        raise StorageError(f"{out} already exists. Pass --resume to go on with that run, or --overwrite.")


def check_out(place: str, training: TrainerOptions, *, overwrite: bool) -> None:
    """Before any work. An earlier run stays as it is until the new one has something to put in its place."""
    from scalegnn.training.checkpoints import checkpoints_in
    from scalegnn.training.run_store import run_store_at
    from scalegnn.training.saved_runs import CHECKPOINTS, CONFIG, check_destination

    if is_url(place):
        _check_remote(place, training, overwrite=overwrite)
        return
    out = Path(place).expanduser()
    inside = out.resolve() / CHECKPOINTS
    for name in ("tensorboard", "checkpoint"):
        given = getattr(training, name)
        if (
            given
            and not is_url(given)
            and _resolved(given).is_relative_to(out.resolve())
            and (name, _resolved(given)) != ("checkpoint", inside)
        ):
            raise OptionError(f"{out} holds only the run. Give --{name} a folder outside it.")
    own = [inside]
    with suppress(OSError, KeyError, TypeError, ValueError):
        own.append(_resolved(json.loads((out / CONFIG).read_text())["trainer"]["checkpoint"]))
    folder = training.checkpoint and _resolved(training.checkpoint)
    goes_on = folder in own and bool(checkpoints_in(run_store_at(folder))) and (training.resume or ranks.may_restart())
    if checkpoints_in(run_store_at(inside)) and not (goes_on or overwrite):
        raise StorageError(f"{out} already exists. Pass --resume to go on with that run, or --overwrite.")
    # A run that was killed before its first checkpoint leaves nothing to protect.
    check_free(out, overwrite=overwrite or goes_on or (out.is_dir() and not (out / CONFIG).exists()))
    check_destination(out)
