"""How soon the same model, trained by the same recipe, reaches the same score here and in DGL."""

import statistics
from pathlib import Path

from benchmarks.inputs import amazon_computers, wordnet_graph
from benchmarks.processes import DGL, Measurement, worker


def _compare(name: str, graph: Path, hidden: int, epochs: int, seeds: int) -> None:
    curves: dict[str, list[list[dict[str, float]]]] = {"scalegnn": [], "DGL, warm": []}
    for seed in range(seeds):
        recipe = "curve", graph, seed, hidden, epochs
        curves["scalegnn"].append(Measurement("scalegnn", worker("ours", *recipe)).run().printed["curve"])
        peer = Measurement("DGL", worker("peer_dgl", *recipe, peer="dgl"), DGL)
        curves["DGL, warm"].append(peer.run().printed["curve"])
    goal = min(max(point["valid"] for point in curve) for runs in curves.values() for curve in runs)
    print(f"\n| {name}, to {goal:.2%} | Seconds | Range | Epochs | Seconds an epoch | Best valid % | Test % |")
    print("|---|---|---|---|---|---|---|")
    medians = []
    for side, runs in curves.items():
        reached = [next(point for point in curve if point["valid"] >= goal) for curve in runs]
        seconds, best = (
            [one["seconds"] for one in reached],
            [max(curve, key=lambda one: one["valid"]) for curve in runs],
        )
        medians.append(statistics.median(seconds))
        cells = [side, f"{medians[-1]:.3g}", f"{min(seconds):.3g} to {max(seconds):.3g}"]
        cells.append(", ".join(str(one["epoch"]) for one in reached))
        cells.append(f"{statistics.median(curve[-1]['seconds'] / epochs for curve in runs):.3g}")
        for part in ("valid", "test"):
            scores = [100 * one[part] for one in best]
            cells.append(f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores) if seeds > 1 else 0:.1f}")
        print(f"| {' | '.join(cells)} |")
    print(f"\n- times sooner: {medians[1] / medians[0]:.3g}", flush=True)


def time_to_accuracy(scale: float, rounds: int) -> list[bool]:
    """The reference recipe on real graphs, a seed a round. The goal is the highest validation score that all reach."""
    _compare("Amazon Computers", amazon_computers(), hidden=256, epochs=20, seeds=rounds)
    _compare("WordNet", wordnet_graph(), hidden=128, epochs=4, seeds=rounds)
    return []
