"""What a model and a sampler cost: as formulas, and as numbers for one graph."""

from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from scalegnn.algorithms.executors import Execution, Executor
from scalegnn.algorithms.label_spreading import LabelExecutor
from scalegnn.algorithms.tracing import StepSize, flops, trace_step
from scalegnn.graph.graph import Graph
from scalegnn.sampling.protocol import Sampler, Schedule

LEGEND = {
    "N": "nodes",
    "E": "edges",
    "d": "mean degree",
    "F": "features",
    "C": "classes",
    "H": "hidden width",
    "L": "layers",
    "K": "hops of propagation",
    "b": "seeds in a step",
    "k": "fan-out",
    "n": "rows of a step's largest layer",
    "m": "its edges",
}
_STEPS_DRAWN = 4


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What `Trainer.cost` returns. A FLOP is a multiplication or an addition in a dense or sparse product."""

    time: str  # of a step, as a formula
    space: str
    batch: str  # the sampler's n and m
    layers: tuple[tuple[int, int, int], ...]  # the (sources, targets, edges) of each block, the input layer's first
    seeds: int  # in a step
    steps: int  # in an epoch
    step_flops: int  # forward and backward
    epoch_flops: int
    once_flops: int  # propagation that is not repeated
    activation_bytes: int  # a step's peak, with its gradients and sparse matrices
    table_bytes: int  # of propagated features, on disk


def drawn_size(schedule: Schedule, graph: Graph) -> StepSize:
    """The mean size of an epoch's first few steps. Its last may be short, so that one counts only if it is alone."""
    with closing(schedule.epoch(0)) as steps:
        drawn = [sample for (sample,) in islice(steps, max(1, min(_STEPS_DRAWN, len(schedule) - 1)))]
    return StepSize.of([sample for sample in drawn if len(sample.seeds)] or drawn, graph.num_nodes)


def count_cost(executor: Executor, execution: Execution, graph: Graph, sampler: Sampler, schedule: Schedule) -> Cost:
    time, space = executor.complexity
    if isinstance(executor, LabelExecutor):
        return Cost(
            time=time,
            space=space,
            batch="no batches",
            layers=(),
            seeds=0,
            steps=0,
            step_flops=0,
            epoch_flops=0,
            once_flops=2 * executor.model.num_layers * graph.num_edges * graph.num_classes,
            activation_bytes=2 * 4 * graph.num_nodes * graph.num_classes,
            table_bytes=0,
        )
    size, hops = drawn_size(schedule, graph), max(executor.tables.hops) if executor.tables else 0
    ledger = trace_step(executor.model, graph, size, execution.for_miniature)
    return Cost(
        time=time,
        space=space,
        batch=sampler._complexity if executor.blocks != 0 else "n = b, m = 0",
        layers=size.blocks,
        seeds=size.seeds,
        steps=len(schedule),
        step_flops=flops(ledger),
        epoch_flops=len(schedule) * flops(ledger),
        once_flops=2 * hops * graph.num_edges * graph.num_features,
        activation_bytes=ledger.peak_bytes,
        table_bytes=4 * hops * graph.num_nodes * graph.num_features,
    )
