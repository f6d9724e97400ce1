"""Regression targets in the units that a model learns best in, and its outputs back in the user's."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalegnn.graph.labels import Labels

# Targets whose standard deviation is in this range, and whose mean is within two of them, train well as they are.
_USUAL_DEVIATION = (0.25, 3.0)
_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class TargetScale:
    """A prediction is `output * scale + shift`, with one number of each for every target."""

    shift: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def standardising(cls, labels: Labels, nodes: np.ndarray) -> "TargetScale":
        """The mean and standard deviation of these nodes' targets. A constant target is only shifted."""
        step = max(1, _VALUES_AT_ONCE // labels.width)
        chunks = [nodes[start : start + step] for start in range(0, len(nodes), step)]
        counts = np.maximum(1, sum((~np.isnan(labels.read(chunk))).sum(0) for chunk in chunks))
        mean = sum(np.nansum(labels.read(chunk), 0, np.float64) for chunk in chunks) / counts
        deviation = np.sqrt(sum(np.nansum((labels.read(chunk) - mean) ** 2, 0) for chunk in chunks) / counts)
        return cls(shift=tuple(mean.tolist()), scale=tuple(np.where(deviation > 0, deviation, 1).tolist()))

    @classmethod
    def from_stored(cls, stored: dict[str, list[float]] | None, width: int) -> "TargetScale | None":
        """Raises KeyError, TypeError or ValueError, for the reader of a file to report."""
        if stored is None:
            return None
        numbers = np.array([stored["shift"], stored["scale"]], np.float64)
        if numbers.shape != (2, width) or not np.isfinite(numbers).all() or (numbers[1] <= 0).any():
            raise ValueError(f"target_scale is not a shift and a positive scale for each of {width} targets")
        return cls(shift=tuple(numbers[0].tolist()), scale=tuple(numbers[1].tolist()))

    def stored(self) -> dict[str, list[float]]:
        return {"shift": list(self.shift), "scale": list(self.scale)}

    @property
    def is_slight(self) -> bool:
        least, most = _USUAL_DEVIATION
        pairs = zip(self.shift, self.scale, strict=True)
        return all(least <= scale <= most and abs(shift) <= 2 * scale for shift, scale in pairs)

    def without_shift(self) -> "TargetScale":
        """For a model whose outputs cannot be negative. The targets get a mean square of 1."""
        return TargetScale(shift=(0.0,) * len(self.shift), scale=tuple(np.hypot(self.shift, self.scale).tolist()))

    def _tensors(self, like: Tensor) -> Tensor:
        return torch.tensor([self.shift, self.scale], dtype=torch.float32).to(like.device, non_blocking=True)

    def to_model_units(self, targets: Tensor) -> Tensor:
        shift, scale = self._tensors(targets)
        return (targets - shift) / scale

    def to_user_units(self, out: Tensor) -> Tensor:
        """Any columns after the targets', which are a model's other outputs, stay as they are."""
        (shift, scale), width = self._tensors(out), len(self.shift)
        predictions = out[:, :width] * scale + shift
        return predictions if out.shape[1] == width else torch.cat([predictions, out[:, width:]], dim=1)
