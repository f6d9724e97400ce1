"""Data-parallel training: one process a GPU or share of cores, started by torchrun or by `launch`."""

from scalegnn.distributed.launcher import launch
from scalegnn.ranks import rank, world_size

__all__ = ["launch", "rank", "world_size"]
