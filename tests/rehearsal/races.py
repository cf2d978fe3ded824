"""Telling the stand-in which memory each kernel touches, so that it can find accesses with no order between them.

The stand-in knows every launch, event and wait, and the memory of copies and collectives. It cannot read a kernel's
arguments, so those come from torch's dispatcher and from Triton's launches. It needs STAND_IN_LAGS=1, and prints each
race to standard error. Inductor's kernels are not followed: they run on the streams of the eager ones.
"""

import ctypes
import inspect
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from fastload.loader.gpu.canvas import Canvas

_LIBRARY = ctypes.CDLL("libcuda.so.1")
_ACCESS = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool, ctypes.c_char_p]
_LIBRARY.stand_in_touch.argtypes = [ctypes.c_void_p, *_ACCESS]
_LIBRARY.stand_in_touch_from_host.argtypes = _ACCESS


def touch(address, size, writes, name):
    _LIBRARY.stand_in_touch(torch.cuda.current_stream().cuda_stream, address, size, writes, name.encode())


def touch_from_host(address, size, writes, name):
    _LIBRARY.stand_in_touch_from_host(address, size, writes, name.encode())


def _span(tensor):
    """From its first byte to its last, with any gaps."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.itemsize


def _tensors(value):
    """Those that have memory. DTensor finds shapes with fake tensors, which have none."""
    real = [leaf for leaf in tree_leaves(value) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
    return [tensor for tensor in real if tensor.numel() and not tensor.is_meta]


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:  # It comes back here as its local tensors.
            return NotImplemented
        result, name, schema = operation(*args, **kwargs or {}), str(operation), operation._schema
        if operation.is_view or name.startswith(("c10d.", "aten.record_stream", "aten.is_pinned")):
            return result
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | (kwargs or {})
        accesses = [
            (tensor, bool(argument.alias_info and argument.alias_info.is_write))
            for argument in schema.arguments
            for tensor in _tensors(given.get(argument.name))
        ]
        if "empty" in name:  # The workers fill new memory on the host. New memory on the device is left as it is.
            accesses = [(tensor, True) for tensor in _tensors(result) if not tensor.is_cuda]
        else:
            accesses += [(tensor, True) for tensor in _tensors(result)]
        # The stand-in itself sees the host's side of a copy to or from the device.
        on_device = [(tensor, writes) for tensor, writes in accesses if tensor.is_cuda]
        for tensor, writes in on_device or accesses:
            (touch if on_device else touch_from_host)(*_span(tensor), writes, name)
        return result


@contextmanager
def following_memory():
    """It covers this thread, and those that start inside it."""
    run_thread, launch, add = threading.Thread.run, JITFunction.run, Canvas.add

    def followed_thread(thread):
        with _Operations():
            run_thread(thread)

    def followed_launch(kernel, *arguments, **options):
        for tensor in _tensors(arguments):
            touch(*_span(tensor), True, f"the Triton kernel {kernel.__name__}")
        return launch(kernel, *arguments, **options)

    def followed_add(canvas, addresses, sides, shrinks, rows):
        """Its kernels find the decoded pictures through a table of addresses."""
        add(canvas, addresses, sides, shrinks, rows)
        for address, width, height in zip(addresses, *sides, strict=True):
            touch(int(address), int(3 * width * height), False, "the resizing of a decoded picture")

    with ExitStack() as stack:
        stack.enter_context(patch.object(threading.Thread, "run", followed_thread))
        stack.enter_context(patch.object(JITFunction, "run", followed_launch))
        stack.enter_context(patch.object(Canvas, "add", followed_add))
        # With this option, torch refuses to replay a graph that reads a tensor which has since been freed.
        begin = torch.cuda.CUDAGraph.capture_begin
        if "check_input_liveness" in inspect.signature(begin).parameters:
            checking = partialmethod(begin, check_input_liveness=True)
            stack.enter_context(patch.object(torch.cuda.CUDAGraph, "capture_begin", checking))
        with _Operations():
            yield


@contextmanager
def without_call(name, caller):
    """Removes one of the product's waits: the calls of a method, as "Stream.wait_event", from the function `caller`."""
    kind, method = name.split(".")
    owner = torch.Tensor if kind == "Tensor" else getattr(torch.cuda, kind)
    real, skipped = getattr(owner, method), []

    def unless_from_the_caller(*arguments):
        if sys._getframe(1).f_code.co_qualname != caller:
            return real(*arguments)
        skipped.append(name)

    with patch.object(owner, method, unless_from_the_caller):
        yield
    assert skipped, f"{caller} never called {name}"
