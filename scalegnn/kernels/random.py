"""Counter-based randomness: every draw is a hash, so none depends on threads or on earlier draws."""

import hashlib

import numpy as np

from scalegnn.kernels.jit import inline


def derive_key(*parts: int | str) -> int:
    """A 63-bit key that is a function of `parts`, such as (seed, "sample", step, hop)."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@inline
def draw(key: int, counter: int) -> np.uint64:
    """Value number `counter` of the SplitMix64 stream `key` (Steele, Lea and Flood 2014)."""
    z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@inline
def uniform(key: int, counter: int) -> np.float64:
    """A draw from [0, 1)."""
    return np.int64(draw(key, counter) >> np.uint64(11)) * 2.0**-53


@inline
def draw32(key: np.uint32, counter: int) -> np.uint32:
    """A weaker draw in 32-bit arithmetic, which vectorises: MurmurHash3's finaliser."""
    z = np.uint32(key + np.uint32(counter) * np.uint32(0x9E3779B9))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    return np.uint32(np.uint32(z ^ (z >> np.uint32(13))) * np.uint32(0xC2B2AE35))
