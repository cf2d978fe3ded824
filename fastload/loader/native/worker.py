"""A worker thread's whole life, in compiled code.

Workers block on a pipe of tickets. A ticket is the address of a task of samples, or 0 to leave. All holders of a
task's tickets claim its samples one by one, so the oldest batch always has every worker. Whoever returns the last
ticket reports the task on a second pipe; after that no worker touches it.
"""

import math
import os
import time
from typing import Any

import numpy as np

from fastload.beton.layout import JPEG, PACKED, RAW
from fastload.jit import inlined, kernel, routine
from fastload.loader.augment.plan import GEOMETRY
from fastload.loader.native.canvas import OUTPUT
from fastload.loader.native.jpeg import library
from fastload.loader.native.jpeg.decoding import REQUEST
from fastload.loader.native.memory import atomic_add, call, copy_bytes, pointer, record

READ, DECODE, RENDER = range(3)  # A task's work ends after one of these stages.
# These modes follow those of a beton. In the first, `pointer` is the address of RGB pixels.
IN_MEMORY, MASK = 3, 4
# A sample's `file` is a descriptor, or one of these. With the first, `path` is the address of the file's name. With the
# second, `pointer` is the address of the stored bytes.
BY_PATH, FETCHED = -1, -2
UNREADABLE, UNDECODABLE, FAILS_CHECKSUM = 1, 2, 3  # A sample's status is one of these, or 0 for success.

# `target` receives the stored bytes of a READ task, or the pixels of a DECODE task.
# `checksum` covers the stored bytes and then the `row_bytes` at the address `row`. FFCV's files have no checksums, so
# their `row` is 0.
SAMPLE = np.dtype(
    [(name, "i8") for name in ("pointer", "length", "mode", "width", "height", "shrink", "target", "status")]
    + [(name, "i8") for name in ("checksum", "row", "row_bytes", "file", "path")]
)
# Workers change these atomically. The last counts the JPEGs that our own decoder left to the library.
COUNTERS = ("claimed", "tickets_left", "read_ns", "decode_ns", "render_ns", "cpu_ns", "unusual_jpegs")
# `view_targets` points to the address of each view's block of crops, one for each sample. `own_decoder` is the
# address of `decoding.decode`, or 0 while that is being compiled.
TASK = np.dtype(
    [(name, "i8") for name in (*COUNTERS, "last_stage", "count", "samples", "views", "plan", "crop_bytes")]
    + [(name, "i8") for name in ("view_targets", "output", "own_decoder")]
)
LIBC = ("read", "write", "open", "pread", "close", "clock_gettime")
WORKER = np.dtype(
    [(name, "i8") for name in ("ticket", "seconds", "nanoseconds", "tickets", "reports", *LIBC)]
    + [(name, "i8") for name in ("stored", "pixels", "scratch", "request", "decoder", "crc32")]
)
_CLAIMED, _TICKETS_LEFT, _READ_NS, _DECODE_NS, _RENDER_NS, _CPU_NS, _UNUSUAL_JPEGS = range(0, 8 * len(COUNTERS), 8)
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
_WALL, _CPU = time.CLOCK_MONOTONIC, time.CLOCK_THREAD_CPUTIME_ID


@routine
def serve(address: int) -> int:
    """Runs a worker's loop, until it reads the ticket 0."""
    while True:
        worker = record(address, 0, WORKER)
        received = call(worker["read"], (worker["tickets"], address, 8))
        if received < 0:  # A signal has interrupted the read.
            continue
        ticket = worker["ticket"]
        if received == 0 or ticket == 0:
            return 0
        task = record(ticket, 0, TASK)
        cpu_started = _now(address, _CPU)
        row = atomic_add(ticket + _CLAIMED, 1)
        while row < task["count"]:
            record(task["samples"], row, SAMPLE)["status"] = _process(address, ticket, row)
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
def _read(worker: Any, target: int, sample: Any) -> bool:
    file, offset, length, failures = sample["file"], sample["pointer"], sample["length"], 0
    if file == BY_PATH:
        file = np.int64(np.int32(call(worker["open"], (sample["path"], _OPEN_FLAGS))))
    # Reads are retried, because a signal may interrupt one on a network file system.
    while length > 0 and failures < 3:
        received = call(worker["pread"], (file, target, length, offset))
        if received > 0:
            target, offset, length = target + received, offset + received, length - received
        else:
            failures += 1
    if (sample["file"] == BY_PATH) & (file >= 0):
        call(worker["close"], (file,))
    return length == 0


@kernel
def _checksum(crc32: int, stored: int, sample: Any) -> Any:
    of_image = call(crc32, (0, stored, sample["length"])) & 0xFFFFFFFF
    return call(crc32, (of_image, sample["row"], sample["row_bytes"])) & 0xFFFFFFFF


@routine
def first_damaged(samples: int, count: int, shift: int, crc32: int) -> int:
    """The first sample that fails its checksum, or `count`. Each one's bytes lie at its `pointer` plus `shift`."""
    for row in range(count):
        sample = record(samples, row, SAMPLE)
        if sample["row"] and _checksum(crc32, sample["pointer"] + shift, sample) != sample["checksum"]:
            return row
    return count


@routine
def _decode(address: int, ticket: int, row: int, pixels: int) -> int:
    """Decodes what the sample's crops need of its JPEG. Returns 0 if that fails."""
    worker, task = record(address, 0, WORKER), record(ticket, 0, TASK)
    sample, request = record(task["samples"], row, SAMPLE), record(worker["request"], 0, REQUEST)
    left = top = np.float32(np.inf)
    right = bottom = np.float32(0)
    for view in range(task["views"]):
        crop = record(task["plan"] + (row * task["views"] + view) * task["crop_bytes"], 0, GEOMETRY)
        left = crop["left"] if crop["left"] < left else left
        top = crop["top"] if crop["top"] < top else top
        right = crop["right"] if crop["right"] > right else right
        bottom = crop["bottom"] if crop["bottom"] > bottom else bottom
    request["shrink"] = shrink = sample["shrink"]
    request["left"], request["top"] = math.floor(left / shrink), math.floor(top / shrink)
    request["right"], request["bottom"] = math.ceil(right / shrink), math.ceil(bottom / shrink)
    request["stored"], request["length"], request["pixels"] = worker["stored"], sample["length"], pixels
    request["width"], request["height"] = sample["width"], sample["height"]
    if task["own_decoder"]:
        if call(task["own_decoder"], (worker["request"], worker["scratch"])):
            return 1
        atomic_add(ticket + _UNUSUAL_JPEGS, 1)
    return library.decode(worker["request"], worker["decoder"])


@routine
def _process(address: int, ticket: int, row: int) -> int:
    worker, task = record(address, 0, WORKER), record(ticket, 0, TASK)
    sample = record(task["samples"], row, SAMPLE)
    started, mode = _now(address, _WALL), sample["mode"]
    pixels = worker["pixels"] if task["last_stage"] == RENDER else sample["target"]
    stored = pixels if (mode == RAW) | (mode == IN_MEMORY) | (task["last_stage"] == READ) else worker["stored"]
    # What is in memory already is copied too, since the decoder and the renderer read a little beyond their input.
    if (mode == IN_MEMORY) | (sample["file"] == FETCHED):
        copy_bytes(stored, sample["pointer"], sample["length"])
    elif not _read(worker, stored, sample):
        return UNREADABLE
    elif sample["row"] and _checksum(worker["crc32"], stored, sample) != sample["checksum"]:
        return FAILS_CHECKSUM
    read = _now(address, _WALL)
    atomic_add(ticket + _READ_NS, read - started)
    if task["last_stage"] == READ:
        return 0

    if mode == JPEG and not _decode(address, ticket, row, pixels):
        return UNDECODABLE
    if mode == MASK:
        output = record(task["output"], 0, OUTPUT)
        if not call(output["unpack"], (task["output"], stored, sample["length"], pixels)):
            return UNDECODABLE
    if mode == PACKED:
        output, sides = record(task["output"], 0, OUTPUT), (sample["width"], sample["height"])
        if not call(output["unpack"], (task["output"], stored, sample["length"], pixels, *sides, worker["scratch"])):
            return UNDECODABLE
    decoded = _now(address, _WALL)
    atomic_add(ticket + _DECODE_NS, decoded - read)
    if task["last_stage"] == DECODE:
        return 0

    output = record(task["output"], 0, OUTPUT)
    for view in range(task["views"]):
        crop_address = task["plan"] + (row * task["views"] + view) * task["crop_bytes"]
        crop = record(crop_address, 0, GEOMETRY)
        target = pointer(task["view_targets"], np.int64)[view]
        target += row * output["pixel_bytes"] * crop["width"] * crop["height"]
        source = pixels, sample["width"], sample["height"], sample["shrink"]
        call(output["render"], (target, task["output"], crop_address, *source, worker["scratch"]))
    atomic_add(ticket + _RENDER_NS, _now(address, _WALL) - decoded)
    return 0
