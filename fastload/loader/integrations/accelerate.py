"""What accelerate does for a DataLoader that it has prepared, done for a Loader.

accelerate's own wrapper would split a rank's batches among the ranks again, and it reads one batch ahead, which a saved
state would then skip. So a Loader tells accelerate that it is prepared already, and does the wrapper's work itself.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastload.loader.order.steps import Steps

# It takes a step's number and its batch, and gives what the loop should yield.
Delivery = Callable[[int, Any], Any]


def has_accelerator() -> bool:
    module = sys.modules.get("accelerate.state")
    return module is not None and module.is_initialized()


@contextmanager
def delivering(steps: Steps) -> Iterator[Delivery]:
    """Moves batches to the accelerator's device, and says which is the last one and how much of it is not padding.

    `accumulate` steps the optimiser at the last batch, and `gather_for_metrics` drops the padding.
    """
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.state import GradientState, PartialState
    from accelerate.utils import send_to_device

    progress, device = DataLoaderStateMixin(), PartialState().device
    progress.gradient_state = GradientState()

    def deliver(step: int, batch: Any) -> Any:
        samples = len(steps.positions(step))
        progress.end_of_dataloader = step == len(steps) - 1
        progress.remainder = samples if steps.pads and samples % steps.world_size else 0
        return send_to_device(batch, device)

    try:
        progress.begin()
        yield deliver
    finally:
        progress.end()
