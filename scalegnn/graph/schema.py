"""The types of a typed graph, and which of its rows each node type has."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from scalegnn.checks import unknown
from scalegnn.errors import OptionError, RelationError

# As in PyG: the type of the edges' sources, their name, and the type of their targets.
Relation = tuple[str, str, str]


def edge_type_dtype(relations: int) -> np.dtype:
    return np.dtype(np.uint8 if relations <= 256 else np.int32)


@dataclass(frozen=True, eq=False, kw_only=True)
class Schema:
    """A typed graph has one topology over all of its nodes, which are numbered one type after another.

    With 3 papers to be classified and 2 authors, rows 0 to 2 are the papers and rows 3 and 4 the authors. The `target`
    type always comes first, so its labels and splits need no translation. The edges into each node lie in the order of
    `relations`, and `EdgeSet.types` has each edge's place in that tuple.
    """

    counts: Mapping[str, int]  # each type's nodes, in the user's order of the types
    relations: tuple[Relation, ...]
    target: str
    weighted: frozenset[Relation] = frozenset()  # if the topology has weights, those of all other relations are 1
    turned: int = 0  # so many of the last relations are not the user's, but the first ones turned around

    @cached_property
    def by_row(self) -> tuple[str, ...]:
        """The node types in the order of their rows."""
        return self.target, *(name for name in self.counts if name != self.target)

    @cached_property
    def bounds(self) -> tuple[int, ...]:
        """The first row of each of `by_row`, and then the number of all rows."""
        return tuple(accumulate((self.counts[name] for name in self.by_row), initial=0))

    def rows(self, node_type: str) -> range:
        if node_type not in self.counts:
            raise unknown("node type", node_type, self.counts)
        place = self.by_row.index(node_type)
        return range(self.bounds[place], self.bounds[place + 1])

    def into(self, node_type: str) -> list[int]:
        """The numbers of the relations that end in this type."""
        return [number for number, relation in enumerate(self.relations) if relation[2] == node_type]

    def as_given(self, number: int) -> int:
        """The user's relation that this one is, or is turned from."""
        return number % (len(self.relations) - self.turned)

    def number_of(self, relation: object) -> int:
        """A relation is given whole, as "source__name__target", or by its name if no other has that."""
        given = tuple(relation) if isinstance(relation, list) else relation
        found = [number for number, one in enumerate(self.relations) if given in (one, one[1], "__".join(one))]
        if not found:
            raise RelationError(f"There is no relation {relation!r}. There are {', '.join(map(str, self.relations))}.")
        if len(found) > 1:
            raise OptionError(f"Several relations are called {relation!r}. Name one, as in {self.relations[found[0]]}.")
        return found[0]

    @property
    def edge_type_dtype(self) -> np.dtype:
        return edge_type_dtype(len(self.relations))

    def edge_types(self, node_type: str, degrees: Mapping[Relation, np.ndarray]) -> np.ndarray:
        """`EdgeSet.types` for a run of one type's nodes, from how many edges of each relation end at each."""
        numbers = np.array(self.into(node_type), self.edge_type_dtype)
        if not len(numbers):
            return numbers
        counts = np.stack([degrees[self.relations[number]] for number in numbers], axis=1)
        return np.tile(numbers, len(counts)).repeat(counts.reshape(-1))
