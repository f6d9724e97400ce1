"""A NeighborLoader or ClusterLoader, PyG's or ours, as a Trainer's sampler."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
import torch_geometric.loader as pyg
from torch_geometric.data import Data

from scalegnn.errors import OptionError
from scalegnn.graph.blocks import Sample
from scalegnn.graph.edge_order import EdgeOrder
from scalegnn.graph.ids import as_array, check_ids
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import group
from scalegnn.kernels.random import derive_key
from scalegnn.progress import warn
from scalegnn.sampling.cluster import PartSchedule
from scalegnn.sampling.cluster_loader import ClusterLoader
from scalegnn.sampling.protocol import WHOLE, Request, Sampler, Schedule, Share
from scalegnn.sampling.subgraphs import Subgraph


def is_loader(sampler: object) -> bool:
    return isinstance(sampler, pyg.NeighborLoader | pyg.ClusterLoader | ClusterLoader)


@dataclass(frozen=True)
class Loader(Sampler):
    """The loader chooses nodes and edges. Features, labels and the split are the graph's."""

    loader: pyg.NeighborLoader | pyg.ClusterLoader

    complexity = "n and m are those of the loader's batches"

    def __repr__(self) -> str:
        return f"{type(self.loader).__module__.partition('.')[0]}'s {type(self.loader).__name__}"

    def schedule(self, request: Request) -> Schedule:
        loader, graph = self.loader, request.graph
        if getattr(loader, "transform", None) is not None:
            raise OptionError(
                "The Trainer reads features from its graph, so the loader's `transform` would be lost. "
                "Apply it to the Data first."
            )
        if len(loader) == 0:
            raise OptionError("The loader has no batch. Give it input nodes, a smaller batch_size, or drop_last=False.")
        if graph.layout is not None:
            raise OptionError(f"{graph.name} is reordered by partition. With a loader, pass the loader's own Data.")
        if isinstance(loader, pyg.NeighborLoader):  # as ours is too
            if not isinstance(loader.data, Data) or loader.data.edge_index is None:
                raise OptionError("The loader must be over a homogeneous Data with an edge_index.")
            _check_size(request, loader.data.num_nodes, loader.data.num_edges)
            return _NeighborBatches(loader, request)

        parts = loader.cluster_data.partition
        starts, nodes = as_array(parts.partptr), as_array(parts.node_perm)
        _check_size(
            request, len(nodes), len(parts.index) if hasattr(parts, "index") else loader.cluster_data.data.num_edges
        )
        part_of = np.empty(len(nodes), np.int32)
        part_of[nodes] = np.repeat(np.arange(len(starts) - 1), np.diff(starts))

        def batches(epoch: int) -> list[np.ndarray]:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive_key(request.seed, "loader", epoch))
                return [np.array(units) for units in loader.batch_sampler]

        return PartSchedule(request, part_of, len(starts) - 1, batches)


def _check_size(request: Request, nodes: int, edges: int) -> None:
    graph = request.graph
    if (nodes, edges) != (graph.num_nodes, graph.num_edges):
        raise OptionError(
            f"The loader's graph has {nodes} nodes and {edges} edges, and the Trainer's has {graph.num_nodes} "
            f"and {graph.num_edges}. Give both the same Data."
        )


def _same_edges(data: Data, topology: Topology) -> bool:
    """Judged by each node's degrees and by the summed weights, which do not depend on the edges' order."""
    size = topology.num_nodes
    sources, targets = (
        np.bincount(ids, minlength=size) for ids in check_ids(as_array(data.edge_index), size, "edge_index")
    )
    if (targets != np.diff(topology.indptr)).any() or (sources != np.bincount(topology.indices, minlength=size)).any():
        return False
    if topology.weights is None or data.edge_weight is None:
        return topology.weights is None
    return bool(np.isclose(as_array(data.edge_weight).sum(dtype=float), topology.weights.sum(dtype=float), rtol=1e-6))


def _positions_of_edges(data: Data, topology: Topology) -> np.ndarray:
    """The position in `topology` of each edge of `data`, which has the same degrees."""
    if "e_id" in data and not np.array_equal(as_array(data.e_id), np.arange(topology.num_edges)):
        raise OptionError("The Data's own `e_id` hides the loader's edge ids. Give it another name.")
    sources, targets = as_array(data.edge_index).astype(np.int64, copy=False)
    positions = EdgeOrder(np.ascontiguousarray(targets)).positions(topology)
    if not np.array_equal(topology.indices[positions], sources):
        raise OptionError(
            "The loader lists its edges in another order than the Trainer's graph, so their features cannot be "
            "matched. Give both the same Data."
        )
    return positions


class _NeighborBatches(Schedule):
    """Batches come from the loader's own iterator and workers, so `prefetch` does not apply."""

    threadsafe = False

    def __init__(self, loader: pyg.NeighborLoader, request: Request) -> None:
        self.loader, self.request = loader, request
        data, size = self.loader.data, self.request.graph.num_nodes
        if "n_id" in data and not np.array_equal(as_array(data.n_id), np.arange(size)):
            raise OptionError("The Data's own `n_id` hides the loader's node ids. Give it another name.")
        if not _same_edges(data, self.request.graph.topology):
            raise OptionError("The loader's edges or edge weights are not the Trainer's. Give both the same Data.")
        if any(getattr(loader.node_sampler, name, None) is not None for name in ("weight_attr", "edge_weight")):
            warn(
                "This loader draws edges by weight and does not say how, so a GCN's sums will be biased. "
                "sampling.Neighbor(weighted=True) corrects for that."
            )
        self._is_seed = self.request.seed_mask()
        self._positions = _positions_of_edges(data, request.graph.topology) if request.edge_ids else None

    def __len__(self) -> int:
        return len(self.loader)

    def epoch(
        self, number: int, *, start: int = 0, share: Share = WHOLE, micro_batches: int = 1
    ) -> Generator[list[Sample], None, None]:
        return ([self._sample(batch).share(*share)] for batch in islice(self._batches(number), start, None))

    def _batches(self, number: int) -> Iterator[Data]:
        state = torch.Generator().manual_seed(derive_key(self.request.seed, "loader", number)).get_state()
        batches = None
        while True:
            # The loader draws from torch's global generator. It gets a stream of its own there.
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(state)
                batches = iter(self.loader) if batches is None else batches
                batch, state = next(batches, None), torch.get_rng_state()
            if batch is None:
                return
            yield batch

    def _sample(self, batch: Data) -> Sample:
        nodes = check_ids(as_array(batch.n_id), self.request.graph.num_nodes, "the loader's n_id")
        sources, targets = check_ids(as_array(batch.edge_index), len(nodes), "the loader's edge_index")
        indptr, order = group(np.ascontiguousarray(targets), len(nodes))
        weighted = self.request.graph.topology.weights is not None
        weights = as_array(batch.edge_weight).astype(np.float32).ravel()[order] if weighted else None
        rows = np.flatnonzero(self._is_seed[nodes[: batch.batch_size]])
        positions = order  # with the weights given, they are read only if the request is for edge ids
        if self._positions is not None:
            positions = self._positions[as_array(batch.e_id)[order]]
        return Subgraph(nodes, indptr, sources[order], positions).sample(self.request, rows, weights=weights)
