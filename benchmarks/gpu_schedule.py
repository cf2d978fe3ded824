"""Running the parts of benchmarks/gpu_check.py against a deadline, each in a process of its own.

A part prints whatever it likes, which goes to the log, and appends what it finds to the file that FINDINGS names.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from fastload.files import replacing

PASSED, FAILED, CUT, NOT_REACHED, LEFT_OUT, RUNNING = "passed", "failed", "cut", "not reached", "left out", "running"
EXIT_IF_LEFT_OUT = 77  # A part exits with this if the machine cannot run it.
FINDINGS = "FASTLOAD_CHECK_FINDINGS"
_POLL_S = 0.2


class Job(NamedTuple):
    name: str
    command: Sequence[str]
    limit_s: float  # This keeps a part that hangs from using up the others' time.
    needs_quiet: bool = True  # If true, no other part runs beside it.


def record(name: str, value: Any) -> None:
    """Parts call this at once for each finding, so that it is kept even if they are cut."""
    with Path(os.environ[FINDINGS]).open("a") as file:
        file.write(json.dumps({name: value}) + "\n")


def end_with_descendants(process: subprocess.Popen[Any]) -> None:
    """Kills them, since a process that hangs in a driver answers no gentler signal."""
    with suppress(psutil.NoSuchProcess):
        for descendant in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
    process.kill()
    # Even a kill can take long in a driver, and that must not hold up the results.
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)


class Report:
    """NAME.json has the results, and NAME.log all output. Parts that earlier commands ran stay in both."""

    def __init__(self, folder: Path, name: str, facts: Mapping[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.log, self._facts = folder / f"{name}.json", folder / f"{name}.log", dict(facts)
        earlier = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.parts: dict[str, dict[str, Any]] = earlier.get("parts", {})

    def save(self, name: str, result: dict[str, Any]) -> None:
        if result != self.parts.get(name):
            self.parts[name] = result
            with replacing(self.path) as partial:
                partial.write_text(json.dumps(self._facts | {"parts": self.parts}, indent=1, ensure_ascii=False) + "\n")


class _Running:
    def __init__(self, job: Job, report: Report) -> None:
        self.job, self._report, self._started = job, report, time.monotonic()
        # The part works in this folder, so that its files are removed even if it is cut.
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._findings, output = Path(self._scratch.name, "findings"), Path(self._scratch.name, "output")
        self._findings.touch()
        environment = os.environ | {FINDINGS: str(self._findings), "PYTHONUNBUFFERED": "1"}
        with output.open("ab") as file:
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self._process = subprocess.Popen(
                job.command, env=environment, process_group=0, cwd=output.parent, **streams
            )
        self._output, self._last_lines = output.open(errors="replace"), deque[str](maxlen=30)
        print(f"{job.name}: started", flush=True)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def status(self) -> str:
        if (code := self._process.poll()) is None:
            return CUT if self.seconds >= self.job.limit_s else RUNNING
        return {0: PASSED, EXIT_IF_LEFT_OUT: LEFT_OUT}.get(code, FAILED)

    def save_progress(self) -> None:
        self._copy_output()
        self._report.save(self.job.name, {"status": RUNNING, "findings": self._found()})

    def end(self, status: str) -> None:
        end_with_descendants(self._process)
        # Processes whose parent has died are nobody's descendants, but they are still in the part's group.
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._copy_output()
        result = {"status": status, "seconds": round(self.seconds, 1), "findings": (found := self._found())}
        ending = [] if status == PASSED else list(self._last_lines)
        self._report.save(self.job.name, result | ({"last_lines": ending} if ending else {}))
        print(f"{self.job.name}: {status} after {self.seconds:.0f} s")
        shown = [f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in found.items()] + ending[-6:]
        print("".join(f"    {line[:700]}\n" for line in shown), end="", flush=True)
        self._output.close()
        self._scratch.cleanup()

    def _found(self) -> dict[str, Any]:
        whole_lines = self._findings.read_text().split("\n")[:-1]
        return {name: value for line in whole_lines for name, value in json.loads(line).items()}

    def _copy_output(self) -> None:
        if lines := self._output.read().splitlines():
            self._last_lines += lines
            with self._report.log.open("a") as log:
                log.writelines(f"{self.job.name} {self.seconds:4.0f} s | {line}\n" for line in lines)


def run(jobs: Sequence[Job], report: Report, seconds: float, side_by_side: int = 1) -> dict[str, str]:
    """Starts the jobs in their order, and returns each one's status. A signal to stop acts as the deadline does."""
    deadline, waiting, signals = time.monotonic() + seconds, deque(jobs), []
    running: list[_Running] = []
    for job in jobs:
        report.save(job.name, {"status": NOT_REACHED})

    def has_room_for(job: Job) -> bool:
        measuring = job.needs_quiet or any(part.job.needs_quiet for part in running)
        return len(running) < (1 if measuring else side_by_side)

    stopping = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda number, _: signals.append(number)) for number in stopping}
    try:
        while (waiting or running) and not signals and time.monotonic() < deadline:
            while waiting and has_room_for(waiting[0]):
                running.append(_Running(waiting.popleft(), report))
            time.sleep(_POLL_S)
            for part in list(running):
                if (status := part.status()) == RUNNING:
                    part.save_progress()
                else:
                    running.remove(part)
                    part.end(status)
    finally:
        for part in running:
            part.end(CUT)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return {job.name: report.parts[job.name]["status"] for job in jobs}


def conclude(statuses: Mapping[str, str]) -> None:
    """Exits with 1 unless every part that the machine can run has passed."""
    for status in (PASSED, LEFT_OUT, FAILED, CUT, NOT_REACHED):
        if names := [name for name in statuses if statuses[name] == status]:
            print(f"{status.capitalize()}: {', '.join(names)}")
    # A part that was cut may hang again, so it comes after those that have had no turn.
    if rest := [name for status in (NOT_REACHED, CUT) for name in statuses if statuses[name] == status]:
        print(f"To go on, keep --out and pass --parts {','.join(rest)}")
    sys.exit(not set(statuses.values()) <= {PASSED, LEFT_OUT})
