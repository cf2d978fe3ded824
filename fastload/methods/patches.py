"""Refusing crops that a backbone's patches do not divide."""

from fastload.errors import UsageError
from fastload.loader.augment.views import Shape, scaled, sides_of
from fastload.training.config.settings import RunSettings
from fastload.weights.sizes import as_given
from fastload.wording import option


def is_whole(size: Shape, patch: int) -> bool:
    return not any(side % patch for side in sides_of(size))


def require_whole_patches(model: str, patch: int, size: Shape, settings: RunSettings) -> None:
    """Checks `size`, which is that of `crop_size_key`, and the schedule's sizes. It names the nearest that works."""
    if not is_whole(size, patch):
        raise UsageError(
            f"{model} has patches of {patch} px, so it cannot take {as_given(size)} px. The nearest is "
            f"{option('size', as_given(scaled(size, 1, patch)))}."
        )
    for _, side in settings.size_schedule:
        if side % patch:
            raise UsageError(
                f"{model} has patches of {patch} px, so size_schedule cannot have {side} px. The nearest is "
                f"{scaled(side, 1, patch)}."
            )
