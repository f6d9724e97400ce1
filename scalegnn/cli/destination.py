"""Whether `train` may write to its folder, and to its picture."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from scalegnn import ranks
from scalegnn.cli.output import check_free, check_writable, claimed_path
from scalegnn.display import check_plotting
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


def check_holds_no_run(place: str) -> None:
    """The runs of several seeds go inside `place`, and would spoil a single run that is there."""
    from scalegnn.training.checkpoints import checkpoints_in
    from scalegnn.training.run_store import CONFIG, run_store_at
    from scalegnn.training.saved_runs import CHECKPOINTS

    if run_store_at(place).get(CONFIG) is not None or checkpoints_in(run_store_at(f"{place}/{CHECKPOINTS}")):
        raise StorageError(f"{place} holds a single run, and --seeds writes a folder for each seed. Choose another.")


def claimed_picture(path: Path, out: str | None, *, overwrite: bool) -> AbstractContextManager[None]:
    check_plotting()
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise OptionError(f"The picture is one file whose name ends in .png, .svg or .pdf, and {path} is not.")
    if out is not None and path.resolve().is_relative_to(_resolved(out)):
        raise OptionError(f"{out} holds only the run. Give --confusion a file outside it.")
    return claimed_path(path, overwrite=overwrite)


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
