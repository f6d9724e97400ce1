"""A graph as the planner sees it: a few counts, and the spread of its degrees."""

from statistics import NormalDist

import numpy as np

from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures
from scalegnn.graph.labels import Labels
from scalegnn.graph.link_edges import LinkEdges
from scalegnn.graph.topology import Topology
from scalegnn.hardware.features import row_bytes
from scalegnn.options import CountOptions
from scalegnn.sampling.estimates import Counts

_BINS, _MOST_SORTED = 1024, 1 << 20
# With only counts, degrees are taken as log-normal with the spread of ogbn-products: mean 50.5, median 26.
_SPREAD = 1.15
_VALUE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1}


def counts_of(graph: GraphData) -> Counts:
    topology, (splits, seeds) = graph.topology, _splits_and_seeds(graph)
    return Counts(
        nodes=graph.num_nodes,
        edges=graph.num_edges,
        splits=splits,
        edge_bytes=sum(array.nbytes for array in topology.arrays.values()),
        feature_bytes=sum(one.nbytes for nodes in graph.node_sets.values() for one in nodes.features.arrays.values()),
        row_bytes=row_bytes(graph.features),
        degrees=_binned(topology.degrees(np.arange(0, graph.num_nodes, 1 + graph.num_nodes // _MOST_SORTED))),
        seed_degrees=_binned(topology.degrees(seeds)),
    )


def _splits_and_seeds(graph: GraphData) -> tuple[dict[str, int], np.ndarray]:
    """The training items, and the nodes that scoring each other split computes; and a sample of training's seeds."""
    if (links := graph.links) is None:
        split, train = graph.splits[0], graph.splits[0]["train"]
        return {part: len(ids) for part, ids in split.items()}, train[:: 1 + len(train) // _MOST_SORTED]
    edges, train = LinkEdges.of(graph), links.splits["train"].ends
    scored = {part: len(edges.rows) if len(pairs) else 0 for part, pairs in links.splits.items()}
    sources, targets = train[:: 1 + 2 * len(train) // _MOST_SORTED].T
    return scored | {"train": len(train)}, np.r_[edges.source_rows(sources), edges.target_rows(targets)]


def _binned(degrees: np.ndarray) -> np.ndarray:
    return np.array([part.mean() for part in np.array_split(np.sort(degrees), min(_BINS, len(degrees)))])


def imagined(given: CountOptions, feature_format: str | None) -> tuple[GraphData, Counts]:
    """A tiny graph with the right widths, to build a model for, and the counts that it stands for."""
    nodes, edges, features = given.nodes, given.edges, given.features
    if nodes is None or edges is None or features is None:
        raise OptionError("A plan needs a graph, or all of its nodes, edges and features as counts.")
    if (feature_format or "fp32") not in _VALUE_BYTES:
        raise OptionError("Counts do not tell how sparse the features are. Give the graph, or a dense format.")
    train = given.train_nodes or max(1, round(0.6 * nodes))
    if edges > nodes**2:
        raise OptionError(f"{nodes} nodes cannot have {edges} distinct edges. Check both counts.")
    if train > nodes:
        raise OptionError(f"There cannot be {train} training nodes among {nodes}.")
    degrees = np.exp([_SPREAD * NormalDist().inv_cdf((k + 0.5) / _BINS) for k in range(_BINS)])
    degrees *= edges / nodes / degrees.mean()
    valid, row = min((nodes - train) // 2, train // 3), features * _VALUE_BYTES[feature_format or "fp32"]
    counts = Counts(
        nodes=nodes,
        edges=edges,
        splits={"train": train, "valid": valid, "test": nodes - train - valid},
        edge_bytes=8 * nodes + (4 if nodes < 2**31 else 8) * edges,
        feature_bytes=nodes * row,
        row_bytes=row,
        degrees=degrees,
        seed_degrees=degrees,
    )
    ids = np.arange(3)
    graph = GraphData.of(
        Topology(np.arange(4), np.roll(ids, 1).astype(np.int32)),
        ArrayFeatures(np.ones((3, features), np.float32)),
        Labels(ids % 2, "multiclass", given.classes or 10),
        [{"train": ids[:1], "valid": ids[1:2], "test": ids[2:]}],
        name="the graph",
    )
    return graph, counts
