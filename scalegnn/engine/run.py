"""The Run: all that is decided before the first step. The planner reads it, and the loop takes its steps."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor, nn
from torch_geometric.nn import LabelPropagation

from scalegnn.algorithms.compiling import Compiler
from scalegnn.algorithms.program import Inputs, Program
from scalegnn.coarsening.build import coarse_graph_for, original_of
from scalegnn.embeddings.features import tables_of, with_embeddings
from scalegnn.embeddings.table import Tables
from scalegnn.engine.link_sampler import with_link_defaults
from scalegnn.engine.setup import Setup
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.items import Items
from scalegnn.graph.link_edges import LinkEdges
from scalegnn.hardware.precision import Precision
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.options import SamplerOptions, TrainerOptions
from scalegnn.sampling.adapters import Loader, is_loader
from scalegnn.sampling.full import Full
from scalegnn.sampling.named import build_sampler
from scalegnn.sampling.protocol import Request, Sampler, Schedule
from scalegnn.sampling.streaming import schedule_for
from scalegnn.tasks.link_settings import checked_for_links
from scalegnn.tasks.links import LinkTask
from scalegnn.tasks.nodes import NodeTask
from scalegnn.tasks.protocol import Loss, Metric, Task
from scalegnn.tasks.scaling import TargetScale


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    graph: GraphData  # the one that is trained on, with any learned embeddings among its features
    given: GraphData  # the user's. With `coarsen`, that is its original
    program: Program  # with its Input, for the model in training
    sampler: Sampler
    task: Task
    has_own_loss: bool = False  # a function of the user's
    target_scale: TargetScale | None = None  # if the model's outputs are scaled regression targets
    options: TrainerOptions
    device: torch.device = field(default=torch.device("cpu"))
    setup: Setup = field(default_factory=Setup)  # placement, precision and micro-batches, which the planner fits
    sampler_is_free: bool  # the user chose none, so `auto` may
    # Making a schedule can take minutes, so it waits for its first use, and copies of this run share it.
    make_schedule: Callable[[], Schedule]
    default_sampler: Callable[[Program], Sampler]  # the user's, with the defaults that depend on a program
    build_on: Callable[[GraphData, TrainerOptions], "Run"]  # the same model, sampler and task on another graph

    @property
    def model(self) -> nn.Module:
        return self.program.model

    @property
    def trained(self) -> nn.Module:
        """All that has weights, but for embeddings: the model, and a link task's decoder if that has any."""
        if isinstance(self.task, LinkTask) and self.task.decoder.state_dict(keep_vars=True):
            return nn.ModuleDict({"encoder": self.model, "decoder": self.task.decoder})
        return self.model

    @property
    def schedule(self) -> Schedule:
        return self.make_schedule()

    @property
    def embeddings(self) -> Tables:
        return tables_of(self.graph)

    def map_embeddings(self) -> None:
        """Put them where the setup says. Call it before they are first used."""
        for table in self.embeddings.values():
            table.is_mapped = self.setup.mapped_embeddings

    @cached_property
    def precision(self) -> Precision:
        return Precision(self.setup.precision, self.device)

    def forward(self, inputs: Inputs, watch: Stopwatch) -> Tensor:
        """The program's float32 outputs, computed in the run's precision."""
        with self.precision.forward():
            return self.program.forward(inputs, watch).float()

    @property
    def original(self) -> "Run | None":
        """The same on the graph that scores come from. None if this one is coarse, and its original cannot be had."""
        return self if self.graph.coarsening is None else self._on_original

    @cached_property
    def _on_original(self) -> "Run | None":
        if (graph := original_of(self.graph) if self.given is self.graph else self.given) is None:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they were given for the coarse graph
            run = self.build_on(graph, replace(self.options, coarsen=None)).with_target_scale(self.target_scale)
        return replace(run, given=self.given, device=self.device)

    def with_target_scale(self, scale: TargetScale | None) -> "Run":
        if scale == self.target_scale:
            return self
        assert isinstance(self.task, NodeTask)
        return replace(self, task=self.task.with_scale(scale), target_scale=scale)

    def variant(self, sampler: Sampler | None = None, options: TrainerOptions | None = None) -> "Run":
        """The same with another sampler or other options."""
        run = replace(self, sampler=sampler or self.sampler, options=options or self.options)
        if run.options.preaggregate != self.options.preaggregate:
            run = replace(run, program=self.program.again(self.model, self.graph, run.options, True))
        elif sampler is None:
            return run
        return replace(run, make_schedule=_scheduler(run.sampler, run.program, run.task, run.options))

    def following(self, program: Program) -> "Run":
        """The same for a model that has changed. Its samples stay as they are if they can."""
        old, sampler = self.program, self.sampler
        if (program.blocks, program.edges, program.relations) == (old.blocks, old.edges, old.relations):
            return replace(self, program=program)
        if sampler == self.default_sampler(old):
            sampler = self.default_sampler(program)
        make_schedule = _scheduler(sampler, program, self.task, self.options)
        return replace(self, program=program, sampler=sampler, make_schedule=make_schedule)


def request_for(program: Program, items: Items, seed: int, memory: int | None = None) -> Request:
    return Request(
        graph=program.edges.graph,
        items=items,
        layers=program.blocks,
        hops=program.hops,
        seed=seed,
        memory=memory,
        preaggregated=program.is_preaggregated,
        edge_ids=program.edges.needs_ids,
        runs=program.edges.runs if program.edges.graph.schema else None,
        relations=None if program.whole_model else program.relations[::-1],
    )


def _scheduler(sampler: Sampler, program: Program, task: Task, options: TrainerOptions) -> Callable[[], Schedule]:
    return cache(lambda: schedule_for(sampler, request_for(program, task.items("train"), options.seed, options.memory)))


def check_trainable(graph: GraphData, *, needs_features: bool) -> None:
    if graph.task is None:
        raise DataError(
            f"{graph.name} has no labels. Training needs some: `y` in a Data, `labels` in a .npz. To predict its edges "
            "instead, load it with task='link'."
        )
    if graph.num_features == 0 and needs_features and graph.schema is None:
        raise DataError(
            f"{graph.name} has no node features. Training needs some: `x` in a Data or a .npz. Or learn them, with "
            "`node_embeddings`."
        )
    if not (graph.splits or graph.links):
        raise DataError(f"No node of {graph.name} has a label: all are -1 or NaN.")


def _check_embeddings(graph: GraphData, options: TrainerOptions) -> None:
    if options.coarsen is not None or graph.coarsening is not None:
        raise OptionError(
            "`node_embeddings` does not go with coarsening: a coarse node stands for many, so the original graph's "
            "nodes would have no embeddings of their own. Leave one of them out."
        )
    if options.preaggregate:
        raise OptionError(
            "`node_embeddings` does not go with `preaggregate`, which sums the features once before training: "
            "embeddings change with every step. Leave one of them out."
        )


def _check_typed(options: TrainerOptions, sampler: object, *, spreads_labels: bool) -> None:
    if options.coarsen is not None:
        raise OptionError("`coarsen` merges neighbours, and in a typed graph those are of other types. Leave it out.")
    if spreads_labels or options.correct_and_smooth:
        raise OptionError("Spreading labels takes neighbours to have like labels, and in a typed graph most have none.")
    if is_loader(sampler):
        raise OptionError(
            "On a typed graph, give `sampling.Neighbor` in place of a loader. It takes the same fan-outs."
        )


def build_run(
    model: nn.Module,
    given: GraphData,
    options: TrainerOptions,
    sampler: object = None,
    loss: Loss | str | None = None,
    metrics: Mapping[str, Metric] | None = None,
    obstacle: str | None = None,
) -> Run:
    """`sampler` is anything that the Trainer takes, or the command line's `SamplerOptions`.

    With an `obstacle`, the model runs whole for that reason.
    """
    graph, spreads_labels = given, isinstance(model, LabelPropagation)
    if isinstance(loss, str):
        options, loss = replace(options, loss=loss), None
    options = checked_for_links(graph, model, options)
    if options.node_embeddings and not spreads_labels:
        _check_embeddings(graph, options)
        graph = with_embeddings(graph, options.node_embeddings, options.seed)
    check_trainable(graph, needs_features=not spreads_labels)
    if graph.schema is not None:
        _check_typed(options, sampler, spreads_labels=spreads_labels)
    if options.coarsen is not None:
        if spreads_labels or is_loader(sampler):
            clash = "a loader" if is_loader(sampler) else "label propagation"
            raise OptionError(f"`coarsen` makes another graph to train on, which does not go with {clash}.")
        graph = coarse_graph_for(graph, options.coarsen, options.seed, quiet=options.quiet)
    graph.verify(None)
    all_outputs = loss is not None and graph.links is None
    node_types = () if graph.links is None else tuple(dict.fromkeys(LinkEdges.of(graph).node_types))
    compiler = Compiler(model, graph, options, all_outputs=all_outputs, obstacle=obstacle, node_types=node_types)
    program = compiler.in_mode(training=True)
    task: Task
    if graph.links is None:
        task = NodeTask(
            graph,
            program.outputs,
            class_weights=options.class_weights,
            loss=loss,
            extra_metrics=metrics,
            monitor=options.monitor,
        )
    else:
        task = LinkTask(graph, model, program.outputs, options, loss=loss, extra_metrics=metrics)
    chosen, is_free = _resolved(sampler, program, graph)
    return Run(
        graph=graph,
        given=given,
        program=program,
        sampler=chosen,
        task=task,
        has_own_loss=loss is not None,
        options=options,
        sampler_is_free=is_free,
        make_schedule=_scheduler(chosen, program, task, options),
        default_sampler=lambda other: _resolved(sampler, other, graph)[0],
        build_on=partial(build_run, model, sampler=sampler, loss=loss, metrics=metrics, obstacle=obstacle),
    )


def _resolved(sampler: object, program: Program, graph: GraphData) -> tuple[Sampler, bool]:
    """The sampler, and whether another could take its place."""
    if program.needs_whole_graph:
        return Full(batch_size=getattr(sampler, "batch_size", None) if graph.links else None), False
    if sampler is None or isinstance(sampler, str):
        sampler = SamplerOptions(sampler=sampler)
    if isinstance(sampler, SamplerOptions):
        if graph.links is not None:
            sampler = with_link_defaults(sampler, program, graph)
        if sampler.sampler is None and _weighs_edges(program, graph):
            sampler = replace(sampler, weighted=True)
        return build_sampler(sampler, program.depth), sampler.sampler is None and not sampler.weighted
    if is_loader(sampler):
        return Loader(sampler), False
    if not isinstance(sampler, Sampler):
        raise OptionError(
            "`sampler` is a name, an object such as sampling.Neighbor(), or a NeighborLoader or ClusterLoader, "
            f"not {sampler!r}."
        )
    return sampler.for_depth(program.depth), False


def _weighs_edges(program: Program, graph: GraphData) -> bool:
    """A coarse graph has a few heavy edges among many light ones, which uniform sampling would mostly miss."""
    weights = graph.topology.weights
    if graph.coarsening is None or weights is None or program.blocks == 0:
        return False
    return bool(graph.why_streamed) or weights.min(initial=0) >= 0
