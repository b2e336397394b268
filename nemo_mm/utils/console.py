"""Set up console logging: only rank 0 logs, and each error is printed once per node."""

import fcntl
import hashlib
import logging
import os
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nemo_mm.errors import UserError
from nemo_mm.utils.patching import Patches

DEBUG = "NEMO_MM_DEBUG"
"""Set this variable for tracebacks, libraries' warnings and the log of every rank."""
# A process's start is known exactly only on this clock.
_SINCE_BOOT = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
# They warn of missing extras and of their own future, on every rank.
_TALKATIVE = ("megatron", "torch.utils.cpp_extension", "huggingface_hub", "datasets")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_ELLIPSIS = " ..."
# A longer run of letters is no word, but a hash, base64, or a script that has no spaces.
_LONGEST_WORD = 30


class _Handler(logging.Handler):
    """A log handler that looks up `sys.stderr` each time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            _say_error(record.getMessage())
        elif _rank() == 0 or DEBUG in os.environ or hasattr(record, "every_rank"):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            print(printable(prefix + record.getMessage()), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Escape the control characters with which a record could steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, width: int) -> str:
    """Return `text` in at most `width` characters: if need be, cut after a word, with " ..."."""
    if len(text) <= width:
        return text
    room = max(width - len(_ELLIPSIS), 0)
    for word_end in (r"\S(?=\s)", r"\w(?!\w)"):
        ends = [match.end() for match in re.finditer(word_end, text[: room + 1])]
        end = max((end for end in ends if end <= room), default=0)
        if end and room - end <= _LONGEST_WORD:
            return text[:end] + _ELLIPSIS
    return (text[:room] + _ELLIPSIS)[:width]


def quoted(value: object, width: int = 60) -> str:
    """Return the `repr` of a value, shortened to `width`. A text keeps its closing quote."""
    text = repr(value)
    if len(text) > width and type(value) in (str, bytes):
        return shorten(text, width - 1) + text[-1]
    return shorten(text, width)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun, such as "1 record" or "1,200 records"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _rank() -> int:
    text = os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "0")
    return int(text) if text.isdigit() else 0


def log_to_console(patches: Patches) -> None:
    """Print our log, and quieten the libraries', until `patches` is closed."""
    logger = logging.getLogger("nemo_mm")
    patches.set(logger, "handlers", [_Handler()])
    patches.set(logger, "propagate", False)
    levels = {"nemo_mm": logger.level or logging.INFO}
    if DEBUG not in os.environ:
        levels |= dict.fromkeys(_TALKATIVE, logging.ERROR)
    for name, level in levels.items():
        patches.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
        logging.getLogger(name).setLevel(level)


def set_up_logging() -> None:
    """Set up console logging for good, in a process that is ours, and drop libraries' warnings."""
    log_to_console(Patches())
    if DEBUG in os.environ:
        return
    warnings.simplefilter("ignore")
    quiet = {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "TORCH_CPP_LOG_LEVEL": "FATAL",
    }
    if _rank() or not sys.stderr.isatty():
        quiet |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    for name, value in quiet.items():
        os.environ.setdefault(name, value)


def reporting_mistakes(command: Callable[[], int | None]) -> int:
    """Run a command and return its exit status. A UserError is printed without a traceback."""
    try:
        return command() or 0
    except UserError as error:
        if DEBUG in os.environ:
            raise
        _say_error(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as when the output goes to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _say_error(message: str) -> None:
    if _is_first_to_say(message):
        print(printable(f"Error: {message}"), file=sys.stderr, flush=True)
    else:
        time.sleep(0.5)  # a launcher ends the other ranks as soon as one exits


def _is_first_to_say(message: str) -> bool:
    """Return whether this rank is the first of its job on this node to report `message`.

    Most mistakes show before the rendezvous, so the ranks of a node agree through a file.
    """
    if "RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return True
    job = [os.getppid(), *map(os.environ.get, ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"))]
    name = hashlib.sha256(f"{job}{message}".encode(errors="replace")).hexdigest()[:16]
    claim = Path(tempfile.gettempdir()) / f"nemo_mm_said_{name}"
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    with suppress(OSError), os.fdopen(os.open(claim, flags, 0o600), "r+") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        if _is_of_this_job(file.read()):
            return False
        file.seek(0)
        file.truncate()
        file.write(f"{_rank()} {os.getpid()} {time.clock_gettime(_SINCE_BOOT)}")
    return True


def _is_of_this_job(claim: str) -> bool:
    """Return whether another rank wrote this claim, and has lived beside this process.

    A shell gives the same parent and port to one job after another.
    """
    import psutil

    try:
        rank, pid, moment = map(float, claim.split())
    except ValueError:  # the file is new
        return False
    began = psutil.Process().create_time() - psutil.boot_time()
    return rank != _rank() and (moment > began or psutil.pid_exists(int(pid)))
