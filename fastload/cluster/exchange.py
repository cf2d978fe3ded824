"""Small values between ranks, as JSON. torch's own functions for objects unpickle, which lets the sender run code."""

import json
from typing import Any

import torch
import torch.distributed as dist


def gather(value: Any, group: Any = None) -> list[Any]:
    """Every rank's value, as JSON gives it back: tuples arrive as lists. All ranks of `group` must call this."""
    ranks, text = dist.get_world_size(group), json.dumps(value).encode()
    longest = torch.tensor([len(text)], device="cpu")
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
    texts = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(texts, own, group)
    return [json.loads(each.numpy().tobytes()) for each in texts]
