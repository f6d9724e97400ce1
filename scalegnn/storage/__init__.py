"""Graphs that lie elsewhere: object stores, Redis and PyG's remote back ends, and the caches in front of them."""
