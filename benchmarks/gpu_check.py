"""Everything that needs a GPU: python benchmarks/gpu_check.py [--images FOLDER] [--parts A,B] [--out FOLDER]

It runs from a checkout with only the dependencies installed. benchmarks/gpu_parts.py lists the parts, and each runs in
a process of its own. Those that measure run alone. Nodes meet on loopback and share the GPU, which NCCL allows since
each rank has its own NCCL_HOSTID. On a CPU, the step's measurements are left out. So are the loader's parts with
Triton 3.6 and NumPy 2.4 or later, since Triton's interpreter then fails.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated

# The deadline counts from here, since importing torch from a cold disk can take long.
STARTED, ROOT = time.monotonic(), Path(__file__).resolve().parent.parent
sys.path[0] = str(ROOT)

import torch
import typer
from typer import Option

from benchmarks import datasets, gpu_schedule, reporting
from benchmarks.gpu_parts import PARTS
from benchmarks.gpu_setup import Setup
from fastload.hardware.budget import usable_cores
from fastload.hardware.torch_build import usable_gpus


def main(
    images: Annotated[Path | None, Option(help="A folder of JPEG photographs. Default: drawn pictures.")] = None,
    parts: Annotated[str, Option(help=f"Some of {', '.join(PARTS)}.", show_default="all")] = ",".join(PARTS),
    out: Annotated[Path, Option(help="The folder for the results and the log.")] = reporting.RESULTS,
    seconds: Annotated[float, Option(min=1, help="Whatever still runs after this long is cut.")] = 560,
    assignments: Annotated[list[str] | None, Option("--set", help="KEY=VALUE for every fastload train.")] = None,
    device: Annotated[str, Option(help="cpu rehearses the check at a tiny size. Its speeds mean nothing.")] = "cuda",
    small: Annotated[bool, Option("--small", help="Use the rehearsal's sizes, as on the stand-in GPU.")] = False,
) -> None:
    names = list(dict.fromkeys(name.strip() for name in parts.split(",")))
    if unknown := [name for name in names if name not in PARTS]:
        sys.exit(f"There is no part {unknown[0]!r}. Choose among {', '.join(PARTS)}.")
    if device not in ("cuda", "cpu"):
        sys.exit(f"--device is cuda or cpu, not {device!r}.")
    if images:
        datasets.jpegs_in(images)  # This exits if there are none, which spares every part that failure.
    setup = Setup(device, small or device == "cpu", images and str(images.resolve()), assignments or ())
    if not setup.on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not (found := usable_gpus())[0]:
        sys.exit(
            found[1] or "torch sees no GPU. To rehearse on the CPU, pass --device cpu (make gpu-check DEVICE=cpu)."
        )
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

    gpu = torch.cuda.get_device_name() if setup.on_gpu else None
    facts = {"gpu": gpu, "machine": reporting.machine(), "images": str(images or "drawn"), "set": setup.assignments}
    report = gpu_schedule.Report(out, "gpu-rehearsal" if setup.is_small else "gpu", facts)
    program = [sys.executable, "-m", "benchmarks.gpu_parts"]
    jobs = [
        gpu_schedule.Job(name, [*program, name, json.dumps(setup)], PARTS[name].limit_s, PARTS[name].needs_quiet)
        for name in names
    ]
    # A part has up to four ranks, each of which keeps a core busy.
    side_by_side = min(max(int(usable_cores()) // 4, 1), 4)
    statuses = gpu_schedule.run(jobs, report, seconds - (time.monotonic() - STARTED), side_by_side)
    print(f"Wrote {report.path} and {report.log}")
    gpu_schedule.conclude(statuses)


if __name__ == "__main__":
    typer.run(main)
