"""Running one measurement in a process of its own, and watching its memory from outside."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# glibc then never returns memory to the system, so the peers pay for no page faults.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}
DGL = WARM_ALLOCATOR | {"DGLBACKEND": "pytorch"}
GIB = 2**30


@dataclass
class Measurement:
    """The pooled timings of one contender. Memory is the peak of the whole process, imports included."""

    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    status: int = 0  # that it must end with
    errors: str = ""
    seconds: list[float] = field(default_factory=list)
    private: int = 0
    mapped: int = 0
    printed: dict[str, Any] = field(default_factory=dict)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def run(self) -> "Measurement":
        """Add the seconds that the process prints, or else its wall time."""
        print(f"running {self.name}", file=sys.stderr)
        inherited = {key: value for key, value in os.environ.items() if key not in WARM_ALLOCATOR}
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            start = time.perf_counter()
            process = subprocess.Popen(
                self.command, cwd=ROOT, env=inherited | self.environment, stdout=out, stderr=errors
            )
            while process.poll() is None:
                self._poll(process.pid)
                time.sleep(0.01)
            wall = time.perf_counter() - start
            out.seek(0)
            errors.seek(0)
            self.errors = errors.read()
            if process.returncode != self.status:
                raise SystemExit(f"{self.name} ended with {process.returncode}:\n{self.errors[-3000:]}")
            last = out.read().strip().rpartition("\n")[2]
        self.printed = json.loads(last) if last.startswith("{") else {}
        seconds = self.printed.get("seconds")
        self.seconds += seconds if isinstance(seconds, list) else [wall]
        return self

    def _poll(self, pid: int) -> None:
        with suppress(OSError, KeyError):  # it has just ended
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            sizes = {line.split()[0]: int(line.split()[1]) * 1024 for line in lines if line.startswith("Rss")}
            self.private = max(self.private, sizes["RssAnon:"] + sizes["RssShmem:"])
            self.mapped = max(self.mapped, sizes["RssFile:"])


def worker(module: str, *arguments: object, peer: str | None = None) -> list[str]:
    python = (
        Path(os.environ.get("SCALEGNN_PEERS", ROOT / ".peers"), peer, "bin/python") if peer else Path(sys.executable)
    )
    if not python.exists():
        raise SystemExit(f"{python} is missing. Run benchmarks/setup-peers first.")
    return [str(python), "-m", f"benchmarks.workers.{module}", *map(str, arguments)]


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "scalegnn", *map(str, arguments)]


def in_turn(contenders: list[Measurement], rounds: int) -> None:
    """Alternate, so that a change in the machine's speed falls on all alike. Then print their table."""
    for _ in range(rounds):
        for contender in contenders:
            contender.run()
    print("\n| | Median | Range | Timings | Private | Mapped | Versions |\n|---|---|---|---|---|---|---|")
    for one in contenders:
        spread = f"{min(one.seconds):.3g} to {max(one.seconds):.3g}"
        memory = f"{one.private / GIB:.2f} GiB | {one.mapped / GIB:.2f} GiB"
        versions = one.printed.get("versions", "")
        print(f"| {one.name} | {one.median:.3g} s | {spread} | {len(one.seconds)} | {memory} | {versions} |")
    print()


def target(what: str, value: float, *, least: float | None = None, most: float | None = None) -> bool:
    met = (least is None or value >= least) and (most is None or value <= most)
    bound = f"at least {least:g}" if most is None else f"at most {most:g}"
    print(f"- {what}: {value:.4g} (target: {bound}) {'met' if met else 'MISSED'}", flush=True)
    return met
