"""The cores and memory that this process, and this rank, may really use."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from fastload.hardware import cgroups

_RANKS_PER_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")


def allowed_cpus(pid: int = 0) -> set[int]:
    try:
        return os.sched_getaffinity(pid)
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1))


def usable_cores() -> float:
    return min(len(allowed_cpus()), cgroups.cpu_quota() or float("inf"))


def usable_memory() -> int:
    total: int = psutil.virtual_memory().total
    return min(total, cgroups.memory_limit() or total)


def ranks_on_this_node() -> int | None:
    """Reads the number of ranks on this node from the launcher's variables.

    Slurm writes "8(x2),4", where the first count is the largest.
    """
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _RANKS_PER_NODE)
    return next((int(count[0]) for count in counts if count), None)


def rank_cores(ranks: int) -> float:
    """This rank's share, when `ranks` run on the node."""
    return share_of_cores(allowed_cpus(), allowed_cpus(os.getppid()), cgroups.cpu_quota(), ranks)


def share_of_cores(own: set[int], launcher: set[int], quota: float | None, ranks: int) -> float:
    """Gives this rank's share of the cores.

    An affinity mask that is narrower than the launcher's is already this rank's own, or is shared with only a few
    others.
    """
    return min(len(own), len(own | launcher) / ranks, (quota or float("inf")) / ranks)


def parse_cpu_list(text: str) -> set[int]:
    """Parses a list of CPUs in the kernel's form, such as "0-3,8"."""
    spans = (part.split("-") for part in text.split(",") if part)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def pci_address(gpu: Any) -> str:
    """Gives a GPU's PCI address, from the result of torch.cuda.get_device_properties()."""
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def cpus_near(pci_address: str, root: Path = cgroups.ROOT) -> set[int]:
    """The CPUs of a PCI device's NUMA node; empty if unknown."""
    return parse_cpu_list(cgroups.read_text(root / "sys/bus/pci/devices" / pci_address.lower() / "local_cpulist"))


def split_cpus(allowed: set[int], near: Sequence[set[int]], root: Path = cgroups.ROOT) -> list[set[int]]:
    """Disjoint CPUs for each rank, with hyperthreads of a core kept together. `near[rank]` is its GPU's NUMA node.

    The slowest rank sets the pace, so NUMA is ignored where it would leave one with under 3/4 of an even share.
    """

    def core_of(cpu: int) -> tuple[int, int]:
        siblings = cgroups.read_text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return min(parse_cpu_list(siblings), default=cpu), cpu

    def split(pools: Sequence[set[int]]) -> list[set[int]]:
        shares = []
        for rank, pool in enumerate(pools):
            cpus, place, sharers = sorted(pool, key=core_of), pools[:rank].count(pool), pools.count(pool)
            shares.append(set(cpus[place * len(cpus) // sharers : (place + 1) * len(cpus) // sharers]))
        return shares

    if len(allowed) < len(near):
        return [allowed] * len(near)
    local = split([cpus & allowed for cpus in near])
    return local if min(map(len, local)) >= 0.75 * len(allowed) / len(near) else split([allowed] * len(near))
