"""One rank's training run: set up or resume, then step, log, evaluate and save."""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml

from fastload.beton.reader import Beton
from fastload.cluster.rank import stop_requested
from fastload.dinov2.schedule import values_at
from fastload.errors import FastloadError, UsageError
from fastload.evaluation.features import extract
from fastload.evaluation.knn import effective_rank, knn_accuracy
from fastload.files import write_atomically
from fastload.loader.image_set import ImageSet
from fastload.loader.recipes import CenterCrop
from fastload.runs import metrics
from fastload.terminal import progress, say
from fastload.training import choices
from fastload.training.feed import Feed
from fastload.training.learner import Learner
from fastload.training.monitor import Monitor
from fastload.training.persistence import RunFolder
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology

_MOST_SKIPPED_IN_A_ROW = 20  # above the 16 halvings that a loss scale may need


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    train_file: Path
    eval_files: tuple[Path, Path] | None  # the bank and the queries of the k-NN
    out: Path
    stop_after: int | None = None


def run_rank(job: Job) -> None:
    with ExitStack() as cleanup:
        try:
            Run(job, Topology.join(job.settings.compute.sharding), cleanup).train()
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
    def __init__(self, job: Job, topology: Topology, cleanup: ExitStack) -> None:
        self._job, self._topology = job, topology
        self._folder = RunFolder(job.out, topology, cleanup)
        self._images = ImageSet(Beton(job.train_file), job.settings.data.image_field, job.settings.data.label_field)
        checkpoint, settings = self._folder.find_checkpoint(), job.settings
        if checkpoint:
            if checkpoint.facts["data"] != self._images.beton.fingerprint:
                raise UsageError(
                    f"{job.out} holds a run on other data than {job.train_file}. Start a new run with --out."
                )
            settings = choices.continued(settings, TrainSettings(**checkpoint.facts["settings"]), job.out)
        self._settings, self._order_text = choices.with_order(settings, self._images, topology)
        self._first_step = checkpoint.step if checkpoint else 0
        self._total_steps = settings.total_steps(len(self._images))
        self._facts = {
            "run": checkpoint.facts["run"] if checkpoint else topology.gather(secrets.token_hex(8))[0],
            "data": self._images.beton.fingerprint,
            "settings": self._settings.model_dump(mode="json"),
        }
        self._learner = Learner(self._settings, topology)
        if checkpoint:
            self._learner.load_state(checkpoint.read)
        else:
            self._learner.initialise()
        largest = choices.largest_micro_batch(self._settings, topology, self._learner.dtype.itemsize)
        slots = topology.micro_batches(settings.batch_size, largest)
        self._feed = Feed(
            self._images,
            self._settings,
            slots,
            topology.device,
            self._learner.dtype,
            self._advise if topology.leads_node else None,
        )
        # A node with a new or stale folder takes the history of a peer.
        own = (
            [line for line in metrics.read(job.out) if line["step"] <= self._first_step]
            if checkpoint and self._folder.is_writer
            else []
        )
        self._history: list[metrics.Line] = max(topology.gather(own), key=len)
        if self._folder.is_writer:
            write_atomically(
                job.out / "config.yaml",
                yaml.safe_dump(self._facts["settings"], sort_keys=False, default_flow_style=None),
            )
            metrics.replace(job.out, self._history)

    def train(self) -> None:
        settings, learner, total = self._settings, self._learner, self._total_steps
        last_step = min(self._job.stop_after or total, total)
        if self._first_step >= last_step:
            self._say(f"{self._job.out} is already at step {self._first_step:,} of {total:,}. Nothing to do.")
            return
        self._say(self._plan())
        if self._first_step == 0:
            self._log({"step": 0, **self._evaluate(0)})
        steps_per_epoch = len(self._images) // settings.batch_size
        monitor = Monitor(learner.measures, self._topology, settings.batch_size, steps_per_epoch, total)
        votes = _Votes(self._topology, 60 * settings.checkpoint_minutes)
        eval_every = settings.eval.every or max(-(-total // 10), 50)
        steps = range(self._first_step, last_step)
        with (
            closing(self._feed.micro_batches(steps)) as batches,
            progress(total, visible=self._topology.leads_node) as show,
        ):
            for step in steps:
                values = values_at(step, total, settings.batch_size, settings.optim, settings.teacher)
                monitor.record(learner.step(batches, len(self._feed.slots), values))
                done = step + 1
                stopping, save_due = votes.exchange()
                saving = stopping or save_due or done == last_step or done % (settings.checkpoint_every or total) == 0
                evaluating = (done % eval_every == 0 and not stopping) or done == total
                if not (saving or evaluating or done % settings.log_every == 0 or step == steps[0]):
                    continue
                line = monitor.line(done, values, self._feed.pipeline.wait_s, learner.communication_s)
                line["tflops"] = line["images_per_s"] * settings.flops_per_image / 1e12
                show(done, monitor.describe(line))
                with _timed(monitor):
                    self._log(line | (self._evaluate(done) if evaluating else {}))
                    self._require_finite(monitor, done)
                    self._folder.finish_saving(wait=False)
                    if saving:
                        self._folder.save(learner, done, self._facts)
                        votes.restart_clock()
                if stopping:
                    break
        votes.finish()
        self._folder.finish_saving()
        ending = "Finished" if done == total else f"Stopped at step {done:,} of {total:,}; the same command resumes"
        self._say(f"{ending}. The run is in {self._job.out}")

    def _evaluate(self, step: int) -> dict[str, Any]:
        settings, model = self._settings, self._learner.teacher_backbone()
        crops, decoder = settings.crops, settings.data.decoder
        view = CenterCrop(size=crops.global_size, resize=settings.eval.resize, mean=crops.mean, std=crops.std)
        if self._job.eval_files is None:
            return {"effective_rank": effective_rank(extract(model, self._images, view, 2048, decoder).vectors)}
        sets = (
            ImageSet(Beton(file), settings.data.image_field, settings.data.label_field) for file in self._job.eval_files
        )
        bank, queries = (
            extract(model, next(sets), view, most, decoder) for most in (settings.eval.bank, settings.eval.queries)
        )
        results = {"effective_rank": effective_rank(queries.vectors)}
        for top1, top5 in knn_accuracy(bank, queries, [settings.eval.k]).values():
            results |= {"knn_top1": top1, "knn_top5": top5}
            self._say(f"step {step:,}: k-NN accuracy {top1:.1%}")
        return results

    def _require_finite(self, monitor: Monitor, step: int) -> None:
        if monitor.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise FastloadError(
                f"Stopped at step {step:,}: the gradients of {monitor.skipped_in_a_row} steps in a row were not "
                "finite. "
                "Start a new run with a lower optim.base_lr or a longer optim.warmup, or, in fp16, resume in fp32."
            )

    def _plan(self) -> str:
        settings, topology, slots = self._settings, self._topology, self._feed.slots
        model, loader = settings.model, self._feed.pipeline.stats()
        parameters = sum(parameter.numel() for parameter in self._learner.student_parameters.values())
        resumed = f", resuming after step {self._first_step:,}" * bool(self._first_step)
        return "\n".join([
            f"data     {self._job.train_file}: {len(self._images):,} images, {self._order_text}",
            f"model    ViT of width {model.width}, depth {model.depth} and patch {model.patch_size}; "
            f"{parameters / 1e6:,.1f} M parameters with heads",
            f"ranks    {topology.world_size} = {topology.nodes} node(s) × {topology.ranks_per_node} on "
            f"{topology.device.type}, "
            f"{self._learner.precision}, {settings.compute.sharding} sharding",
            f"loader   {loader['decoder']} decoder, {loader['renderer']} renderer, starting with "
            f"{loader['num_workers']} worker(s) a rank",
            f"work     global batch {settings.batch_size:,} in {len(slots)} micro-batch(es) of {len(slots[-1])} a "
            "rank; "
            f"{self._total_steps:,} steps{resumed}",
        ])  # fmt: skip

    def _log(self, line: metrics.Line) -> None:
        self._history.append(line)
        if self._folder.is_writer:
            metrics.append(self._job.out, line)

    def _advise(self, text: str) -> None:
        self._say(f"Advice: {text}")

    def _say(self, text: str) -> None:
        if self._topology.leads_node:
            say(text)


@contextmanager
def _timed(monitor: Monitor) -> Iterator[None]:
    started = time.perf_counter()
    yield
    monitor.leave_out(time.perf_counter() - started)


class _Votes:
    """Whether any rank was told to stop, or has a save due by its clock. Counted a step late, so that nobody waits."""

    def __init__(self, topology: Topology, save_interval_s: float) -> None:
        self._topology, self._save_interval_s = topology, save_interval_s
        self._votes = torch.zeros(2)
        self._counting: Any = None
        self._saved_at = time.monotonic()

    def exchange(self) -> tuple[bool, bool]:
        self.finish()
        stop, save = self._votes.tolist()
        save_due = not save and time.monotonic() - self._saved_at > self._save_interval_s
        self._votes = torch.tensor([stop_requested.is_set(), save_due], dtype=torch.float32)
        if self._topology.world_size > 1:
            self._counting = dist.all_reduce(self._votes, group=self._topology.control_group, async_op=True)
        return stop > 0, save > 0

    def restart_clock(self) -> None:
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        if self._counting:
            self._counting.wait()
