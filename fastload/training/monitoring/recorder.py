"""Where a run's news goes: the terminal of each node, metrics.jsonl, report.html and the trackers."""

import time
from contextlib import ExitStack
from itertools import count
from typing import Any

import yaml

from fastload.files import write_atomically
from fastload.runs import metrics, report
from fastload.runs.preview import contact_sheet
from fastload.runs.scores import score_of
from fastload.runs.trackers import open_trackers
from fastload.terminal import printable, say
from fastload.training.advanced_method import AdvancedMethod
from fastload.training.checkpoint.checkpointer import Checkpointer
from fastload.training.data.training_data import TrainingData
from fastload.training.monitoring.evaluator import Evaluation
from fastload.training.monitoring.health import Health
from fastload.training.parallel.topology import Topology
from fastload.wording import worded

_HEADING = "# Every setting of this run. fastload rewrites this file at each start.\n"
_REPORT_INTERVAL_S = 30.0


class Recorder:
    def __init__(
        self, checkpointer: Checkpointer, topology: Topology, method: AdvancedMethod, data: TrainingData
    ) -> None:
        self._checkpointer, self._topology, self._method = checkpointer, topology, method
        self._images = data.images
        self._health = Health(method, topology, loads_images=self._images is not None)
        self._advice: list[str] = []
        self.earlier_evaluations: list[metrics.Line] = []  # These are alike on all ranks.
        self._history: list[metrics.Line] = []  # Only writers have this.
        self.verdict = ""  # This is kept up to date on every rank.
        self._reported_at = -float("inf")

    def start(
        self,
        first_step: int,
        total_steps: int | None,
        overview: list[str],
        metadata: dict[str, Any],
        cleanup: ExitStack,
    ) -> None:
        """Lines after the checkpoint are dropped, and a new or stale folder takes a peer's. All ranks call this."""
        run = self._checkpointer.path
        self._take_up_history(first_step)
        self.verdict = metrics.latest_verdict(self.earlier_evaluations)
        trackers = self._method.settings.trackers if self._topology.rank == 0 else ()
        self._track = open_trackers(trackers, run, first_step, metadata, cleanup)
        if self._checkpointer.is_writer:
            self._keep_foreign_config()
            settings = yaml.safe_dump(metadata["settings"], sort_keys=False, default_flow_style=None)
            write_atomically(run / "config.yaml", _HEADING + settings)
            bands = self._method.settings.data.rgb_bands
            crops = contact_sheet(self._images, self._method.recipe(), 4, bands) if self._images else None
            shown = list(map(printable, overview))
            self._report_state = report.ReportState(total_steps, shown, self._method.measure_charts)
            report.begin(run, self._report_state, crops)
            if not first_step:
                report.keep_findings(run, None)
            self.write_report()

    def _take_up_history(self, first_step: int) -> None:
        """A long run has tens of megabytes of lines, and a job may be waiting, so they go only where they lack."""
        run, topology, is_writer = self._checkpointer.path, self._topology, self._checkpointer.is_writer
        own = metrics.keep_until(run, first_step) if is_writer else []
        lengths, evaluations = topology.gather(len(own)), [line for line in own if metrics.is_evaluation(line)]
        sender = lengths.index(max(lengths))
        self.earlier_evaluations = topology.gather(evaluations if topology.rank == sender else None)[sender]
        is_stale = (
            is_writer
            and topology.rank != sender
            and (len(own), evaluations) != (max(lengths), self.earlier_evaluations)
        )
        received = topology.send(own, sender, receives=is_stale)
        self._history = received if is_stale else own
        if is_stale:
            metrics.replace(run, received)

    def has_evaluated(self, step: int) -> bool:
        """Whether that step was evaluated before this start."""
        return any(line["step"] == step and score_of(line) for line in self.earlier_evaluations)

    def log(self, line: metrics.Line) -> None:
        for warning in self._health.new_warnings(line) if "loss" in line else ():
            self.advise(warning)
        if self._advice:
            line, self._advice = line | {"advice": self._advice}, []
        self._track(line)
        self.verdict = line.get("verdict", self.verdict)
        if self._checkpointer.is_writer:
            self._history.append(line)
            metrics.append(self._checkpointer.path, line)
            if time.monotonic() - self._reported_at > _REPORT_INTERVAL_S:
                self.write_report()

    def show(self, step: int, evaluation: Evaluation) -> None:
        """Shows all of an evaluation but its line."""
        self.say(f"step {step:,}: {evaluation.summary}", *evaluation.remarks)
        for text in evaluation.advice:
            self.advise(text)
        if evaluation.picture and self._checkpointer.is_writer:
            report.keep_picture(self._checkpointer.path, step, evaluation.picture)
        if evaluation.findings and self._checkpointer.is_writer:
            report.keep_findings(self._checkpointer.path, evaluation.findings)

    def note_length(self, total_steps: int) -> None:
        if self._checkpointer.is_writer:
            self._report_state = self._report_state._replace(total_steps=total_steps)
            report.keep_state(self._checkpointer.path, self._report_state)

    def write_report(self) -> None:
        if self._checkpointer.is_writer:
            report.write(self._checkpointer.path, self._report_state, self._history)
            self._reported_at = time.monotonic()

    def _keep_foreign_config(self) -> None:
        """The user's own file, or the official trainer's, may have the name that we are about to write."""
        path = self._checkpointer.path / "config.yaml"
        if path.exists() and not path.read_bytes().startswith(_HEADING.encode()):
            kept = next(p for n in count(1) if not (p := path.with_name(f"config.before-{n}.yaml")).exists())
            path.rename(kept)
            self.say(f"{path} now holds the run's full settings. The file that was there is {kept}.")

    def advise(self, text: str) -> None:
        self._advice.append(worded(text))
        self.say(f"Warning: {text}")

    def advise_on_link(self, text: str) -> None:
        """It takes the place of the general warning of a slow link."""
        self._health.given.add("link")
        self.advise(text)

    def say(self, *lines: str) -> None:
        if self._topology.leads_node:
            say(*lines)
