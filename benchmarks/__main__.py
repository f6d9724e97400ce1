"""Run benchmarks and print Markdown. The exit status is 1 if a target was missed. Linux only."""

import argparse
import os
import platform
import re
from pathlib import Path

import psutil

from benchmarks import (
    accuracy,
    algorithms,
    coarsening,
    distributed,
    embeddings,
    links,
    own_models,
    planner,
    sampling,
    speed,
    storage,
    tables,
    text,
    time_to_accuracy,
    typed,
)

_TIMED = (speed.step, speed.models, speed.inference, speed.loading, sampling.labor, sampling.loader, sampling.cluster)
_OTHERS = (
    sampling.partition,
    sampling.samplers,
    accuracy.accuracy,
    accuracy.difficulty,
    time_to_accuracy.time_to_accuracy,
)
_ALGORITHMS = (
    algorithms.race,
    algorithms.bf16,
    algorithms.propagated,
    algorithms.formats,
    algorithms.recipes,
    embeddings.embeddings,
)
_MACHINES = (planner.planner, planner.budget, distributed.ranks, storage.s3, storage.redis, storage.growth)
_GRAPHS = (coarsening.coarse, coarsening.shrink, coarsening.payoff, tables.tables, tables.exported)
_TEXT = (text.text, text.wordnet, text.encoder)
_MODELS = (own_models.handwritten, own_models.own_layer, typed.typed_step, typed.typed_budget, typed.acm)
_LINKS = (links.link_step, links.recommend, links.gowalla, links.ddi)
_ALL = {one.__name__: one for one in (*_TIMED, *_MODELS, *_OTHERS, *_ALGORITHMS, *_MACHINES, *_GRAPHS, *_TEXT, *_LINKS)}
_DEFAULT = [one.__name__ for one in _TIMED]  # the others need real graphs, or time nothing


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(_ALL)} (default: {', '.join(_DEFAULT)})")
    parser.add_argument("--scale", type=float, default=1, help="of synthetic:products; the targets are for 1")
    parser.add_argument("--rounds", type=int, default=3, help="times that each contender runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(_ALL):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        f"synthetic:products:{arguments.scale:g}"
    )
    met = []
    for name in arguments.names or _DEFAULT:
        print(f"\n## {name}\n\n{_ALL[name].__doc__}", flush=True)
        met += _ALL[name](arguments.scale, arguments.rounds)
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
