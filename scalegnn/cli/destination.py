"""The folder of `train --out`: whether it may be written, and what an earlier run left in it."""

from pathlib import Path

from scalegnn import ranks
from scalegnn.cli.output import check_free
from scalegnn.errors import OptionError, StorageError
from scalegnn.files import writing
from scalegnn.options import TrainerOptions


def prepare_destination(out: Path | None, training: TrainerOptions, *, overwrite: bool, restarted: bool) -> None:
    """Rank 0 calls this before any work. An earlier run's weights stay until the new ones replace them."""
    from scalegnn.training.checkpoints import checkpoints_in, newest
    from scalegnn.training.runs import CONFIG, check_destination
    from scalegnn.training.state import from_bytes

    if overwrite and training.resume:
        raise OptionError("--resume goes on with the earlier run, and --overwrite replaces it. Give one of them.")
    folder = Path(training.checkpoint).expanduser() if training.checkpoint else None
    earlier = checkpoints_in(folder) if folder else []
    goes_on = bool(earlier) and (training.resume or ranks.may_restart())
    if out is not None:
        if earlier and not (goes_on or overwrite):
            raise StorageError(f"{out} already exists. Pass --resume to go on with that run, or --overwrite.")
        # A run that was killed before its first checkpoint leaves nothing to protect.
        check_free(out, overwrite=overwrite or goes_on or (out.is_dir() and not (out / CONFIG).exists()))
        check_destination(out)
        if training.tensorboard and Path(training.tensorboard).resolve().is_relative_to(out.resolve()):
            raise OptionError(f"{out} holds only the run. Give --tensorboard a folder outside it.")
    if not (folder and earlier and overwrite) or restarted:
        return
    # torchrun does not count a restart that comes from a host's joining or leaving.
    found = newest(folder) if ranks.may_restart() and ranks.launch_id() else None
    if found and (from_bytes(found[1], found[0]) or {}).get("launch") == ranks.launch_id():
        return
    with writing(folder):
        for path in earlier:
            path.unlink()
