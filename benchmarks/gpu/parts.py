"""The parts of the command, in the order of their worth: the deadline cuts off the last ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

# Seconds. It leaves 20 of the 8 minutes for ending the parts that hang.
DEADLINE = 460


@dataclass(frozen=True)
class Part:
    """`function` is called with a `Run` and the `arguments`. It is named, so that only its own process imports it."""

    name: str
    function: str
    limit: float  # seconds
    arguments: tuple[str, ...] = ()
    timed: bool = False  # if so, it has the machine to itself
    interpreted: bool = False  # if so, the stand-in runs Triton's kernels themselves, and not their twins


def _check(name: str, function: str, *arguments: str, interpreted: bool = False) -> Part:
    return Part(name, f"benchmarks.gpu.{function}", 140, arguments, interpreted=interpreted)


def _timing(name: str, function: str, *arguments: str, limit: float = 50) -> Part:
    return Part(name, f"benchmarks.gpu.{function}", limit, arguments, timed=True)


# The first part generates the graph, and it and the checks fill Numba's and Triton's caches, so their limits are long.
PARTS = (
    _timing("reference", "timings:reference", limit=180),
    _timing("captured", "timings:captured", limit=90),
    _check("capture", "checks:capture"),
    _check("triton", "checks:triton", interpreted=True),
    _check("kernels", "checks:kernels"),
    _check("models", "checks:models"),
    _check("samplers", "checks:samplers"),
    _check("links", "checks:links"),
    _check("formats", "checks:formats"),
    _check("options", "checks:options"),
    _check("tf32", "checks:precision", "tf32"),
    _check("bf16", "checks:precision", "bf16"),
    _check("fp16", "checks:precision", "fp16"),
    _check("memory", "checks:memory"),
    _check("ranks", "ranks:ranks"),
    _timing("step", "step:step"),
    _timing("pyg", "peers:plain_torch", limit=70),
    _timing("sage", "timings:sage"),
    _timing("gcn", "timings:model", "gcn"),
    _timing("gat", "timings:model", "gat"),
    _timing("labor", "timings:labor"),
    _timing("own", "timings:model", "own module"),
    _timing("pyg-loader", "peers:loader", limit=70),
)


def stages(only: Sequence[str] | None, deadline: float, *, timed: bool) -> list[list[Part]]:
    """The chosen parts, in groups that may run side by side. If nothing is `timed`, all may."""
    stretch = max(1, deadline / DEADLINE)
    chosen = [
        replace(part, limit=part.limit * stretch)
        for part in PARTS
        if only is None or part.name in only or ("epochs" if part.timed else "checks") in only
    ]
    if not timed:
        return [chosen]
    return [list(group) for _, group in groupby(chosen, lambda part: part.name if part.timed else None)]
