"""Samplers, loaders and partitioning."""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.inputs import amazon_computers, dblp, stored_graph
from benchmarks.processes import DGL, GIB, WARM_ALLOCATOR, Measurement, in_turn, target, worker
from benchmarks.workers.workload import PARTS

_SAMPLERS = (
    "cluster",
    "neighbor",
    "labor",
    "saint-walk",
    "saint-edge",
    "saint-node",
    "random-nodes",
    "weighted",
    "shadow",
)


def labor(scale: float, rounds: int) -> list[bool]:
    """The reference step with LABOR."""
    graph = stored_graph(scale)
    ours = Measurement("scalegnn, LABOR", worker("ours", "step", graph, "Labor"))
    plain = Measurement("scalegnn, neighbour sampling", worker("ours", "step", graph))
    peer = Measurement(
        "DGL's LaborSampler, allocator warm", worker("peer_dgl", "step", graph, "Labor", peer="dgl"), DGL
    )
    in_turn([ours, plain, peer], rounds)
    rows = ours.printed["hidden_rows"] / plain.printed["hidden_rows"]
    print(f"- share of neighbour sampling's rows in the first dense product: {rows:.2f}")
    return [
        target(
            "share of neighbour sampling's input nodes", ours.printed["inputs"] / plain.printed["inputs"], most=0.55
        ),
        target("times as fast as DGL", peer.median / ours.median, least=3),
    ]


def loader(scale: float, rounds: int) -> list[bool]:
    """A reference batch from NeighborLoader, features included. Workers deliver in bursts, so means are compared."""
    graph = stored_graph(scale)
    ours = Measurement("scalegnn", worker("ours", "loader", graph))
    peers = [
        Measurement(
            f"PyG, {n} workers, allocator warm", worker("peer_pyg", "loader", graph, n, peer="pyg"), WARM_ALLOCATOR
        )
        for n in (0, 1, 2)
    ]
    in_turn([ours, *peers], rounds)
    mean, *means = (statistics.mean(one.seconds) for one in (ours, *peers))
    print(f"- mean seconds: {mean:.3g} against {', '.join(f'{other:.3g}' for other in means)}")
    return [target("times as fast as the fastest PyG", min(means) / mean, least=2)]


def cluster(scale: float, rounds: int) -> list[bool]:
    """Partitioning for the leaderboard's ClusterGCN recipe, and an epoch of it."""
    graph, parts = stored_graph(scale), round(PARTS * scale)
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(scratch, "parts.npy")
        cutting = Measurement(
            f"scalegnn, cutting {parts:,} parts", worker("ours", "partition", graph, parts, "fast", kept)
        )
        ours = Measurement("scalegnn, an epoch", worker("ours", "cluster_epoch", graph, parts))
        peer = Measurement(
            "PyG, an epoch, allocator warm",
            worker("peer_pyg", "cluster_epoch", graph, kept, peer="pyg"),
            WARM_ALLOCATOR,
        )
        in_turn([cutting, ours, peer], rounds)
    return [
        target("private GiB to partition", cutting.private / GIB, most=3),
        target("times as fast as PyG", peer.median / ours.median, least=2),
    ]


def partition(scale: float, rounds: int) -> list[bool]:
    """1,500 parts of com-dblp (real) and of synthetic:products:0.1."""
    met = []
    for name, graph in {"com-dblp": dblp(), "synthetic": stored_graph(0.1)}.items():
        ours, metis = (
            Measurement(f"{name}, {how}", worker("ours", "partition", graph, 1500, how)) for how in ("fast", "metis")
        )
        in_turn([ours, metis], rounds)
        print(f"- edges inside parts: {ours.printed['kept']:.1%} against {metis.printed['kept']:.1%}")
        met += [
            target("times as fast as METIS", metis.median / ours.median, least=4),
            target("share of METIS's edges kept", ours.printed["kept"] / metis.printed["kept"], least=0.95),
            target("largest part over the mean", ours.printed["imbalance"], most=0.1),
        ]
    return met


def samplers(scale: float, rounds: int) -> list[bool]:
    """Each sampler at its defaults on Amazon Computers (real): one seed a round. Nothing is timed."""
    graph, one_thread = amazon_computers(), {"OMP_NUM_THREADS": "1"}
    runs = {name: Measurement(name, worker("ours", "score", graph, name, rounds), one_thread) for name in _SAMPLERS}
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(run.run) for run in runs.values()]
        command = worker("peer_pyg", "cluster_score", graph, jobs[0].result().printed["parts"], rounds, peer="pyg")
        runs["PyG's ClusterLoader"] = Measurement("PyG", command, one_thread)
        for job in [*jobs, pool.submit(runs["PyG's ClusterLoader"].run)]:
            job.result()
    print("\n| Sampler | Valid % | Test % | Each seed |\n|---|---|---|---|")
    test = {}
    for name, run in runs.items():
        valid, tests = ([100 * one[part] for one in run.printed["runs"]] for part in ("valid", "test"))
        test[name] = statistics.mean(tests)
        print(f"| {name} | {statistics.mean(valid):.2f} | {test[name]:.2f} | {', '.join(f'{t:.1f}' for t in tests)} |")
    print()
    return [
        target("the most points below neighbor", max(test["neighbor"] - test[name] for name in _SAMPLERS), most=1.5),
        target("points of cluster below PyG's", test["PyG's ClusterLoader"] - test["cluster"], most=1),
    ]
