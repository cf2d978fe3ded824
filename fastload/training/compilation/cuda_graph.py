"""Replaying a step's forward and backward passes, and the collectives among them, as one CUDA graph.

A graph repeats kernels at fixed addresses, and runs no Python. So whatever changes from step to step either arrives in
the batch, or is changed in place as the weights are. The update stays outside, with its rates, merges and the method's
`after_step`: it is only a few launches.
"""

import sysconfig
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import fastload
from fastload import capturing
from fastload.errors import summary_of
from fastload.terminal import say
from fastload.training.compilation.graph_inputs import GraphFailure, GraphInputs
from fastload.training.data.micro_batches import MicroBatch, StepSums
from fastload.training.monitoring.stopwatch import Stopwatch
from fastload.training.parallel.topology import Topology

Passes = Callable[[Iterator[MicroBatch], int], StepSums]

# A graph needs all its micro-batches before it starts. With more of them, each usually fills the memory, and then it
# keeps the GPU busy for far longer than the host needs to launch it.
MOST_MICRO_BATCHES = 4
# Nothing else can borrow a graph's memory between steps. The update, a merge and a checkpoint need up to this many
# gradients' worth beside it, and the loader needs this many steps' batches.
_SPARE_GRADIENTS, _SPARE_BATCHES, _SPARE_BYTES, _MARGIN = 4, 3, 1 << 30, 1.05


def explained(error: Exception) -> str:
    """Why a step failed under a graph, with the last line of the user's own code on the way, if there is one."""
    libraries = *fastload.__path__, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, libraries))]
    text = summary_of(error)
    if "not permitted when stream is capturing" in text:
        text = "the step waits for the GPU, as item() and `if tensor` do. Keep such values in tensors"
    return f"in {Path(own[-1].filename).name}:{own[-1].lineno}, {text}" if own else text


class StepGraph:
    """One step runs as usual, so that whatever is compiled or made on first use exists. The next is captured.

    NCCL needs a collective to be captured on all its ranks or on none, so they go through these stages together.
    """

    def __init__(self, topology: Topology, communication: Stopwatch) -> None:
        self._topology, self._communication = topology, communication
        self._stream = torch.cuda.Stream(topology.device)
        self.lacks_room = False  # If some rank lacks the memory for a graph, steps run as usual until `release`.
        self._needed_bytes, self._has_lacked_room = 0.0, False
        self._inputs: GraphInputs | None = None
        self._captured: tuple[torch.cuda.CUDAGraph, StepSums] | None = None
        self._last_replay: torch.cuda.Event | None = None

    def takes(self, count: int) -> bool:
        """Whether it serves a step of that many micro-batches."""
        return count <= MOST_MICRO_BATCHES and not self.lacks_room

    def run(self, passes: Passes, batches: Iterator[MicroBatch], count: int) -> StepSums:
        if not self.takes(count):
            return passes(batches, count)
        micro_batches = list(batches)
        if self._inputs is None:
            return self._warm_up(passes, micro_batches)
        self._inputs.fill(micro_batches)
        if self._captured is None:
            torch.cuda.empty_cache()
            if not all(self._topology.gather(torch.cuda.mem_get_info()[0] >= self._needed_bytes)):
                self._do_without_graph()
                return passes(iter(micro_batches), count)
            self._capture(partial(passes, iter(self._inputs.micro_batches), count))
        return self._replay()

    def release(self) -> None:
        """It never waits, so it is safe after a failure. CUDA lets a replay that is under way finish."""
        if self._captured:
            self._captured[0].reset()
        self.lacks_room, self._inputs, self._captured, self._last_replay = False, None, None, None

    def _warm_up(self, passes: Passes, micro_batches: list[MicroBatch]) -> StepSums:
        """It uses the capture's stream and inputs, and measures the memory that the capture will take."""
        self._inputs = inputs = GraphInputs(micro_batches, self._topology.device)
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            sums = passes(iter(inputs.micro_batches), len(micro_batches))
        torch.cuda.current_stream().wait_stream(self._stream)
        spare = _SPARE_GRADIENTS * sums.gradient.nbytes + _SPARE_BATCHES * inputs.bytes + _SPARE_BYTES
        self._needed_bytes = _MARGIN * (torch.cuda.memory_reserved() - reserved) + spare
        return sums

    def _do_without_graph(self) -> None:
        if self._topology.leads_node and not self._has_lacked_room:
            say("The step runs without a CUDA graph, since too little memory is free for one.")
        self.lacks_room, self._has_lacked_room, self._inputs = True, True, None

    def _capture(self, passes: Callable[[], StepSums]) -> None:
        """A capture runs nothing, so a rank that fails here leaves no other waiting. All then raise together."""
        own = None
        try:
            with self._communication.capturing():
                self._captured = capturing.capture(passes, self._stream)
        except Exception as error:  # CUDA, NCCL, FSDP and the method's own code each have errors of their own.
            own = explained(error)
        if problem := self._topology.first_problem(own):
            self.release()
            raise GraphFailure(own or problem)

    def _replay(self) -> StepSums:
        assert self._captured
        graph, sums = self._captured
        graph.replay()
        self._communication.note_replay()
        # The host stays at most one step ahead. Otherwise it would queue a step, and hold its batch, for as long as the
        # loader could supply them. The GPU has the whole new step to work on while the host waits.
        earlier, self._last_replay = self._last_replay, torch.cuda.Event(blocking=True)
        self._last_replay.record()
        if earlier and not earlier.query():
            earlier.synchronize()
        # The method may keep the statistics, and the next replay writes over the graph's own.
        return sums._replace(statistics=sums.statistics.clone())
