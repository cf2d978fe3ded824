"""This rank's micro-batches from a given step on, with no pause between epochs."""

import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch

from fastload.cluster.supervision.hangs import name_ranks, waiting_for_data
from fastload.errors import FastloadError
from fastload.loader.augment.recipes import Recipe
from fastload.loader.pipeline.requests import Request
from fastload.training.data.micro_batches import MicroBatch
from fastload.training.data.training_data import Advise, BatchLoader, TrainingData
from fastload.training.method import Cost, Method, MicroStep
from fastload.training.parallel.topology import Topology
from fastload.wording import option


class Phase(NamedTuple):
    """Steps that share a recipe, and so the split of their batches."""

    steps: range
    recipe: Recipe
    slots: list[range]  # These are this rank's micro-batches, as places in the global batch.
    cost: Cost
    rank_batches: tuple[int, ...] = ()  # Each rank takes this many samples of a batch.


def phase_of(phases: Sequence[Phase], step: int) -> Phase:
    """A step after the run's end counts to the last phase."""
    return next((phase for phase in phases if step in phase.steps), phases[-1])


def _next_batch(batches: Iterator[Any]) -> Any:
    """Whatever goes wrong in here has harmed no weight, so it counts as a failure of the data, which saves."""
    try:
        with waiting_for_data():
            return next(batches)
    except torch.OutOfMemoryError as error:
        raise FastloadError(
            "The GPU ran out of memory while loading a batch. Lower compute.micro_batch (the overview at the start "
            f"shows it), or pass {option('set', {'compute.activation_checkpointing': True})}."
        ) from error
    except FastloadError:
        raise
    except Exception as error:  # A data set of the user's own may raise anything, and its traceback shows where.
        raise FastloadError("Loading a batch failed:", *traceback.format_exc().splitlines()[-40:]) from error


class Feed:
    def __init__(
        self,
        data: TrainingData,
        method: Method,
        phases: Sequence[Phase],
        first_step: int = 0,
        on_advice: Advise | None = None,
    ) -> None:
        """`method` is a training step's own, and its settings have no "auto" order left."""
        self._data, self._method, self._phases, self._on_advice = data, method, phases, on_advice
        self._settings = settings = method.settings
        self._order = data.order(settings, [phase.recipe for phase in phases], warn=on_advice is not None)
        self._earlier_waits = 0.0, 0.0
        self._phase = phase_of(phases, first_step)
        self.loader = self._open(settings.data.decoder)

    @property
    def waits(self) -> tuple[float, float]:
        """The seconds spent waiting for data, and the part of them that was for object storage."""
        data_s, network_s = self._earlier_waits
        return data_s + self.loader.wait_s, network_s + self.loader.network_wait_s

    @property
    def decoder_to_reuse(self) -> str:
        """For the run's other loaders, so that they do not try again the decoders that this one passed over."""
        stats = self.loader.stats()
        is_mixed = (stats.get("decoder"), stats.get("renderer")) == ("cpu", "triton")
        return "cpu" if is_mixed else self._settings.data.decoder

    def agree_on_decoder(self, topology: Topology, say: Callable[[str], None]) -> None:
        """GPU decoders round differently from the CPU's, so either all ranks use one, or none. All must call this."""
        own = self.loader.stats().get("decoder", "cpu")
        on_cpu = [rank for rank, name in enumerate(topology.gather(own)) if name == "cpu"]
        if 0 < len(on_cpu) < topology.world_size:
            say(f"Warning: all ranks decode on the CPU, since {name_ranks(on_cpu)} cannot on the GPU.")
        if on_cpu and own != "cpu":
            self.loader = self._open("cpu")

    def micro_batches(
        self, steps: range, phase_at: Callable[[int], Phase] | None = None
    ) -> Generator[MicroBatch, None, None]:
        """`phase_at` is for phases whose ends are not known ahead. It is asked about a step only when that is due."""
        for phase, own_steps in groupby(steps, phase_at or partial(phase_of, self._phases)):
            if phase is not self._phase:
                self._phase, self._earlier_waits = phase, self.waits
                self.loader = self._open(self.decoder_to_reuse)
            first = next(own_steps)
            ahead = range(first, steps.stop if phase_at else min(phase.steps.stop, steps.stop))
            yield from self._within_phase(chain([first], own_steps), ahead)  # noqa: B031

    def _within_phase(self, steps: Iterable[int], ahead: range) -> Generator[MicroBatch, None, None]:
        """The loader may work on any of the steps `ahead`, which begin with `steps`."""
        all_slots, longest = self._phase.slots, max(map(len, self._phase.slots))
        requests = (self._request(step, slots) for step in ahead for slots in all_slots)
        with closing(self.loader.batches(requests)) as batches:
            for step in steps:
                for slots in all_slots:
                    micro_step = MicroStep(step, slots, longest, len(slots) / self._settings.batch_size)
                    yield MicroBatch(self._method.prepare(_next_batch(batches), micro_step), micro_step)

    def _request(self, step: int, slots: range) -> Request:
        epoch, start = self._data.periods[-1].place(step, self._settings.batch_size)
        return Request.at(self._order, epoch, start + slots.start, start + slots.stop)

    def _open(self, decoder: str) -> BatchLoader:
        longest = max(map(len, self._phase.slots))
        return self._data.open_loader(self._method, self._phase.recipe, longest, decoder, self._on_advice)
