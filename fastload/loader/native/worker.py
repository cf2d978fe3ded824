"""A worker thread's whole life, in compiled code.

Workers block on a pipe of tickets. A ticket is the address of a parcel of samples, or 0 to leave. All holders of a
parcel's tickets claim its samples one by one, so the oldest batch always has every worker. Whoever returns the last
ticket reports the parcel on a second pipe; after that no worker touches it.
"""

import time
from typing import Any

import numba
import numpy as np

from fastload.beton.layout import JPEG
from fastload.jit import entry_point, inlined, kernel, stage
from fastload.loader.native import jpeg
from fastload.loader.native.memory import atomic_add, call, copy_bytes, pointer, record
from fastload.loader.native.render import OUTPUT, render
from fastload.loader.plan import CROP

READ, DECODE, RENDER = range(3)  # A parcel's work ends after one of these stages.
IN_MEMORY = 2  # In this image mode, which is neither JPEG nor RAW, `pointer` is the address of RGB pixels.
UNREADABLE, UNDECODABLE, FAILS_CHECKSUM = 1, 2, 3  # A sample's status is one of these, or 0 for success.

# `target` receives the stored bytes of a READ parcel, or the pixels of a DECODE parcel.
# `checksum` covers the stored bytes and then the `row_bytes` at the address `row`. FFCV's files have no checksums, so
# their `row` is 0.
SAMPLE = np.dtype(
    [(name, "i8") for name in ("pointer", "length", "mode", "width", "height", "shrink", "target", "status")]
    + [(name, "i8") for name in ("checksum", "row", "row_bytes")]
)
# Workers change these atomically.
COUNTERS = ("claimed", "tickets_left", "read_ns", "decode_ns", "render_ns", "cpu_ns")
# `view_targets` points to the address of each view's (samples, 3, size, size) block.
PARCEL = np.dtype(
    [(name, "i8") for name in (*COUNTERS, "last_stage", "count", "samples", "views", "plan", "view_targets", "output")]
)
LIBC = ("read", "write", "pread", "clock_gettime")
WORKER = np.dtype(
    [(name, "i8") for name in ("ticket", "seconds", "nanoseconds", "tickets", "reports", "file", *LIBC)]
    + [(name, "i8") for name in ("stored", "pixels", "scratch", "decoder", "crc32")]
)
_CLAIMED, _TICKETS_LEFT, _READ_NS, _DECODE_NS, _RENDER_NS, _CPU_NS = range(0, 8 * len(COUNTERS), 8)
_WALL, _CPU = time.CLOCK_MONOTONIC, time.CLOCK_THREAD_CPUTIME_ID


@entry_point((numba.int64,))
def serve(address: int) -> None:
    """Returns on ticket 0. Address 0 only compiles."""
    while address:
        worker = record(address, 0, WORKER)
        received = call(worker["read"], (worker["tickets"], address, 8))
        if received < 0:  # A signal has interrupted the read.
            continue
        ticket = worker["ticket"]
        if received == 0 or ticket == 0:
            return
        parcel = record(ticket, 0, PARCEL)
        cpu_started = _now(address, _CPU)
        row = atomic_add(ticket + _CLAIMED, 1)
        while row < parcel["count"]:
            record(parcel["samples"], row, SAMPLE)["status"] = _process(address, ticket, row)
            row = atomic_add(ticket + _CLAIMED, 1)
        atomic_add(ticket + _CPU_NS, _now(address, _CPU) - cpu_started)
        if atomic_add(ticket + _TICKETS_LEFT, -1) == 1:
            while call(worker["write"], (worker["reports"], address, 8)) < 0:
                pass


@inlined
def _now(address: int, clock: int) -> Any:
    worker = record(address, 0, WORKER)
    call(worker["clock_gettime"], (clock, address + 8))
    return worker["seconds"] * 1_000_000_000 + worker["nanoseconds"]


@kernel
def _read(worker: Any, target: int, offset: int, length: int) -> bool:
    failures = 0
    # Reads are retried, because a signal may interrupt one on a network file system.
    while length > 0 and failures < 3:
        received = call(worker["pread"], (worker["file"], target, length, offset))
        if received > 0:
            target, offset, length = target + received, offset + received, length - received
        else:
            failures += 1
    return length == 0


@kernel
def _checksum(worker: Any, stored: int, sample: Any) -> Any:
    of_image = call(worker["crc32"], (0, stored, sample["length"])) & 0xFFFFFFFF
    return call(worker["crc32"], (of_image, sample["row"], sample["row_bytes"])) & 0xFFFFFFFF


@kernel
def _needed_box(parcel: Any, row: int, shrink: int) -> tuple[int, int, int, int]:
    left = top = 1 << 30
    right = bottom = 0
    for view in range(parcel["views"]):
        crop = record(parcel["plan"], row * parcel["views"] + view, CROP)
        left = crop["left"] if crop["left"] < left else left
        top = crop["top"] if crop["top"] < top else top
        right = crop["left"] + crop["width"] if crop["left"] + crop["width"] > right else right
        bottom = crop["top"] + crop["height"] if crop["top"] + crop["height"] > bottom else bottom
    return left // shrink, top // shrink, (right + shrink - 1) // shrink, (bottom + shrink - 1) // shrink


@stage
def _process(address: int, ticket: int, row: int) -> int:
    worker, parcel = record(address, 0, WORKER), record(ticket, 0, PARCEL)
    sample = record(parcel["samples"], row, SAMPLE)
    started = _now(address, _WALL)
    pixels = worker["pixels"] if parcel["last_stage"] == RENDER else sample["target"]
    stored = worker["stored"] if sample["mode"] == JPEG and parcel["last_stage"] != READ else pixels
    if sample["mode"] == IN_MEMORY:  # The pixels are copied, since the renderer reads a little beyond an image.
        copy_bytes(pixels, sample["pointer"], sample["length"])
    elif not _read(worker, stored, sample["pointer"], sample["length"]):
        return UNREADABLE
    elif sample["row"] and _checksum(worker, stored, sample) != sample["checksum"]:
        return FAILS_CHECKSUM
    read = _now(address, _WALL)
    atomic_add(ticket + _READ_NS, read - started)
    if parcel["last_stage"] == READ:
        return 0

    shrink, width = sample["shrink"], sample["width"]
    if sample["mode"] == JPEG:
        decoder, box = record(worker["decoder"], 0, jpeg.DECODER), _needed_box(parcel, row, shrink)
        if not jpeg.decode(decoder, stored, sample["length"], width, sample["height"], shrink, box, pixels):
            return UNDECODABLE
    decoded = _now(address, _WALL)
    atomic_add(ticket + _DECODE_NS, decoded - read)
    if parcel["last_stage"] == DECODE:
        return 0

    output, pitch = record(parcel["output"], 0, OUTPUT), 3 * ((width + shrink - 1) // shrink)
    for view in range(parcel["views"]):
        crop = record(parcel["plan"], row * parcel["views"] + view, CROP)
        target = (
            pointer(parcel["view_targets"], np.int64)[view] + row * 3 * crop["size"] * crop["size"] * output["itemsize"]
        )
        render(target, output, pixels, pitch, shrink, crop, worker["scratch"])
    atomic_add(ticket + _RENDER_NS, _now(address, _WALL) - decoded)
    return 0
