"""The fastload command, with bf16 products done as a GPU does them: summed in fp32, and rounded once.

A CPU without bf16 instructions does its own ten times slower. The ranks import this file too, so it holds for them.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastload import cli
from fastload.training import loop

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class _InFp32(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return operation(*(tensor.float() for tensor in args), **kwargs or {}).bfloat16()
        return operation(*args, **kwargs or {})


def _train(*arguments: Any, train: Any = loop.train) -> None:
    with _InFp32():
        train(*arguments)


loop.train = _train

if __name__ == "__main__":
    cli.main()
