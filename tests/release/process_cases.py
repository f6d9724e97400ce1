"""What needs processes of its own: runs on several ranks, and comparisons."""

import os
import warnings
from pathlib import Path

import torch

import scalegnn as sg
from tests.release import stored_cases
from tests.release.commands import SMALL_MODEL, document
from tests.release.inputs import make_graph, stock
from tests.release.records import keys_only, plain, steady
from tests.release.surface import attributes
from tests.release.training_cases import CASES, ON_SEVERAL_RANKS


def _enter(folder):
    folder.mkdir(exist_ok=True)
    os.chdir(folder)


def _on_each_rank(scratch, graph, checkpoint):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", sg.ScaleGNNWarning)
    found = {"launch": {"world_size": sg.distributed.world_size(), "edges of the graph sent": graph.num_edges}}
    _enter(scratch / "cases")
    found |= {name: CASES[name]() for name in ON_SEVERAL_RANKS}
    if sg.distributed.world_size() == 2:
        _enter(scratch / "unbroken")
        found["unbroken"] = stored_cases.unbroken("two-ranks", scratch / "written")
    if checkpoint is not None:
        _enter(scratch / "resumed")
        found["resumed"] = stored_cases.resumed("two-ranks", checkpoint)
    return plain(found)


def on_ranks(count, scratch, checkpoint=None):
    """Every case in one launch, and a run from `checkpoint`. Two ranks also leave one in `scratch / "written"`."""
    make_graph().save(scratch / "sent.graph")
    graph = sg.load(scratch / "sent.graph")
    return sg.distributed.launch(_on_each_rank, count, args=(Path(scratch), graph, checkpoint))


def _compare_function():
    """The graph's features are fp16 already, so the variant is skipped and only the baseline needs a process."""
    graph = sg.load(make_graph(), feature_format="fp16")
    found = sg.compare(graph, stock(), variants=["fp16-features"], epochs=2, optimizer="sgd", device="cpu", quiet=True)
    return {
        "Comparison": attributes(found),
        "Comparison.rows": attributes(found.rows[0]),
        "to_dict": steady(found.to_dict(), also=["hardware", "curve", "note"]),
        "to_pandas": dict.fromkeys(found.to_pandas().reset_index().columns, True),
    }


def _compare_command():
    flags = f"{SMALL_MODEL} --feature-format fp16 --variants fp16-features --epochs 1"
    return keys_only(document(f"compare small.graph {flags}"))


COMPARISONS = {"function": _compare_function, "command": _compare_command}
