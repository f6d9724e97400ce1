"""Graphs from names, files, PyG objects and users' own tables."""

from scalegnn.datasets.own import from_tables

__all__ = ["from_tables"]
