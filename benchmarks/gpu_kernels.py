"""The loader's Triton kernels, compiled for real GPUs without one: python -m benchmarks.gpu_kernels

It reports each kernel's registers and spills, from the cuobjdump that comes with Triton.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import typer
from triton.backends.compiler import GPUTarget

from benchmarks import reporting
from fastload.loader.augment import plan
from fastload.loader.gpu import kernels, steps
from fastload.loader.native.bands import render as band_render

ARCHITECTURES = (75, 80, 90)
# Sides that are multiples of 16 allow wider loads, so the two sizes compile to different code.
SIZES = (224, 98)
_OF_DINOV2 = (plan.BRIGHTNESS, plan.CONTRAST, plan.SATURATION, plan.HUE, plan.SOLARIZE, plan.BLUR)


class Variant(NamedTuple):
    name: str
    kernel: Any
    canvas: str  # This is the type of the pixels between the kernels.
    output: str = "bf16"
    warps: int = 4
    kinds: tuple[bool, ...] = (True,) * plan.KINDS


class Resources(NamedTuple):
    registers: int  # These are each thread's.
    spilled_bytes: int  # This is each thread's stack, where the values go that find no register.
    shared_bytes: int
    uses_tensor_cores: bool


def variants() -> Iterator[Variant]:
    """Every kernel, as `Canvas` launches it."""
    of_dinov2 = tuple(kind in _OF_DINOV2 for kind in range(plan.KINDS))
    of_bands = tuple(kind in band_render.STEP_ROUTINES for kind in range(plan.KINDS))
    yield Variant("RGB, resize", kernels.resize, "u8")
    yield Variant("RGB, DINOv2's operations", steps.apply_steps, "u8", warps=steps.WARPS, kinds=of_dinov2)
    yield Variant("RGB, all operations", steps.apply_steps, "u8", warps=steps.WARPS)
    for output in ("bf16", "fp16", "fp32", "u8"):
        yield Variant(f"RGB, finish in {output}", kernels.finish, "u8", output)
    yield Variant("bands, resize", kernels.resize, "fp32")
    yield Variant("bands, all operations", steps.apply_steps, "fp32", warps=steps.WARPS, kinds=of_bands)
    yield Variant("bands, finish in bf16", kernels.finish, "fp32")


def resources(variant: Variant, architecture: int, size: int) -> Resources:
    names = variant.kernel.arg_names
    constants = {"height": size, "width": size, "steps": 8, "kinds": variant.kinds, "erases": True}
    constants |= {"bands": 3, "interleaved": 3} if variant.canvas == "u8" else {"bands": 13, "interleaved": 1}
    pointers = {"crops": "i32", "pictures": "i64", "normalisation": "fp32", "mean_levels": "fp32"}
    pointers |= {"canvas": variant.canvas, "spares": variant.canvas, "output": variant.output, "noise": variant.output}
    types = {name: f"*{kind}" for name, kind in pointers.items()} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(
        variant.kernel,
        {name: types.get(name, "i32") for name in names},
        {name: value for name, value in constants.items() if name in names},
        # A launch tells the compiler that torch's tensors are aligned, which changes the code.
        {(place,): [["tt.divisibility", 16]] for place, name in enumerate(names) if name in pointers},
    )
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": variant.warps})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return Resources(int(usage["REG"]), int(usage["STACK"]), compiled.metadata.shared, "mma" in compiled.asm["ptx"])


def main() -> None:
    """The table has each kernel's registers, and its spilled bytes if any, at the size that needs more."""
    results: dict[str, dict[str, Any]] = {}
    print("| Kernel |", " | ".join(f"sm_{architecture}" for architecture in ARCHITECTURES), "|")
    print("|---" * (1 + len(ARCHITECTURES)) + "|")
    for variant in variants():
        cells, results[variant.name] = [], {}
        for architecture in ARCHITECTURES:
            by_size = {size: resources(variant, architecture, size) for size in SIZES}
            results[variant.name][f"sm_{architecture}"] = {size: each._asdict() for size, each in by_size.items()}
            spilled, registers = max((each.spilled_bytes, each.registers) for each in by_size.values())
            cells.append(f"{registers}, spills {spilled} B" if spilled else str(registers))
        print(f"| {variant.name} |", " | ".join(cells), "|", flush=True)
    reporting.save("gpu-kernels", results)


if __name__ == "__main__":
    typer.run(main)
