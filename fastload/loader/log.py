"""The loader lives in other people's programs, so it warns through `logging`."""

import functools
import logging
import os

from fastload.wording import worded


def warn(text: str) -> None:
    logging.getLogger("fastload").warning(worded(text))


warn_once = functools.cache(warn)  # Each evaluation makes new loaders, which meet the same problems again.


def warn_once_per_node(text: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        warn_once(text)
