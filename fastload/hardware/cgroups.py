"""CPU and memory limits from control groups, versions 1 and 2."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def read_text(path: Path) -> str:
    """A kernel file's content, or "" where there is none."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and its ancestors, since any of them may hold the tightest limit.

    A container often sees its own group mounted as the top, so folders that do not exist are harmless.
    """
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            for mount in {controllers, controller} if controllers else {"", "unified"}:
                yield from (root / "sys/fs/cgroup" / mount / folder for folder in (relative, *relative.parents))


def cpu_quota(root: Path = ROOT) -> float | None:
    """Gives the tightest CPU quota, in cores."""
    quotas = []
    for folder in _folders("cpu", root):
        old_style = [read_text(folder / "cpu.cfs_quota_us"), read_text(folder / "cpu.cfs_period_us")]
        quota, period = read_text(folder / "cpu.max").split() or old_style
        if quota.isdigit() and period.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def memory_limit(root: Path = ROOT) -> int | None:
    """Gives the tightest memory limit, in bytes."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = (read_text(folder / name) for folder in _folders("memory", root) for name in names)
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)
