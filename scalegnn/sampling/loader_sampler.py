"""The sampler of the drop-in loaders. It has the interface of PyG's NeighborSampler, and runs on our kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    NegativeSampling,
    NodeSamplerInput,
    NumNeighbors,
    SamplerOutput,
)
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from scalegnn.checks import unknown
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.ids import as_array, check_ids
from scalegnn.graph.schema import Relation
from scalegnn.graph.sets import NODES
from scalegnn.sampling.loader_edges import SortedEdges
from scalegnn.sampling.loader_growth import grow_by_relation, long_tensor
from scalegnn.sampling.loader_sources import PLAIN, Source
from scalegnn.sampling.loader_threads import Output, new_key

Fanouts: TypeAlias = Sequence[int] | Mapping[Relation, Sequence[int]] | NumNeighbors
_SUBGRAPH_TYPES = ("directional", "bidirectional", "induced")
_STRATEGIES = ("uniform", "last")


class LoaderSampler(BaseSampler):
    """A call's `key` fixes what it draws. Without one, the key comes from torch's generator."""

    def __init__(
        self,
        source: Source,
        num_neighbors: Fanouts,
        *,
        replace: bool,
        subgraph_type: SubgraphType | str,
        disjoint: bool,
        temporal_strategy: str,
        time_attr: str | None,
        weight_attr: str | None,
    ) -> None:
        if getattr(subgraph_type, "value", subgraph_type) not in _SUBGRAPH_TYPES:
            raise unknown("subgraph_type", subgraph_type, _SUBGRAPH_TYPES)
        if time_attr is not None and temporal_strategy not in _STRATEGIES:
            raise unknown("temporal_strategy", temporal_strategy, _STRATEGIES)
        self.source, self.subgraph_type, self.replace = source, SubgraphType(subgraph_type), replace
        self.time_attr, self.weight_attr = time_attr, weight_attr
        self.disjoint = disjoint or time_attr is not None  # each seed has its own time, and so its own subgraph
        if self.disjoint and self.subgraph_type == SubgraphType.induced:
            raise OptionError("Induced subgraphs go with neither `disjoint` nor `time_attr`, here as in PyG.")
        self.num_neighbors = num_neighbors

        self.node_times, edge_times = ({}, {}) if time_attr is None else source.values(time_attr)
        if time_attr is not None and bool(self.node_times) == bool(edge_times):
            found = "both have it" if edge_times else "neither has it"
            raise DataError(
                f"time_attr={time_attr!r} must name an attribute of the nodes or of the edges, and {found}."
            )
        for name, given in self.node_times.items():
            self.node_times[name] = checked_times(given, source.sizes[name], f"time_attr={time_attr!r}", "node")
        weights = {} if weight_attr is None else self._weights(weight_attr)
        self._edges = {}
        for relation in source.relations:
            sources, targets = source.edges(relation)
            times = self.node_times[relation[0]][sources] if relation[0] in self.node_times else None
            if relation in edge_times:
                times = checked_times(edge_times[relation], len(sources), f"time_attr={time_attr!r}", "edge")
            if relation in weights and len(weights[relation]) != len(sources):
                raise self._bad_weights()
            self._edges[relation] = SortedEdges(
                sources,
                targets,
                (source.sizes[relation[0]], source.sizes[relation[2]]),
                times=times,
                weights=weights.get(relation),
                replace=replace,
                latest=temporal_strategy == "last",
            )

    def _weights(self, name: str) -> dict[Relation, np.ndarray]:
        of_nodes, of_edges = self.source.values(name)
        if of_nodes and not self.source.typed:  # with as many edges as nodes, a Data cannot tell whose they are
            of_edges = {PLAIN: of_nodes[NODES]}
        weights = {relation: values.astype(np.float32).ravel() for relation, values in of_edges.items()}
        if not weights or not all((np.isfinite(values) & (values >= 0)).all() for values in weights.values()):
            raise self._bad_weights()
        return weights

    def _bad_weights(self) -> DataError:
        return DataError(f"weight_attr={self.weight_attr!r} must name one finite weight of 0 or more for each edge.")

    @property
    def num_neighbors(self) -> NumNeighbors:
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, given: Fanouts) -> None:
        source, default = self.source, None
        if isinstance(given, NumNeighbors):
            given, default = given.values, given.default
        if not (source.typed and isinstance(given, Mapping)):
            hops = _checked_hops(given)
            self._fanouts, self._num_neighbors = dict.fromkeys(source.relations, hops), NumNeighbors(hops)
            return
        fanouts = {} if default is None else dict.fromkeys(source.relations, _checked_hops(default))
        for name, one in given.items():
            if (relation := source.relation_named(name)) not in source.relations:
                raise source.no_relation(name)
            fanouts[relation] = _checked_hops(one)
        if missing := [relation for relation in source.relations if relation not in fanouts]:
            raise OptionError(f"num_neighbors has nothing for {missing}. To leave a relation out, give it zeros.")
        if len({len(hops) for hops in fanouts.values()}) > 1:
            raise OptionError(f"The number of hops must be the same across all relations. Got {fanouts}.")
        self._fanouts, self._num_neighbors = fanouts, NumNeighbors(fanouts)

    def sample_from_nodes(self, index: NodeSamplerInput, *, key: int | None = None) -> Output:
        return self._in_both_directions(node_sample(index, partial(self._sample, key=key)))

    def sample_from_edges(
        self, index: EdgeSamplerInput, neg_sampling: NegativeSampling | None = None, *, key: int | None = None
    ) -> Output:
        sizes, times = self.source.sizes, {name: torch.from_numpy(one) for name, one in self.node_times.items()}
        counts, node_time = (sizes, times) if self.source.typed else (sizes[NODES], times.get(NODES))
        sample = partial(self._sample, key=key)
        return self._in_both_directions(edge_sample(index, sample, counts, self.disjoint, node_time, neg_sampling))

    def _sample(
        self, nodes: Tensor | dict[str, Tensor], times: Tensor | dict[str, Tensor] | None, *, key: int | None
    ) -> Output:
        """The subgraph around the seeds, which come by type on a typed graph."""
        seeds = {
            name: check_ids(as_array(ids), self.source.size_of(name), "the seeds").astype(np.int64, copy=False)
            for name, ids in _by_type(nodes).items()
        }
        until = None
        if times is not None:
            until = np.concatenate([as_array(_by_type(times)[name]) for name in seeds])
            until = checked_times(until, sum(map(len, seeds.values())), "The seeds' times", "seed")
        elif self.time_attr is not None:
            until = np.concatenate([self.node_times[name][ids] for name, ids in seeds.items()])
        out = grow_by_relation(
            self._edges,
            self.source.sizes,
            seeds,
            self._fanouts,
            new_key() if key is None else key,
            disjoint=self.disjoint,
            induced=self.subgraph_type == SubgraphType.induced,
            until=until,
        )
        if self.source.typed:
            return out
        return SamplerOutput(
            out.node[NODES],
            out.row[PLAIN],
            out.col[PLAIN],
            out.edge[PLAIN],
            batch=out.batch and out.batch[NODES],
            num_sampled_nodes=out.num_sampled_nodes and out.num_sampled_nodes[NODES],
            num_sampled_edges=out.num_sampled_edges and out.num_sampled_edges[PLAIN],
        )

    def _in_both_directions(self, out: Output) -> Output:
        if self.subgraph_type != SubgraphType.bidirectional:
            return out
        if self.source.typed:
            return out.to_bidirectional()
        # PyG's method may give an edge the id of its reverse, even if both were sampled. Here it keeps its own.
        rows, columns, ids = torch.cat([out.row, out.col]), torch.cat([out.col, out.row]), out.edge.repeat(2)
        kept = long_tensor(np.unique((columns * len(out.node) + rows).numpy(), return_index=True)[1])
        return replace(
            out, row=rows[kept], col=columns[kept], edge=ids[kept], num_sampled_nodes=None, num_sampled_edges=None
        )


def shared_sampler(given: object, source: Source) -> LoaderSampler:
    """Another loader's sampler, so that the edges are sorted and held only once."""
    if not isinstance(given, LoaderSampler):
        raise OptionError(
            "`neighbor_sampler` must be the `node_sampler` or `link_sampler` of another of scalegnn's loaders. "
            "For any other sampler, use PyG's loader."
        )
    if (given.source.sizes, given.source.relations) != (source.sizes, source.relations):
        raise OptionError("`neighbor_sampler` was made for a graph with other nodes or relations than this one.")
    return given


def checked_times(times: object, count: int, where: str, owner: str) -> np.ndarray:
    """As int64 or float64, so that no time is rounded."""
    array = as_array(times)
    if array.dtype.kind not in "iuf" or array.shape not in ((count,), (count, 1)) or np.isnan(array).any():
        raise DataError(
            f"{where} must give one number for each {owner}, and no NaN. There are {count}, and it has "
            f"{array.dtype} of the shape {list(array.shape)}."
        )
    return array.ravel().astype(np.float64 if array.dtype.kind == "f" else np.int64)


def _checked_hops(given: object) -> list[int]:
    hops = as_array(given)
    if hops.ndim != 1 or (len(hops) and (hops.dtype.kind != "i" or hops.min() < -1)):
        raise OptionError(
            "num_neighbors is a list with a whole number for each hop, -1 for all. On a typed graph it may be a dict "
            f"of such lists by relation. Got {given!r}."
        )
    return hops.tolist()


def _by_type(values: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    return values if isinstance(values, dict) else {NODES: values}
