"""Errors that a user can fix. The command line shows them without a traceback."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

__all__ = ["ConfigError", "DataError", "JobError", "UserError", "WeightsError"]

T = TypeVar("T")
# A secret key may hold slashes. A port, and the revision in hf://OWNER/NAME@REVISION, are no login.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@]*:(?!\d+/)[^\s@]*@|[^/\s@]+@)(?:[^/\s@]*@)*")
# A question mark alone is a wildcard.
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s/=]*=[^\s'\"]*")


class UserError(Exception):
    """A user's mistake. The message names the setting, file or record, the cause and the fix."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class ConfigError(UserError):
    """A setting is unknown, out of range or at odds with another."""


class DataError(UserError):
    """A data file, a record or one of its media items cannot be used."""


class WeightsError(UserError):
    """A pretrained model or a checkpoint cannot be read or written."""


class DamagedError(WeightsError):
    """A checkpoint's file is not as it was written. The arguments are the folder and the fault."""

    @property
    def finding(self) -> str:
        folder, fault = self.args
        return f"{folder} is not whole: {fault}."

    def __str__(self) -> str:
        return f"{self.finding} Restore the file, or give an earlier checkpoint's folder."


class JobError(UserError):
    """The job cannot go on: a rank is lost, the folder is in use, or training diverged."""


class NetworkError(JobError):
    """A store failed or refused a request, and its retries too. This is never a bad record."""


@contextmanager
def reading_checkpoint(folder: Path, name: str) -> Iterator[None]:
    """Tell a missing file, which is damage, from a failure to read one, which may pass."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise DamagedError(folder, f"{name} is missing") from error
    except OSError as error:
        raise WeightsError(
            f"Cannot read {folder / name}: {error.strerror}. Check its permissions and its disk, "
            "and try again."
        ) from error


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or "" if none is near."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def look_up(table: Mapping[str, T], name: str, key: str) -> T:
    """Return `table[name]`, or raise a ConfigError that names the setting `key` and its choices."""
    if name not in table:
        choices = ", ".join(sorted(table))
        raise ConfigError(f"{key}={name} is unknown.{suggest(name, table)} Choices: {choices}.")
    return table[name]


def without_secrets(text: str) -> str:
    """Mask the logins and the query strings of all addresses in a text."""
    return _QUERY.sub(r"\1***", _LOGIN.sub("***@", text)) if "://" in text else text


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its type's name if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
