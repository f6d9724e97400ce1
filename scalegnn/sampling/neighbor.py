"""Neighbour sampling."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from scalegnn.errors import OptionError
from scalegnn.graph.batch import Block, Sample, incoming
from scalegnn.graph.topology import Topology
from scalegnn.kernels.random import derive_key
from scalegnn.kernels.sample import offsets_of, relabel
from scalegnn.options import DEFAULT_BATCH_SIZE, DEFAULT_FANOUT, parse_fanout, whole_number
from scalegnn.sampling.protocol import Request


@dataclass(frozen=True)
class Neighbor:
    """Sample incoming edges uniformly and without replacement (Hamilton, Ying and Leskovec 2017).

    A step's time and memory grow as `batch_size * prod(1 + fanout)`, whatever the size of the graph.

    Args:
        fanout: neighbours a node at each hop, from the seeds outward; -1 is all. One for each layer.
        batch_size: seeds in one optimiser step.
        shuffle: take the seeds in a new order each epoch.
    """

    fanout: Sequence[int] = DEFAULT_FANOUT
    _: KW_ONLY
    batch_size: int = DEFAULT_BATCH_SIZE
    shuffle: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "fanout", parse_fanout(self.fanout))
        object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size, 1))

    def _schedule(self, request: Request) -> "_NeighborSchedule":
        if request.hops not in (None, len(self.fanout)):
            raise OptionError(
                f"There are {len(self.fanout)} fan-outs, and the model has {request.hops} layers. "
                "Give one fan-out for each layer."
            )
        return _NeighborSchedule(self, request)


@dataclass(frozen=True)
class _NeighborSchedule:
    sampler: Neighbor
    request: Request
    divisible = True

    @property
    def exact(self) -> bool:
        return max(self.sampler.fanout) < 0

    def steps(self, epoch: int) -> list[np.ndarray]:
        seeds, size = self.request.seeds, self.sampler.batch_size
        if self.sampler.shuffle:
            seeds = np.random.default_rng(derive_key(self.request.seed, "shuffle", epoch)).permutation(seeds)
        return [seeds[start : start + size] for start in range(0, len(seeds), size)]

    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        hops = [(k, derive_key(self.request.seed, epoch, step, hop)) for hop, k in enumerate(self.sampler.fanout)]
        sample = _subgraph if self.request.layers is None else _blocks
        return sample(self.request.graph._topology, units, hops)


def _blocks(topology: Topology, seeds: np.ndarray, hops: list[tuple[int, int]]) -> Sample:
    """Every target is sampled anew at each hop, as in DGL. The outermost hop keeps global ids."""
    blocks = [incoming(topology, seeds, *hops[0])]
    for hop in hops[1:]:
        blocks[-1], nodes = blocks[-1].local()
        blocks.append(incoming(topology, nodes, *hop))
    return Sample(blocks=tuple(reversed(blocks)))


def _subgraph(topology: Topology, seeds: np.ndarray, hops: list[tuple[int, int]]) -> Sample:
    """Each node is sampled once, at the hop where it is first met, as in PyG."""
    nodes, sampled = seeds, 0
    parts, indices = [], []
    for hop in hops:
        parts.append(incoming(topology, nodes[sampled:], *hop))
        sampled = len(nodes)
        nodes, numbers = relabel(nodes, parts[-1].indices, topology.num_nodes)
        indices.append(numbers)
    counts = [np.diff(part.indptr) for part in parts] + [np.zeros(len(nodes) - sampled, np.int64)]
    weights = [part.weights for part in parts if part.weights is not None]
    block = Block(
        indptr=offsets_of(np.concatenate(counts)),
        indices=np.concatenate(indices),
        targets=nodes,
        sources=nodes,
        num_sources=len(nodes),
        own=np.arange(len(nodes)),
        weights=np.concatenate(weights) if weights else None,
    )
    return Sample(blocks=(block,), rows=np.arange(len(seeds)))
