"""The command line, run in this process: its flags, and what each command prints with --json."""

import io
import json
import runpy
import sys
import warnings
from contextlib import redirect_stdout
from unittest import mock

import pandas as pd
import typer

from tests.release.inputs import make_graph, make_tables
from tests.release.records import keys_only, steady


def run_command(line, status=0):
    """What `python -m scalegnn LINE` prints."""
    printed, ended = io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["scalegnn", *line.split()]),
        mock.patch.object(warnings, "formatwarning", warnings.formatwarning),  # the command replaces it
        redirect_stdout(printed),
    ):
        try:
            runpy.run_module("scalegnn", run_name="__main__")
        except SystemExit as stop:
            ended = stop.code or 0
    assert ended == status, f"scalegnn {line} ended with {ended}"
    return printed.getvalue()


def flags():
    """Each command's arguments and flags. The application is caught as it starts, whichever module holds it."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as start:
        run_command("")
    root = typer.main.get_command(start.call_args.args[0])
    return {name: _flags_of(command) for name, command in {"scalegnn": root, **root.commands}.items()}


def _flags_of(command):
    found = {"arguments": {}, "required": sum(parameter.required for parameter in command.params)}
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            found["arguments"][len(found["arguments"])] = "required" if parameter.required else "optional"
            continue
        kind = "switch" if parameter.is_flag else "takes a value"
        for flag in parameter.opts:
            found[flag] = f"{kind}, " + ("required" if parameter.required else f"by default {parameter.default!r}")
    return found


def document(line):
    make_graph(weighted=True).save("small.graph")
    return json.loads(run_command(f"{line} --json"))


def _import_tables():
    for name, table in zip(("edges.csv", "nodes.csv"), make_tables(), strict=True):
        pd.DataFrame(table).to_csv(name, index=False)
    return steady(document("import --edges edges.csv --nodes nodes.csv --label kind --weight trips --to new.graph"))


SMALL_MODEL = "--hidden 8 --layers 2 --optimizer sgd --lr 0.05 --device cpu"


def _train(flags):
    return steady(document(f"train small.graph {flags}"), also=["source"])


def _train_streamed():
    make_graph(nodes=1200).save("large.graph")
    run_command("import large.graph --to parts.graph --parts 40")
    return keys_only(document(f"train parts.graph --cache-size 66000 {SMALL_MODEL} --epochs 1"))


def _predict():
    document(f"train small.graph {SMALL_MODEL} --epochs 1 --out run")
    return steady(document("predict run --out rows.parquet")) | {"columns": list(pd.read_parquet("rows.parquet"))}


def _hardware():
    found = document("hardware")
    found["calibration"]["cpu"]["library"] = None  # it has a key for each precision that this CPU has
    return keys_only(found | {"gpus": None})


def _mistake():
    return {"printed": run_command("train small.graph --model nothing --json", status=2)}


COMMANDS = {
    "train": lambda: _train(f"{SMALL_MODEL} --fanout 3,2 --batch-size 32 --epochs 2 --seed 1"),
    "train-cluster": lambda: _train(f"{SMALL_MODEL} --model gat --heads 2 --sampler cluster --parts 8 --epochs 2"),
    "train-coarsened": lambda: _train(f"{SMALL_MODEL} --coarsen matching:0.5 --epochs 1 --finetune-steps 1"),
    "train-recipe": lambda: _train(f"{SMALL_MODEL} --recipe mlp-cs --epochs 2"),
    "train-label-propagation": lambda: _train("--model label-propagation --hops 3 --device cpu"),
    "train-streamed": _train_streamed,
    "predict": _predict,
    "import": lambda: steady(document("import small.graph --to new.graph --parts 4")),
    "import-tables": _import_tables,
    "info": lambda: document("info small.graph"),
    "coarsen": lambda: steady(document("coarsen small.graph --to new.graph --ratio 0.5 --method matching")),
    "cost": lambda: document(f"cost small.graph {SMALL_MODEL} --model gat --sampler labor"),
    "plan": lambda: keys_only(document("plan --nodes 100000 --edges 2000000 --features 64 --hardware T4")),
    "recipes": lambda: steady(document("recipes"), also=["source", "differences"]),
    "hardware": _hardware,
    "mistake": _mistake,
}
