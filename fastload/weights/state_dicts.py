"""Finding a model's tensors in whatever a trainer has saved around them."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastload.errors import FastloadError
from fastload.models.architecture import Tensors

# Of a trainer's checkpoint, timm loads the first of these parts that it has. So the averaged weights win.
_PARTS_IN_TIMM = ("state_dict_ema", "model_ema", "state_dict", "model")
_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def model_in(state: Any) -> Tensors:
    """Gives the tensors that timm would load from a file that holds `state`, whatever the model is."""
    parts = (state.get(part) for part in _PARTS_IN_TIMM) if isinstance(state, Mapping) else ()
    tensors = next(filter(None, map(flattened, parts)), None) or flattened(state)
    return {name.removeprefix("module."): tensor for name, tensor in tensors.items()}


def flattened(state: Any) -> Tensors:
    """Names each tensor by the keys that lead to it."""
    tensors, waiting, seen = {}, deque([("", state)]), set()
    while waiting:
        prefix, value = waiting.popleft()
        if isinstance(value, Tensor):
            tensors[_WRAPPERS.sub("", prefix).removesuffix(".")] = value
        elif isinstance(value, Mapping) and id(value) not in seen:  # A dict may hold itself.
            seen.add(id(value))
            waiting += ((f"{prefix}{key}.", each) for key, each in value.items() if isinstance(key, str | int))
    return tensors


def preferred(prefixes: list[str], origin: object, student: bool) -> str:
    """Of several backbones, a teacher or an average is taken, or with `student` what it follows."""
    parts = [rf"{part}\." for part in _PARTS_IN_TIMM if not (student and "ema" in part)]
    for pattern in (".*student" if student else ".*teacher", *parts):
        prefixes = [prefix for prefix in prefixes if re.match(pattern, prefix)] or prefixes
        if len(prefixes) == 1:
            return prefixes[0]
    raise FastloadError(
        f"{origin} holds several backbones, under {', '.join(map(repr, prefixes))}. Save the one to use by itself."
    )
