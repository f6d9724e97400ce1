"""The planner's predictions against real runs, and a run under a memory budget."""

import re
import shutil
import statistics
import tempfile

from benchmarks.inputs import real_data, stored_graph
from benchmarks.processes import GIB, Measurement, command, target
from scalegnn.files import cache_folder, spill_folder

# The planner's constants were fitted on these.
FITTED = [
    "0.01 --epochs 8",
    "0.01 --model gcn --sampler full --epochs 8",
    "0.01 --model gat --layers 2 --hidden 128 --epochs 8",
    "0.01 --model sage --hidden 64 --layers 2 --batch-size 64 --epochs 6",
    "0.01 --model gcn --hidden 64 --layers 2 --representation coo --sampler full --epochs 4",
    "0.03 --model gin --sampler labor --hidden 128 --epochs 4",
    "0.03 --model gatv2 --sampler cluster --hidden 128 --epochs 3",
    "0.03 --model gcn --residual --norm layer --sampler saint --epochs 3",
    "0.03 --model sage --sampler shadow --hidden 128 --epochs 3",
    "0.03 --model gat --sampler full --hidden 64 --layers 2 --epochs 3",
    "0.03 --model sage --precision bf16 --epochs 3",
    "0.1 --epochs 2",
    "0.1 --model gcn --sampler labor --layers 2 --epochs 3",
    "0.1 --model sage --sampler full --hidden 128 --epochs 3",
    "0.1 --model sage --sampler random-nodes --dropout 0 --epochs 3",
    "0.1 --model sage --sampler cluster --epochs 3",
    "0.1 --model mlp --norm batch --epochs 6",
    "0.1 --model sign --epochs 4",
    "0.1 --model sgc --batch-size 128 --epochs 6",
    "0.1 --model gcn --preaggregate --act elu --epochs 2",
    "1 --model sage --layers 2 --hidden 64 --fanout 10,5 --epochs 2",
    "1 --model mlp --hidden 128 --epochs 2",
    "computers --model gcn --layers 2 --hidden 128 --epochs 8",
    "computers --model sage --sampler full --hidden 64 --epochs 10",
    "computers --model mlp --epochs 10",
    "tolokers --model gat --sampler labor --hidden 64 --epochs 8",
    "tolokers --model sage --sampler saint --hidden 128 --norm layer --epochs 10",
    "cora --model sage --epochs 20",
]
# And these were not used for any.
HELD_OUT = [
    "0.02 --model gcn --epochs 6",
    "0.02 --model sage --sampler full --jk cat --hidden 128 --epochs 6",
    "0.02 --model gatv2 --layers 2 --hidden 64 --epochs 6",
    "0.02 --model gin --sampler cluster --epochs 6",
    "0.02 --model sage --representation coo --hidden 128 --epochs 4",
    "0.1 --model sage --sampler labor --epochs 3",
    "0.1 --model gcn --sampler saint --epochs 3",
    "0.1 --model gat --hidden 128 --layers 2 --epochs 3",
    "0.1 --model gcn --sampler full --hidden 64 --layers 2 --epochs 4",
    "0.1 --model sage --preaggregate --layers 2 --fanout 25 --epochs 5",
    "0.1 --model sage --residual --norm layer --sampler cluster --hidden 128 --epochs 3",
    "0.1 --model sign --hops 2 --hidden 128 --epochs 5",
    "0.1 --model gcn --sampler shadow --hidden 64 --layers 2 --epochs 3",
    "1 --epochs 1",
    "1 --model gcn --sampler labor --layers 2 --hidden 128 --epochs 2",
    "1 --model sgc --epochs 3",
    "computers --epochs 6",
    "computers --model gat --sampler full --hidden 64 --layers 2 --epochs 12",
    "computers --model gcn --sampler cluster --epochs 8",
    "tolokers --model gcn --residual --norm layer --sampler full --hidden 64 --layers 4 --epochs 20",
    "tolokers --model sage --epochs 8",
    "tolokers --model gin --sampler random-nodes --hidden 128 --epochs 20",
    "cora --model gcn --sampler full --epochs 50",
    "cora --model gat --layers 2 --hidden 64 --epochs 50",
]


def arguments_of(line: str) -> list[object]:
    """The first word is a real graph, or the scale of the synthetic one."""
    name, *flags = line.split()
    real: dict[str, list[object]] = {
        "computers": [real_data() / "amazon-computers/graph.npz"],
        "tolokers": [real_data() / "tolokers/tolokers.npz"],
        "cora": [real_data() / "cora-npz/cora.npz"],
    }
    return [*(real.get(name) or [stored_graph(float(name))]), *flags, "--device", "cpu", "--json"]


def epoch_seconds(run: dict) -> float:
    """The first epoch loads compiled code, so it counts only if it is alone."""
    return statistics.median(epoch["seconds"] for epoch in run["epochs"][1:] or run["epochs"])


def planner(scale: float, rounds: int) -> list[bool]:
    """`scalegnn plan` against `scalegnn train`, on configurations that no constant was fitted on."""
    print("\n| Graph and flags | Private GiB: planned, measured | Error | Epoch s: planned, measured | Error |")
    print("|---|---|---|---|---|")
    errors = []
    for line in HELD_OUT:
        # A virtual machine's speed drifts, so each plan gets a fresh calibration.
        shutil.rmtree(cache_folder() / "calibration", ignore_errors=True)
        plan = Measurement("plan", command("plan", *arguments_of(line))).run().printed
        run = Measurement(line, command("train", *arguments_of(line))).run()
        pairs = (
            (plan["peak_private_bytes"] / GIB, run.private / GIB),
            (plan["epoch_seconds"], epoch_seconds(run.printed)),
        )
        errors.append([100 * (planned / measured - 1) for planned, measured in pairs])
        cells = [f"{a:.3g}, {b:.3g} | {error:+.0f}%" for (a, b), error in zip(pairs, errors[-1], strict=True)]
        print(f"| {line} | {' | '.join(cells)} |", flush=True)
    met = []
    for name, column, most in zip(("memory", "time"), zip(*errors, strict=True), (15, 30), strict=True):
        sizes = list(map(abs, column))
        within = f"{sum(size <= most for size in sizes)} of {len(sizes)} within {most}%"
        print(f"- {name}: median error {statistics.median(sizes):.1f}%, {within}")
        met.append(target(f"largest error in {name}, %", max(sizes), most=most))
    return met


def budget(scale: float, rounds: int) -> list[bool]:
    """One reference epoch with its evaluation under 1 GiB, from an empty cache; and a hopeless budget."""
    line = command("train", f"synthetic:products:{scale:g}", "--epochs", 1, "--device", "cpu", "--json", "--memory")
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        run = Measurement("1 GiB", [*line, "1GiB"], {"SCALEGNN_HOME": scratch}).run()
        refused = Measurement("300 MiB", [*line, "300MiB"], {"SCALEGNN_HOME": scratch}, status=2).run()
        least = re.search(r"at least (\d+)MiB", refused.errors)
        assert least, refused.errors
        tight = Measurement(
            "the least", [*line, f"{least[1]}MiB", "--max-steps", "5"], {"SCALEGNN_HOME": scratch}
        ).run()
    print(f"- under 1 GiB: {run.median:.0f} s in all, {run.printed['config']['setup']['accumulate']} micro-batches")
    return [
        target("private GiB", run.private / GIB, most=1),
        target("seconds to refuse 300 MiB", refused.median, most=15),
        target(f"private MiB at the {least[1]} MiB that it names", tight.private / 2**20, most=int(least[1])),
    ]
