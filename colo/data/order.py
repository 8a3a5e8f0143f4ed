"""Shuffling with no table of indices, so that any place in any epoch is found at once and in no memory."""

import numpy as np
import xxhash

_ROUNDS = 8


def _mix(value: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


def permute(places: np.ndarray, count: int, key: str) -> np.ndarray:
    """Where a permutation of `range(count)`, chosen by `key`, sends `places`.

    A Feistel network permutes the numbers below a power of four; applying it again to whatever lands beyond `count`
    leaves a permutation of the smaller range.
    """
    half_bits = np.uint64(max(3, ((count - 1).bit_length() + 1) // 2))
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = [np.uint64(xxhash.xxh3_64_intdigest(key.encode(), seed=index)) for index in range(_ROUNDS)]
    result = places.astype(np.uint64)
    pending = np.arange(len(result))  # the places whose result is not yet below `count`
    while pending.size:
        left, right = result[pending] >> half_bits, result[pending] & half_mask
        for round_key in keys:
            left, right = right, left ^ (_mix(right + round_key) & half_mask)
        result[pending] = (left << half_bits) | right
        pending = pending[result[pending] >= count]
    return result.astype(np.int64)
