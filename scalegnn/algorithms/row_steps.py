"""Row steps: what a layer does to each row after message passing. Neighbouring ones fuse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.sparse.dense import dense
from scalegnn.sparse.matrix import Rows, as_tensor

RowStep = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Dense:
    """dropout(relu(x @ weight.T + bias)), each part optional."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    relu: bool = False
    dropout: float = 0.0

    def __call__(self, x: Rows) -> Tensor:
        return dense(x, self.weight, self.bias, relu=self.relu, dropout=self.dropout)


def has_hooks(module: nn.Module, *, recurse: bool = True) -> bool:
    """Whether calling `module` runs code that its class does not show, which a fused kernel would skip."""
    for part in module.modules() if recurse else [module]:
        for name, value in vars(part).items():
            if name == "forward" or (name.endswith("_hooks") and "state_dict" not in name and value):
                return True
    return False


def is_plain_linear(step: object) -> TypeGuard[nn.Linear]:
    return isinstance(step, nn.Module) and type(step) in (nn.Linear, pyg.Linear) and not has_hooks(step)


def fuse(steps: Sequence[RowStep | None]) -> list[RowStep]:
    """The same computation in fewer passes: Linear, ReLU and Dropout in a row become one Dense."""
    fused: list[RowStep] = []
    for step in steps:
        if step is None:
            continue
        last = fused[-1] if fused and isinstance(fused[-1], Dense) else None
        if not isinstance(step, nn.Module) or has_hooks(step):
            fused.append(step)
        elif is_plain_linear(step):
            fused.append(Dense(step.weight, step.bias))
        elif type(step) is nn.Identity or (type(step) is nn.Dropout and not (step.training and step.p)):
            continue
        elif type(step) is nn.ReLU:
            if last is None:
                fused.append(Dense(relu=True))
            else:
                fused[-1] = replace(last, relu=True)
        elif type(step) is nn.Dropout and step.p < 1:
            if last is None or last.dropout:
                fused.append(Dense(dropout=step.p))
            else:
                fused[-1] = replace(last, dropout=step.p)
        else:
            fused.append(step)
    return fused


def apply_steps(steps: Sequence[RowStep], x: Rows) -> Tensor:
    """Sparse rows stay sparse if the first step can multiply them."""
    for step in steps:
        if isinstance(step, Dense) and step.weight is not None:
            x = step(x)
        elif len(x) == 1 and isinstance(step, pyg.BatchNorm | pyg.InstanceNorm | nn.BatchNorm1d) and step.training:
            x = _without_statistics(step, as_tensor(x))
        else:
            x = step(as_tensor(x))
    return as_tensor(x)


def _without_statistics(norm: nn.Module, x: Tensor) -> Tensor:
    """An epoch's last batch can be a single row, which has no variance: running statistics stand in."""
    try:
        return norm.eval()(torch.cat([x, x]))[:1]
    finally:
        norm.train()
