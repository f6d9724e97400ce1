"""Graphs, batches, the read interfaces for topology and features, and the stored format."""
