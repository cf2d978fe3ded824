"""Ending a process soon after its run, since nothing can time that part of a budget."""

import atexit
import gc

from fastload.training.request import RunRequest
from fastload.wording import caller


def shorten_exit(request: RunRequest) -> None:
    """Python's last collections take over a second for torch's objects, in the ranks and then in their launcher.

    A user's own code may count on them to close its files, so its process is left as it is.
    """
    is_built_in = type(request.method).__module__.startswith("fastload.")
    if request.settings.minutes and is_built_in and caller().is_command_line:
        atexit.register(gc.freeze)
