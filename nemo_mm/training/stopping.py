"""Reasons to save and stop at the end of a step: signals, a stop file and time limits."""

import os
import signal
import time
from pathlib import Path
from types import FrameType

import psutil

from nemo_mm.config.schema import TrainerConfig, seconds
from nemo_mm.utils.patching import Patches

STOP_FILE = "STOP"
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
STOP_REASONS = (
    None,
    *(number.name for number in _SIGNALS),
    "the stop file",
    "trainer.max_time",
    "the end of the Slurm allocation",
    "the end of the launcher",
    "a callback's request",
)
"""The reasons to stop. Ranks agree on one by an all-reduce of its index here."""
_REPEAT_SECONDS = 1.0  # a launcher passes on the Ctrl-C that the terminal has sent already


class StopRequests:
    """A context that catches stop signals. A second Ctrl-C raises KeyboardInterrupt at once."""

    def __init__(self, trainer: TrainerConfig, run: Path, is_rank_zero: bool) -> None:
        self._file = run / STOP_FILE if is_rank_zero else None
        self._signalled: tuple[str, float] | None = None
        self._started = psutil.Process().create_time()
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._deadlines = {}
        if trainer.max_time:
            self._deadlines["trainer.max_time"] = time.time() + seconds(trainer.max_time)
        if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit():
            # The margin is at most half of the time left, so that short jobs train too.
            margin = min(trainer.slurm_margin_seconds, (int(end) - time.time()) / 2)
            self._deadlines["the end of the Slurm allocation"] = int(end) - margin

    def __enter__(self) -> "StopRequests":
        self._patches = Patches()
        self._patches.handle_signals(_SIGNALS, self._note)
        if self._file and self._file.exists() and self._file.stat().st_mtime < self._started:
            self._file.unlink()  # it was meant for an earlier job
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.close()

    def reason(self, step_seconds: float, is_requested: bool = False) -> int:
        """Return this rank's reason to stop as an index into `STOP_REASONS`, or 0 for none.

        A deadline counts as reached if another step of `step_seconds` would overrun it.
        """
        reasons = [
            name for name, end in self._deadlines.items() if time.time() + step_seconds >= end
        ]
        if self._launcher and os.getppid() != self._launcher:  # SIGUSR1 kills torchrun alone
            reasons.append("the end of the launcher")
        if self._signalled:
            reasons.append(self._signalled[0])
        if self._file and self._file.exists():
            reasons.append("the stop file")
        if is_requested:
            reasons.append("a callback's request")
        return STOP_REASONS.index(reasons[0]) if reasons else 0

    def honoured(self) -> None:
        """Remove the stop file, now that the run has stopped."""
        if self._file:
            self._file.unlink(missing_ok=True)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._signalled is None:
            self._signalled = (signal.Signals(number).name, time.monotonic())
        elif number == signal.SIGINT and time.monotonic() - self._signalled[1] > _REPEAT_SECONDS:
            raise KeyboardInterrupt
