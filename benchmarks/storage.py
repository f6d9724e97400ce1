"""Training from real S3 and Redis servers on loopback. They share the machine's cores with the run."""

import statistics
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.inputs import stored_graph
from benchmarks.processes import GIB, Measurement, command, in_turn, target, worker
from scalegnn.files import spill_folder
from tests.servers import S3, Redis, proxy

_DELAY, _OUTAGE = 0.02, 20


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _train(name: str, source: object, *flags: object, environment: dict[str, str] | None = None) -> Measurement:
    return Measurement(name, command("train", source, "--json", *flags), environment or {}).run()


def s3(scale: float, rounds: int) -> list[bool]:
    """The reference recipe from S3: with room for the graph; with a quarter of that; and through an outage."""
    graph, url, three = stored_graph(scale), "s3://graphs/products", ("--epochs", 3, "--eval-every", 3)
    size = _bytes(graph)
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch, S3(Path(scratch, "server")) as server:
        direct, quarter = server.environment() | {"SCALEGNN_HOME": scratch}, ("--cache-size", size // 4)
        upload = Measurement("the upload", command("import", graph, "--to", url), direct).run()
        runs = {"local": _train("local", graph, *three)}
        runs["whole"] = _train("S3, whole", url, "--epochs", 2, "--no-eval", environment=direct)
        with proxy(server.port, _DELAY) as slow:
            runs["quarter"] = _train(
                "S3, a quarter", url, *three, *quarter, environment=direct | server.environment(slow.port)
            )
        short = ("--max-steps", round(80 * scale), "--no-eval", "--hidden", 32, *quarter)
        unbroken = _train("S3, unbroken", url, *short, environment=direct)
        with proxy(server.port) as watched:

            def interrupt() -> None:
                while sum(watched.sizes) < size // 4 and not watched.is_down:
                    time.sleep(0.05)
                server.kill()
                time.sleep(_OUTAGE)
                server.start()

            (thread := threading.Thread(target=interrupt)).start()
            broken = _train("S3, killed", url, *short, environment=direct | server.environment(watched.port))
        thread.join()
    print(f"\nThe graph is {size / GIB:.2f} GiB. Its upload took {upload.median:.0f} s, partitioning included.\n")
    print("| | Epochs, s | Fetched in each, over the graph | Requests | Waited, s | Valid | Test | Private |")
    print("|---|---|---|---|---|---|---|---|")
    for run in runs.values():
        found, each = run.printed, [epoch["storage"] or {} for epoch in run.printed["epochs"]]
        cells = [
            [f"{epoch['seconds']:.1f}" for epoch in found["epochs"]],
            [f"{one.get('fetched_bytes', 0) / size:.2f}" for one in each],
            [f"{one.get('requests', 0)}" for one in each],
            [f"{one.get('waiting_seconds', 0):.1f}" for one in each],
        ]
        scores = f"{found['valid']} | {found['test']} | {run.private / GIB:.2f} GiB"
        print(f"| {run.name} | {' | '.join(map(', '.join, cells))} | {scores} |")
    local, whole, part = (run.printed["epochs"] for run in runs.values())
    print(f"\nThe quarter's windows: {runs['quarter'].printed['config']['sampler']['facts']}\n")
    slower = statistics.median(one["seconds"] for one in part) / statistics.median(one["seconds"] for one in local)
    lost = 100 * (runs["local"].printed["test"] - runs["quarter"].printed["test"])
    return [
        target("whole: difference in loss", abs(whole[1]["loss"] - local[1]["loss"]), most=0),
        target("whole: second epoch over local", whole[1]["seconds"] / local[1]["seconds"], most=1.1),
        target("whole: its requests", whole[1]["storage"]["requests"], most=0),
        target("quarter: graphs read", max(one["storage"]["fetched_bytes"] for one in part) / size, most=1.5),
        target("quarter: epoch over local", slower, most=1.5),
        target("quarter: points of test accuracy lost", lost, most=1),
        target("killed: requests repeated", broken.printed["storage"]["retries"], least=1),
        target("killed: difference in loss", abs(broken.printed["loss"] - unbroken.printed["loss"]), most=0),
    ]


def redis(scale: float, rounds: int) -> list[bool]:
    """The reference step on fp16 rows, with a quarter of them cached."""
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch, Redis(Path(scratch, "server")) as server:
        graph, url, home = Path(scratch, "graph"), server.url("products"), {"SCALEGNN_HOME": scratch}
        Measurement(
            "the import", command("import", stored_graph(scale), "--feature-format", "fp16", "--to", graph), home
        ).run()
        upload = Measurement("the upload", command("import", graph, "--to", url), home).run()
        size = (graph / "features.bin").stat().st_size // 4
        local = Measurement("local", worker("ours", "step", graph))
        remote = Measurement("Redis", worker("ours", "step", url, "Neighbor", size), home)
        in_turn([local, remote], rounds)
    print(f"The upload took {upload.median:.0f} s. Hit rate: {remote.printed['storage']['memory_hit_rate']:.0%}.\n")
    return [
        target("step over local", remote.median / local.median, most=4),
        target("difference in loss", abs(remote.printed["loss"] - local.printed["loss"]), most=0),
    ]


def growth(scale: float, rounds: int) -> list[bool]:
    """Import with fp16 features, and 200 steps, at a tenth of the scale, at it, and at ten times it."""
    rows, peaks = [], []
    for factor in (0.1, 1, 10):
        with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
            graph, source = Path(scratch, "graph"), f"synthetic:products:{scale * factor:g}"
            line = command("import", source, "--feature-format", "fp16", "--to", graph)
            made = Measurement(f"the import of {source}", line, {"SCALEGNN_HOME": scratch}).run()
            run = _train(source, graph, "--max-steps", 200, "--no-eval")
            step = sum(epoch["seconds"] for epoch in run.printed["epochs"]) / 200
            rows.append(
                f"| {scale * factor:g} | {_bytes(graph) / GIB:.2f} GiB | {made.median:.1f} s | "
                f"{made.private / GIB:.2f} GiB | {step:.3f} s | {run.private / GIB:.2f} GiB | "
                f"{run.mapped / GIB:.2f} GiB |"
            )
            peaks += [made.private, run.private]
    print(
        "\n| Scale | Stored | Import | Its private | Step | Private | Mapped |\n" + "|---" * 7 + "|",
        *rows,
        "",
        sep="\n",
    )
    return [target("private GiB", max(peaks) / GIB, most=3)]
