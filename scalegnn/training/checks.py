"""What the Trainer refuses or warns of when it is made, and not after an epoch."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from scalegnn.algorithms.executors import request_for, sums_neighbours
from scalegnn.algorithms.label_spreading import LabelExecutor
from scalegnn.algorithms.subgraph import takes_no_edges
from scalegnn.checks import unknown
from scalegnn.errors import OptionError
from scalegnn.hardware.devices import free_device_bytes
from scalegnn.hardware.precision import Precision
from scalegnn.options import FitOptions, changed
from scalegnn.planning.workload import Workload
from scalegnn.progress import warn
from scalegnn.sampling import Neighbor
from scalegnn.sampling.streaming import schedule_for
from scalegnn.training.limits import check_ending
from scalegnn.training.optimization import Optimization
from scalegnn.training.result import Result
from scalegnn.training.tasks import NodeTask

NOTHING_TO_FINISH = "Fine-tuning finishes on the original what began on a coarse graph. Set `coarsen`."
# ClusterGCN's recipe for ogbn-products mixes as many.
_LEAST_PARTS_MIXED = 32
_WITH_CHECKPOINTS = {"resume", "overwrite", "checkpoint_steps", "checkpoint_seconds"}
_WITHOUT_TRAINING = {
    "correct_and_smooth",
    "class_weights",
    "monitor",
    "minimize",
    "seed",
    "memory",
    "quiet",
    "auto",
    "device",
}


def check_options(work: Workload) -> None:
    if not work.options.checkpoint and (unused := sorted(changed(work.options).keys() & _WITH_CHECKPOINTS)):
        raise OptionError(f"`{unused[0]}` needs a folder for checkpoints: `checkpoint`, or --out on the command line.")
    if work.options.resume and work.options.overwrite:
        raise OptionError("`resume` goes on with the earlier run, and `overwrite` replaces it. Give one of them.")
    if not work.executor.trains:
        unused = sorted(changed(work.options).keys() - _WITHOUT_TRAINING) + ["sampler"] * (
            work.sampler != Neighbor([15])
        )
        if unused:
            raise OptionError(f"Label propagation has nothing to train, so `{unused[0]}` does not apply.")
    if work.options.eval_fanout and work.executor.blocks == 0:
        raise OptionError("This model samples no neighbours, so `eval_fanout` does not apply.")


def check_replay(earlier: Result, options: FitOptions) -> None:
    """A checkpoint from fine-tuning cannot go back to the coarse graph."""
    was = FitOptions(**earlier.config["fit"])
    lengths = [(one.epochs, one.max_steps, bool(one.finetune_epochs or one.finetune_steps)) for one in (was, options)]
    if lengths[0][2] and lengths[0] != lengths[1]:
        raise OptionError(
            f"The checkpointed run is fine-tuning. Resume with {changed(was)}; only that can be made longer."
        )


def check_planned(work: Workload, fitting: FitOptions) -> None:
    """Refuse what `train` would, without building its run. A length that is left open is no mistake in a plan."""
    options, cpu = work.options, torch.device("cpu")
    if (fitting.finetune_epochs or fitting.finetune_steps) and work.graph.coarsening is None:
        raise OptionError(NOTHING_TO_FINISH)
    check_options(work.variant(checkpoint=options.checkpoint or "somewhere") if work.executor.trains else work)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        task = NodeTask(
            work.graph, work.outputs, class_weights=options.class_weights, loss=None, extra_metrics=None, device=cpu
        )
    if options.monitor not in (None, *task.metric_names):
        raise unknown("metric", options.monitor, task.metric_names)
    if work.executor.trains:
        validates = fitting.eval and (task.has("valid") or work.graph.coarsening is not None)
        check_ending(replace(fitting, epochs=fitting.epochs or 1), validates=validates)
        optimization = Optimization(work.model, options, Precision("fp32", cpu))
        optimization.begin(None if fitting.open_ended else 1, 1, minimize=False, validates=validates)
    if options.eval_fanout and work.executor.hops is not None:
        schedule_for(Neighbor(options.eval_fanout), request_for(work.executor, work.graph, task.training_seeds, 0))


def check_representation(work: Workload, device: torch.device) -> None:
    options, executor = work.options, work.executor
    if options.representation not in (None, "csr") and not isinstance(executor, LabelExecutor):
        budget = options.memory if device.type == "cpu" else free_device_bytes(device, options.device_memory)
        executor.check_representation(work.batches(options.accumulate or 1).size.blocks, budget)


def warn_of_sampled_sums(work: Workload) -> bool:
    if found := sums_neighbours(work.model) and not work.schedule.exact and not work.options.eval_fanout:
        warn(
            "This model sums its neighbours, so exact evaluation sees larger sums than sampled training did. "
            "Sampled validation is reported too; if it is much better, set `eval_fanout`."
        )
    return found


def warn_of_lost_edges(work: Workload) -> None:
    if (kept := work.schedule.facts.get("edges_in_window", 1)) < 0.5 and work.executor.blocks != 0:
        advice = (
            "Raise `cache_size`."
            if work.graph.layout
            else "`scalegnn import --to URL` stores it by partition, which keeps more."
        )
        warn(f"{work.graph.why_streamed}, and the nodes at hand keep only {kept:.0%} of their edges. {advice}")
    elif (
        work.graph.layout
        and (parts := work.schedule.facts.get("parts_in_window", _LEAST_PARTS_MIXED)) < _LEAST_PARTS_MIXED
    ):
        warn(
            f"{work.graph.why_streamed}, so a batch draws on only {max(1, parts)} parts, and may lack most classes. "
            "That slows learning. Raise `cache_size`."
        )


def warn_of_direction(work: Workload) -> None:
    seeds = work.seeds("train")
    alone = np.count_nonzero(work.graph.topology.degrees(seeds) == 0)
    if 2 * alone > len(seeds) and not takes_no_edges(work.model):
        warn(
            f"{alone} of the {len(seeds)} training nodes have no incoming edge. Messages flow from source to "
            "target: if the graph is undirected, give it each edge in both directions."
        )
