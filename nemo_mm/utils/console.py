"""Write to the console: in whole words, on rank 0 only, and each error once per node."""

import logging
import os
import re
import sys
import textwrap
import time
import warnings
from collections.abc import Callable
from typing import TextIO

from nemo_mm.errors import UserError
from nemo_mm.utils.patching import Patches
from nemo_mm.utils.rank_errors import is_first_to_say, own_rank, summary_follows, tell_torchrun

DEBUG = "NEMO_MM_DEBUG"
"""Set this variable for tracebacks, libraries' warnings and the log of every rank."""
# They warn of missing extras and of their own future, on every rank.
_TALKATIVE = ("megatron", "torch.utils.cpp_extension", "huggingface_hub", "datasets")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_ELLIPSIS = " ..."
# A longer run of letters is no word, but a hash, base64, or a script that has no spaces.
_LONGEST_WORD = 30
_ROW_TITLE = re.compile(r".{0,18}? {2,}")


class _Handler(logging.Handler):
    """A log handler that looks up `sys.stderr` each time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            _say_error(record.getMessage())
        elif own_rank() == 0 or DEBUG in os.environ or hasattr(record, "every_rank"):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            show(prefix + record.getMessage(), sys.stderr)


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


def columns_of(stream: TextIO) -> int:
    """Return the width of the terminal that `stream` writes to, or 0 if there is none."""
    try:
        return os.get_terminal_size(stream.fileno()).columns
    except (AttributeError, OSError, ValueError):  # a file, a pipe, or a stand-in for one
        return 0


def wrapped(text: str, stream: TextIO, continuation: str = "") -> str:
    """Break long lines between words if `stream` is a terminal, which would break inside them.

    A row of a table goes on under its text, and a command in backticks stays on one line. Each
    line that is broken off ends with `continuation`.
    """
    if (width := columns_of(stream) - len(continuation)) <= 0:
        return text
    return "\n".join(f"{continuation}\n".join(_broken(line, width)) for line in text.split("\n"))


def _broken(line: str, width: int) -> list[str]:
    if len(line) <= width:
        return [line]
    title = _ROW_TITLE.match(line)
    # \0 is a space that holds, and \v a place to break after the escaped line ends of a quote.
    marked = re.sub("`[^`]*`", lambda command: command[0].replace(" ", "\0"), line)
    lines = textwrap.wrap(
        marked.replace("\\n", "\\n\v"),
        width,
        subsequent_indent=" " * title.end() if title else "",
        replace_whitespace=False,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ").replace("\v", "") for line in lines]


def show(text: str = "", stream: TextIO | None = None) -> None:
    """Print text for a person to read, on stdout by default."""
    stream = stream or sys.stdout
    print(wrapped(printable(text), stream), file=stream, flush=True)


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
        # A library's bar shows only during long work, and is gone afterwards.
        "TQDM_DELAY": "3",
        "TQDM_LEAVE": "",
    }
    if own_rank() or not sys.stderr.isatty():
        quiet |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    for name, value in quiet.items():
        os.environ.setdefault(name, value)


def reporting_mistakes(command: Callable[[], int | None], exits: bool = False) -> int:
    """Run a command and return its exit status. A UserError is printed without a traceback.

    `exits` says that the process is going to exit with this status.
    """
    try:
        return command() or 0
    except UserError as error:
        if DEBUG in os.environ:
            raise
        _say_error(str(error), exits)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as when the output goes to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _say_error(message: str, exits: bool = False) -> None:
    """Report an error once per node. If it can, it goes last, below torchrun's own traceback."""
    if not is_first_to_say(message):
        tell_torchrun("None. Another rank reports the same error.", is_cause=False)
        time.sleep(0.5)  # a launcher ends the other ranks as soon as one exits
        return
    text = wrapped(printable(f"Error: {message}"), sys.stderr)
    if not (tell_torchrun(f"None.\n\n{text}\n", is_cause=True) and exits and summary_follows()):
        print(text, file=sys.stderr, flush=True)
