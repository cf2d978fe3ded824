"""The options `--every` and `--min-change`."""

from dataclasses import dataclass

from fastload.errors import UsageError
from fastload.wording import option

_LONGEST_S = 1_000_000
_DEFAULT_CHANGE = 10.0  # Noise and compression move the mean of a square by less than this.


@dataclass(frozen=True)
class Sampling:
    every_s: float
    least_change: float

    @classmethod
    def of(cls, every: float | None, least_change: float | None) -> "Sampling | None":
        if every is None:
            if least_change is not None:
                raise UsageError(f"{option('min_change')} goes with {option('every')}, as in {option('every', 1)}.")
            return None
        if not 0.001 <= every <= _LONGEST_S:
            raise UsageError(
                f"{option('every')} takes seconds, from 0.001 for every frame up to {_LONGEST_S:,}, not {every!r}."
            )
        if least_change is not None and not 0 <= least_change <= 255:
            raise UsageError(f"{option('min_change')} must be a number from 0 to 255, not {least_change!r}.")
        return cls(float(every), _DEFAULT_CHANGE if least_change is None else float(least_change))

    @property
    def every_ms(self) -> int:
        return round(1000 * self.every_s)
