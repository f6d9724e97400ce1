"""PyG's ClusterData and ClusterLoader, with no need of pyg-lib or torch-sparse."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils.data import Dataset
from torch_geometric.data import Data
from torch_geometric.sampler import SamplerOutput

from scalegnn.checks import unknown
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.sets import NODES
from scalegnn.kernels.csr import group, row_of_entries
from scalegnn.kernels.sample import take
from scalegnn.options import PARTITIONERS
from scalegnn.partitioning.partition import cached_partition
from scalegnn.sampling.cluster import members
from scalegnn.sampling.loader_batches import batch_of
from scalegnn.sampling.loader_edges import SortedEdges
from scalegnn.sampling.loader_growth import long_tensor
from scalegnn.sampling.loader_sources import PLAIN, DataSource
from scalegnn.sampling.loader_threads import ThreadedLoader, refuse
from scalegnn.sampling.subgraphs import Subgraph


class ClusterData(Dataset[Data]):
    """A replacement for `torch_geometric.loader.ClusterData` (ClusterGCN, Chiang et al. 2019).

    Item i is the subgraph of part i, as a Data. It holds a sorted copy of the edges, and copies no other attribute. The
    partition is cached under a hash of the edges.

    Args:
        data: a homogeneous Data.
        num_parts: the number of parts.
        recursive: use METIS's recursive bisection.
        save_dir: the folder that caches the partition. By default it is scalegnn's cache.
        filename: has no effect.
        log: print progress.
        keep_inter_cluster_edges: must be False.
        sparse_format: "csr" sorts a batch's edges by source, and "csc" by target.
        partitioner: "fast", or "metis", which needs pymetis.
    """

    def __init__(
        self,
        data: Data,
        num_parts: int,
        recursive: bool = False,
        save_dir: str | None = None,
        filename: str | None = None,
        log: bool = True,
        keep_inter_cluster_edges: bool = False,
        sparse_format: str = "csr",
        *,
        partitioner: str = "fast",
    ) -> None:
        refuse("ClusterData", keep_inter_cluster_edges=keep_inter_cluster_edges or None)
        if sparse_format not in ("csr", "csc"):
            raise unknown("sparse_format", sparse_format, ("csr", "csc"))
        self.data, self.num_parts, self.sparse_format = data, num_parts, sparse_format
        if not isinstance(data, Data):
            raise DataError(
                f"ClusterData takes a homogeneous Data, not this {type(data).__name__}. "
                "For a Graph, use graph.to_pyg(), or a Trainer."
            )
        source = DataSource(data)
        sources, targets = source.edges(PLAIN)[:: -1 if sparse_format == "csr" else 1]
        edges = SortedEdges(sources, targets, (source.sizes[NODES], source.sizes[NODES]))
        self._topology, self._edge_ids = edges.topology, edges.ids
        folder = None if save_dir is None else Path(save_dir).expanduser()
        if partitioner not in PARTITIONERS:
            raise unknown("partitioner", partitioner, PARTITIONERS)
        method = "metis" if recursive else partitioner
        part_of = cached_partition(self._topology, num_parts, method, recursive=recursive, folder=folder, quiet=not log)
        self._starts, self._nodes = group(part_of, num_parts)
        self.partition = SimpleNamespace(partptr=torch.tensor(self._starts), node_perm=long_tensor(self._nodes).clone())

    def __len__(self) -> int:
        return self.num_parts

    def __getitem__(self, index: int) -> Data:
        return batch_of(self.data, self._joined(np.array([range(self.num_parts)[index]])))

    def _joined(self, parts: np.ndarray) -> SamplerOutput:
        subgraph = Subgraph.induced(self._topology, members(self._starts, self._nodes, parts))
        ends = [subgraph.indices, row_of_entries(subgraph.indptr)]
        sources, targets = map(long_tensor, ends[::-1] if self.sparse_format == "csr" else ends)
        edges = long_tensor(take(self._edge_ids, subgraph.positions))
        return SamplerOutput(long_tensor(subgraph.nodes), sources, targets, edges)

    def __repr__(self) -> str:
        return f"ClusterData({self.num_parts})"


class ClusterLoader(ThreadedLoader):
    """A replacement for `torch_geometric.loader.ClusterLoader`. Each batch is a Data with the edges among a few parts.

    Args:
        cluster_data: scalegnn's ClusterData.
        kwargs: those of torch's DataLoader, such as `shuffle` and `batch_size`, which counts parts.
    """

    def __init__(self, cluster_data: ClusterData, **kwargs: object) -> None:
        if not isinstance(cluster_data, ClusterData):
            raise OptionError("scalegnn's ClusterLoader takes scalegnn's ClusterData. Import both from one place.")
        self.cluster_data = cluster_data
        super().__init__(kwargs, dataset=range(len(cluster_data)), collate_fn=self.collate_fn)

    def _sample(self, positions: np.ndarray, key: int) -> SamplerOutput:
        return self.cluster_data._joined(positions)

    def _attach(self, sampled: SamplerOutput) -> Data:
        return batch_of(self.cluster_data.data, sampled)
