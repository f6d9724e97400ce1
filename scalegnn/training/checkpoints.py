"""A folder of checkpoints. Only rank 0 touches it, so hosts need share no disk. docs/formats.md specifies it."""

import re
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from scalegnn import ranks
from scalegnn.distributed.joining import agent_id
from scalegnn.distributed.world import ALONE, World
from scalegnn.errors import DataError, OptionError, WriterError
from scalegnn.options import TrainerOptions
from scalegnn.progress import warn
from scalegnn.training.large_arrays import LargeArrays, files_of, read_piece, read_pieces
from scalegnn.training.run_store import Bucket, Folder, is_piece, rescue_folder, run_store_at
from scalegnn.training.serialization import ARRAYS, State, from_bytes, to_bytes

_NAME = re.compile(r"checkpoint-(\d+)\.safetensors")


def checkpoints_in(folder: Folder | Bucket) -> list[str]:
    """The newest first."""
    found = {int(match[1]): name for name in folder.names() if (match := _NAME.fullmatch(name))}
    return [found[number] for number in sorted(found, reverse=True)]


def _is_ours(name: str) -> bool:
    """A piece of a large array, or a file that a killed run was writing."""
    return is_piece(name) or re.fullmatch(r"\.(checkpoint|array)-.*\.partial-.*", name) is not None


def _is_whole(folder: Folder | Bucket, state: State | None) -> bool:
    if state is None:
        return False
    try:
        for entry in state.get(ARRAYS, {}).values():
            for _ in read_pieces(folder, entry):
                pass
    except DataError:
        return False
    return True


def newest(folder: Folder | Bucket) -> tuple[str, bytes] | None:
    """The newest checkpoint that is whole. None only if there is none at all."""
    for name in (names := checkpoints_in(folder)):
        if _is_whole(folder, from_bytes(content := folder.read(name), f"{folder}/{name}")):
            return name, content
        warn(f"{folder}/{name} is damaged, and is passed over.")
    if names:
        raise DataError(f"Every checkpoint in {folder} is damaged. To start again, delete them.")
    return None


class Checkpoints:
    """`saved` is the state to go on from, if there is one."""

    def __init__(self, options: TrainerOptions, world: World) -> None:
        assert options.checkpoint is not None
        self.folder, self._options, self._world = run_store_at(options.checkpoint), options, world
        self._kept: str | None = None
        self._written = time.monotonic()
        self._agents = sorted({agent for agent in world.every(agent_id()) if agent})
        found = world.on_first(self._open)
        self.saved = None if found is None else from_bytes(found, self.folder)
        self._kept_pieces = files_of((self.saved or {}).get(ARRAYS, {}))  # they are known to be whole
        self._latest: bytes | None = None

    @classmethod
    def for_rescue(cls, options: TrainerOptions) -> "Checkpoints":
        """For a run that was to keep none."""
        return cls(replace(options, checkpoint=rescue_folder(), overwrite=True), ALONE)

    def _open(self) -> bytes | None:
        options = self._options
        self.folder.create()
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

    def check(self, state: State) -> None:
        """Refuse now, and not hours on, a state that cannot be written or a folder that another run has taken."""
        to_bytes(state | {ARRAYS: {}})
        self._world.on_first(self._own_checkpoints)

    def _own_checkpoints(self) -> list[str]:
        """Those in the folder, the newest first. It raises if another run has added one."""
        if (names := checkpoints_in(self.folder))[:1] not in ([], self._known):
            raise WriterError(f"Another run has written to {self.folder}. Give each run a folder of its own.")
        return names

    def end_fit(self, *, finished: bool) -> None:
        """After an interruption or an error, the next `fit` goes on from the latest checkpoint."""
        if finished:
            self.saved = None
        elif self._latest is not None:
            self.saved = from_bytes(self._latest, self.folder)
        self._latest = None

    def is_step(self, step: int) -> bool:
        every = self._options.checkpoint_steps
        return every is not None and step % every == 0

    def is_time(self) -> bool:
        return time.monotonic() - self._written >= self._options.checkpoint_seconds

    def write(self, state: State) -> None:
        """The last whole one stays beside it. Older and damaged ones go."""
        large = LargeArrays(state.get(ARRAYS, {}))
        content = to_bytes(state | {"agents": self._agents} | ({ARRAYS: large.entries} if large.entries else {}))
        if self._world.rank == 0:
            earlier, found = self._own_checkpoints(), self.folder.names()
            for piece in sorted(large.files.keys() - (self._kept_pieces & found)):
                if piece in found:  # it may be why a later checkpoint was passed over
                    self.folder.delete(piece)
                self.folder.add(piece, large.files[piece]())
            number = 1 + int(re.sub(r"\D", "", earlier[0])) if earlier else 1
            self.folder.add(name := f"checkpoint-{number:06}.safetensors", content)
            self._known = [name]
            unused = set(filter(_is_ours, self.folder.names())) - self._kept_pieces - large.files.keys()
            for old in [*(one for one in earlier if one != self._kept), *unused]:
                self.folder.delete(old)
            self._kept, self._kept_pieces = name, set(large.files)
        self._written, self._latest = time.monotonic(), content

    def read_array(self, name: str, out: Tensor) -> None:
        """Fill `out` with one of the large arrays of `saved`, on every rank."""
        assert self.saved is not None
        entry = self.saved.get(ARRAYS, {}).get(name)
        if entry is None or entry["shape"] != list(out.shape):
            raise OptionError(f"The checkpoint in {self.folder} has other embeddings. Use another folder.")
        for number in range(len(entry["xxh3_128"])):
            rows, values = self._world.on_first(partial(read_piece, self.folder, entry, number))
            out[rows] = torch.from_numpy(values)
