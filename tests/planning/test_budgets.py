"""A memory budget is kept, or refused beforehand, on graphs whose averages say little about what they need."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

import scalegnn as sg
from tests.planning.budget_job import CASES
from tests.processes import python

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="private memory is read from /proc")

# What each attempt's refusal says, or None for one that runs. The other cases run within the first budget.
REFUSALS = {
    "shadow with all neighbours": ["use smaller fan-outs or batches"],
    "a message for every edge": ["one node's 1,000,000 edges: `eval_fanout`", None],
    "all neighbours": ["Smaller fan-outs would help too", None],
}


def many_classes(nodes, classes):
    """With 12,000 nodes and 10,000 classes, one matrix of scores takes 460 MiB."""
    edge_index, y, part = torch.randint(nodes, (2, 3 * nodes)), torch.arange(nodes) % classes, torch.arange(nodes) % 10
    masks = {"train_mask": part < 8, "val_mask": part == 8, "test_mask": part == 9}
    return Data(x=torch.randn(nodes, 16), edge_index=torch.cat([edge_index, edge_index.flip(0)], 1), y=y, **masks)


def with_hub(edges):
    """Node 0 receives from all others. Few labelled nodes receive from it, so not every step reaches it."""
    nodes, others = edges + 1, torch.arange(1, edges + 1)
    readers = torch.tensor([1, 2, 550, 650])
    sources = torch.cat([others, torch.zeros_like(readers), others.roll(1)])
    targets = torch.cat([torch.zeros_like(others), readers, others])
    ids = torch.arange(nodes)
    ranges = {"train_mask": (1, 513), "val_mask": (513, 600), "test_mask": (600, 700)}
    masks = {name: (ids >= low) & (ids < high) for name, (low, high) in ranges.items()}
    return Data(x=torch.randn(nodes, 32), edge_index=torch.stack([sources, targets]), y=ids % 4, **masks)


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """For each kind, a small graph and a large one."""
    folder = tmp_path_factory.mktemp("graphs")
    torch.manual_seed(0)
    sg.load(many_classes(500, 20)).save(folder / "small classes")
    sg.load(many_classes(12_000, 10_000)).save(folder / "large classes")
    sg.load(with_hub(2000)).save(folder / "small hub")
    sg.load(with_hub(1_000_000)).save(folder / "large hub")
    return {kind: (folder / f"small {kind}", folder / f"large {kind}") for kind in ("classes", "hub")}


@pytest.mark.parametrize("case", CASES)
def test_a_budget_is_kept_or_refused_beforehand(case, graphs):
    done = python(Path(__file__).with_name("budget_job.py"), case, *graphs[CASES[case][0]])
    assert done.returncode == 0, done.stderr
    attempts = json.loads(done.stdout)
    for attempt in attempts:
        assert attempt["peak"] <= attempt["budget"]
    for attempt, cause in zip(attempts, REFUSALS.get(case, [None]), strict=True):
        assert attempt["refusal"] is None if cause is None else cause in attempt["refusal"]
