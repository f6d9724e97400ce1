"""What the choice of algorithm and of feature format buys."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.inputs import amazon_computers, real_data, stored_graph
from benchmarks.processes import DGL, GIB, Measurement, command, in_turn, target, worker
from scalegnn.files import spill_folder

# Chosen on validation scores. The first passes messages in its steps, and takes no label as input.
_RACERS = {
    "GraphSAGE, preaggregated": "--preaggregate --layers 2 --hidden 128 --fanout 25 --batch-size 256 --lr 0.01",
    "GraphSAGE, the reference recipe": "--recipe sage",
    "SGC": "--model sgc --batch-size 256 --lr 0.03",
    "SIGN": "--model sign --hops 2 --layers 1 --hidden 128 --batch-size 256",
    "Label propagation": "--model label-propagation --hops 10",
}
_MARGIN = 0.005
_PRECISIONS = ("fp32", "bf16")


def _uncached(name: str, *arguments: object) -> Measurement:
    """Train with an empty cache, so that propagation is paid for."""
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        return Measurement(name, command("train", *arguments, "--json"), {"SCALEGNN_SPILL": scratch}).run()


def _curve(run: dict[str, Any]) -> list[tuple[float, float]]:
    if not run["epochs"]:
        return [(run["seconds"], run["valid"])]
    seconds, points = run["preprocessing_seconds"], []
    for epoch in run["epochs"]:
        seconds += epoch["seconds"]
        points.append((seconds, epoch["valid"]))
    return points


def _reached(curve: list[tuple[float, float]], goal: float) -> float:
    return next((seconds for seconds, score in curve if score >= goal), float("inf"))


def _race(graph: Path, rounds: int) -> float:
    """How many times sooner the first racer gets there: the median over seeds."""
    times: dict[str, list[float]] = {}
    best: dict[str, list[float]] = {}
    for seed in range(rounds):
        peer = Measurement("DGL", worker("peer_dgl", "curve", graph, seed, peer="dgl"), DGL).run()
        curves = {
            "DGL's reference recipe, warm": (
                theirs := [(one["seconds"], one["valid"]) for one in peer.printed["curve"]]
            )
        }
        for name, flags in _RACERS.items():
            length = [] if "label-propagation" in flags else ["--epochs", 20, "--eval-every", 1]
            curves[name] = _curve(_uncached(name, graph, *flags.split(), *length, "--seed", seed).printed)
        goal = max(score for _, score in theirs) - _MARGIN
        for name, curve in curves.items():
            times.setdefault(name, []).append(_reached(curve, goal))
            best.setdefault(name, []).append(100 * max(score for _, score in curve))
    print(f"\n| {graph.name} | Seconds to the goal | Best valid % |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {', '.join(f'{s:.3g}' for s in seconds)} | {', '.join(f'{s:.2f}' for s in best[name])} |")
    peers, ours, *_ = times.values()
    return statistics.median(one / other for one, other in zip(peers, ours, strict=True))


def race(scale: float, rounds: int) -> list[bool]:
    """Small tuned models against DGL's large untuned one: the time to come within 0.5 points of its best score."""
    met = target("times sooner on the synthetic graph", _race(stored_graph(0.1), rounds), least=10)
    print(f"- times sooner on Amazon Computers: {_race(amazon_computers(), rounds):.3g}")
    return [met]


def propagated(scale: float, rounds: int) -> list[bool]:
    """Whole commands, testing included, with no memory budget and nothing cached."""
    flags = {
        "SGC": "--model sgc --epochs 3",
        "SIGN": "--model sign --layers 1 --epochs 1",
        "Label propagation": "--model label-propagation",
        "MLP with Correct and Smooth": "--model mlp --correct-and-smooth --epochs 3",
    }
    runs = [_uncached(name, stored_graph(scale), *line.split()) for name, line in flags.items()]
    print("\n| | Time | Preprocessing | Private | Mapped | Valid % |\n|---|---|---|---|---|---|")
    for run in runs:
        memory = f"{run.private / GIB:.2f} GiB | {run.mapped / GIB:.2f} GiB"
        seconds = f"{run.median:.0f} s | {run.printed['preprocessing_seconds']:.1f} s"
        print(f"| {run.name} | {seconds} | {memory} | {100 * run.printed['valid']:.1f} |")
    return [target(f"{run.name}, private GiB", run.private / GIB, most=2) for run in runs]


def _mean_scores(*arguments: object, seeds: int) -> tuple[float, float]:
    line = command("train", *arguments, "--json")
    runs = [Measurement(" ".join(line[3:]), [*line, "--seed", str(seed)]).run().printed for seed in range(seeds)]
    valid, test = (100 * statistics.mean(run[part] for run in runs) for part in ("valid", "test"))
    each = ", ".join(f"{100 * run['test']:.2f}" for run in runs)
    print(f"- {' '.join(map(str, arguments[1:]))}: valid {valid:.2f}, test {test:.2f} ({each})", flush=True)
    return valid, test


def bf16(scale: float, rounds: int) -> list[bool]:
    """The reference step in both precisions, and the reference recipe's score on Amazon Computers, a seed a round."""
    graph = stored_graph(scale)
    full, half = (
        Measurement(name, worker("ours", "step", graph, "Neighbor", "", "sage", name)) for name in _PRECISIONS
    )
    in_turn([full, half], rounds)
    recipe = amazon_computers(), "--recipe", "sage", "--precision"
    full_score, half_score = (_mean_scores(*recipe, name, seeds=rounds)[1] for name in _PRECISIONS)
    return [
        target("times as fast as fp32", full.median / half.median, least=1.3),
        target("private memory over fp32's", round(half.private / full.private, 2), most=1),
        target("test points lost", full_score - half_score, most=0.5),
    ]


def formats(scale: float, rounds: int) -> list[bool]:
    """Test points lost to narrow features: the mean over one seed a round."""
    shared = "--hidden 64 --layers 2 --batch-size 512 --lr 0.01 --scheduler cosine"
    graphs = {
        real_data() / "tolokers/tolokers.npz": f"{shared} --residual --norm layer --dropout 0.2 --epochs 60",
        stored_graph(0.1): f"{shared} --epochs 10 --eval-every 5",
    }
    met = []
    for graph, flags in graphs.items():
        scores = {
            name: _mean_scores(graph, *flags.split(), "--feature-format", name, seeds=rounds)[1]
            for name in ("fp32", "fp16", "bf16", "int8")
        }
        met += [target(f"{graph.name}, {name}", scores["fp32"] - scores[name], most=0.3) for name in ("fp16", "int8")]
    return met


def recipes(scale: float, rounds: int) -> list[bool]:
    """The recipes for real graphs: the mean over one seed a round."""
    amazon, tolokers = real_data() / "amazon-computers", real_data() / "tolokers/tolokers.npz"
    computers = _mean_scores(
        amazon / "graph.npz", "--split", amazon / "split.npz", "--recipe", "computers", seeds=rounds
    )
    return [
        target("Amazon Computers, test %", computers[1], least=93),
        target("tolokers, test ROC AUC", _mean_scores(tolokers, "--recipe", "tolokers", seeds=rounds)[1], least=82),
    ]
