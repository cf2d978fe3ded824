"""New processes get functions and classes by importing them. This says so, where that cannot work."""

import io
import os
import pickle
import sys
import types
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastload.errors import UsageError
from fastload.wording import option

_MOVE = (
    "Move it to the top level of a .py file and import it from there, or use one process: "
    f"{option('procs_per_node', 1)}."
)


class _MainNames(pickle.Pickler):
    """Notes the functions and classes that a pickle would look up in the main module."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.names: list[str] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__":
            self.names.append(obj.__qualname__.partition(".")[0])
        return NotImplemented


def names_from_main(function: object, args: tuple[Any, ...]) -> list[str]:
    """Those that the new processes must find in the main script. Raises if they could not import something."""
    pickler = _MainNames()
    try:
        pickler.dump(function)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(f"New processes cannot import what they are to run ({error}). {_MOVE}") from None
    for argument in args:
        with suppress(Exception):  # Queues and the like can be pickled only while a process starts.
            pickler.dump(argument)
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", None)
    is_found = main.__spec__ is not None or (script is not None and Path(script).is_file())
    if pickler.names and not is_found:
        raise UsageError(f"{pickler.names[0]} was defined interactively, so new processes cannot import it. {_MOVE}")
    if script is not None and not is_found:
        raise UsageError("New processes cannot start from a program on standard input. Save it as a .py file.")
    return pickler.names


class CheckedOnArrival:
    """Unpickling this ends a new process, with the reason, if its main script lacks one of the names."""

    def __init__(self, names: list[str], failures: Any) -> None:
        self._names, self._failures = names, failures

    def __reduce__(self) -> tuple[Any, ...]:
        return _require_in_main, (self._names, self._failures)


def _require_in_main(names: list[str], failures: Any) -> None:
    for name in names:
        if not hasattr(sys.modules["__main__"], name):
            where = 'under `if __name__ == "__main__":` or interactively'
            failures.put((0, 2, f"{name} was defined {where}, so new processes cannot import it. {_MOVE}"))
            os._exit(0)  # With another status, the launcher would report this exit in place of the reason.
