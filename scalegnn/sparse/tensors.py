"""Passing memory between torch and the kernels, without copies."""

import warnings

import numpy as np
import torch
from torch import Tensor

from scalegnn.kernels import buffers


def to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()


def to_tensor(array: np.ndarray | Tensor) -> Tensor:
    """A view of `array`. If that is a read-only mapping, the tensor must never be written or handed out."""
    if isinstance(array, Tensor):
        return array
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def empty(*shape: int) -> Tensor:
    """An uninitialised float32 tensor in a reused buffer."""
    return torch.from_numpy(buffers.empty(*shape))
