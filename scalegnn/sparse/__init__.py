"""Representations of a graph's edges, conversions among them, and aggregation with autograd."""

from scalegnn.sparse.conversion import convert
from scalegnn.sparse.footprint import footprint

__all__ = ["convert", "footprint"]
