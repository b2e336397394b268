"""Lock a run's folder, and keep its `status.json` true however the job ends."""

import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from nemo_mm.checkpoint.manifest import checkpoint_folders, step_of
from nemo_mm.errors import ConfigError, JobError, UserError, first_line
from nemo_mm.training.early_stopping import EARLY_STOPPING
from nemo_mm.training.state import TrainState
from nemo_mm.utils.console import shorten
from nemo_mm.utils.files import locked, naming_full_disk, read_json, write_text

STATUS = "status.json"
_POLL_SECONDS = 1.0
_HEARTBEAT_SECONDS = 30.0
_LAST_WORDS_SECONDS = 10.0
_LONGEST_REASON = 900  # the file then fits into the one block of 4 KiB that it has already
_claimed: dict[Path, "RunStatus"] = {}  # a file's lock does not keep out its own process


class FolderInUseError(JobError, ConfigError):
    """Another job holds the run's folder."""


@contextmanager
def writing_to(run: Path) -> Iterator[None]:
    """Report a write to the run's folder that fails as a UserError, which names the disk."""
    way_out = "choose another exp_manager.explicit_log_dir. Earlier checkpoints are untouched"
    try:
        with naming_full_disk(run, way_out):
            yield
    except OSError as error:
        raise JobError(
            f"Cannot use {run} as the run's folder: {error.strerror}. Mend that, or {way_out}."
        ) from error


def read_status(run: Path) -> dict[str, Any]:
    """Return the content of `status.json`, or nothing if it is missing or unreadable."""
    with suppress(OSError, ValueError):
        if isinstance(status := read_json(run / STATUS), dict):
            return status
    return {}


class RunStatus:
    """Each process of a job has one. Rank 0 reports progress, and any process a failure.

    A rank that fails writes for itself, since a launcher may kill rank 0 before that finds out.
    """

    def __init__(self, run: Path) -> None:
        self._run, self._created = run.absolute(), time.time()
        self._shown = run
        self._job: str | None = None
        self._state = TrainState()
        self._has_failed = False
        self._writing = threading.Lock()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder's lock, or refuse if another job does."""

        def refuse() -> NoReturn:
            raise FolderInUseError(
                f"Another job is running in {self._shown}. Stop it, or choose another "
                "exp_manager.explicit_log_dir."
            )

        with ExitStack() as stack:
            if (folder := self._run.resolve()) in _claimed:
                refuse()
            with writing_to(self._shown):
                stack.enter_context(locked(folder / ".lock", refuse))
            _claimed[folder] = self
            stack.callback(_claimed.pop, folder)
            yield

    def join(self, job: str, state: TrainState) -> None:
        """Note that the job with this name has taken over the record. All ranks call this."""
        self._job, self._state = job, state

    @contextmanager
    def running(self, job: str, state: TrainState) -> Iterator[None]:
        """Take over the record, and keep its step and its time current. Rank 0 calls this."""
        with writing_to(self._shown), self._exclusive():
            write_text(self._run / STATUS, _text("running", state.step, None, job))
        self.join(job, state)
        closed = threading.Event()
        thread = threading.Thread(target=self._keep_current, args=[closed], daemon=True)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            thread.join(_LAST_WORDS_SECONDS)

    def end(self, step: int, stop_reason: str | None) -> None:
        """Record that the run has finished or stopped, unless the record says so already."""
        state = "finished" if stop_reason in (None, EARLY_STOPPING) else "stopped"
        before = read_status(self._run)
        has_failed = self._job and before.get("state") == "failed"  # on another rank
        if not has_failed and (before.get("state"), before.get("step")) != (state, step):
            with writing_to(self._shown), self._exclusive():
                self._write(state, step, stop_reason)

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(_cause(error), is_refusal=isinstance(error, ConfigError))
            raise

    def fail(self, cause: str, is_refusal: bool = False) -> None:
        """Record the job's first failure. This neither raises nor hangs, even if the disk does."""

        def record() -> None:
            with suppress(OSError, UserError):  # the cause is printed too
                if self._job:
                    self._fail_while_running(cause)
                else:
                    self._fail_at_start(cause, is_refusal)

        if not self._has_failed:
            self._has_failed = True
            thread = threading.Thread(target=record, daemon=True)
            thread.start()
            thread.join(_LAST_WORDS_SECONDS)

    def was_left_running(self) -> bool:
        """Return whether ranks that began after this object have written `running` last."""
        status = read_status(self._run)
        return status.get("state") == "running" and self._is_recent(status)

    def _fail_while_running(self, cause: str) -> None:
        def is_due() -> bool:  # a rank that wakes up late must not speak for a later job
            status = read_status(self._run)
            return status.get("job", self._job) == self._job and status.get("state") != "failed"

        if is_due():  # looked at first without the lock, for which thousands of ranks would queue
            with self._exclusive():
                if is_due():
                    self._write("failed", self._state.step, cause)

    def _fail_at_start(self, cause: str, is_refusal: bool) -> None:
        """Record a failure before training, unless the record tells of more than this job does."""
        is_held = _claimed.get(self._run.resolve()) is self
        with ExitStack() as stack:
            if not is_held:
                stack.enter_context(self.claimed())
            before = read_status(self._run)
            step = before.get("step") or _newest_step(self._run)
            is_explained = before.get("state") == "failed" and self._is_recent(before)
            if not (is_explained or before.get("state") == "finished" or (is_refusal and step)):
                self._write("failed", step, cause)

    def _is_recent(self, status: dict[str, Any]) -> bool:
        return status.get("updated", 0) >= self._created

    def _keep_current(self, closed: threading.Event) -> None:
        step, written = self._state.step, time.monotonic()
        while not closed.wait(_POLL_SECONDS):
            if self._state.step != step or time.monotonic() - written > _HEARTBEAT_SECONDS:
                step, written = self._state.step, time.monotonic()
                # The main thread finds a disk that fails, and reports it.
                with suppress(OSError), self._exclusive():
                    if read_status(self._run).get("state", "running") == "running":
                        self._write("running", step, None)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._writing, locked(self._run / ".status.lock"):
            yield

    def _write(self, state: str, step: int, reason: str | None) -> None:
        path, text = self._run / STATUS, _text(state, step, reason, self._job)
        try:
            write_text(path, text)
        except OSError:
            if not path.exists():
                raise
            with path.open("r+b") as file:  # a full disk still lets a file keep its block
                file.write(text.encode(errors="replace"))
                file.truncate()


def _text(state: str, step: int, reason: str | None, job: str | None) -> str:
    status = {
        "state": state,
        "step": step,
        "reason": reason and _shortened(reason),
        "updated": time.time(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "job": job,
    }
    return json.dumps(status, indent=1, ensure_ascii=False) + "\n"


def _shortened(reason: str) -> str:
    """Cut out the middle of a long message. Its end tells the way out."""
    half = _LONGEST_REASON // 2
    if len(reason) <= _LONGEST_REASON:
        return reason
    end = re.sub(r"^\S{0,30}\s", "", reason[-half:])  # without the rest of a word
    return f"{shorten(reason, half)} {end}"


def _cause(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Ctrl-C ended the job without a save."
    return f"{type(error).__name__}: {first_line(error)}"


def _newest_step(run: Path) -> int:
    return max((step_of(path) for path in checkpoint_folders(run)), default=0)
