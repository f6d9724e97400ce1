"""What a second rank buys, and where the rest of a factor of two goes."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.inputs import stored_graph
from benchmarks.processes import GIB, Measurement, target, worker
from benchmarks.workers.workload import BATCH_SIZE

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def ranks(scale: float, rounds: int) -> list[bool]:
    """The reference step under torchrun, with one thread a rank. The rows between differ by one cause each."""
    graph, cores = stored_graph(scale), sorted(os.sched_getaffinity(0))

    def launched(name: str, size: int) -> Measurement:
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
        return Measurement(name, [*launcher, "-m", "benchmarks.workers.ours", "rank_step", str(graph)], _ONE_THREAD)

    def pinned(name: str, seeds: int, core: int) -> Measurement:
        return Measurement(name, worker("ours", "pinned_step", graph, seeds, core), _ONE_THREAD)

    one, two = launched("One rank, which samples ahead on the idle core", 1), launched("Two ranks", 2)
    alone = pinned("One process on one core", BATCH_SIZE, cores[0])
    half = pinned("The same with half of the seeds", BATCH_SIZE // 2, cores[0])
    pair = [pinned("Two of those at once, which never communicate", BATCH_SIZE // 2, core) for core in cores[:2]]
    for _ in range(rounds):
        for contender in (one, alone, half, two):
            contender.run()
        with ThreadPoolExecutor() as pool:
            list(pool.map(Measurement.run, pair))
    pair[0].seconds += pair[1].seconds
    print("\n| | Step | Range |\n|---|---|---|")
    for row in (one, alone, half, pair[0], two):
        print(f"| {row.name} | {row.median:.3g} s | {min(row.seconds):.3g} to {max(row.seconds):.3g} |")
    edges, added = (graph / "indices.bin").stat().st_size, two.printed["private"] - one.printed["private"]
    print(f"\n- private GiB of all ranks: {one.printed['private'] / GIB:.2f} and {two.printed['private'] / GIB:.2f}")
    return [
        target("times as fast", one.median / two.median, least=1.5),
        target("GiB that the second rank adds", added / GIB, most=edges / GIB),
    ]
