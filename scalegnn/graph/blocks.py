"""What a sampler hands to a model: a Sample of Blocks."""

from collections.abc import Callable, Hashable, Sized
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from scalegnn.graph.edge_features import RowSource
from scalegnn.graph.features import FeatureSource
from scalegnn.graph.topology import Topology
from scalegnn.kernels.index_ops import Array, arange, cast, full, lengths, like, rows_of, where
from scalegnn.kernels.sample import relabel, sample_rows, take

_Derived = TypeVar("_Derived")
_OF_EDGES = ("indices", "edge_ids", "weights", "edge_features", "edge_types", "is_outgoing", "probabilities")


class Size(NamedTuple):
    sources: int
    targets: int
    edges: int


@dataclass(frozen=True, eq=False)
class LeftOut:
    """The edges that a step must not see, and what they add to their targets' degrees."""

    positions: Array  # int64, sorted
    targets: Array  # distinct
    counts: Array  # float32, for each of those
    weights: Array  # likewise, the sum of their weights

    @classmethod
    def of(cls, topology: Topology, positions: np.ndarray) -> "LeftOut":
        rows = np.searchsorted(topology.indptr, positions, "right") - 1
        targets, places, counts = np.unique(rows, return_inverse=True, return_counts=True)
        weights = counts if topology.weights is None else np.bincount(places, topology.weights[positions])
        return cls(positions, targets, counts.astype(np.float32), weights.astype(np.float32))

    def beside(self, array: Array) -> "LeftOut":
        return LeftOut(*(like(part, array) for part in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Padding:
    """What a block of a fixed shape knows of its real part. `kernels/tensor_padding.py` describes such blocks."""

    real_targets: Array  # how many there are, as a tensor on the device
    real_sources: Array | None  # likewise. None for a global block, whose sources are all real
    room_for_sources: int  # once it is local
    usual: Size  # that of such a block without padding, once it is local


@dataclass(frozen=True, eq=False, kw_only=True)
class Block:
    """One layer's edges: a CSR by target, whose `indices` are rows of the layer's input.

    Node 7 receives from 3 and 9, and node 3 from 7:

        local   sources [7, 3, 9]  targets [7, 3]  target_rows [0, 1]  indptr [0, 2, 3]  indices [1, 2, 0]
        global  sources None       targets [7, 3]  target_rows [7, 3]  indptr [0, 2, 3]  indices [3, 9, 7]

    A global block reads straight from an array of all nodes, so that its sources are never gathered. A block's
    arrays are all NumPy's, or all tensors on one device.
    """

    indptr: Array
    indices: Array
    targets: Array  # the node of each output row
    sources: Array | None  # the node of each input row; None: row i is node i
    num_sources: int
    target_rows: Array  # each target's own input row
    edge_ids: Array | None = None  # each edge's position in the graph's topology, if the sampler was asked for that
    weights: Array | None = None  # the graph's weight of each edge
    edge_features: Array | None = None  # [edges, width], once a model that takes them has fetched the block
    edge_types: Array | None = None  # likewise, a plain graph's `edge_type`
    is_outgoing: Array | None = None  # for a model that reads both directions: the edges that are turned around here
    scale: Array | None = None  # each target's edges in the graph over its edges here; None: 1
    # If its edges were not equally likely, the probability of each. GCN divides by it, in place of using `scale`.
    probabilities: Array | None = None
    unbiased_mean: bool = False  # and so does a mean
    counted: bool = False  # as in a coarse graph, a weight counts edges, so a mean is weighted too
    targets_repeat: bool = False  # as in separate subgraphs that hold the same node
    is_bipartite: bool = False  # its targets are of another type than its sources, and `target_rows` only counts them
    left_out: LeftOut | None = None  # a layer that normalises by the graph's degrees must take these from them
    is_reused: bool = False  # as in validation, so that more of what is made of it is worth keeping
    padding: Padding | None = None
    _derived: dict[Hashable, object] = field(default_factory=dict, init=False, repr=False)

    @property
    def size(self) -> Size:
        """To choose by how a layer runs. A padded block gives its usual size, so that padding changes no choice."""
        if self.padding is None:
            return Size(self.num_sources, len(self.targets), len(self.indices))
        return self.padding.usual._replace(sources=self.num_sources) if self.sources is None else self.padding.usual

    @property
    def real_targets(self) -> Array | None:
        """How many of its targets are no padding, as a tensor. None if it has no padding."""
        return self.padding and self.padding.real_targets

    @property
    def real_sources(self) -> Array | None:
        return self.padding and self.padding.real_sources

    def of_type(self, node_type: str) -> "Block":
        """As for a TypedBlock. A plain graph has one type and one relation."""
        return self

    def of_relation(self, relation: int | None) -> "Block":
        return self

    def derived(self, key: Hashable, make: Callable[[], _Derived]) -> _Derived:
        """Compute something once for this block, which full-graph training meets at every layer and step."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]  # type: ignore[return-value]

    def local(self) -> "tuple[Block, Array]":
        """This block with only the input rows that it reads, targets first; and those rows."""
        if self.padding is not None:
            return self._local_with_padding(self.padding)
        rows, indices = relabel(
            self.target_rows[:0] if self.is_bipartite else self.target_rows, self.indices, self.num_sources
        )
        if self.targets_repeat:  # a self-loop must point at its own row, and not at the node's first
            ends = cast(rows_of(self.indptr, len(indices)), indices.dtype)
            indices = where(self.indices == take(self.target_rows, ends), ends, indices)
        sources = rows if self.sources is None else self.sources[rows]
        target_rows = arange(len(self.targets), rows)
        return replace(self, indices=indices, sources=sources, num_sources=len(rows), target_rows=target_rows), rows

    def _local_with_padding(self, padding: Padding) -> "tuple[Block, Array]":
        from scalegnn.kernels.tensor_padding import relabel_padded  # importing a graph needs no torch

        if self.sources is not None:
            return self, arange(self.num_sources, self.sources)
        rows, indices, target_rows, real = relabel_padded(
            self.targets, self.indices, self.indptr, padding.real_targets, self.num_sources, padding.room_for_sources
        )
        renumbered = replace(self, indices=indices, sources=rows, num_sources=len(rows), target_rows=target_rows)
        return replace(renumbered, padding=replace(padding, real_sources=real)), rows

    def narrowed(self, rows: Array) -> "Block":
        """The same input, and only these output rows."""
        indptr, places, _ = sample_rows(self.indptr, rows, -1, 0)
        of_rows = {name: getattr(self, name) for name in ("targets", "target_rows", "scale")}
        return replace(
            self.with_edges(indptr, places),
            **{name: take(array, rows) for name, array in of_rows.items() if array is not None},
        )

    def with_edges(self, indptr: Array, places: Array) -> "Block":
        """The same nodes, and only the edges at `places`."""
        of_edges = {name: getattr(self, name) for name in _OF_EDGES}
        kept = {
            name: take(one, places) if one.ndim == 1 else one[places]
            for name, one in of_edges.items()
            if one is not None
        }
        return replace(self, indptr=indptr, **kept)


def chosen_block(
    topology: Topology,
    targets: Array,
    indptr: Array,
    positions: Array,
    degrees: Array,
    probabilities: Array | None = None,
    *,
    with_edge_ids: bool = False,
    left_out: LeftOut | None = None,
) -> Block:
    """The global block of the edges at `positions`, which a kernel chose from the `degrees` of each target."""
    complete = len(positions) == int(degrees.sum())
    indices, weights = topology.at(positions)
    return Block(
        indptr=indptr,
        indices=indices,
        targets=targets,
        sources=None,
        num_sources=topology.num_nodes,
        target_rows=targets,
        edge_ids=positions if with_edge_ids else None,
        weights=weights,
        scale=None if complete else cast(degrees / lengths(indptr).clip(min=1), np.float32),
        probabilities=probabilities,
        left_out=left_out,
    )


def incoming(
    topology: Topology, targets: Array, fanout: int = -1, key: int = 0, *, with_edge_ids: bool = False
) -> Block:
    """The global block of up to `fanout` incoming edges (-1: all) of each of `targets`."""
    return chosen_block(
        topology, targets, *sample_rows(topology.indptr, targets, fanout, key), with_edge_ids=with_edge_ids
    )


def bare(nodes: Array) -> Block:
    """A block without edges, for a model that looks at no neighbour."""
    rows, indptr = arange(len(nodes), nodes), cast(full(len(nodes) + 1, 0, nodes), np.int64)
    return Block(
        indptr=indptr, indices=rows[:0], targets=nodes, sources=nodes, num_sources=len(nodes), target_rows=rows
    )


def whole(topology: Topology, *, with_edge_ids: bool = False) -> Block:
    """The whole graph as a block, without copying its edges."""
    nodes = arange(topology.num_nodes, topology.indptr)
    ids = arange(topology.num_edges, topology.indptr) if with_edge_ids else None
    return Block(**vars(topology), targets=nodes, sources=None, num_sources=len(nodes), target_rows=nodes, edge_ids=ids)


@dataclass(frozen=True, eq=False)
class Window:
    """The partitions of a streamed graph that are in memory, as a smaller graph. Its node i is the row `rows[i]`."""

    topology: Topology
    features: FeatureSource
    rows: np.ndarray
    first: int  # the nodes before this one are there only as neighbours
    whole_indptr: np.ndarray
    integer_features: RowSource | None = None  # of its nodes, if the graph has them
    edge_ids: np.ndarray | None = None  # each edge's position in the graph's topology, if the request was for that
    held_edges: object = None  # while this lives, the graph reads the features of those edges from memory

    def _whole_degrees(self, rows: np.ndarray) -> np.ndarray:
        return self.whole_indptr[rows + 1] - self.whole_indptr[rows]

    def share_of_edges(self) -> float:
        indptr, whole = self.topology.indptr, int(self._whole_degrees(self.rows[self.first :]).sum())
        return int(indptr[-1] - indptr[self.first]) / whole if whole else 1.0

    def with_graph_edge_ids(self, sample: "Sample") -> "Sample":
        """A sample that was drawn here, with the graph's ids for its edges. Its nodes stay the window's."""
        blocks = sample.blocks
        if (ids := self.edge_ids) is not None:
            blocks = tuple(
                one if one.edge_ids is None else replace(one, edge_ids=ids[one.edge_ids].astype(np.int64))
                for one in blocks
            )
        return replace(sample, blocks=blocks)

    def in_graph(self, block: Block) -> Block:
        """A block that was sampled here, with the graph's rows for its nodes. Its input rows stay as they are."""
        targets, probabilities = self.rows[block.targets], block.probabilities
        here = self.topology.degrees(block.targets)
        scale = (self._whole_degrees(targets).clip(min=1) / here.clip(min=1)).astype(np.float32)
        return replace(
            block,
            targets=targets,
            sources=self.rows if block.sources is None else self.rows[block.sources],
            scale=scale if block.scale is None else scale * block.scale,
            probabilities=None if probabilities is None else probabilities / np.repeat(scale, lengths(block.indptr)),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """A sampler's result: indices only. The input layer's block comes first.

    A model that takes a whole subgraph gets one square block, and one that needs no edges a `bare` one.
    """

    blocks: tuple[Block, ...]
    rows: Array | None = None  # the seeds among the last block's targets; None: all of them
    items: Sized | None = None  # the task's items that the seeds serve; None: the seeds themselves
    loss_weights: np.ndarray | None = None  # float32, for each seed
    is_subgraph: bool = False
    window: Window | None = None  # if the blocks hold its nodes, and not the graph's

    @property
    def seeds(self) -> Array:
        targets = self.blocks[-1].targets
        seeds = targets if self.rows is None else take(targets, self.rows)
        return seeds if self.window is None else self.window.rows[seeds]

    def share(self, number: int, count: int) -> "Sample":
        """One of `count` runs of the seeds, with just the rows that they need, so that their outputs are the same.

        How far a subgraph's model looks is not known, so each share keeps all of that.
        """
        if count == 1:
            return self
        every = arange(len(self.blocks[-1].targets), self.blocks[-1].targets) if self.rows is None else self.rows
        run = slice(len(every) * number // count, len(every) * (number + 1) // count)
        rows, weights = every[run], None if self.loss_weights is None else self.loss_weights[run]
        if self.is_subgraph:
            return replace(self, rows=rows, loss_weights=weights)
        blocks: list[Block] = []
        for block in reversed(self.blocks):
            blocks.insert(0, block.narrowed(rows))
            if len(blocks) < len(self.blocks) or block.sources is not None:
                blocks[0], rows = blocks[0].local()
        return Sample(blocks=tuple(blocks), loss_weights=weights, window=self.window)
