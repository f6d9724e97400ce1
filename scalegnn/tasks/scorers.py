"""What gives pairs of nodes their scores: a model, or a baseline. Nodes are ids within their types."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from scalegnn.graph.link_edges import LinkEdges
from scalegnn.graph.links import Links
from scalegnn.kernels import products
from scalegnn.kernels.csr import count_ids
from scalegnn.kernels.edge_search import shared_entries
from scalegnn.sparse.tensors import empty
from scalegnn.tasks.decoders import Decoder

# What scoring holds at a time. It fits the room that the smallest memory budget leaves for inference, and more is no
# faster on a CPU. A device needs more work for each launch.
_CHUNK_BYTES, _DEVICE_CHUNK_BYTES = 8 << 20, 128 << 20
# The rows that a decoder which is no product is taken to hold for each pair.
_ROWS_A_PAIR = 8


class PairScorer(Protocol):
    def pairs(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Float32 [pairs]."""


class Scorer(PairScorer, Protocol):
    @property
    def pairs_at_once(self) -> int:
        """The most to ask `all_pairs` for."""

    def source_rows(self, sources: np.ndarray) -> Tensor:
        """What `all_pairs` takes for these."""

    def all_pairs(self, source_rows: Tensor, targets: range) -> Tensor:
        """Float32 [sources, targets], which the caller may change."""


class ModelScorer:
    """`out` has the encoder's outputs for the sorted rows `nodes`, in its first `width` columns. It may be mapped."""

    def __init__(
        self, out: np.ndarray, nodes: np.ndarray, width: int, edges: LinkEdges, decoder: Decoder, device: torch.device
    ) -> None:
        self._out, self._width, self._edges, self._decoder, self._device = out, width, edges, decoder, device
        self._nodes = None if len(nodes) == edges.graph.num_nodes else nodes
        chunk_bytes = _CHUNK_BYTES if device.type == "cpu" else _DEVICE_CHUNK_BYTES
        self._rows_at_once = max(1, chunk_bytes // (4 * _ROWS_A_PAIR * width))
        self.pairs_at_once = chunk_bytes // 4 if decoder.is_product else self._rows_at_once

    def outputs_of(self, rows: np.ndarray) -> Tensor:
        gathered = empty(len(rows), self._out.shape[1])
        products.gather(
            self._out, rows if self._nodes is None else np.searchsorted(self._nodes, rows), gathered.numpy()
        )
        return gathered[:, : self._width].to(self._device)

    def source_rows(self, sources: np.ndarray) -> Tensor:
        return self.outputs_of(self._edges.source_rows(sources))

    @torch.no_grad()
    def pairs(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        scores, decoder = np.empty(len(sources), np.float32), self._decoder.eval()
        for start in range(0, len(scores), self._rows_at_once):
            some = slice(start, start + self._rows_at_once)
            of_targets = self.outputs_of(self._edges.target_rows(targets[some]))
            scores[some] = decoder(self.source_rows(sources[some]), of_targets).cpu().numpy()
        return scores

    @torch.no_grad()
    def all_pairs(self, source_rows: Tensor, targets: range) -> Tensor:
        of_targets = self.outputs_of(self._edges.target_rows(np.arange(targets.start, targets.stop)))
        return self._decoder.eval().all_pairs(source_rows, of_targets)


class ByTarget:
    """Gives every source the same scores."""

    pairs_at_once = _CHUNK_BYTES // 4

    def __init__(self, scores: np.ndarray) -> None:
        self._scores = scores.astype(np.float32)

    @classmethod
    def popularity(cls, links: Links, edges: LinkEdges) -> "ByTarget":
        """Each target's number of training links."""
        ends = links.true_ends("train")
        return cls(count_ids(ends.reshape(-1) if links.is_symmetric else ends[:, 1], len(edges.targets)))

    @classmethod
    def mean_rating(cls, links: Links, edges: LinkEdges) -> "ByTarget":
        """Each target's mean training rating, with the mean of all as one more, for targets that have few."""
        pairs, count = links.splits["train"], len(edges.targets)
        assert pairs.values is not None
        sums = np.bincount(pairs.ends[:, 1], pairs.values, count) + pairs.values.mean(dtype=np.float64)
        return cls(sums / (count_ids(pairs.ends[:, 1], count) + 1))

    def pairs(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self._scores[targets]

    def source_rows(self, sources: np.ndarray) -> Tensor:
        return torch.empty(len(sources), 0)

    def all_pairs(self, source_rows: Tensor, targets: range) -> Tensor:
        return torch.from_numpy(np.tile(self._scores[targets.start : targets.stop], (len(source_rows), 1)))


class CommonNeighbours:
    """The number of nodes that send a training edge to both ends."""

    def __init__(self, edges: LinkEdges) -> None:
        self._edges = edges

    def pairs(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        edges, order = self._edges, np.argsort(sources, kind="stable")  # a source's neighbours are then marked once
        topology, scores = edges.graph.topology, np.empty(len(sources), np.float32)
        rows = edges.source_rows(sources[order]), edges.target_rows(targets[order])
        scores[order] = shared_entries(topology.indptr, topology.indices, *rows)
        return scores
