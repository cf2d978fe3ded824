"""One rank's training run: set up or resume, then step, log, evaluate and save."""

import gc
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastload.beton.reader import Beton
from fastload.cluster.hangs import HangWatch, name_ranks
from fastload.dinov2.schedule import values_at
from fastload.errors import FastloadError, UsageError
from fastload.evaluation.features import extract
from fastload.evaluation.knn import effective_rank, knn_accuracy
from fastload.loader.image_set import ImageSet
from fastload.loader.recipes import CenterCrop
from fastload.runs import models
from fastload.runs.checkpoints import Checkpoint
from fastload.terminal import progress
from fastload.training import choices, execution
from fastload.training.feed import Feed
from fastload.training.learner import Learner
from fastload.training.monitor import Monitor
from fastload.training.pace import Pace
from fastload.training.persistence import RunFolder
from fastload.training.recorder import Recorder
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology
from fastload.training.votes import Votes

_MOST_SKIPPED_IN_A_ROW = 20  # above the 16 halvings that a loss scale may need
_UNLABELLED_SAMPLE = 2048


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
        self._images = self._open(job.train_file)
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
        will_step = self._first_step < min(job.stop_after or self._total_steps, self._total_steps)
        chosen, slots = execution.choose(self._settings, topology, self._recorder.say, will_step)
        self._learner = learner = Learner(self._settings, topology, chosen)
        if checkpoint:
            learner.load_state(self._folder.reader(checkpoint, learner.is_local))
        elif settings.init:
            tensors = models.read_weights(models.locate(settings.init), heads=settings.model.heads).tensors
            learner.initialise(lambda name: tensors.get(name.removeprefix("backbone.")))
        else:
            learner.initialise()
        self._feed = self._open_feed(slots)

    def train(self) -> None:
        say, total, rounds = self._recorder.say, self._total_steps, self._learner.sync_every
        last_step = min(-(-(self._job.stop_after or total) // rounds) * rounds, total)  # saves fall on merges
        if self._first_step >= last_step:
            self._recorder.start(self._first_step, self._plan(), self._facts, self._cleanup)
            self._recorder.write_report()
            say(f"{self._job.out} is already at step {self._first_step:,} of {total:,}. Nothing to do.")
            return
        say("\n".join([self._plan(), *self._changes]))
        self._recorder.start(self._first_step, self._plan(), self._facts, self._cleanup)
        if self._first_step == 0:
            self._recorder.log({"step": 0, **self._evaluate(0)})
        with progress(total, visible=self._topology.leads_node) as show, self._profiling() as on_step:
            done = self._take_steps(range(self._first_step, last_step), show, on_step)
        self._recorder.write_report()
        self._folder.finish_saving()
        self._topology.gather(None)  # nobody claims success before every folder has its checkpoint
        ending = "Finished" if done == total else f"Stopped at step {done:,} of {total:,}; the same command resumes"
        say(f"{ending}. See {self._job.out / 'report.html'}")

    def _take_steps(self, steps: range, show: Callable[[int, str], None], on_step: Callable[[], object]) -> int:
        settings, learner, total = self._settings, self._learner, self._total_steps
        monitor = Monitor(learner.measures, self._topology, settings, len(self._images), learner.execution.dtype)
        votes = Votes(self._topology, 60 * settings.checkpoint_minutes)

        def is_due(done: int, interval: int) -> bool:
            """At the first merge at or after each multiple of `interval`; without merging, at each multiple."""
            return done == total or (done % learner.sync_every == 0 and done % interval < learner.sync_every)

        gc.freeze()  # otherwise each full collection walks through all of torch's objects, and every rank waits
        pace = Pace(self._watch, self._topology.device, settings.compute.hang_seconds, learner.sync_every)
        with closing(self._feed.micro_batches(steps)) as batches:
            for done in range(steps.start + 1, steps.stop + 1):
                values = values_at(done - 1, total, settings.batch_size, settings.optim, settings.teacher)
                with pace.step(done):
                    monitor.record(learner.step(batches, len(self._feed.slots), values, merge=is_due(done, 1)))
                    votes.exchange()
                    stopping = done == steps.stop or (votes.stop and is_due(done, 1))
                    saving = stopping or is_due(done, 1 if votes.save else settings.checkpoint_every or total)
                    evaluating = done == total or (
                        is_due(done, settings.eval.every or max(-(-total // 10), 50)) and not votes.stop
                    )
                    logging = saving or evaluating or done % settings.log_every == 0 or done == steps.start + 1
                    if logging:  # this waits for the device, so it is where a hung GPU shows
                        line = monitor.line(done, values, self._feed.pipeline.wait_s, learner.communication.total_s())
                on_step()
                if not logging:
                    continue
                show(done, monitor.describe(line))
                with self._watch.doing("saving or evaluating"), monitor.paused():
                    self._folder.finish_saving(wait=False)
                    if saving and monitor.skipped_in_a_row < _MOST_SKIPPED_IN_A_ROW:  # first: evaluating may fail
                        self._folder.save(learner, done, self._facts)
                        votes.saved()
                    self._recorder.log(line | (self._evaluate(done) if evaluating else {}))
                    _require_finite(monitor, done)
                if stopping:
                    break
        votes.finish()
        return done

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

    def _open(self, file: Path) -> ImageSet:
        return open_images(file, self._job.settings)

    def _continued(self, checkpoint: Checkpoint) -> tuple[TrainSettings, list[str]]:
        job = self._job
        if checkpoint.facts["data"] != self._images.beton.fingerprint:
            raise UsageError(f"{job.out} holds a run on other data than {job.train_file}. Start a new run with --out.")
        return choices.continued(job.settings, TrainSettings(**checkpoint.facts["settings"]), job.out)

    def _evaluate(self, step: int) -> dict[str, Any]:
        torch.cuda.empty_cache()  # GPU decoders allocate outside torch, and cannot take from its cache
        settings, model = self._settings, self._learner.teacher_backbone()
        crops, decoder = settings.crops, self._feed.decoder_to_reuse
        view = CenterCrop(size=crops.global_size, resize=settings.eval.resize, mean=crops.mean, std=crops.std)
        bank_file, query_file = self._job.eval_files or (None, self._job.train_file)
        most = settings.eval.queries if bank_file else min(settings.eval.queries, _UNLABELLED_SAMPLE)
        queries = extract(model, self._open(query_file), view, most, decoder)
        results = {"effective_rank": effective_rank(queries.vectors)}
        text = f"effective rank {results['effective_rank']:.1f} of {settings.model.width}"
        if bank_file:
            bank = extract(model, self._open(bank_file), view, settings.eval.bank, decoder)
            for top1, top5 in knn_accuracy(bank, queries, [settings.eval.k]).values():
                results |= {"knn_top1": top1, "knn_top5": top5}
                text = f"k-NN accuracy {top1:.1%}, {text}"
        self._recorder.say(f"step {step:,}: {text}")
        return results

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
                    tracing.callback(profiler.export_chrome_trace, str(path))
                    tracing.enter_context(profiler)
                elif done == skipped + 3:
                    tracing.close()
                    self._topology.gather(None)  # inside a step, waiting for a large trace would look like a hang

            advance(0)
            yield lambda: advance(next(steps))

    def _plan(self) -> str:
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
        return "\n".join(f"{name:8} {text}" for name, text in plan.items())


def open_images(file: Path, settings: TrainSettings) -> ImageSet:
    """The field settings are for FFCV's files; ours, such as --eval-data beside them, have their own names."""
    beton, data = Beton(file), settings.data
    return ImageSet(beton) if beton.structure.catalog else ImageSet(beton, data.image_field, data.label_field)


def _require_finite(monitor: Monitor, step: int) -> None:
    if monitor.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
        raise FastloadError(
            f"Stopped at step {step:,}: the gradients of {monitor.skipped_in_a_row} steps in a row were not finite. "
            "Start a new run with a lower optim.base_lr or a longer optim.warmup, or, in fp16, resume in fp32."
        )
