"""Running a command on a GPU that computes nothing: python -m tests.rehearsal.stand_in COMMAND...

torch's real CUDA host code runs: its checks of devices and arguments, the allocator, streams, FSDP2, the NCCL process
group, Inductor and Triton's compiler. That shows crashes in CUDA's branches, launches, waits and peak memory. It cannot
show whether a kernel's result is right, nor a GPU's speed, the real cuDNN, NCCL or GPU decoding.

These variables say what it poses as:
    STAND_IN_GPUS, STAND_IN_SM, STAND_IN_GB   That many GPUs (1), of that architecture (90) and memory (80).
    STAND_IN_NAME                             A model, such as H100, whose peak gives an MFU.
    STAND_IN_DRIVER                           An older driver than torch's, such as 12040 for CUDA 12.4.
    STAND_IN_HANGS_AFTER                      NCCL hanging after that many collectives.
    STAND_IN_READS                            A device whose every byte reads back as that, so NCCL's sums are wrong.
    STAND_IN_LOCKS_PAGES=0                    A driver that refuses cudaHostRegister.
    STAND_IN_LAGS=1                           A device that finishes nothing before the host waits for it.

With the last, it follows every event and wait. A race is two accesses to the same memory, of which one writes, with no
order between them. test_races.py removes the product's waits one at a time, and requires a race for each.
"""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
SITE = Path(sysconfig.get_path("purelib"))
HEADERS = SITE / "nvidia/cu13/include", SITE / "triton/backends/nvidia/include"
COUNTERS = ("kernels", "products", "copies", "graphs", "nodes", "collectives", "cudnn_calls", "strays", "races")


def can_be_built():
    """It needs g++ and the headers in torch's CUDA 13 wheels."""
    return bool(shutil.which("g++")) and all(folder.is_dir() for folder in HEADERS)


@functools.cache
def built():
    """A folder with the library. Compiled kernels are cached there too, away from those of a real GPU."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    digest = hashlib.sha256(sources + bytes(SITE.resolve())).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"fastload-stand-in-{os.getuid()}-{digest}")
    if not (folder / "libcuda.so.1").exists():
        folder.mkdir(exist_ok=True)
        draft = folder / f"draft-{os.getpid()}"  # tests that run side by side may both build it
        options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{h}" for h in HEADERS)]
        subprocess.run(["g++", *options, "-o", draft, SOURCES / "runtime.cpp"], check=True)
        shutil.copy(draft, folder / "libcuda.so")
        draft.replace(folder / "libcuda.so.1")
    return folder


def environment(**machine):
    """The variables that give a process the stand-in. Each keyword becomes a STAND_IN_* variable:

    gpus (1), sm (90), gb (80), name; driver, as in 12040 for CUDA 12.4; reads, the byte that the device reads back as
    (0); hangs_after, the number of collectives that succeed before one hangs; locks_pages (1), whether
    cudaHostRegister succeeds; lags (0), whether work stays unfinished until the host waits for it, as races.py needs.
    """
    folder = built()
    return {
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        # Stand-ins of all generations have one name, so a shared cache would hand one the graphs of another.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / f"inductor-sm{machine.get('sm', 90)}"),
        "TRITON_INTERPRET": "0",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(machine.get("gpus", 1)))),
        **{f"STAND_IN_{name.upper()}": str(value) for name, value in machine.items()},
    }


def count(function):
    """What the stand-in counts while `function` runs in a process that has it. Waits are this thread's alone."""
    library = ctypes.CDLL("libcuda.so.1")

    def read():
        counts = {name: ctypes.c_long.in_dll(library, f"stand_in_{name}").value for name in COUNTERS}
        launches = counts["kernels"] + counts["products"] + counts["copies"] + counts["graphs"]
        return counts | {"launches": launches, "waits": library.stand_in_waits()}

    before = read()
    function()
    return {name: value - before[name] for name, value in read().items()}


if __name__ == "__main__":
    variables = os.environ | environment(gpus=int(os.environ.get("STAND_IN_GPUS", 1)))
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # The user asks for the CPU, as they may beside a real GPU.
        variables["CUDA_VISIBLE_DEVICES"] = ""
    os.execvpe(sys.argv[1], sys.argv[1:], variables)
