"""PyG's NeighborLoader and LinkNeighborLoader, with no need of pyg-lib or torch-sparse.

Both derive from PyG's classes, because code such as `model.inference(loader)` checks for those.
"""

from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np
import torch
import torch_geometric.loader as pyg
from torch import Tensor
from torch_geometric.sampler import NegativeSampling
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.typing import InputEdges, InputNodes

from scalegnn.errors import OptionError
from scalegnn.graph.ids import as_array, select_nodes
from scalegnn.graph.schema import Relation
from scalegnn.graph.sets import NODES
from scalegnn.kernels.random import derive_key
from scalegnn.public_graph import Graph, data_of
from scalegnn.sampling.loader_batches import batch_of
from scalegnn.sampling.loader_growth import long_tensor
from scalegnn.sampling.loader_negatives import negatives_for
from scalegnn.sampling.loader_sampler import Fanouts, LoaderSampler, checked_times, shared_sampler
from scalegnn.sampling.loader_sources import PLAIN, PygGraph, Source, source_of
from scalegnn.sampling.loader_threads import Batch, Output, ThreadedLoader


class NeighborLoader(ThreadedLoader, pyg.NeighborLoader):
    """A replacement for `torch_geometric.loader.NeighborLoader`, with the same arguments and the same kind of batches.

    It needs neither pyg-lib nor torch-sparse, and samples on a thread. It holds 8 bytes for each edge. The arguments
    that are not listed here are as in PyG.

    Args:
        data: a Data, a HeteroData or a (FeatureStore, GraphStore). It may also be a Graph, which is copied into memory
            with `to_pyg()`.
        num_neighbors: the neighbours to draw at each hop, with -1 for all; or a dict of such lists by relation.
        input_nodes: the nodes to make batches of, as int64 [n] or a mask. By default it is all nodes. On a typed graph,
            give a type, or a pair of a type and its nodes. On a typed Graph, the type is by default its target.
    """

    def __init__(
        self,
        data: PygGraph | Graph,
        num_neighbors: Fanouts,
        input_nodes: InputNodes = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Batch], Batch] | None = None,
        transform_sampler_output: Callable[[Output], Output] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: object = None,
        directed: bool = True,
        input_id: Tensor | None = None,
        **kwargs: object,
    ) -> None:
        source = source_of(data)
        schema = data_of(data).schema if isinstance(data, Graph) else None
        node_type, nodes = _input_nodes(source, input_nodes, schema.target if schema else None)
        size = source.size_of(node_type)
        seeds = np.arange(size) if nodes is None else select_nodes(nodes, size, "input_nodes")
        if input_id is None and nodes is not None and as_array(nodes).dtype == bool:
            input_id = long_tensor(seeds)  # as in PyG, a mask's positions are nodes

        if neighbor_sampler is not None:
            sampler = shared_sampler(neighbor_sampler, source)
        else:
            sampler = LoaderSampler(
                source,
                num_neighbors,
                replace=replace,
                subgraph_type=subgraph_type if directed else "induced",
                disjoint=disjoint,
                temporal_strategy=temporal_strategy,
                time_attr=time_attr,
                weight_attr=weight_attr,
            )
        if input_time is not None and sampler.time_attr is None:
            raise OptionError("'input_time' is set while 'time_attr' is not set. Name the graph's times with it.")
        if input_time is None and sampler.time_attr is not None and node_type not in sampler.node_times:
            raise OptionError(f"The input nodes have no `{sampler.time_attr}`, so `input_time` must give their times.")

        custom_cls = kwargs.pop("custom_cls", None)
        super().__init__(
            kwargs,
            data=source.data,
            num_neighbors=num_neighbors,
            input_nodes=(node_type, long_tensor(seeds)) if source.typed else long_tensor(seeds),
            input_time=_times("input_time", input_time, len(seeds), "input node"),
            time_attr=sampler.time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=sampler,
            custom_cls=custom_cls,
            input_id=_one_each("input_id", input_id, len(seeds), "input nodes"),
        )
        self.input_nodes, self.num_neighbors = input_nodes, sampler.num_neighbors.get_values()
        self.disjoint, self.weight_attr = sampler.disjoint, sampler.weight_attr

    def _sample(self, positions: np.ndarray, key: int) -> Output:
        return self.node_sampler.sample_from_nodes(self.input_data[long_tensor(positions)], key=key)

    def _attach(self, sampled: Output) -> Batch:
        batch, node_type = batch_of(self.data, sampled, self.custom_cls), self.input_data.input_type
        store = batch if node_type is None else batch[node_type]
        store.input_id, store.seed_time = sampled.metadata
        store.batch_size = len(store.input_id)
        return batch


class LinkNeighborLoader(ThreadedLoader, pyg.LinkNeighborLoader):
    """A replacement for `torch_geometric.loader.LinkNeighborLoader`, with the same arguments and kind of batches.

    It holds 8 bytes for each edge. As in PyG, a negative may happen to be a true edge, and a batch's own pairs carry
    messages if they are among the graph's edges. The arguments that are not listed here are as in PyG.

    Args:
        data: as for NeighborLoader.
        num_neighbors: as for NeighborLoader. They are drawn around both ends of each pair.
        edge_label_index: the pairs to make batches of, int64 [2, P]. By default it is all edges. On a typed graph, give
            a relation, or a relation and its pairs.
        edge_label: a label for each pair, [P].
        neg_sampling: None, "binary" or "triplet"; or PyG's NegativeSampling, or a dict of its arguments.
    """

    def __init__(
        self,
        data: PygGraph | Graph,
        num_neighbors: Fanouts,
        edge_label_index: InputEdges = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: NegativeSampling | dict[str, object] | str | None = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Batch], Batch] | None = None,
        transform_sampler_output: Callable[[Output], Output] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: object = None,
        directed: bool = True,
        input_id: Tensor | None = None,
        **kwargs: object,
    ) -> None:
        source = source_of(data)
        relation, pairs = _input_edges(source, edge_label_index)
        count = pairs.shape[1]
        negatives = negatives_for(neg_sampling, neg_sampling_ratio, *map(source.size_of, relation[::2]))
        if negatives is not None and negatives.is_triplet() and edge_label is not None:
            raise OptionError(
                "'edge_label' needs to be undefined for triplets. Their batches have `src_index`, `dst_pos_index` "
                "and `dst_neg_index` in its place."
            )

        if neighbor_sampler is not None:
            sampler = shared_sampler(neighbor_sampler, source)
        else:
            sampler = LoaderSampler(
                source,
                num_neighbors,
                replace=replace,
                subgraph_type=subgraph_type if directed else "induced",
                disjoint=disjoint,
                temporal_strategy=temporal_strategy,
                time_attr=time_attr,
                weight_attr=weight_attr,
            )
        if (edge_label_time is None) != (sampler.time_attr is None):
            missing = "edge_label_time" if edge_label_time is None else "time_attr"
            raise OptionError(f"Sampling by time needs 'time_attr' and 'edge_label_time', and '{missing}' is not set.")

        custom_cls = kwargs.pop("custom_cls", None)
        # PyG takes bare pairs only with a Data.
        is_bare = not source.typed and not isinstance(source.data, tuple | list)
        super().__init__(
            kwargs,
            data=source.data,
            num_neighbors=num_neighbors,
            edge_label_index=pairs if is_bare else (relation if source.typed else None, pairs),
            edge_label=_one_each("edge_label", edge_label, count, "pairs") if count else None,
            edge_label_time=_times("edge_label_time", edge_label_time, count, "pair"),
            neg_sampling=negatives,
            time_attr=sampler.time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=sampler,
            custom_cls=custom_cls,
            input_id=_one_each("input_id", input_id, count, "pairs"),
        )
        self.edge_label_index = edge_label_index

    def _sample(self, positions: np.ndarray, key: int) -> Output:
        negatives = self.neg_sampling and self.neg_sampling.drawing_from(derive_key(key, "negatives"))
        return self.link_sampler.sample_from_edges(self.input_data[long_tensor(positions)], negatives, key=key)

    def _attach(self, sampled: Output) -> Batch:
        batch, relation = batch_of(self.data, sampled, self.custom_cls), self.input_data.input_type
        sources, pairs, targets = (
            [batch] * 3 if relation is None else [batch[relation[0]], batch[relation], batch[relation[2]]]
        )
        if self.neg_sampling is None or self.neg_sampling.is_binary():
            pairs.input_id, pairs.edge_label_index, pairs.edge_label, pairs.edge_label_time = sampled.metadata
            return batch
        pairs.input_id, sources.src_index, targets.dst_pos_index, targets.dst_neg_index, times = sampled.metadata
        sources.seed_time = targets.seed_time = times
        pairs.edge_label_index = pairs.edge_label_time = None  # the whole graph's would be mistaken for the batch's
        return batch


def _input_nodes(source: Source, given: object, target: str | None) -> tuple[str, object]:
    """Their type, and their ids or mask. None stands for all."""
    if not source.typed:
        return NODES, given
    if isinstance(given, str):
        return given, None
    if isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str):
        return given[0], given[1]
    if target is None:
        raise OptionError(
            "On a typed graph, input_nodes is a node type, or a pair of a type and its ids or mask. "
            f"The types are {list(source.sizes)}."
        )
    return target, given


def _input_edges(source: Source, given: object) -> tuple[Relation, Tensor]:
    """Their relation, and the int64 pairs [2, count]. If none are given, they are all the edges of the relation."""

    def is_name(value: object) -> TypeGuard[Sequence[str]]:
        return isinstance(value, str | tuple | list) and len(value) > 0 and all(isinstance(one, str) for one in value)

    name, pairs = None, given
    if is_name(given):
        name, pairs = given, None
    elif isinstance(given, tuple | list) and len(given) == 2 and (given[0] is None or is_name(given[0])):
        name, pairs = given
    if not source.typed and name is not None:
        raise OptionError(f"This graph has no types, so edge_label_index is only the pairs, without {name!r}.")
    if source.typed and name is None:
        raise OptionError(
            "On a typed graph, edge_label_index is a relation, or a pair of a relation and its [2, count] pairs. "
            f"The relations are {source.relations}."
        )
    relation = PLAIN if name is None else source.relation_named(name)
    if pairs is None and relation not in source.relations:
        raise source.no_relation(name)
    ends = source.edges(relation) if pairs is None else source.checked_pairs(relation, pairs, "edge_label_index")
    return relation, long_tensor(np.stack(ends))


def _one_each(name: str, given: object, count: int, owners: str) -> Tensor | None:
    if given is None:
        return None
    values = torch.atleast_1d(torch.as_tensor(given))
    if len(values) != count:
        raise OptionError(f"{name} has {len(values)} entries, for {count} {owners}.")
    return values


def _times(name: str, given: object, count: int, owner: str) -> Tensor | None:
    """The times keep their dtype, since batches hand them back."""
    if given is None:
        return None
    checked_times(given, count, name, owner)
    return torch.as_tensor(given).reshape(count)
