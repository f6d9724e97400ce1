"""Whether `train --out` may write to its folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from scalegnn import ranks
from scalegnn.cli.output import check_free, check_writable
from scalegnn.errors import OptionError, StorageError
from scalegnn.files import PathLike
from scalegnn.options import TrainerOptions
from scalegnn.urls import is_url


def _resolved(path: PathLike) -> str | Path:
    return str(path) if is_url(path) else Path(path).expanduser().resolve()


@contextmanager
def claimed_out(place: str, training: TrainerOptions, *, overwrite: bool) -> Iterator[None]:
    """Around the whole command, so that no other run can write to `place` between the check and the last save."""
    from scalegnn.training.run_store import run_store_at

    if not is_url(place):
        check_writable(Path(place).expanduser())
    with run_store_at(place).claimed():
        _check_out(place, training, overwrite=overwrite)
        yield


def _check_out(place: str, training: TrainerOptions, *, overwrite: bool) -> None:
    """Before any work. An earlier run stays as it is until the new one has something to put in its place."""
    from scalegnn.training.checkpoints import checkpoints_in
    from scalegnn.training.run_store import CONFIG, Bucket, is_leftover, run_store_at
    from scalegnn.training.saved_runs import CHECKPOINTS, check_destination

    resumes, advice = training.resume or ranks.may_restart(), "Pass --resume to go on with that run, or --overwrite."
    if is_url(place):
        check_destination(place)
        if not all(map(is_leftover, Bucket(place).names())) and not (overwrite or resumes):
            raise StorageError(f"{place} already exists. {advice}")
        return
    out = Path(place).expanduser()
    inside = out.resolve() / CHECKPOINTS
    for name in ("tensorboard", "checkpoint"):
        given = getattr(training, name) and _resolved(getattr(training, name))
        if isinstance(given, Path) and given.is_relative_to(out.resolve()) and (name, given) != ("checkpoint", inside):
            raise OptionError(f"{out} holds only the run. Give --{name} a folder outside it.")
    of_this_run: list[str | Path] = [inside]
    with suppress(OSError, KeyError, TypeError, ValueError):
        of_this_run.append(_resolved(json.loads((out / CONFIG).read_text())["trainer"]["checkpoint"]))
    folder = _resolved(training.checkpoint) if training.checkpoint else ""
    goes_on = folder in of_this_run and bool(checkpoints_in(run_store_at(folder))) and resumes
    if checkpoints_in(run_store_at(inside)) and not (goes_on or overwrite):
        raise StorageError(f"{out} already exists. {advice}")
    # A run that was killed before its first checkpoint leaves nothing to protect.
    check_free(out, overwrite=overwrite or goes_on or (out.is_dir() and not (out / CONFIG).exists()))
    check_destination(out)
