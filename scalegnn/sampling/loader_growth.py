"""Growing PyG's subgraph from seeds: hop by hop, relation by relation, with each node type numbered on its own."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import HeteroSamplerOutput

from scalegnn.graph.schema import Relation
from scalegnn.kernels.induce import induce
from scalegnn.kernels.random import derive_key
from scalegnn.kernels.sample import offsets_of, relabel, sample_rows, take
from scalegnn.sampling.loader_edges import SortedEdges

# A relation's edges into a run of rows: their sources' rows, each target's count of them, and their positions
# among the sorted edges. One hop's run follows on the last one's.
_Edges = tuple[np.ndarray, np.ndarray, np.ndarray]
_NONE = np.empty(0, np.int64)


def long_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int64, copy=False))


class _Rows:
    """The rows of one node type so far. A row is known by its node; if disjoint, by `owner * size + node`."""

    def __init__(self, seeds: np.ndarray, size: int, owners: np.ndarray | None, num_owners: int) -> None:
        self.size, self.disjoint = size, owners is not None
        self.names = seeds if owners is None else owners * size + seeds
        self.limit = size * num_owners if self.disjoint else size
        self.per_hop = [len(seeds)]

    def since(self, first: int) -> tuple[np.ndarray | None, np.ndarray]:
        """The owners and the nodes of the rows from `first` on."""
        return np.divmod(self.names[first:], self.size) if self.disjoint else (None, self.names[first:])

    def add_hop(self, found: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The rows of the names that each relation found. Those that are new get the next rows."""
        before, rows = len(self.names), _NONE
        if found:
            self.names, rows = relabel(self.names, found[0] if len(found) == 1 else np.concatenate(found), self.limit)
        self.per_hop.append(len(self.names) - before)
        return np.split(rows, np.cumsum([len(names) for names in found]))[:-1]


def grow_by_relation(
    edges: Mapping[Relation, SortedEdges],
    sizes: Mapping[str, int],
    seeds: Mapping[str, np.ndarray],
    fanouts: Mapping[Relation, Sequence[int]],
    key: int,
    *,
    disjoint: bool,
    induced: bool,
    until: np.ndarray | None,
) -> HeteroSamplerOutput:
    """Each node is sampled once, in the hop after it was met. The nodes and edges come in pyg-lib's order.

    If `disjoint`, each seed owns a subgraph. Owners count on from one type of `seeds` to the next, and so does
    `until`, which has the latest time that each may see.
    """
    counts = [len(ids) for ids in seeds.values()]
    first_owners = dict(zip(seeds, offsets_of(np.array(counts)), strict=False))
    rows = {}
    for name, size in sizes.items():
        ids = seeds.get(name, _NONE)
        rows[name] = _Rows(
            ids, size, first_owners.get(name, 0) + np.arange(len(ids)) if disjoint else None, sum(counts)
        )

    hops: dict[Relation, list[_Edges]] = {relation: [] for relation in edges}
    for hop in range(max(map(len, fanouts.values()), default=0)):
        frontiers = {name: one.since(len(one.names) - one.per_hop[-1]) for name, one in rows.items()}
        found, chosen = {}, {}
        for number, (relation, sorted_edges) in enumerate(edges.items()):
            owners, targets = frontiers[relation[2]]
            limits = None if until is None else until[owners]
            stream = derive_key(key, (number << 32) + hop)  # each relation and hop has its own
            offsets, positions = sorted_edges.choose(targets, fanouts[relation][hop], stream, limits)
            degrees, found[relation] = np.diff(offsets), take(sorted_edges.topology.indices, positions)
            if owners is not None:
                found[relation] = np.repeat(owners * sizes[relation[0]], degrees) + found[relation]
            chosen[relation] = degrees, positions
        for name, one in rows.items():
            relations = [relation for relation in edges if relation[0] == name]
            for relation, sources in zip(relations, one.add_hop([found[r] for r in relations]), strict=True):
                hops[relation].append((sources, *chosen[relation]))

    out = HeteroSamplerOutput(node={}, row={}, col={}, edge={}, batch={} if disjoint else None)
    for name, one in rows.items():
        owners, nodes = one.since(0)
        out.node[name] = long_tensor(nodes)
        if owners is not None:
            out.batch[name] = long_tensor(owners)
    for relation, pieces in hops.items():
        if induced:
            pieces = [_all_between(edges[relation], rows[relation[0]], rows[relation[2]])]
        sources, degrees, positions = (np.concatenate([_NONE, *(piece[k] for piece in pieces)]) for k in range(3))
        out.row[relation], out.col[relation] = (
            long_tensor(sources),
            long_tensor(np.arange(len(degrees)).repeat(degrees)),
        )
        out.edge[relation] = long_tensor(take(edges[relation].ids, positions))
    if not induced:
        out.num_sampled_nodes = {name: one.per_hop for name, one in rows.items()}
        out.num_sampled_edges = {relation: [len(piece[0]) for piece in pieces] for relation, pieces in hops.items()}
    return out


def _all_between(edges: SortedEdges, sources: _Rows, targets: _Rows) -> _Edges:
    indptr, indices = edges.topology.indptr, edges.topology.indices
    if sources is targets:
        offsets, rows, positions = induce(indptr, indices, targets.names)
        return rows, np.diff(offsets), positions
    offsets, positions, _ = sample_rows(indptr, targets.names, -1, 0)
    rows = relabel(sources.names, take(indices, positions), sources.limit)[1]
    kept = rows < len(sources.names)
    return rows[kept], np.diff(offsets_of(kept)[offsets]), positions[kept]
