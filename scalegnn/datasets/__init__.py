"""Graphs from names, files, PyG objects and users' own tables."""

from scalegnn.datasets.table_import import from_tables

__all__ = ["from_tables"]
