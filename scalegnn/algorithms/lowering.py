"""From a recording to a program's operations and its Input."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.attention_layer import Gat, GatV2
from scalegnn.algorithms.directions import SampledEdges
from scalegnn.algorithms.gathering import Gathering, check_shared_dropout, measured
from scalegnn.algorithms.inputs import Input, PropagatedFeatures, StoredFeatures, Table
from scalegnn.algorithms.linear_layers import Gcn, Hop, Sage
from scalegnn.algorithms.nonlinear_layers import Gine
from scalegnn.algorithms.norms import needs_moments
from scalegnn.algorithms.operations import GraphLayer, Lookup, Operation, RowOperation
from scalegnn.algorithms.recording.calls import Call, Fused, Recording, Value
from scalegnn.algorithms.recording.probes import device_of
from scalegnn.algorithms.recording.replay import Replay
from scalegnn.algorithms.replayed_layers import kernel_of
from scalegnn.algorithms.row_calls import joined, module_of, step_of
from scalegnn.algorithms.row_steps import RowStep, is_plain_linear
from scalegnn.algorithms.stage import LayerContext
from scalegnn.algorithms.tallies import Tallies, is_tally
from scalegnn.algorithms.typed_layers import Relational
from scalegnn.embeddings.features import LearnedFeatures
from scalegnn.graph.blocks import Size
from scalegnn.graph.data import GraphData
from scalegnn.graph.topology import Topology
from scalegnn.graph.typed import relation_topology
from scalegnn.sparse.matrix import Rows, as_tensor
from scalegnn.sparse.operators import Normalisation
from scalegnn.sparse.representations import Representation

# A size at which no layer projects first.
_AGGREGATE_FIRST = Size(1, 0, 0)


class OnGraph:
    """What all programs of a model on one graph share, so that none is computed twice."""

    def __init__(self, graph: GraphData, representation: Representation, *, quiet: bool) -> None:
        self.graph, self.representation, self.quiet, self.tallies = graph, representation, quiet, Tallies(graph)
        self.context, self.edges = cache(self._context), cache(partial(SampledEdges.of, graph))
        self.propagated = cache(self._propagated)
        self._propagations: dict[tuple[bool, object], Hop | Sage | Gcn] = {}

    def _context(self, weighted: bool, relation: int | None = None) -> LayerContext:
        def as_seen(topology: Topology) -> GraphData:
            return self.graph.with_topology(topology if weighted else replace(topology, weights=None))

        def normalisation(fill: float | None) -> Normalisation:
            return Normalisation.of(
                graph if relation is None else as_seen(relation_topology(self.graph, relation)), fill
            )

        graph = self.graph if weighted or self.graph.topology.weights is None else as_seen(self.graph.topology)
        return LayerContext(graph, self.representation, cache(normalisation))

    def after_hop(self, table: Table, kernel: Hop | Sage | Gcn, *, weighted: bool) -> Table:
        assert kernel.whole_graph is not None
        self._propagations.setdefault((weighted, kernel.whole_graph.kind), kernel)
        return self.propagated(table, weighted, kernel.whole_graph.kind)

    def _propagated(self, table: Table, weighted: bool, kind: object) -> Table:
        whole_graph = self._propagations[weighted, kind].whole_graph
        assert whole_graph is not None
        graph = self.context(weighted, None).graph
        return PropagatedFeatures.after(table, graph, whole_graph.kind, whole_graph.propagation, quiet=self.quiet)


def _rows_read(value: Value) -> list[Value]:
    if value.call is None:
        return []
    return value.call.reads if isinstance(value.call.function, Fused) else Replay([value]).rows


def rows_needed(results: Iterable[Value], stop: set[Value] | frozenset[Value] = frozenset()) -> list[Value]:
    """`results` and the rows that they depend on, in the order in which they were made."""
    found, waiting = set(), list(results)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += [] if value in stop else _rows_read(value)
    return sorted(found, key=lambda value: value.number)


def calls_needed(results: Iterable[Value]) -> list[Call]:
    """Those that `results` depend on."""
    return list(dict.fromkeys(call for value in rows_needed(results) for call in Replay([value]).calls))


@dataclass(frozen=True)
class Analysis:
    """A recording, and what each of its calls that gather edges into nodes turned out to be."""

    recording: Recording
    tallies: set[Value]
    gatherings: dict[Value, Gathering]

    @classmethod
    def of(cls, recording: Recording, results: Iterable[Value]) -> "Analysis":
        analysis = cls(recording, set(), {})
        for value in rows_needed(results):
            if value.call is not None and value.call.reads_edges and not isinstance(value.call.function, Fused):
                if is_tally(value, recording.graph, analysis.tallies):
                    analysis.tallies.add(value)
                else:
                    analysis.gatherings[value] = measured(value, recording.graph)
        check_shared_dropout(analysis.gatherings.values())
        return analysis


@dataclass(frozen=True)
class Lowered:
    input: Input
    operations: tuple[Operation, ...]
    results: dict[str, int]
    edges: SampledEdges
    is_preaggregated: bool


def _only(rows: Sequence[Rows], count: int) -> Rows:
    return rows[0]


def _side_by_side(rows: Sequence[Rows], count: int) -> Tensor:
    dense = list(map(as_tensor, rows))
    return dense[0] if len(dense) == 1 else torch.cat(dense, dim=1)


class Lowering:
    """Makes the operations that compute `results` from `features`. Both have an entry for each of some node types."""

    def __init__(
        self,
        model: nn.Module,
        analysis: Analysis,
        results: Mapping[str, Value],
        on: OnGraph,
        features: Mapping[str, Table],
    ) -> None:
        self._model, self._analysis, self._on = model, analysis, on
        self._results = {node_type: value.number for node_type, value in results.items()}
        self._needed = {value.number: value for value in rows_needed(results.values(), analysis.tallies)}
        self._tables: dict[int, Table] = {}  # by the number of the result that each one is
        self._operations: dict[int, Operation] = {}
        self._has_tallies = not analysis.tallies.isdisjoint(self._needed.values())
        for number, value in self._needed.items():
            if value.call is None or value in analysis.tallies:
                self._tables[number] = on.tallies.table_of(value) if value.call else features[value.node_type]
            else:
                self._operations[number] = replace(self._operation(value, value.call), node_type=value.node_type)

    def lowered(self, *, propagates_once: bool, preaggregates: bool) -> Lowered:
        if propagates_once:
            self._propagate_once()
        is_preaggregated = preaggregates and self._preaggregate()
        self._end_with_results()
        self._chain()
        operations, tables = self._by_level()
        layers = [one for one in operations if isinstance(one, GraphLayer)]
        gatherings = [
            self._analysis.gatherings[one] for one in self._needed.values() if one in self._analysis.gatherings
        ]
        taken = {value.name for one in gatherings for value in one.replay.edges}
        edges = self._on.edges(
            incoming=any(not layer.outgoing for layer in layers),
            outgoing=any(layer.outgoing for layer in layers),
            with_features="edge_attr" in taken or any(isinstance(layer.kernel, Gine) for layer in layers),
            with_types="edge_type" in taken or any(isinstance(layer.kernel, Relational) for layer in layers),
        )
        return Lowered(tables, operations, self._results, edges, is_preaggregated)

    def _end_with_results(self) -> None:
        """A result must be made at the last level. One that is a table, or is read again, is handed on once more."""
        read = {number for one in self._operations.values() for number, _ in one.needs}
        for node_type, number in self._results.items():
            if number in self._tables or number in read:
                makes = self._results[node_type] = 1 + max(*self._needed, *self._results.values())
                width = self._needed[number].width
                self._operations[makes] = RowOperation(
                    makes=makes, width=width, node_type=node_type, reads=(number,), join=_only
                )

    @cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: f"{name} ({type(module).__name__})" for name, module in self._model.named_modules()}

    def _layer_name(self, call: Call) -> str:
        inside = call.place.modules
        layer = next((one for one in inside if isinstance(one, pyg.MessagePassing)), None)
        layer = layer or next((one for one in inside[::-1] if not isinstance(one, pyg.Aggregation)), self._model)
        return self._names.get(layer, "").strip().removeprefix("_orig_mod.")

    def _operation(self, value: Value, call: Call) -> Operation:
        device, makes, width = partial(device_of, self._model), value.number, value.width
        if isinstance(fused := call.function, Fused):
            kernel = fused.kernel(
                fused.module, self._on.context(fused.weighted, fused.relation), **dict(fused.settings)
            )
            has_own = isinstance(
                kernel, Sage | Gcn | Gat | GatV2 | Relational
            )  # the other layers' linear maps are row operations
            own = sum(one.numel() for one in fused.module.parameters()) if has_own else 0
            layer = GraphLayer(makes=makes, width=width, kernel=kernel, sources=(), in_width=0, parameters=own)  # type: ignore[arg-type]
            count = len(call.reads) - fused.of_targets
            layer = replace(layer, source_type=call.reads[0].node_type, relation=fused.relation)
            layer = replace(layer, weighted=fused.weighted, reads=tuple(one.number for one in call.reads[count:]))
            return self._reading(layer, call.reads[:count], call)
        if gathering := self._analysis.gatherings.get(value):
            probe, context = self._analysis.recording.graph, self._on.context(True, None)
            layer = GraphLayer(
                makes=makes,
                width=width,
                reads=tuple(read.number for read in gathering.of_targets),
                parameters=gathering.replay.parameters,
                kernel=kernel_of(gathering, probe, context, device, scales_up=self._has_tallies),
                sources=(),
                in_width=0,
                source_type=gathering.source_type,
                relation=gathering.relation,
                outgoing=gathering.outgoing,
            )
            return self._reading(layer, gathering.of_sources, call)
        replay = Replay([value])
        join, reads = joined(value, replay, device), tuple(read.number for read in replay.rows)
        operation = RowOperation(makes=makes, width=width, reads=reads, join=join, parameters=replay.parameters)
        if len(reads) != 1:
            return operation
        is_norm = call.module is not None and needs_moments(call.module)
        step = (lambda: call.module) if is_norm else step_of(value, join)
        return replace(operation, join=_only, then=(step,), across_nodes=is_norm)

    def _reading(self, layer: GraphLayer, sources: Sequence[Value], call: Call) -> GraphLayer:
        numbers, width = tuple(one.number for one in sources), sum(one.width for one in sources)
        return replace(layer, sources=numbers, in_width=width, name=self._layer_name(call))

    @property
    def _layers(self) -> list[GraphLayer]:
        return [one for one in self._operations.values() if isinstance(one, GraphLayer)]

    def _is_features(self, number: int) -> bool:
        """Whether it is the graph's features, and they stay as they are."""
        features = self._on.graph.features
        return self._tables.get(number) == StoredFeatures(features) and not isinstance(features, LearnedFeatures)

    def _propagate_once(self) -> None:
        """If all hops are one fixed matrix on the features, as in SGC and SIGN, they become tables."""
        tables, kinds = {number: self._tables[number] for number in self._tables if self._is_features(number)}, set()
        for layer in self._layers:
            hop = layer.kernel
            if not isinstance(hop, Hop) or hop.whole_graph is None or layer.sources[0] not in tables:
                return
            kinds.add((layer.weighted, hop.whole_graph.kind))
            tables[layer.makes] = self._on.after_hop(tables[layer.sources[0]], hop, weighted=layer.weighted)
        if len(kinds) == 1:
            self._tables |= tables
            self._operations = {number: one for number, one in self._operations.items() if number not in tables}

    def _preaggregate(self) -> bool:
        """Replace the input layer by tables, which side by side are what it would get from aggregating first."""
        levels = self._levels()
        first = [layer for layer in self._layers if levels[layer.makes] == 1]
        if not first or not all(
            isinstance(one.kernel, Sage | Gcn) and self._is_features(*one.sources) for one in first
        ):
            return False
        for layer in first:
            kernel, (features,) = layer.kernel, layer.sources
            assert isinstance(kernel, Sage | Gcn) and kernel.whole_graph is not None  # noqa: PT018
            self._tables[-layer.makes] = self._on.after_hop(self._tables[features], kernel, weighted=layer.weighted)
            reads = tuple(-layer.makes if hop else features for hop in kernel.whole_graph.hops)
            then = tuple(partial(_step_of_stage, kernel, k) for k in range(len(kernel.stage(_AGGREGATE_FIRST).steps)))
            self._operations[layer.makes] = RowOperation(
                makes=layer.makes,
                width=layer.width,
                reads=reads,
                join=_side_by_side,
                then=then,
                parameters=layer.parameters,
            )
        return True

    def _chain(self) -> None:
        """Join each row step to the operation before it, if nothing else reads that one, so that they can fuse."""
        readers = Counter(number for one in self._operations.values() for number, _ in one.needs)
        for step in list(self._operations.values()):
            if not isinstance(step, RowOperation) or step.join is not _only or step.across_nodes or not step.then:
                continue
            if (before := self._operations.get(step.reads[0])) is None or readers[before.makes] > 1:
                continue
            chained = replace(
                before, makes=step.makes, width=step.width, parameters=before.parameters + step.parameters
            )
            linear = module_of(self._needed[step.makes])
            is_bare = isinstance(before, GraphLayer) and not before.then and isinstance(before.kernel, Hop)
            if is_bare and is_plain_linear(linear) and before.kernel.linear is None:  # type: ignore[attr-defined]
                chained = replace(chained, kernel=before.kernel.followed_by(linear))  # type: ignore[call-arg, attr-defined]
            else:
                chained = replace(chained, then=before.then + step.then)
            del self._operations[before.makes]
            self._operations[step.makes] = chained

    def _levels(self) -> dict[int, int]:
        """For each operation, the last level that will do."""
        before_end: dict[int, int] = defaultdict(int)
        for operation in reversed(self._operations.values()):
            for number, level in operation.needs:  # its level is still 0, so a source's is -1
                before_end[number] = max(before_end[number], before_end[operation.makes] - level)
        last = max([*before_end.values(), *(before_end[layer.makes] + 1 for layer in self._layers)], default=0)
        return {number: last - before_end[number] for number in self._operations}

    def _by_level(self) -> tuple[tuple[Operation, ...], Input]:
        levels = self._levels()
        operations = [replace(one, level=levels[one.makes]) for one in self._operations.values()]
        wanted = dict.fromkeys(need for one in operations for need in one.needs if need[0] in self._tables)
        tables = tuple(dict.fromkeys(self._tables[number] for number in sorted({number for number, _ in wanted})))
        lookups = [
            Lookup(
                makes=number,
                level=level,
                node_type=self._tables[number].node_type,
                width=self._tables[number].width,
                table=tables.index(self._tables[number]),
            )
            for number, level in wanted
        ]
        return tuple(sorted([*lookups, *operations], key=lambda one: one.level)), tables


def _step_of_stage(kernel: Sage | Gcn, number: int) -> RowStep | None:
    return kernel.stage(_AGGREGATE_FIRST).steps[number]
