"""PyG's NeighborLoader, ClusterData and ClusterLoader, with no need of pyg-lib or torch-sparse."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torch_geometric.data import Data
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.typing import InputNodes
from torch_geometric.utils import select

from scalegnn.checks import unknown, whole_number
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.ids import as_array, check_ids, select_nodes
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import group, index_dtype, row_of_entries
from scalegnn.kernels.priority import sample_by_weight
from scalegnn.kernels.random import derive_key
from scalegnn.kernels.sample import offsets_of, sample_rows, take
from scalegnn.options import PARTITIONERS
from scalegnn.partitioning.partition import cached_partition
from scalegnn.sampling.cluster import members
from scalegnn.sampling.frontier import Chooser, grow
from scalegnn.sampling.subgraphs import Subgraph
from scalegnn.sparse.matrix import select_rows
from scalegnn.threads import prefetched

_SUBGRAPH_TYPES = ("directional", "bidirectional", "induced")
# DataLoader's arguments that choose batches; and those that only arrange its workers, so affect no result.
_BATCHING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator")
_WORKERS = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "timeout",
    "in_order",
    "pin_memory_device",
)


def _refuse(owner: str, **given: object) -> None:
    for name, value in given.items():
        if value is not None:
            raise OptionError(f"scalegnn's {owner} does not support `{name}`. Leave it out, or use PyG's.")


def _sorted_edges(data: Data, *, by_source: bool = False) -> tuple[Topology, np.ndarray]:
    """The edges grouped by target, and the column of `edge_index` that each came from."""
    if not isinstance(data, Data) or data.edge_index is None:
        raise DataError(
            f"These loaders take a homogeneous Data with an edge_index, not this {type(data).__name__}. "
            "For a Graph, use graph.to_pyg(), or a Trainer."
        )
    size = int(data.num_nodes)
    sources, targets = check_ids(as_array(data.edge_index), size, "edge_index")[:: -1 if by_source else 1]
    indptr, order = group(np.ascontiguousarray(targets), size)
    return Topology(indptr, take(sources.astype(index_dtype(size)), order)), order


def _select(data: Data, key: str, ids: Tensor) -> object:
    value = (
        torch.as_tensor(data[key])
        if isinstance(data[key], np.ndarray) and data[key].dtype.kind in "biuf"
        else data[key]
    )
    dim = data.__cat_dim__(key, value)
    # The Data is the user's, who may have changed it since the ids were checked.
    if len(ids) and int(ids.max()) >= (value.shape[dim] if hasattr(value, "shape") else len(value)):
        raise DataError(f"The Data's `{key}` is too short for its graph. After changing a Data, make a new loader.")
    if isinstance(value, Tensor):
        plain = value.layout == torch.strided and value.is_cpu and value.dtype == torch.float32
        if plain and dim == 0 and value.dim() == 2 and value.is_contiguous():
            return select_rows(value, ids.numpy())
        ids = ids.to(value.device)
    return np.take(value, ids.numpy(), axis=dim) if isinstance(value, np.ndarray) else select(value, ids, dim)


def _part_of(data: Data, nodes: Tensor, edge_index: Tensor, edges: Tensor) -> Data:
    """`data` with its node and edge attributes cut down, and with `n_id` and `e_id` unless it has its own."""
    out = copy.copy(data)
    for key, value in data.items():
        if key == "num_nodes":
            out.num_nodes = len(nodes)
        elif key == "edge_index":
            out.edge_index = edge_index.to(value.device)
        elif data.is_node_attr(key):
            out[key] = _select(data, key, nodes)
        elif data.is_edge_attr(key):
            out[key] = _select(data, key, edges)
    if "x" not in out:
        out.num_nodes = len(nodes)
    return out.update({name: ids for name, ids in {"n_id": nodes, "e_id": edges}.items() if name not in out})


def _long(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int64, copy=False))


class _ThreadedLoader(DataLoader[Data]):
    """A DataLoader over positions, whose batches `make(positions, key)` builds on a thread, not in workers."""

    def __init__(self, count: int, make: Callable[[np.ndarray, int], Data], settings: dict[str, object]) -> None:
        _refuse(
            type(self).__name__, **{k: v for k, v in settings.items() if k not in (*_BATCHING, *_WORKERS, "pin_memory")}
        )
        if settings.get("batch_size", 1) is None:
            raise OptionError("batch_size must be a number.")
        kept = {name: value for name, value in settings.items() if name in (*_BATCHING, "pin_memory")}
        super().__init__(range(count), **kept)  # type: ignore[arg-type]
        self._make, self._depth = make, whole_number("prefetch_factor", settings.get("prefetch_factor") or 1, 1)
        self.transform: Callable[[Data], Data] | None = None
        self.collate_fn = self.__call__

    def enable_cpu_affinity(self, loader_cores: object = None) -> AbstractContextManager[None]:
        """PyG pins its worker processes with this. There are none here."""
        return nullcontext()

    def _new_key(self) -> int:
        return int(torch.randint(1 << 62, (), generator=self.generator))

    def _finish(self, batch: Data) -> Data:
        batch = batch if self.transform is None else self.transform(batch)
        return batch.pin_memory() if self.pin_memory and torch.cuda.is_available() else batch

    def __call__(self, index: Sequence[int] | Tensor) -> Data:
        """The batch of these positions."""
        return self._finish(self._make(select_nodes(index, len(self.dataset), "index"), self._new_key()))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Data]:  # type: ignore[override]
        # All that reads torch's generator, the transform included, stays on this thread, so a seed fixes it.
        key, count = self._new_key(), len(self.dataset)  # type: ignore[arg-type]
        steps = [select_nodes(positions, count, "sampler") for positions in self.batch_sampler or ()]
        batches = (self._make(positions, derive_key(key, step)) for step, positions in enumerate(steps))
        return (self._finish(batch) for batch in prefetched(batches, self._depth))


class NeighborLoader(_ThreadedLoader):
    """`torch_geometric.loader.NeighborLoader` for a homogeneous Data, with the same arguments and batches.

    It holds 8 bytes an edge. Temporal sampling, `transform_sampler_output` and `neighbor_sampler` raise.
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: Sequence[int],
        input_nodes: InputNodes = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Data], Data] | None = None,
        transform_sampler_output: object = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: object = None,
        directed: bool = True,
        input_id: Tensor | None = None,
        **kwargs: object,
    ) -> None:
        _refuse("NeighborLoader", input_time=input_time, time_attr=time_attr, neighbor_sampler=neighbor_sampler)
        _refuse("NeighborLoader", transform_sampler_output=transform_sampler_output)
        self._topology, self._edge_ids = _sorted_edges(data)
        self._kind = getattr(subgraph_type, "value", subgraph_type) if directed else "induced"
        if self._kind not in _SUBGRAPH_TYPES:
            raise unknown("subgraph_type", subgraph_type, _SUBGRAPH_TYPES)
        if (replace and weight_attr) or (disjoint and self._kind == "induced"):
            pair = "`replace` with `weight_attr`" if replace and weight_attr else "`disjoint` with induced subgraphs"
            raise OptionError(f"scalegnn's NeighborLoader does not support {pair}.")
        hops = as_array(num_neighbors)
        if hops.ndim != 1 or hops.dtype.kind != "i" or not len(hops) or hops.min() < -1:
            raise OptionError(
                f"num_neighbors is a list of one or more whole numbers, -1 for all. Got {num_neighbors!r}."
            )
        self.data, self.num_neighbors, self.input_nodes, self.disjoint = data, hops.tolist(), input_nodes, disjoint

        size = self._topology.num_nodes
        self._seeds = np.arange(size) if input_nodes is None else select_nodes(input_nodes, size, "input_nodes")
        is_mask = input_nodes is not None and as_array(input_nodes).dtype == bool
        own_ids = self._seeds if is_mask else np.arange(len(self._seeds))  # as in PyG, a mask's positions are nodes
        self._input_ids = own_ids if input_id is None else as_array(input_id)
        if len(self._input_ids) != len(self._seeds):
            raise OptionError(f"input_id has {len(self._input_ids)} entries, for {len(self._seeds)} input nodes.")
        self.weight_attr = weight_attr
        self._choose: Chooser = partial(_with_replacement if replace else _without_replacement, self._topology.indptr)
        if weight_attr is not None:
            self._choose = partial(
                sample_by_weight, self._topology.indptr, self._weights(weight_attr), independent=True
            )
        super().__init__(len(self._seeds), self._batch, kwargs)
        self.transform = transform

    def _weights(self, name: str) -> np.ndarray:
        weights = as_array(self.data[name]).astype(np.float32).ravel() if name in self.data else np.empty(0)
        if len(weights) != len(self._edge_ids) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise DataError(f"weight_attr={name!r} must name one finite weight of 0 or more for each edge.")
        return weights[self._edge_ids]

    def _batch(self, positions: np.ndarray, key: int) -> Data:
        def choose(targets: np.ndarray, fanout: int, hop: int) -> tuple[np.ndarray, ...]:
            return self._choose(targets, fanout, derive_key(key, hop))

        growth = grow(self._topology, self._seeds[positions], self.num_neighbors, choose, disjoint=self.disjoint)
        subgraph = (
            Subgraph.induced(self._topology, growth.subgraph.nodes) if self._kind == "induced" else growth.subgraph
        )
        nodes, edges = _long(subgraph.nodes), _long(take(self._edge_ids, subgraph.positions))
        edge_index = _long(np.stack([subgraph.indices, row_of_entries(subgraph.indptr)]))
        if self._kind == "bidirectional":
            edge_index, edges = _both_ways(edge_index, edges, len(nodes))
        batch = _part_of(self.data, nodes, edge_index, edges)
        batch.batch = None if growth.owners is None else _long(growth.owners)
        if self._kind == "directional":
            batch.num_sampled_nodes, batch.num_sampled_edges = growth.nodes_per_hop, growth.edges_per_hop
        batch.input_id, batch.batch_size = _long(self._input_ids[positions]), len(positions)
        return batch


def _without_replacement(indptr: np.ndarray, rows: np.ndarray, fanout: int, key: int) -> tuple[np.ndarray, ...]:
    """Two rows of the same node draw independently."""
    return sample_rows(indptr, rows, fanout, key, np.arange(len(rows)))


def _with_replacement(indptr: np.ndarray, rows: np.ndarray, fanout: int, key: int) -> tuple[np.ndarray, ...]:
    if fanout < 0:
        return sample_rows(indptr, rows, fanout, key)
    degrees = indptr[rows + 1] - indptr[rows]
    counts = np.where(degrees > 0, fanout, 0)
    picks = np.random.default_rng(key).integers(np.repeat(degrees, counts))
    return offsets_of(counts), np.repeat(indptr[rows], counts) + picks


def _both_ways(edge_index: Tensor, edges: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each edge once in each direction, ordered by target. An added reverse has the id of the edge it mirrors."""
    both, ids = torch.cat([edge_index, edge_index.flip(0)], dim=1), edges.repeat(2)
    first = torch.from_numpy(np.unique((both[1] * size + both[0]).numpy(), return_index=True)[1])
    return both[:, first], ids[first]


class ClusterData(Dataset[Data]):
    """`torch_geometric.loader.ClusterData`: item i is the subgraph of part i. Its attributes are not copied.

    `partitioner` is "fast" or "metis"; `recursive=True` means METIS's recursive bisection. The partition is
    cached by content, in `save_dir` or in scalegnn's cache, so `filename` has no effect.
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
        _refuse("ClusterData", keep_inter_cluster_edges=keep_inter_cluster_edges or None)
        if sparse_format not in ("csr", "csc"):
            raise unknown("sparse_format", sparse_format, ("csr", "csc"))
        self.data, self.num_parts, self.sparse_format = data, num_parts, sparse_format
        self._topology, self._edge_ids = _sorted_edges(data, by_source=sparse_format == "csr")
        folder = None if save_dir is None else Path(save_dir).expanduser()
        if partitioner not in PARTITIONERS:
            raise unknown("partitioner", partitioner, PARTITIONERS)
        method = "metis" if recursive else partitioner
        part_of = cached_partition(self._topology, num_parts, method, recursive=recursive, folder=folder, quiet=not log)
        self._starts, self._nodes = group(part_of, num_parts)
        self.partition = SimpleNamespace(partptr=torch.tensor(self._starts), node_perm=_long(self._nodes).clone())

    def __len__(self) -> int:
        return self.num_parts

    def __getitem__(self, index: int) -> Data:
        return self._joined(np.array([range(self.num_parts)[index]]))

    def _joined(self, parts: np.ndarray, key: int = 0) -> Data:
        subgraph = Subgraph.induced(self._topology, members(self._starts, self._nodes, parts))
        ends = [subgraph.indices, row_of_entries(subgraph.indptr)]
        edge_index = _long(np.stack(ends[::-1] if self.sparse_format == "csr" else ends))
        nodes, edges = _long(subgraph.nodes), _long(take(self._edge_ids, subgraph.positions))
        return _part_of(self.data, nodes, edge_index, edges)

    def __repr__(self) -> str:
        return f"ClusterData({self.num_parts})"


class ClusterLoader(_ThreadedLoader):
    """`torch_geometric.loader.ClusterLoader`: `batch_size` parts at a time, with the edges between them."""

    def __init__(self, cluster_data: ClusterData, **kwargs: object) -> None:
        if not isinstance(cluster_data, ClusterData):
            raise OptionError("scalegnn's ClusterLoader takes scalegnn's ClusterData. Import both from one place.")
        self.cluster_data = cluster_data
        super().__init__(len(cluster_data), cluster_data._joined, kwargs)
