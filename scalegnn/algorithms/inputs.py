"""The Input: the tables that give a program its rows. Each has a row for every node of one type."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Protocol

import numpy as np

from scalegnn.graph.data import GraphData
from scalegnn.graph.derived import derived_matrix
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.graph.sets import NODES
from scalegnn.kernels import products
from scalegnn.progress import Progress
from scalegnn.sparse.propagation import Propagation

# Part of the cache's key: raise it when a result changes.
_REVISION = 1


class Table(Protocol):
    @property
    def hops(self) -> int:
        """How often the graph's features are propagated to make it. Asking costs nothing."""

    @property
    def width(self) -> int: ...

    @property
    def node_type(self) -> str: ...

    @property
    def source(self) -> FeatureSource:
        """The first call may have to compute it."""

    def __hash__(self) -> int: ...


Input = tuple[Table, ...]


@dataclass(frozen=True)
class StoredFeatures:
    """A table that exists already: usually the graph's features."""

    source: FeatureSource
    node_type: str = NODES
    hops = 0

    @property
    def width(self) -> int:
        return self.source.shape[1]


@dataclass(frozen=True, eq=False, kw_only=True)
class PropagatedFeatures:
    """P times another table, computed once and cached. A layer that reads it needs no edges."""

    graph: GraphData
    before: Table
    kind: Hashable  # tells this P from all others on the same graph
    propagation: Callable[[], Propagation]
    fingerprint: Callable[[], str]
    quiet: bool
    node_type = NODES

    @classmethod
    def after(
        cls, before: Table, graph: GraphData, kind: Hashable, propagation: Callable[[], Propagation], *, quiet: bool
    ) -> "PropagatedFeatures":
        """`before` is the graph's features, or those after earlier hops of the same kind."""
        shared = cache(propagation), cache(graph.fingerprint)
        if isinstance(before, PropagatedFeatures):
            shared = before.propagation, before.fingerprint  # type: ignore[assignment]
        return cls(graph=graph, before=before, kind=kind, propagation=shared[0], fingerprint=shared[1], quiet=quiet)

    @property
    def hops(self) -> int:
        return self.before.hops + 1

    @property
    def width(self) -> int:
        return self.graph.num_features

    def _fill(self, before: FeatureSource, out: np.ndarray) -> None:
        with Progress(f"Propagating, hop {self.hops}", len(out), unit="node", show=not self.quiet) as progress:
            for nodes, rows in self.propagation().times(before):
                products.scatter(rows, nodes, out)
                progress.advance(len(nodes))

    @cached_property
    def source(self) -> FeatureSource:
        def identity() -> object:
            return _REVISION, self.fingerprint(), self.kind, self.hops

        fill, shape = partial(self._fill, self.before.source), (self.graph.num_nodes, self.width)
        return ArrayFeatures(derived_matrix(f"Propagating hop {self.hops}", identity, shape, fill, quiet=self.quiet))
