"""What several of Triton's kernels share: the draws of `random.py`, and a binary search."""

import triton
import triton.language as tl


@triton.jit
def draw(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    z = key.to(tl.int64).to(tl.uint64) + (counter.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def uniform(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    return (draw(key, counter) >> 11).to(tl.float64) * 1.1102230246251565e-16  # 2 ** -53


@triton.jit
def draw32(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    z = key.to(tl.uint32) + counter.to(tl.uint32) * 0x9E3779B9
    z = (z ^ (z >> 16)) * 0x85EBCA6B
    return (z ^ (z >> 13)) * 0xC2B2AE35


@triton.jit
def count_up_to(rising: tl.tensor, length: tl.tensor, values: tl.tensor) -> tl.tensor:
    """For each value, how many of `rising` are no larger. That has a `length` of at least 1."""
    low, span = tl.zeros_like(values).to(tl.int64), length.to(tl.int64)
    while span > 1:
        half = span // 2
        low = tl.where(tl.load(rising + low + half - 1) <= values, low + half, low)
        span -= half
    return tl.where(tl.load(rising + low) <= values, low + 1, low)
