"""Shrinking a graph, to train on the small one and use the model on the original."""

from scalegnn.coarsening.build import coarsen
from scalegnn.graph.coarse import Coarsening

__all__ = ["Coarsening", "coarsen"]
