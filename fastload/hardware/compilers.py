"""Whether this machine has what Triton needs. It builds small C modules to load and launch its kernels."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig


@functools.cache
def missing_for_triton() -> str | None:
    """What is missing and how to get it, or None."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Reinstall torch from its CUDA wheels for Linux, which bring it"
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    fix = (
        f"Run `apt install gcc libc6-dev {python}-dev` on Debian or Ubuntu, or `dnf install gcc {python}-devel` on "
        "Fedora or RHEL"
    )
    # Triton looks for a compiler in this order.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not _finds(compiler, "stdlib.h"):
        named = f" (CC names {compiler})" if os.environ.get("CC") else ""
        return f"Triton needs a C compiler, and there is none that works{named}. {fix}"
    return None if _finds(compiler, "Python.h") else f"Triton needs Python.h, which is not installed. {fix}"


def _finds(compiler: str, header: str) -> bool:
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    command = [compiler, "-E", *(f"-I{folder}" for folder in folders), "-x", "c", "-"]
    try:
        subprocess.run(command, input=f"#include <{header}>\n", text=True, capture_output=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return False
    return True
