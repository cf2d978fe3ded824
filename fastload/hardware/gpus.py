"""Facts about GPU models."""

import re

# NVIDIA's data sheets: dense 16-bit tensor-core TFLOP/s. The first match counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "G?H[12]00": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "A40": 150,
    "A10": 125,
    "L4": 121,
    "V100": 125,
    "T4": 65,
}


def peak_tflops(gpu_name: str) -> float | None:
    return next((peak for model, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{model}\b", gpu_name)), None)
