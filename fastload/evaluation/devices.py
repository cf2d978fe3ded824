"""Using every GPU of a machine for inference, with one thread for each.

Threads need no process group and no `__main__` guard, so this works in a notebook and in any script.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import nn

from fastload.hardware.torch_build import usable_gpus
from fastload.loader.order.ranks import in_process_group
from fastload.terminal import warn

Result = TypeVar("Result")


def inference_devices() -> list[torch.device]:
    """A rank of a process group keeps to its own GPU."""
    gpus, problem = usable_gpus()
    if problem:
        warn(*f"running on the CPU. {problem}".splitlines())
    if gpus and in_process_group():
        return [torch.device("cuda", torch.cuda.current_device())]
    return [torch.device("cuda", number) for number in range(gpus)] or [torch.device("cpu")]


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


@contextmanager
def allowing_tf32(is_allowed: bool) -> Iterator[None]:
    """With TF32, a GPU multiplies fp32 numbers several times as fast, and keeps about three digits."""
    products, convolutions = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("high" if is_allowed else "highest")
    torch.backends.cudnn.allow_tf32 = is_allowed
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        torch.backends.cudnn.allow_tf32 = convolutions


def spread(
    work: Callable[[int, range], Generator[Result, None, None]], jobs: range, devices: Sequence[torch.device]
) -> Generator[Result, None, None]:
    """Deals the jobs to the devices in turn, and yields their results in the jobs' order.

    `work` gets a device's place in `devices` and that device's jobs. It must yield one result for each job.
    """
    count = min(len(devices), len(jobs))
    workers = [work(place, jobs[place::count]) for place in range(count)]

    def advance(place: int) -> Result:
        with torch.no_grad(), torch.cuda.device(devices[place]) if devices[place].type == "cuda" else nullcontext():
            return next(workers[place])

    with ExitStack() as cleanup:
        for worker in workers:
            cleanup.callback(worker.close)
        if count == 1:
            yield from (advance(0) for _ in jobs)
            return
        threads = [ThreadPoolExecutor(1, "fastload-device") for _ in workers]
        for thread in threads:
            cleanup.callback(thread.shutdown, cancel_futures=True)
        pending: deque[Future[Result]] = deque()
        for number in range(len(jobs)):
            pending.append(threads[number % count].submit(advance, number % count))
            if number < count:  # A first job compiles and times the loader, which the devices must not do at once.
                wait([pending[-1]])
            if len(pending) >= 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
