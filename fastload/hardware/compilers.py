"""Whether this machine has what Triton needs. It builds a small C module for each kernel that it launches."""

import functools
import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path


@functools.cache
def missing_for_triton() -> str | None:
    """What is missing and how to get it, or None."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Reinstall torch from its Linux CUDA wheels, which bring it"
    chosen = os.environ.get("CC")
    if chosen and not shutil.which(chosen):
        return f"Triton needs a C compiler, and CC names {chosen}, which is not one. Unset CC, or install that"
    has_compiler = chosen or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if has_compiler and has_headers:
        return None
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    needs = [] if has_compiler else [("a C compiler", "gcc", "gcc")]
    if not has_headers:
        needs.append(("Python.h", f"python{version}-dev", f"python{version}-devel"))
    names, debian, fedora = zip(*needs, strict=True)
    return (
        f"Triton needs {' and '.join(names)}. Run `apt install {' '.join(debian)}` on Debian or Ubuntu, or "
        f"`dnf install {' '.join(fedora)}` on Fedora or RHEL"
    )
