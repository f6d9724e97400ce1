"""The public names of docs/api.md, their arguments, and the attributes of what they return."""

import dataclasses
import importlib
import inspect
import re

import torch
from torch.utils.data import DataLoader

import scalegnn as sg
from tests.release.inputs import CLASSES, FEATURES, HIDDEN, make_data, make_graph, stock
from tests.release.records import keys_only

MODULES = ("", ".algorithms", ".coarsening", ".datasets", ".distributed", ".sampling", ".sparse")
ONLY_RETURNED = ("Graph", "Result", "Coarsening")  # users do not call these classes
_OPTION = re.compile(r"^\s+(\w+)=(.*?): ", re.MULTILINE)


def documented_options(function):
    """The keywords that `help()` lists as `name=default: meaning`, with each default as text."""
    return dict(_OPTION.findall(function.__doc__ or ""))


def arguments(function):
    """An option may move between `**options` and the signature. A new argument must come last, and have a default."""
    found = {"by position": {}, "by name": documented_options(function), "required": []}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            found["by position"][len(found["by position"])] = parameter.name
        if parameter.default is parameter.empty:
            found["required"].append(parameter.name)
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            found["by name"][parameter.name] = "" if parameter.default is parameter.empty else repr(parameter.default)
    return found


def names():
    found = {}
    for module in (importlib.import_module(f"scalegnn{suffix}") for suffix in MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                described = "module"
            elif name in ONLY_RETURNED or (inspect.isclass(value) and issubclass(value, Exception)):
                described = "class"
            else:
                described = arguments(value)
            found[f"{module.__name__}.{name}"] = described
    return found | {"scalegnn.__version__": type(sg.__version__).__name__}


def errors():
    """Each class, and those that catch it."""
    module = importlib.import_module("scalegnn.errors")
    classes = {name: value for name, value in vars(module).items() if inspect.isclass(value)}
    return {name: {parent.__name__: True for parent in value.__mro__[1:-1]} for name, value in classes.items()}


def attributes(value, inherited=None):
    """Leave out those of `inherited`, an object of torch's or PyG's, since they change with its version."""
    found = {}
    for name in sorted(set(dir(value)) - set(dir(inherited))):
        if not name.startswith("_"):
            member = getattr(value, name)
            found[name] = arguments(member) if inspect.ismethod(member) else "attribute"
    if dataclasses.is_dataclass(value):
        found["dataclass fields"] = {one.name: True for one in dataclasses.fields(value) if one.name[0] != "_"}
    for name in ("_repr_html_", "__len__", "__iter__", "__getitem__"):
        if hasattr(value, name):
            found[name] = "special method"
    return found


def objects():
    data, graph = make_data(), make_graph()
    trainer = sg.Trainer(stock(), graph, device="cpu", quiet=True)
    result = trainer.fit(1)
    (batch,) = trainer.batches()
    plan = sg.plan(nodes=10_000, edges=100_000, features=16, hardware="T4")
    parts = sg.sampling.ClusterData(data, 4, log=False)
    ours = {
        "Graph": graph,
        "Trainer": trainer,
        "Callback": sg.Callback(),
        "Result": result,
        "Epoch": result.epochs[0],
        "Batch": batch,
        "Cost": trainer.cost(),
        "Plan": plan,
        "Plan.candidates": plan.candidates[0],
        "Plan.recommended": plan.recommended,
        "Coarsening": sg.coarsening.coarsen(graph, 0.5, method="matching", quiet=True).coarsening,
    }
    for name in ("Neighbor", "Labor", "Shadow", "Cluster", "Saint", "RandomNodes", "Full"):
        ours[name] = getattr(sg.sampling, name)()
    neighbors, clusters = sg.sampling.NeighborLoader(data, [2, 2]), sg.sampling.ClusterLoader(parts)
    return {name: attributes(value) for name, value in ours.items()} | {
        "SIGN": attributes(sg.algorithms.SIGN(FEATURES, HIDDEN, CLASSES), torch.nn.Module()),
        "ResidualGNN": attributes(stock(sg.algorithms.ResidualGNN), torch.nn.Module()),
        "NeighborLoader": attributes(neighbors, DataLoader([0])),
        "NeighborLoader's batch": dict.fromkeys(next(iter(neighbors)).keys(), True),
        "ClusterData": attributes(parts),
        "ClusterLoader": attributes(clusters, DataLoader([0])),
        "ClusterLoader's batch": dict.fromkeys(next(iter(clusters)).keys(), True),
        "Result.to_dict": keys_only(result.to_dict()),
        "Result.to_pandas": dict.fromkeys(result.to_pandas().reset_index().columns, True),
        "options in effect": {name: result.config[name] for name in ("trainer", "fit", "sampler")},
        "footprint": sg.sparse.footprint(graph, width=16),
    }


SURFACE = {"names": names, "errors": errors, "objects": objects}
