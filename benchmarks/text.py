"""Text as features. Targets are for CPU time, which other work on the machine disturbs less than wall time."""

import resource
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks.inputs import real_data
from benchmarks.processes import GIB, Measurement, command, target
from scalegnn.files import atomic_file, cache_folder, spill_folder

_ROWS, _WORDS_A_ROW, _ROWS_AT_ONCE = 1_000_000, 30, 50_000
_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def _cpu_seconds(measurement: Measurement) -> float:
    """Runs it once."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    measurement.run()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _text_file(rows: int) -> Path:
    """Words follow Zipf's law, so new ones keep coming: a million rows have over two million."""
    path, random = cache_folder() / "benchmarks" / f"text-{rows}.csv", np.random.default_rng(0)
    if not path.exists():
        with atomic_file(path) as partial, open(partial, "wb") as file:
            file.write(b"id,body\n")
            for start in range(0, rows, _ROWS_AT_ONCE):
                count = min(_ROWS_AT_ONCE, rows - start)
                ranks = pa.array(random.zipf(1.2, count * _WORDS_A_ROW)).cast(pa.string())
                offsets = np.arange(count + 1, dtype=np.int32) * _WORDS_A_ROW
                texts = pc.binary_join(pa.ListArray.from_arrays(offsets, pc.utf8_replace_slice(ranks, 0, 0, "w")), " ")
                table = pa.table([np.arange(start, start + count), texts], ["id", "body"])
                pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))
    return path


def text(scale: float, rounds: int) -> list[bool]:
    """`import --text` on a million generated rows of 30 words, and on a tenth of them."""
    sizes = [round(_ROWS * scale / divisor) for divisor in (10, 1)]
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        (edges := Path(scratch, "edges.csv")).write_text("source,target\n0,1\n")
        flags = ["--edges", edges, "--text", "body", "--to", Path(scratch, "graph"), "--overwrite", "--json"]
        imports = [Measurement(f"{n:,} rows", command("import", "--nodes", _text_file(n), *flags)) for n in sizes]
        timings = [[_cpu_seconds(one) for one in imports] for _ in range(rounds)]
    seconds = [statistics.median(column) for column in zip(*timings, strict=True)]
    print("\n| | CPU time | Wall time | Private |\n|---|---|---|---|")
    for one, median in zip(imports, seconds, strict=True):
        print(f"| {one.name} | {median:.1f} s | {one.median:.1f} s | {one.private / GIB:.2f} GiB |")
    print()
    return [
        target("CPU time over that of a tenth", seconds[1] / seconds[0], most=12),
        target("private GiB", imports[1].private / GIB, most=1.5),
    ]


def _wordnet_accuracy(rounds: int, *flags: str) -> float:
    folder = real_data() / "wordnet"
    tables = ["--edges", folder / "relations.csv.gz", "--nodes", folder / "synsets.csv.gz", "--label", "category"]
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        graph, home = f"{scratch}/graph", {"SCALEGNN_HOME": f"{scratch}/home"}  # so that no embedding is reused
        made = Measurement(
            "the import", command("import", *tables, "--text", "words,gloss", *flags, "--to", graph), home
        )
        times = f"{_cpu_seconds(made):.0f} s of CPU time, {made.median:.0f} s of wall time"
        print(f"\nThe import took {times}, and {made.private / GIB:.2f} GiB.\n", flush=True)
        runs = [
            Measurement(f"seed {seed}", command("train", graph, "--hidden", 128, "--seed", seed, "--json"))
            for seed in range(rounds)
        ]
        for run in runs:
            seconds = _cpu_seconds(run)
            scores = f"validation {run.printed['valid']:.2%}, test {run.printed['test']:.2%}"
            print(f"- {run.name}: {scores}, in {seconds:.0f} s of CPU time and {run.median:.0f} s of wall time")
    return 100 * statistics.mean(run.printed["test"] for run in runs)


def wordnet(scale: float, rounds: int) -> list[bool]:
    """WordNet (real) with `--text words,gloss`, then `train --hidden 128`. Every other flag is at its default."""
    return [target("test accuracy", _wordnet_accuracy(rounds), least=89)]


def encoder(scale: float, rounds: int) -> list[bool]:
    """As `wordnet`, with `--text-encoder sentence-transformers/all-MiniLM-L6-v2`. It needs that extra."""
    print(f"- test accuracy: {_wordnet_accuracy(rounds, '--text-encoder', _MODEL):.4g}")
    return []
