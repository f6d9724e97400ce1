"""What a model and a sampler cost: as formulas, and as numbers for one graph."""

from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from torch_geometric.nn import LabelPropagation

from scalegnn.engine.run import Run
from scalegnn.graph.data import GraphData
from scalegnn.planning.tracing import flops, trace_step
from scalegnn.sampling.estimates import StepSize
from scalegnn.sampling.protocol import Schedule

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
    """What `Trainer.cost` returns. A FLOP is a multiplication or an addition in a dense or sparse product.

    Attributes:
        time: the time of a step, as a formula.
        space: its memory, as a formula.
        batch: the formulas for the nodes and edges that the sampler gives a step.
        layers: a micro-batch's (sources, targets, edges) in each layer, starting with the input layer.
        seeds: the seeds in a step.
        steps: the steps in an epoch.
        step_flops: the FLOPs of a step, forward and backward.
        epoch_flops: those of an epoch.
        once_flops: those of propagating features or labels, which is done once.
        activation_bytes: a step's peak memory, with its gradients and sparse matrices.
        table_bytes: the size of the propagated features on disk.
        score_bytes: the memory that spreading labels takes.
    """

    time: str
    space: str
    batch: str
    layers: tuple[tuple[int, int, int], ...] = ()
    seeds: int = 0
    steps: int = 0
    step_flops: int = 0
    epoch_flops: int = 0
    once_flops: int
    activation_bytes: int = 0
    table_bytes: int = 0
    score_bytes: int


def drawn_size(schedule: Schedule, graph: GraphData, shares: int = 1) -> StepSize:
    """The mean size of a share of an epoch's first few steps. The last may be short, so it counts only alone."""
    with closing(schedule.epoch(0, micro_batches=shares)) as steps:
        drawn = [samples[0] for samples in islice(steps, max(1, min(_STEPS_DRAWN, len(schedule) - 1)))]
    if not schedule.divisible:
        drawn = [sample.share(0, max(1, min(shares, len(sample.seeds)))) for sample in drawn]
    return StepSize.of([sample for sample in drawn if len(sample.seeds)] or drawn, graph.num_nodes)


def _spreading(graph: GraphData, steps: int, matrices: int) -> tuple[int, int]:
    return 2 * steps * graph.num_edges * graph.num_classes, matrices * 4 * graph.num_nodes * graph.num_classes


def count_cost(run: Run) -> Cost:
    graph, program, schedule, options = run.graph, run.program, run.schedule, run.options
    (time, space), spreading, scores = program.complexity, 0, 0
    if smoothing := options.correct_and_smooth:
        time, space = f"{time}; K E C to correct and smooth", f"{space}; 3 N C to correct and smooth"
        spreading, scores = _spreading(graph, smoothing["correct_steps"] + smoothing["smooth_steps"], 3)
    if isinstance(run.model, LabelPropagation):
        once, held = _spreading(graph, run.model.num_layers, 2)
        return Cost(
            time=time, space=space, batch="no batches", once_flops=once + spreading, score_bytes=max(held, scores)
        )
    micro_batches, hops = options.accumulate or 1, program.propagated_hops
    size = drawn_size(schedule, graph, micro_batches)
    ledger = trace_step(program, options, size)
    return Cost(
        time=time,
        space=space,
        batch=run.sampler.complexity if program.blocks != 0 else "n = b, m = 0",
        layers=tuple((sources, targets, edges) for sources, targets, edges in size.blocks),
        seeds=micro_batches * size.seeds,
        steps=len(schedule),
        step_flops=micro_batches * flops(ledger),
        epoch_flops=len(schedule) * micro_batches * flops(ledger),
        once_flops=2 * hops * graph.num_edges * graph.num_features + spreading,
        activation_bytes=ledger.peak_bytes,
        table_bytes=4 * hops * graph.num_nodes * graph.num_features,
        score_bytes=scores,
    )
