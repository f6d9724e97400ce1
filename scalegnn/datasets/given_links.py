"""Pairs as users give them: PyG's `edge_label_index` and RandomLinkSplit, or a dict of splits such as ogb's."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from scalegnn.datasets.annotation import is_index
from scalegnn.datasets.link_graphs import GivenPairs, predicted_relation
from scalegnn.datasets.link_splits import are_ratings
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.ids import as_array, check_ids
from scalegnn.graph.link_edges import LinkEdges
from scalegnn.graph.links import Pairs
from scalegnn.graph.schema import Relation
from scalegnn.graph.splits import KEYS, PARTS
from scalegnn.kernels.csr import index_dtype

if TYPE_CHECKING:
    from torch_geometric.data import Data, HeteroData

_OF_PAIRS = [f"{kind}edge_label{index}" for kind in ("", "pos_", "neg_") for index in ("", "_index")]


def checked_ends(pairs: object, counts: tuple[int, int], where: str) -> np.ndarray:
    """[P, 2] ids within their types, from PyG's [2, P]. `counts` are those of the sources and of the targets."""
    array = as_array(pairs)
    if array.ndim != 2 or len(array) != 2:
        raise DataError(f"{where}: pairs must have the shape [2, pairs], not {list(array.shape)}.")
    sides = zip(array, counts, ("sources", "targets"), strict=True)
    ends = [check_ids(ids, count, f"{where}, among the {name}") for ids, count, name in sides]
    return np.stack(ends, axis=1).astype(index_dtype(max(counts)))


def _checked_values(values: object, count: int, where: str) -> np.ndarray:
    array = as_array(values)
    if array.dtype.kind not in "biuf" or array.shape not in ((count,), (count, 1)):
        raise DataError(
            f"{where} must hold one number for each of {count} pairs, not {array.dtype} {list(array.shape)}."
        )
    if not (is_finite := np.isfinite(array := array.reshape(-1).astype(np.float32))).all():
        raise DataError(f"{where}: pair {is_finite.argmin()} has the value {array[is_finite.argmin()]}.")
    return array


def _with_negatives(pairs: Pairs, negatives: np.ndarray) -> Pairs:
    values = np.ones(len(pairs), np.float32) if pairs.values is None else pairs.values
    return Pairs(np.concatenate([pairs.ends, negatives]), np.r_[values, np.zeros(len(negatives), np.float32)])


def _listed_pairs(store: Mapping[str, object], edges: LinkEdges, where: str) -> Pairs | None:
    """Those of a Data, or of one relation of a HeteroData. `edge_label` without an index belongs to `edge_index`."""
    prefix = "pos_" if "pos_edge_label_index" in store else ""
    index, label = f"{prefix}edge_label_index", f"{prefix}edge_label"
    if index not in store and (label not in store or (index := "edge_index") not in store):
        return None
    ends = checked_ends(store[index], edges.counts, f"{where}.{index}")
    pairs = Pairs(ends, _checked_values(store[label], len(ends), f"{where}.{label}") if label in store else None)
    if "neg_edge_label_index" not in store:
        return pairs
    return _with_negatives(
        pairs, checked_ends(store["neg_edge_label_index"], edges.counts, f"{where}.neg_edge_label_index")
    )


def is_link_split(source: object) -> bool:
    """Whether it is what RandomLinkSplit returns."""
    return isinstance(source, tuple | list) and len(source) == 3 and all(hasattr(one, "edge_stores") for one in source)


def is_pyg(source: object) -> bool:
    """Whether it is one of PyG's graphs, a dataset of them, or three of them. This does not import PyG."""
    return is_link_split(source) or hasattr(source, "edge_stores") or hasattr(source, "processed_file_names")


def _store_of(data: "Data | HeteroData", relation: Relation | None) -> dict[str, object]:
    if relation is not None and relation not in data.edge_types:
        raise DataError(f"The validation or test data lack the relation {relation}.")
    return (data if relation is None else data[relation]).to_dict()


def _messages_of(data: "Data | HeteroData", time: str | int | None) -> GraphData:
    """Its graph, without what belongs to another task, and without the edges that are labelled as no link."""
    from scalegnn.datasets.pyg import from_pyg

    data = copy.copy(data)
    for store in data.edge_stores:
        if "edge_label" in store and "edge_label_index" not in store and "edge_index" in store:
            values = _checked_values(store["edge_label"], store.num_edges, "edge_label")
            if not are_ratings(values):
                for key in store.edge_attrs():
                    store[key] = store[key][:, values > 0] if key == "edge_index" else store[key][values > 0]
    for store in data.stores:
        for key in {"y", time, *_OF_PAIRS, *KEYS}.intersection(store.keys()):
            del store[key]
    return from_pyg(data, task=None, keep_split=False)


def from_pyg_links(
    source: object, target: object, time: str | int | None
) -> tuple[GraphData, Relation | None, GivenPairs | None]:
    """From a Data, a HeteroData or a dataset of one; or from RandomLinkSplit's three, whose first has the edges."""
    from torch_geometric.data import Dataset

    if isinstance(source, Dataset) and len(source) != 1:
        raise DataError(f"{type(source).__name__} holds {len(source)} graphs. Pass one, or join them with PyG's Batch.")
    every = list(source) if isinstance(source, tuple | list | Dataset) else [source]
    graph = _messages_of(every[0], time)
    if target is None and graph.schema is not None:
        labelled = [one for one in graph.schema.relations if set(_OF_PAIRS) & _store_of(every[0], one).keys()]
        labelled = [one for one in labelled if not one[1].startswith("rev_")]
        target = labelled[0] if len(labelled) == 1 else None
    edges = LinkEdges(graph, relation := predicted_relation(graph, target))
    stores, where = (
        [_store_of(data, relation) for data in every],
        f"{graph.name}[{relation}]" if relation else graph.name,
    )
    listed = [_listed_pairs(store, edges, where) for store in stores]
    if len(every) == 1:
        return graph, relation, _to_split(listed[0], stores[0], edges, time, where)
    if time is not None or None in listed:
        problem = "Leave out `time`" if time else "Each needs an `edge_label_index`"
        raise OptionError(f"Three Data objects are taken for training, validation and test. {problem}.")
    splits = {part: pairs for part, pairs in zip(PARTS, listed, strict=True) if pairs is not None}
    return graph, relation, replace(GivenPairs.of_splits(splits), are_held_out=True)


def _to_split(
    pairs: Pairs | None, store: Mapping[str, object], edges: LinkEdges, time: str | int | None, where: str
) -> GivenPairs | None:
    if time is None:
        return None if pairs is None else GivenPairs(pairs=pairs)
    if not isinstance(time, str) or time not in store:
        raise OptionError(f"{where} has no attribute {time!r} to split by. It has {', '.join(store)}.")
    pairs = (
        Pairs(checked_ends(store.get("edge_index"), edges.counts, f"{where}.edge_index")) if pairs is None else pairs
    )
    times = as_array(store[time])
    if times.dtype.kind not in "iufM" or times.shape not in ((len(pairs),), (len(pairs), 1)) or (times != times).any():
        raise DataError(f"{where}.{time} must hold a time for each of the {len(pairs)} pairs.")
    return GivenPairs(pairs=pairs, times=times.reshape(-1))


def pairs_of_split(given: object, counts: tuple[int, int], where: str) -> Pairs:
    """[2, P]; or a dict as ogb has it, with "edge" and "edge_neg" as [P, 2], or with "source_node" and its fellows."""
    if not isinstance(given, Mapping):
        return Pairs(checked_ends(given, counts, where))
    if "edge" in given:
        pairs = Pairs(checked_ends(as_array(given["edge"]).T, counts, where))
        if "edge_neg" in given:
            return _with_negatives(pairs, checked_ends(as_array(given["edge_neg"]).T, counts, f"{where}, edge_neg"))
        return pairs
    if not {"source_node", "target_node"} <= given.keys():
        raise DataError(f"{where} has neither `edge` nor `source_node` and `target_node`, but {list(given)}.")
    ends = checked_ends(np.stack([as_array(given[key]) for key in ("source_node", "target_node")]), counts, where)
    if "target_node_neg" not in given:
        return Pairs(ends)
    negatives = check_ids(as_array(given["target_node_neg"]), counts[1], f"{where}, target_node_neg")
    if negatives.ndim != 2 or len(negatives) != len(ends):
        raise DataError(f"{where}: target_node_neg must have a row for each of the {len(ends)} pairs.")
    return Pairs(ends, negatives=negatives.astype(ends.dtype))


def chosen_split(edges: LinkEdges, given: GivenPairs | None, split: object) -> tuple[GivenPairs | None, int]:
    """The pairs, and the seed of any draw. The user's `split` is that seed, or a dict of pairs."""
    if split is None or is_index(split):
        return given, int(split or 0)  # type: ignore[call-overload]
    if not isinstance(split, Mapping):
        raise OptionError(
            f"A split of links is a dict of pairs, the seed of a draw, or a column of a table of edges, not {split!r}."
        )
    if given is not None:
        raise OptionError(f"{edges.graph.name} has pairs or times of its own. Leave those out, or leave out `split`.")
    return _from_split(split, edges), 0


def _from_split(split: Mapping[str, object], edges: LinkEdges) -> GivenPairs:
    if not split or not set(split) <= set(KEYS):
        raise OptionError(f"A split needs the keys train, valid and test, not {list(split)}.")
    splits = {KEYS[key]: pairs_of_split(given, edges.counts, f"split[{key!r}]") for key, given in split.items()}
    if any(pairs.negatives is not None for pairs in splits.values()):
        raise OptionError("A split with negatives for each link is read only from OGB's files. Load it by its name.")
    return GivenPairs.of_splits(splits)
