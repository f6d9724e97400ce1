"""The negatives of the drop-in LinkNeighborLoader."""

import copy

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from scalegnn.errors import OptionError
from scalegnn.graph.ids import as_array
from scalegnn.sampling.loader_edges import draw_between
from scalegnn.sampling.loader_threads import new_key


class Negatives(NegativeSampling):
    """PyG's settings, with draws that can come from a key. They are made ahead on a thread, where torch's generator
    would be shared with the model's dropout, and no seed would fix either.
    """

    def __init__(self, settings: NegativeSampling, num_sources: int, num_targets: int) -> None:
        super().__init__(settings.mode, settings.amount, settings.src_weight, settings.dst_weight)
        self._sums = {"dst": _weight_sums("dst_weight", self.dst_weight, num_targets)}
        self._sums["src"] = _weight_sums("src_weight", self.src_weight, num_sources) if self.is_binary() else None
        self._random: np.random.Generator | None = None

    def drawing_from(self, key: int) -> "Negatives":
        keyed = copy.copy(self)
        keyed._random = np.random.default_rng(key)
        return keyed

    def sample(self, num_samples: int, endpoint: str, num_nodes: int) -> Tensor:
        random = self._random or np.random.default_rng(new_key())
        if (sums := self._sums[endpoint]) is None:
            return torch.from_numpy(random.integers(num_nodes, size=num_samples))
        firsts = np.zeros(num_samples, np.int64)
        return torch.from_numpy(draw_between(sums, firsts, firsts + num_nodes, random))


def negatives_for(given: object, ratio: float | None, num_sources: int, num_targets: int) -> Negatives | None:
    """From a loader's `neg_sampling` and `neg_sampling_ratio`. As in PyG, the ratio wins."""
    try:
        settings = NegativeSampling("binary", ratio) if ratio else NegativeSampling.cast(given)
    except (TypeError, ValueError) as error:
        raise OptionError(
            f"neg_sampling is 'binary', 'triplet', a NegativeSampling or a dict of its arguments. {error}"
        ) from error
    if settings is not None and type(settings).sample not in (NegativeSampling.sample, Negatives.sample):
        raise OptionError("A NegativeSampling with a `sample` of its own needs PyG's loader. Here, give it weights.")
    return None if settings is None else Negatives(settings, num_sources, num_targets)


def _weight_sums(name: str, given: Tensor | None, count: int) -> np.ndarray | None:
    if given is None:
        return None
    weights = as_array(given).astype(np.float64).ravel()
    if len(weights) != count or not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise OptionError(f"{name} must have a finite weight of 0 or more for each of {count} nodes, and not all 0.")
    return np.concatenate([[0], weights.cumsum()])
