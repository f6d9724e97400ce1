"""A folder of checkpoints. Only rank 0 touches it, so hosts need share no disk. docs/formats.md specifies it."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from scalegnn import ranks
from scalegnn.distributed.joining import agent_id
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
        self._agents = sorted({agent for agent in world.every(agent_id()) if agent})
        found = world.on_first(self._open)
        self.saved = None if found is None else from_bytes(found, self.folder)
        self._latest: bytes | None = None

    def _open(self) -> bytes | None:
        options = self._options
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        self._known = checkpoints_in(self.folder)[:1]
        if options.overwrite:  # the old ones go with the first write. But a restart must not start afresh again
            with suppress(DataError):
                found = newest(self.folder) if ranks.may_restart() else None
                if found and set((from_bytes(found[1], found[0]) or {}).get("agents", ())) & set(self._agents):
                    self._kept = found[0]
                    return found[1]
            return None
        if self._known and not (options.resume or ranks.may_restart()):
            raise OptionError(f"{self.folder} holds checkpoints. Set `resume` to go on from them, or `overwrite`.")
        self._kept, content = newest(self.folder) or (None, None)
        return content

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse now, and not hours on, a state that cannot be written or a folder that another run has taken."""
        to_bytes(state)
        self._world.on_first(self._check_still_ours)

    def _check_still_ours(self) -> None:
        if checkpoints_in(self.folder)[:1] not in ([], self._known):
            raise StorageError(f"Another run has written to {self.folder}. Give each run a folder of its own.")

    def end_fit(self, *, finished: bool) -> None:
        """After an interruption or an error, the next `fit` goes on from the latest checkpoint."""
        if finished:
            self.saved = None
        elif self._latest is not None:
            self.saved = from_bytes(self._latest, self.folder)
        self._latest = None

    def is_due(self, step: int) -> bool:
        every = self._options.checkpoint_steps
        return bool(every and step % every == 0) or time.monotonic() - self._written >= self._options.checkpoint_seconds

    def write(self, state: Mapping[str, Any]) -> None:
        """The last whole one stays beside it. Older and damaged ones go."""
        content = to_bytes({**state, "agents": self._agents})
        if self._world.rank == 0:
            self._check_still_ours()
            earlier = checkpoints_in(self.folder)
            number = 1 + int(earlier[0].stem.rpartition("-")[2]) if earlier else 1
            with atomic_file(path := self.folder / f"checkpoint-{number:06}.safetensors") as partial:
                partial.write_bytes(content)
            self._known = [path]
            with writing(self.folder):
                for old in {*earlier, *self.folder.glob(".checkpoint-*.partial-*")} - {self._kept}:
                    old.unlink(missing_ok=True)
            self._kept = path
        self._written, self._latest = time.monotonic(), content
