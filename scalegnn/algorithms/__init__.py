"""Running models on blocks, and the models that PyG lacks."""

from scalegnn.algorithms.modules import SIGN, LightGCN, ResidualGNN

__all__ = ["SIGN", "LightGCN", "ResidualGNN"]
