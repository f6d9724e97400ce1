"""A forward pass and its backward pass as CUDA graphs, which autograd sees as one operation."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.parameter import is_lazy

from scalegnn.hardware.devices import idle_device_bytes, release_all, set_aside


class NotReplayableError(Exception):
    """Why a step cannot be replayed. It never reaches the user as an error."""


def trained_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: one for name, one in model.named_parameters() if one.requires_grad and not is_lazy(one)}


class _Holder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


def with_new_leaves(model: nn.Module, compute: Callable[[], Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The result of `compute` while each trained parameter is another leaf on the same memory; and those leaves.

    A parameter's own leaf may have hooks, and under DDP it is tied to the default stream, which cannot be recorded.
    """
    parameters = trained_parameters(model)
    leaves = [one.detach().requires_grad_() for one in parameters.values()]
    by_name = {f"model.{name}": leaf for name, leaf in zip(parameters, leaves, strict=True)}
    out = torch.func.functional_call(_Holder(model), by_name, (compute,))
    if [one.data_ptr() for one in leaves] != [one.data_ptr() for one in parameters.values()]:
        raise NotReplayableError("a layer moves its weights in its forward pass, as an LSTM can")
    if not out.requires_grad:
        raise NotReplayableError("the model has no weights to train")
    return out, leaves


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class RecordedPass:
    """Records `compute`, which must take all that changes from tensors that stay where they are.

    It runs `compute` twice before that, so the model's buffers and the random state change. A replay draws from the
    device's generator as it is seeded then, just as `compute` would.
    """

    def __init__(self, model: nn.Module, compute: Callable[[], Tensor], device: torch.device) -> None:
        self._model = model
        self._compute = compute  # the graphs read its tensors by their addresses, so they must stay alive
        stream = torch.cuda.Stream(device)
        with torch.cuda.device(device), torch.cuda.stream(stream):
            torch.cuda.synchronize(device)
            try:
                self._rehearse()  # this compiles kernels and fills caches
                with _refusing_waits():  # a wait would break off the recording, which CUDA recovers from badly
                    self._rehearse()
                self._record(stream)
            finally:
                torch.cuda.synchronize(device)
        self._grad_out.record_stream(torch.cuda.current_stream(device))

    def _rehearse(self) -> None:
        out, leaves = with_new_leaves(self._model, self._compute)
        torch.autograd.grad(out, leaves, torch.zeros_like(out), allow_unused=True)

    def _record(self, stream: torch.cuda.Stream) -> None:
        release_all(stream.device)  # were an old graph collected in the middle, that too would break it off
        idle = idle_device_bytes(stream.device)
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Under the default mode, what NCCL's own thread asks of CUDA would count as an error.
        with torch.cuda.graph(self._forward, stream=stream, capture_error_mode="thread_local"):
            out, leaves = with_new_leaves(self._model, self._compute)
        self._out, self._grad_out, self._rows_with_grad = out.detach(), torch.zeros_like(out), 0
        with torch.cuda.graph(self._backward, self._forward.pool(), stream, capture_error_mode="thread_local"):
            # What the forward pass saved is retained, so that a loss may go backward through it more than once.
            grads = torch.autograd.grad(out, leaves, self._grad_out, allow_unused=True, retain_graph=True)
            self._grads = torch.cat([grad.reshape(-1) for grad in grads if grad is not None])
        named = zip(trained_parameters(self._model), grads, strict=True)
        self._shapes = {name: grad.shape for name, grad in named if grad is not None}
        del out, leaves, grads
        set_aside(self, stream.device, max(0, idle_device_bytes(stream.device) - idle))

    def __call__(self, rows: int) -> Tensor:
        """The first rows of what `compute` would return. Go backward through them before the next call."""
        parameters = dict(self._model.named_parameters())
        return _Replay.apply(self, rows, *(parameters[name] for name in self._shapes))

    def forward(self, rows: int) -> Tensor:
        self._forward.replay()
        return self._out[:rows].clone()

    def backward(self, grad: Tensor) -> list[Tensor]:
        if len(grad) < self._rows_with_grad:
            self._grad_out.zero_()
        self._rows_with_grad = len(grad)
        self._grad_out[: len(grad)].copy_(grad)
        self._backward.replay()
        # They are copied, since autograd keeps what it is given, and adds the next micro-batch's to that.
        grads = self._grads.clone().split([shape.numel() for shape in self._shapes.values()])
        return [flat.view(shape) for flat, shape in zip(grads, self._shapes.values(), strict=True)]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorded: RecordedPass, rows: int, *parameters: Tensor) -> Tensor:
        ctx.recorded = recorded
        return recorded.forward(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.recorded.backward(grad)
