"""Samplers that start from a batch of seeds: neighbour sampling, LABOR and ShaDow."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from scalegnn import ranks
from scalegnn.checks import parse_fanout, whole_number
from scalegnn.errors import BudgetError, OptionError
from scalegnn.graph.blocks import Block, LeftOut, Sample, Size, bare, chosen_block
from scalegnn.graph.data import GraphData
from scalegnn.graph.topology import Topology
from scalegnn.hardware.memory import resident_bytes
from scalegnn.kernels.csr import group
from scalegnn.kernels.index_ops import Array, like
from scalegnn.kernels.priority import repeated_entries, sample_by_id, sample_by_weight
from scalegnn.kernels.random import derive_key
from scalegnn.kernels.sample import sample_rows, take
from scalegnn.kernels.tensor_indices import MOST_TRITON_FANOUT
from scalegnn.options import DEFAULT_BATCH_SIZE, default_fanout
from scalegnn.progress import format_bytes
from scalegnn.sampling.estimates import Batches, Counts, StepSize, hop_sizes, subgraph_size
from scalegnn.sampling.fixed_shapes import FixedShapes
from scalegnn.sampling.frontier import Chooser, grow
from scalegnn.sampling.hubs import expected_reach, varies_with_hubs
from scalegnn.sampling.item_batches import ItemSchedule
from scalegnn.sampling.protocol import Request, Sampler, Schedule, UnitSchedule
from scalegnn.sampling.relations import ByRelation, choose_by_relation, limits_of, parse_by_relation
from scalegnn.sampling.subgraphs import Subgraph

# Gives the Chooser for a copy of the edges. That takes a random key where others take the hop, and `excluded`.
_Kernel = Callable[..., tuple[Array, ...]]
_Method = Callable[[Topology], _Kernel]
# The largest step is looked for in so many epochs, unless they have more items than this.
_EPOCHS_TO_SEARCH, _ITEMS_TO_SEARCH = 20, 1 << 20
# What making a step's subgraphs takes for each of their nodes, with the earlier steps that are still held.
_SUBGRAPH_NODE_BYTES = 400


def _uniformly(graph: GraphData, topology: Topology) -> _Kernel:
    """Draws go by the user's ids, so that storing a graph by partition does not change its batches."""
    if graph.layout is None:
        return partial(sample_rows, topology.indptr)
    ids = like(graph.layout.ids, topology.indptr)
    return lambda rows, fanout, key, **more: sample_rows(topology.indptr, rows, fanout, key, take(ids, rows), **more)


@dataclass(frozen=True)
class FromItems(Sampler):
    """A sampler that takes the task's items in batches, and samples outward from the nodes that those need."""

    fanout: Sequence[int] = ()
    _: KW_ONLY
    batch_size: int = DEFAULT_BATCH_SIZE
    shuffle: bool = True
    by_relation: ByRelation = field(default=(), repr=False)  # if `fanout` was a dict. It then holds the largest

    def __post_init__(self) -> None:
        if isinstance(self.fanout, Mapping):
            for name, value in zip(("fanout", "by_relation"), parse_by_relation(self.fanout), strict=True):
                object.__setattr__(self, name, value)
        is_open = self.fanout is None or (isinstance(self.fanout, tuple) and not self.fanout)
        object.__setattr__(self, "fanout", type(self).fanout if is_open else parse_fanout(self.fanout))
        object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size, 1))

    def for_depth(self, depth: int) -> "FromItems":
        return self if self.fanout else replace(self, fanout=default_fanout(depth))

    def _seeds_and_steps(self, counts: Counts, shares: int) -> tuple[int, int]:
        train = counts.splits["train"]
        return max(1, min(train, self.batch_size) // shares), math.ceil(train / self.batch_size)

    def _estimate_by_hops(self, counts: Counts, layers: int | None, shares: int, *, labor: bool) -> Batches:
        seeds, steps = self._seeds_and_steps(counts, shares)
        sizes, scanned = hop_sizes(counts, seeds, self.fanout[:layers], labor=labor)
        if layers is not None and len(sizes) < layers:  # the outer layers compute the whole subgraph
            sizes = [sizes[0]._replace(targets=sizes[0].sources)] * (layers - len(sizes)) + sizes
        sampled = 2 * sum(size.edges for size in sizes)
        if layers is None:
            sizes = [sizes[0]._replace(targets=sizes[0].sources)]
        size = StepSize(tuple(sizes) or (Size(seeds, seeds, 0),), seeds, counts.nodes)
        return Batches(size, steps, shares * sampled, shares * scanned if labor else 0)


@dataclass(frozen=True)
class Neighbor(FromItems):
    """Draw a few incoming edges of each node, uniformly and without replacement (Hamilton, Ying and Leskovec 2017).

    A step's time and memory grow as `batch_size * prod(1 + fanout)`, whatever the size of the graph.

    Args:
        fanout: the neighbours to draw at each hop, from the seeds outward, with -1 for all. Give one for each layer.
            The default is 15, 10, 5, 5 and so on. On a typed graph they apply to each relation, or you can give a dict
            with a list for each relation.
        batch_size: the seeds in one optimiser step. In a link task, it counts links.
        shuffle: take the seeds in a new order in each epoch.
        weighted: draw edges in proportion to their weights. This reads all edges of each node.
    """

    _: KW_ONLY
    weighted: bool = False

    complexity = "n = min(N, b k^L), m = n"

    @property
    def runs_on_device(self) -> bool:
        return not self.weighted

    def estimate(self, counts: Counts, layers: int | None, shares: int) -> Batches:
        return self._estimate_by_hops(counts, layers, shares, labor=False)

    def schedule(self, request: Request) -> UnitSchedule:
        topology = request.graph.topology
        if not self.weighted:
            return _Hops(self, request, partial(_uniformly, request.graph))
        if topology.weights is None or topology.weights.min(initial=0) < 0:
            problem = "has none" if topology.weights is None else f"has the weight {topology.weights.min():g}"
            raise OptionError(f"Weighted sampling needs edge weights of 0 or more, and {request.graph.name} {problem}.")
        return _Hops(self, request, lambda edges: partial(sample_by_weight, edges.indptr, edges.weights_or_empty))


@dataclass(frozen=True)
class Labor(FromItems):
    """The fan-outs of neighbour sampling, with far fewer distinct nodes (LABOR-0, Balin and Catalyurek 2023).

    In each step, every node draws one random number, and each node takes the neighbours that have the lowest. A node's
    choice is still uniform, but nodes tend to choose the same neighbours, at every hop. So fewer features are read. In
    return, it reads all edges of each node that it reaches, and holds one bit for each edge of the graph.

    `fanout`, `batch_size` and `shuffle` are as for `Neighbor`.
    """

    complexity = "n < min(N, b k^L), m = b k^L; choosing reads all edges of each target"
    runs_on_device = True

    def estimate(self, counts: Counts, layers: int | None, shares: int) -> Batches:
        return self._estimate_by_hops(counts, layers, shares, labor=True)

    def schedule(self, request: Request) -> UnitSchedule:
        repeats = repeated_entries(request.graph.topology.indptr, request.graph.topology.indices)

        def by_id(topology: Topology) -> _Kernel:
            return partial(sample_by_id, topology.indptr, topology.indices, like(repeats, topology.indptr))

        return _Hops(self, request, by_id, same_key=True)


@dataclass(frozen=True)
class Shadow(FromItems):
    """Give each seed a small subgraph of its own, and run all layers inside it (ShaDow, Zeng et al. 2021).

    The subgraph has all edges among the nodes that `fanout` reaches, which are at most `prod(1 + fanout)`. The number
    of hops need not match the model's depth, so a deeper model costs no more nodes.

    `batch_size` and `shuffle` are as for `Neighbor`.
    """

    fanout: Sequence[int] = (10, 5)

    complexity = "n = b k^h for h hops, whatever L; m <= n d"

    def estimate(self, counts: Counts, layers: int | None, shares: int) -> Batches:
        seeds, steps = self._seeds_and_steps(counts, shares)
        nodes = seeds * hop_sizes(counts, 1, self.fanout)[0][0].sources
        edges, scanned = 4.0 * nodes, 4 * shares * nodes * counts.edges / counts.nodes
        size = subgraph_size(counts, layers, nodes, edges, seeds)
        return Batches(size, steps, 2 * edges if layers else 0, 0 if layers == 0 else scanned)

    def schedule(self, request: Request) -> UnitSchedule:
        if request.graph.schema is not None:
            raise OptionError(
                "ShaDow's subgraphs do not tell relations apart. On a typed graph, use neighbor or labor."
            )
        return _Scopes(self, request, partial(_uniformly, request.graph))


class _ItemBatches(ItemSchedule):
    def __init__(
        self, sampler: FromItems, request: Request, method: _Method, fanout: Sequence[int], *, same_key: bool = False
    ) -> None:
        super().__init__(request, sampler.batch_size, shuffle=sampler.shuffle)
        self._sampler, self._method, self._same_key = sampler, method, same_key
        self._fanout, self._limits = fanout, limits_of(request, sampler.fanout, sampler.by_relation)
        self._sample_from(request.graph.topology)

    def _sample_from(self, topology: Topology) -> None:
        runs, self._topology = self._request.runs, topology
        self._choose = self._method(
            topology if runs is None else replace(topology, indptr=runs.indptr_beside(topology.indptr))
        )

    @cached_property
    def _largest_step(self) -> tuple[np.ndarray, np.ndarray]:
        """Its items, and the number of nodes that each is expected to reach."""
        items, reach = self._request.items, expected_reach(self._request.graph.topology, self._fanout)
        epochs = min(_EPOCHS_TO_SEARCH, 1 + _ITEMS_TO_SEARCH // len(items))
        steps = (units for epoch in range(epochs) for units in self.steps(epoch))
        largest = max(steps, key=lambda units: reach[items.nodes_of(units)].sum())
        return largest, np.array([reach[items.nodes_of(item)].sum() for item in largest[:, None]])

    def largest_share(self, shares: int) -> Sample | None:
        if self._request.layers == 0 or not varies_with_hubs(self._fanout):
            return None
        units, reach = self._largest_step
        places = max(np.array_split(np.arange(len(units)), shares), key=lambda some: reach[some].sum())
        return self.sample(units[places], 0, 0)

    def move_to(self, topology: Topology) -> None:
        if self._sampler.runs_on_device:
            self._sample_from(topology)

    def _key(self, epoch: int, step: int, hop: int) -> int:
        return derive_key(self._request.seed, epoch, step, 0 if self._same_key else hop)

    def around(self, seeds: np.ndarray, epoch: int, step: int, left_out: LeftOut | None) -> Sample:
        left_out = left_out and left_out.beside(self._topology.indptr)
        excluded = left_out and left_out.positions

        def choose(targets: Array, fanout: int, hop: int) -> tuple[Array, ...]:
            key = self._key(epoch, step, hop)
            if (runs := self._request.runs) is None:
                return self._choose(targets, fanout, key, excluded=excluded)
            return choose_by_relation(
                runs, targets, self._limits[hop], lambda rows, limit: self._choose(rows, limit, key, excluded=excluded)
            )

        return self._around(like(seeds, self._topology.indptr), choose, left_out)

    @abstractmethod
    def _around(self, seeds: Array, choose: Chooser, left_out: LeftOut | None) -> Sample: ...


class _Hops(_ItemBatches):
    def __init__(self, sampler: FromItems, request: Request, method: _Method, *, same_key: bool = False) -> None:
        fanout, layers = sampler.fanout, request.hops
        if request.preaggregated and request.hops is not None:
            layers = request.hops + 1
            if len(sampler.fanout) == layers:
                fanout = sampler.fanout[:-1]
        if request.hops not in (None, len(fanout)):
            raise OptionError(
                f"There are {len(sampler.fanout)} fan-outs, and the model has {layers} layers. "
                "Give one fan-out for each layer."
            )
        # Fan-outs beyond the model's hops would change nothing. With too few, its layers share one subgraph, as in PyG.
        super().__init__(sampler, request, method, fanout[: request.layers], same_key=same_key)
        self._as_subgraph = request.layers is None or len(self._fanout) < request.layers
        self.exact = request.layers == 0 or (max(self._fanout) < 0 and len(self._fanout) >= (request.layers or 0))
        self.exact = self.exact and all(max(limits) < 0 for _, limits in sampler.by_relation)

    def move_to(self, topology: Topology) -> None:
        if not self._as_subgraph:
            super().move_to(topology)

    def _around(self, seeds: Array, choose: Chooser, left_out: LeftOut | None) -> Sample:
        request, fanout, topology = self._request, self._fanout, self._topology
        if request.layers == 0:
            return Sample(blocks=(bare(seeds),))
        if self._as_subgraph:
            subgraph = replace(grow(topology, seeds, fanout, choose).subgraph, left_out=left_out)
            return subgraph.sample(request, np.arange(len(seeds)))
        # Every target is sampled anew at each hop, as in DGL. The outermost hop keeps global ids.
        blocks, targets = list[Block](), seeds
        for hop, limit in enumerate(fanout):
            if blocks:
                blocks[-1], targets = blocks[-1].local()
            chosen = choose(targets, limit, hop)
            blocks.append(chosen_block(topology, targets, *chosen, with_edge_ids=request.edge_ids, left_out=left_out))
        return Sample(blocks=tuple(reversed(blocks)))


def with_fixed_shapes(schedule: Schedule) -> FixedShapes | None:
    """The same steps in padded blocks, if the schedule can make those. It must have moved to its device."""
    if not isinstance(schedule, _Hops) or schedule._as_subgraph or not schedule._sampler.runs_on_device:
        return None
    topology, fanout = schedule._topology, schedule._fanout
    if not all(0 < limit <= MOST_TRITON_FANOUT and topology.num_edges for limit in fanout):
        return None
    return FixedShapes(schedule, topology, fanout, schedule._choose, schedule._key)


class _Scopes(_ItemBatches):
    def __init__(self, sampler: FromItems, request: Request, method: _Method) -> None:
        super().__init__(sampler, request, method, sampler.fanout)
        if request.memory and varies_with_hubs(sampler.fanout):
            self._check_budget(request.memory)

    def _check_budget(self, budget: int) -> None:
        """Each seed has its own copy of a hub's neighbours, so even drawing a step to measure it can take too much."""
        nodes = round(float(self._largest_step[1].sum()))
        if (needed := ranks.local_size() * resident_bytes()[0] + _SUBGRAPH_NODE_BYTES * nodes) > budget:
            raise BudgetError(
                f"With the fan-outs {list(self._fanout)}, the subgraphs of one step hold up to {nodes:,} nodes. Making "
                f"them needs about {format_bytes(needed)}, and the budget is {format_bytes(budget)}. To go on, use "
                "smaller fan-outs or batches, or raise `memory`."
            )

    def _around(self, seeds: Array, choose: Chooser, left_out: LeftOut | None) -> Sample:
        growth = grow(self._topology, seeds, self._fanout, choose, disjoint=True)
        assert growth.owners is not None
        starts, order = group(growth.owners, len(seeds))
        subgraph = Subgraph.induced(self._topology, growth.subgraph.nodes[order], starts).without(left_out)
        return subgraph.sample(self._request, starts[:-1])
