"""Testing a process group before a run relies on it. Broken peer-to-peer access hangs, or gives wrong sums."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastload.cluster.supervision.hangs import GLOO_ADVICE, NCCL_ADVICE, HangWatch, name_ranks
from fastload.errors import FastloadError

DEADLINE_S = 60.0
_EXTRA_S_PER_RANK = 1 / 16  # Connecting thousands of ranks takes minutes.


def deadline_s() -> float:
    return DEADLINE_S + _EXTRA_S_PER_RANK * dist.get_world_size()


def advice_for(device: torch.device) -> str:
    return NCCL_ADVICE if device.type == "cuda" else GLOO_ADVICE


def check_all_reduce(group: Any, device: torch.device, watch: HangWatch) -> None:
    """Runs an all-reduce under a deadline, and checks its sums. All ranks must call this."""
    if group.size() == 1:
        return
    name = f"the first all-reduce on the {device.type.upper()} among {name_ranks(dist.get_process_group_ranks(group))}"
    with watch.doing(name, deadline_s(), advice_for(device)):
        # NCCL sends small and large tensors by different means.
        for elements in (8, 1 << 22) if device.type == "cuda" else (8,):
            values = own_values(elements, group, device)
            dist.all_reduce(values, group=group)
            require_right_sums(values, group)


def own_values(elements: int, group: Any, device: torch.device) -> Tensor:
    """Whole numbers that differ by rank and by place, and whose sums are exact in fp32."""
    return _pattern(elements, device) + dist.get_rank(group) % 251


def require_right_sums(sums: Tensor, group: Any) -> None:
    """`sums` are the all-reduced `own_values`."""
    expected = _pattern(len(sums), sums.device) * group.size() + sum(place % 251 for place in range(group.size()))
    if (sums != expected).any():
        raise FastloadError(
            f"Rank {dist.get_rank()} got wrong sums from an all-reduce, so training would be silently wrong. "
            "Peer-to-peer is the usual cause: set NCCL_P2P_DISABLE=1, then look at ACS, the IOMMU and the driver."
        )


def _pattern(elements: int, device: torch.device) -> Tensor:
    return torch.arange(elements, device=device).remainder_(251).float()
