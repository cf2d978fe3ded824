"""Whether the installed torch can use this machine's GPUs, and which build of it could."""

import ctypes
import functools
import os
import re
import subprocess
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch

from fastload.hardware.gpus import has_kernels_for
from fastload.wording import counted

_FIRST_DRIVER = {12: 525, 13: 580}  # Each major version of CUDA needs at least this driver.
_LAST_WITH_CUDA_126, _LAST_WITH_CUDA_128 = "2.14.1", "2.11.0"
_TURING, _BLACKWELL = (7, 5), (10, 0)  # CUDA 13 needs at least Turing, and CUDA 12.6 does not support Blackwell.


class Gpus(NamedTuple):
    """What the driver says, whether or not torch can use them."""

    capabilities: list[tuple[int, int]]
    driver_cuda: int  # This is the newest major version of CUDA that the driver runs, or 0 without a driver.


class Build(NamedTuple):
    version: str  # This is the version of torch.
    cuda: int  # This is the major version, or 0 for a build without CUDA.
    architectures: list[str]  # The list may be empty if torch sees no GPU.


@functools.cache
def usable_gpus() -> tuple[int, str | None]:
    """How many GPUs torch can compute on. If that is none although there are some, also the cause and the fix."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):  # The user has asked for the CPU.
        return 0, None
    with warnings.catch_warnings(action="ignore"):  # The warnings of torch itself name no fix.
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        cuda = int((torch.version.cuda or "0").partition(".")[0])
        build = Build(torch.__version__.partition("+")[0], cuda, torch.cuda.get_arch_list())
        seen = [torch.cuda.get_device_capability(gpu) for gpu in range(count)]
    if seen and (not cuda or all(has_kernels_for(capability, build.architectures) for capability in seen)):
        return count, None
    return 0, explain(Gpus(seen, cuda) if seen else _ask_driver(), build)


def explain(gpus: Gpus, build: Build) -> str | None:
    """Why this build computes on none of these GPUs. None if there are none."""
    too_old = 0 < gpus.driver_cuda < build.cuda
    if not gpus.capabilities and not too_old:
        return None
    lacking = [each for each in gpus.capabilities if not has_kernels_for(each, build.architectures)]
    if not build.cuda:
        cause = f"torch {build.version} was built without CUDA"
    elif too_old:
        needed = f"driver {_FIRST_DRIVER[build.cuda]} or later" if build.cuda in _FIRST_DRIVER else "a newer driver"
        cause = (
            f"torch {build.version} was built for CUDA {build.cuda}, which needs NVIDIA {needed}, and this driver "
            f"only runs CUDA {gpus.driver_cuda}"
        )
    elif build.architectures and lacking:
        major, minor = lacking[0]
        cause = f"torch {build.version} has no kernels for sm_{major}{minor}, only for {', '.join(build.architectures)}"
    else:
        return (
            f"torch sees none of this machine's {counted(len(gpus.capabilities), 'GPU')}, though the driver suits it. "
            "Check CUDA_VISIBLE_DEVICES and access to /dev/nvidia*, and reboot if the driver was just updated."
        )
    return f"The GPUs cannot be used: {cause}. {_remedy(gpus, build)}"


def _remedy(gpus: Gpus, build: Build) -> str:
    def install(version: str, tag: str) -> str:
        return f"\n  pip install torch=={version}+{tag} --index-url https://download.pytorch.org/whl/{tag}"

    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)]

    if gpus.driver_cuda >= 13 and min(gpus.capabilities, default=_TURING) >= _TURING:
        return f"Install this build:{install(build.version, 'cu130')}"
    if max(gpus.capabilities, default=_TURING) >= _BLACKWELL:
        line = install(_LAST_WITH_CUDA_128, "cu128")
    else:
        line = install(min(build.version, _LAST_WITH_CUDA_126, key=numbers), "cu126")
    if gpus.driver_cuda < 12:
        return f"Update the driver to {_FIRST_DRIVER[12]} or later, and install this build:{line}"
    return f"Install this build:{line}"


def _ask_driver() -> Gpus:
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=20).stdout
        if rows := re.findall(r"^(\d+)\.(\d+), (\d+)", answer, re.MULTILINE):
            cuda = max((cuda for cuda, first in _FIRST_DRIVER.items() if int(rows[0][2]) >= first), default=11)
            return Gpus([(int(major), int(minor)) for major, minor, _ in rows], cuda)
    version = ctypes.c_int()  # A container may have the driver's library without its tools.
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return Gpus([], version.value // 1000)
