"""What is known about one node. The findings are drawn from it."""

import ctypes.util
import os
import resource
import shutil
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fastload.hardware import budget, cgroups, network
from fastload.hardware.compilers import missing_for_triton
from fastload.hardware.torch_build import usable_gpus

_CAP_IPC_LOCK = 14


@dataclass
class Machine:
    host: str = ""
    ranks: int = 1
    cpus: int = 1
    cpu_quota: float | None = None
    shm_bytes: int | None = None
    memlock_bytes: int | None = None  # None means that there is no limit.
    interface: str = ""  # The route to the other nodes leaves by this interface.
    interface_speeds: dict[str, float] = field(default_factory=dict)
    rdma_ports: list[network.RdmaPort] = field(default_factory=list)
    has_libibverbs: bool = True
    can_open_rdma: bool = True
    nccl: dict[str, str] = field(default_factory=dict)
    nccl_log: str = ""
    installed_gpus: int = 0  # This is the count that nvidia-smi gives.
    capabilities: list[tuple[int, int]] = field(default_factory=list)  # These cover only the GPUs that torch sees.
    torch_problem: str | None = None  # This says why torch can use none of the GPUs, and how to fix that.
    asks_for_cpu: bool = False  # The user has hidden all GPUs on purpose.
    has_mismatched_driver: bool = False  # The loaded kernel module is not the one of the installed libraries.
    triton_problem: str | None = None
    topology: str = ""  # This is the output of `nvidia-smi topo -m`.
    peer_access: str = ""  # This is the output of `nvidia-smi topo -p2p p`.
    pci_details: str = ""  # This is the output of `lspci -vvv`, which shows ACS only to root.
    is_virtual: bool = False
    cpus_off_gpu_node: list[int] = field(default_factory=list)  # These local ranks have no core near their GPU.


def probe(ranks: int, root: Path = cgroups.ROOT) -> Machine:
    status = dict(line.partition(":")[::2] for line in cgroups.read_text(root / "proc/self/status").splitlines())
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    may_lock = memlock == resource.RLIM_INFINITY or int(status.get("CapEff", "0"), 16) >> _CAP_IPC_LOCK & 1
    listing = _output("nvidia-smi", "-L")
    installed = sum(line.startswith("GPU ") for line in listing.splitlines())
    usable, torch_problem = usable_gpus()
    gpus = range(usable)
    near = [budget.cpus_near(budget.pci_address(torch.cuda.get_device_properties(gpu)), root) for gpu in gpus]
    return Machine(
        host=socket.gethostname(),
        ranks=ranks,
        cpus=len(budget.allowed_cpus()),
        cpu_quota=cgroups.cpu_quota(root),
        shm_bytes=shutil.disk_usage(root / "dev/shm").total if (root / "dev/shm").exists() else None,
        memlock_bytes=None if may_lock else memlock,
        interface_speeds=network.interface_speeds(root),
        rdma_ports=network.rdma_ports(root),
        has_libibverbs=bool(ctypes.util.find_library("ibverbs")),
        can_open_rdma=any(os.access(device, os.R_OK | os.W_OK) for device in root.glob("dev/infiniband/uverbs*")),
        nccl=network.nccl_settings(root),
        installed_gpus=installed,
        capabilities=[torch.cuda.get_device_capability(gpu) for gpu in gpus],
        torch_problem=torch_problem,
        asks_for_cpu=os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"),
        has_mismatched_driver="version mismatch" in listing,
        triton_problem=missing_for_triton() if usable else None,
        topology=_output("nvidia-smi", "topo", "-m") if installed > 1 else "",
        peer_access=_output("nvidia-smi", "topo", "-p2p", "p") if installed > 1 else "",
        pci_details="\n".join(line for line in _output("lspci", "-vvv").splitlines() if "ACSCtl" in line)
        if installed > 1
        else "",
        is_virtual=" hypervisor" in cgroups.read_text(root / "proc/cpuinfo"),
        cpus_off_gpu_node=[gpu for gpu, cpus in enumerate(near[:ranks]) if cpus and not cpus & budget.allowed_cpus()],
    )


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
