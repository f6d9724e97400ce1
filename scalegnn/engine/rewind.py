"""Going back to before a captured step that outgrew its blocks.

The host does not wait to hear whether a batch has fitted. It asks only when it reads the losses, many steps later. So
the weights and the optimiser's state are copied whenever it has asked, and the steps since then can be taken again.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from scalegnn.algorithms.recording.calls import leaves
from scalegnn.engine.optimization import Optimization


def _copied(state: Any) -> Any:
    """A deep copy, which takes one launch for all tensors on the device."""
    tensors = [one for one in leaves(state) if isinstance(one, Tensor) and one.is_cuda and not one.is_sparse]
    copies = list(map(torch.empty_like, tensors))
    if tensors:
        torch._foreach_copy_(copies, tensors)
    return copy.deepcopy(state, dict(zip(map(id, tensors), copies, strict=True)))


@dataclass(frozen=True)
class _Saved:
    place: tuple[int, int, int]
    weights: list[Tensor]
    optimization: dict[str, Any]


class Rewind:
    def __init__(self, model: nn.Module, optimization: Optimization, device: torch.device) -> None:
        self._model, self._optimization = model, optimization
        self._saved: _Saved | None = None
        self.outgrown = torch.zeros((), dtype=torch.int64, device=device)  # -1 once a batch has not fitted

    def _weights(self) -> list[Tensor]:
        """The optimiser may also hold some that are not the model's, such as those of a loss."""
        stepped = (one for group in self._optimization.optimizer.param_groups for one in group["params"])
        tensors = dict.fromkeys([*self._model.parameters(), *self._model.buffers(), *stepped])
        return [one.detach() for one in tensors if not is_lazy(one)]

    def before_step(self, epoch: int, index: int, done: int) -> None:
        """The step's place is given as `Loop.steps` takes it."""
        if self._saved is None:
            self._saved = _Saved((epoch, index, done), *_copied((self._weights(), self._optimization.state_dict())))

    def go_back_if_outgrown(self) -> tuple[int, int, int] | None:
        """Returns the place of the first step that it has undone, if it has. This waits for the device."""
        saved, self._saved = self._saved, None
        if saved is None or not self.outgrown.item():
            return None
        self.outgrown.zero_()
        torch._foreach_copy_(self._weights(), saved.weights)
        self._optimization.load_state_dict(saved.optimization)
        return saved.place
