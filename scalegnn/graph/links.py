"""The pairs of nodes that a link task trains and is scored on. They lie beside the topology, and never in it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.ids import check_ids
from scalegnn.graph.schema import Relation
from scalegnn.graph.sets import Section
from scalegnn.graph.splits import PARTS

SECTION = "links"
_ARRAYS = ("ends", "values", "negatives")


@dataclass(frozen=True, eq=False)
class Pairs:
    """One split. Each end is a node's id within its own type, so no order of the rows changes it."""

    ends: np.ndarray  # [pairs, 2]: a source and a target
    values: np.ndarray | None = None  # float32 [pairs]: ratings; or 1 for a link and 0 for a pair that is none
    negatives: np.ndarray | None = None  # [pairs, K]: for each pair, the other targets that it is ranked against

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name in _ARRAYS if (array := getattr(self, name)) is not None}

    @cached_property
    def has_negatives(self) -> bool:
        """Whether any has the value 0. That says nothing of ratings."""
        return self.values is not None and not self.values.all()

    def only(self, which: np.ndarray) -> "Pairs":
        """Those that a mask or some positions select."""
        return Pairs(**{name: array[which] for name, array in self.arrays.items()})


NO_PAIRS = Pairs(np.empty((0, 2), np.int32))


@dataclass(frozen=True, eq=False, kw_only=True)
class Links:
    """What makes a graph one for link prediction. Its topology then holds no validation or test edge."""

    splits: Mapping[str, Pairs]  # "train", "valid" and "test"
    relation: Relation | None = None  # the one that is predicted, in a typed graph
    reverses: tuple[Relation, ...] = ()  # those that hold its edges turned around
    is_symmetric: bool = False  # a pair and its reverse are the same link
    is_rated: bool = False  # the values are numbers to predict
    metric: str | None = None  # the one that the data set's protocol names
    # If the last targets are known only from held-out edges, the number of the others. Training draws only those.
    trained_targets: int | None = None

    def true_ends(self, split: str) -> np.ndarray:
        """The ends of a split's pairs, without those that are given as negatives."""
        pairs = self.splits[split]
        return pairs.ends if self.is_rated or not pairs.has_negatives else pairs.ends[pairs.values != 0]

    def as_section(self) -> Section:
        """docs/formats.md specifies it. It is the same before and after JSON."""
        about = {
            "relation": self.relation and list(self.relation),
            "reverses": list(map(list, self.reverses)),
            "is_symmetric": self.is_symmetric,
            "is_rated": self.is_rated,
            "metric": self.metric,
            "trained_targets": self.trained_targets,
        }
        return Section(
            about, {f"{part}_{name}": one for part in PARTS for name, one in self.splits[part].arrays.items()}
        )

    @classmethod
    def from_section(cls, section: Section, relations: tuple[Relation, ...], where: str) -> "Links":
        """This reads no array. `relations` are the graph's."""
        about = section.about
        try:
            splits = {part: Pairs(*(section.arrays.get(f"{part}_{name}") for name in _ARRAYS)) for part in PARTS}  # type: ignore[arg-type]
            for pairs in splits.values():
                _check_shapes(pairs, is_rated=bool(about["is_rated"]))
            return cls(
                splits=splits,
                relation=relations[relations.index(tuple(about["relation"]))] if relations else None,
                reverses=tuple(relations[relations.index(tuple(one))] for one in about["reverses"]),
                is_symmetric=bool(about["is_symmetric"]),
                is_rated=bool(about["is_rated"]),
                metric=about["metric"] and str(about["metric"]),
                trained_targets=about["trained_targets"] and int(about["trained_targets"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"{where}: its links are damaged ({error!r}). Import or copy the graph again.") from error

    def check(self, num_sources: int, num_targets: int, where: str) -> None:
        """Make sure that no kernel can be led out of bounds."""
        for pairs in self.splits.values():
            check_ids(pairs.ends[:, 0], num_sources, where)
            check_ids(pairs.ends[:, 1], num_targets, where)
            if pairs.negatives is not None:
                check_ids(pairs.negatives, num_targets, where)
        if self.trained_targets is not None:
            check_ids(np.array([self.trained_targets - 1]), num_targets, where)
        if self.is_symmetric and num_sources != num_targets:
            raise DataError(f"{where}: links between two types of node cannot be symmetric. Import the graph again.")


def _check_shapes(pairs: Pairs, *, is_rated: bool) -> None:
    ends, values, negatives = pairs.ends, pairs.values, pairs.negatives
    if ends.shape[1:] != (2,) or ends.dtype.kind != "i":
        raise ValueError("a pair has no two ends")
    if (is_rated and len(ends)) if values is None else (values.shape, values.dtype) != ((len(ends),), np.float32):
        raise ValueError("the values do not fit the pairs")
    if negatives is not None and (negatives.ndim, len(negatives), negatives.dtype.kind) != (2, len(ends), "i"):
        raise ValueError("the negatives do not fit the pairs")
