"""Keeping freed memory in the process, so that each step on a CPU reuses the pages of the one before.

glibc's malloc gives large blocks, and the free end of its heap, back to the kernel. A step would then pay a page fault
for every 4 KB of its activations. torch's CUDA allocator keeps its blocks for the same reason.
"""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# These are mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_NEVER = -1
# glibc raises both thresholds as a program runs, until mallopt is first called. These are the values at which it stops.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65_536}

_is_keeping = False


@contextmanager
def reusing_pages() -> Iterator[None]:
    """Inside, blocks of any size come from the heap, which does not shrink until `give_back` is called.

    This is only for work that repeats itself. A loop that collects small results between large temporaries, as an
    evaluation does, could grow the heap without bound.
    """
    global _is_keeping
    _is_keeping = _may_tune_malloc()
    _set(_USUAL | {_TRIM_THRESHOLD: _NEVER, _MMAP_MAX: 0})
    try:
        yield
    finally:
        _set({_MMAP_MAX: _USUAL[_MMAP_MAX]})


def give_back() -> None:
    """Returns the memory that `reusing_pages` has kept, and lets the heap shrink again."""
    global _is_keeping
    if _is_keeping:
        _set(_USUAL)
        _libc().malloc_trim(0)
        _is_keeping = False


@functools.cache
def _may_tune_malloc() -> bool:
    """Settings from the environment stay as they are, since malloc cannot be asked for them to put them back."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    names = ("trim_threshold", "mmap_threshold", "mmap_max")
    is_tuned = any(f"MALLOC_{name.upper()}_" in os.environ or f"malloc.{name}" in tunables for name in names)
    return platform.libc_ver()[0] == "glibc" and not is_tuned


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _set(parameters: dict[int, int]) -> None:
    if _is_keeping:
        for parameter, value in parameters.items():
            _libc().mallopt(parameter, value)
