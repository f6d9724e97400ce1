"""Record what a release does and writes, for the tests in this folder to hold later commits to.

    python tests/release/record.py CHECKOUT DESTINATION

CHECKOUT holds the release's `scalegnn` folder. DESTINATION must not exist, since a record is never rewritten. To add
a case, record into a new folder, and copy only what is new into the release's folder under tests/fixtures.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path


def _write(path, records):
    """A line for each record. Seven digits are all that float32 has."""
    from tests.release.records import plain

    short = json.loads(json.dumps(plain(records)), parse_float=lambda text: float(f"{float(text):.7g}"))
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in short.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def record(destination, scratch):
    import torch

    import scalegnn as sg
    from tests.release import commands, plans, process_cases, stored_cases, surface, training_cases

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", sg.ScaleGNNWarning)

    def in_new_folder(function):
        os.chdir(tempfile.mkdtemp(dir=scratch))
        return function()

    def each(cases):
        return {name: in_new_folder(function) for name, function in cases.items()}

    def written_then_read(kind, writers, read):
        """Each is written under a relative name, so that it holds no path of this machine."""
        found = {}
        for name, write in writers.items():
            in_new_folder(partial(write, Path(name)))
            shutil.copytree(name, destination / kind / name)
            found[name] = in_new_folder(partial(read, destination / kind / name))
        return found

    _write(destination / "training.json", each(training_cases.CASES))
    _write(destination / "surface.json", each(surface.SURFACE))
    _write(destination / "flags.json", commands.flags())
    _write(destination / "commands.json", each(commands.COMMANDS))
    _write(destination / "plans.json", each(plans.PLANS))
    _write(destination / "graphs.json", written_then_read("graphs", stored_cases.GRAPHS, stored_cases.opened_graph))
    _write(destination / "runs.json", written_then_read("runs", stored_cases.RUNS, stored_cases.predicted_by_run))
    _write(destination / "comparisons.json", each(process_cases.COMPARISONS))

    kept = destination / "checkpoints"
    alone = [name for name in stored_cases.CHECKPOINTS if name != "two-ranks"]
    endings = each({name: partial(stored_cases.unbroken, name, kept / name) for name in alone})
    for count in (2, 3):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        found = process_cases.on_ranks(count, folder)
        if count == 2:
            endings["two-ranks"] = found.pop("unbroken")
            shutil.copytree(folder / "written", kept / "two-ranks")
        _write(destination / f"ranks-{count}.json", found)
    _write(destination / "checkpoints.json", endings)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("destination", type=Path)
    given = parser.parse_args()
    package, destination = given.checkout.resolve() / "scalegnn", given.destination.resolve()
    if not (package / "__init__.py").is_file():
        parser.error(f"{given.checkout} holds no scalegnn package.")
    if destination.exists():
        parser.error(f"{given.destination} exists, and a record is never rewritten.")
    destination.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        # The release's package, without its tests, comes first: here, and in the processes that it starts.
        (release := Path(scratch, "release")).mkdir()
        (release / "scalegnn").symlink_to(package)
        sys.path[:1] = [str(release), str(Path(__file__).resolve().parents[2])]
        os.environ |= {"PYTHONPATH": os.pathsep.join(sys.path[:2]), "SCALEGNN_HOME": str(Path(scratch, "home"))}
        record(destination, scratch)
        os.chdir(destination)


if __name__ == "__main__":
    main()
