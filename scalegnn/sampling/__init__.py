"""Samplers: the Trainer's `sampler=` argument."""

from scalegnn.sampling.full import Full
from scalegnn.sampling.neighbor import Neighbor

__all__ = ["Full", "Neighbor"]
