"""The commands. Each is one function that declares its options, and the command line is made from those.

A command imports what it needs only when it runs, so that `fastload --help` is quick.
"""

from fastload.api.comparing import compare
from fastload.api.converting import convert
from fastload.api.inspecting import bench, inspect
from fastload.api.selecting import select
from fastload.api.training import doctor, train
from fastload.api.using import embed, evaluate, export, predict, show, similar

__all__ = [
    "bench",
    "compare",
    "convert",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "inspect",
    "predict",
    "select",
    "show",
    "similar",
    "train",
]
