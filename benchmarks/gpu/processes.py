"""Runs each part in a process of its own, so that a CUDA error or a hang ends that part alone."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from dataclasses import asdict

import psutil

from benchmarks.gpu import report
from benchmarks.gpu.parts import Part
from benchmarks.gpu.run import Run, Settings
from benchmarks.processes import ROOT

_FILES = ("results.jsonl", "report.json", "report.md", "log.txt", "trace.json.gz")
# Seconds for a process to print its stack, and then to die. One that is stuck in the driver is left behind.
_GRACE = 0.5


class _Process:
    def __init__(self, part: Part, settings: Settings, end: float, threads: int | None) -> None:
        self.part, self._settings, self._start = part, settings, time.monotonic()
        self._end = min(end, self._start + part.limit)
        self._late = "was cut off by the deadline" if self._end == end else f"passed its limit of {part.limit:g} s"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`finish` closes it)
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        if threads is not None:
            environment["OMP_NUM_THREADS"] = str(threads)
        if settings.simulated and part.interpreted:
            environment["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.gpu.worker", json.dumps(asdict(part)), json.dumps(asdict(settings))],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def is_due(self) -> bool:
        return self._process.poll() is not None or time.monotonic() >= self._end

    def finish(self) -> None:
        """End it with all that it started, and record how it went."""
        status = self._process.poll()
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError):  # the group is empty
                os.killpg(self._process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE)
        with self._log:
            self._log.seek(0)
            log = self._log.read().decode(errors="replace")
        with self._settings.file("log.txt").open("a") as file:
            file.write(f"==== {self.part.name}\n{log}\n")
        records = [one for one in self._settings.records() if one["part"] == self.part.name]
        if status is None:
            problem = self._late if time.monotonic() >= self._end else "was interrupted"
        elif status or not any(one["kind"] == "end" for one in records):
            problem = f"ended early or badly, with status {status}"
        else:
            problem = None
        _record_ending(self.part, self._settings, problem, log, time.monotonic() - self._start)


def _record_ending(part: Part, settings: Settings, problem: str | None, log: str = "", seconds: float = 0) -> None:
    run, name = Run(settings, part.name), f"{part.name}: runs to its end"
    records = [one for one in settings.records() if one["part"] == part.name]
    checks = {one["name"]: one["ok"] for one in records if one["kind"] == "check"}
    if problem is None:
        run.record("check", name=name, ok=True)
    else:
        for one in records:
            if one["kind"] == "start" and one["name"] not in checks:
                run.record("check", name=one["name"], ok=False, error=f"The part {problem} during this check.")
        run.record("check", name=name, ok=False, error=f"The part {problem}.\n{log[-1500:]}".strip())
    report.write(settings)
    outcome = f"{sum(checks.values())} of {len(checks)} checks passed"
    if problem is not None:
        outcome += f", and it {problem}"
    print(f"{part.name} ({seconds:.0f} s of wall time): {outcome}", file=sys.stderr, flush=True)


def run_stages(stages: list[list[Part]], settings: Settings, deadline: float) -> None:
    """One stage after another, and the parts of each side by side. Every part leaves a check on how it ended."""
    end = time.monotonic() + deadline
    for name in _FILES:
        settings.file(name).unlink(missing_ok=True)
    settings.file("results.jsonl").touch()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else psutil.cpu_count()
    waiting = deque((number, part) for number, stage in enumerate(stages) for part in stage)
    running: list[_Process] = []
    try:
        for number, stage in enumerate(stages):
            threads = None if len(stage) == 1 else max(1, cores // len(stage))
            while True:
                while waiting and waiting[0][0] == number and len(running) < cores and time.monotonic() < end:
                    running.append(_Process(waiting.popleft()[1], settings, end, threads))
                if not running:
                    break
                time.sleep(0.05)
                for process in [one for one in running if one.is_due()]:
                    running.remove(process)
                    process.finish()
    finally:
        for process in running:
            process.finish()
        reason = "the deadline had passed" if time.monotonic() >= end else "the command was interrupted"
        for _, part in waiting:
            _record_ending(part, settings, f"never started, because {reason}")
