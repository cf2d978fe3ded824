"""What only a real device can show. Plain functions, so that benchmarks/gpu_check.py runs them without pytest."""

import os
import re
import subprocess
from unittest import mock

import psutil
import torch

from fastload import Loader, MultiCrop, View, Views, convert
from tests.loader.views import crops_of, errors, worst_error
from tests.rasters import EVERY_BAND_OPERATION, scene

_EVERY_OPERATION = {
    **dict.fromkeys(("vertical_flip_probability", "rotate_probability", "stain_probability", "erase_probability"), 0.5),
    **{"rotate_degrees": 20, "randaugment": (2, 9), "mixup": 0.8, "cutmix": 1.0},
}


def _loader(path, recipe, **options):
    return Loader(path, **{"recipe": recipe, "batch_size": 4, "drop_last": False, "dtype": torch.uint8, **options})


def _reference(path, recipe, **options):
    """The numba renderer's loader, also in a rehearsal that asks for Triton's interpreter."""
    with mock.patch.dict(os.environ, FASTLOAD_RENDERER=""):
        loader = _loader(path, recipe, **options)
    assert loader.stats()["renderer"] == "numba"
    return loader


def parity(path, recipe, device, decoder):
    """Every crop against the numba renderer's. nvJPEG's arithmetic differs a little from libjpeg-turbo's."""
    worst = {}
    for dtype, level in ((torch.uint8, 1), (torch.bfloat16, 1 / 58)):
        loader = _loader(path, recipe, device=device, decoder=decoder, dtype=dtype)
        worst[str(dtype)] = float(worst_error(loader, _reference(path, recipe, dtype=dtype))) / level
        assert worst[str(dtype)] < (1 if decoder == "cpu" else 6), worst
        assert loader.stats()["renderer"] == "triton"
    return {"worst_crop_in_grey_levels": worst, "decoder_fallbacks": loader.stats()["decoder_fallbacks"]}


def parity_of_every_operation(path, recipe, device, decoder, epochs=5):
    """Thresholds and equalising magnify rounding in a few crops, so here the median counts, and the mean."""
    recipe = recipe.model_copy(update=_EVERY_OPERATION)
    ours, theirs = _loader(path, recipe, device=device, decoder=decoder), _reference(path, recipe)
    found = torch.cat([errors(ours, theirs) for _ in range(epochs)])
    assert ours.stats()["renderer"] == "triton"
    levels = {"median": float(found.median()), "mean": float(found.mean())}
    assert levels["median"] < (1 if decoder == "cpu" else 6) and levels["mean"] < (2 if decoder == "cpu" else 8), levels
    return levels


def no_stream_races(path, recipe, device, decoder, epochs=20):
    """A consumer whose stream lags far behind the host, and that drops each batch at once, still sees every pixel."""

    def sums(lagging):
        loader, totals = _loader(path, recipe, device=device, decoder=decoder), []
        load = torch.ones((4096, 4096) if device == "cuda" else (8, 8), device=device)
        for _ in range(epochs):
            for batch in loader:
                for _ in range(4 * lagging):
                    load @ load
                totals.append(torch.stack([view.sum(dtype=torch.int64) for view in crops_of(batch)]))
                if not lagging:
                    totals[-1] = totals[-1].cpu()
        return torch.stack(totals).cpu()

    expected = sums(lagging=False)
    assert torch.equal(sums(lagging=True), expected)
    if device == "cuda":
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.equal(sums(lagging=True), expected)


def own_gpu_memory():
    """This process's bytes on the GPU, and who says so. Only the driver also sees what a decoder allocates."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        listed = ""
    rows = [(int(pid), int(mib) << 20) for pid, mib in re.findall(r"^(\d+), *(\d+)$", listed, re.MULTILINE)]
    own = [used for pid, used in rows if pid == os.getpid()]
    # In a container the driver knows this process by another number, but if it lists only one, that is this one.
    if own or len(rows) == 1:
        return sum(own) or rows[0][1], "the driver"
    return torch.cuda.memory_reserved(), "torch's allocator"


def flat_memory(path, recipe, device, decoder, epochs=20):
    """This process's memory does not grow, on the host or on the GPU."""

    def used_after_epochs():
        for _ in range(epochs):
            for _ in loader:
                pass
        return psutil.Process().memory_info().rss, *(own_gpu_memory() if device == "cuda" else (0, None))

    loader = _loader(path, recipe, device=device, decoder=decoder, dtype=torch.float32)
    early_host, early_gpu, early_source = used_after_epochs()
    used_after_epochs()
    host, gpu, source = used_after_epochs()
    assert source == early_source, "Another process came to the GPU or left it."
    growth = {"host_growth_mb": (host - early_host) / 1e6, "gpu_growth_mb": (gpu - early_gpu) / 1e6}
    assert max(growth.values()) < 64, growth
    return growth | {"gpu_measured_by": source}


def parity_of_native_bands(folder, device, size):
    """The kernels for floats against the numba renderer's. Errors are in units of a band's deviation."""
    samples = [scene(seed, size + 9 * seed, size + 20, 13 if device == "cuda" else 2) for seed in range(4)]
    path = convert(samples, out=folder, pixels="native", quiet=True)["train"]
    recipe = Views(View(size=size, count=8 if device == "cuda" else 1, ops=EVERY_BAND_OPERATION))
    ours, theirs = (
        _loader(path, recipe, dtype=torch.float32, device=device),
        _reference(path, recipe, dtype=torch.float32),
    )
    found = (next(iter(ours)).images[0].cpu() - next(iter(theirs)).images[0]).abs()
    assert ours.stats()["renderer"] == "triton"
    share = float((found > 1e-4).float().mean())
    assert share < 1e-3, share
    return {"share_of_values_off_by_1e-4": share}


CHECKS = (parity, parity_of_every_operation, no_stream_races, flat_memory)
RECIPE = MultiCrop(local_size=98)
