"""The parts of a plan that are the same on every machine."""

from functools import partial

import torch_geometric.nn as pyg

import scalegnn as sg
from tests.release.inputs import make_graph, stock
from tests.release.records import keys_only

PRODUCTS = {"nodes": 2_449_029, "edges": 123_718_280, "features": 100, "classes": 47, "train_nodes": 196_615}
PAPERS = {"nodes": 111_059_956, "edges": 3_231_371_744, "features": 128, "train_nodes": 1_207_179}


def _figures(candidate):
    names = ("name", "fits", "config", "steps", "peak_device_bytes")
    return {name: getattr(candidate, name) for name in names}


def _on_named_hardware(**options):
    plan = sg.plan(**options)
    found = {"hardware": plan.hardware, "estimated": plan.estimated, "keys": keys_only(plan.to_dict())}
    return _figures(plan) | found | {"candidates": {one.name: _figures(one) for one in plan.candidates}}


def _on_this_machine():
    plan = sg.plan(make_graph(), stock(), sampler=sg.sampling.Neighbor([3, 2], batch_size=32), device="cpu")
    return _figures(plan) | {"estimated": plan.estimated, "keys": keys_only(plan.to_dict())}


PLANS = {
    "products-on-t4": partial(_on_named_hardware, hardware="T4", **PRODUCTS),
    "papers-on-four-a100": partial(_on_named_hardware, hardware="4xA100", **PAPERS),
    "gat-in-little-memory": lambda: _on_named_hardware(
        model=pyg.GAT(100, 256, 3, 47, heads=4), hardware="L4", device_memory="1GiB", **PRODUCTS
    ),
    "this-machine": _on_this_machine,
}
