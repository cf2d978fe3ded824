"""The built-in methods, and finding the method that a user means."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastload.errors import UsageError, suggestion
from fastload.methods.classify.method import Classify
from fastload.methods.contrastive.method import Contrastive
from fastload.methods.dinov2.method import Dinov2
from fastload.methods.distill.method import Distill
from fastload.methods.segment.method import Segment
from fastload.training.advanced_method import AdvancedMethod
from fastload.training.config.settings import RunSettings
from fastload.training.method import Method
from fastload.wording import option

BUILT_IN: dict[str, type[AdvancedMethod]] = {
    "dinov2": Dinov2,
    "distill": Distill,
    "contrastive": Contrastive,
    "classify": Classify,
    "segment": Segment,
}
DEFAULT = "dinov2"


def name_in(values: Mapping[str, Any]) -> str:
    """The method of a preset or of saved settings. Those of the default method need not name it."""
    return str(values.get("method", DEFAULT))


def implied_by(changes: Mapping[str, Any]) -> str | None:
    """The built-in method whose own flags were given. A later one in the table wins."""
    return next((name for name, kind in reversed(BUILT_IN.items()) if kind.is_implied_by(changes)), None)


def name_of(method: Method) -> str:
    kind = type(method)
    names = (name for name, built_in in BUILT_IN.items() if kind is built_in)
    return next(names, f"{kind.__module__}:{kind.__qualname__}")


def given_method(method: object) -> Method:
    """Finds the method that --method names: a built-in name, module:Class, or from Python a Method itself."""
    if isinstance(method, str):
        method = BUILT_IN.get(method) or _imported(method)
    if isinstance(method, type) and issubclass(method, Method):
        try:
            method = method()
        except TypeError as error:
            raise UsageError(f"The method cannot be made without arguments ({error}). Give them defaults.") from None
    if not isinstance(method, Method):
        raise UsageError(f"{option('method')} must be a subclass of fastload.Method, and {method!r} is not.")
    if not (isinstance(method.Settings, type) and issubclass(method.Settings, RunSettings)):
        raise UsageError(f"Write {type(method).__name__}'s settings as `class Settings(fastload.Method.Settings):`.")
    return method


def named_in_settings(name: object, origin: object) -> Method:
    """A settings file may come from anywhere, so it cannot make fastload import a module."""
    if isinstance(name, str) and ":" in name:
        raise UsageError(f"{origin} is for the method {name}. To run that code, pass {option('method', name)} too.")
    return given_method(str(name))


def _imported(name: str) -> object:
    module, _, attribute = name.partition(":")
    if module.endswith(".py") and not attribute:
        raise UsageError(f"Name the class too, as in {module}:MyMethod.")
    if not (module and attribute):
        raise UsageError(
            f"There is no method {name!r}. {suggestion(name, [*BUILT_IN, 'module:Class', 'file.py:Class'])}"
        )
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).absolute().parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))  # The ranks inherit this.
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        is_own = f"{module}.".startswith(f"{error.name}.")
        problem = f"there is no {module} in {folder} or among the packages" if is_own else f"it needs {error.name}"
        raise UsageError(f"The method {name} cannot be imported: {problem}.") from None
    if not hasattr(imported, attribute):
        known = [key for key, value in vars(imported).items() if isinstance(value, type) and issubclass(value, Method)]
        raise UsageError(f"{imported.__file__} has no {attribute}. {suggestion(attribute, known) if known else ''}")
    return getattr(imported, attribute)
