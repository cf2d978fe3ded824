"""A copy of a run's newest and best checkpoints in another place, from which a fresh machine resumes.

`mirror.json` names the run and the steps whose files are whole. It is written after them, and they are deleted only
once it names them no more. So a copy that is cut short at any point leaves a mirror that works.
"""

import fcntl
import json
import os
import queue
import socket
import tempfile
import threading
import time
import zlib
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastload.errors import FastloadError, UsageError
from fastload.files import make_output_folder, replacing, write_atomically
from fastload.runs import checkpoints
from fastload.runs.checkpoints import Checkpoint, DamagedCheckpointError
from fastload.storage import folders
from fastload.storage.replies import AccessDeniedError, MissingObjectError
from fastload.storage.urls import Location
from fastload.terminal import say, warn
from fastload.wording import option

VERSION = 1
_LIST, _LOCK = "mirror.json", ".mirror-lock"
_RECORDS = ("metrics.jsonl", "report.html")
_ABORTING_S = 2.0


class Contents(NamedTuple):
    run: str
    steps: list[int]  # The newest comes first.


class Mirror:
    """It copies in a thread of its own. A checkpoint that is outdated before its turn comes is left out."""

    def __init__(self, run: Path, place: Location) -> None:
        self._run, self._place = run, place
        self._due: queue.Queue[None] = queue.Queue(maxsize=1)
        self._is_closed = False
        self._problem: str | None = None
        self._sent: dict[int, tuple[int, int]] = {}  # A file's size and time tell it from another of the same step.
        self._found_intact: set[int] = set()
        self.sending_s = 0.0  # The last checkpoint took this long to copy.
        self._thread = threading.Thread(target=self._copy_when_due, name="fastload-mirror", daemon=True)
        self._thread.start()

    def update(self) -> None:
        with suppress(queue.Full):  # The copy that is already due has not begun, so it will see the newest files.
            self._due.put_nowait(None)

    def wait(self) -> str | None:
        """Waits until no copy is due. Returns what went wrong with the last one."""
        self._due.join()
        return self._problem

    def close(self) -> None:
        """An upload that is under way gets a moment to take back its parts, which would else stay in the bucket."""
        self._is_closed = True
        self.update()  # This wakes the thread.
        self._thread.join(_ABORTING_S)

    def _require_open(self, _: int) -> None:
        if self._is_closed:
            raise CancelledError

    def _copy_when_due(self) -> None:
        while True:
            self._due.get()
            if self._is_closed:
                return
            try:
                self._copy()
                self._problem = None
            except CancelledError:
                return
            except Exception as error:  # Whatever it is, training goes on and `wait` must return.
                self._problem = f"The copy to {self._place} failed. {error}"
                warn(self._problem)
            self._due.task_done()

    def _copy(self) -> None:
        if not checkpoints.saved_steps(self._run):
            return
        held = _read_contents(self._place)
        # The local steps are looked up only now, since newer ones may have pushed them out during that request.
        newest = checkpoints.saved_steps(self._run)[0]
        path, listed = checkpoints.path_of(self._run, newest), held.steps if held else []
        _require_same_run(held, run := Checkpoint(path).metadata["run"], self._place)
        self._require_not_behind(newest, listed)
        if not self._send(newest):
            raise FastloadError(f"{path} is damaged on this machine.")
        listed = self._publish(run, {newest, *(step for step in listed if step < newest)}, listed)
        # The best comes second, since the newest is what a machine that may soon be gone must not lose.
        local = checkpoints.saved_steps(self._run)
        for best, *_ in checkpoints.best_of(self._run, {*listed, *local}):
            if best in local and self._send(best) and best not in listed:
                listed = self._publish(run, {*listed, best}, listed)

    def _require_not_behind(self, newest: int, listed: list[int]) -> None:
        """Only a damaged later step may give way to an earlier one. An intact one is the work of another job."""
        for step in (step for step in listed if step > newest):
            if step in self._found_intact or _is_intact(self._place, step, self._run):
                self._found_intact.add(step)
                raise FastloadError(
                    f"It holds step {step:,}, which is ahead of this job, so it is left as it is. If another job "
                    "trains this run, stop one of them. The same command then resumes from the mirror."
                )

    def _send(self, step: int) -> bool:
        """False if the local file is damaged. A copy that this job did not make may be damaged, so it is made again."""
        path, target = checkpoints.path_of(self._run, step), _checkpoint_in(self._place, step)
        # The file is opened first, so it stays readable if newer checkpoints push it out in the meantime.
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            local = status.st_size, status.st_mtime_ns
            if self._sent.get(step) == local and folders.size_of(target) == status.st_size:
                return True
            if not checkpoints.is_intact(path):
                return False
            started = time.monotonic()
            folders.store(file, target, self._require_open)
            self.sending_s = time.monotonic() - started
        self._sent[step] = local
        return True

    def _publish(self, run: str, whole: set[int], listed: list[int]) -> list[int]:
        """Lists those of the `whole` steps that are worth keeping in place of the `listed` ones, and returns them."""
        for name in _RECORDS:  # These go first, since the metrics say which step is the best.
            if (content := folders.read_if_present(self._run / name)) is not None:
                folders.store(content, self._place / name)
        if (kept := checkpoints.worth_keeping(self._run, whole)) != listed:
            folders.store(json.dumps({"version": VERSION, "run": run, "steps": kept}).encode(), self._place / _LIST)
        for step in {*listed, *whole} - set(kept):
            with suppress(AccessDeniedError):  # The start of the job has said that old checkpoints then stay.
                _checkpoint_in(self._place, step).unlink(missing_ok=True)
        return kept


def restore(place: Location, run: Path) -> None:
    """Brings the mirror's newest checkpoint and its best into the run's folder, unless that has them."""
    if isinstance(place, Path) and place.resolve() == run.resolve():
        raise UsageError(f"{option('mirror')} names the run's own folder, {run}. Name another place.")
    held = _read_contents(place)
    _require_permissions(place)
    if held is None:
        return
    make_output_folder(run)
    with (run / _LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several nodes, or another launcher's ranks, may share the folder.
        own = checkpoints.newest_intact(run)
        if own:
            _require_same_run(held, own.metadata["run"], place)
        trained = filter(None, held.steps)  # Step 0 is nothing to resume from.
        newest = next((step for step in trained if (own and own.step >= step) or _fetch(place, run, step)), None)
        if own is None and newest is None:
            raise FastloadError(f"No checkpoint in {place} is intact. Name another {option('mirror')} to start again.")
        saved = checkpoints.saved_steps(run)
        for best in checkpoints.best_of(run, {*saved, *(step for step in held.steps if step <= (newest or 0))}):
            if best.step not in saved:
                _fetch(place, run, best.step, with_metrics=False)


def has_restored(run: Path) -> bool:
    """Whether a mirror may have brought checkpoints into this folder."""
    return (run / _LOCK).exists()


def _require_permissions(place: Location) -> None:
    """A mirror that cannot be written is refused at the start, and not at the first checkpoint."""
    try:
        permissions = folders.try_out(place / f".probe-{zlib.crc32(socket.gethostname().encode()):08x}", must_read=True)
    except OSError as error:
        raise FastloadError(f"Cannot write to {place}: {error.strerror}. Name another {option('mirror')}.") from None
    if not permissions.may_replace:
        raise FastloadError(
            f"A mirror replaces its files, and in {place} that needs storage.objects.delete. Grant it, or name another "
            f"{option('mirror')}."
        )
    if not permissions.may_delete:
        warn(f"deleting is not allowed in {place}, so every checkpoint that is copied there stays.")


def _fetch(place: Location, run: Path, step: int, with_metrics: bool = True) -> bool:
    say(f"Fetching step {step:,} from {place}.")
    path = checkpoints.path_of(run, step)
    path.parent.mkdir(exist_ok=True)
    try:
        with replacing(path) as partial:
            folders.fetch(_checkpoint_in(place, step), partial)
            Checkpoint(partial).verify()
            if with_metrics and (metrics := folders.read_if_present(place / "metrics.jsonl")) is not None:
                write_atomically(run / "metrics.jsonl", metrics)
    except (DamagedCheckpointError, MissingObjectError, FileNotFoundError):
        warn(f"{_checkpoint_in(place, step)} is damaged or missing. Going on without it.")
        return False
    return True


def _is_intact(place: Location, step: int, run: Path) -> bool:
    with tempfile.TemporaryDirectory(dir=run) as folder, suppress(MissingObjectError, FileNotFoundError):
        folders.fetch(_checkpoint_in(place, step), copy := Path(folder, "checkpoint"))
        return checkpoints.is_intact(copy)
    return False


def _checkpoint_in(place: Location, step: int) -> Location:
    return place / checkpoints.path_of(Path(), step).as_posix()


def _read_contents(place: Location) -> Contents | None:
    if (text := folders.read_if_present(place / _LIST)) is None:
        return None
    try:
        values = json.loads(text)
        if values["version"] > VERSION:
            raise FastloadError(f"{place / _LIST} has version {values['version']}. Upgrade fastload to read it.")
        return Contents(str(values["run"]), [int(step) for step in values["steps"]])
    except (ValueError, KeyError, TypeError):
        raise FastloadError(
            f"{place / _LIST} is damaged, or is not fastload's. Name another {option('mirror')}."
        ) from None


def _require_same_run(held: Contents | None, run: str, place: Location) -> None:
    if held and held.run != run:
        raise UsageError(
            f"{place} holds another run. Name another {option('mirror')}, or resume that run with a new "
            f"{option('out')}."
        )
