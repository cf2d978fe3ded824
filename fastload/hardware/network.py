"""InfiniBand ports, network interfaces, and NCCL's settings."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fastload.hardware.cgroups import ROOT, read_text


class RdmaPort(NamedTuple):
    name: str
    active: bool
    gbit_per_s: float
    sent_bytes: int


def rdma_ports(root: Path = ROOT) -> list[RdmaPort]:
    """`state` reads "4: ACTIVE" and `rate` "200 Gb/sec (4X HDR)"; the counter is in units of four bytes."""
    return [
        RdmaPort(
            f"{port.parent.parent.name}:{port.name}",
            read_text(port / "state").endswith(": ACTIVE"),
            _number(read_text(port / "rate")),
            4 * int(_number(read_text(port / "counters/port_xmit_data"))),
        )
        for port in sorted(root.glob("sys/class/infiniband/*/ports/*"))
    ]


def interface_speeds(root: Path = ROOT) -> dict[str, float]:
    """Gbit/s of the interfaces that are up; 0 where unknown, and for veth, which always claims 10."""
    speeds = {}
    for folder in sorted(root.glob("sys/class/net/*")):
        if read_text(folder / "operstate") in ("up", "unknown"):
            physical = (folder / "device").exists() or (folder / "bonding").exists()
            speeds[folder.name] = _number(read_text(folder / "speed")) / 1000 * physical
    return speeds


def nccl_settings(root: Path = ROOT, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The environment wins over the user's file, and that over the system's."""
    own_file = environment.get("NCCL_CONF_FILE") or f"{environment.get('HOME', '')}/.nccl.conf"
    text = "\n".join(read_text(root / name.lstrip("/")) for name in ("/etc/nccl.conf", own_file))
    in_files = dict(re.findall(r"^(NCCL_\w+)=(\S*)", text, re.MULTILINE))
    return in_files | {name: value for name, value in environment.items() if name.startswith("NCCL_")}


def nccl_selects(setting: str, interface: str) -> bool:
    """NCCL_SOCKET_IFNAME lists prefixes; a leading ^ excludes them, and a leading = makes them whole names."""
    names = setting.removeprefix("^").removeprefix("=").split(",")
    listed = interface in names if "=" in setting[:2] else interface.startswith(tuple(names))
    return listed != setting.startswith("^")


def _number(text: str) -> float:
    match = re.match(r"\d+(\.\d+)?", text)
    return float(match[0]) if match else 0.0
