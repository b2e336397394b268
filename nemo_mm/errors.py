"""Mistakes that a user can mend. The command line shows them without a traceback."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TypeVar

__all__ = ["ConfigError", "DataError", "JobError", "UserError", "WeightsError"]

T = TypeVar("T")


class UserError(Exception):
    """The message names the setting, file or record, the cause and the way out."""


class ConfigError(UserError):
    """A setting is unknown, out of range or at odds with another."""


class DataError(UserError):
    """A data file, a record or one of its media cannot be used."""


class WeightsError(UserError):
    """A pretrained model or a checkpoint cannot be read or written."""


class JobError(UserError):
    """The job cannot go on: a rank is lost, the folder is in use, or training diverged."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def look_up(table: Mapping[str, T], name: str, key: str) -> T:
    """The entry that the setting `key` names."""
    if name not in table:
        choices = ", ".join(sorted(table))
        raise ConfigError(f"{key}={name} is unknown.{suggest(name, table)} Choices: {choices}.")
    return table[name]


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
