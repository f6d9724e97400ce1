"""Running models on blocks, and the two models that PyG lacks."""

from scalegnn.algorithms.modules import SIGN, ResidualGNN

__all__ = ["SIGN", "ResidualGNN"]
