"""How fastload compiles with numba: without the GIL, cached on disk, and once per machine."""

import fcntl
import functools
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parent
# This must list every file whose code or constants end up in compiled kernels.
_KERNEL_SOURCES = (
    "jit.py",
    "randomness.py",
    "beton/layout.py",
    "methods/dinov2/masking.py",
    "loader/plan.py",
    "loader/native/*.py",
)
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """A function that only other compiled functions may call. Calling it from Python crashes."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A small `kernel` that is always merged into its callers."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def stage(function: Function) -> Function:
    """A `kernel` that mostly calls others. Merging it before LLVM runs saves optimising all of those once more."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, inline="always", **_OPTIONS)(function))


def intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """numba's decorator for functions written in LLVM IR. Callers leave out the first argument."""
    return cast(Callable[..., Any], numba.extending.intrinsic(typer))


def entry_point(signature: Any) -> Callable[[Function], Function]:
    """A compiled function for Python to call. It is compiled, or loaded from numba's cache, on its first call."""

    def decorate(function: Function) -> Function:
        # numba notices changes to the function's own file only, not to the kernels that it calls. The name is part of
        # its cache key, so a digest of all kernel sources is added to the name.
        function.__qualname__ += f"_{_sources_digest():08x}"

        @functools.cache
        def compiled() -> Any:
            with Path(__file__).open("rb") as lock:
                # Ranks that start together wait for the first to compile, and then load its result.
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    return _compile_with_cache(function, signature)
                except (RuntimeError, OSError):  # No folder can hold the cache.
                    return numba.njit(signature, **_OPTIONS)(function)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return compiled()(*arguments)

        return cast(Function, call)

    return decorate


def _compile_with_cache(function: Callable[..., Any], signature: Any) -> Any:
    dispatcher: Any = numba.njit(cache=True, **_OPTIONS)(function)
    try:
        dispatcher.compile(signature)
    except (EOFError, pickle.UnpicklingError, ValueError):  # A crash or a full disk has cut a cache file short.
        dispatcher.recompile()  # This empties the function's cache.
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


@functools.cache
def _sources_digest() -> int:
    paths = sorted(path for pattern in _KERNEL_SOURCES for path in _PACKAGE.glob(pattern))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))
