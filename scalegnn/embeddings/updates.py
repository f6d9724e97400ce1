"""Making any optimiser's step update the embeddings too."""

import torch
from torch import nn
from torch.optim import Optimizer

from scalegnn.embeddings.gradient import RowGradient
from scalegnn.embeddings.table import Tables

_Arguments = tuple[tuple[object, ...], dict[str, object]]


class SparseUpdates:
    """Whatever the optimiser does to the model, the tables take SparseAdam's steps, at its learning rate."""

    def __init__(self, tables: Tables, device: torch.device) -> None:
        self.tables, self.steps = tables, 0
        for table in tables.values():
            table.gradient = RowGradient(table.shape, device)

    @property
    def parameters(self) -> list[nn.Parameter]:
        """They stand for the rows that have a gradient."""
        return [table.gradient.parameter for table in self.tables.values()]

    def join(self, optimizer: Optimizer) -> None:
        """The parameters go in its first group, so a scheduler that was built for it needs to know nothing of them."""
        if self.tables:
            held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            optimizer.param_groups[0]["params"].extend(one for one in self.parameters if one not in held)
            optimizer.register_step_pre_hook(self._before_step)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> _Arguments | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._update(optimizer)
            return None

        def then_update() -> object:
            loss = closure()
            self._update(optimizer)
            return loss

        return args[:1], kwargs | {"closure": then_update}

    @torch.no_grad()
    def _update(self, optimizer: Optimizer) -> None:
        """It takes the gradients away, so the optimiser itself passes these parameters by."""
        taken = [(table, found) for table in self.tables.values() if (found := table.gradient.take()) is not None]
        # A GradScaler leaves it to a fused optimiser to skip an overflow, and to undo the scale.
        overflowed, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
        if not taken or (overflowed is not None and overflowed.item()):
            return
        self.steps += 1
        for table, (rows, gradient) in taken:
            own = (group for group in optimizer.param_groups if table.gradient.parameter in set(group["params"]))
            table.update(rows, gradient if scale is None else gradient / scale, float(next(own)["lr"]), self.steps)
