"""Choosing the engine for a device and a decoder, and comparing it with the CPU's before it is trusted."""

import functools
import importlib.util
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fastload import interrupts
from fastload.beton.layout import JPEG
from fastload.errors import FastloadError, UsageError, missing_extra, require_choice
from fastload.hardware.compilers import missing_for_triton
from fastload.hardware.torch_build import usable_gpus
from fastload.loader import log
from fastload.loader.augment.planner import Planner
from fastload.loader.decoders import Decoder, DecoderOptions, tuning
from fastload.loader.decoders.guard import DecoderHealth, in_one_line
from fastload.loader.io.image_set import ImageSet
from fastload.loader.io.locations import Located
from fastload.loader.io.remote_reads import locate_and_fetch
from fastload.loader.outputs.base import Output
from fastload.loader.outputs.images import ImageOutput
from fastload.loader.pipeline.engine import NativeEngine
from fastload.loader.pipeline.gpu_engine import CHUNK_BYTES, STREAMS, GpuEngine

DECODERS = ("auto", "dali", "nvimgcodec", "cpu")  # After "auto", these are in order of preference.
# This is a mean difference in grey levels. nvJPEG and libjpeg-turbo differ a little, but a wrong picture is off by
# tens.
_TOLERANCE = 4.0
_COST_OF_NO_TRITON = "images are decoded and cropped on the CPU and nothing is compiled, which is slower"

_TUNING_SAMPLES = 128

_tuned: dict[tuple[Any, ...], DecoderOptions] = {}
# Triton has failed on these devices. It would fail again for every later loader, such as each evaluation's.
_without_triton: set[torch.device] = set()


@dataclass(frozen=True)
class EngineChoice:
    engine: NativeEngine | GpuEngine
    device: torch.device
    decoder: str = "cpu"
    renderer: str = "numba"
    details: dict[str, Any] = field(default_factory=dict)
    decoding: DecoderHealth | None = None

    def stats(self) -> dict[str, Any]:
        decoder = "cpu" if self.decoding and self.decoding.is_given_up else self.decoder
        names = {"device": str(self.device), "decoder": decoder, "renderer": self.renderer}
        return {**names, "decoder_fallbacks": self.decoding.refused if self.decoding else 0, **self.details}

    @property
    def faster_decoding(self) -> str | None:
        """What the user could do to take decoding off the cores."""
        if self.device.type != "cuda":
            return 'decode and render on a GPU with device="cuda"'
        return "decode on the GPU with the dali or the nvimgcodec extra" if self.decoder == "cpu" else None


def is_installed(decoder: str) -> bool:
    return decoder == "cpu" or bool(
        importlib.util.find_spec("nvidia") and importlib.util.find_spec(f"nvidia.{decoder}")
    )


def require_installed(decoder: str) -> None:
    if decoder != "auto" and not is_installed(decoder):
        raise missing_extra(
            f"The {decoder} decoder", decoder + ("-cu12" if (torch.version.cuda or "").startswith("12") else "")
        )


def choose_engine(
    images: ImageSet,
    outputs: Sequence[Output],
    planner: Planner,
    device: str | int | torch.device,
    decoder: str,
    cores: float,
    fixed_workers: int | None,
) -> EngineChoice:
    require_choice("decoder", decoder, DECODERS)
    require_installed(decoder)
    device = _resolve_device(device)
    # With TRITON_INTERPRET=1 and this setting, the whole GPU path runs on a CPU.
    on_gpu = device.type == "cuda" or os.environ.get("FASTLOAD_RENDERER") == "triton"
    names = list(filter(is_installed, DECODERS[1:])) if decoder == "auto" else [decoder]
    if JPEG not in images.pixels.image_modes:  # The other decoders take nothing else.
        names = ["cpu"]
    if not on_gpu and (decoder == "auto" or names == ["cpu"]):
        return EngineChoice(NativeEngine(outputs), device)
    # Data that cannot be reached is not the fault of a decoder, so this comes before they are tried.
    examples = locate_and_fetch(images, np.arange(min(len(images), _TUNING_SAMPLES)))
    rejected = []

    def fallback() -> EngineChoice:
        return EngineChoice(GpuEngine(NativeEngine(outputs), device, None, use_triton=False), device)

    if decoder == "auto" and device in _without_triton:
        return fallback()
    for name in names:
        try:
            jpegs = _jpegs_among(images, examples) if on_gpu and name != "cpu" else []
            threads = fixed_workers or max(round(cores), 1)
            choice = _build(jpegs, outputs, device, name, on_gpu, threads, not fixed_workers)
            _prove(choice, examples[:4], outputs, planner)
            if choice.decoding:
                choice.decoding.trust(may_fall_back=decoder == "auto")
            break
        except Exception as error:  # Drivers, compilers and three libraries each raise errors of their own.
            if device.type == "cuda" and (missing := missing_for_triton()):
                if decoder != "auto":
                    raise FastloadError(f'{missing}. Or use decoder="auto" to fall back to the CPU.') from error
                _without_triton.add(device)
                log.warn_once_per_node(f"Warning: {missing}. Until then, {_COST_OF_NO_TRITON}.")
                return fallback()
            reason = in_one_line(error)
            rejected.append(
                f"the {name} decoder with the {'Triton' if on_gpu else 'numba'} renderer failed its check: {reason}"
            )
            if decoder != "auto":
                raise FastloadError(f'On {device}, {rejected[0]}. Use decoder="auto" to fall back.') from error
    else:
        choice = fallback()
        if device.type == "cuda":
            _without_triton.add(device)
    if rejected:
        outcome = f"Using the {choice.decoder} decoder and the {choice.renderer} renderer on {device}, since"
        log.warn_once("\n  ".join([outcome, *rejected]))
    return choice


def _resolve_device(given: str | int | torch.device) -> torch.device:
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f'device cannot be {given!r}. Use "cpu", "cuda" or "cuda:N".')
    if device.type == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus and (problem := usable_gpus()[1]):
        raise FastloadError(f"device is {given!r}. {problem}")
    if (device.index or 0) >= gpus:
        raise FastloadError(f'device is {given!r}, but torch sees {gpus} CUDA GPUs. Check nvidia-smi, or use "cpu".')
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _build(
    jpegs: list[Any],
    outputs: Sequence[Output],
    device: torch.device,
    name: str,
    use_triton: bool,
    threads: int,
    tune_threads: bool,
) -> EngineChoice:
    decoding, details = None, {}
    if name != "cpu":
        kind = _decoder_class(name)
        options = DecoderOptions(math.ceil(threads / STREAMS))
        if jpegs:
            key = name, device, options, tune_threads
            if key not in _tuned:
                rate_of = functools.partial(tuning.decoding_rate, kind, device, jpegs)
                _tuned[key] = tuning.search(rate_of, options.threads, tune_threads)
            options = _tuned[key]
        decoding = DecoderHealth(name, device, functools.partial(kind, device, options))
        details = {
            "decoder_threads": STREAMS * options.threads,
            "hw_decoder_load": options.hardware_load if use_triton else None,
        }
    engine = GpuEngine(NativeEngine(outputs), device, decoding, use_triton)
    return EngineChoice(engine, device, name, "triton" if use_triton else "numba", details, decoding)


def _decoder_class(name: str) -> type[Decoder]:
    """Each of these modules imports its library, which is optional."""
    if name == "dali":
        from fastload.loader.decoders import dali

        return dali.Decoder
    from fastload.loader.decoders import nvimgcodec

    return nvimgcodec.Decoder


def _jpegs_among(images: ImageSet, examples: Located) -> list[Any]:
    samples = examples.samples[images.image.field]
    fitting = np.cumsum(3 * samples["width"] * samples["height"]) <= CHUNK_BYTES
    stored = (
        images.image.stored_bytes(examples, row) for row in np.flatnonzero(fitting & (samples["mode"] == JPEG)).tolist()
    )
    return [jpeg for jpeg in stored if jpeg is not None]


def _prove(choice: EngineChoice, examples: Located, outputs: Sequence[Output], planner: Planner) -> None:
    """Renders a few real samples both ways. Damaged ones are left out: the loop reports them when it meets them."""
    output, indices = outputs[0], np.arange(len(examples))
    assert isinstance(output, ImageOutput)
    sizes = (examples.samples[output.column.field][side] for side in ("width", "height"))

    @interrupts.deferred()
    def render(engine: NativeEngine | GpuEngine, indices: Any) -> tuple[torch.Tensor, Any]:
        try:
            engine.set_workers(1)
            samples = examples.samples[output.column.field][indices]
            crops, _ = engine.submit(output, samples, plan[indices])()
            return torch.cat([group.to(choice.device).float().movedim(0, 2).flatten(2) for group in crops], 2), samples
        finally:
            engine.stop()

    plan = planner.draw(0, indices, *sizes)
    expected, samples = render(NativeEngine(outputs[:1]), indices)
    sound = np.flatnonzero(samples["status"] == 0)
    if not len(sound):
        return
    found, samples = render(choice.engine, sound)
    if choice.decoding and 0 < np.count_nonzero(samples["mode"] == JPEG) == choice.decoding.refused:
        raise FastloadError(choice.decoding.last_error or "it refused every image")
    level = torch.from_numpy(output.grey_level)
    error = float(((found - expected[sound]).abs() / level.to(found.device)[:, None]).mean())
    if not error <= _TOLERANCE:
        raise FastloadError(f"its crops differ from the CPU's by {error:.1f} grey levels")
