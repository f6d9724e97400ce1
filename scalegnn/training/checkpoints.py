"""A folder of checkpoints. Only rank 0 touches it, so hosts need share no disk. docs/formats.md specifies it."""

import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scalegnn import ranks
from scalegnn.distributed.world import World
from scalegnn.errors import DataError, OptionError, StorageError
from scalegnn.files import atomic_file, writing
from scalegnn.options import TrainerOptions
from scalegnn.progress import warn
from scalegnn.training.state import from_bytes, to_bytes

_NAME = re.compile(r"checkpoint-(\d+)\.safetensors")


def checkpoints_in(folder: Path) -> list[Path]:
    """The newest first."""
    found = {int(match[1]): path for path in folder.glob("*") if (match := _NAME.fullmatch(path.name))}
    return [found[number] for number in sorted(found, reverse=True)]


def newest(folder: Path) -> tuple[Path, bytes] | None:
    """The newest checkpoint that is whole. None only if there is none at all."""
    for path in (paths := checkpoints_in(folder)):
        try:
            content = path.read_bytes()
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
        if from_bytes(content, path) is not None:
            return path, content
        warn(f"{path} is damaged, and is passed over.")
    if paths:
        raise DataError(f"Every checkpoint in {folder} is damaged. To start again, delete them.")
    return None


class Checkpoints:
    """`saved` is the state to go on from, if there is one."""

    def __init__(self, options: TrainerOptions, world: World) -> None:
        self.folder, self._options, self._world = Path(options.checkpoint).expanduser(), options, world
        self._kept: Path | None = None
        self._written = time.monotonic()
        found = world.on_first(lambda: self._open(options.resume or ranks.may_restart()))
        self.saved = None if found is None else from_bytes(found, self.folder)

    def _open(self, resume: bool) -> bytes | None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        if not resume and checkpoints_in(self.folder):
            raise OptionError(
                f"{self.folder} holds checkpoints. Set `resume` to go on from them, or use another folder."
            )
        self._kept, content = newest(self.folder) or (None, None)
        return content

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse now, and not hours on, a state that cannot be written."""
        to_bytes(state)

    def is_due(self, step: int) -> bool:
        every = self._options.checkpoint_steps
        return bool(every and step % every == 0) or time.monotonic() - self._written >= self._options.checkpoint_seconds

    def write(self, state: Mapping[str, Any]) -> None:
        """The last whole one stays beside it. Older and damaged ones go."""
        if self._world.rank == 0:
            earlier = checkpoints_in(self.folder)
            number = 1 + int(earlier[0].stem.rpartition("-")[2]) if earlier else 1
            with atomic_file(path := self.folder / f"checkpoint-{number:06}.safetensors") as partial:
                partial.write_bytes(to_bytes(state))
            with writing(self.folder):
                for old in {*earlier, *self.folder.glob(".checkpoint-*.partial-*")} - {self._kept}:
                    old.unlink(missing_ok=True)
            self._kept = path
        self._written = time.monotonic()
