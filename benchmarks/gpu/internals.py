"""All that this command needs of scalegnn beyond its public interface."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from benchmarks.gpu.run import require
from scalegnn.engine.rewind import Rewind
from scalegnn.hardware.placement import DevicePlacement
from scalegnn.hardware.precision import precisions_on
from scalegnn.kernels.triton_support import verdicts
from scalegnn.sampling import fixed_shapes


def precisions(device: str) -> tuple[str, ...]:
    """What the device computes in: fp32 first, and the best for training last."""
    return precisions_on(torch.device(device))


def replaced_kernels(device: str, *, again: bool) -> dict[str, str]:
    """Each Triton kernel whose plain torch twin runs in its place, with the reason."""
    return {name: reason for name, reason in verdicts(device, again=again).items() if reason is not None}


@contextmanager
def without_falling_back() -> Iterator[None]:
    """Raise the warning that `capture` is off. Otherwise the ordinary path would pass in its place."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*`capture` is off")
        yield


@contextmanager
def without_margins() -> Iterator[None]:
    """Captured steps get room for just the largest batch so far, so some must be taken again."""
    go_back, places = Rewind.go_back_if_outgrown, []

    def watched(rewind: Rewind) -> object:
        places.append(go_back(rewind))
        return places[-1]

    with (
        mock.patch.object(fixed_shapes, "room_for", lambda count, seeds: count + 1),
        mock.patch.object(Rewind, "go_back_if_outgrown", watched),
    ):
        yield
    require(any(places), "No step outgrew its blocks.")


@contextmanager
def caching_only(rows: int) -> Iterator[None]:
    """For a Trainer that is built in this block. The planner would cache all rows of a small graph, and miss none."""
    initialise = DevicePlacement.__init__

    def with_few_rows(placement: DevicePlacement, *args: object, **kwargs: object) -> None:
        initialise(placement, *args, **kwargs)
        placement.cached_rows = rows

    with mock.patch.object(DevicePlacement, "__init__", autospec=True, side_effect=with_few_rows) as patched:
        yield
    require(patched.called, f"The cache could not be limited to {rows} rows.")
