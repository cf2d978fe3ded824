"""Facts about GPU models."""

import re

# These are the dense 16-bit tensor-core TFLOP/s from NVIDIA's data sheets. The first match counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "G?H[12]00": 989,
    "B200": 2250,
    "A[18]00": 312,
    "L40S": 362,
    "A40": 150,
    "A30": 165,
    "A10": 125,
    "L4": 121,
    "V100": 125,
    "T4": 65,
}


def peak_tflops(gpu_name: str) -> float | None:
    return next((peak for model, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{model}\b", gpu_name)), None)


def parse_gpu_matrix(text: str) -> dict[tuple[int, int], str]:
    """What `nvidia-smi topo -m` or `topo -p2p p` says of each pair of GPUs."""
    rows = re.findall(r"^\s*GPU(\d+)\s+(?!GPU)(.*)$", re.sub(r"\x1b\[\d*m", "", text), re.MULTILINE)
    return {
        (int(first), second): cell
        for first, cells in rows
        for second, cell in enumerate(cells.split()[: len(rows)])
        if int(first) < second
    }


def has_kernels_for(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Binaries run on later GPUs of the same major version; PTX ("compute_") runs on all later ones."""
    builds = [
        (kind, divmod(int(number), 10)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))
    ]
    return any(built <= capability and (kind == "compute" or built[0] == capability[0]) for kind, built in builds)
