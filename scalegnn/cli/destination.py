"""Whether `train --out` may write to its folder."""

import json
from contextlib import suppress
from pathlib import Path

from scalegnn import ranks
from scalegnn.cli.output import check_free
from scalegnn.errors import OptionError, StorageError
from scalegnn.options import TrainerOptions


def _resolved(path: str) -> Path:
    return Path(path).expanduser().resolve()


def check_out(out: Path, training: TrainerOptions, *, overwrite: bool) -> None:
    """Before any work. An earlier run stays as it is until the new one has something to put in its place."""
    from scalegnn.training.checkpoints import checkpoints_in
    from scalegnn.training.runs import CHECKPOINTS, CONFIG, check_destination

    inside = out.resolve() / CHECKPOINTS
    for name in ("tensorboard", "checkpoint"):
        given = getattr(training, name)
        if (
            given
            and _resolved(given).is_relative_to(out.resolve())
            and (name, _resolved(given)) != ("checkpoint", inside)
        ):
            raise OptionError(f"{out} holds only the run. Give --{name} a folder outside it.")
    own = [inside]
    with suppress(OSError, KeyError, TypeError, ValueError):
        own.append(_resolved(json.loads((out / CONFIG).read_text())["trainer"]["checkpoint"]))
    folder = training.checkpoint and _resolved(training.checkpoint)
    goes_on = folder in own and bool(checkpoints_in(folder)) and (training.resume or ranks.may_restart())
    if checkpoints_in(inside) and not (goes_on or overwrite):
        raise StorageError(f"{out} already exists. Pass --resume to go on with that run, or --overwrite.")
    # A run that was killed before its first checkpoint leaves nothing to protect.
    check_free(out, overwrite=overwrite or goes_on or (out.is_dir() and not (out / CONFIG).exists()))
    check_destination(out)
