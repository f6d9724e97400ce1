"""The Input: what gives a program's first operation its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Protocol

import numpy as np

from scalegnn.graph.data import GraphData
from scalegnn.graph.derived import derived_matrix
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.kernels import products
from scalegnn.progress import Progress
from scalegnn.sparse.propagation import Propagation

# Part of the cache's key: raise it when a result changes.
_REVISION = 1


class Input(Protocol):
    """One or more tables, each with a row for every node."""

    @property
    def hops(self) -> Sequence[int]:
        """How often each table's features are propagated. Asking costs nothing."""

    @property
    def tables(self) -> tuple[FeatureSource, ...]:
        """The first call may have to compute them."""


@dataclass(frozen=True, eq=False)
class StoredFeatures:
    """Tables that exist already: usually one, the graph's features."""

    tables: tuple[FeatureSource, ...]

    @property
    def hops(self) -> Sequence[int]:
        return (0,) * len(self.tables)


@dataclass(frozen=True, eq=False, kw_only=True)
class PropagatedFeatures:
    """P^k X for each k of `hops`, computed once and cached. A layer that reads them needs no edges."""

    graph: GraphData
    hops: Sequence[int]
    kind: object  # tells this P from all others on the same graph
    propagation: Callable[[], Propagation]
    quiet: bool

    @cached_property
    def tables(self) -> tuple[FeatureSource, ...]:
        graph, found = self.graph, [self.graph.features]
        fingerprint, propagation = cache(graph.fingerprint), cache(self.propagation)

        def fill(out: np.ndarray) -> None:
            with Progress(f"Propagating, hop {len(found)}", len(out), unit="node", show=not self.quiet) as progress:
                for nodes, rows in propagation().times(found[-1]):
                    products.scatter(rows, nodes, out)
                    progress.advance(len(nodes))

        for hop in range(1, max(self.hops) + 1):
            identity = partial(lambda hop: (_REVISION, fingerprint(), self.kind, hop), hop)
            shape = graph.num_nodes, graph.num_features
            matrix = derived_matrix(f"Propagating hop {hop}", identity, shape, fill, quiet=self.quiet)
            found.append(ArrayFeatures(matrix))
        return tuple(found[hop] for hop in self.hops)
