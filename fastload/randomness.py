"""Counter-based random numbers (SplitMix64): every draw is a pure function of a key and a counter.

Keys form a tree: `derive_key(seed, stream, epoch)` in Python, then `branch(key, index)`, or `branches` for arrays.
Changing anything here changes the batches that saved loader states and checkpoints continue with.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.jit import inlined

_ONE, _INCREMENT, _LAST_SHIFT = np.uint64(1), np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_ROUNDS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))


def derive_key(seed: int, stream: str, *counters: int) -> int:
    """A non-negative 63-bit key. Hashing keeps neighbouring seeds and epochs unrelated."""
    text = " ".join(str(part) for part in (seed, stream, *counters))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


@inlined
def branch(key: Any, counter: Any) -> Any:
    """Output number `counter` of the generator seeded with `key`, as an int64."""
    bits = np.uint64(key) + (np.uint64(counter) + _ONE) * _INCREMENT
    bits = (bits ^ bits >> _ROUNDS[0][0]) * _ROUNDS[0][1]
    bits = (bits ^ bits >> _ROUNDS[1][0]) * _ROUNDS[1][1]
    return np.int64(bits ^ bits >> _LAST_SHIFT)


def branches(keys: NDArray[np.int64], counters: NDArray[Any]) -> NDArray[np.int64]:
    """`branch` for arrays, which broadcast. Working in place halves its time."""
    bits = keys.view(np.uint64) + (counters.astype(np.uint64) + _ONE) * _INCREMENT
    for shift, factor in _ROUNDS:
        bits ^= bits >> shift
        bits *= factor
    bits ^= bits >> _LAST_SHIFT
    return bits.view(np.int64)


@inlined
def uniform_from(bits: Any, low: Any, high: Any) -> Any:
    return low + (high - low) * (bits & (2**53 - 1)) / 2.0**53


@inlined
def below_from(bits: Any, bound: Any) -> Any:
    """A uniform integer in [0, bound)."""
    return (bits & (2**63 - 1)) % bound


def normal_from(bits: NDArray[np.int64], other_bits: NDArray[np.int64]) -> NDArray[np.float64]:
    """This is the Box-Muller transform."""
    return np.sqrt(-2 * np.log(uniform_from(bits, 1.0, 0.0))) * np.cos(uniform_from(other_bits, 0.0, 2 * np.pi))


@inlined
def uniform(key: Any, counter: Any, low: float, high: float) -> Any:
    return uniform_from(branch(key, counter), low, high)


@inlined
def below(key: Any, counter: Any, bound: int) -> Any:
    return below_from(branch(key, counter), bound)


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
