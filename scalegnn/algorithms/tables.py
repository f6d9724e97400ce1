"""Features that are propagated once, ahead of training. Their layer then needs no edges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np

from scalegnn.graph.data import GraphData
from scalegnn.graph.derived import derived_matrix
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.kernels import products
from scalegnn.progress import Progress
from scalegnn.sparse.propagation import Propagation

# Part of the cache's key: raise it when a result changes.
_REVISION = 1


@dataclass(eq=False)
class Tables:
    """P^k X for each k of `hops`, made on first use. `kind` tells this P from all others on the same graph."""

    graph: GraphData
    hops: Sequence[int]
    kind: object = None
    propagation: Callable[[], Propagation] | None = None
    quiet: bool = field(default=False, init=False)

    @cached_property
    def sources(self) -> tuple[FeatureSource, ...]:
        graph, found = self.graph, [self.graph.features]
        fingerprint = cache(graph.fingerprint)
        propagation = cache(lambda: self.propagation and self.propagation())

        def fill(out: np.ndarray) -> None:
            with Progress(f"Propagating, hop {len(found)}", len(out), unit="node", show=not self.quiet) as progress:
                for nodes, rows in propagation().times(found[-1]):  # type: ignore[union-attr]
                    products.scatter(rows, nodes, out)
                    progress.advance(len(nodes))

        for hop in range(1, max(self.hops) + 1):
            identity = partial(lambda hop: (_REVISION, fingerprint(), self.kind, hop), hop)
            shape = graph.num_nodes, graph.num_features
            matrix = derived_matrix(f"Propagating hop {hop}", identity, shape, fill, quiet=self.quiet)
            found.append(ArrayFeatures(matrix))
        return tuple(found[hop] for hop in self.hops)
