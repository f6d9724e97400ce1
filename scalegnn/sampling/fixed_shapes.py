"""Sampling hop by hop into blocks of a fixed shape, which a CUDA graph can replay. The batches are the usual ones.

The host only deals the items. It writes a step's seeds and keys into tensors that stay where they are, and all else
happens on the device. `kernels/tensor_padding.py` says what a padded block looks like.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from scalegnn.graph.blocks import Block, LeftOut, Padding, Sample, Size, bare
from scalegnn.graph.topology import Topology
from scalegnn.hardware.link import Link
from scalegnn.kernels.index_ops import Array
from scalegnn.kernels.sample import take
from scalegnn.kernels.tensor_padding import pad_edges
from scalegnn.sampling.item_batches import ItemSchedule


@dataclass(frozen=True, eq=False, kw_only=True)
class DeferredSample(Sample):
    """Only the seeds, and what is needed to sample around them later."""

    epoch: int
    step: int
    left_out: LeftOut | None = None

    @property
    def num_left_out(self) -> int:
        return 0 if self.left_out is None else len(self.left_out.positions)


class FixedShapes(ItemSchedule):
    """Takes the steps of the `ordinary` schedule, but defers their sampling."""

    threadsafe = False  # while a CUDA graph is recorded, no other thread should use the device

    def __init__(
        self,
        ordinary: ItemSchedule,
        topology: Topology,
        fanout: Sequence[int],
        choose: Callable[..., tuple[Array, ...]],
        key_of: Callable[[int, int, int], int],
    ) -> None:
        super().__init__(ordinary._request, ordinary._batch_size, shuffle=ordinary._shuffle)
        self._ordinary, self.topology, self.fanout, self.choose, self.key_of = (
            ordinary,
            topology,
            fanout,
            choose,
            key_of,
        )

    def around(self, seeds: np.ndarray, epoch: int, step: int, left_out: LeftOut | None) -> DeferredSample:
        return DeferredSample(blocks=(bare(seeds),), epoch=epoch, step=step, left_out=left_out)

    def without_padding(self, sample: DeferredSample) -> Sample:
        return self._ordinary.around(sample.seeds, sample.epoch, sample.step, sample.left_out)


def room_for(count: int, seeds: int) -> int:
    """With a margin for other batches, which vary less the more seeds they have. The margin has not been tuned."""
    return 8 * math.ceil(count * (1.05 + 2 / math.sqrt(seeds)) / 8) + 8


class PaddedSampler:
    """`load` gives it a step, and `sample` launches the same kernels on the same memory whatever that step is.

    Args:
        usual: the sizes of a sample's blocks, which the layers choose their order of products by.
        largest: the largest that have been seen. The blocks get room for somewhat more.
        left_out: the most edges that a step has been seen to leave out.
    """

    def __init__(
        self, schedule: FixedShapes, link: Link, usual: Sequence[Size], largest: Sequence[Size], left_out: int
    ) -> None:
        self._schedule, self._link, self._usual = schedule, link, usual[::-1]
        seeds = largest[-1].targets
        self._rooms = [Size(*(room_for(count, seeds) for count in size)) for size in largest[::-1]]
        lengths = [1, len(schedule.fanout), self._rooms[0].targets]
        self._numbers = torch.empty(sum(lengths), dtype=torch.int64, device=link.device)  # one copy fills all three
        self._real_seeds, self._keys, self._seeds = self._numbers.split(lengths)
        self._left_out_room = room_for(left_out, seeds) if left_out else 0
        self._left_out = link.move(self._padded(None)) if left_out else None
        self.load(schedule.around(np.empty(0, np.int64), -1, -1, None))

    def has_room_for(self, sample: DeferredSample) -> bool:
        """As far as the host can tell."""
        return len(sample.seeds) < len(self._seeds) and sample.num_left_out <= self._left_out_room

    def _padded(self, left_out: LeftOut | None) -> LeftOut:
        """It goes on with positions beyond the graph's edges, and repeats its last target."""
        room = self._left_out_room
        beyond, zeros = self._schedule.topology.num_edges + np.arange(room), np.zeros(room, np.float32)
        if left_out is None:
            return LeftOut(beyond, zeros.astype(np.int64), zeros, zeros)
        of_targets = left_out.targets, left_out.counts, left_out.weights
        repeated = (np.pad(one, (0, room - len(one)), "edge") for one in of_targets)
        return LeftOut(np.concatenate([left_out.positions, beyond])[:room], *repeated)

    def load(self, sample: DeferredSample) -> None:
        keys = [self._schedule.key_of(sample.epoch, sample.step, hop) for hop in range(len(self._keys))]
        padding = np.zeros(len(self._seeds) - len(sample.seeds), np.int64)
        self._link.fill(self._numbers, np.concatenate([[len(sample.seeds), *keys], sample.seeds, padding]))
        if self._left_out is not None:
            for name, array in vars(self._padded(sample.left_out)).items():
                self._link.fill(getattr(self._left_out, name), array)

    def sample(self) -> Sample:
        targets, real = self._seeds, self._real_seeds[0]
        if not self._schedule.fanout:
            return Sample(blocks=(replace(bare(targets), padding=Padding(real, real, len(targets), self._usual[0])),))
        blocks: list[Block] = []
        for hop in range(len(self._schedule.fanout)):
            if blocks:
                blocks[-1], targets = blocks[-1].local()
                real = blocks[-1].real_sources
            blocks.append(self._block(hop, targets, real))
        return Sample(blocks=tuple(reversed(blocks)))

    def _block(self, hop: int, targets: Tensor, real: Tensor) -> Block:
        topology, fanout, room = self._schedule.topology, self._schedule.fanout[hop], self._rooms[hop]
        edges, excluded = min(room.edges, fanout * len(targets)), self._left_out and self._left_out.positions
        chosen = self._schedule.choose(targets, fanout, self._keys[hop], excluded=excluded, padded=(real, edges))
        of_graph: Array = topology.indices
        indptr, positions, indices, scale, real = pad_edges(*chosen, of_graph, real)
        sources = max(len(targets), min(room.sources, len(targets) + edges))
        return Block(
            indptr=indptr,
            indices=indices,
            targets=targets,
            sources=None,
            num_sources=topology.num_nodes,
            target_rows=targets,
            weights=None if topology.weights is None else take(topology.weights, positions),
            scale=scale,
            left_out=self._left_out,
            padding=Padding(real, None, sources, self._usual[hop]),
        )
