"""Samplers that start from a batch of seeds: neighbour sampling, LABOR and ShaDow."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np

from scalegnn.checks import parse_fanout, whole_number
from scalegnn.errors import OptionError
from scalegnn.graph.batch import Sample, bare, chosen_block
from scalegnn.graph.data import GraphData
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import group
from scalegnn.kernels.either import like
from scalegnn.kernels.priority import repeated_entries, sample_by_id, sample_by_weight
from scalegnn.kernels.random import derive_key
from scalegnn.kernels.sample import sample_rows, take
from scalegnn.options import DEFAULT_BATCH_SIZE
from scalegnn.sampling.frontier import Chooser, grow
from scalegnn.sampling.protocol import Request, UnitSchedule, in_batches
from scalegnn.sampling.subgraphs import Subgraph

# Gives the Chooser for a copy of the edges. That takes a random key where others take the hop.
_Method = Callable[[Topology], Chooser]


def _uniformly(graph: GraphData, topology: Topology) -> Chooser:
    """Draws go by the user's ids, so that storing a graph by partition does not change its batches."""
    if graph.layout is None:
        return partial(sample_rows, topology.indptr)
    ids = like(graph.layout.ids, topology.indptr)
    return lambda rows, fanout, key: sample_rows(topology.indptr, rows, fanout, key, take(ids, rows))


def _by_weight(topology: Topology) -> Chooser:
    assert topology.weights is not None
    return partial(sample_by_weight, topology.indptr, topology.weights)


@dataclass(frozen=True)
class _FromSeeds:
    fanout: Sequence[int] = ()
    _: KW_ONLY
    batch_size: int = DEFAULT_BATCH_SIZE
    shuffle: bool = True

    def __post_init__(self) -> None:
        is_open = self.fanout is None or (isinstance(self.fanout, tuple) and not self.fanout)
        object.__setattr__(self, "fanout", type(self).fanout if is_open else parse_fanout(self.fanout))
        object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size, 1))


@dataclass(frozen=True)
class Neighbor(_FromSeeds):
    """Sample incoming edges uniformly and without replacement (Hamilton, Ying and Leskovec 2017).

    A step's time and memory grow as `batch_size * prod(1 + fanout)`, whatever the size of the graph.

    Args:
        fanout: neighbours a node at each hop, from the seeds outward; -1 is all. One for each layer: by default
            15, 10, 5, 5 and so on.
        batch_size: seeds in one optimiser step.
        shuffle: take the seeds in a new order each epoch.
        weighted: draw edges in proportion to their weights. This reads all edges of each target.
    """

    _: KW_ONLY
    weighted: bool = False

    _complexity = "n = min(N, b k^L), m = n"

    def _schedule(self, request: Request) -> UnitSchedule:
        topology = request.graph.topology
        if not self.weighted:
            return _Hops(self, request, partial(_uniformly, request.graph))
        if topology.weights is None or topology.weights.min(initial=0) < 0:
            problem = "has none" if topology.weights is None else f"has the weight {topology.weights.min():g}"
            raise OptionError(f"Weighted sampling needs edge weights of 0 or more, and {request.graph.name} {problem}.")
        return _Hops(self, request, _by_weight, portable=False)


@dataclass(frozen=True)
class Labor(_FromSeeds):
    """The fan-outs of neighbour sampling, with far fewer distinct nodes (LABOR-0, Balin and Catalyurek 2023).

    In each step every node draws one random number, and each target takes its neighbours with the lowest. A
    target's choice is still uniform, but targets agree, at every hop. This reads all edges of each target, and
    holds a bit for each edge of the graph. The arguments are those of `Neighbor`.
    """

    _complexity = "n < min(N, b k^L), m = b k^L; choosing reads all edges of each target"

    def _schedule(self, request: Request) -> UnitSchedule:
        repeats = repeated_entries(request.graph.topology.indptr, request.graph.topology.indices)

        def by_id(topology: Topology) -> Chooser:
            return partial(sample_by_id, topology.indptr, topology.indices, like(repeats, topology.indptr))

        return _Hops(self, request, by_id, same_key=True)


@dataclass(frozen=True)
class Shadow(_FromSeeds):
    """Each seed gets a small subgraph of its own, and all layers run inside it (ShaDow, Zeng et al. 2021).

    The subgraph holds all edges among the nodes that `fanout` reaches. Its hops need not match the model's
    depth, so a deeper model costs no more nodes. The other arguments are those of `Neighbor`.
    """

    fanout: Sequence[int] = (10, 5)

    _complexity = "n = b k^h for h hops, whatever L; m <= n d"

    def _schedule(self, request: Request) -> UnitSchedule:
        return _Scopes(self, request, partial(_uniformly, request.graph))


class _SeedBatches(UnitSchedule):
    divisible = True

    def __init__(self, sampler: _FromSeeds, request: Request, method: _Method, *, same_key: bool = False) -> None:
        self._sampler, self._request, self._method, self._same_key = sampler, request, method, same_key
        self._topology, self._choose = request.graph.topology, method(request.graph.topology)

    def steps(self, epoch: int) -> list[np.ndarray]:
        seeds = self._request.seeds
        if self._sampler.shuffle:
            graph = self._request.graph
            seeds = graph.to_rows(self._request.random("shuffle", epoch).permutation(np.sort(graph.to_ids(seeds))))
        return in_batches(seeds, self._sampler.batch_size)

    def _chooser(self, epoch: int, step: int) -> Chooser:
        key = partial(derive_key, self._request.seed, epoch, step)
        return lambda targets, fanout, hop: self._choose(targets, fanout, key(0 if self._same_key else hop))


class _Hops(_SeedBatches):
    def __init__(
        self, sampler: _FromSeeds, request: Request, method: _Method, *, same_key: bool = False, portable: bool = True
    ) -> None:
        self._fanout, self._portable = sampler.fanout, portable and bool(request.layers)
        if request.preaggregated and len(sampler.fanout) - 1 == request.hops:
            self._fanout = sampler.fanout[:-1]
        if request.hops not in (None, len(self._fanout)):
            raise OptionError(
                f"There are {len(sampler.fanout)} fan-outs, and the model has "
                f"{(request.hops or 0) + request.preaggregated} layers. "
                "Give one fan-out for each layer."
            )
        super().__init__(sampler, request, method, same_key=same_key)
        self.exact = request.layers == 0 or max(self._fanout) < 0

    def move_to(self, topology: Topology) -> bool:
        if self._portable:
            self._topology, self._choose = topology, self._method(topology)
        return self._portable

    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        request, fanout, choose = self._request, self._fanout, self._chooser(epoch, step)
        topology = self._topology
        units = like(units, topology.indptr)
        if request.layers == 0:
            return Sample(blocks=(bare(units),))
        if request.layers is None:
            return grow(topology, units, fanout, choose).subgraph.sample(request, np.arange(len(units)))
        # Every target is sampled anew at each hop, as in DGL. The outermost hop keeps global ids.
        blocks = [chosen_block(topology, units, *choose(units, fanout[0], 0))]
        for hop, limit in enumerate(fanout[1:], 1):
            blocks[-1], nodes = blocks[-1].local()
            blocks.append(chosen_block(topology, nodes, *choose(nodes, limit, hop)))
        return Sample(blocks=tuple(reversed(blocks)))


class _Scopes(_SeedBatches):
    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        topology = self._request.graph.topology
        growth = grow(topology, units, self._sampler.fanout, self._chooser(epoch, step), disjoint=True)
        assert growth.owners is not None
        starts, order = group(growth.owners, len(units))
        return Subgraph.induced(topology, growth.subgraph.nodes[order], starts).sample(self._request, starts[:-1])
