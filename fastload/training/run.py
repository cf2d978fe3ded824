"""One rank's run, set up or resumed: its parts, and what the loop asks of them between steps."""

import math
import secrets
from contextlib import ExitStack
from typing import Any, NoReturn

from fastload.errors import FastloadError, UsageError
from fastload.runs.checkpoints import Checkpoint
from fastload.runs.metrics import Line
from fastload.training import execution, ordering, resuming, saved_state
from fastload.training.cadence import Cadence
from fastload.training.costs import Costs
from fastload.training.evaluator import Evaluator
from fastload.training.feed import Feed
from fastload.training.health import divergence, signs_of_divergence
from fastload.training.learner import Learner
from fastload.training.overview import overview
from fastload.training.persistence import RunFolder
from fastload.training.recorder import Recorder
from fastload.training.request import RunRequest
from fastload.training.samples import Source, classes_of, noun_for, open_source, samples_of
from fastload.training.settings import RunSettings
from fastload.training.signature import Signature
from fastload.training.topology import Topology


class Run:
    """All ranks must make it, and call its methods, together."""

    def __init__(self, request: RunRequest, topology: Topology, cleanup: ExitStack) -> None:
        self.request, self.topology, self._cleanup = request, topology, cleanup
        self.folder = RunFolder(request.out, topology, cleanup)
        source = open_source(request.method, request.data)
        self.samples = samples = samples_of(source, request.settings)
        checkpoint = self.folder.find_checkpoint()
        first_step = checkpoint.step if checkpoint else 0
        settings, self._changes = self._continued(checkpoint, source) if checkpoint else (request.settings, {})
        self.settings, order = ordering.with_order(settings, samples, topology)
        method = request.method.bound(self.settings, self.settings.total_steps(len(samples)), classes_of(source))
        self.recorder = Recorder(self.folder, topology, method, samples)

        will_step = first_step < min(request.stop_after or method.total_steps, method.total_steps)
        chosen, self.phases = execution.choose(
            Costs(method, samples, topology.device), topology, self.recorder.say, first_step if will_step else None
        )
        self.learner = Learner(method, topology, chosen)
        self._fill_weights(checkpoint)
        self.evaluator = Evaluator(self.learner, topology, samples, request.eval_files)
        advise = self.recorder.advise if topology.leads_node else None
        self.feed = Feed(samples, self.learner.method, self.phases, first_step, advise)
        self.feed.agree_on_decoder(topology, self.recorder.say)
        self.cadence = Cadence(self.settings, self.phases, self.learner.sync_every, first_step, request.stop_after)
        self._metadata = self._checkpoint_metadata(checkpoint, source)
        data = f"{source.path}: {len(samples):,} {noun_for(samples)}, {order}"
        self._overview = overview(data, self.learner, topology, self.feed, self.phases, first_step)

    def begin(self) -> None:
        """Introduces the run, and opens its records."""
        if self.cadence.steps:
            self.recorder.say(*self._overview)
        if self.cadence.steps and self._changes:
            self.recorder.say("Resuming with these changes:", *self._changes.values())
        self.recorder.start(self.cadence.steps.start, self._overview, self._metadata, self._cleanup)
        if not any(key.startswith("eval.") for key in self._changes):
            self.evaluator.reuse_baselines(self.recorder.history)

    def owes_evaluation(self) -> bool:
        """Whether the step that the run starts from has an evaluation due that was never finished."""
        done = self.cadence.steps.start
        return (
            self.evaluator.is_possible and self.cadence.should_evaluate(done) and not self.recorder.has_evaluated(done)
        )

    def save(self, done: int) -> None:
        self.folder.save(self.learner, done, self._metadata)

    def evaluate(self, done: int, line: Line) -> bool:
        """Logs the line with the results. False if a stop cut the evaluation short."""
        self.finish_saving()  # An evaluation that fails ends every rank at once.
        results = None
        try:
            results = self.evaluator.evaluate(self.feed.decoder_to_reuse)
        finally:
            if line or results:
                self.recorder.log({"step": done, **line, **(results or {})})
        if results is None:
            return False
        self.recorder.say(f"step {done:,}: {self.evaluator.describe(results)}")
        if not math.isfinite(results["effective_rank"]):
            raise divergence(done, "the backbone's features are not finite", self.learner.execution)
        return True

    def require_learning(self, line: Line, skipped_in_a_row: int) -> None:
        """A run that has diverged is not saved, since that would push out its good checkpoints."""
        problem = signs_of_divergence(line, skipped_in_a_row, self.cadence.total_steps)
        if problem := next(filter(None, self.topology.gather(problem)), None):
            self.recorder.log(line)
            self.finish_saving()
            raise divergence(line["step"], problem, self.learner.execution)

    def save_and_fail(self, done: int, failure: FastloadError) -> NoReturn:
        """The step after `done` has been computed, but not applied."""
        self.learner.abandon_step()
        self.save(done)
        self.finish_saving()
        raise FastloadError(*failure.lines, f"Step {done:,} is saved. With the data mended, the same command resumes.")

    def end(self, done: int, is_finished: bool) -> None:
        self.recorder.write_report()
        self.finish_saving()
        stopped = f"Stopped at step {done:,} of {self.cadence.total_steps:,}; the same command resumes"
        self.recorder.say(f"{'Finished' if is_finished else stopped}. See {self.request.out / 'report.html'}")

    def finish_saving(self) -> None:
        """Returns once every folder has its checkpoint."""
        self.folder.finish_saving()
        self.topology.gather(None)

    def _continued(self, checkpoint: Checkpoint, source: Source) -> tuple[RunSettings, dict[str, str]]:
        request = self.request
        if checkpoint.metadata["data"] != source.fingerprint:
            raise UsageError(f"{request.out} holds a run on other data than {source.path}. Start a new run with --out.")
        resuming.require_same_attributes(request.method, checkpoint)
        return resuming.continued(request.settings, checkpoint, len(source), request.extend)

    def _fill_weights(self, checkpoint: Checkpoint | None) -> None:
        frozen = self.learner.frozen_signature
        self._require_alike(frozen, "hold different frozen weights, such as a teacher's")
        if checkpoint is None:
            self._require_alike(self.learner.initialise(), "start from different initial weights")
            return
        if not frozen.matches(Signature(*checkpoint.metadata.get("frozen", ()))):
            raise UsageError(
                f"The frozen weights, such as a teacher's, are not those that {self.request.out} began with. Name "
                "the same ones to resume, or start a new run with --out."
            )
        saved_state.load(self.learner, self.folder.files_by_tensor(checkpoint, self.learner.is_local))

    def _require_alike(self, signature: Signature, problem: str) -> None:
        first, *others = self.topology.gather(signature)
        if not all(map(first.matches, others)):
            raise UsageError(f"The ranks {problem}. Give every node the same files.")

    def _checkpoint_metadata(self, checkpoint: Checkpoint | None, source: Source) -> dict[str, Any]:
        backbone = self.learner.backbone
        return {
            "run": checkpoint.metadata["run"] if checkpoint else self.topology.gather(secrets.token_hex(8))[0],
            "data": source.fingerprint,
            "settings": self.settings.model_dump(mode="json"),
            "attributes": resuming.plain_attributes(self.request.method),
            "classes": self.learner.method.classes,
            "frozen": self.learner.frozen_signature,
            "backbone": backbone.description if backbone else None,
        }
