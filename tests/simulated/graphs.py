"""CUDA graphs on the stand-in.

A graph keeps each launch with the memory that it read and wrote, and with the host's numbers as they were. A replay
makes those launches again, and runs none of the Python that issued them. While a graph is recorded, a GPU computes
nothing. The stand-in must, to learn shapes, so afterwards it undoes every write and makes all new floats NaN.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated.tensors import inner_of, mapped


def frozen(arguments):
    """The CPU tensors that hold them. A kernel gets a host tensor without dimensions as a number."""

    def freeze(tensor):
        inner = inner_of(tensor)
        return inner.clone() if inner is tensor and not tensor.dim() else inner.detach()

    return mapped(freeze, arguments)


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.inner.untyped_storage())


class Graph:
    """`launches` holds the name of each kernel and copy in it, and `replays` counts its replays."""

    def __init__(self, gpu):
        self._gpu, self.launches, self.replays, self.error = gpu, [], 0, None
        self._calls, self._uses, self._own, self._before = [], {}, {}, {}
        self.stream, self._is_ready, self._draws = None, False, False

    def pool(self):
        return id(self), 0

    def add_call(self, function, arguments):
        self._calls.append((function, frozen(arguments)))

    def add_memory(self, allocation, inner):
        self._own[allocation] = inner.detach()

    def before_write(self, tensors):
        with _disable_current_modes():
            for tensor in tensors:
                if tensor.allocation not in self._own and tensor.allocation not in self._before:
                    self._before[tensor.allocation] = _bytes_of(tensor), _bytes_of(tensor).clone()

    def add_launch(self, name, reads, writes, stream):
        if stream is not self.stream:
            self._gpu.fail(f"{name} was launched on {stream} while a graph was recorded on another.")
        self.launches.append(name)
        self.before_write(writes)
        for tensor in reads:
            self._uses.setdefault(tensor.allocation, False)
        self._uses.update(dict.fromkeys((tensor.allocation for tensor in writes), True))

    @contextmanager
    def recording(self, pool=None, stream=None, capture_error_mode="global"):
        """As `torch.cuda.graph`."""
        torch.cuda.synchronize()
        self.stream, state = stream or torch.cuda.Stream(), torch.get_rng_state()
        if self.stream.is_default:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._shared = next((one._own for one in self._gpu.graphs if one.pool() == pool), {})
        with torch.cuda.stream(self.stream):
            self._gpu.host.graph = self
            try:
                yield
            finally:
                self._gpu.host.graph = None
                self._draws = not torch.equal(state, torch.get_rng_state())
                torch.set_rng_state(state)
                self._undo()
        if self.error:  # even if the error was caught
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._is_ready = True
        self._gpu.graphs.append(self)

    def _undo(self):
        for memory, before in self._before.values():
            memory.copy_(before)
        for tensor in self._own.values():
            if tensor.is_floating_point():  # a graph that is recorded next may index with the others
                tensor.untyped_storage().fill_(255)
        self._before.clear()

    def replay(self):
        if not self._is_ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        gpu, stream = self._gpu, self._gpu.current_stream(self.stream.device)
        for allocation in self._uses:
            if allocation in self._own or allocation in self._shared:
                allocation.recorded.add(stream)  # a graph's own memory goes to no other tensor
            elif not allocation.has_tensors:
                gpu.fail(f"A replay uses the result of {allocation.name}, which has been freed since the recording.")
        for _ in range(2 if self._draws else 0):  # torch gives the graph the generator's seed and offset
            gpu.launch("fill_", [], [], stream)
        gpu.use("graph", self._uses.items(), stream)
        self.replays += 1
        with _disable_current_modes(), torch.no_grad():
            for function, arguments in self._calls:
                function(*arguments)
