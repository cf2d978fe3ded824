"""What one optimiser does differently from another. `optimizer.py` does the rest, and `registry.py` lists them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:  # It takes a second to import, and a launcher needs only what a rule declares.
    from fastload.training.parallel.flat_params import FlatParams
    from fastload.training.parallel.topology import Topology


class RuleContext(NamedTuple):
    """What a rule is told before its first step."""

    params: "FlatParams"
    hidden_matrices: list[str]  # These name the parameters that are matrices of hidden layers.
    is_hidden: Tensor  # (rows, 1). It is true for their rows.
    ranks: "Topology"  # These ranks take each step together, and must end it with the same weights.
    dtype: torch.dtype  # The model computes in this precision.
    wire: str  # Gradients cross between nodes in this one.


class Update(NamedTuple):
    """One step on this rank's part of all parameters, which lie in one matrix. Each row belongs to one parameter.

    A step whose gradient is not finite is skipped. The host never waits to learn that, so the rule still runs, with a
    gradient and rates of 0. It must then leave its state as it is.
    """

    weights: Tensor  # (rows, ROW), in fp32.
    gradient: Tensor  # (rows, ROW). It is unscaled and clipped, and the rule may overwrite it.
    state: tuple[Tensor, ...]  # Each is (rows, ROW), in the order of the rule's `state_names`.
    lr: Tensor  # (rows, 1)
    weight_decay: Tensor  # (rows, 1)
    taken: Tensor  # It is 1, or 0 if the step is skipped.
    number: Tensor  # It counts from 1, without the skipped steps. In fp32, a power of it would lose its fifth digit.
    params: "FlatParams"  # This finds each parameter in the matrix, and gathers it from the shards.

    def move_average(self, average: Tensor, value: Tensor, beta: float) -> None:
        """average ← beta · average + (1 − beta) · value, unless the step is skipped."""
        average.lerp_(value, self.taken * (1 - beta))

    def only(self, rows: Tensor) -> "Update":
        """The same step with no rate, and no moving of averages, except where `rows` is true. That is (rows, 1)."""
        return self._replace(lr=self.lr * rows, taken=self.taken * rows)


@dataclass
class UpdateRule(ABC):
    """A subclass is a dataclass. Each of its fields gets the value of the `optim` setting of that name."""

    # The rule keeps one fp32 value of each of these for every weight, starting at 0. They are sharded as the weights
    # are, count in the estimate of memory, and are saved as NAME.PARAMETER.
    state_names: ClassVar[tuple[str, ...]] = ()
    # A rule that calls `params.whole`, or any other collective, must set this, since compiled code cannot hold one.
    gathers: ClassVar[bool] = False

    def setup(self, context: RuleContext) -> None:  # noqa: B027
        """All ranks call it together, before the first step."""

    @abstractmethod
    def apply(self, update: Update) -> None:
        """Changes the weights and the state in place, without reading any value back from the device."""

    def describe(self) -> str:
        """A line for the overview at the start of a run, if the rule has chosen anything."""
        return ""

    def working_bytes(self, own: float, largest: int, topology: "Topology", dtype: torch.dtype) -> float:
        """The further memory that `apply` needs on a rank that holds `own` weights of a model that computes in `dtype`.

        No parameter has more than `largest` weights.
        """
        return 0
