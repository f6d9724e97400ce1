"""Checks and timings for a machine with a GPU. They need no network, and no package that PyG's users lack."""
