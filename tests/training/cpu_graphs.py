"""CUDA graphs imitated on the CPU, with real values.

A capture records torch's operations and their tensors, and leaves no trace in any tensor that existed before. A replay
runs those operations again into the same memory, and no Python of the step. So a number that a real graph would freeze
is frozen here too, and a tensor that was replaced is not seen.
"""

from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastload.training.compilation import cuda_graph


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._operations, self._own, self._before = [], set(), {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        inputs = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}))
        given = {_address(tensor): tensor.untyped_storage() for tensor in _tensors(inputs)}
        for address in given.keys() - self._own - self._before.keys():
            self._before[address] = given[address], given[address].clone()
        result = operation(*args, **kwargs or {})
        new = {n: tensor.detach() for n, tensor in enumerate(_tensors(result)) if _address(tensor) not in given}
        self._own |= set(map(_address, new.values()))
        if torch.Tag.inplace_view not in operation.tags:
            self._operations.append((operation, inputs, new))
        return result

    def undo(self):
        for storage, values in self._before.values():
            storage.copy_(values)

    @torch.no_grad()
    def replay(self):
        for operation, (args, kwargs), outputs in self._operations:
            results = _tensors(operation(*args, **kwargs))
            for number, output in outputs.items():
                output.copy_(results[number])

    def reset(self):
        self._operations = None


def capture(function, stream):
    graph = Graph()
    try:
        with graph:
            return graph, function()
    finally:
        graph.undo()


def install(monkeypatch):
    """Returns the stand-in for torch.cuda, whose free memory a test may change."""
    cuda = MagicMock(memory_reserved=lambda: 0, mem_get_info=lambda: (1 << 40, 1 << 40))
    monkeypatch.setattr(cuda_graph, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(cuda_graph.capturing, "capture", capture)
    return cuda
