"""What the Trainer refuses or warns of when it is made, and not after an epoch."""

import warnings
from dataclasses import replace

import numpy as np
import torch
import torch_geometric.nn as pyg

from scalegnn.algorithms.explaining import cost_of_running_whole
from scalegnn.algorithms.fitting import STOCK_CLASSES
from scalegnn.engine.optimization import Optimization
from scalegnn.engine.run import Run, request_for
from scalegnn.errors import OptionError
from scalegnn.hardware.devices import free_device_bytes
from scalegnn.inference.evaluation import monitored_metric
from scalegnn.options import FitOptions, changed
from scalegnn.planning.cost import drawn_size
from scalegnn.progress import warn
from scalegnn.sampling import Labor, Neighbor
from scalegnn.sampling.streaming import schedule_for
from scalegnn.tasks.links import LinkTask
from scalegnn.training.limits import check_ending
from scalegnn.training.result import Result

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


def check_run(run: Run) -> None:
    options = run.options
    if not options.checkpoint and (unused := sorted(changed(options).keys() & _WITH_CHECKPOINTS)):
        raise OptionError(f"`{unused[0]}` needs a folder for checkpoints: `checkpoint`, or --out on the command line.")
    if options.resume and options.overwrite:
        raise OptionError("`resume` goes on with the earlier run, and `overwrite` replaces it. Give one of them.")
    if not run.program.trains:
        unused = sorted(changed(options).keys() - _WITHOUT_TRAINING)
        if unused or run.sampler != Neighbor().for_depth(1):
            name = unused[0] if unused else "sampler"
            raise OptionError(f"Label propagation has nothing to train, so `{name}` does not apply.")
    if (
        options.eval_fanout
        and run.program.blocks == 0
        and (isinstance(run.model, STOCK_CLASSES) or not run.program.trains)
    ):
        raise OptionError("This model samples no neighbours, so `eval_fanout` does not apply.")
    run.task.check()
    if isinstance(given := options.optimizer, torch.optim.Optimizer) and isinstance(run.task, LinkTask):
        held = {one for group in given.param_groups for one in group["params"]}
        if any(one.requires_grad and one not in held for one in run.task.decoder.parameters()):
            raise OptionError(
                "The optimiser does not hold the decoder's parameters. Pass a function that builds it, such as "
                "`optimizer=lambda parameters: torch.optim.Adam(parameters)`."
            )
    monitored_metric(run)


def check_schedule(run: Run, *, has_custom_loss: bool) -> None:
    """This makes the schedule, so the sampler's own refusals come here too."""
    if run.schedule.weighs_loss and has_custom_loss:
        raise OptionError(
            "GraphSAINT weighs each seed's loss, and a custom `loss` gives only their mean. Set coverage=0, "
            "or use `batch.weight` in a loop of your own."
        )


def check_replay(earlier: Result, options: FitOptions) -> None:
    """A checkpoint from fine-tuning cannot go back to the coarse graph."""
    was = FitOptions(**earlier.config["fit"])
    lengths = [(one.epochs, one.max_steps, bool(one.finetune_epochs or one.finetune_steps)) for one in (was, options)]
    if lengths[0][2] and lengths[0] != lengths[1]:
        raise OptionError(
            f"The checkpointed run is fine-tuning. Resume with {changed(was)}; only that can be made longer."
        )


def check_planned(run: Run, fitting: FitOptions) -> None:
    """Refuse what `train` would, without building its Trainer. A length that is left open is no mistake in a plan."""
    options, program = run.options, run.program
    if (fitting.finetune_epochs or fitting.finetune_steps) and run.graph.coarsening is None:
        raise OptionError(NOTHING_TO_FINISH)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with_out = replace(options, checkpoint=options.checkpoint or "the folder that --out would name")
        check_run(run.variant(options=with_out) if program.trains else run)
    if program.trains:
        validates = fitting.eval and (run.task.has("valid") or run.graph.coarsening is not None)
        check_ending(replace(fitting, epochs=fitting.epochs or 1), validates=validates)
        optimization = Optimization(run.trained, options, run.precision, run.embeddings)
        optimization.begin(None if fitting.open_ended else 1, 1, minimize=False, validates=validates)
    if options.eval_fanout and program.hops is not None:
        schedule_for(Neighbor(options.eval_fanout), request_for(program, run.task.items("train"), 0))


def check_representation(run: Run) -> None:
    options = run.options
    if options.representation not in (None, "csr"):
        budget = options.memory if run.device.type == "cpu" else free_device_bytes(run.device, options.device_memory)
        run.program.check_representation(drawn_size(run.schedule, run.graph, options.accumulate or 1).blocks, budget)


def sums_sampled_neighbours(run: Run) -> bool:
    """Whether a layer takes a plain sum over its neighbours, which is smaller in training than in evaluation."""
    plain = [part for part in run.model.modules() if isinstance(part, pyg.GINConv | pyg.SAGEConv | pyg.GraphConv)]
    sums = any(type(part.aggr_module) is pyg.SumAggregation for part in plain)
    return sums and not run.schedule.exact and not run.options.eval_fanout


def _warn_of_the_model(run: Run) -> None:
    program, name, fanout = run.program, type(run.model).__name__, getattr(run.sampler, "fanout", None)
    layers = [part for part in run.model.modules() if isinstance(part, pyg.MessagePassing | pyg.DirGNNConv)]
    hops = program.whole_model.guessed_hops if program.whole_model else program.blocks or 0
    if isinstance(run.sampler, Neighbor | Labor) and fanout and len(fanout) < hops:
        warn(
            f"{name} looks {hops} hops far, and the sampler has {len(fanout)} fan-outs. So training sees no node more "
            f"than {len(fanout)} hops from its seeds, while predictions do. Give {hops} fan-outs, or use the cluster "
            "or full sampler."
        )
    if program.whole_model:
        if program.representation.name == "coo":  # a matrix was asked for
            warn(f"{name} cannot run block by block. {cost_of_running_whole(program.whole_model)}")
        if not run.schedule.exact and any(getattr(part, "flow", None) != "source_to_target" for part in layers):
            warn(
                f"{name} reads outgoing edges, and subgraphs follow incoming ones. On a directed graph, use the "
                "full sampler."
            )
    if run.graph.topology.weights is not None and run.graph.coarsening is None and not program.takes_weights:
        warn("The graph's edge weights are not used: the model's `forward` has no parameter named `edge_weight`.")


def warn_of_pitfalls(run: Run) -> None:
    graph, facts, seeds = run.graph, run.schedule.facts, run.task.items("train").nodes
    if sums_sampled_neighbours(run):
        warn(
            "This model sums its neighbours, so exact evaluation sees larger sums than sampled training did. "
            "Sampled validation is reported too; if it is much better, set `eval_fanout`."
        )
    _warn_of_the_model(run)
    widths = {name: nodes.features.shape[1] for name, nodes in graph.node_sets.items()}
    if run.options.exclude_edges and (bare := [name for name, width in widths.items() if not width]):
        warn(
            f"The nodes of type {bare[0]!r} have no features. What they get instead is made once, from their "
            "neighbours, so a step cannot leave its own links out of that. Setting `node_embeddings` usually trains "
            "better."
        )
    if run.options.exclude_edges and run.program.blocks != 0 and len(run.schedule) <= 2:
        warn(
            "A step leaves its own links out of the graph, and here that is half of all training links or more. So the "
            "model trains on a far emptier graph than it predicts on. Lower `batch_size`."
        )
    alone = np.count_nonzero(run.program.edges.graph.topology.degrees(seeds) == 0)
    reads_edges = run.program.blocks != 0 or run.program.propagated_hops or not run.program.trains
    if 2 * alone > len(seeds) and graph.coarsening is None and reads_edges:
        warn(
            f"{alone} of the {len(seeds)} training nodes have no incoming edge. Messages flow from source to "
            "target: if the graph is undirected, give it each edge in both directions."
        )
    if (kept := facts.get("edges_in_window", 1)) < 0.5 and run.program.blocks != 0:
        advice = "`scalegnn import --to URL` stores it by partition, which keeps more."
        advice = "Raise `cache_size`." if graph.layout else advice
        warn(f"{graph.why_streamed}, and the nodes at hand keep only {kept:.0%} of their edges. {advice}")
    elif graph.layout and (parts := facts.get("parts_in_window", _LEAST_PARTS_MIXED)) < _LEAST_PARTS_MIXED:
        warn(
            f"{graph.why_streamed}, so a batch draws on only {max(1, parts)} parts, and may lack most classes. That "
            "slows learning. Raise `cache_size`."
        )
