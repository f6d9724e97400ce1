"""The model under DistributedDataParallel."""

from collections.abc import Callable, Set

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from scalegnn.distributed.row_gradients import average_row_gradients
from scalegnn.distributed.world import World
from scalegnn.embeddings.table import Tables


def _sparse_tables(model: nn.Module) -> list[Tensor]:
    """The weights whose gradients hold only the rows that a step read. NCCL cannot reduce those."""
    layers = (part for part in model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag))
    return list(dict.fromkeys(part.weight for part in layers if part.sparse))


class _Anchored(nn.Module):
    """DDP sees neither the sparse tables, nor the lazy layers that have never been called."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.spare = nn.Parameter(torch.zeros(1, device=device))  # DDP refuses to have nothing to reduce
        tables = set(_sparse_tables(model))
        named = [*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False)]
        self._ddp_params_and_buffers_to_ignore = [name for name, one in named if is_lazy(one) or one in tables]
        self._reduced = [one for one in self.parameters() if one.requires_grad and not (is_lazy(one) or one in tables)]

    def forward(self, compute: Callable[[], Tensor] | None) -> Tensor:
        """Every parameter is in the result, with a gradient of zero: DDP waits for that of each, on every rank."""
        anchor = torch.stack([one.flatten()[:0].sum() for one in self._reduced]).sum()
        return anchor if compute is None else compute() + anchor


def _without_parameters(compute: Callable[[], Tensor] | None) -> Tensor:
    """As when only embeddings are learned. DDP refuses such a model, and has nothing to reduce."""
    anchor = torch.zeros((), requires_grad=True)
    return anchor if compute is None else compute() + anchor


class Replica:
    """Making one gives every rank the weights of rank 0. So does each reduction, for buffers such as batch norm's."""

    def __init__(self, model: nn.Module, world: World, embeddings: Tables) -> None:
        self._model, self._world, self._embeddings = model, world, embeddings
        self._tables: list[Tensor] = []
        self._trained: list[bool] = []
        self._current()

    def _current(self) -> Callable[[Callable[[], Tensor] | None], Tensor]:
        """DDP fixes the parameters that it reduces, and users freeze and thaw some between fits."""
        if not any(trained := [one.requires_grad and not is_lazy(one) for one in self._model.parameters()]):
            return _without_parameters
        if trained != self._trained:
            device, self._tables = next(self._model.parameters()).device, _sparse_tables(self._model)
            self._trained, self._wrapped = trained, DistributedDataParallel(_Anchored(self._model, device))
            for table in self._tables:
                dist.broadcast(table.data, 0)
        return self._wrapped

    def share_buffers(self) -> None:
        if buffers := [one for one in self._model.buffers() if not is_lazy(one)]:
            for buffer, first in zip(buffers, self._world.first([one.cpu() for one in buffers]), strict=True):
                buffer.data.copy_(first)

    def average_gradients(self, *, has_items: bool, idle: Set[Tensor]) -> None:
        """A pass of its own, after a rank's micro-batches: it may have had none, or have had to take them again.

        A GNN's weights fit in one of DDP's buckets, so reducing during the backward pass would overlap nothing.
        `idle` are parameters that are known to get no gradient on any rank.
        """
        trained = [one for one in self._model.parameters() if one.requires_grad and not is_lazy(one)]
        flags = [has_items, *(one.grad is not None for one in trained)]
        of_any_rank = self._world.start_any(flags)
        # A rank that has every gradient that can be had knows the answer, and need not wait for it.
        if not has_items or any(one.grad is None and one not in idle for one in trained):
            flags = of_any_rank()
        if flags[0]:
            self._current()(None).backward()
            self._average_tables()
        for parameter, has_gradient in zip(trained, flags[1:], strict=True):
            if not has_gradient:  # as on one process, where weight decay passes it by
                parameter.grad = None

    def _average_tables(self) -> None:
        """Only the rows that were read travel. The optimiser then gets what it would on one process."""
        average_row_gradients(self._embeddings, self._world)
        for table in self._tables:
            own = table.grad
            if own is not None:
                own = (own.coalesce() if own.is_sparse else own).cpu()
            # A dense gradient comes of using the table's weight directly, and must be first in a sum.
            if found := sorted((one for one in self._world.every(own) if one is not None), key=lambda g: g.is_sparse):
                table.grad = (sum(found[1:], found[0]) / self._world.size).to(table.device)

    def forward(self, compute: Callable[[], Tensor], share: float) -> Tensor:
        """For a loop of the user's own. The backward pass averages gradients, this rank's multiplied by `share`."""
        out = self._current()(compute)

        def scaled(grad: Tensor) -> Tensor:
            if self._tables or self._embeddings:  # once this backward pass has ended, as DDP does
                torch.autograd.Variable._execution_engine.queue_callback(self._average_tables)
            return grad * share

        out.register_hook(scaled)
        return out
