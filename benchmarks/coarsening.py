"""What coarsening costs, and what it keeps."""

import json
import math
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.inputs import real_data, stored_graph
from benchmarks.processes import GIB, Measurement, command, target, worker
from benchmarks.workers import workload as w
from scalegnn.files import cache_folder, spill_folder
from scalegnn.options import COARSENINGS

# Chosen on the synthetic graph's validation nodes.
_RATIO, _COARSE_STEPS = 0.002, 60
_CHECKS = "3,6,10,20,30,40,50,60,80,100"


def coarse(scale: float, rounds: int) -> list[bool]:
    """Test scores on real graphs, with every other flag at its default and one thread: the mean of `rounds` seeds."""
    data, found = real_data(), {}
    with tempfile.TemporaryDirectory() as scratch:
        graphs = {
            "Amazon Computers": (data / "amazon-computers/graph.npz", data / "amazon-computers/split.npz"),
            "Cora": (shutil.copytree(data / "planetoid/Cora", f"{scratch}/Cora", copy_function=shutil.copyfile), ""),
            "tolokers": (data / "tolokers/tolokers.npz", ""),
        }
        print("\n| | 10% | `random` | 1% | `random` |\n|---|---|---|---|---|")
        for name, model in [(name, model) for name in graphs for model in ("gcn", "sage")]:
            for how in ("0.1", "random:0.1", "0.01", "random:0.01"):
                line = worker("coarse", "scores", *graphs[name], model, how, rounds)
                run = Measurement(f"{name}, {model}, {how}", line, {"OMP_NUM_THREADS": "1"}).run()
                found.setdefault((name, model), []).append(statistics.mean(run.printed["scores"]))
            print(f"| {name}, {model} | {' | '.join(f'{score:.1f}' for score in found[name, model])} |", flush=True)
    tenth, _, hundredth, _ = found["Amazon Computers", "gcn"]
    return [target("GCN at 10%", tenth, least=89), target("GCN at 1%", hundredth, least=85)]


def shrink(scale: float, rounds: int) -> list[bool]:
    """`scalegnn coarsen`, the whole command, against an epoch of reference steps."""
    graph, runs = stored_graph(scale), {}
    steps = math.ceil(
        json.loads((graph / "manifest.json").read_text())["node_sets"]["nodes"]["splits"][0]["train"]["shape"][0]
        / w.BATCH_SIZE
    )
    epoch = steps * Measurement("the reference step", worker("ours", "step", graph)).run().median
    print(
        f"\nAn epoch takes {epoch:.1f} s.\n\n| Method | Ratio | Time | Private | Edges | Label purity |\n"
        + "|---" * 6
        + "|"
    )
    for method, ratio in [(method, ratio) for method in COARSENINGS for ratio in (0.1, 0.01)]:
        with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
            line = command("coarsen", graph, "--to", f"{scratch}/graph", "--method", method, "--ratio", ratio, "--json")
            run = runs[method, ratio] = Measurement(f"{method}:{ratio}", line, {"SCALEGNN_HOME": scratch}).run()
        report = run.printed["coarsening"]
        cells = (
            f"{run.median:.1f} s | {run.private / GIB:.2f} GiB | {report['edges'][1]:,} | {report['label_purity']:.1%}"
        )
        print(f"| `{method}` | {ratio:.0%} | {cells} |", flush=True)
    return [
        target("the slowest, in epochs", max(run.median for run in runs.values()) / epoch, most=1),
        target("private GiB", max(run.private for run in runs.values()) / GIB, most=3),
    ]


def _best_reference(graph: Path) -> float:
    """The score is level from the second epoch on, so 8 stand in for 20. It is the same each time, and is kept."""
    if not (path := cache_folder() / "benchmarks" / f"{graph.name}-best.json").exists():
        line = command("train", graph, "--epochs", 8, "--eval-every", 2, "--json")
        path.write_text(json.dumps(Measurement("the reference recipe", line).run().printed["valid"]))
    return json.loads(path.read_text())


def payoff(scale: float, rounds: int) -> list[bool]:
    """Time to come within 2 points of the reference recipe's best validation score, coarsening included."""
    goal, times = _best_reference(graph := stored_graph(scale)) - 0.02, {}
    print(
        f"\nThe goal is {goal:.2%}.\n\n| | Reached after | Steps on the original: seconds, validation |\n|---|---|---|"
    )
    for name, how in {"reference": "", "features": f"features:{_RATIO}", "random": f"random:{_RATIO}"}.items():
        with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
            checks = _CHECKS if how == f"features:{_RATIO}" else _CHECKS.partition("10,")[2]
            line = worker("coarse", "race", graph, goal, how, _COARSE_STEPS, checks)
            curve = Measurement(name, line, {"SCALEGNN_HOME": scratch}).run().printed["curve"]
        times[name] = curve[-1][1] if curve[-1][2] >= goal else math.inf
        points = "; ".join(f"{step}: {seconds:.1f} s, {score:.1%}" for step, seconds, score in curve)
        print(f"| {name} | {times[name]:.1f} s | {points} |", flush=True)
    return [
        target("time over the reference's", times["features"] / times["reference"], most=0.5),
        target("time over random's", times["features"] / times["random"], most=1),
    ]
