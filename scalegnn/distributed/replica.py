"""The model under DistributedDataParallel."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from scalegnn.distributed.world import World


class _Anchored(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor] | None) -> Tensor:
        """Every parameter is in the result, times zero: DDP waits for the gradient of each, on every rank."""
        anchor = 0 * torch.stack([one.sum() for one in self.parameters() if one.requires_grad]).sum()
        return anchor if compute is None else compute() + anchor


class Replica:
    """Making one gives every rank the weights of rank 0. So does each reduction, for buffers such as batch norm's."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self._model, self._world = model, world
        self._trained: list[bool] = []
        self._current()

    def _current(self) -> DistributedDataParallel:
        """DDP fixes the parameters that it reduces, and users freeze and thaw some between fits."""
        if (trained := [one.requires_grad for one in self._model.parameters()]) != self._trained:
            self._trained, self._wrapped = trained, DistributedDataParallel(_Anchored(self._model))
        return self._wrapped

    def unused(self) -> set[int]:
        """The parameters that have no gradient on this rank."""
        return {k for k, one in enumerate(self._model.parameters()) if one.requires_grad and one.grad is None}

    def share_buffers(self) -> None:
        if buffers := list(self._model.buffers()):
            for buffer, first in zip(buffers, self._world.first([one.cpu() for one in buffers]), strict=True):
                buffer.data.copy_(first)

    def average_gradients(self, *, some_unused: bool) -> None:
        """A pass of its own, after a rank's micro-batches: it may have had none, or have had to take them again.

        A GNN's weights fit in one of DDP's buckets, so reducing during the backward pass would overlap nothing.
        """
        unused = set.intersection(*self._world.every(self.unused())) if some_unused else set()
        self._current()(None).backward()
        for k, parameter in enumerate(self._model.parameters()):
            if k in unused:  # as on one process, where weight decay passes them by
                parameter.grad = None

    def forward(self, compute: Callable[[], Tensor], share: float) -> Tensor:
        """For a loop of the user's own. The backward pass averages gradients, this rank's multiplied by `share`."""
        out = self._current()(compute)
        out.register_hook(lambda grad: grad * share)
        return out
