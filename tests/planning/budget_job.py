"""Trains and tests within a budget, in a process of its own, and prints the peak memory of each attempt.

The first budget is a little more than the process holds. If that is refused, the next is what the refusal names.
"""

import json
import re
import sys

from torch_geometric.nn import GraphSAGE

import scalegnn as sg
from scalegnn.errors import BudgetError
from scalegnn.hardware.memory import PeakMemory, release_idle, resident_bytes
from scalegnn.sampling import Neighbor, Shadow

MIB = 2**20
STEPS = 4  # an epoch on the graph with a hub
# The kind of graph, and the options of the model and of the Trainer.
CASES = {
    "coarsening": ("classes", {}, {"coarsen": "matching:0.5", "class_weights": "balanced"}),
    "correct and smooth": ("classes", {}, {"correct_and_smooth": {"correct_steps": 1, "smooth_steps": 1}}),
    "shadow": ("hub", {}, {"sampler": Shadow([5, 5], batch_size=128)}),
    "shadow with all neighbours": ("hub", {}, {"sampler": Shadow([-1, -1], batch_size=128)}),
    "max": ("hub", {"aggr": "max"}, {}),
    "a message for every edge": ("hub", {"aggr": "std"}, {}),
    "all neighbours": ("hub", {"num_layers": 3}, {"sampler": Neighbor([-1, -1, -1], batch_size=128)}),
}


def trainer_for(case, graph, budget):
    _, model_options, options = CASES[case]
    model = GraphSAGE(graph.num_features, 32, out_channels=graph.num_classes, **{"num_layers": 2} | model_options)
    options = {"sampler": Neighbor([5, 5], batch_size=128)} | options
    return sg.Trainer(model, graph, memory=budget, device="cpu", quiet=True, **options)


def train_and_test(trainer):
    trainer.fit(max_steps=STEPS)
    trainer.evaluate("test")


def attempt(case, graph, budget):
    """Only making the Trainer may be refused. A refusal after that ends the process."""
    release_idle()
    refusal = None
    with PeakMemory() as peak:
        try:
            trainer = trainer_for(case, graph, budget)
        except BudgetError as error:
            refusal = str(error)
        else:
            train_and_test(trainer)
    return {"budget": budget, "peak": peak.private, "refusal": refusal}


def main(case, small, large):
    train_and_test(trainer_for(case, sg.load(small), None))  # compiling the kernels is not what is measured
    graph = sg.load(large)
    release_idle()
    attempts = [attempt(case, graph, resident_bytes()[0] + 300 * MIB)]
    if least := re.search(r"at least (\d+)MiB", attempts[0]["refusal"] or ""):
        attempts.append(attempt(case, graph, int(least[1]) * MIB))
    print(json.dumps(attempts))


if __name__ == "__main__":
    main(*sys.argv[1:])
