"""Holding SIGTERM and Ctrl-C back until the step ends, so that a checkpoint can be written."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def stop_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._is_prompt = False

    def _handle(self, number: int, frame: object) -> None:
        insists, self.received = number == self.received == signal.SIGINT, number
        if insists or self._is_prompt:
            self._is_prompt = False
            raise stop_for(number)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A second Ctrl-C still stops at once."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def prompt(self) -> Iterator[None]:
        """Around work that changes no state, and so can be dropped at any point."""
        if self.received:
            raise stop_for(self.received)
        self._is_prompt = True
        try:
            yield
        finally:
            self._is_prompt = False
