"""Making a graph one for link prediction: its held-out edges leave the topology, and become pairs beside it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from scalegnn.datasets.link_splits import TRAIN, Splitter, are_ratings, joined
from scalegnn.errors import DataError, OptionError, RelationError
from scalegnn.graph.arrays import checksums, scratch_array
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import EdgeFeatures, RowSource, held_dtype
from scalegnn.graph.features import ArrayFeatures
from scalegnn.graph.link_edges import LinkEdges, is_among, pair_keys
from scalegnn.graph.links import NO_PAIRS, SECTION, Links, Pairs
from scalegnn.graph.schema import Relation
from scalegnn.graph.sets import EdgeSet
from scalegnn.graph.splits import PARTS
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import index_dtype
from scalegnn.kernels.draws import uniforms
from scalegnn.kernels.priority import repeated_entries
from scalegnn.options import LINK, SourceOptions, changed
from scalegnn.progress import say, warn

_CHUNK_EDGES = 1 << 22


@dataclass(frozen=True, kw_only=True)
class GivenPairs:
    """What a source says of its links, beside its edges."""

    pairs: Pairs
    parts: np.ndarray | None = None  # each one's split, if the user chose
    times: np.ndarray | None = None  # or else what orders them; without either, the split is drawn
    are_held_out: bool = False  # the user has taken the held-out ones from the graph already

    @classmethod
    def of_splits(cls, splits: Mapping[str, Pairs]) -> "GivenPairs":
        pairs, parts = joined(splits)
        return cls(pairs=pairs, parts=parts)

    def checksums(self) -> list[list[str] | None]:
        arrays = self.pairs.ends, self.pairs.values, self.parts, self.times
        return [None if array is None else checksums(np.ascontiguousarray(array)) for array in arrays]


def without_link_options(options: SourceOptions) -> SourceOptions:
    return replace(options, task=None, split=None, target=None, time=None, holdout=None)


def check_link_options(options: SourceOptions) -> None:
    if options.task != LINK and (unused := changed(options).keys() & {"time", "holdout"}):
        raise OptionError(f"`{unused.pop()}` goes with task='link', or --task link.")


def lacks_validation(graph: GraphData) -> bool:
    return graph.links is not None and not len(graph.links.splits["valid"])


def check_already_split(graph: GraphData, options: SourceOptions) -> None:
    assert graph.links is not None
    if options.task not in (None, LINK):
        raise OptionError(f"{graph.name} is a graph for link prediction, and has no labels for a {options.task} task.")
    unused = changed(options).keys() & {"time", "holdout", *(() if options.split in (0, "0") else ["split"])}
    if options.target is not None and predicted_relation(graph, options.target) != graph.links.relation:
        unused.add("target")
    if unused:
        raise OptionError(
            f"The links of {graph.name} are split already, so `{unused.pop()}` does not apply. For another split, "
            "start again from the whole graph."
        )


def predicted_relation(graph: GraphData, target: object) -> Relation | None:
    """The one that the user named, or the only one that is not another's reverse."""
    if (schema := graph.schema) is None:
        if target is not None:
            raise RelationError(f"{graph.name} has one type of edge, so there is no `target` to choose. Leave it out.")
        return None
    if target is not None:
        return schema.relations[schema.number_of(target)]
    if not schema.relations:
        raise DataError(f"{graph.name} has no edges, and so no links to learn from.")
    first, *others = sorted(schema.relations, key=lambda relation: relation[1].startswith("rev_"))
    if set(others) - set(reverses_of(graph, first)):
        raise OptionError(f"{graph.name} has several relations. Name the one to predict, as in target={first}.")
    return first


def _digests(edges: LinkEdges) -> tuple[int, int]:
    """Of its pairs as a multiset, and of those turned around."""
    sums = [0, 0]
    for _, sources, targets in edges.chunks():
        for k, ends in enumerate(((sources, targets), (targets, sources))):
            sums[k] += int(uniforms(0, pair_keys(*ends, is_bipartite=True)).view(np.uint64).sum())
    return sums[0] % 2**64, sums[1] % 2**64


def reverses_of(graph: GraphData, relation: Relation | None) -> tuple[Relation, ...]:
    """The relations that are named as PyG names a reverse, or that hold exactly its edges turned around."""
    if relation is None or graph.schema is None:
        return ()
    found, turned = [], None
    for other in graph.schema.relations:
        if other == relation or (other[0], other[2]) != (relation[2], relation[0]):
            continue
        turned = _digests(LinkEdges(graph, relation))[1] if turned is None else turned
        is_named = f"rev_{relation[1]}" == other[1] or f"rev_{other[1]}" == relation[1]
        if is_named or (turned and _digests(LinkEdges(graph, other))[0] == turned):
            found.append(other)
    return tuple(found)


def with_links(
    graph: GraphData,
    relation: Relation | None,
    given: GivenPairs | None,
    holdout: tuple[float, float] | None,
    seed: int,
) -> GraphData:
    """Without `given` pairs, a seeded draw splits the relation's edges. Large results lie in unnamed files."""
    graph.verify("Splitting links")
    edges = LinkEdges(graph, relation, reverses_of(graph, relation))
    is_rated = given is not None and are_ratings(given.pairs.values)
    is_symmetric = not edges.is_bipartite and not is_rated and len(set(_digests(edges))) == 1
    splitter = Splitter(is_bipartite=edges.is_bipartite, is_rated=is_rated, holdout=holdout, seed=seed)
    if given is None:
        splits = _drawn_splits(edges, splitter, is_symmetric=is_symmetric)
        is_kept = _kept(edges, lambda keys: splitter.drawn(keys) != TRAIN)
    else:
        splits = _given_splits(edges, splitter, given, is_symmetric=is_symmetric)
        held_out = np.sort(np.concatenate([splitter.true_keys(splits[part]) for part in PARTS[1:]]))
        is_kept = _kept(edges, lambda keys: is_among(keys, held_out))
        if given.are_held_out and (count := len(is_kept) - np.count_nonzero(is_kept)):
            warn(f"{count:,} edges of the training data repeat or reverse a held-out edge, so they are left out.")
        if given.parts is not None and not (given.parts == TRAIN).any():  # then all other edges are for training
            rest = LinkEdges(replace(graph, edges=_only(graph, is_kept)), relation)
            splits["train"] = _drawn_splits(rest, replace(splitter, holdout=(0, 0)), is_symmetric=is_symmetric)["train"]
    links = Links(
        splits=splits, relation=relation, reverses=edges.reverses, is_symmetric=is_symmetric, is_rated=is_rated
    )
    if (earlier := graph.links) is not None:  # it only gains a validation split
        links = replace(earlier, splits=splits)
    check_trainable(links, graph.name)
    kept = replace(_only(graph, is_kept), sections={SECTION: links.as_section()})
    return replace(_without_node_task(graph), edges=kept)


def check_trainable(links: Links, where: str) -> None:
    if not len(links.true_ends("train")):
        raise DataError(f"{where}: no link between two nodes is left for training.")


def _given_splits(edges: LinkEdges, splitter: Splitter, given: GivenPairs, *, is_symmetric: bool) -> dict[str, Pairs]:
    pairs, name = given.pairs, edges.graph.name
    if given.parts is not None:
        return splitter.divided(pairs, splitter.completed(pairs, given.parts), warn)
    parts = splitter.drawn(splitter.keys(pairs.ends)) if given.times is None else splitter.by_time(given.times, name)
    return splitter.without_repeats(splitter.divided(pairs, parts, say), is_symmetric=is_symmetric)


def _drawn_splits(edges: LinkEdges, splitter: Splitter, *, is_symmetric: bool) -> dict[str, Pairs]:
    """Each link once. Of an edge and its reverse, a hash picks the one that stands for both."""
    graph, dtype = edges.graph, index_dtype(edges.graph.num_nodes)
    repeats = repeated_entries(graph.topology.indptr, graph.topology.indices) if graph.schema is None else None
    most = graph.num_edges // 2 if is_symmetric else graph.num_edges
    train, count = scratch_array(2 * most, dtype).reshape(most, 2), 0
    held_out = {part: [NO_PAIRS.ends] for part in PARTS[1:]}
    for positions, sources, targets in edges.chunks():
        keys = edges.keys(sources, targets)
        if repeats is None:  # another relation's edge between the same nodes is no repeat
            is_link = np.zeros(len(keys), bool)
            is_link[np.unique(pair_keys(sources, targets, is_bipartite=True), return_index=True)[1]] = True
        else:
            is_link = repeats[positions >> 3] >> (positions & 7) & 1 == 0
        if not edges.is_bipartite:
            is_link &= sources != targets
        if is_symmetric:
            is_link &= (sources < targets) == (uniforms(0, keys)[:, 0] < 0.5)
        pairs, parts = np.stack([sources[is_link], targets[is_link]], axis=1), splitter.drawn(keys[is_link])
        own = pairs[parts == TRAIN]
        train[count : count + len(own)], count = own, count + len(own)
        for part, found in held_out.items():
            found.append(pairs[parts == PARTS.index(part)].astype(dtype))
    return {"train": Pairs(train[:count])} | {part: Pairs(np.concatenate(found)) for part, found in held_out.items()}


def _kept(edges: LinkEdges, is_held_out: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """For each edge of the graph, whether it stays. `is_held_out` takes pairs' keys."""
    is_kept = scratch_array(edges.graph.num_edges, bool)
    is_kept[:] = True
    for relation in (edges.relation, *edges.reverses):
        for positions, *ends in LinkEdges(edges.graph, relation).chunks():
            sources, targets = ends if relation == edges.relation else ends[::-1]
            is_loop = (sources == targets) & (not edges.is_bipartite)
            is_kept[positions] = is_loop | ~is_held_out(edges.keys(sources, targets))
    return is_kept


def _picked(read: Callable[[np.ndarray], np.ndarray], is_kept: np.ndarray, dtype: np.dtype, width: int) -> np.ndarray:
    """[kept, width]: the rows that `read` gives for the positions that are kept."""
    out, filled = scratch_array(int(np.count_nonzero(is_kept)) * width, dtype).reshape(-1, width), 0
    step = max(1, _CHUNK_EDGES // width)
    for start in range(0, len(is_kept), step):
        positions = start + np.flatnonzero(is_kept[start : start + step])
        out[filled : filled + len(positions)] = read(positions).reshape(-1, width)
        filled += len(positions)
    return out


def _only(graph: GraphData, is_kept: np.ndarray) -> EdgeSet:
    def values(array: np.ndarray) -> np.ndarray:
        return _picked(array.take, is_kept, array.dtype, 1).reshape(-1)

    def rows(source: RowSource, which: np.ndarray) -> EdgeFeatures:
        return EdgeFeatures(_picked(source.read, which, held_dtype(source), source.shape[1]), is_flat=source.is_flat)

    edges, indptr, weights = graph.edges, graph.topology.indptr, graph.topology.weights
    gone = np.searchsorted(np.flatnonzero(~is_kept), indptr)
    relations = graph.schema.relations if graph.schema else ()
    return EdgeSet(
        Topology(indptr - gone, values(graph.topology.indices), None if weights is None else values(weights)),
        None if edges.features is None else rows(edges.features, is_kept),
        types=None if edges.types is None else values(edges.types),
        features_by_relation={
            relation: rows(source, is_kept[edges.types == relations.index(relation)])
            for relation, source in edges.features_by_relation.items()
        },
    )


def _without_node_task(graph: GraphData) -> GraphData:
    """Features that an import made from the graph's structure tell of the held-out edges too, so they go as well."""
    if graph.coarsening is not None:
        raise OptionError(f"{graph.name} is coarse, so its edges are no links between your nodes. Use its original.")
    for node_type, nodes in graph.node_sets.items():
        nodes = replace(nodes, labels=None, splits=[])
        if any(column.get("kind") == "structure" for column in (nodes.encoding or {}).get("columns") or ()):
            say(f"The features of {graph.name} were made from all its edges, so they are left out.")
            nothing, encoding = ArrayFeatures(np.empty((len(nodes), 0), np.float32)), nodes.encoding or {}
            nodes = replace(nodes, features=nothing, feature_checksums=None, encoding=encoding | {"columns": []})
        graph = graph.with_node_set(node_type, nodes)
    return graph
