"""From a model to its Program: record the forward pass, make operations of it, and verify them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

import torch
import torch_geometric.nn as pyg
from torch import nn

from scalegnn.algorithms.explaining import complexity_of, path_of
from scalegnn.algorithms.fitting import (
    STOCK_CLASSES,
    Fit,
    as_the_model_takes,
    check_model,
    fit_of,
    fit_with_matrix,
    layers_by_class,
    per_item_tensor,
)
from scalegnn.algorithms.inputs import StoredFeatures
from scalegnn.algorithms.lowering import Analysis, Lowering, OnGraph, calls_needed, rows_needed
from scalegnn.algorithms.neighbour_means import with_neighbour_means
from scalegnn.algorithms.program import Program
from scalegnn.algorithms.recording.calling import Convention, Outputs, unwrapped
from scalegnn.algorithms.recording.calls import Kind, ObstacleError, Recording, Value
from scalegnn.algorithms.recording.follower import RealSizes, departure
from scalegnn.algorithms.recording.probe_graphs import probe_graph, probe_sizes
from scalegnn.algorithms.recording.probes import in_mode, lively, steady, untouched
from scalegnn.algorithms.recording.recorder import record
from scalegnn.algorithms.recording.watching import is_from
from scalegnn.algorithms.verifying import verify
from scalegnn.algorithms.whole_model import WholeModel
from scalegnn.errors import OptionError, ScaleGNNError
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import FeatureSource
from scalegnn.graph.sets import NODES
from scalegnn.graph.typed import relation_orders
from scalegnn.hardware.devices import is_out_of_memory
from scalegnn.options import DEFAULT_FANOUT, TrainerOptions
from scalegnn.sparse.representations import Representation

# A size of the probe can be mistaken for a width, so a failure is confirmed on probes of other sizes.
_ATTEMPTS = 2


@dataclass(frozen=True)
class _Compiled:
    program: Program
    analysis: Analysis | None = None  # None for a whole model, which is always what it is


class Compiler:
    """Gives the program for a model as it is now: in its present mode, and after any change that a callback made.

    Of the options, `representation` and `preaggregate` decide. With `all_outputs`, a program's result holds all that
    the model returns. With an `obstacle`, the model runs whole for that reason. It predicts for the `node_types`, which
    are by default the graph's target type.
    """

    def __init__(
        self,
        model: nn.Module,
        graph: GraphData,
        options: TrainerOptions,
        *,
        all_outputs: bool = False,
        obstacle: str | None = None,
        node_types: Sequence[str] = (),
        original: "Compiler | None" = None,
    ) -> None:
        self._given: GraphData = graph
        self._graph: GraphData
        if original is not None and graph is original._given:
            graph = original._graph
        check_model(model, graph)
        if graph.schema is not None and original is None:
            graph = as_the_model_takes(model, with_neighbour_means(graph, quiet=options.quiet), node_types)
        self.model, self._graph, self._options, self._all_outputs = model, graph, options, all_outputs
        self._obstacle, self._original, self._by_mode = obstacle, original, dict[bool, _Compiled]()
        self._on = OnGraph(graph, Representation(options.representation or "csr"), quiet=options.quiet)
        self._real: RealSizes = original._real if original else RealSizes(graph)
        self._node_types = tuple(node_types) if node_types and graph.schema else (graph.target,)
        self._fit = cache(partial(fit_of, model, graph, "coo", self._node_types[0]))
        self._for_type = cache(self._compiler_for)

    def again(self, model: nn.Module, graph: GraphData, options: TrainerOptions, training: bool) -> Program:
        """For this model or a copy of it, on this graph or a miniature of it. Nothing is verified a second time."""
        whole = self.in_mode(training=training).whole_model
        obstacle = whole.obstacle if whole else None
        other = Compiler(
            model,
            graph,
            options,
            all_outputs=self._all_outputs,
            obstacle=obstacle,
            node_types=self._node_types,
            original=self,
        )
        return other.in_mode(training=training)

    def _compiler_for(self, node_type: str) -> "Compiler":
        other = Compiler(self.model, self._graph, self._options, obstacle=self._obstacle, node_types=[node_type])
        other._on, other._given = self._on, self._given
        return other

    def of_type(self, node_type: str, hidden: bool) -> Program:
        """For evaluation. A type that the model returns nothing for has hidden rows all the same: its last."""
        node_type = node_type if self._graph.schema else NODES
        try:
            program = (self if self._node_types == (node_type,) else self._for_type(node_type)).in_mode(training=False)
        except OptionError:
            self.in_mode(training=False)
            if not hidden or (analysis := self._by_mode[False].analysis) is None:
                raise
            return self._last_rows(analysis.recording, node_type)
        return program.embedder() if hidden else program

    def _last_rows(self, recording: Recording, node_type: str) -> Program:
        made = [*recording.inputs, *(value for call in recording.calls for value in call.results)]
        last = [one for one in made if one.kind is Kind.ROWS and one.is_matrix and one.node_type == node_type][-1]
        with in_mode(self.model, training=False), lively(self.model), untouched(self.model), steady(), torch.no_grad():
            analysis = Analysis.of(recording, [last])
        program = self._program(analysis, {node_type: last}, Outputs.plain(last.width), self._on)
        fixed: Program = replace(program, current=lambda: fixed)
        return fixed

    def in_mode(self, *, training: bool) -> Program:
        with in_mode(self.model, training=training):
            return self.current()

    def current(self) -> Program:
        training = self.model.training
        known = self._by_mode.get(training)
        if known is None and not training and (other := self._by_mode.get(True)) and other.analysis:
            known = other  # many models make the same calls in both modes
        if known is not None and self._departure(known) is None:
            compiled = known
        else:
            compiled = self._compiled()
            # If the old recording holds again, and nobody has touched the model, it decides at random.
            if known is self._by_mode.get(training) and known is not None and self._departure(known) is None:
                compiled = _Compiled(self._whole("it does not make the same calls in every pass"))
        self._by_mode[training] = compiled
        return compiled.program

    def _departure(self, compiled: _Compiled) -> ObstacleError | None:
        if compiled.analysis is None:
            return None
        recording, returns = compiled.analysis.recording, compiled.program.returns
        return departure(self.model, recording, self._fit().convention, returns, self._real)

    def _compiled(self) -> _Compiled:
        if type(self.model) is pyg.LabelPropagation:
            return _Compiled(self._label_propagation())
        try:
            fit = self._fit()
        except OptionError:
            if self._options.representation in (None, "coo") or isinstance(self.model, STOCK_CLASSES):
                raise
            return _Compiled(self._whole("it takes a matrix, and no edge_index"))
        if self._obstacle or fit.graph is self._graph:
            return _Compiled(self._whole(self._obstacle or ""))
        obstacles = []
        for attempt in range(_ATTEMPTS):
            closed: frozenset[nn.Module] | None = frozenset()
            while closed is not None:
                try:
                    return self._recorded(fit, attempt, closed)
                except ObstacleError as obstacle:
                    obstacles.append(str(obstacle))
                    closed = _with_one_more_closed(closed, obstacle)
                except Exception as error:
                    if isinstance(error, ScaleGNNError) or is_out_of_memory(error):
                        raise
                    obstacles.append(f"its recording failed ({type(error).__name__}: {error})")
                    closed = None
        return _Compiled(self._whole(obstacles[0]))

    def _recorded(self, fit: Fit, attempt: int, closed: frozenset[nn.Module]) -> _Compiled:
        returns = fit.outputs(self.model, keeps_all=self._all_outputs)
        with lively(self.model):
            analysis, results = self._verified(fit, returns, attempt, closed)
        if obstacle := departure(self.model, analysis.recording, fit.convention, returns, self._real):
            raise obstacle
        program = self._program(analysis, results, returns, self._on)
        self._check_options(program)
        return _Compiled(program, analysis)

    def _verified(
        self, fit: Fit, returns: Outputs, attempt: int, closed: frozenset[nn.Module]
    ) -> tuple[Analysis, dict[str, Value]]:
        sizes = [probe_sizes(self.model, self._graph, 2 * attempt + k) for k in range(2)]
        probe = probe_graph(self._graph, sizes[0], tame=fit.tame)
        recording = record(self.model, probe, fit.convention, returns, self._node_types, closed)
        if obstacle := departure(self.model, recording, fit.convention, returns, self._real):
            raise obstacle
        results = {node_type: result for node_type, (_, result) in recording.results.items()}
        with untouched(self.model), steady(), torch.no_grad():
            analysis = Analysis.of(recording, results.values())
        if self._original is None:
            second = probe_graph(self._graph, sizes[1], tame=fit.tame)
            on_probe = OnGraph(second, Representation(), quiet=True)
            program = self._program(analysis, results, returns, on_probe)
            # Noise and the statistics of PyG's norms are the model's own only if all nodes are there.
            has_noise = any(call.is_noisy for call in recording.calls)
            has_norms = any(is_from(part, "torch_geometric.nn.norm") for part in self.model.modules())
            across = any(getattr(one, "across_nodes", False) for one in program.operations)
            verify(program, fit.convention, second, on_all_nodes=has_noise or has_norms or across)
        return analysis, results

    def _program(self, analysis: Analysis, results: Mapping[str, Value], returns: Outputs, on: OnGraph) -> Program:
        model, graph, is_real = unwrapped(self.model), on.graph, on is self._on
        tables, is_plain = _node_tables(graph, self._fit().convention), is_real and self._given.schema is None
        # Propagating once needs all edges at hand. A stock class says so, and another model is sampled instead.
        may_propagate = is_plain and (isinstance(model, STOCK_CLASSES) or not graph.why_streamed)
        may_propagate &= not self._options.exclude_edges  # what was summed beforehand cannot lose a step's edges
        lowered = Lowering(model, analysis, results, on, tables).lowered(
            propagates_once=may_propagate, preaggregates=is_plain and self._options.preaggregate
        )
        blocks = lowered.operations[-1].level
        depth = blocks + 1 if lowered.is_preaggregated else blocks
        widths = [one.width for one in lowered.operations[1:-1]]
        return Program(
            model=self.model,
            graph=graph,
            input=lowered.input,
            edges=lowered.edges,
            returns=returns,
            operations=lowered.operations,
            calls=calls_needed(results.values()),
            results=lowered.results,
            width=next(iter(results.values())).width,
            depth=max(1, depth),
            hops=blocks if layers_by_class(model) == depth and type(model) in STOCK_CLASSES else None,
            is_preaggregated=lowered.is_preaggregated,
            takes_weights=self._fit().convention.uses_weights or not blocks,
            hidden_width=getattr(model, "hidden_channels", 0)
            if isinstance(model, STOCK_CLASSES[:5])
            else max(widths, default=1),
            representation=on.representation,
            path=path_of(lowered, on.representation),
            complexity=complexity_of(lowered, on.representation),
            current=self.current,
            again=self.again,
            embedder=cache(partial(self._embedder, analysis)),
            of_type=self.of_type,
        )

    def _embedder(self, analysis: Analysis) -> Program:
        hidden = {}
        for node_type, (prediction, _) in analysis.recording.results.items():
            heads = [one.call.head for one in rows_needed([prediction], analysis.tallies) if one.call and one.call.head]
            taken = [(head, one) for head in heads for one in head.takes if one.node_type == node_type]
            if not taken or (taken[-1][0].is_graph_layer and taken[-1][1].call is None):
                raise OptionError("A model of one layer has no hidden rows, and so no embeddings.")
            hidden[node_type] = next(one for head, one in taken if head is taken[-1][0])
        program = self._program(analysis, hidden, Outputs.plain(next(iter(hidden.values())).width), self._on)
        return replace(program, hops=None, current=lambda: self.current().embedder())

    def _check_options(self, program: Program) -> None:
        name, representation = type(self.model).__name__, self._options.representation
        if self._options.preaggregate and self._given.schema is not None:
            raise OptionError("`preaggregate` sums over all of a node's edges, and a typed graph's have several types.")
        if program.propagated_hops:
            self._graph.verify("Propagating features once")
        if representation not in (None, "csr", "coo") and not all(layer.kernel.fused for layer in program.layers):
            if not isinstance(self.model, STOCK_CLASSES):
                raise ObstacleError(f"has a layer without a kernel, which only takes the {representation} matrix whole")
            raise OptionError(
                f"The {representation} representation multiplies by summed weights, and one of this model's "
                "layers needs each edge's own message. Use coo, or leave `representation` out."
            )
        if program.needs_no_edges and representation not in (None, "csr") and isinstance(self.model, STOCK_CLASSES):
            raise OptionError(f"{name} has no edges in its steps, so `representation` does not apply.")
        if self._options.preaggregate and not program.is_preaggregated:
            raise OptionError(
                f"`preaggregate` needs a model whose input layer is a SAGEConv or GCNConv on fused kernels, which "
                f"takes the features as they are. This {name} is not one. Leave it out."
            )

    def _whole(self, obstacle: str) -> Program:
        model, graph, name = self.model, self._graph, self._options.representation or "coo"
        if graph.schema is not None and name != "coo":
            raise OptionError(
                f"A typed model that runs whole takes edge_index only. This one does, because {obstacle}."
            )
        if name == "coo":
            fit = self._fit()
        else:  # a miniature may have repeated edges where the real graph has none
            fit = fit_of(model, graph, name) if self._original else fit_with_matrix(model, graph, name)
        per_item = None if fit.convention.integers and fit.graph is not graph else per_item_tensor(model, graph)
        if per_item and (graph.layout or graph.coarsening):
            raise OptionError(f"The model's {per_item} has an entry for each node or edge, which are renumbered here.")
        whole = WholeModel(
            model=model,
            convention=fit.convention,
            returns=fit.outputs(model, keeps_all=self._all_outputs),
            representation=Representation(name),
            obstacle=f"its {per_item} has an entry for each node or edge" if per_item else obstacle,
            needs_whole_graph=bool(per_item),
            edge_order=graph.edge_order() if per_item and name == "coo" else None,
            relations=graph.schema.relations if graph.schema else (),
            relation_orders=relation_orders(graph) if per_item else {},
        )
        hops = layers_by_class(unwrapped(model)) if type(unwrapped(model)) in STOCK_CLASSES else None
        program = Program(
            model=model,
            graph=graph,
            input=tuple(_node_tables(graph, fit.convention).values()),
            results=dict.fromkeys(self._node_types, 0),
            edges=self._on.edges(
                incoming=True,
                outgoing=False,
                with_features=fit.convention.uses_edge_features,
                with_types=fit.convention.passes("types"),
            ),
            returns=whole.returns,
            whole_model=whole,
            width=sum(whole.returns.widths),
            depth=layers_by_class(unwrapped(model)) or min(whole.guessed_hops, len(DEFAULT_FANOUT)),
            hops=hops,
            takes_weights=fit.convention.uses_weights or name != "coo",
            representation=whole.representation,
            path="the model's own forward pass on subgraphs",
            complexity=("L (m H + n H^2), if its layers are like PyG's", "L (m + n) H"),
            current=self.current,
            again=self.again,
            embedder=lambda: embedder(),
            of_type=self.of_type,
        )
        embedder: Callable[[], Program] = cache(partial(_whole_embedder, program, fit))
        self._check_options(program)
        return program

    def _label_propagation(self) -> Program:
        def no_embeddings() -> Program:
            raise OptionError("There are no embeddings of a model that runs on label propagation.")

        program = Program(
            model=self.model,
            graph=self._graph,
            input=(StoredFeatures(self._graph.features),),
            edges=self._on.edges(incoming=True, outgoing=False, with_features=False),
            returns=Outputs.plain(self._graph.num_classes),
            width=self._graph.num_classes,
            depth=1,
            path="label propagation",
            complexity=("K E C, once", "2 N C"),
            current=self.current,
            again=self.again,
            embedder=no_embeddings,
            of_type=self.of_type,
        )
        self._check_options(program)
        return program


def _node_tables(graph: GraphData, convention: Convention) -> dict[str, StoredFeatures]:
    """Integers are read through the same methods as features."""
    tables = {}
    for node_type, nodes in graph.node_sets.items():
        integers = cast(FeatureSource | None, nodes.integer_features) if convention.integers else None
        tables[node_type] = StoredFeatures(nodes.features if integers is None else integers, node_type)
    return tables


def _whole_embedder(program: Program, fit: Fit) -> Program:
    assert program.whole_model is not None
    whole = replace(program.whole_model, embeds=True)
    with in_mode(program.model, training=False), untouched(program.model), torch.no_grad():
        if program.graph.schema is not None:
            calls = {name: whole.hidden_call(fit.arguments(program.model), name) for name in program.results}
            whole = replace(whole, hidden_calls=calls)
        width = whole(fit.arguments(program.model), list(program.results)).shape[1]
    embedder = replace(program, whole_model=whole, width=width, returns=Outputs.plain(width), current=lambda: embedder)
    return embedder


def _with_one_more_closed(closed: frozenset[nn.Module], obstacle: ObstacleError) -> frozenset[nn.Module] | None:
    """A layer of PyG's can be called whole, if its code is the obstacle. A user's might hide a branch that way."""
    for module in obstacle.place.modules[::-1]:
        is_library = all(is_from(part, "torch", "torch_geometric") for part in module.modules())
        if is_library and module not in closed and not isinstance(module, pyg.Sequential | pyg.Aggregation):
            return closed | {module}
    return None
