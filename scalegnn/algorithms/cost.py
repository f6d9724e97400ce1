"""What a model and a sampler cost: as formulas, and as numbers for one graph."""

from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from scalegnn.algorithms.executors import Execution, Executor
from scalegnn.algorithms.label_spreading import LabelExecutor
from scalegnn.algorithms.tracing import StepSize, flops, trace_step
from scalegnn.graph.data import GraphData
from scalegnn.options import TrainerOptions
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
    layers: tuple[tuple[int, int, int], ...] = ()  # a micro-batch's (sources, targets, edges), the input layer's first
    seeds: int = 0  # in a step
    steps: int = 0  # in an epoch
    step_flops: int = 0  # forward and backward
    epoch_flops: int = 0
    once_flops: int  # propagation of features or labels
    activation_bytes: int = 0  # a step's peak, with its gradients and sparse matrices
    table_bytes: int = 0  # of propagated features, on disk
    score_bytes: int  # of spreading labels


def drawn_size(schedule: Schedule, graph: GraphData, parts: int = 1) -> StepSize:
    """The mean size of a micro-batch in an epoch's first few steps. The last may be short, so it counts only alone."""
    with closing(schedule.epoch(0, parts=parts)) as steps:
        drawn = [samples[0] for samples in islice(steps, max(1, min(_STEPS_DRAWN, len(schedule) - 1)))]
    if not schedule.divisible:
        drawn = [sample.part(0, max(1, min(parts, len(sample.seeds)))) for sample in drawn]
    return StepSize.of([sample for sample in drawn if len(sample.seeds)] or drawn, graph.num_nodes)


def _spreading(graph: GraphData, steps: int, matrices: int) -> tuple[int, int]:
    return 2 * steps * graph.num_edges * graph.num_classes, matrices * 4 * graph.num_nodes * graph.num_classes


def count_cost(
    executor: Executor, graph: GraphData, sampler: Sampler, schedule: Schedule, options: TrainerOptions
) -> Cost:
    time, space = executor.complexity
    spreading, scores = 0, 0
    if smoothing := options.correct_and_smooth:
        time, space = f"{time}; K E C to correct and smooth", f"{space}; 3 N C to correct and smooth"
        spreading, scores = _spreading(graph, smoothing["correct_steps"] + smoothing["smooth_steps"], 3)
    if isinstance(executor, LabelExecutor):
        once, held = _spreading(graph, executor.model.num_layers, 2)
        return Cost(
            time=time, space=space, batch="no batches", once_flops=once + spreading, score_bytes=max(held, scores)
        )
    parts, hops = options.accumulate or 1, max(executor.tables.hops) if executor.tables else 0
    size = drawn_size(schedule, graph, parts)
    ledger = trace_step(executor.model, graph, size, Execution(options.representation, options.preaggregate).again)
    return Cost(
        time=time,
        space=space,
        batch=sampler._complexity if executor.blocks != 0 else "n = b, m = 0",
        layers=size.blocks,
        seeds=parts * size.seeds,
        steps=len(schedule),
        step_flops=parts * flops(ledger),
        epoch_flops=len(schedule) * parts * flops(ledger),
        once_flops=2 * hops * graph.num_edges * graph.num_features + spreading,
        activation_bytes=ledger.peak_bytes,
        table_bytes=4 * hops * graph.num_nodes * graph.num_features,
        score_bytes=scores,
    )
