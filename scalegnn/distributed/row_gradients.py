"""Averaging the gradients of learned embeddings over the ranks. Only the rows that some rank read travel."""

import torch

from scalegnn.distributed.world import World
from scalegnn.embeddings.table import Tables


def average_row_gradients(tables: Tables, world: World) -> None:
    """Every rank adds up the same parts in the same order, so their tables stay equal bit for bit."""
    if not tables:
        return
    taken = [table.gradient.take() for table in tables.values()]
    counts = torch.zeros(len(tables), world.size, dtype=torch.int64)  # of rows, plus one; 0: no gradient
    counts[:, world.rank] = torch.tensor([0 if own is None else len(own[0]) + 1 for own in taken])
    world.add_up(counts, counts.device)
    for table, of_ranks in zip(tables.values(), counts.tolist(), strict=True):
        own, device = taken.pop(0), table.gradient.parameter.device
        for rank, count in enumerate(of_ranks):
            if not count:
                continue
            if rank == world.rank and own is not None:
                rows, gradient, own = torch.as_tensor(own[0]), own[1], None
            else:
                rows = torch.empty(count - 1, dtype=torch.int64, device=table.device)
                gradient = torch.empty(count - 1, table.shape[1], device=device)
            if count > 1:
                world.broadcast(rows, rank, table.device)
                world.broadcast(gradient, rank, device)
            table.gradient.add(table.beside_values(rows), gradient)
        if table.gradient.parameter.grad is not None:
            table.gradient.parameter.grad /= world.size
