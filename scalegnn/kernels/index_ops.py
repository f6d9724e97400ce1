"""Index arithmetic that takes NumPy arrays on the host or tensors on a device, so that blocks are built once for both.

Nothing here waits for a device, except `like`, `to_host` and `nonzero`.
"""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

# An ndarray or a Tensor. Importing a graph needs no torch, so the name of the second cannot stand here.
Array: TypeAlias = Any


def is_tensor(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def or_on_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Given a tensor first, call the function of the same name in `tensor_indices`, which has the same result."""

    @wraps(function)
    def dispatch(first: Array, *arguments: object, **keywords: object) -> object:
        if not is_tensor(first):
            return function(first, *arguments, **keywords)
        twin = getattr(import_module("scalegnn.kernels.tensor_indices"), function.__name__)
        return twin(first, *arguments, **keywords)

    return dispatch


def like(array: np.ndarray, other: Array) -> Array:
    """`array`, where `other` is."""
    return sys.modules["torch"].tensor(array).to(other.device) if is_tensor(other) else array


def to_host(array: Array) -> np.ndarray:
    return array.cpu().numpy() if is_tensor(array) else array


def arange(count: int, beside: Array) -> Array:
    return sys.modules["torch"].arange(count, device=beside.device) if is_tensor(beside) else np.arange(count)


def full(count: int, value: float, beside: Array) -> Array:
    """float32"""
    if is_tensor(beside):
        return beside.new_full((count,), value, dtype=sys.modules["torch"].float32)
    return np.full(count, value, np.float32)


def cast(array: Array, dtype: Any) -> Array:
    """`dtype` is NumPy's, or that of another such array."""
    if not is_tensor(array):
        return array.astype(dtype, copy=False)
    torch = sys.modules["torch"]
    return array.to(dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name))


def lengths(indptr: Array) -> Array:
    return indptr[1:] - indptr[:-1]


def repeat(values: Array, counts: Array, total: int) -> Array:
    """Each value as often as its count says. Knowing the `total` spares a device the wait for it."""
    return values.repeat_interleave(counts, output_size=total) if is_tensor(values) else np.repeat(values, counts)


def rows_of(indptr: Array, entries: int) -> Array:
    """[0, 2, 2, 3] -> [0, 0, 2]"""
    if is_tensor(indptr):  # repeating would take twice the launches
        return sys.modules["torch"].searchsorted(indptr[1:], arange(entries, indptr), right=True)
    return repeat(arange(len(indptr) - 1, indptr), lengths(indptr), entries)


def where(condition: Array, chosen: Array, otherwise: Array | float) -> Array:
    return chosen.where(condition, otherwise) if is_tensor(chosen) else np.where(condition, chosen, otherwise)


def joined(parts: Sequence[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    return sys.modules["torch"].cat(list(parts)) if is_tensor(parts[0]) else np.concatenate(parts)


def nonzero(mask: Array) -> Array:
    return mask.nonzero()[:, 0] if is_tensor(mask) else np.flatnonzero(mask)


def search(rising: Array, values: Array) -> Array:
    """For each value, how many of `rising` are smaller."""
    return sys.modules["torch"].searchsorted(rising, values) if is_tensor(rising) else np.searchsorted(rising, values)


def order_of(keys: Array) -> Array:
    """The stable order that sorts them."""
    return keys.argsort(stable=True) if is_tensor(keys) else np.argsort(keys, kind="stable")
