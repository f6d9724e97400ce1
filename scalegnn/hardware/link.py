"""The way from the host to a device: pinned buffers, and on CUDA a stream beside the one that computes."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

# A large array goes in pieces, so that it is never pinned whole.
_PIECE_BYTES = 64 << 20
# Where the side stream had got to; None on a device that has no streams.
Mark: TypeAlias = "torch.cuda.Event | None"


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    """NumPy has no bfloat16, so uint16 holds its bits."""
    return torch.bfloat16 if dtype == np.uint16 else getattr(torch, dtype.name)


class Link:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.sent_bytes = 0

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Tensor, np.ndarray]:
        """Host memory to fill as an array and then `send`. torch reuses it only once that copy has ended."""
        tensor = torch.empty(shape, dtype=torch_dtype(dtype), pin_memory=self._stream is not None)
        return tensor, (tensor.view(torch.int16) if dtype == np.uint16 else tensor).numpy().view(dtype)

    def send(self, tensor: Tensor) -> Tensor:
        self.sent_bytes += tensor.nbytes
        return tensor.to(self.device, non_blocking=self._stream is not None)

    def fill(self, tensor: Tensor, array: np.ndarray) -> None:
        """Copy a small array into a tensor that is on the device already."""
        pinned, view = self.buffer(array.shape, array.dtype)
        view[...] = array
        self.sent_bytes += pinned.nbytes
        tensor.copy_(pinned, non_blocking=self._stream is not None)

    def upload(self, array: np.ndarray) -> Tensor:
        if array.nbytes <= _PIECE_BYTES or len(array) == 1:
            tensor, view = self.buffer(array.shape, array.dtype)
            view[...] = array
            return self.send(tensor)
        out = torch.empty(array.shape, dtype=torch_dtype(array.dtype), device=self.device)
        step = max(1, _PIECE_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            out[start : start + step] = self.upload(array[start : start + step])
            self.drain()
        return out

    def move(self, thing: Any) -> Any:
        """`thing`, with every array in it on the device. It is the same object if it holds none on the host."""
        if isinstance(thing, np.ndarray):
            return self.upload(thing)
        if isinstance(thing, Tensor) or hasattr(thing, "sparse_sizes"):
            return thing.to(self.device)
        parts = dict(enumerate(thing)) if isinstance(thing, tuple) else _parts(thing)
        # A whole graph is the same block at every layer, and goes only once.
        moved = {key: self.move(part) for key, part in {id(part): part for part in parts.values()}.items()}
        if all(moved[id(part)] is part for part in parts.values()):
            return thing
        if isinstance(thing, tuple):
            return tuple(moved[id(part)] for part in thing)
        if isinstance(thing, dict):
            return {key: moved[id(part)] for key, part in thing.items()}
        return dataclasses.replace(thing, **{str(name): moved[id(part)] for name, part in parts.items()})

    def drain(self) -> None:
        """Wait for what this thread has started on the device."""
        if self._stream is not None:
            torch.cuda.current_stream(self.device).synchronize()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Work in this block overlaps the step that is being computed."""
        if self._stream is None:
            yield
            return
        # A new thread starts on GPU 0, and going back to that GPU's stream would open a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def mark(self) -> Mark:
        """Call after the work done `aside`, and pass the result to `receive`."""
        return None if self._stream is None else self._stream.record_event()

    def receive(self, mark: Mark, made: object) -> None:
        """Make this thread's stream, and not the host, wait for the mark, and keep `made` alive for that stream."""
        if mark is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(mark)
            for tensor in _tensors(made):
                if tensor.is_cuda:
                    tensor.record_stream(stream)


def _parts(thing: object) -> dict[str, object]:
    if isinstance(thing, dict):
        return thing
    if not dataclasses.is_dataclass(thing):
        return {}
    return {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing) if field.init}


def _tensors(thing: object) -> Iterator[Tensor]:
    if isinstance(thing, Tensor):
        strided = thing.layout == torch.strided
        yield from [thing] if strided else [thing.crow_indices(), thing.col_indices(), thing.values()]
    elif hasattr(thing, "sparse_sizes"):
        yield from _tensors(list(vars(vars(thing)["storage"]).values()))
    else:
        for part in thing if isinstance(thing, tuple | list) else _parts(thing).values():
            yield from _tensors(part)
