"""Streams, events and device memory, with the order that CUDA guarantees and no more.

The order is kept in vector clocks. A clock maps each stream to the number of its launches that are known to have
ended. A stream has one for its next launch. So has each thread, for what it has waited for itself: what another
thread has waited for is a matter of timing, and orders nothing.
"""

import threading
import time
import weakref
from typing import NamedTuple


class DeviceFault(AssertionError):
    """Something that a GPU would get wrong only now and then."""


def merge(clock, other):
    for stream, count in other.items():
        clock[stream] = max(count, clock.get(stream, 0))


class Host(threading.local):
    """What CUDA keeps for each thread. A new one starts on device 0, and on the default streams."""

    def __init__(self):
        self.device, self.streams, self.clock = 0, {}, {}
        self.graph = None  # that which it is recording


class Wait(NamedTuple):
    name: str
    stream: "Stream"


class Access(NamedTuple):
    name: str
    stream: "Stream"
    number: int

    def precedes(self, clock):
        return self.number <= clock.get(self.stream, 0)


class Stream:
    def __init__(self, gpu, device=None, priority=0, *, is_default=False):
        self._gpu, self.device, self.is_default, self.clock = gpu, gpu.resolve(device), is_default, {}
        if not is_default:
            gpu.contexts.add(self.device.index)

    def __repr__(self):
        return f"the {'default' if self.is_default else 'side'} stream of {self.device}"

    def next_access(self, name):
        merge(self.clock, self._gpu.host.clock)
        self.clock[self] = self.clock.get(self, 0) + 1
        return Access(name, self, self.clock[self])

    def record_event(self, event=None):
        event = event or Event(self._gpu)
        event.record(self)
        return event

    def wait_event(self, event):
        with self._gpu.lock:
            merge(self.clock, event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self, name="synchronize"):
        self.record_event().synchronize(name)


class Event:
    def __init__(self, gpu, enable_timing=False, blocking=False):
        self._gpu, self.clock, self._stream = gpu, {}, None

    def record(self, stream=None):
        self._stream, self._time = stream or self._gpu.current_stream(), time.perf_counter()
        with self._gpu.lock:
            merge(self._stream.clock, self._gpu.host.clock)
            self.clock = dict(self._stream.clock)

    def wait(self, stream=None):
        (stream or self._gpu.current_stream()).wait_event(self)

    def synchronize(self, name="synchronize"):
        self._gpu.check_wait(name)
        self._gpu.waits.append(Wait(name, self._stream))
        merge(self._gpu.host.clock, self.clock)

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class _Claim:
    """Each tensor holds that of its memory."""


class Allocation:
    """The memory of a tensor and of its views. It belongs to the stream that was current when it was made."""

    def __init__(self, stream, size, name):
        self.stream, self.size, self.name = stream, size, name
        self.recorded = set()
        self._write, self._uses, self._claim = None, {}, lambda: None

    def claim(self):
        claim = self._claim() or _Claim()
        self._claim = weakref.ref(claim)
        return claim

    @property
    def has_tensors(self):
        """A graph keeps the values alive on the stand-in. On a GPU it would be left with an address."""
        return self._claim() is not None

    def use(self, access, *, writes):
        """Note an access. Returns what it races with, in words, or None."""
        earlier = list(self._uses.values()) if writes else [self._write]
        self._uses[access.stream] = access
        if writes:
            self._write = access
        for other in earlier:
            if other is not None and not other.precedes(access.stream.clock):
                return (
                    f"A wait is missing: {access.name} on {access.stream} races with {other.name} on {other.stream}, "
                    f"over the result of {self.name}."
                )
        return None

    def free(self, host_clock):
        """The allocator gives the memory to its own stream at once, unless it was told of the others."""
        for stream, access in list(self._uses.items()):
            if (
                stream not in self.recorded
                and not access.precedes(self.stream.clock)
                and not access.precedes(host_clock)
            ):
                return (
                    f"A record_stream is missing: the result of {self.name} on {self.stream} was freed while "
                    f"{access.name} on {stream} could still be using it."
                )
        return None
