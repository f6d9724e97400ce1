"""The relations of a stored graph: sorting their edges on the disk, and the schema's entry in the manifest."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scalegnn.files import JsonObject
from scalegnn.graph.arrays import Entry, map_array, write_arrays
from scalegnn.graph.edges import Direction, EdgeSorter
from scalegnn.graph.ids import check_ids
from scalegnn.graph.relations import reverse_of
from scalegnn.graph.schema import Relation, Schema
from scalegnn.graph.topology import Topology


def relation_prefix(number: int) -> str:
    return f"relation{number}-"


@dataclass(frozen=True, eq=False)
class RelationSorter:
    """Takes the edges of one relation as an EdgeSorter does. Each end counts within its own type."""

    relation: Relation
    forward: EdgeSorter
    backward: EdgeSorter | None = None

    def add(
        self,
        sources: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray | None,
        where: str,
        features: np.ndarray | None = None,
    ) -> None:
        counts = self.forward.num_sources, self.forward.num_nodes
        for ids, count, node_type in zip((sources, targets), counts, self.relation[::2], strict=True):
            check_ids(ids, count, f"{where}, among the nodes of type {node_type!r}")
        self.forward.add(sources, targets, weights, where, features)
        if self.backward is not None:
            self.backward.add(targets, sources, weights, where, features)


class RelationWriter:
    """Sorts one relation at a time into a matrix of its own in `scratch`. Edge features go straight to `folder`."""

    def __init__(self, schema: Schema, folder: Path, scratch: Path) -> None:
        self._schema, self._folder, self._scratch = schema, folder, scratch
        self.topologies: dict[Relation, Topology] = {}  # mapped
        self.features: dict[Relation, Entry] = {}

    @contextmanager
    def edges(
        self, relation: Relation, direction: Direction = "keep", *, with_reverse: bool = False, num_features: int = 0
    ) -> Iterator[RelationSorter]:
        """Yield a sorter to add edges to. `with_reverse` also makes them the edges of `reverse_of(relation)`."""
        counts, sorters = self._schema.counts, {}
        with ExitStack() as stack:
            for one in (relation, reverse_of(relation)) if with_reverse else (relation,):
                sorters[one] = EdgeSorter(
                    counts[one[2]],
                    direction,
                    weighted=one in self._schema.weighted,
                    num_features=num_features,
                    spill=self._scratch,
                    num_sources=counts[one[0]],
                )
                stack.enter_context(closing(sorters[one]))
            yield RelationSorter(relation, *sorters.values())
            for one, sorter in sorters.items():
                self._put_aside(one, sorter)

    def _put_aside(self, relation: Relation, sorter: EdgeSorter) -> None:
        prefix = relation_prefix(self._schema.relations.index(relation))
        written = write_arrays(self._scratch, sorter.rows(), prefix)
        if features := written.pop("edge_features", None):
            (self._scratch / features["file"]).rename(self._folder / features["file"])
            self.features[relation] = features
        arrays = {name: map_array(self._scratch, entry).array for name, entry in written.items()}
        self.topologies[relation] = Topology(**arrays)


def schema_entry(schema: Schema, edge_counts: Sequence[int], features: dict[Relation, JsonObject]) -> JsonObject:
    relations = [
        {
            "source": relation[0],
            "name": relation[1],
            "target": relation[2],
            "edges": count,
            "weighted": relation in schema.weighted,
            "features": features.get(relation),
        }
        for relation, count in zip(schema.relations, edge_counts, strict=True)
    ]
    return {"node_types": list(schema.counts), "target": schema.target, "relations": relations}


def read_schema(entry: JsonObject, node_sets: JsonObject) -> tuple[Schema, list[int]]:
    """The schema, and each relation's number of edges. A malformed entry raises as `check_entry` does."""
    counts = {name: node_sets[name]["features"]["shape"][0] for name in entry["node_types"]}
    relations = tuple((one["source"], one["name"], one["target"]) for one in entry["relations"])
    edge_counts = [one["edges"] for one in entry["relations"]]
    ends = {entry["target"], *(end for relation in relations for end in relation[::2])}
    if (
        not ends <= counts.keys() == node_sets.keys()
        or len(set(relations)) < len(relations)
        or not all(isinstance(relation[1], str) for relation in relations)
        or not all(type(count) is int and count >= 0 for count in (*counts.values(), *edge_counts))
    ):
        raise ValueError("the schema does not agree with the node sets")
    weighted = frozenset(
        relation for relation, one in zip(relations, entry["relations"], strict=True) if one["weighted"]
    )
    return Schema(counts=counts, relations=relations, target=entry["target"], weighted=weighted), edge_counts
