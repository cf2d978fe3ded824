"""One rank's run, set up or resumed: its parts, and what the loop asks of them between steps."""

import gc
import secrets
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch

from fastload.cluster import rank
from fastload.cluster.supervision.hangs import HangWatch
from fastload.errors import FastloadError, UsageError
from fastload.evaluation.splitting import first_parts
from fastload.runs import checkpoints, metrics
from fastload.runs.checkpoints import Checkpoint
from fastload.runs.fallback import starts_from_weights
from fastload.runs.metrics import Line
from fastload.training.advanced_method import RunContext, bind
from fastload.training.budget.time_budget import TimeBudget
from fastload.training.budget.timed_intervals import TimedIntervals
from fastload.training.checkpoint import compatibility, initial_weights, snapshot_writer, state_dict
from fastload.training.checkpoint.checkpointer import Checkpointer
from fastload.training.checkpoint.snapshot_writer import SnapshotWriter
from fastload.training.checks import method_mistakes, schedules
from fastload.training.checks.reuse import unless_passed
from fastload.training.compilation import regions
from fastload.training.data import history
from fastload.training.data.feed import Feed
from fastload.training.data.labelled import LabelledData
from fastload.training.data.opening import EvaluationData
from fastload.training.data.training_data import TrainingData
from fastload.training.data.vectors import VectorData
from fastload.training.intervals import Intervals
from fastload.training.monitoring.closing import naming_the_best
from fastload.training.monitoring.evaluator import Evaluator
from fastload.training.monitoring.head_evaluator import HeadEvaluator
from fastload.training.monitoring.health import signs_of_divergence
from fastload.training.monitoring.knn_evaluator import KnnEvaluator
from fastload.training.monitoring.overview import overview
from fastload.training.monitoring.recorder import Recorder
from fastload.training.parallel import balancing, link_timing
from fastload.training.parallel.compression import BYTES_PER_VALUE
from fastload.training.parallel.topology import Topology
from fastload.training.parallel.weights_checksum import WeightsChecksum
from fastload.training.planning import execution
from fastload.training.planning.costs import Costs
from fastload.training.request import RunRequest
from fastload.training.train_step import TrainStep
from fastload.weights import descriptions, reader
from fastload.wording import format_duration, option


class Trainer:
    """All ranks must make it, and call its methods, together."""

    def __init__(self, request: RunRequest, topology: Topology, watch: HangWatch, cleanup: ExitStack) -> None:
        self.request, self.topology, self._cleanup = request, topology, cleanup
        self.checkpointer = Checkpointer(request.out, topology, cleanup, request.mirror, request.launcher)
        data, evaluation = request.data.open(request.method)
        self._snapshot = request.snapshot and snapshot_writer.of_the_node(request.snapshot, topology)
        checkpoint = self.checkpointer.find_checkpoint(self._snapshot)
        # A model's branch on Hugging Face may move between the starts of two nodes, or of two jobs.
        saved_commits = checkpoint.metadata.get("hub_commits", {}) if checkpoint else {}
        reader.use_hub_commits(topology.gather(request.hub_commits)[0] | saved_commits)
        if checkpoint and not request.origins:
            initial_weights.do_without(request.settings, checkpoint)
        first_step = checkpoint.step if checkpoint else 0
        self._past = past = compatibility.past_of(request, data, checkpoint)
        self.data = data = past.data.with_settings(past.settings)
        if checkpoint:
            evaluation = _as_it_was(evaluation, checkpoint)
        self.settings, order = data.resolve_order(past.settings, topology)
        execution.require_a_sample_each(self.settings, topology)
        self.budget = budget = (
            TimeBudget(request, checkpoint, past.is_newly_extended, topology) if self.settings.minutes else None
        )
        if budget:
            length, end = budget.planned_steps(bool(past.earlier_lengths)), budget.fit.end
        else:  # Data that is added later changes neither the run's length nor its schedules.
            length = end = self.settings.total_steps(data.periods[0].samples)
        position = budget.position(first_step, length) if budget else first_step
        run = RunContext(self.settings, length, data.classes, data.pixels, past.earlier_lengths, data.label_counts)
        method = bind(request.method, run)
        if isinstance(data, LabelledData) and (width := method.frozen_width()):
            self.data = data = VectorData(data, width)
        self.recorder = Recorder(self.checkpointer, topology, method, data)

        will_step = first_step < min(request.stop_after or end, end)
        costs = Costs(method, data, topology.device)
        self._summed_directly = checkpoint.metadata.get("sums_directly") if checkpoint else None
        if will_step and topology.nodes > 1:
            size = costs.sizes.moving * BYTES_PER_VALUE[self.settings.compute.wire]
            link = link_timing.between_nodes(topology, watch, size, self._summed_directly)
            self.topology = topology = replace(topology, link=link)
        self._balance = self._find_balance(costs, checkpoint) if will_step else {}
        speeds = self._balance.get("speeds", ())
        chosen, self.phases = execution.choose(
            costs, topology, self.recorder.say, position if will_step else None, speeds, watch
        )
        del costs  # It holds a whole copy of the model.
        self.train_step = TrainStep(method, topology, chosen)
        self._fill_weights(checkpoint)
        self.evaluator = _evaluator_for(self.train_step, data, evaluation)
        advise = self.recorder.advise if topology.leads_node else None
        self.feed = Feed(data, self.train_step.method, self.phases, position, advise)
        self.feed.agree_on_decoder(topology, self.recorder.say)
        self._overview = overview(data, order, self.train_step, self.feed, self.phases, first_step, budget)
        self.intervals = Intervals(self.train_step, self.phases, first_step, request.stop_after)
        if budget:
            method_mistakes.require_recipes_by_share(method)
            self.intervals = TimedIntervals(
                self.train_step, self.phases, request.stop_after, budget, method, self.checkpointer.saving_s
            )
        steps_left, rates = range(position, length), self.train_step.optimizer.rate_names
        check = partial(schedules.require_in_range, self.train_step.values_at, rates, steps_left, topology)
        unless_passed(check, ("schedules", length), self.settings, topology)
        self._metadata = self._checkpoint_metadata(checkpoint, evaluation)
        self.snapshot_writer = None
        if self._snapshot and SnapshotWriter.is_needed(topology):
            self.snapshot_writer = SnapshotWriter(
                self._snapshot, self.train_step, self._metadata, cleanup, budget.metadata if budget else None
            )

    def begin(self) -> None:
        """Introduces the run, and opens its records."""
        past, steps = self._past, self.intervals.steps
        if past.data_is_changed and steps.start == self.intervals.total_steps:
            raise UsageError(
                f"{self.request.out} has ended, so no step would use other data. Pass {option('extend', True)} and "
                f"more {option('minutes' if self.budget else 'epochs')} too."
            )
        if steps:
            self.recorder.say(*self._overview)
        if self.budget:
            self.budget.require_time()
        if past.changes:
            heading = "Resuming with these changes:" if steps else "No step is due, but these changes are kept:"
            self.recorder.say(heading, *past.changes.values())
        if past.data_has_grown and steps.start == self.intervals.total_steps:
            self.recorder.say(
                f"The data has grown. To train on it, pass {option('add_new_data', True)}, {option('extend', True)} "
                f"and more {option('minutes' if self.budget else 'epochs')}."
            )
        elif past.news_of_data:
            self.recorder.say(past.news_of_data)
        for text in (
            schedules.unfinished_stages(self.settings, self.intervals.total_steps) if steps and not self.budget else ()
        ):
            self.recorder.advise(text)
        # Only checkpoints hold a run's history, and config.yaml must not be ahead of it.
        if past.is_newly_extended or past.data_is_changed:
            self.save(steps.start)
            self.finish_saving()
        self.recorder.start(steps.start, self._known_length(steps.start), self._overview, self._metadata, self._cleanup)
        if self.checkpointer.is_writer:
            checkpoints.delete_foreign_start(self.request.out, self._metadata["run"])
        self.checkpointer.copy_best(self.recorder.earlier_evaluations)
        self.checkpointer.update_mirror()
        evaluations = self.recorder.earlier_evaluations
        if steps and (advice := self.evaluator.first_advice(evaluations, steps.start)):
            self.recorder.advise(advice)
        self.evaluator.reuse_results(evaluations, any(key.startswith("eval.") for key in past.changes))

    def owes_evaluation(self) -> bool:
        """Whether the step that the run starts from has an evaluation due that was never finished."""
        done = self.intervals.first_step
        return (
            self.evaluator.is_possible
            and self.intervals.should_evaluate(done)
            and not self.recorder.has_evaluated(done)
        )

    def save(self, done: int) -> None:
        self.checkpointer.save(
            self.train_step, done, self._metadata | (self.budget.metadata(done) if self.budget else {})
        )

    def evaluate(self, done: int, line: Line) -> bool:
        """Logs the line with the results. False if a stop cut the evaluation short."""
        self.finish_saving()  # An evaluation that fails ends every rank at once.
        self.train_step.release_graph()  # Evaluating needs its memory. The steps that follow capture it again.
        found, is_last = None, done == self.intervals.total_steps
        try:
            with regions.without_compiling(self.train_step.execution):
                found = self.evaluator.evaluate(done, is_last, self.feed.decoder_to_reuse, self.budget)
            if found:
                self.recorder.show(done, found)
        finally:
            if line or found:
                self.recorder.log({"step": done, **line, **(found.results if found else {})})
        if found is None:
            return False
        if found.divergence:
            raise self._divergence(done, found.divergence)
        if found.keeps_start and starts_from_weights(self._metadata):
            self.save(0)  # The run stands for these weights unless an evaluation beats them.
        return True

    def require_learning(self, line: Line, skipped_in_a_row: int) -> None:
        """A run that has diverged is not saved, since that would push out its good checkpoints."""
        problem = signs_of_divergence(line, skipped_in_a_row, self.intervals.total_steps)
        if problem := next(filter(None, self.topology.gather(problem)), None):
            self.recorder.log(line)
            if self.snapshot_writer:
                self.snapshot_writer.forget()
            self.finish_saving()
            raise self._divergence(line["step"], problem)

    def save_and_fail(self, done: int, failure: FastloadError) -> NoReturn:
        """The step after `done` may have been computed, but has not been applied."""
        if self.train_step.is_local:
            done = self._save_last_merge()
        else:
            self.train_step.abandon_step()
            self.save(done)
        self.finish_saving()
        self.checkpointer.update_mirror(wait=True)  # It may be out of reach as the data is, and has then warned.
        self.topology.barrier()
        saved = f"Step {done:,} is saved. Once that is mended, the same command resumes."
        raise FastloadError(*failure.lines, saved) if done else FastloadError(*failure.lines)

    def end(self, done: int, is_finished: bool) -> None:
        if self.budget and is_finished:
            self.recorder.note_length(done)
            for text in schedules.unfinished_stages(self.settings, done):
                self.recorder.advise(text)
        self.recorder.write_report()
        self.finish_saving()
        if rank.is_regrouping():  # The job goes on with other nodes, and its launchers say so.
            return
        self.finish_mirroring()
        left_s = max(self.budget.own_left_s, 0) if self.budget else 0
        rest = f"with {format_duration(left_s)} left" if self.budget else f"of {self.intervals.total_steps:,}"
        stopped = f"Stopped at step {done:,} {rest}; the same command resumes"
        self.recorder.say(f"{'Finished' if is_finished else stopped}. See {self.request.out / 'report.html'}")
        if is_finished and self.budget:
            self.recorder.say(self.budget.closing_words())
        if is_finished and self.recorder.verdict:
            self.recorder.say(self.recorder.verdict)
        if self.topology.leads_node:
            evaluated = [line["step"] for line in metrics.evaluations(self.request.out)]
            self.recorder.say(*naming_the_best(self.request.out, self._metadata, max(evaluated, default=done)))

    def finish_saving(self) -> None:
        """Returns once every folder has its checkpoint."""
        self.checkpointer.finish_saving()
        self.topology.barrier()

    def finish_mirroring(self) -> None:
        """A run must not end as if all were well while its last checkpoint exists only on this machine."""
        if problem := self.checkpointer.update_mirror(wait=True):
            raise FastloadError(problem, f"The run is saved in {self.request.out}. The same command copies it again.")

    def _known_length(self, done: int) -> int | None:
        """A run with a time budget knows its length only at its end."""
        return None if self.budget and done < self.intervals.total_steps else self.intervals.total_steps

    def _save_last_merge(self) -> int:
        """The nodes have gone different ways since then, and one of them with a batch that was not its own."""
        self.finish_saving()
        if self.snapshot_writer:
            self.snapshot_writer.finish()
        self.topology.barrier()
        return self.checkpointer.save_snapshot(self._snapshot) if self._snapshot else 0

    def _divergence(self, step: int, problem: str) -> FastloadError:
        """The good checkpoints reach the mirror first, since the first rank to fail ends them all."""
        self.checkpointer.update_mirror(wait=True)
        self.topology.barrier()
        advice = "Start a new run with a lower learning rate or a longer optim.warmup."
        if self.train_step.execution.precision == "fp16":
            advice += f" fp16 has little range, so {option('set', {'compute.precision': 'fp32'})} may do."
        kept = naming_the_best(self.request.out, self._metadata, step)
        return FastloadError(f"Stopped at step {step:,}: {problem}. {advice}", *kept)

    def _find_balance(self, costs: Costs, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """The ranks' hardware and speeds. On the same hardware the recorded speeds hold, so that resuming is exact."""
        if not self.settings.compute.balance or self.topology.world_size == 1:
            return {}
        hardware = balancing.hardware(self.topology)
        recorded = checkpoint.metadata.get("balance", {}) if checkpoint else {}
        if recorded.get("hardware") == hardware:
            return recorded
        self.recorder.say("Measuring each rank's speed.")
        speeds = execution.measure_speeds(costs, self.topology)
        gc.collect()  # The model that was timed must leave the device before the run's own is built.
        torch.cuda.empty_cache()
        return {"hardware": hardware, "speeds": speeds}

    def _fill_weights(self, checkpoint: Checkpoint | None) -> None:
        frozen = self.train_step.frozen_checksum
        self._require_alike(frozen, "hold different frozen weights, such as a teacher's")
        if checkpoint is None:
            self._require_alike(self.train_step.initialise(), "start from different initial weights")
            return
        if not frozen.matches(WeightsChecksum(*checkpoint.metadata.get("frozen", ()))):
            raise UsageError(
                f"The frozen weights, such as a teacher's, are not those that {self.request.out} began with. Name the "
                f"same ones to resume, or start a new run with {option('out')}."
            )
        state_dict.load(self.train_step, self.checkpointer.files_by_tensor(checkpoint, self.train_step.is_local))

    def _require_alike(self, checksum: WeightsChecksum, problem: str) -> None:
        first, *others = (WeightsChecksum(*sums) for sums in self.topology.gather(checksum))
        if not all(map(first.matches, others)):
            raise UsageError(f"The ranks {problem}. Give every node the same files.")

    def _checkpoint_metadata(self, checkpoint: Checkpoint | None, evaluation: EvaluationData | None) -> dict[str, Any]:
        backbone = self.train_step.backbone
        # What the run has learnt from earlier data still cannot test it.
        learnt = checkpoint.metadata.get("first_parts", []) if checkpoint else []
        learnt = [*learnt, *(first_parts(self.data.betons) if self.data.betons else [])]
        return {
            "run": checkpoint.metadata["run"] if checkpoint else self.topology.gather(secrets.token_hex(8))[0],
            "data": self.data.fingerprint,
            **history.as_metadata(self.data.periods),
            "first_parts": list(dict.fromkeys(learnt)),
            "evaluation_data": evaluation and [each and each.source_fingerprints for each in evaluation],
            "settings": self.settings.model_dump(mode="json"),
            "attributes": compatibility.plain_attributes(self.request.method),
            "classes": self.train_step.method.classes,
            **descriptions.noted(self.train_step.method.pixel_format),
            "total_steps": self.intervals.total_steps,
            **(self.budget.fixed_metadata() if self.budget else {}),
            "earlier_lengths": self._past.earlier_lengths,
            **({"keeps_head": True} if self.train_step.method.keeps_head else {}),
            "origins": self._past.origins,
            **({"hub_commits": commits} if (commits := reader.hub_commits()) else {}),
            **({"data_commits": of_data} if self.data.betons and (of_data := self.data.betons.hub_commits) else {}),
            "nodes": self.topology.nodes,
            "balance": self._balance,
            "sums_directly": self.topology.link.is_direct if self.topology.link else self._summed_directly,
            "frozen": self.train_step.frozen_checksum,
            "backbone": backbone.description if backbone else None,
        }


def _evaluator_for(train_step: TrainStep, data: TrainingData, evaluation: EvaluationData | None) -> Evaluator:
    if train_step.backbone and (head := train_step.backbone.head):
        return HeadEvaluator(train_step, head, evaluation, is_frozen=isinstance(data, VectorData))
    return KnnEvaluator(train_step, data, evaluation)


def _as_it_was(evaluation: EvaluationData | None, checkpoint: Checkpoint) -> EvaluationData | None:
    """Leaves out the parts that were appended, so that the run's accuracies stay comparable.

    Other data stays as it is.
    """
    if not evaluation or not (saved := checkpoint.metadata.get("evaluation_data")):
        return evaluation
    queries, bank = evaluation
    return EvaluationData(queries.as_it_was(saved[0]) or queries, bank and (bank.as_it_was(saved[1] or ()) or bank))
