"""Giving back, in each training step, the spread that pooling took from the features.

A mean of many rows is far less noisy than any of them. A model that trains on means learns to trust a node's own
features, and then fails on the original's.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalegnn.graph.data import GraphData
from scalegnn.hardware.features import RowSource
from scalegnn.kernels.index_ops import Array
from scalegnn.sparse.tensors import to_tensor

# Noise is drawn once, in a prime number of rows, and assigned anew to the nodes in each step.
_ROWS, _MOST_VALUES = (8191, 2039, 509, 127, 31), 1 << 22
# Of the spread. A coarse node has fewer neighbours to average noise over than its members had, so all of it is too
# much.
_SHARE = 0.6


class Jitter:
    def __init__(self, graph: GraphData, seed: int, device: torch.device) -> None:
        assert graph.coarsening is not None
        spread = graph.coarsening.feature_spread
        sizes = graph.coarsening.sizes[graph.to_ids(np.arange(graph.num_nodes))]
        rows = next((rows for rows in _ROWS if rows * len(spread) <= _MOST_VALUES), _ROWS[-1])
        noise = np.random.default_rng(seed).standard_normal((rows, len(spread)), np.float32) * spread * _SHARE
        self.noise = torch.from_numpy(noise).to(device)
        self.gains = torch.from_numpy(np.sqrt(1 - 1 / sizes.clip(min=1)).astype(np.float32)[:, None]).to(device)

    def on(self, source: RowSource, key: int) -> "Jittered":
        return Jittered(source, self, key)


@dataclass(frozen=True, eq=False)
class Jittered:
    """A source of features. A node's noise depends only on `key`, so on neither ranks nor micro-batches."""

    source: RowSource
    jitter: Jitter
    key: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def read(self, ids: Array) -> Tensor:
        noise, x = self.jitter.noise, to_tensor(self.source.read(ids))
        nodes = to_tensor(ids).to(x.device).long()
        rows = (nodes * (self.key >> 32 | 1) % (2**31 - 1) + self.key % 2**31) % len(noise)
        return x.addcmul_(noise.index_select(0, rows), self.jitter.gains.index_select(0, nodes))
