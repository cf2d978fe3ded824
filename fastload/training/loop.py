"""One rank's training run: set up or resume, then step, log, evaluate and save."""

import gc
import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from fastload.cluster.hangs import HangWatch, name_ranks
from fastload.dinov2.schedule import values_at
from fastload.errors import FastloadError, UsageError
from fastload.files import plain_path
from fastload.runs.checkpoints import Checkpoint
from fastload.runs.metrics import Line
from fastload.terminal import progress
from fastload.training import choices, execution
from fastload.training.continuing import initial_tensors
from fastload.training.evaluator import Evaluator, open_images
from fastload.training.feed import Feed
from fastload.training.health import divergence, signs_of_divergence
from fastload.training.learner import Learner
from fastload.training.monitor import Monitor
from fastload.training.pace import Pace
from fastload.training.persistence import RunFolder
from fastload.training.recorder import Recorder
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology
from fastload.training.votes import Votes


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    train_file: Path
    eval_files: tuple[Path, Path] | None  # the bank and the queries of the k-NN
    out: Path
    stop_after: int | None = None
    profile: bool = False


def run_rank(job: Job) -> None:
    try:
        with ExitStack() as cleanup:
            watch = cleanup.enter_context(closing(HangWatch()))
            Run(job, Topology.join(job.settings.sharding, watch), watch, cleanup).train()
    except torch.OutOfMemoryError:
        raise FastloadError(
            "The GPU ran out of memory. Lower compute.micro_batch (the start-up plan shows it), or pass "
            "--set compute.activation_checkpointing=true. The run resumes from its last checkpoint."
        ) from None
    except OSError as error:
        raise FastloadError(
            f"{error.filename or job.out}: {error.strerror}. Mend that; the same command resumes."
        ) from None


class Run:
    def __init__(self, job: Job, topology: Topology, watch: HangWatch, cleanup: ExitStack) -> None:
        self._job, self._topology, self._watch, self._cleanup = job, topology, watch, cleanup
        self._folder = RunFolder(job.out, topology, cleanup)
        self._images = open_images(job.train_file, job.settings)
        checkpoint = self._folder.find_checkpoint()
        self._first_step = checkpoint.step if checkpoint else 0
        settings, self._changes = self._continued(checkpoint) if checkpoint else (job.settings, [])
        self._settings, self._order_text = choices.with_order(settings, self._images, topology)
        self._total_steps = settings.total_steps(len(self._images))
        self._facts = {
            "run": checkpoint.facts["run"] if checkpoint else topology.gather(secrets.token_hex(8))[0],
            "data": self._images.beton.fingerprint,
            "settings": self._settings.model_dump(mode="json"),
        }
        self._recorder = Recorder(self._folder, topology, self._settings, self._images)
        self._evaluator = Evaluator(self._settings, topology, self._images, job.eval_files)
        will_step = self._first_step < min(job.stop_after or self._total_steps, self._total_steps)
        chosen, slots = execution.choose(self._settings, topology, self._recorder.say, will_step)
        self._learner = learner = Learner(self._settings, topology, chosen)
        if checkpoint:
            learner.load_state(self._folder.reader(checkpoint, learner.is_local))
        elif settings.init:
            learner.initialise(initial_tensors(settings).get)
        else:
            learner.initialise()
        self._feed = self._open_feed(slots)

    def train(self) -> None:
        say, total, rounds = self._recorder.say, self._total_steps, self._learner.sync_every
        last_step = min(-(-(self._job.stop_after or total) // rounds) * rounds, total)  # saves fall on merges
        done, plan = self._first_step, self._plan()
        if done < last_step:
            say(*plan, *self._changes)
        self._recorder.start(done, plan, self._facts, self._cleanup)
        owes_evaluation = self._should_evaluate(done) and not self._recorder.has_evaluated(done)
        if done >= last_step and not owes_evaluation:
            say(f"{self._job.out} is already at step {done:,} of {total:,}. Nothing to do.")
            return
        was_cut_short = owes_evaluation and not self._evaluate(done, {})
        if done < last_step and not was_cut_short:
            with progress(total, visible=self._topology.leads_node) as show, self._profiling() as on_step:
                done, was_cut_short = self._take_steps(range(done, last_step), show, on_step)
        self._recorder.write_report()
        self._finish_saving()
        if done == total and not was_cut_short:
            ending = "Finished"
        else:
            ending = f"Stopped at step {done:,} of {total:,}; the same command resumes"
        say(f"{ending}. See {self._job.out / 'report.html'}")

    def _take_steps(
        self, steps: range, show: Callable[[int, str], None], on_step: Callable[[], object]
    ) -> tuple[int, bool]:
        """The step reached, and whether a stop cut its evaluation short."""
        settings, learner, total, is_due = self._settings, self._learner, self._total_steps, self._is_due
        monitor = Monitor(learner.measures, self._topology, settings, len(self._images), learner.execution.dtype)
        votes = Votes(self._topology, 60 * settings.checkpoint_minutes)
        was_cut_short = False
        gc.freeze()  # otherwise each full collection walks through all of torch's objects, and every rank waits
        pace = Pace(self._watch, self._topology.device, settings.compute.hang_seconds, learner.sync_every)
        with closing(self._feed.micro_batches(steps)) as batches:
            for done in range(steps.start + 1, steps.stop + 1):
                values = values_at(done - 1, total, settings.batch_size, settings.optim, settings.teacher)
                with pace.step(done):
                    monitor.record(learner.step(batches, len(self._feed.slots), values, merge=is_due(done, 1)))
                    votes.exchange()
                    stopping = done == steps.stop or (votes.stop and is_due(done, 1))
                    evaluating = self._should_evaluate(done)
                    saving = (
                        stopping or evaluating or is_due(done, 1 if votes.save else settings.checkpoint_every or total)
                    )
                    logging = saving or done % settings.log_every == 0 or done == steps.start + 1
                    if logging:  # this waits for the device, so it is where a hung GPU shows
                        line = monitor.line(done, values, self._feed.pipeline.wait_s, learner.communication.total_s())
                on_step()
                if not logging:
                    continue
                show(done, monitor.describe(line))
                with self._watch.doing("saving or evaluating"), monitor.paused():
                    self._folder.finish_saving(wait=False)
                    self._require_learning(line, monitor.skipped_in_a_row)
                    if saving:
                        self._folder.save(learner, done, self._facts)
                        votes.saved()
                    if evaluating:
                        self._finish_saving()  # An evaluation that fails ends every rank at once.
                        was_cut_short = not self._evaluate(done, line)
                    else:
                        self._recorder.log(line)
                if stopping or was_cut_short:
                    break
        votes.finish()
        return done, was_cut_short

    def _finish_saving(self) -> None:
        """Returns once every folder has its checkpoint. A collective."""
        self._folder.finish_saving()
        self._topology.gather(None)

    def _require_learning(self, line: Line, skipped_in_a_row: int) -> None:
        """A run that has diverged is not saved, since that would push out its good checkpoints."""
        problem = signs_of_divergence(line, skipped_in_a_row, self._total_steps)
        if problem := next(filter(None, self._topology.gather(problem)), None):
            self._recorder.log(line)
            self._finish_saving()
            raise divergence(line["step"], problem)

    def _open_feed(self, slots: list[range]) -> Feed:
        """GPU decoders round differently from the CPU's, so either all ranks use one, or none does. A collective."""
        topology, settings = self._topology, self._settings
        options = (
            slots,
            topology.device,
            self._learner.execution,
            self._recorder.advise if topology.leads_node else None,
        )
        feed = Feed(self._images, settings, *options)
        on_cpu = [rank for rank, name in enumerate(topology.gather(feed.decoder)) if name == "cpu"]
        if 0 < len(on_cpu) < topology.world_size:
            self._recorder.say(f"Warning: all ranks decode on the CPU, since {name_ranks(on_cpu)} cannot on the GPU.")
        if on_cpu and feed.decoder != "cpu":
            data = settings.data.model_copy(update={"decoder": "cpu"})
            feed = Feed(self._images, settings.model_copy(update={"data": data}), *options)
        return feed

    def _continued(self, checkpoint: Checkpoint) -> tuple[TrainSettings, list[str]]:
        job = self._job
        if checkpoint.facts["data"] != self._images.beton.fingerprint:
            raise UsageError(f"{job.out} holds a run on other data than {job.train_file}. Start a new run with --out.")
        return choices.continued(job.settings, TrainSettings(**checkpoint.facts["settings"]), job.out)

    def _evaluate(self, step: int, line: Line) -> bool:
        """Logs the line with the results. False if a stop cut the evaluation short."""
        results = None
        try:
            results = self._evaluator.evaluate(self._learner.teacher_backbone(), self._feed.decoder_to_reuse)
        finally:
            if line or results:
                self._recorder.log({"step": step, **line, **(results or {})})
        if results is None:
            return False
        self._recorder.say(f"step {step:,}: {self._evaluator.describe(results)}")
        if not math.isfinite(results["effective_rank"]):
            raise divergence(step, "the teacher's features are not finite")
        return True

    def _is_due(self, done: int, interval: int) -> bool:
        """At the first merge at or after each multiple of `interval`; without merging, at each multiple."""
        rounds = self._learner.sync_every
        return done == self._total_steps or (done % rounds == 0 and done % interval < rounds)

    def _should_evaluate(self, done: int) -> bool:
        return self._is_due(done, self._settings.eval.every or max(math.ceil(self._total_steps / 10), 50))

    @contextmanager
    def _profiling(self) -> Iterator[Callable[[], object]]:
        """Steps 4 to 6 after the start, on each node's first rank."""
        if not self._job.profile:
            yield lambda: None
            return
        path = self._job.out / f"profile-rank{self._topology.rank}.json"
        skipped = min(3, min(self._job.stop_after or self._total_steps, self._total_steps) - self._first_step - 1)
        with ExitStack() as tracing:
            profiler, steps = torch.profiler.profile(acc_events=True), iter(range(1, 2**62))

            def advance(done: int) -> None:
                if done == skipped and self._topology.leads_node:
                    tracing.callback(
                        self._recorder.say, f"Wrote the profile {path}; Perfetto or chrome://tracing opens it."
                    )
                    folder = tracing.enter_context(plain_path(path.parent))
                    tracing.callback(profiler.export_chrome_trace, str(folder / path.name))
                    tracing.enter_context(profiler)
                elif done == skipped + 3:
                    tracing.close()
                    self._topology.gather(None)  # inside a step, waiting for a large trace would look like a hang

            advance(0)
            yield lambda: advance(next(steps))

    def _plan(self) -> list[str]:
        settings, topology, slots = self._settings, self._topology, self._feed.slots
        model, loader = settings.model, self._feed.pipeline.stats()
        parameters, chosen = self._learner.parameter_count, self._learner.execution
        compiled = "compiled" if chosen.compiled else "eager"
        origin = f", from {settings.init}" * bool(settings.init)
        merging = f", merging every {self._learner.sync_every} steps" * self._learner.is_local
        resumed = f", resuming after step {self._first_step:,}" * bool(self._first_step)
        plan = {
            "data": f"{self._job.train_file}: {len(self._images):,} images, {self._order_text}",
            "model": f"ViT of width {model.width}, depth {model.depth} and patch {model.patch_size}{origin}; "
            f"{parameters / 1e6:,.1f} M parameters with heads",
            "ranks": f"{topology.world_size} = {topology.nodes} node(s) × {topology.ranks_per_node} on "
            f"{topology.device.type}, {chosen.precision}, {compiled}, {settings.sharding} sharding{merging}",
            "loader": f"{loader['decoder']} decoder, {loader['renderer']} renderer, starting with "
            f"{loader['num_workers']} worker(s) a rank",
            "work": f"global batch {settings.batch_size:,} in {len(slots)} micro-batch(es) of {len(slots[-1])} a rank; "
            f"{self._total_steps:,} steps{resumed}",
        }
        return [f"{name:8} {text}" for name, text in plan.items()]
