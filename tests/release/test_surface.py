"""A program written against the release still finds its names, arguments, flags and JSON keys."""

import ast
import pickle

import pandas as pd
import pytest

import scalegnn as sg
from tests.release import commands, plans, stored_cases, surface
from tests.release.inputs import make_data, make_graph, make_tables, stock
from tests.release.records import assert_kept, differences, recorded


@pytest.mark.parametrize("part", recorded("surface"))
def test_python_names(part):
    assert_kept(recorded("surface")[part], surface.SURFACE[part]())


def test_flags():
    assert_kept(recorded("flags"), commands.flags())


@pytest.mark.parametrize("name", recorded("commands"))
def test_what_a_command_prints(name):
    assert_kept(recorded("commands")[name], commands.COMMANDS[name]())


@pytest.mark.parametrize("name", recorded("plans"))
def test_plans(name):
    assert_kept(recorded("plans")[name], plans.PLANS[name]())


def released_defaults(signature):
    """Every optional keyword of a call in the release, at its default."""
    return {name: ast.literal_eval(text) for name, text in signature["by name"].items() if text}


def test_the_released_keywords_are_taken():
    names, objects = recorded("surface")["names"], recorded("surface")["objects"]
    of_load, of_trainer = released_defaults(names["scalegnn.load"]), released_defaults(names["scalegnn.Trainer"])
    trainer = sg.Trainer(stock(), sg.load(make_data(), **of_load), **of_trainer)
    assert trainer.fit(**released_defaults(objects["Trainer"]["fit"]) | {"epochs": 1}).steps == 1

    of_plan = of_load | of_trainer | released_defaults(names["scalegnn.plan"])
    for name in ("loss", "metrics", "callbacks"):
        del of_plan[name]
    assert sg.plan(**of_plan | {"nodes": 10_000, "edges": 100_000, "features": 16, "hardware": "T4"}).steps == 6

    edges, nodes = map(pd.DataFrame, make_tables())
    of_tables = released_defaults(names["scalegnn.datasets.from_tables"])
    of_tables |= {name: of_load[name] for name in ("split", "directed", "task", "feature_format")}
    assert sg.datasets.from_tables(edges, **of_tables | {"nodes": nodes}).num_nodes == 24


@pytest.mark.parametrize("stored", [False, True])
def test_a_graph_can_be_pickled(stored):
    graph = make_graph(weighted=True)
    if stored:
        graph = sg.sampling.reorder(graph, "parts.graph", parts=4)
    copy = pickle.loads(pickle.dumps(graph))
    assert isinstance(copy, sg.Graph)
    assert_kept(stored_cases.contents(graph), stored_cases.contents(copy))


@pytest.mark.parametrize(
    ("new", "count"),
    [
        ({"loss": [1.000001], "steps": 3, "seconds": 9.0, "added": None}, 0),
        ({"loss": [1.001], "steps": 3, "seconds": 9.0}, 1),
        ({"loss": [float("nan")], "steps": 4, "seconds": 9.0}, 2),
        ({"loss": [1.0, 1.0], "steps": 3.0}, 3),
    ],
)
def test_only_rounding_and_added_keys_pass_for_the_same(new, count):
    assert len(list(differences({"loss": [1.0], "steps": 3, "seconds": "(varies)"}, new))) == count
