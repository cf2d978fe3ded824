"""One rank's training loop: step, and in between log, save and evaluate."""

import gc
from contextlib import ExitStack, closing, nullcontext

import torch

from fastload.cluster import rank
from fastload.cluster.supervision.hangs import HangWatch
from fastload.errors import FastloadError
from fastload.storage.client import patience_s
from fastload.terminal import progress
from fastload.training.compilation import regions
from fastload.training.data.failure_guard import DataFailure, DataGuard
from fastload.training.data.feed import Phase, phase_of
from fastload.training.data.samples import is_remote
from fastload.training.monitoring.monitor import Monitor
from fastload.training.monitoring.profiling import profiling
from fastload.training.monitoring.step_timeout import Pace
from fastload.training.parallel.stop_flags import Votes
from fastload.training.parallel.topology import Topology
from fastload.training.request import RunRequest
from fastload.training.trainer import Run


def take_steps(run: Run, watch: HangWatch) -> tuple[int, bool]:
    """Returns the step reached, and whether all that was due there has been done."""
    learner, cadence, topology = run.learner, run.cadence, run.topology
    monitor = Monitor(learner, topology, run.samples, run.periods[-1])
    votes = Votes(topology, 60 * run.settings.checkpoint_minutes)
    outage_s = 2 * patience_s() if is_remote(run.samples) else 0.0
    pace = Pace(watch, topology.device, run.settings.compute.hang_seconds, learner.merges.period, outage_s)
    with (
        closing(run.feed.micro_batches(cadence.steps)) as batches,
        progress(cadence.total_steps, visible=topology.leads_node) as show,
        profiling(run.request.out if run.request.profile else None, cadence.steps, topology) as note_steps,
    ):
        guard, is_complete = DataGuard(batches, topology), True
        for step in cadence.steps:
            done, phase = step + 1, phase_of(run.phases, step)
            with pace.step(done, has_new_shapes=step == phase.steps.start):
                monitor.record(_take_step(run, guard, step, phase))
                if learner.merges.is_merge(done):
                    votes.count()
                if learner.merges.is_time_to_vote(done):
                    votes.cast()
                duties = cadence.duties(done, votes, run.evaluator.is_possible)
                # Making a line waits for the device, so it is where a hung GPU shows.
                line = monitor.line(done, phase, run.feed.waits) if duties.log else None
            note_steps(done)
            rank.note_progress()
            if line is None:
                continue
            show(done, monitor.describe(line))
            with watch.doing("saving or evaluating"), monitor.paused():
                run.folder.finish_saving(wait=False)
                run.require_learning(line, monitor.skipped_in_a_row)
                if duties.save:
                    run.save(done)
                    votes.saved()
                if duties.evaluate:
                    is_complete = run.evaluate(done, line)
                else:
                    run.recorder.log(line)
            if duties.stop or not is_complete:
                break
    votes.finish()
    return done, is_complete


def _take_step(run: Run, guard: DataGuard, step: int, phase: Phase) -> torch.Tensor:
    learner, copier, count = run.learner, run.live_copier, len(phase.slots)
    has_new_shapes = step in (phase.steps.start, run.cadence.steps.start)
    if has_new_shapes:
        learner.node_share = run.topology.node_share(phase.shares)
        learner.release_graph()
    batches = guard.take(count, run.cadence.should_merge(step + 1))
    if learner.graph and learner.graph.takes(count):
        # A graph needs all its micro-batches first, and could not take an earlier one in place of one that failed.
        batches = iter(list(batches))
        guard.raise_any_failure(step)
    with nullcontext() if has_new_shapes else regions.without_compiling(learner.execution):
        sums = learner.accumulate_gradients(batches, count)
        guard.raise_any_failure(step)
        if copier:
            copier.wait()
        measures = learner.update(*sums, step)
    if copier and run.cadence.should_merge(step + 1):
        copier.copy(step + 1)
    return measures


def train(run: Run, watch: HangWatch) -> None:
    run.begin()
    done, total = run.cadence.steps.start, run.cadence.total_steps
    owes_evaluation = run.owes_evaluation()
    if not run.cadence.steps and not owes_evaluation:
        run.recorder.say(f"{run.request.out} is already at step {done:,} of {total:,}. Nothing to do.")
        run.finish_mirroring()
        rank.note_done()
        return
    is_complete = run.evaluate(done, {}) if owes_evaluation else True
    if is_complete and run.cadence.steps:
        try:
            done, is_complete = take_steps(run, watch)
        except DataFailure as failure:
            run.save_and_fail(failure.step, failure)
    run.end(done, is_finished=is_complete and done == total)
    if is_complete and done >= run.cadence.steps.stop:
        rank.note_done()


def run_rank(request: RunRequest) -> None:
    try:
        with ExitStack() as cleanup:
            watch = cleanup.enter_context(closing(HangWatch()))
            run = Run(request, Topology.join(request.settings.sharding, watch), watch, cleanup)
            cleanup.callback(run.learner.release_graph)
            gc.freeze()  # Otherwise each full collection walks through all of torch's objects, and every rank waits.
            cleanup.callback(gc.unfreeze)
            train(run, watch)
    except torch.OutOfMemoryError:
        raise FastloadError(
            "The GPU ran out of memory. Lower compute.micro_batch (the overview at the start shows it), or pass "
            "--set compute.activation_checkpointing=true. The run resumes from its last checkpoint."
        ) from None
    except OSError as error:
        raise FastloadError(
            f"{error.filename or request.out}: {error.strerror or error}. Mend that; the same command resumes."
        ) from None
