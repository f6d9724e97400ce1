"""Samplers for the Trainer's `sampler=` argument, and loaders that take the place of PyG's."""

from scalegnn.sampling.cluster import Cluster, RandomNodes
from scalegnn.sampling.cluster_loader import ClusterData, ClusterLoader
from scalegnn.sampling.full import Full
from scalegnn.sampling.loaders import LinkNeighborLoader, NeighborLoader
from scalegnn.sampling.neighbor import Labor, Neighbor, Shadow
from scalegnn.sampling.reorder import reorder
from scalegnn.sampling.saint import Saint

__all__ = [
    "Cluster",
    "ClusterData",
    "ClusterLoader",
    "Full",
    "Labor",
    "LinkNeighborLoader",
    "Neighbor",
    "NeighborLoader",
    "RandomNodes",
    "Saint",
    "Shadow",
    "reorder",
]
