"""Delays that let one CUDA stream fall behind the other, so that a race between them really corrupts a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_CYCLES_A_MILLISECOND = 2_000_000  # at 2 GHz


@contextmanager
def slow_side_stream(device: torch.device) -> Iterator[None]:
    """Delay each copy on a side stream. A step that does not wait for its batch then reads it before it is there."""
    real_to = Tensor.to

    def to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("non_blocking") and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
            torch.cuda._sleep(4 * _CYCLES_A_MILLISECOND)
        return real_to(tensor, *args, **kwargs)

    with mock.patch.object(Tensor, "to", to):
        yield


@contextmanager
def slow_main_stream(device: torch.device, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Delay each step. Without `record_stream`, a later batch then takes the memory of one that is still to be read."""

    def delay(*_: object) -> None:
        with torch.cuda.device(device):
            torch.cuda._sleep(25 * _CYCLES_A_MILLISECOND)

    with optimizer.register_step_post_hook(delay):
        yield
