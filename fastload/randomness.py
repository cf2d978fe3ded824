"""Counter-based random numbers (SplitMix64): every draw is a pure function of a key and a counter.

Keys form a tree: `derive_key(seed, stream, epoch)` in Python, then `branch(key, index)` in compiled code.
Changing anything here changes the batches that saved loader states and checkpoints continue with.
"""

import hashlib
from typing import Any

import numpy as np

from fastload.jit import inlined


def derive_key(seed: int, stream: str, *counters: int) -> int:
    """A non-negative 63-bit key. Hashing keeps neighbouring seeds and epochs unrelated."""
    text = " ".join(str(part) for part in (seed, stream, *counters))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


@inlined
def branch(key: Any, counter: Any) -> Any:
    """Output number `counter` of the generator seeded with `key`, as an int64."""
    bits = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))


@inlined
def uniform(key: Any, counter: Any, low: float, high: float) -> Any:
    return low + (high - low) * (branch(key, counter) & (2**53 - 1)) / 2.0**53


@inlined
def below(key: Any, counter: Any, bound: int) -> Any:
    """A uniform integer in [0, bound)."""
    return (branch(key, counter) & (2**63 - 1)) % bound


@inlined
def permuted(key: Any, position: int, count: int) -> int:
    """Where a random permutation of range(count) sends `position`, with no table: a Feistel network, cycle-walked."""
    half_bits = 3  # Narrower halves have too few round functions to mix well.
    while 1 << 2 * half_bits < count:
        half_bits += 1
    mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & mask
        for round_number in range(8):
            left, right = right, (left + branch(key, right * 8 + round_number)) & mask
        position = left << half_bits | right
        if position < count:
            return position
