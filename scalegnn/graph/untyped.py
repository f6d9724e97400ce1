"""A typed graph as a plain one, for a model that knows no types. It is what PyG's `to_homogeneous` gives."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.kernels.index_ops import Array, joined, nonzero, order_of
from scalegnn.kernels.sample import take


@dataclass(frozen=True, eq=False)
class JoinedFeatures:
    """Tables of one width, one below another. Nothing is copied."""

    parts: tuple[FeatureSource, ...]
    format = "fp32"

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def starts(self) -> list[int]:
        return list(accumulate((part.shape[0] for part in self.parts), initial=0))

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {f"{name} {k}": array for k, part in enumerate(self.parts) for name, array in part.arrays.items()}

    def split(self, ids: Array) -> tuple[list[Array], Array]:
        """Each part's own ids, and where each of `ids` lies once their rows are joined."""
        places = [nonzero((ids >= start) & (ids < stop)) for start, stop in pairwise(self.starts)]
        return [take(ids, own) - start for own, start in zip(places, self.starts, strict=False)], order_of(
            joined(places)
        )

    def read(self, ids: np.ndarray) -> np.ndarray:
        own, order = self.split(ids)
        return joined([part.read(some) for part, some in zip(self.parts, own, strict=True)])[order]

    def rows(self, ids: np.ndarray) -> ArrayFeatures:
        return ArrayFeatures(self.read(ids))


def untyped(graph: GraphData) -> GraphData | None:
    """Its relations become `edge_type`. None unless all types have features of one width."""
    assert graph.schema is not None
    parts = tuple(graph.node_sets[name].features for name in graph.schema.by_row)
    if len({part.shape[1] for part in parts}) > 1:
        return None
    graph.verify("A model without types")
    return GraphData.of(graph.topology, JoinedFeatures(parts), name=graph.name, edge_types=graph.edges.types)
