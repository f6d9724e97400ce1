"""The processes of a run, and what they tell each other. With one process, everything here is free."""

import atexit
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from scalegnn import ranks
from scalegnn.distributed.joining import TIMEOUT, join, share_threads
from scalegnn.distributed.watchdog import Watchdog
from scalegnn.errors import OptionError, RankError, ScaleGNNError

_Value = TypeVar("_Value")
_PIECE_ELEMENTS, _MOST_SUMMED = 1 << 22, 8
_NETWORK_WORDS = ("gloo", "nccl", "connection", "socket")


class World:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self._calls, self._depth = 0, 0
        self._watchdog: Watchdog | None = None
        if size > 1:
            # Numbers that steer the run go through the host, so that none waits for a GPU.
            self._control = dist.new_group(backend="gloo", timeout=TIMEOUT)
            if "MASTER_PORT" in os.environ:
                self._watchdog = Watchdog(f"scalegnn/{self.first(uuid.uuid4().hex)}", rank, size)
                atexit.register(self._watchdog.close)
                self.sum([0])

    @property
    def share(self) -> tuple[int, int]:
        return self.rank, self.size

    def sum(self, values: Sequence[float], call: str = "") -> list[float]:
        """Of a few numbers. All sums have one shape and carry the name of their `call`, so a stray one is noticed."""
        return self.start_sum(values, call)()

    def start_sum(self, values: Sequence[float], call: str = "") -> Callable[[], list[float]]:
        """Like `sum`, but nothing waits until the result is called for, which it need never be."""
        assert len(values) <= _MOST_SUMMED
        if self.size == 1:
            return lambda: list(values)
        tag = xxhash.xxh3_64_intdigest(call.encode()) >> 48
        total = torch.tensor([tag, tag**2, *values, *[0] * (_MOST_SUMMED - len(values))], dtype=torch.float64)
        reduction = dist.all_reduce(total, group=self._control, async_op=True)

        def result() -> list[float]:
            reduction.wait()
            tags, squares, *sums = total.tolist()
            if int(tags) ** 2 != self.size * int(squares):
                what = "Another rank made a call alone"
                if call:
                    what = f"Rank {self.rank} called `{call}`, and another did not"
                raise OptionError(f"{what}. Call `fit`, `evaluate` and `predict` on every rank, in callbacks too.")
            return sums[: len(values)]

        return result

    def start_any(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        """For each flag, whether any rank has set it. As with `start_sum`, only calling the result waits."""
        counts = torch.tensor(flags, dtype=torch.int32)
        reduction = dist.all_reduce(counts, group=self._control, async_op=True)

        def result() -> list[bool]:
            reduction.wait()
            return (counts > 0).tolist()

        return result

    def first(self, value: _Value) -> _Value:
        """Rank 0's value."""
        if self.size > 1:
            dist.broadcast_object_list(box := [value], 0, self._control)
            return box[0]
        return value

    def every(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._control)
        return values

    def on_first(self, job: Callable[[], _Value]) -> _Value:
        """Run `job` on rank 0. All get its result, or raise the user's mistake that it met."""
        outcome: list[_Value | ScaleGNNError] = []
        if self.rank == 0:
            try:
                outcome.append(job())
            except ScaleGNNError as error:
                outcome.append(error)
        (result,) = self.first(outcome)
        if isinstance(result, ScaleGNNError):
            raise result
        return result

    def agree(self, value: object) -> bool:
        """Whether all ranks have the same, by its repr."""
        if self.size == 1:
            return True
        digest = xxhash.xxh3_64_intdigest(repr(value).encode()) >> 1
        dist.all_reduce(bounds := torch.tensor([digest, -digest]), dist.ReduceOp.MAX, self._control)
        return int(bounds.sum()) == 0

    def run_of(self, count: int, rank: int | None = None) -> slice:
        """A rank's share of so many rows."""
        rank = self.rank if rank is None else rank
        return slice(count * rank // self.size, count * (rank + 1) // self.size)

    def _in_pieces(self, matrix: Tensor, device: torch.device) -> Iterator[tuple[Tensor, dist.ProcessGroup | None]]:
        """Each piece where it travels best, and its group. What happens to it there is copied back."""
        for piece in matrix.view(-1).split(_PIECE_ELEMENTS):
            moved = piece.to(device) if device.type == "cuda" else piece.cpu()
            yield moved, None if moved.is_cuda else self._control
            if moved is not piece:
                piece.copy_(moved)

    def gather_runs(self, matrix: Tensor, device: torch.device) -> None:
        """Each rank has filled its `run_of` the rows. Fill the rest."""
        for rank in range(self.size):
            self.broadcast(matrix[self.run_of(len(matrix), rank)], rank, device)

    def broadcast(self, matrix: Tensor, rank: int, device: torch.device) -> None:
        """Fill it with what that rank has."""
        for piece, group in self._in_pieces(matrix, device) if self.size > 1 else ():
            dist.broadcast(piece, rank, group)

    def add_up(self, matrix: Tensor, device: torch.device) -> None:
        for piece, group in self._in_pieces(matrix, device) if self.size > 1 else ():
            dist.all_reduce(piece, group=group)

    @contextmanager
    def together(self, name: str, *, steady: bool = True) -> Iterator[None]:
        """Around a call that every rank makes. If one fails, the others end with a message that names it.

        A rank that is not `steady` may fall silent for long, as in METIS, which holds Python's lock.
        """
        if self.size == 1 or self._depth:
            self.sum([], name)
            yield
            return
        watchdog, self._depth, self._calls = self._watchdog, 1, self._calls + 1
        if watchdog:
            watchdog.call = self._calls
            watchdog.set_steady(steady)
        try:
            self.sum([], name)
            yield
        except BaseException as error:
            broken = isinstance(error, RuntimeError) and any(word in str(error).lower() for word in _NETWORK_WORDS)
            if watchdog and broken and not isinstance(error, ScaleGNNError) and (message := watchdog.diagnose()):
                raise RankError(f"{message} Rank {self.rank} cannot finish `{name}` without it.") from None
            if watchdog and isinstance(error, Exception):
                watchdog.report_own(error)
            raise
        finally:
            self._depth = 0
            if watchdog:
                watchdog.set_steady(False)
                watchdog.call = None


ALONE = World()


@cache
def _world_of(group: object) -> World:
    share_threads()
    return World(dist.get_rank(), dist.get_world_size())


def current_world() -> World:
    """The first call under torchrun joins the others. A process group of the user's own is used as it is."""
    if ranks.world_size() == 1:
        return ALONE
    if not dist.is_initialized():
        join()
    return _world_of(dist.group.WORLD)
