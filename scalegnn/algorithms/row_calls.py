"""Recorded calls that keep to each node's own row, as the steps and joins of operations."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn

from scalegnn.algorithms.recording.calls import Attribute, Call, Value, leaves
from scalegnn.algorithms.recording.replay import Replay
from scalegnn.algorithms.row_steps import Dense, RowStep
from scalegnn.sparse.matrix import Rows, as_tensor

_RELU = nn.ReLU()


def joined(value: Value, replay: Replay, device: Callable[[], torch.device]) -> Callable[[Sequence[Rows], int], Tensor]:
    def join(rows: Sequence[Rows], count: int) -> Tensor:
        given = {read: read.from_matrix(as_tensor(x)) for read, x in zip(replay.rows, rows, strict=True)}
        (out,) = replay(given, {value.node_type: count}, next(iter(given.values())).device if given else device())
        return value.as_matrix(out)

    return join


def module_of(value: Value) -> nn.Module | None:
    """The module that makes this matrix of one other, with no further argument."""
    call = value.call
    if call is None or call.module is None or not _is_on_a_matrix(value, call):
        return None
    others = [leaf for leaf in leaves(call.arguments) if leaf is not None and leaf is not call.reads[0]]
    return None if others or (call.changes and type(call.module) is not nn.ReLU) else call.module


def _is_on_a_matrix(value: Value, call: Call) -> bool:
    if (
        len(call.reads) != 1
        or len(call.results) != 1
        or not call.has_gradient
        or call.arguments[0][:1] != (*call.reads,)
    ):
        return False
    return all(one.is_matrix and one.sample.dtype == torch.float32 for one in (value, *call.reads))


@lru_cache(maxsize=16)
def _dropout(rate: float) -> nn.Dropout:
    return nn.Dropout(rate)


def step_of(value: Value, join: Callable[[Sequence[Rows], int], Tensor]) -> Callable[[], RowStep | None]:
    """For a value that is made of one other. Linear maps, ReLU and dropout become steps that can fuse."""
    call = value.call
    assert call is not None
    if (module := module_of(value)) is not None:
        return lambda: module
    if _is_on_a_matrix(value, call):
        tensors = [*call.arguments[0][1:], *call.arguments[1].values()]
        if call.name in ("relu", "relu_"):
            return lambda: _RELU
        if call.function is nn.functional.dropout:  # it passes on all but the rows by name
            return lambda: _dropout(call.arguments[1]["p"]) if call.arguments[1]["training"] else None
        if (
            call.name == "linear"
            and not call.arguments[1]
            and all(isinstance(one, Attribute | None) for one in tensors)
        ):
            return lambda: Dense(*(getattr(one.module, one.name) for one in tensors if isinstance(one, Attribute)))
    return lambda: lambda x: join([x], len(x))
