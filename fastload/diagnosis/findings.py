"""From what is known about a node to problems and their fixes."""

from collections.abc import Iterator
from typing import NamedTuple

from fastload.diagnosis.machine import Machine
from fastload.hardware.gpus import parse_gpu_matrix
from fastload.hardware.network import nccl_selects
from fastload.wording import counted, format_bytes, option, worded


class Finding(NamedTuple):
    kind: str
    problem: str
    fix: str


def findings(machine: Machine, nodes: int) -> list[Finding]:
    between_nodes = [*_rdma(machine), *_interfaces(machine)] if nodes > 1 else []
    found = [*_gpus(machine), *_peer_to_peer(machine), *between_nodes, *_limits(machine)]
    return [Finding(kind, worded(problem), worded(fix)) for kind, problem, fix in found]


def has_unusable_gpus(m: Machine) -> bool:
    has_gpus = bool(m.torch_problem or m.installed_gpus or m.has_mismatched_driver)
    return has_gpus and not m.capabilities and not m.asks_for_cpu


def _gpus(m: Machine) -> Iterator[Finding]:
    visible = len(m.capabilities)
    if m.torch_problem:
        problem, _, fix = m.torch_problem.partition(". ")
        yield Finding("torch-build", f"{problem}.", fix)
    elif m.has_mismatched_driver and not visible:
        yield Finding(
            "driver-mismatch",
            "The NVIDIA driver that is loaded is not the one that is installed.",
            "Reboot, as is needed after an update of the driver.",
        )
    elif m.installed_gpus and not visible:
        yield Finding(
            "no-cuda",
            f"torch sees none of the {counted(m.installed_gpus, 'GPU')}.",
            "Check CUDA_VISIBLE_DEVICES."
            if m.asks_for_cpu
            else "Check CUDA_VISIBLE_DEVICES, that torch was built with CUDA, and that the driver suits that build.",
        )
    elif m.installed_gpus > m.ranks:
        fix = (
            "Check CUDA_VISIBLE_DEVICES."
            if visible <= m.ranks
            else f"Leave out {option('procs_per_node')}, or start one task per GPU."
        )
        yield Finding("idle-gpus", f"The job uses only {m.ranks} of {m.installed_gpus} GPUs.", fix)
    if m.triton_problem:
        yield Finding("triton", "Images cannot be decoded on the GPU, nor the step compiled.", f"{m.triton_problem}.")
    if m.cpus_off_gpu_node:
        yield Finding(
            "numa",
            f"No allowed core is on the NUMA node of GPU {', '.join(map(str, m.cpus_off_gpu_node))}.",
            "Allow cores of every socket: check taskset, the container's cpuset or the scheduler's binding.",
        )


def _peer_to_peer(m: Machine) -> Iterator[Finding]:
    if m.ranks < 2 or not m.capabilities:
        return
    paths = parse_gpu_matrix(m.topology)
    over_pcie = {pair for pair, path in paths.items() if not path.startswith("NV")}
    if m.nccl.get("NCCL_P2P_DISABLE") == "1" or m.nccl.get("NCCL_P2P_LEVEL") in ("LOC", "0"):
        yield Finding(
            "p2p-off",
            "NCCL's peer-to-peer transport is switched off.",
            "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, also in /etc/nccl.conf, unless it is known to be broken here.",
        )
    elif refused := [
        pair for pair, state in parse_gpu_matrix(m.peer_access).items() if state != "OK" and pair in over_pcie
    ]:
        yield Finding(
            "p2p-unsupported",
            f"GPUs {refused[0][0]} and {refused[0][1]} have no peer-to-peer access, so their traffic goes through "
            "host memory.",
            f"If the model fits, {option('sharding', 'none')} sends the least.",
        )
    if far := [pair for pair, path in paths.items() if path in ("SYS", "NODE", "PHB")]:
        yield Finding(
            "topology",
            f"GPUs {far[0][0]} and {far[0][1]} are joined only through the CPU ({paths[far[0]]}).",
            f"If the model fits, use {option('sharding', 'none')}; or choose neighbouring GPUs with "
            "CUDA_VISIBLE_DEVICES.",
        )
    if "SrcValid+" in m.pci_details and not m.is_virtual:
        yield Finding(
            "acs",
            "PCI access control (ACS) is on, which can slow or hang peer-to-peer traffic.",
            "Switch off ACS, or VT-d or the IOMMU, in the BIOS.",
        )


def _rdma(m: Machine) -> Iterator[Finding]:
    active = [port for port in m.rdma_ports if port.active]
    if not m.capabilities or not m.rdma_ports:
        return
    if not active:
        yield Finding(
            "infiniband-down",
            f"No InfiniBand port is active ({', '.join(p.name for p in m.rdma_ports)}).",
            "If it is cabled, check the subnet manager with ibstat.",
        )
        return
    causes = {
        "Unset NCCL_IB_DISABLE, also in /etc/nccl.conf.": m.nccl.get("NCCL_IB_DISABLE") == "1",
        "Unset NCCL_NET.": m.nccl.get("NCCL_NET", "").lower() == "socket",
        "Install libibverbs (Debian: libibverbs1 and ibverbs-providers).": not m.has_libibverbs,
        "Give the container or the user access to /dev/infiniband.": not m.can_open_rdma,
    }
    if any(causes.values()) or "Using network Socket" in m.nccl_log:
        fixes = " ".join(fix for fix, applies in causes.items() if applies)
        yield Finding(
            "infiniband-unused",
            f"InfiniBand ({active[0].name}, {active[0].gbit_per_s:g} Gbit/s) is present, but NCCL uses sockets.",
            fixes or "Check NCCL_IB_HCA, and read NCCL_DEBUG=INFO.",
        )
    elif "via NET/IB" in m.nccl_log and "GDRDMA" not in m.nccl_log:
        yield Finding(
            "gpudirect",
            "InfiniBand traffic passes through host memory.",
            "Load nvidia-peermem, or use a kernel and driver with DMA-BUF.",
        )
    if m.memlock_bytes is not None:
        yield Finding(
            "memlock",
            f"Locked memory is limited to {format_bytes(m.memlock_bytes)}, and RDMA needs more.",
            "Set ulimit -l unlimited, or start the container with --ulimit memlock=-1.",
        )


def _interfaces(m: Machine) -> Iterator[Finding]:
    chosen = m.nccl.get("NCCL_SOCKET_IFNAME")
    if chosen and m.interface and m.capabilities and not nccl_selects(chosen, m.interface):
        yield Finding(
            "wrong-interface",
            f"NCCL_SOCKET_IFNAME is {chosen}, but the route to {option('addr')} leaves by {m.interface}.",
            f"Unset it, also in /etc/nccl.conf, or give {option('addr')} an address on that interface.",
        )
    # With RDMA, sockets carry only the handshake, so their speed does not matter.
    if m.capabilities and any(port.active for port in m.rdma_ports):
        return
    speed = m.interface_speeds.get(m.interface, 0)
    fastest = max(m.interface_speeds, key=m.interface_speeds.__getitem__, default="")
    if 0 < 2 * speed <= m.interface_speeds.get(fastest, 0):
        yield Finding(
            "slow-interface",
            f"Traffic leaves by {m.interface} at {speed:g} Gbit/s, while {fastest} has "
            f"{m.interface_speeds[fastest]:g}.",
            f"Give {option('addr')} the first node's address on {fastest}.",
        )
    if speed >= 25 and m.capabilities and "NCCL_SOCKET_NTHREADS" not in m.nccl:
        yield Finding(
            "socket-threads",
            f"One socket rarely fills {speed:g} Gbit/s.",
            "Try NCCL_SOCKET_NTHREADS=4 NCCL_NSOCKS_PERTHREAD=4.",
        )


def _limits(m: Machine) -> Iterator[Finding]:
    if m.cpu_quota and m.cpu_quota < m.cpus:
        yield Finding(
            "cpu-quota",
            f"A quota allows {m.cpu_quota:g} of the {m.cpus} visible cores: {m.cpu_quota / m.ranks:.3g} for each rank.",
            "fastload keeps within it. If the loader is the bottleneck, raise the container's CPU limit.",
        )
    if m.capabilities and m.ranks > 1 and m.shm_bytes is not None and m.shm_bytes < 10**9:
        yield Finding(
            "shm",
            f"/dev/shm has {format_bytes(m.shm_bytes)}, and NCCL may need 1 GB.",
            "Start the container with --shm-size=1g.",
        )
