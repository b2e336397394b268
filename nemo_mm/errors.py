"""Errors that a user can fix. The command line shows them without a traceback."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TypeVar

__all__ = ["ConfigError", "DataError", "JobError", "UserError", "WeightsError"]

T = TypeVar("T")


class UserError(Exception):
    """A user's mistake. The message names the setting, file or record, the cause and the fix."""


class ConfigError(UserError):
    """A setting is unknown, out of range or at odds with another."""


class DataError(UserError):
    """A data file, a record or one of its media items cannot be used."""


class WeightsError(UserError):
    """A pretrained model or a checkpoint cannot be read or written."""


class JobError(UserError):
    """The job cannot go on: a rank is lost, the folder is in use, or training diverged."""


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


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its type's name if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
