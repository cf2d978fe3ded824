"""Habits that work in a plain training loop, but would go wrong here without a word. Each is refused by name."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fastload.errors import FastloadError, UsageError
from fastload.training.method import Method
from fastload.training.parallel.flat_params import FlatParams, local
from fastload.wording import option


@contextmanager
def leaving_weights_alone(method: Method, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Wraps `setup`, and refuses a write to the weights there.

    They are still to be filled and are NaN until then, so any write shows.
    """
    with torch.no_grad():
        values = [local(parameter).fill_(torch.nan) for parameter in parameters]
    learning = [parameter.requires_grad for parameter in parameters]
    yield
    was_written = torch.stack([(~tensor.isnan()).any() for tensor in values]).any()
    if was_written or learning != [parameter.requires_grad for parameter in parameters]:
        raise FastloadError(
            f"{type(method).__name__}.setup changes the model's parameters, which are filled only afterwards. "
            "Load, initialise and freeze them in `build`."
        )


@contextmanager
def keeping_no_length(method: Method) -> Iterator[None]:
    """Wraps `build` and `setup`. Under a time budget, whatever they made of the run's length would go stale."""
    hidden = {name: vars(method).pop(name) for name in ("total_steps", "lengths") if method.settings.minutes}
    try:
        yield
    except AttributeError as error:
        if error.name not in hidden:
            raise
        raise UsageError(
            f"{type(method).__name__} reads self.{error.name} in `build` or `setup`, but under {option('minutes')} "
            f"that changes as the run goes. Read it in `schedule` or `prepare`, or pass {option('epochs')}."
        ) from None
    finally:
        vars(method).update(hidden)


def require_recipes_by_share(method: Method) -> None:
    """Under a time budget, the step at which a recipe begins is taken as a share of the run."""
    longer = copy.copy(method)
    longer.total_steps, longer.lengths = 2 * method.total_steps, tuple(2 * length for length in method.lengths)
    if (last := max(method.recipes())) and last == max(longer.recipes()):
        raise UsageError(
            f"{type(method).__name__}.recipes names step {last:,} whatever the run's length. For {option('minutes')}, "
            f"make that a share of self.lengths[0], or pass {option('epochs')}."
        )


def require_live_state(method: Method) -> None:
    """Resuming and merging write into these tensors, so a copy would lose what they write."""
    first, second = method.state(), method.state()
    for name, tensor in first.items():
        if not isinstance(tensor, Tensor) or tensor.data_ptr() != second[name].data_ptr():
            raise FastloadError(
                f"{type(method).__name__}.state must give {name!r} as a tensor that the method keeps, such as one "
                "made in `setup`. Resuming writes the saved values into it."
            )


def require_same_learners(method: Method, moving: FlatParams, fixed: FlatParams) -> None:
    for weights, learns in ((moving, True), (fixed, False)):
        for name, parameter in weights.parameters.items():
            if parameter.requires_grad != learns:
                raise FastloadError(
                    f"{type(method).__name__} changes whether {name} requires a gradient, but `build` settles that. "
                    "To hold it still for a while, give its group a rate of its own that the schedule keeps at 0."
                )


def require_only_own_parameters(method: Method, loss: Tensor) -> None:
    own, nodes, seen = set(method.model.parameters()), [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter) and leaf not in own:
            raise FastloadError(
                f"{type(method).__name__}.loss uses a parameter of the shape {tuple(leaf.shape)} that is not in "
                "self.model, so it would never learn. Make it part of what `build` returns, and reach it through "
                "self.model. A module that should not learn goes in `build_frozen`."
            )


@contextmanager
def noting_calls_from_outside(model: nn.Module) -> Iterator[list[str]]:
    """Yields the names of the layers with weights that get called outside a call of `model` itself."""
    names: list[str] = []
    open_calls: list[None] = []

    def note(name: str) -> None:
        if not open_calls:
            names.append(name)

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: open_calls.append(None)))
        hooks.enter_context(model.register_forward_hook(lambda *_: open_calls.pop()))
        for name, layer in model.named_modules():
            if layer is not model and list(layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: note(name)))
        yield names
