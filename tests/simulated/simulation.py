"""The state of the simulated GPUs, and what `torch.cuda` does while they are in use."""

import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from tests.simulated import triton_launches
from tests.simulated.graphs import Graph
from tests.simulated.streams import Allocation, DeviceFault, Event, Host, Stream, merge
from tests.simulated.tensors import Dispatch, allow_xla_tensors, apply_in_place, inner_of, tensor_methods


class Simulation:
    """A context manager. Leaving it raises the first `DeviceFault`, even one that was caught or met on another thread.

    Attributes:
        launches: the name of each kernel and copy, in order. The replay of a CUDA graph is one, called "graph".
        graphs: each CUDA graph that was recorded, with its own `launches`.
        triton_launches: how often each of Triton's kernels was launched, by name.
        waits: a `Wait` for each time that the host would have waited for a stream.
        contexts: the devices on which CUDA would have opened a context.
    """

    def __init__(self, *, devices=1, memory=16 << 30, capability=(9, 0)):
        self.launches, self.waits, self.contexts, self.faults = [], [], set(), []
        self.triton_launches, self.graphs, self._sync_debug_mode = Counter(), [], 0
        self.lock, self.host = threading.RLock(), Host()
        self._memory, self._capability = memory, capability
        self._limits, self._used, self._peaks = [memory] * devices, [0] * devices, [0] * devices
        self._defaults = [Stream(self, index, is_default=True) for index in range(devices)]
        self._side_streams = []

    def resolve(self, device):
        """From anything that names a device; None and "cuda" mean this thread's current one."""
        index = device if isinstance(device, int | None) else torch.device(device).index
        index = self.host.device if index is None else index
        if index >= len(self._limits):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def current_stream(self, device=None):
        index = self.resolve(device).index
        return self.host.streams.get(index, self._defaults[index])

    def launch(self, name, reads, writes, stream=None):
        """Count a kernel, by default on the current stream, and check its tensors for races."""
        stream = stream or self.current_stream()
        if self.host.graph:
            self.host.graph.add_launch(name, reads, writes, stream)
        else:
            self.use(name, [(x.allocation, False) for x in reads] + [(x.allocation, True) for x in writes], stream)

    def use(self, name, uses, stream):
        """`uses` holds each allocation, and whether the launch writes to it."""
        with self.lock:
            self.launches.append(name)
            self.contexts.add(stream.device.index)
            access = stream.next_access(name)
            races = [allocation.use(access, writes=writes) for allocation, writes in uses]
        for race in filter(None, races):
            self.fail(race)

    def fail(self, fault):
        self.faults.append(fault)
        raise DeviceFault(fault)

    def check_wait(self, name):
        """Raise what torch raises, if the host may not wait now."""
        if self.host.graph:
            self.host.graph.error = name
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({name})")
        if self._sync_debug_mode in (2, "error"):
            raise RuntimeError(f"called a synchronizing CUDA operation ({name})")

    def compute(self, function, *arguments):
        """Call what gives a launch its values, on the CPU tensors that hold the arguments'."""
        function(*inner_of(arguments))
        if self.host.graph:
            self.host.graph.add_call(function, arguments)

    def allocation_of(self, inner, stream, name):
        """That of a CPU tensor's storage: a new one, unless this is a view."""
        storage, index = inner.untyped_storage(), stream.device.index
        if not hasattr(storage, "allocation"):
            with self.lock:
                if self._used[index] + storage.nbytes() > self._limits[index]:
                    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes.")
                self.contexts.add(index)
                self._used[index] += storage.nbytes()
                self._peaks[index] = max(self._peaks[index], self._used[index])
            storage.allocation = Allocation(stream, storage.nbytes(), name)
            if self.host.graph:
                self.host.graph.add_memory(storage.allocation, inner)
            weakref.finalize(storage, self._free, storage.allocation).atexit = False
        return storage.allocation

    def _free(self, allocation):
        with self.lock:
            self._used[allocation.stream.device.index] -= allocation.size
            if fault := allocation.free(self.host.clock):
                self.faults.append(fault)

    def _new_stream(self, device=None, priority=0):
        self._side_streams.append(Stream(self, device))
        return self._side_streams[-1]

    def _set_device(self, device):
        """As cudaSetDevice, which opens a context."""
        self.host.device = self.resolve(device).index
        self.contexts.add(self.host.device)

    def _exchange_device(self, index, *, opens=True):
        before = self.host.device
        if index not in (-1, before):
            self.host.device = index
            if opens:
                self.contexts.add(index)
        return before

    def _set_stream(self, stream):
        self._exchange_device(stream.device.index)
        self.host.streams[stream.device.index] = stream

    def _synchronize(self, device=None):
        self._defaults[self.resolve(device).index].synchronize()
        with self.lock:
            for stream in self._side_streams:
                if stream.device == self.resolve(device):
                    merge(self.host.clock, stream.clock)

    def _reset_peak(self, device=None):
        index = self.resolve(device).index
        self._peaks[index] = self._used[index]

    def _set_fraction(self, fraction, device=None):
        self._limits[self.resolve(device).index] = fraction * self._memory

    def _cuda_functions(self):
        """`torch.cuda.stream` and `torch.cuda.device` stay torch's own, and call these."""
        major, minor = self._capability
        card = SimpleNamespace(
            name="Simulated GPU", major=major, minor=minor, total_memory=self._memory, multi_processor_count=132
        )

        def used(device=None):
            return self._used[self.resolve(device).index]

        return {
            "is_available": lambda: True,
            "is_initialized": lambda: bool(self.contexts),
            "init": lambda: None,
            "_lazy_init": lambda: None,
            "device_count": lambda: len(self._limits),
            "current_device": lambda: self.host.device,
            "set_device": self._set_device,
            "_exchange_device": self._exchange_device,
            "_maybe_exchange_device": partial(self._exchange_device, opens=False),
            "get_device_properties": lambda device=None: card,
            "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
            "default_generators": (torch.default_generator,) * len(self._limits),
            "Stream": self._new_stream,
            "Event": partial(Event, self),
            "current_stream": self.current_stream,
            "default_stream": lambda device=None: self._defaults[self.resolve(device).index],
            "set_stream": self._set_stream,
            "CUDAGraph": partial(Graph, self),
            "graph": Graph.recording,
            "is_current_stream_capturing": lambda: self.host.graph is not None,
            "get_sync_debug_mode": lambda: self._sync_debug_mode,
            "set_sync_debug_mode": partial(setattr, self, "_sync_debug_mode"),
            "synchronize": self._synchronize,
            "mem_get_info": lambda device=None: (self._memory - used(device), self._memory),
            "memory_allocated": used,
            "memory_reserved": used,
            "max_memory_allocated": lambda device=None: self._peaks[self.resolve(device).index],
            "reset_peak_memory_stats": self._reset_peak,
            "set_per_process_memory_fraction": self._set_fraction,
            "empty_cache": lambda: None,
        }

    @contextmanager
    def _on_this_thread(self):
        before = torch._C._only_lift_cpu_tensors()
        torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=...) is a copy that we see
        try:
            with Dispatch(self), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            torch._C._set_only_lift_cpu_tensors(before)

    def _thread_methods(self):
        """A new thread is simulated too. It knows what its parent had waited for, and a join passes that back."""
        real_start, real_join = threading.Thread.start, threading.Thread.join

        def start(thread):
            real_run, inherited = thread.run, dict(self.host.clock)

            def run():
                thread.device_clock = self.host.clock = inherited
                with self._on_this_thread():
                    real_run()

            thread.run = run
            real_start(thread)

        def join(thread, timeout=None):
            real_join(thread, timeout)
            if not thread.is_alive():
                merge(self.host.clock, getattr(thread, "device_clock", {}))

        return {"start": start, "join": join}

    def __enter__(self):
        allow_xla_tensors()
        if torch.cuda.is_available():
            torch.cuda.init()  # torch does this only once, and must not take ours for it
        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(torch.cuda, **self._cuda_functions()))
            stack.enter_context(mock.patch.multiple(threading.Thread, **self._thread_methods()))
            # A build for CUDA would go on to the driver from these.
            stack.enter_context(mock.patch.object(torch.accelerator, "current_accelerator", return_value=None))
            stack.enter_context(mock.patch.object(torch.distributed, "is_nccl_available", return_value=False))
            stack.enter_context(mock.patch.multiple(torch.Tensor, **tensor_methods(self)))
            stack.enter_context(mock.patch.object(torch.nn.Module, "_apply", apply_in_place))
            triton_launches.install(self, stack)
            stack.enter_context(self._on_this_thread())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind, error, trace):
        self._stack.close()
        if self.faults and error is None:
            raise DeviceFault(self.faults[0])
