"""What a second rank buys."""

import statistics
import sys

from benchmarks.inputs import stored_graph
from benchmarks.processes import GIB, Measurement, target


def ranks(scale: float, rounds: int) -> list[bool]:
    """The reference step under torchrun, with one thread a rank."""
    graph, seconds, held = stored_graph(scale), {1: [], 2: []}, {}
    for _ in range(rounds):
        for size in seconds:
            launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
            line = [*launcher, "-m", "benchmarks.workers.ours", "rank_step", str(graph)]
            run = Measurement(f"{size} ranks", line, {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}).run()
            seconds[size] += run.seconds
            held[size] = run.printed["private"]
    print("\n| Ranks | Step | Range | Private, all ranks |\n|---|---|---|---|")
    for size, times in seconds.items():
        spread = f"{min(times):.3g} to {max(times):.3g}"
        print(f"| {size} | {statistics.median(times):.3g} s | {spread} | {held[size] / GIB:.2f} GiB |")
    files = sum(path.stat().st_size for path in graph.iterdir())
    edges = (graph / "indices.bin").stat().st_size
    print(f"\nThe graph is {files / GIB:.2f} GiB, of which the edges are {edges / GIB:.2f}.\n")
    return [
        target("times as fast", statistics.median(seconds[1]) / statistics.median(seconds[2]), least=1.5),
        target("GiB that the second rank adds", (held[2] - held[1]) / GIB, most=edges / GIB),
    ]
