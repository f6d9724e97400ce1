"""A schedule whose steps are batches of the task's items."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scalegnn.graph.blocks import LeftOut, Sample
from scalegnn.graph.items import Order
from scalegnn.kernels.random import derive_key
from scalegnn.sampling.protocol import Request, Share, UnitSchedule, shares_of


class _InBatches(Sequence[np.ndarray]):
    """Like a list of an order's runs, each made when it is asked for."""

    def __init__(self, order: Order, size: int) -> None:
        self._order, self._starts, self._size = order, range(0, len(order), size), size

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, step: int) -> np.ndarray:  # type: ignore[override]
        return self._order[self._starts[step] : self._starts[step] + self._size]


class ItemSchedule(UnitSchedule):
    """Every share of a step leaves out the same edges: those of all its items, whichever share has them."""

    divisible = True

    def __init__(self, request: Request, batch_size: int, *, shuffle: bool) -> None:
        self._request, self._batch_size, self._shuffle = request, batch_size, shuffle

    def steps(self, epoch: int) -> Sequence[np.ndarray]:
        random = self._request.random("shuffle", epoch) if self._shuffle else None
        return _InBatches(self._request.items.in_order(random), self._batch_size)

    def sample(self, units: np.ndarray, epoch: int, step: int) -> Sample:
        return self._sample(units, epoch, step, self._left_out(units))

    def samples(self, units: np.ndarray, epoch: int, step: int, share: Share, micro_batches: int) -> list[Sample]:
        left_out = self._left_out(units)
        return [self._sample(piece, epoch, step, left_out) for piece in shares_of(units, share, micro_batches)]

    def _left_out(self, units: np.ndarray) -> LeftOut | None:
        topology = self._request.graph.topology
        positions = None if self._request.layers == 0 else self._request.items.edges_to_hide(units, topology)
        return None if positions is None or not len(positions) else LeftOut.of(topology, positions)

    def _sample(self, units: np.ndarray, epoch: int, step: int, left_out: LeftOut | None) -> Sample:
        seeds, items = self._request.items.draw(units, derive_key(self._request.seed, "items", epoch, step))
        return replace(self.around(seeds, epoch, step, left_out), items=items)

    @abstractmethod
    def around(self, seeds: np.ndarray, epoch: int, step: int, left_out: LeftOut | None) -> Sample:
        """The blocks that compute the distinct `seeds`, on the graph without the edges that are `left_out`."""
