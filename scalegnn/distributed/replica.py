"""The executor under DistributedDataParallel."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class _Anchored(nn.Module):
    def __init__(self, executor: nn.Module) -> None:
        super().__init__()
        self.executor = executor

    def forward(self, compute: Callable[[], Tensor] | None) -> Tensor:
        """Every parameter is in the result, times zero: DDP waits for the gradient of each, on every rank."""
        anchor = 0 * torch.stack([one.sum() for one in self.parameters() if one.requires_grad]).sum()
        return anchor if compute is None else compute() + anchor


class Replica:
    """Making one gives every rank the weights of rank 0. So does each reduction, for buffers such as batch norm's."""

    def __init__(self, executor: nn.Module) -> None:
        self._wrapped = DistributedDataParallel(_Anchored(executor))

    def average_gradients(self) -> None:
        """A pass of its own, after a rank's micro-batches: it may have had none, or have had to take them again.

        A GNN's weights fit in one of DDP's buckets, so reducing during the backward pass would overlap nothing.
        """
        self._wrapped(None).backward()

    def forward(self, compute: Callable[[], Tensor], share: float) -> Tensor:
        """For a loop of the user's own. The backward pass averages gradients, this rank's multiplied by `share`."""
        out = self._wrapped(compute)
        out.register_hook(lambda grad: grad * share)
        return out
