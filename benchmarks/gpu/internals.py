"""All that this command needs of scalegnn beyond its public interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from benchmarks.gpu.run import require
from scalegnn.hardware.placement import DevicePlacement
from scalegnn.hardware.precision import precisions_on
from scalegnn.kernels.triton_support import verdicts


def precisions(device: str) -> tuple[str, ...]:
    """What the device computes in: fp32 first, and the best for training last."""
    return precisions_on(torch.device(device))


def replaced_kernels(device: str, *, again: bool) -> dict[str, str]:
    """Each Triton kernel whose plain torch twin runs in its place, with the reason."""
    return {name: reason for name, reason in verdicts(device, again=again).items() if reason is not None}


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
