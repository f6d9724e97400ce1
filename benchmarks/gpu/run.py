"""What a part is given: the settings, the device, and the file that takes each result as it comes."""

import json
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str
    scale: float
    simulated: bool
    out: str

    def file(self, name: str) -> Path:
        return Path(self.out, name)

    def records(self) -> list[dict[str, Any]]:
        """All results so far. A last line that another part is still writing is left out."""
        return [json.loads(line) for line in self.file("results.jsonl").read_text().split("\n")[:-1]]


class Run:
    def __init__(self, settings: Settings, part: str) -> None:
        self.settings, self.part = settings, part
        self.device = "cuda:0" if settings.device == "cuda" else settings.device
        self.simulated = settings.simulated
        self.is_cuda = settings.device.startswith("cuda")
        self.is_real_gpu = self.is_cuda and not settings.simulated
        self.can_capture = self.is_cuda and find_spec("triton") is not None

    def record(self, kind: str, **values: Any) -> None:
        """One write that appends, so that the lines of parts that run side by side do not mix."""
        line = json.dumps({"kind": kind, "part": self.part, **values}) + "\n"
        file = os.open(self.settings.file("results.jsonl"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            os.write(file, line.encode())
        finally:
            os.close(file)

    @contextmanager
    def check(self, title: str) -> Iterator[dict[str, Any]]:
        """The block passes unless it raises, and the part goes on either way. Its findings go in the dict."""
        name, findings = f"{self.part}: {title}", {}
        self.record("start", name=name)
        try:
            yield findings
        except Exception as error:
            traceback.print_exc()
            self.record("check", name=name, ok=False, error=f"{type(error).__name__}: {error}"[:2000], **findings)
        else:
            self.record("check", name=name, ok=True, **findings)

    def timing(self, workload: str, contender: str, seconds: float, **more: Any) -> None:
        if not self.simulated:  # the stand-in's times say nothing of a GPU's
            self.record("timing", workload=workload, contender=contender, seconds=seconds, **more)

    @contextmanager
    def on_device(self, devices: int = 1) -> Iterator[Any]:
        """Around all work on the device. It yields the stand-in, which raises its faults at the end, or else None."""
        if not self.simulated:
            yield None
            return
        from tests.simulated import Simulation

        # The stand-in finds a race however the timing falls, so it needs no delays.
        with Simulation(devices=devices) as gpu, mock.patch("torch.cuda._sleep"):
            yield gpu


def require(condition: object, problem: str) -> None:
    """Unlike `assert`, this also holds under `python -O`."""
    if not condition:
        raise AssertionError(problem)
