"""Named settings that rerun a published result, and `scalegnn recipes`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Annotated

import typer

from scalegnn.checks import Checked, unknown
from scalegnn.cli.output import Json
from scalegnn.files import JsonObject
from scalegnn.options import LINK, MESSAGE_PASSING, OF_LINKS, RECORDING, ModelOptions, SamplerOptions, as_flags

RecipeName = Annotated[
    str | None, typer.Option("--recipe", help="Start from these named settings; `scalegnn recipes` lists them.")
]


_USUAL = {"sampler": "neighbor", "precision": "fp32"}
# Changing the key's flag drops the recipe's values for these.
_GO_WITH = {
    "model": [one.name for one in fields(ModelOptions)],
    "sampler": [one.name for one in fields(SamplerOptions)],
    "layers": ["fanout"],
    "jk": ["residual"],
    "decoder": ["decoder_layers", "decoder_dropout"],
    "eval": ["eval_every"],
}
_OF_THE_MACHINE = ("root", "cache_dir", "retry_seconds", "device", "placement", "memory", "device_memory", "prefetch")
# A run that differs from its recipe only in these is still that recipe.
_HARMLESS = (*_OF_THE_MACHINE, *RECORDING, "split", "seed", "quiet")


@dataclass(frozen=True)
class Recipe:
    graph: str
    method: str
    published: float  # the test score
    source: str  # of the settings
    settings: Mapping[str, object]
    own: Mapping[str, object] = field(default_factory=dict)  # settings that the source does not give
    differences: str = ""

    @property
    def is_for_links(self) -> bool:
        return not {*self.settings, *self.own}.isdisjoint(OF_LINKS)

    @property
    def flags(self) -> dict[str, object]:
        return {**({"task": LINK} if self.is_for_links else {}), **self.settings, **self.own}

    def defaults(self, typed: set[str], values: Mapping[str, object]) -> dict[str, object]:
        """The flags that the user left alone, without those that the user's own would clash with."""
        given = {name: values[name] for name in typed}
        other = {key for key, value in given.items() if value != (_USUAL | self.flags).get(key)}
        dropped = set(typed)
        for key, names in _GO_WITH.items():
            dropped |= set(names) if key in other else set()
        if given.get("model", "sage") not in MESSAGE_PASSING:
            dropped.add("fanout")
        if given.get("model") == "label-propagation":
            return {}
        return {name: value for name, value in self.flags.items() if name in values and name not in dropped}

    def outcome(self, *groups: Checked) -> JsonObject:
        """The published score, and the options in `groups` that make this run another."""
        changed = []
        for group in groups:
            for one in fields(group):
                used, meant = getattr(group, one.name) or False, (_USUAL | self.flags).get(one.name, one.default)
                used = bool(used) if meant is True else used or _USUAL.get(one.name, False)
                if one.name not in _HARMLESS and used != (meant or False):
                    changed.append(one.name)
        return {"graph": self.graph, "method": self.method, "published": self.published, "changed": changed}


_products = partial(Recipe, "ogbn-products")
_OGB = "OGB's examples/nodeproppred/products/"
_3X256 = {"layers": 3, "hidden": 256, "dropout": 0.5}
_FULL = {"sampler": "full", "lr": 0.01, "epochs": 300}
_OGBL = "OGB's examples/linkproppred/"
_OGBL_SAGE = {"model": "sage", "layers": 3, "hidden": 256, "dropout": 0.0, "decoder": "mlp", "decoder_layers": 3}
_OGBL_SAGE |= {"negatives": 1, "negative_sampling": "pairs", "exclude_edges": False}
_OGBL_FULL = {**_OGBL_SAGE, "sampler": "full", "batch_size": 65_536, "clip": 1.0}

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
        settings={"model": "sage", **_3X256, "sampler": "saint", "saint_budget": 20_000, "walk_length": 3}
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
    "computers": Recipe(
        "Amazon Computers",
        "GAT",
        0.9409,
        "Luo, Shi and Wu 2024",
        settings={"model": "gat", "sampler": "full", "epochs": 1000},
        own={"layers": 2, "hidden": 64, "heads": 1, "norm": "layer", "jk": "last", "dropout": 0.5, "lr": 0.003}
        | {"weight_decay": 5e-5, "eval_every": 5},
    ),
    "tolokers": Recipe(
        "tolokers",
        "GCN",
        0.836,
        "Platonov et al. 2023",
        settings={"model": "gcn", "residual": True, "norm": "layer", "sampler": "full"},
        own={"layers": 4, "hidden": 64, "dropout": 0.2, "lr": 0.01, "epochs": 400, "eval_every": 5},
        differences="The published ROC AUC is the mean over all ten splits.",
    ),
    "ddi": Recipe(
        "ogbl-ddi",
        "GraphSAGE",
        0.5390,
        _OGBL + "ddi/gnn.py",
        settings=_OGBL_FULL
        | {"layers": 2, "dropout": 0.5, "node_embeddings": 256, "decoder_layers": 2, "decoder_dropout": 0.5}
        | {"lr": 0.005, "epochs": 200, "eval_every": 5},
    ),
    "collab": Recipe(
        "ogbl-collab",
        "GraphSAGE",
        0.4810,
        _OGBL + "collab/gnn.py",
        settings=_OGBL_FULL | {"lr": 0.001, "epochs": 200},
    ),
    "ppa": Recipe(
        "ogbl-ppa",
        "GraphSAGE",
        0.1655,
        _OGBL + "ppa/gnn.py",
        settings=_OGBL_FULL | {"lr": 0.01, "epochs": 20},
    ),
    "citation2": Recipe(
        "ogbl-citation2",
        "Sampled GraphSAGE",
        0.8044,
        _OGBL + "citation2/sampler.py",
        settings=_OGBL_SAGE | {"fanout": (15, 10, 5), "batch_size": 512, "lr": 0.0005, "epochs": 150, "eval_every": 10},
        differences="Our epoch takes every training link once, and our decoder knows its direction.",
    ),
    "gowalla": Recipe(
        "Gowalla",
        "LightGCN",
        0.1824,
        "He et al. 2020",
        settings={"model": "lightgcn", "layers": 3, "node_embeddings": 64, "sampler": "full"},
        own={"loss": "softmax", "negative_sampling": "shared-degree", "lr": 0.01, "scheduler": "cosine", "epochs": 15},
        differences="The published run took 1,000 epochs of the BPR loss.",
    ),
}


def look_up(name: str) -> Recipe:
    if name not in RECIPES:
        raise unknown("recipe", name, RECIPES)
    return RECIPES[name]


def recipes(*, as_json: Json = False) -> None:
    """List the settings that `train --recipe` takes, and their published scores."""
    if as_json:
        print(json.dumps({name: vars(recipe) for name, recipe in RECIPES.items()}))
        return
    for name, recipe in RECIPES.items():
        print(f"{name}: {recipe.method} on {recipe.graph}, published {100 * recipe.published:.2f}")
        lines = {
            f"from {recipe.source}": " ".join(as_flags(recipe.settings)),
            "our own": " ".join(as_flags(recipe.own)),
        }
        for title, text in (lines | {"note": recipe.differences}).items():
            if text:
                print(f"  {title}: {text}")
