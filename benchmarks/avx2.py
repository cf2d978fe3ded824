"""Holding a benchmark's processes to AVX2 on a CPU that has AVX-512, for fastload and its peers alike.

libjpeg-turbo has no code for AVX-512. zlib-ng has no switch, and is 0.2% of fastload's time for ten crops.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import numpy as np

_CPU = "haswell"  # It was the first with AVX2. numba's cache keeps the code of each CPU and set of features apart.
_FEATURES = "avx avx2 bmi bmi2 cmov cx16 f16c fma lzcnt movbe popcnt sse sse2 sse3 sse4.1 sse4.2 ssse3"


@contextmanager
def for_new_processes() -> Iterator[None]:
    """Each library reads its variable as it is loaded, so this process stays as it is."""
    of_numpy = np.show_config(mode="dicts")["SIMD Extensions"]["found"]
    variables = {
        "NUMBA_CPU_NAME": _CPU,
        "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in _FEATURES.split()),
        "NPY_DISABLE_CPU_FEATURES": " ".join(name for name in of_numpy if name.startswith(("AVX512", "X86_V4"))),
        "ATEN_CPU_CAPABILITY": "avx2",
        "OPENCV_CPU_DISABLE": "AVX512F,AVX512-COMMON,AVX512-SKX,AVX512-CLX",
        "OPENCV_IPP": "avx2",
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW",
    }
    with mock.patch.dict(os.environ, variables):
        yield


def hold_albumentations() -> None:
    """Call it in such a process. Two libraries beneath Albumentations have functions in place of variables."""
    if os.environ.get("NUMBA_CPU_NAME") != _CPU:
        return
    import simsimd
    import stringzilla

    for generation in ("skylake", "ice", "genoa", "sapphire", "turin"):
        simsimd.disable_capability(generation)
    stringzilla.reset_capabilities(["serial", "westmere", "haswell"])
