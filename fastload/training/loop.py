"""One rank's training loop: step, and in between log, save and evaluate."""

import gc
from contextlib import ExitStack, closing, nullcontext

import torch

from fastload.cluster import rank
from fastload.cluster.supervision.hangs import HangWatch
from fastload.errors import FastloadError
from fastload.loader.io.readahead import impatient_when
from fastload.runs.metrics import Line
from fastload.storage.retrying import patience_s
from fastload.terminal import progress
from fastload.training import first_vectors
from fastload.training.budget.exiting import shorten_exit
from fastload.training.compilation import regions
from fastload.training.data.failure_guard import DataFailure, FailureGuard
from fastload.training.data.feed import Phase
from fastload.training.intervals import Duties
from fastload.training.monitoring.monitor import Monitor
from fastload.training.monitoring.profiling import profiling
from fastload.training.monitoring.speed_check import SpeedCheck
from fastload.training.monitoring.step_timeout import StepTimeout
from fastload.training.parallel.stop_flags import StopFlags
from fastload.training.parallel.topology import Topology
from fastload.training.request import RunRequest
from fastload.training.trainer import Trainer
from fastload.weights import reader
from fastload.wording import option


def take_steps(trainer: Trainer, watch: HangWatch) -> tuple[int, bool]:
    """Returns the step reached, and whether all that was due there has been done."""
    settings, topology, budget = trainer.settings, trainer.topology, trainer.budget
    train_step, intervals = trainer.train_step, trainer.intervals
    monitor = Monitor(train_step, trainer.data)
    phase = intervals.phase_at(intervals.first_step)
    speed = SpeedCheck(train_step, phase, len(trainer.data), trainer.recorder.advise_on_link)
    flags = StopFlags(topology, 60 * settings.checkpoint_minutes)
    outage_s = 2 * patience_s() if trainer.data.is_remote else 0.0
    timeout = StepTimeout(watch, topology.device, settings.compute.hang_seconds, train_step.merges.period, outage_s)
    with (
        closing(trainer.feed.micro_batches(intervals.steps_to_load, intervals.phase_at if budget else None)) as batches,
        progress(trainer.phases[-1].steps.stop, visible=topology.leads_node) as show,
        profiling(trainer.request.out if trainer.request.profile else None, intervals.steps, topology) as note_steps,
    ):
        guard, is_complete = FailureGuard(batches, topology), True
        for step in intervals.steps_to_load:
            done, earlier_phase, phase = step + 1, phase, intervals.phase_at(step)
            has_new_shapes = step == intervals.first_step or phase is not earlier_phase
            with timeout.step(done, has_new_shapes):
                with intervals.step(step, has_new_shapes), speed.step(done):
                    monitor.record(_take_step(trainer, guard, speed, step, phase, has_new_shapes))
                if train_step.merges.is_merge(done):
                    flags.receive()
                duties = intervals.duties(done, flags, trainer.evaluator.is_possible)
                # Making a line waits for the device, so it is where a hung GPU shows.
                line = monitor.line(done, phase, trainer.feed.waits) if duties.log else None
            note_steps(done)
            rank.note_progress()
            if line is not None:
                text = monitor.describe(line, intervals.total_steps, budget.own_left_s if budget else None)
                show(intervals.position(done), text)
                with watch.doing("saving or evaluating"), monitor.paused():
                    is_complete = _record(trainer, duties, line, flags, monitor.skipped_in_a_row)
            if duties.stop or not is_complete:
                break
            if train_step.merges.is_time_to_send_flags(done):
                flags.send(intervals.timings(done))
    flags.receive()
    return done, is_complete


def _record(trainer: Trainer, duties: Duties, line: Line, flags: StopFlags, skipped_in_a_row: int) -> bool:
    """Logs the line, and saves and evaluates if that is due. False if a stop cut the evaluation short."""
    trainer.checkpointer.finish_saving(wait=False)
    trainer.require_learning(line, skipped_in_a_row)
    with trainer.intervals.evaluation() if duties.evaluate else nullcontext():
        if duties.save:
            trainer.save(line["step"])
            flags.saved()
        if duties.evaluate:
            return trainer.evaluate(line["step"], line)
    trainer.recorder.log(line)
    return True


def _take_step(
    trainer: Trainer, guard: FailureGuard, speed: SpeedCheck, step: int, phase: Phase, has_new_shapes: bool
) -> torch.Tensor:
    train_step, writer, count = trainer.train_step, trainer.snapshot_writer, len(phase.slots)
    if has_new_shapes:
        train_step.node_share = trainer.topology.node_share(phase.rank_batches)
        train_step.release_graph()
    is_merge = train_step.merges.is_merge(step + 1)
    batches = guard.take(count, is_merge)
    if train_step.graph and train_step.graph.takes(count):
        # A graph needs all its micro-batches first, and could not take an earlier one in place of one that failed.
        batches = iter(list(batches))
        guard.raise_any_failure(step)
    with nullcontext() if has_new_shapes else regions.without_compiling(train_step.execution):
        with speed.passes():
            sums = train_step.accumulate_gradients(batches, count)
        guard.raise_any_failure(step)
        if writer:
            writer.wait()
        measures = train_step.update(*sums, step)
    if writer and is_merge:
        writer.copy(step + 1)
    return measures


def train(trainer: Trainer, watch: HangWatch) -> None:
    trainer.begin()
    intervals = trainer.intervals
    done, is_complete, owes_evaluation = intervals.first_step, True, trainer.owes_evaluation()
    if not intervals.steps and not owes_evaluation:
        total = "" if trainer.budget and done < intervals.total_steps else f" of {intervals.total_steps:,}"
        trainer.recorder.say(f"{trainer.request.out} is already at step {done:,}{total}. Nothing to do.")
        trainer.finish_mirroring()
        rank.note_done()
        return
    if intervals.steps:
        is_complete = first_vectors.compute(trainer.train_step, trainer.data, done, trainer.feed.decoder_to_reuse)
    if is_complete and owes_evaluation:
        with intervals.evaluation():
            is_complete = trainer.evaluate(done, {})
        if trainer.budget:
            trainer.budget.require_time()
    if is_complete and intervals.steps:
        try:
            done, is_complete = take_steps(trainer, watch)
        except DataFailure as failure:
            trainer.save_and_fail(failure.step, failure)
    trainer.end(done, is_finished=is_complete and done == intervals.total_steps)
    if is_complete and done >= intervals.steps.stop:
        rank.note_done()


def run_rank(request: RunRequest) -> None:
    shorten_exit(request)
    try:
        with ExitStack() as cleanup:
            watch = cleanup.enter_context(closing(HangWatch()))
            with reader.remembering(in_a_rank=True):
                trainer = Trainer(request, Topology.join(request.settings.sharding, watch), watch, cleanup)
            cleanup.callback(trainer.train_step.release_graph)
            gc.freeze()  # Otherwise each full collection walks through all of torch's objects, and every rank waits.
            cleanup.callback(gc.unfreeze)
            cleanup.enter_context(impatient_when(lambda: rank.stop_requested.is_set() and not rank.is_regrouping()))
            train(trainer, watch)
    except torch.OutOfMemoryError:
        raise FastloadError(
            "The GPU ran out of memory. Lower compute.micro_batch (the overview at the start shows it), or pass "
            f"{option('set', {'compute.activation_checkpointing': True})}. The run resumes from its last checkpoint."
        ) from None
    except OSError as error:
        raise FastloadError(
            f"{error.filename or request.out}: {error.strerror or error}. Mend that; the same command resumes."
        ) from None
