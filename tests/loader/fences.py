"""Memory in which an overrun cannot go unnoticed."""

import ctypes
import math
import mmap

import numpy as np


def fenced(count):
    """Bytes that end at a page which cannot be touched, so that any overrun is a crash."""
    pages = math.ceil(count / mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    return block[pages - count : pages]
