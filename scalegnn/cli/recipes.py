"""Named settings that rerun a published result, and `scalegnn recipes`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer

from scalegnn.cli.output import Json
from scalegnn.options import ModelOptions, SamplerOptions, fields, flag, unknown

RecipeName = Annotated[
    str | None, typer.Option("--recipe", help="Start from these named settings; `scalegnn recipes` lists them.")
]


@dataclass(frozen=True)
class Recipe:
    graph: str
    method: str
    published: float  # the test score
    source: str  # of the settings
    settings: Mapping[str, Any]
    own: Mapping[str, Any] = field(default_factory=dict)  # settings that the source does not give
    differences: str = ""

    @property
    def flags(self) -> dict[str, Any]:
        return {**self.settings, **self.own}

    def defaults(self, typed: set[str], values: Mapping[str, Any]) -> dict[str, Any]:
        """The flags that the user left alone. Another model or sampler takes none of the recipe's for that part."""
        flags = {name: value for name, value in self.flags.items() if name in values and name not in typed}
        for key, group in (("model", ModelOptions), ("sampler", SamplerOptions)):
            if key in typed and values[key] != self.flags.get(key, getattr(group, key)):
                flags = {name: value for name, value in flags.items() if name not in [f.name for f in fields(group)]}
        return flags

    def outcome(self, used: Mapping[str, Any]) -> dict[str, Any]:
        changed = [
            name
            for name, value in self.flags.items()
            if value != (used[name] if value is not True else bool(used[name]))
        ]
        changed += ["max_steps"] * (used["max_steps"] is not None)
        return {"graph": self.graph, "method": self.method, "published": self.published, "changed": changed}


def _products(method: str, published: float, source: str, **rest: Any) -> Recipe:
    return Recipe("ogbn-products", method, published, source, **rest)


_OGB = "OGB's examples/nodeproppred/products/"
_3X256 = {"layers": 3, "hidden": 256, "dropout": 0.5}
_FULL = {"sampler": "full", "lr": 0.01, "epochs": 300}

RECIPES = {
    "mlp": _products("MLP", 0.6106, _OGB + "mlp.py", settings={"model": "mlp", **_3X256, "dropout": 0.0, **_FULL}),
    "full-gcn": _products("Full-batch GCN", 0.7564, _OGB + "gnn.py", settings={"model": "gcn", **_3X256, **_FULL}),
    "full-sage": _products(
        "Full-batch GraphSAGE", 0.7850, _OGB + "gnn.py", settings={"model": "sage", **_3X256, **_FULL}
    ),
    "sage": _products(
        "Sampled GraphSAGE",
        0.7870,
        "the leaderboard's entry",
        settings={"model": "sage", **_3X256, "fanout": (15, 10, 5), "batch_size": 1024, "lr": 0.003, "epochs": 20},
    ),
    "cluster": _products(
        "ClusterGCN",
        0.7897,
        "the leaderboard's entry",
        settings={"model": "sage", "layers": 3, "hidden": 256, "sampler": "cluster", "parts": 15_000}
        | {"parts_per_batch": 32, "lr": 0.001, "epochs": 50},
        own={"dropout": 0.5, "partitioner": "fast"},
        differences="The published run used METIS: add --partitioner metis.",
    ),
    "saint": _products(
        "GraphSAINT",
        0.7908,
        _OGB + "graph_saint.py",
        settings={"model": "sage", **_3X256, "sampler": "saint", "budget": 20_000, "walk_length": 3}
        | {"saint_steps": 30, "coverage": 0, "lr": 0.01, "epochs": 20, "eval_every": 2},
    ),
    "gat": _products(
        "Sampled GAT",
        0.7945,
        "PyG's examples/ogbn_products_gat.py",
        settings={"model": "gat", "layers": 3, "hidden": 512, "heads": 4, "act": "elu", "dropout": 0.5}
        | {"fanout": (10, 10, 5), "batch_size": 512, "lr": 0.001, "epochs": 100, "eval_every": 10},
        own={"residual": True},
        differences="Ours ends with a linear layer, where the example's last layer averages its heads.",
    ),
    "sign": _products(
        "SIGN",
        0.8052,
        "DGL's examples/pytorch/ogb/sign",
        settings={"model": "sign", "hops": 5, "hidden": 512, "layers": 2, "input_dropout": 0.3, "dropout": 0.4}
        | {"act": "prelu", "batch_size": 50_000, "lr": 0.001, "epochs": 1000, "eval_every": 10},
        differences="Ours propagates with D^-1/2 A D^-1/2, as PyG does; the example takes the neighbours' mean.",
    ),
    "mlp-cs": _products(
        "MLP with Correct and Smooth",
        0.8418,
        "PyG's examples/correct_and_smooth.py",
        settings={"model": "mlp", "layers": 3, "hidden": 200, "norm": "batch", "dropout": 0.5, **_FULL}
        | {"correct_and_smooth": True, "correct_steps": 50, "correct_alpha": 1.0, "correct_scale": 20.0}
        | {"smooth_steps": 50, "smooth_alpha": 0.8, "smooth_norm": "mean"},
        differences="Ours takes the features alone as input, and spreads only the training labels.",
    ),
}


def look_up(name: str) -> Recipe:
    if name not in RECIPES:
        raise unknown("recipe", name, RECIPES)
    return RECIPES[name]


def _as_flags(settings: Mapping[str, Any]) -> str:
    def spelled(value: Any) -> str:
        return "" if value is True else " " + (",".join(map(str, value)) if isinstance(value, tuple) else str(value))

    return " ".join(flag(name) + spelled(value) for name, value in settings.items())


def recipes(*, as_json: Json = False) -> None:
    """List the settings that `train --recipe` takes, and their published scores."""
    if as_json:
        print(json.dumps({name: vars(recipe) for name, recipe in RECIPES.items()}))
        return
    for name, recipe in RECIPES.items():
        print(f"{name}: {recipe.method} on {recipe.graph}, published {100 * recipe.published:.2f}")
        lines = {f"from {recipe.source}": _as_flags(recipe.settings), "our own": _as_flags(recipe.own)}
        for title, text in (lines | {"note": recipe.differences}).items():
            if text:
                print(f"  {title}: {text}")
