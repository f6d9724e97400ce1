"""Sparse matrices over blocks, and aggregation with autograd."""
